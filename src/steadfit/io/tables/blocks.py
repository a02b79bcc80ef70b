"""The rows of a large text table, split into cells by Arrow, a block of lines at a time."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from steadfit.io.tables.layout import COMMENT_MARK, Layout, is_comment
from steadfit.io.tables.source import Source

BLOCK_CHARACTERS = 2**21
CHARACTERS_PER_COLUMN = 2**12  # a block has a cost for each column, so wide tables get long ones

# A pattern that starts with the mark is found many times faster than one that starts with the line.
_COMMENT = re.compile(rf"{COMMENT_MARK}(?<=\n#).*")
_INDENTED_COMMENT = re.compile(rf"\n[ \t]+{COMMENT_MARK}.*")
_NOTE = re.compile(rf"{COMMENT_MARK}(?<=\s#).*")


Types = Mapping[str, pa.DataType]
"""The columns to read, named by their index."""


def as_text(columns: Iterable[int | str]) -> Types:
    return dict.fromkeys(map(str, columns), pa.string())


def read_blocks(source: Source, layout: Layout, types: Types, decimal: str) -> list[pa.Table]:
    """A table for each block, or none at all if a row is ragged or spans lines.

    A block in which a cell is not of its column's type is held as text.
    """
    try:
        parse = partial(_parse, layout=layout, types=types, decimal=decimal)
        return [table for table in in_threads(parse, _blocks(source, layout)) if len(table)]
    except pa.ArrowInvalid:
        return []


def in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Like `Executor.map`, but that would take in the whole file before it starts."""
    threads = pa.cpu_count()  # which follows OMP_NUM_THREADS
    running: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)


def _blocks(source: Source, layout: Layout) -> Iterator[str]:
    """Whole lines from the first row on, with a line end before and after each."""
    size = max(BLOCK_CHARACTERS, CHARACTERS_PER_COLUMN * len(layout.names))
    with source.open_text() as file:
        next(islice(file, layout.start, layout.start), None)
        while block := file.read(size):
            yield f"\n{block}{file.readline()}\n"


def _parse(block: str, layout: Layout, types: Types, decimal: str) -> pa.Table:
    if "#" in block and any(map(layout.is_reordered_by, set(_NOTE.findall(block)))):
        raise pa.ArrowInvalid("the header comes again, in another order")
    by_blanks = layout.delimiter == " "
    lines = _words(block) if by_blanks else _delimited(block, layout)
    split = partial(_split, lines, layout, decimal)
    if '"' not in block:
        try:
            table = split(types)
        except pa.ArrowInvalid:
            table = split(as_text(types))
        if by_blanks or not _empty_rows(table).any():
            return table
    # Only the whole row shows whether it is empty, or has a quote that runs past its end.
    table = split(as_text(range(len(layout.names))))
    if '"' in block and any(pc.any(pc.match_substring(text, "\n")).as_py() for text in table):
        raise pa.ArrowInvalid("a cell spans lines")
    if by_blanks and any(text.null_count for text in table):
        raise pa.ArrowInvalid("a stray quote has kept blanks that are no cell")
    if not by_blanks and (empty := _empty_rows(table)).any():
        table = table.filter(~empty)
    return table.select(list(types))


def _split(lines: bytes, layout: Layout, decimal: str, types: Types) -> pa.Table:
    names = list(as_text(range(len(layout.names))))
    return csv.read_csv(
        pa.BufferReader(lines),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(lines)),
        csv.ParseOptions(
            delimiter=layout.delimiter,
            invalid_row_handler=partial(_on_ragged_row, delimiter=layout.delimiter),
        ),
        csv.ConvertOptions(
            include_columns=list(types),
            column_types=types,
            decimal_point=decimal,
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
            check_utf8=False,
        ),
    )


def _on_ragged_row(row: csv.InvalidRow, delimiter: str) -> str:
    is_empty = not row.text.replace(delimiter, "").strip()
    return "skip" if is_empty or (is_comment(row.text) and "\n" not in row.text) else "error"


def _delimited(block: str, layout: Layout) -> bytes:
    """The lines without comments, and without the spaces that would hide a quote from Arrow."""
    delimiter = layout.delimiter
    for comment in (_COMMENT, _INDENTED_COMMENT):
        if "#" in block:
            block = comment.sub("", block)
    if '"' in block and ' "' in block:
        block = re.sub(f'(?<=[\n{delimiter}]) +"', '"', block)
    # A delimiter may end only the header, or every row but the header.
    if not layout.names[-1] and all(len(row) < len(layout.names) for row in layout.sample):
        block = block.replace("\n", f"{delimiter}\n")
    elif layout.rows_have_spare_cell:
        block = block.replace(f"{delimiter}\n", "\n")
    return block.encode()


def _words(block: str) -> bytes:
    """The lines without notes, and with exactly one space between their words."""
    lines = (_NOTE.sub("", block) if "#" in block else block).replace("\t", " ").encode()
    codes = np.frombuffer(lines, np.uint8)
    spare = (codes[:-1] == ord(" ")) & (codes[1:] <= ord(" "))
    if b'"' in lines:
        spare &= ~np.logical_xor.accumulate(codes[:-1] == ord('"'))
    if spare.any():
        codes = codes[np.append(~spare, True)]
    indent = (codes[:-1] == ord("\n")) & (codes[1:] == ord(" "))
    if indent.any():
        codes = codes.copy()
        codes[1:][indent] = ord("\n")  # Arrow passes over empty lines
    return codes.tobytes()


def _empty_rows(table: pa.Table) -> np.ndarray:
    empty = np.ones(len(table), bool)
    for cells in sorted(table, key=lambda cells: cells.type == pa.string()):  # numbers are quicker
        if cells.type == pa.string():
            empty &= ~(pc.binary_length(pc.ascii_ltrim_whitespace(cells)).to_numpy() > 0)
        else:
            empty &= cells.is_null().to_numpy() if cells.null_count else False
        if not empty.any():
            break
    return empty
