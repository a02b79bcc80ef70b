"""A file that can be opened more than once, within a size limit."""

import gzip
import io
import json
import os
import zlib
from pathlib import Path
from typing import IO

from steadfit.errors import InputError

MAX_BYTES = 4 * 2**30
HEAD_BYTES = 2**20
HEAD_LINES = 5000
SIGNATURE_BYTES = 16


class Source:
    """A plain file, a gzipped file or a pipe."""

    def __init__(self, path: str | os.PathLike[str], encoding: str | None) -> None:
        self.path = Path(path).expanduser()
        self.name = self.path.name
        self._held: bytes | None = None
        try:
            if self.path.suffix.lower() == ".gz":
                self._held = self._drain(gzip.open(self.path))  # noqa: SIM115
            elif not self.path.is_file():
                self._held = self._drain(self.path.open("rb"))
            self.size = self.path.stat().st_size if self._held is None else len(self._held)
            self._check_size(self.size)
            with self.open() as file:
                self.signature = file.read(SIGNATURE_BYTES)
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"Cannot read {path}: {reason}.") from None
        self.encoding = encoding or json.detect_encoding(self.signature)

    def open(self) -> IO[bytes]:
        return self.path.open("rb") if self._held is None else io.BytesIO(self._held)

    def open_text(self) -> IO[str]:
        """The text, with every kind of line end as a newline."""
        file = self.open()
        try:
            return io.TextIOWrapper(file, encoding=self.encoding, errors="replace")
        except LookupError:
            file.close()
            raise InputError(f"{self.encoding!r} is not the name of an encoding.") from None

    def head(self) -> list[str]:
        """The whole lines at the start, which hold any header."""
        with self.open_text() as file:
            text = file.read(HEAD_BYTES)
        lines = text.split("\n", HEAD_LINES)
        if len(text) == HEAD_BYTES and len(lines) == 1:
            raise InputError(f"{self.name} is not a table: its first line is longer than 1 MiB.")
        return lines[:-1] if len(text) == HEAD_BYTES or len(lines) > HEAD_LINES else lines

    def _drain(self, file: io.BufferedIOBase) -> bytes:
        held = io.BytesIO()
        with file:
            while chunk := file.read(HEAD_BYTES):
                held.write(chunk)
                self._check_size(held.tell())
        return held.getvalue()

    def _check_size(self, size: int) -> None:
        if size > MAX_BYTES:
            raise InputError(
                f"{self.name} is larger than {MAX_BYTES / 2**30:g} GiB, the limit for a table. "
                "Load the columns that you need and pass them to steadfit.Data."
            )
