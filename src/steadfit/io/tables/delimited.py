"""Text tables: CSV, TSV, whitespace and VizieR's downloads.

The csv module defines what a file means, and reads small ones. Arrow reads large ones, unless a
row is ragged or spans lines.
"""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol

import numpy as np

from steadfit.errors import InputError
from steadfit.io.tables.cells import TEXT, shows_decimal_comma
from steadfit.io.tables.layout import SAMPLE_LINES, Layout, find_layout, is_comment, split_rows
from steadfit.io.tables.names import matches, parse_unit, stated_unit, unbracketed, unit_in_name
from steadfit.io.tables.source import Source
from steadfit.io.tables.table import MAX_COLUMNS, Parsed, Table, find_column

BULK_BYTES = 2**18  # below it, the csv module is done long before Arrow has been imported
BANNER_LINES = 5  # in which a download names its archive
_SUMMARY = re.compile(r"(?i)((grand |sub)?totals?|sum|mean|average|median):?")


class _Rows(Protocol):
    def __len__(self) -> int: ...
    def last(self) -> Iterable[str]: ...
    def cells(self, at: int) -> np.ndarray: ...
    def numbers(self, at: int, markers: Sequence[str]) -> Parsed | None: ...


class _ListedRows(list[list[str]]):
    def last(self) -> list[str]:
        return self[-1]

    def cells(self, at: int) -> np.ndarray:
        return np.array([row[at].strip() for row in self], dtype=TEXT)

    def numbers(self, at: int, markers: Sequence[str]) -> None:
        """There is no quicker way than through the cells."""


def read_delimited(
    source: Source,
    head: list[str],
    wanted: Sequence[str],
    consulted: Sequence[str],
    decimal: str | None,
) -> Table:
    if any(line.count(mark) >= MAX_COLUMNS for line in head[:SAMPLE_LINES] for mark in ",;|\t"):
        raise InputError(f"{source.name} has more than {MAX_COLUMNS:,} columns, the limit.")
    layout = find_layout(head, wanted, source.name)
    used = [find_column(name, layout.names, source.name) for name in wanted]
    if decimal is None:
        sample = (row[at] for row in layout.sample for at in used if at < len(row))
        decimal = "," if shows_decimal_comma(sample) else "."
    # The first column shows a row of totals.
    expected = {0, *used, *(at for name in consulted for at in matches(name, layout.names))}
    rows = _all_rows(source, layout, expected, decimal)
    if not rows:
        raise InputError(f"{source.name} has a header but no rows of data.")
    from_vizier = any("VizieR" in line for line in head[:BANNER_LINES])
    table = Table(
        title=source.name,
        names=layout.names,
        rows=len(rows),
        cells=rows.cells,
        unit=lambda at: _unit(layout, at, from_vizier),
        place=lambda row: f"line {next(islice(_rows(source, layout), row, None))[0]}",
        decimal=decimal,
        first_row=layout.sample[0],
        parsed=rows.numbers,
    )
    _refuse_summary_row(table, rows.last())
    return table


def _all_rows(source: Source, layout: Layout, expected: Collection[int], decimal: str) -> _Rows:
    if source.size > BULK_BYTES:
        from steadfit.io.tables.bulk import BulkRows

        if rows := BulkRows(source, layout, expected, decimal):
            return rows
    return _ListedRows(cells for _, cells in _rows(source, layout))


def _rows(source: Source, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and cells."""
    width, line = len(layout.names), layout.start
    with source.open_text() as file:
        try:
            for at, cells in split_rows(_lines(file, layout, source.name), layout.delimiter):
                line = layout.start + at + 1
                if len(cells) != width:
                    cells = _mended(cells, layout, f"{source.name}, line {line}")
                if "\n" in "".join(cells):
                    _refuse_open_quote(cells, layout, f"{source.name}, line {line}")
                yield line, cells
        except csv.Error as error:
            raise InputError(
                f"{source.name}, after line {line}: {error}. Is a quotation mark left open?"
            ) from None


def _lines(file: Iterable[str], layout: Layout, title: str) -> Iterator[str]:
    """Those from the first row on."""
    for number, line in islice(enumerate(file, 1), layout.start, None):
        if "#" in line and is_comment(line) and layout.is_reordered_by(line):
            raise InputError(
                f"{title}, line {number} names the columns again, in another order. Read the two "
                "parts as separate files."
            )
        yield line


def _mended(cells: list[str], layout: Layout, place: str) -> list[str]:
    """A row of the wrong length, if the reason is plain and shifts no cell. Else an error."""
    width = len(layout.names)
    if layout.delimiter == " ":  # "< 0.5" is one cell
        joined = re.sub(r"(?:^|(?<=\0))([<>≤≥]=?)\0", r"\1", "\0".join(cells)).split("\0")
        if len(joined) == width:
            return joined
    # A delimiter may end only the header, or every row but the header.
    if len(cells) == width - 1 and not layout.names[-1]:
        return [*cells, ""]
    if len(cells) == width + 1 and not cells[-1].strip() and layout.rows_have_spare_cell:
        return cells[:-1]
    header = "the first row" if layout.header is None else f"the header (line {layout.header + 1})"
    hint = "Fill the gap, or quote a cell that holds the separator."
    if all(len(row) == len(cells) for row in layout.sample):
        hint = "Correct the header, or name all columns by position: col1, col2, ..."
    raise InputError(
        f"{place} has {len(cells)} cells, but {header} has {width}, so it is not clear which "
        f"column each belongs to. {hint}"
    )


def _refuse_open_quote(cells: list[str], layout: Layout, place: str) -> None:
    """A note may span lines. A cell that holds whole rows has swallowed them."""
    for cell in cells:
        if any(line.count(layout.delimiter) >= len(cells) - 1 for line in cell.split("\n")[1:]):
            raise InputError(f"{place} opens a quotation mark that takes in the rows below it.")


def _refuse_summary_row(table: Table, last: Iterable[str]) -> None:
    first = next(filter(None, map(str.strip, last)), "")
    if _SUMMARY.fullmatch(first):
        raise InputError(
            f"{table.title}, {table.place(table.rows - 1)} starts with {first!r}, so it seems to "
            "sum up the table. Delete the line, or start it with #."
        )


def _unit(layout: Layout, at: int, from_vizier: bool) -> Any:
    stated = layout.units[at] if layout.units else ""
    if not stated.strip(" -"):
        return unit_in_name(layout.names[at])
    # In VizieR's files, square brackets mean a logarithm.
    return parse_unit(stated, "cds") if from_vizier else stated_unit(unbracketed(stated))
