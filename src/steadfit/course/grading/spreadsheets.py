"""CSV files that go to a spreadsheet and come back from one."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from steadfit.course.files import replace_file
from steadfit.errors import InputError
from steadfit.io.formulas import guarded, unguarded

_DECIMALS = 6  # hides the rounding in a sum of marks


def write_table(
    path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, str | float]]
) -> None:
    """Write quoted CSV. Text that a spreadsheet would run as a formula gets an apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column, "")) for column in columns] for row in rows)
    # Excel reads accents rightly only after a byte-order mark.
    replace_file(path, text.getvalue().encode("utf-8-sig"))


def read_table(path: Path, required: Sequence[str]) -> dict[int, dict[str, str]]:
    """The rows under the header that has the `required` columns, by their row in the sheet."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    for delimiter in ",;\t":
        try:
            rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))
        except csv.Error as error:
            raise InputError(f"{path} cannot be read as CSV: {error}") from None
        for line, header in enumerate(rows, start=1):
            names = [name.strip().casefold() for name in header]
            if set(required) <= set(names):
                return _label(path, names, rows[line:], line + 1)
    raise InputError(f"{path} needs a header with the columns {', '.join(required)}.")


def unpadded(text: str) -> str:
    """Text as a spreadsheet hands it back: a number loses its leading zeros.

    >>> unpadded("007"), unpadded("0ab")
    ('7', '0ab')
    """
    return text.lstrip("0") or "0" if text.isdecimal() else text


def _label(
    path: Path, names: list[str], rows: list[list[str]], first: int
) -> dict[int, dict[str, str]]:
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path} has two columns called {repeated[0]!r}.")
    table = {}
    for line, row in enumerate(rows, start=first):
        values = [unguarded(value.strip()) for value in row]
        labels = names + [""] * (len(values) - len(names))
        values += [""] * (len(labels) - len(values))
        pairs = list(zip(labels, values, strict=True))
        if stray := [value for name, value in pairs if value and not name]:
            raise InputError(f"{path}, line {line}: {stray[0]!r} is in a column with no heading.")
        if any(values):
            table[line] = {name: value for name, value in pairs if name}
    return table


def _cell(value: str | float) -> str | float:
    if isinstance(value, str):
        return guarded(value)
    return int(value) if value == int(value) else round(value, _DECIMALS)
