"""Telling a file's format from its content, and handing astronomy's formats to astropy."""

import io
import os
import re
import warnings
from collections.abc import Sequence
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from steadfit.errors import InputError
from steadfit.io.tables.cells import is_number, to_number
from steadfit.io.tables.delimited import read_delimited
from steadfit.io.tables.layout import SAMPLE_LINES
from steadfit.io.tables.memory import from_memory
from steadfit.io.tables.source import Source
from steadfit.io.tables.table import Table

_DESCRIPTION = re.compile(r"(?im)^Byte-by-byte Description of file:(.*)$")
_NULL = re.compile(r"(?:\S*\? ?)?= ?(\S+)")  # in the forms that astropy leaves in the description
_SEXTRACTOR = re.compile(r"# {3}1 [A-Z][A-Z0-9_]*( .*)?\n+# +\d+ [A-Z]")
_IPAC_HEADER_LINES = 4  # at most, between bars; its rows have none
_NOT_READ = {
    b"PK\x03\x04": "a spreadsheet or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x89HDF": "an HDF5 file",
    b"PAR1": "a Parquet file",
    b"\x93NUMPY": "a NumPy array",
    b"%PDF": "a PDF",
    b"\x1f\x8b": "gzipped, though its name does not end in .gz",
}


def open_table(
    origin: Any,
    wanted: Sequence[str],
    consulted: Sequence[str],
    *,
    decimal: str | None,
    encoding: str | None,
    hdu: int | str | None,
    readme: str | os.PathLike[str] | None,
) -> Table:
    """The table in a file, or one that is already in memory.

    The `wanted` columns must be there, and identify the header. Those in `consulted` may be there,
    and are read in the same pass.
    """
    if not isinstance(origin, str | os.PathLike):
        return from_memory(origin, "the table", decimal)
    source = Source(origin, encoding)
    if source.signature.startswith(b"SIMPLE  ="):
        return from_memory(_by_astropy(source, "fits", hdu, None), source.name, decimal)
    head = _text_head(source)
    description = Path(readme) if readme else _readme_beside(source)
    kind = "cds" if description else _kind_of_text(head)
    if hdu is not None and kind != "votable":
        raise InputError(f"hdu picks a table of a FITS file or VOTable; {source.name} is neither.")
    if kind is None:
        return read_delimited(source, head, wanted, consulted, decimal)
    return from_memory(_by_astropy(source, kind, hdu, description), source.name, decimal)


def _text_head(source: Source) -> list[str]:
    kind = next((kind for at, kind in _NOT_READ.items() if source.signature.startswith(at)), None)
    head = [] if kind else source.head()
    if kind or any("\0" in line for line in head[:SAMPLE_LINES]):
        raise InputError(
            f"{source.name} is {kind or 'not text, or its encoding is unknown'}. Save it as CSV, "
            "or load it with pandas or astropy and pass the table to steadfit.read."
        )
    return head


def _kind_of_text(head: list[str]) -> str | None:
    text = "\n".join(head).lstrip()
    if text.startswith("# %ECSV"):
        return "ecsv"
    if text.startswith("<") and "<VOTABLE" in text:
        return "votable"
    if _DESCRIPTION.search(text):
        return "mrt"
    first_row = next((line for line in head if line.strip() and line[0] != "#"), "")
    if _SEXTRACTOR.match(text) and all(map(is_number, first_row.split())):
        return "sextractor"
    filled = (line.strip() for line in head if line.strip() and not line.startswith("\\"))
    body = list(islice(filled, _IPAC_HEADER_LINES + 1))
    if body and body[0].startswith("|") and body[0].endswith("|") and "|" not in body[-1]:
        return "ipac"
    return None


def _readme_beside(source: Source) -> Path | None:
    """The CDS ReadMe in the same folder, if it describes this file."""
    readme = source.path.with_name("ReadMe") if source.path.is_file() else None
    if readme is None or not readme.is_file():
        return None
    described = " ".join(_DESCRIPTION.findall(readme.read_text("utf-8", "replace")))
    name = source.name.removesuffix(".gz")
    return readme if any(fnmatch(name, part) for part in re.split(r"[,\s]+", described)) else None


