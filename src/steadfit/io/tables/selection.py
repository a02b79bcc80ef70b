"""The chosen rows of a table, as numbers with units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from steadfit.data.units import scale_between
from steadfit.errors import InputError
from steadfit.io.tables.cells import TEXT, CellError, to_number, to_numbers
from steadfit.io.tables.conditions import Condition
from steadfit.io.tables.names import matches, parse_unit, split_name
from steadfit.io.tables.table import Parsed, Table

_INT64_DIGITS = 18


@dataclass(frozen=True)
class Numbers:
    """A column's values, NaN where missing, and the limit signs that its cells carry."""

    values: np.ndarray
    signs: np.ndarray
    unit: Any
    label: str
    errors: tuple[np.ndarray, ...] = ()  # none, one, or the minus and plus sides

    def scale_to(self, other: "Numbers") -> float:
        """The factor that takes these values to the unit of `other`."""
        scale = scale_between(self.unit, other.unit, self.label, other.label)
        if scale != 1 and self.label.lower().startswith(("log", "lg")):
            raise InputError(
                f"{self.label} seems to be a logarithm, so it cannot be scaled from {self.unit} to "
                f"the {other.unit} of {other.label}. Put both in one unit."
            )
        return scale


class Selection:
    """Reads columns on the rows that pass every condition in `where`."""

    def __init__(
        self,
        table: Table,
        where: Sequence[Condition],
        missing: Any,
        units: Mapping[str, Any] | None,
        decimal_stated: bool,
    ) -> None:
        self.table = table
        self._decimal_stated = decimal_stated
        by_name = missing if isinstance(missing, Mapping) else {None: missing}
        self._missing = [
            (None if name is None else table.find(name), marker)
            for name, markers in by_name.items()
            for marker in _as_markers(markers)
        ]
        self._units = {table.find(name): unit for name, unit in (units or {}).items()}
        self._rows: np.ndarray | None = None
        for condition in where:
            kept = np.flatnonzero(self._passes(condition))
            self._rows = kept if self._rows is None else self._rows[kept]
            if not len(kept):
                raise InputError(
                    f"No row of {table.title} is left after the condition on {condition.column!r}."
                )

    def __len__(self) -> int:
        return self.table.rows if self._rows is None else len(self._rows)

    def cells(self, at: int) -> np.ndarray:
        return self.chosen(self.table.cells(at))

    def holds(self, condition: Condition, markers: Sequence[str] = ()) -> np.ndarray:
        """No cell is greater or less than a number if it is missing, or is one of `markers`."""
        at = self.table.find(condition.column)
        cells = self._parse(at, markers)[0] if condition.is_ordering else self.cells(at)
        return condition.holds(cells, self.table.decimal)

    def _passes(self, condition: Condition) -> np.ndarray:
        at = self.table.find(condition.column)
        # A zero that means "no flux" elsewhere is an ordinary value of a flag.
        markers = [
            marker
            for column, marker in self._missing
            if column == at or (column is None and _as_number(marker) != 0)
        ]
        return self.holds(condition, markers)

    def numbers(self, at: int) -> Numbers:
        markers = [marker for column, marker in self._missing if column in (None, at)]
        values, signs = self._parse(at, markers)
        name = self.table.names[at]
        label = name if self.table.unit(at) is None else split_name(name)[0]
        return Numbers(values.astype(np.float64, copy=False), signs, self.unit(at), label)

    def _parse(self, at: int, markers: Sequence[str]) -> Parsed:
        values, signs = self._from_text(at, markers)
        for number in {_as_number(marker) for marker in markers} - {None}:
            # Compared before widening: as a float32, -99.9 is another number.
            values = np.where(values == number, np.nan, values)
        return values, signs

    def _from_text(self, at: int, markers: Sequence[str]) -> Parsed:
        if parsed := self.table.parsed(at, markers):
            return self.chosen(parsed[0]), self.chosen(parsed[1])
        cells = self.cells(at)
        if cells.dtype != TEXT:
            return cells, np.zeros(len(cells), np.int8)
        for marker in markers:
            cells = np.where(cells == marker, "", cells)
        try:
            return to_numbers(cells, self.table.decimal, self._decimal_stated)
        except CellError as error:
            raise self._about_cell(error.row, at, str(error)) from None

    def chosen(self, column: np.ndarray) -> np.ndarray:
        """From an entry for each row of the table, those of the selected rows."""
        return column if self._rows is None else column[self._rows]

    def unit(self, at: int) -> Any:
        if at not in self._units:
            return self.table.unit(at)
        return None if self._units[at] is None else parse_unit(str(self._units[at]))

    def unsigned(self, at: int, reason: str) -> Numbers:
        """The numbers of a column that cannot hold limits."""
        numbers = self.numbers(at)
        self.refuse(numbers.signs != 0, at, reason)
        return numbers

    def labels(self, id_column: str | None) -> Sequence[Any]:
        """The named column, else a column "id" that tells rows apart, else the row numbers."""
        found = [self.table.find(id_column)] if id_column else matches("id", self.table.names)
        if len(found) == 1:
            ids = _as_ids(self.cells(found[0]))
            if id_column or isinstance(ids, range) or len(set(ids) - {"", "nan"}) == len(ids):
                return ids
        return range(1, len(self) + 1) if self._rows is None else _as_ids(self._rows + 1)

    def place(self, row: int) -> str:
        return self.table.place(row if self._rows is None else int(self._rows[row]))

    def refuse(self, bad: np.ndarray, at: int, reason: str) -> None:
        """Raise an error about the first cell of column `at` where `bad` is set, if any."""
        if bad.any():
            raise self._about_cell(int(bad.argmax()), at, reason)

    def _about_cell(self, row: int, at: int, reason: str) -> InputError:
        column = self.table.names[at] or f"col{at + 1}"
        return InputError(
            f"{self.table.title}, {self.place(row)}, column {column!r}: "
            f"{str(self.cells(at)[row])!r:.60} {reason}"
        )


def _as_number(marker: str) -> int | float | None:
    return to_number(marker.replace(",", "."), ".")


def _as_markers(values: Any) -> list[str]:
    several = isinstance(values, list | tuple | set | np.ndarray)
    return [str(value).strip() for value in (values if several else [values]) if value is not None]


def _as_ids(cells: np.ndarray) -> Sequence[Any]:
    """Integers where the cells are integers as written, which "007" is not. Otherwise text."""
    if cells.dtype.kind not in "iu":
        cells = cells.astype(TEXT)
        if np.strings.endswith(cells, ".0").all():
            cells = np.array([cell[:-2] for cell in cells.tolist()], dtype=TEXT)
        if not (np.strings.isdecimal(cells) & (np.strings.str_len(cells) <= _INT64_DIGITS)).all():
            return cells.tolist()
        if (cells.astype(np.int64).astype(TEXT) != cells).any():
            return cells.tolist()
        cells = cells.astype(np.int64)
    first, last = int(cells[0]), int(cells[-1])
    counts_up = last - first == len(cells) - 1 and (cells[1:] > cells[:-1]).all()
    return range(first, last + 1) if counts_up else cells.tolist()
