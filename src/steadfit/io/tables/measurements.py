"""Columns of values with their errors, brought to one unit."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from steadfit.data.units import error_in_unit, error_scale
from steadfit.errors import InputError
from steadfit.io.tables.names import band_as_unit
from steadfit.io.tables.selection import Numbers, Selection

_FOR_ERRORS_ONLY = re.compile(r"(?i)%|mmag|pp[mt]|(rel|frac).*")
_SIGNED = "is a limit, not an error. Name a column of limits as upper_values or lower_values."


def in_one_unit(columns: list[Numbers]) -> list[Numbers]:
    """All the columns, and their errors, in the unit of the first."""
    first, *rest = columns
    return [first, *(_in_unit_of(first, other) for other in rest)]


def _in_unit_of(first: Numbers, other: Numbers) -> Numbers:
    scale = other.scale_to(first)
    errors = tuple(side * abs(scale) for side in other.errors)
    return replace(other, values=other.values * scale, errors=errors, unit=first.unit)


def with_errors(selection: Selection, column: Numbers, spec: Any, argument: str) -> Numbers:
    """The column with the errors that `spec` names: none, one side, or the minus and plus sides."""
    if spec is None:
        return column
    is_pair = isinstance(spec, list | tuple)
    if is_pair and len(spec) != 2:
        raise InputError(f"{argument} must be one column, or a pair (minus, plus).")
    sides = spec if is_pair else [spec]
    if column.unit is None and isinstance(sides[0], str):
        # A column without a unit takes that of its errors: "V" beside "error (mag)".
        unit = selection.unit(selection.table.find(sides[0]))
        if not _FOR_ERRORS_ONLY.fullmatch(str(unit)):
            own = band_as_unit(column.label, unit)
            column = replace(column, unit=unit if own is None else own)
    errors = tuple(
        _from_column(selection, side, argument, column, is_minus=is_pair and at == 0)
        if isinstance(side, str)
        else _from_number(side, argument, column)
        for at, side in enumerate(sides)
    )
    return replace(column, errors=errors)


def _from_number(number: Any, argument: str, column: Numbers) -> np.ndarray:
    if np.ndim(number):
        raise InputError(f"{argument} must be a column's name or one number.")
    error = error_in_unit(number, argument, column.unit, column.label, None).item()
    return np.full(len(column.values), error)


def _from_column(
    selection: Selection, name: str, argument: str, column: Numbers, is_minus: bool
) -> np.ndarray:
    at = selection.table.find(name)
    errors = selection.unsigned(at, _SIGNED)
    if errors.unit is None:
        errors = replace(errors, unit=band_as_unit(errors.label, column.unit))
    values = errors.values
    if is_minus and not (values > 0).any():  # archives write the lower error as a negative number
        values = np.abs(values)
    if _is_percent(errors.unit) and not _is_percent(column.unit):
        values = values * np.abs(column.values) / 100
    elif errors.unit is not None:
        values = values * error_scale(errors.unit, column.unit, repr(name), repr(column.label))
    _refuse_impossible(selection, at, values, column, zero_allowed=argument == "xerr")
    return values


def _refuse_impossible(
    selection: Selection, at: int, errors: np.ndarray, column: Numbers, zero_allowed: bool
) -> None:
    """`Data` would refuse these too, but it does not know their line."""
    if not (errors <= 0).any():
        return
    used = np.isfinite(column.values) & np.isfinite(errors)
    hint = "If it stands for no data, name it as missing."
    selection.refuse(used & (errors < 0), at, f"is negative, which an error cannot be. {hint}")
    if not zero_allowed:
        selection.refuse(
            used & (errors == 0) & (column.signs == 0),
            at,
            f"cannot be the error of a detection. If the row is a limit, name its flag. {hint}",
        )


def _is_percent(unit: Any) -> bool:
    return str(unit) == "%"