def _by_astropy(source: Source, kind: str, hdu: int | str | None, readme: Path | None) -> Any:
    from astropy.io.votable.exceptions import VOWarning
    from astropy.units import UnitsWarning

    try:
        with warnings.catch_warnings():
            # These are about any column of the file. Those in use are checked later.
            warnings.simplefilter("ignore", UnitsWarning)
            warnings.simplefilter("ignore", VOWarning)
            if kind in ("fits", "votable"):
                return (_read_fits if kind == "fits" else _read_votable)(source, hdu)
            return _read_text(source, kind, readme)
    except Exception as error:  # astropy has no one type for a damaged file
        where = _line_of_quoted_cell(source, str(error)) if kind != "fits" else ""
        raise InputError(f"Cannot read {source.name}{where} as {kind.upper()}: {error}") from error


def _read_fits(source: Source, hdu: int | str | None) -> Any:
    """TNULL marks an integer before it is scaled. Astropy's tables compare it with the scaled."""
    from astropy.io import fits
    from astropy.table import MaskedColumn
    from astropy.table import Table as AstropyTable

    with source.open() as file, fits.open(file, memmap=False, character_as_bytes=True) as hdus:
        chosen = [each for each in (hdus if hdu is None else [hdus[hdu]]) if not each.is_image]
        if not chosen:
            raise ValueError("it has no table." if hdu is None else f"hdu {hdu!r} is no table.")
        rows, gaps = chosen[0].data, {}
        for column in rows.columns:
            if isinstance(column.null, int) and _is_unscaled_null(column):
                gaps[column.name], column.null = np.asarray(rows)[column.name] == column.null, None
        table = AstropyTable.read(hdus, format="fits", hdu=hdu, unit_parse_strict="silent")
    for name, gap in gaps.items():
        table[name] = MaskedColumn(table[name], mask=gap)
    return table


def _is_unscaled_null(column: Any) -> bool:
    """For an unsigned column astropy writes the scaled value, and others an end of the range."""
    if column.bscale in (None, "", 1) and column.bzero in (2**15, 2**31, 2**63):
        return column.null < 0 or column.null == column.bzero - 1
    return bool(column.bscale or column.bzero)


def _read_votable(source: Source, hdu: int | str | None) -> Any:
    from astropy.table import Table as AstropyTable

    with source.open() as file:
        content = file.read()
    if re.search(rb"<(\w+:)?STREAM[^>]{0,1000}href", content):
        raise ValueError("its rows are in another file or at an address, which is not followed.")
    return AstropyTable.read(
        io.BytesIO(content), format="votable", table_id=hdu, use_names_over_ids=True
    )


def _read_text(source: Source, kind: str, readme: Path | None) -> Any:
    from astropy.io import ascii as text_formats
    from astropy.table import MaskedColumn

    with source.open_text() as file:
        lines = [line.rstrip("\n") for line in file if line.strip()]
    if kind not in ("cds", "mrt"):
        return text_formats.read(lines, format=kind, guess=False)
    if readme is None:
        reader = text_formats.Mrt()
    else:
        reader = text_formats.Cds(readme=str(readme.expanduser().resolve(strict=True)))
        reader.data.table_name = source.name.removesuffix(".gz")
    reader.data.fill_values = [("", "0")]  # blank cells are masked, as astropy's `read` has it
    table = reader.read(lines)
    for column in reader.header.cols:
        # Astropy compares text, so that "?=-99" would miss a cell of -99.0.
        said = _NULL.match(column.description or "")
        null = to_number(
            (said[1] if said else getattr(column, "null", None) or "").rstrip(",;"), "."
        )
        if null is not None and (cells := table[column.name]).dtype.kind in "fi":
            table[column.name] = MaskedColumn(cells, mask=np.ma.filled(cells == null, True))
    return table


def _line_of_quoted_cell(source: Source, message: str) -> str:
    """Astropy quotes a cell that it cannot convert, but does not say where it is."""
    if quoted := re.search(r"(?:to float|base 10): (?:np\.str_\()?'(.+?)'", message):
        cell = re.compile(rf"(?<![\w.]){re.escape(quoted[1])}(?![\w.])")
        with source.open_text() as file:
            lines = [at for at, line in enumerate(file, 1) if line[0] != "#" and cell.search(line)]
        return f", line {lines[0]}," if lines else ""
    return ""
