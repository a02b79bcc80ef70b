"""Conditions on a column, such as "FLAG=2" or "Type!=FO,DM", which pick limits and rows."""

import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from steadfit.errors import InputError
from steadfit.io.tables.cells import TEXT, is_missing, to_number

_CONDITION = re.compile(r"(?s)(?P<column>.+?)(?:(?P<relation>[!=<>]=|[=<>])(?P<values>.*))?")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_TRUE, _FALSE = {"true", "t", "yes", "y"}, {"false", "f", "no", "n"}
_BITS = {"true": 1, "false": 0}
_KINDS_SHOWN = 8


@dataclass(frozen=True)
class Condition:
    """Without a relation, the column itself must hold true or false."""

    column: str
    relation: str | None = None
    values: tuple[str, ...] = ()

    @property
    def is_ordering(self) -> bool:
        return self.relation in _ORDERINGS

    def holds(self, cells: np.ndarray, decimal: str) -> np.ndarray:
        """For an ordering, the cells must be numbers."""
        if self.relation is None:
            return self._truth(cells)
        if self.is_ordering:
            bound: Any = to_number(self.values[0], ".")
            return _ORDERINGS[self.relation](cells, bound)
        equal = self._among_text(cells, decimal) if cells.dtype == TEXT else self._among(cells)
        return ~equal if self.relation == "!=" else equal

    def _truth(self, cells: np.ndarray) -> np.ndarray:
        if cells.dtype == bool:
            return cells
        kinds = sorted(kinds_in(cells))
        if any(kind.lower() not in _TRUE | _FALSE for kind in kinds):
            listed = [kind.removesuffix(".0") for kind in kinds[:_KINDS_SHOWN]]
            raise InputError(
                f"Column {self.column!r} holds {', '.join(listed)}, not true and false. Say which "
                f"value is meant, as in '{self.column}=VALUE'."
            )
        return is_one_of(cells, [kind for kind in kinds if kind.lower() in _TRUE])

    def _among(self, numbers: np.ndarray) -> np.ndarray:
        equal = np.zeros(len(numbers), bool)
        wanted: list[float] = []
        for value in self.values:
            if value.lower() in (_TRUE | _FALSE if numbers.dtype == bool else _BITS):
                wanted.append(value.lower() in _TRUE)
            elif (number := to_number(value, ".")) is not None:
                wanted.append(number)
            elif is_missing(value):
                equal |= np.isnan(numbers)
            elif not np.isnan(numbers).all():  # which would be an empty column of text
                raise InputError(f"Column {self.column!r} holds numbers, so it is never {value!r}.")
        if numbers.dtype.kind == "f":  # as a float32, 0.1 is another number
            return equal | np.isin(numbers, np.array(wanted, numbers.dtype))
        return equal | np.isin(numbers, [int(number) for number in wanted if number % 1 == 0])

    def _among_text(self, cells: np.ndarray, decimal: str) -> np.ndarray:
        kinds = set(cells.tolist())
        same = kinds & set(self.values)
        # Case can tell two flags apart, so it is ignored only where nothing matches exactly.
        if unmatched := {value.lower() for value in set(self.values) - same}:
            same |= {kind for kind in kinds if kind.lower() in unmatched}
        numbers = {_BITS.get(value.lower(), to_number(value, ".")) for value in self.values}
        if numbers := numbers - {None}:
            same |= {kind for kind in kinds if to_number(kind, decimal) in numbers}
            said = {kind: kind.lower() for kind in kinds if not is_missing(kind)}
            if set(said.values()) <= _TRUE | _FALSE:
                same |= {kind for kind, word in said.items() if (word in _TRUE) in numbers}
        if "" in self.values:
            same |= set(filter(is_missing, kinds))
        return is_one_of(cells, same)


def parse_conditions(spec: Any, argument: str) -> list[Condition]:
    """From "FLAG=2", ("FLAG", 2), {"FLAG": 2}, or a list of those."""
    if spec is None:
        return []
    if isinstance(spec, str):
        return [_parse(spec, argument)]
    if isinstance(spec, tuple) and len(spec) == 2 and not re.search("[=<>]", str(spec[0])):
        spec = {spec[0]: spec[1]}
    if isinstance(spec, Mapping):
        return [
            Condition(str(column), "=", tuple(map(str, np.atleast_1d(values).tolist())))
            for column, values in spec.items()
        ]
    if isinstance(spec, list | tuple):
        return [condition for part in spec for condition in parse_conditions(part, argument)]
    raise InputError(f"{argument} must be a condition such as 'FLAG=2', not {spec!r:.60}.")


def _parse(text: str, argument: str) -> Condition:
    match = _CONDITION.fullmatch(text.strip())
    if match is None:
        raise InputError(f"{argument} is empty. Give a condition such as 'FLAG=2'.")
    if match["relation"] is None:
        return Condition(match["column"])
    values = tuple(value.strip().strip("'\"") for value in match["values"].split(","))
    if match["relation"] in _ORDERINGS and (len(values) > 1 or to_number(values[0], ".") is None):
        raise InputError(f"{argument}: {text!r} must compare the column with one number.")
    return Condition(match["column"].strip(), match["relation"], values)


def kinds_in(cells: np.ndarray) -> set[str]:
    """The distinct cells of a column as text, less the missing ones."""
    distinct = cells if cells.dtype == TEXT else np.unique(cells).astype(TEXT)
    return {kind for kind in set(distinct.tolist()) if not is_missing(kind)}


def is_one_of(cells: np.ndarray, kinds: Iterable[Any]) -> np.ndarray:
    """By a set, since NumPy compares text with one kind after another."""
    return np.fromiter(map(set(kinds).__contains__, cells.tolist()), bool, len(cells))
