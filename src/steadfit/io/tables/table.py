"""What every reader returns: named columns, and a way to say where a row is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from steadfit.errors import InputError, suggest
from steadfit.io.tables.names import matches, position

MAX_COLUMNS = 10_000
_NAMES_SHOWN = 200

Parsed = tuple[np.ndarray, np.ndarray]
"""A column's numbers, and the limit sign of each."""


@dataclass(frozen=True)
class Table:
    """Columns are converted on request, since a fit uses few of them."""

    title: str
    names: Sequence[str]
    rows: int
    cells: Callable[[int], np.ndarray]  # numbers with NaN, booleans, or stripped text
    unit: Callable[[int], Any]
    place: Callable[[int], str] = lambda row: f"row {row + 1}"
    decimal: str = "."
    first_row: Sequence[str] = ()  # as text, where that spares converting a whole column
    # Where the reader has a quick way from text to numbers. It is told the marks of missing cells.
    parsed: Callable[[int, Sequence[str]], Parsed | None] = lambda at, markers: None

    def find(self, wanted: str) -> int:
        return find_column(wanted, self.names, self.title)


def find_column(wanted: str, names: Sequence[str], title: str) -> int:
    """The index of a column, or an error that lists the columns that exist."""
    found = matches(wanted, names)
    if len(found) == 1:
        return found[0]
    if found:
        choices = " and ".join(f"{names[at]!r} (col{at + 1})" for at in found)
        raise InputError(f"In {title}, {wanted!r} could be {choices}. Say which, as in col1.")
    at = position(wanted)
    if at is not None and at < len(names):
        return at
    listed = ", ".join(repr(name) for name in names[:_NAMES_SHOWN] if name)
    if len(names) > _NAMES_SHOWN:
        listed += f" and {len(names) - _NAMES_SHOWN} more"
    hint = suggest(wanted, names)
    if "\ufffd" in listed:
        hint += " The file is not UTF-8: set its encoding, such as cp1252."
    raise InputError(f"{title} has no column {wanted!r}. Its columns are {listed}.{hint}")
