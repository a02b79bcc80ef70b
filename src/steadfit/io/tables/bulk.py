"""The columns of a large text table, which Arrow holds.

Only what is asked for as numbers is converted, so no identifier is rounded or loses a zero.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from steadfit.io.tables.blocks import as_text, in_threads, read_blocks
from steadfit.io.tables.cells import MISSING, TEXT, to_number
from steadfit.io.tables.layout import Layout
from steadfit.io.tables.source import Source
from steadfit.io.tables.table import Parsed

TRIAL_CELLS = 100
_SWAP_MARKS = bytes.maketrans(b",.", b".,")


class BulkRows:
    """Reads the `expected` columns at once, and all as text if that ever proves too little.

    It has no rows if the file has one that is ragged or spans lines.
    """

    def __init__(
        self, source: Source, layout: Layout, expected: Collection[int], decimal: str
    ) -> None:
        self._source, self._layout, self._decimal = source, layout, decimal
        types = {str(at): _type_of(at, layout.sample, decimal) for at in expected}
        self._blocks = read_blocks(source, layout, types, decimal)

    def __len__(self) -> int:
        return sum(map(len, self._blocks))

    def last(self) -> Iterator[str]:
        cells = (self._chunks(at)[-1][-1].as_py() for at in range(len(self._layout.names)))
        return ("" if cell is None else str(cell) for cell in cells)

    def cells(self, at: int) -> np.ndarray:
        """Integers, if they stand for the text without loss. Otherwise the text."""
        if any(chunk.type != pa.string() for chunk in self._chunks(at)):
            self._read_all()
        text = pa.chunked_array(self._chunks(at))
        integers = None if text.null_count else _cast(text, pa.int64())
        if integers is not None and not _has_leading_zero(text):
            return integers
        return np.strings.strip(text.fill_null("").to_numpy().astype(TEXT))

    def numbers(self, at: int, markers: Sequence[str]) -> Parsed | None:
        """A column's numbers and limit signs, or None if some cell needs a closer look."""
        convert = partial(_numbers, markers=markers, decimal=self._decimal)
        parts = list(in_threads(convert, self._chunks(at)))
        if None in parts:
            return None
        values, signs = map(np.concatenate, zip(*parts, strict=True))
        return values, signs

    def _chunks(self, at: int) -> list[pa.Array]:
        if str(at) not in self._blocks[0].column_names:
            self._read_all()
        return [chunk for block in self._blocks for chunk in block[str(at)].chunks]

    def _read_all(self) -> None:
        types = as_text(range(len(self._layout.names)))
        self._blocks = read_blocks(self._source, self._layout, types, self._decimal)


def _type_of(at: int, sample: list[list[str]], decimal: str) -> pa.DataType:
    """A column that starts with fractions is converted as it is read, which is quickest."""
    cells = [row[at] for row in sample if at < len(row) and row[at]]
    kinds = {type(to_number(cell, decimal)) for cell in cells if cell.lower() != "nan"}
    return pa.float64() if float in kinds and kinds <= {int, float} else pa.string()


def _numbers(cells: pa.Array, markers: Sequence[str], decimal: str) -> Parsed | None:
    if cells.type != pa.string():
        return _to_numpy(cells), np.zeros(len(cells), np.int8)
    for digits, signs in _readings(cells, markers):
        values = _cast(digits if decimal == "." else _with_marks_swapped(digits), pa.float64())
        if values is not None:
            return values, signs
    return None


def _readings(text: pa.Array, markers: Sequence[str]) -> Iterator[tuple[pa.Array, np.ndarray]]:
    """The digits and limit signs of the cells, cleaned further each time. Most need nothing."""
    signs = np.zeros(len(text), np.int8)
    yield text, signs
    text = pc.ascii_trim_whitespace(text)
    yield text, signs
    signs = _mask(pc.starts_with(text, ">")).astype(np.int8) - _mask(pc.starts_with(text, "<"))
    digits = pc.ascii_ltrim(text, "<>")
    yield digits, signs
    missing = pc.or_(
        pc.is_in(pc.ascii_lower(text), pa.array(MISSING)),
        pc.is_in(text, pa.array(markers, pa.string())),
    )
    yield pc.if_else(missing, None, digits), np.where(_mask(missing), 0, signs)


def _cast(text: Any, kind: pa.DataType) -> np.ndarray | None:
    try:
        text[:TRIAL_CELLS].cast(kind)  # Arrow words an error for every bad cell, which is slow
        return _to_numpy(text.cast(kind))
    except pa.ArrowInvalid:
        return None


def _to_numpy(numbers: Any) -> np.ndarray:
    """Arrow's own conversion imports pandas, which takes as long as reading a million rows."""
    whole = isinstance(numbers, pa.Array) and not numbers.null_count
    return np.from_dlpack(numbers) if whole else numbers.to_numpy(zero_copy_only=False)


def _mask(condition: Any) -> np.ndarray:
    return condition.fill_null(False).to_numpy(zero_copy_only=False)


def _has_leading_zero(text: pa.ChunkedArray) -> bool:
    padded = pc.and_(pc.starts_with(text, "0"), pc.greater(pc.binary_length(text), 1))
    return bool(pc.any(padded).as_py())


def _with_marks_swapped(text: pa.Array) -> pa.Array:
    """Decimal commas become points, and points become commas, which no number has."""
    nulls, offsets, characters = text.buffers()
    swapped = pa.py_buffer(characters.to_pybytes().translate(_SWAP_MARKS))
    return pa.Array.from_buffers(text.type, len(text), [nulls, offsets, swapped], -1, text.offset)
