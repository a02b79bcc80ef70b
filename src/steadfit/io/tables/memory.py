"""Tables that a library has already parsed: astropy's, pandas's, or a dict of columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from steadfit.data import as_tensor
from steadfit.data.units import split_unit, unit_of
from steadfit.errors import InputError
from steadfit.io.tables.cells import TEXT
from steadfit.io.tables.names import unit_in_name
from steadfit.io.tables.table import Table


def from_memory(table: Any, title: str, decimal: str | None) -> Table:
    names, columns = _named_columns(table)
    if not columns or not len(columns[0]):
        raise InputError(f"{title} has no rows of data.")

    def cells(at: int) -> np.ndarray:
        if np.shape(columns[at]) != (len(columns[0]),):
            raise InputError(
                f"{title}, column {names[at]!r} has shape {tuple(np.shape(columns[at]))}, "
                f"not one value for each of {len(columns[0])} rows."
            )
        return plain_cells(columns[at], f"column {names[at]!r}")

    def unit(at: int) -> Any:
        own = getattr(columns[at], "unit", None)
        return own if hasattr(own, "is_equivalent") and str(own) else unit_in_name(names[at])

    return Table(title, names, len(columns[0]), cells, unit, decimal=decimal or ".")


def plain_cells(column: Any, name: str = "column") -> np.ndarray:
    """Numbers with NaN where masked, booleans, or stripped text that is empty where masked."""
    if hasattr(column, "jd1") and np.asarray(column.value).dtype.kind == "f":
        column = column.value  # a Time that is kept as JD or MJD, say
    if hasattr(column, "isna"):
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub":
            return np.asarray(column)
        gaps = np.asarray(column.isna())
        if column.dtype.kind in "iu":  # NumPy would make floats of pandas's nullable integers
            column = column.fillna(0)
    elif isinstance(column, list | tuple):
        gaps = np.array([cell is None for cell in column])
    else:
        gaps = np.asarray(getattr(column, "mask", False))
    if hasattr(column, "jd1") or hasattr(column, "is_cuda"):
        return as_tensor(column, name).detach().cpu().numpy()
    values = np.asarray(getattr(column, "unmasked", column))
    if values.dtype.kind == "m":
        raise InputError(f"{name} holds durations. Convert them to numbers, such as days.")
    if values.dtype.kind in "fiub" and not gaps.any():
        return values
    # Long identifiers would be rounded as floats, so with gaps they become text.
    if values.dtype.kind == "f" or (values.dtype.kind in "iu" and not _is_long(values[~gaps])):
        return np.where(gaps, np.nan, values)
    if values.dtype.kind == "S":
        values = np.strings.decode(values, errors="replace")
    text = np.strings.strip(values.astype(TEXT))
    text[gaps] = ""
    return text


def _is_long(integers: np.ndarray) -> bool:
    return bool((np.abs(integers.astype(np.float64)) >= 2**53).any())


def _named_columns(table: Any) -> tuple[list[str], list[Any]]:
    if hasattr(table, "colnames"):
        pairs = [(name, table[name]) for name in table.colnames]
    elif isinstance(table, Mapping) or hasattr(table, "iloc"):
        pairs = list(table.items())
    elif getattr(getattr(table, "dtype", None), "names", None):
        pairs = [(name, table[name]) for name in table.dtype.names]
    else:
        raise InputError(
            "read takes a file's path, an astropy table, a pandas frame or a dict of columns, "
            f"not {type(table).__name__}. For plain arrays, use steadfit.Data."
        )
    return [str(name).strip() for name, _ in pairs], [_joined(*pair) for pair in pairs]


def _joined(name: Any, column: Any) -> Any:
    """A list of quantities as one quantity, and any other column as it is."""
    if not (isinstance(column, list | tuple) and column and unit_of(column[0]) is not None):
        return column
    numbers, unit = split_unit(column, f"column {name!r}", "cpu")
    return numbers.numpy() * unit
