"""The named arrays in a .npy, .npz, FITS or HDF5 file, left on disk where the format allows."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from steadfit.errors import InputError

_MISSING = ("_FillValue", "missing_value")


class Decoded:
    """An HDF5 data set as the netCDF conventions define it: unpacked, and NaN where missing."""

    dtype = np.dtype(float)

    def __init__(self, dataset: Any, missing: list[Any]) -> None:
        self.dataset, self.missing = dataset, missing
        self.shape, self.ndim, self.chunks = dataset.shape, dataset.ndim, dataset.chunks
        self.scale = dataset.attrs.get("scale_factor", 1.0)
        self.offset = dataset.attrs.get("add_offset", 0.0)

    def __getitem__(self, index: Any) -> np.ndarray:
        packed = self.dataset[index]
        values = packed.astype(float) * self.scale + self.offset
        return np.where(np.isin(packed, self.missing), np.nan, values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)


def decoded(value: Any) -> Any:
    """`value` itself, unless it is an HDF5 data set that is packed or marks missing cells."""
    if isinstance(value, list | tuple) and len(value) and hasattr(value[0], "fillvalue"):
        return [decoded(term) for term in value]
    if not hasattr(value, "fillvalue") or value.dtype.kind not in "iuf":
        return value
    marks = [mark for key in _MISSING for mark in np.ravel(value.attrs.get(key, []))]
    # What HDF5 gives for cells that were never written. A mask or a gain may well mean 0 or 1.
    marks += [value.fillvalue] * (value.fillvalue not in (0, 1) and value.dtype.itemsize > 1)
    # A mark saved in double precision must still match single-precision cells.
    kind = value.dtype.type if value.dtype.kind == "f" else float
    missing = [kind(mark) for mark in marks if isinstance(mark, np.number)]
    packed = "scale_factor" in value.attrs or "add_offset" in value.attrs
    return Decoded(value, missing) if missing or packed else value


@dataclass
class Stored:
    """An array that is read only when sliced, without its axes of length one."""

    source: Any
    swapped: bool = False
    axes: dict[str, tuple[int, np.ndarray]] = field(default_factory=dict)
    """What a header says: for "time" or "frequency", its axis in `source` and its values."""
    dimensions: dict[int, str] = field(default_factory=dict)
    """The names that netCDF or HDF5 gives to the axes of `source`."""
    chunks = None  # like HDF5's and Zarr's arrays, by which `flag` knows not to read it whole

    @property
    def kept(self) -> list[int]:
        """The axes of `source` that show, in the order in which they show."""
        long = [axis for axis, length in enumerate(self.source.shape) if length != 1]
        return long[::-1] if self.swapped else long

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape[axis] for axis in self.kept)

    @property
    def ndim(self) -> int:
        return len(self.kept)

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        """For slices, and increasing row numbers. `...` may come first."""
        parts = [
            part for part in (index if isinstance(index, tuple) else (index,)) if part is not ...
        ]
        parts = [slice(None)] * (self.ndim - len(parts)) + parts
        chosen = dict(zip(self.kept, parts, strict=True))
        values = self.source[tuple(chosen.get(axis, 0) for axis in range(len(self.source.shape)))]
        return np.asanyarray(values).T if self.swapped else np.asanyarray(values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)


@contextmanager
def open_arrays(path: str | os.PathLike[str]) -> Iterator[dict[str, Stored]]:
    """The file's numeric arrays by name. They can be read until the block ends."""
    file = Path(path).expanduser()
    opener = _opener(file)
    if not file.is_file():
        raise InputError(f"Cannot read {path}: there is no such file.")
    if opener is None:
        known = ", ".join(end for ends in _OPENERS for end in ends)
        raise InputError(f"Cannot tell the format of {path}. Its name must end in one of {known}.")
    with ExitStack() as stack:
        try:
            found = opener(file, stack)
        except Exception as error:  # a damaged file can surface as almost any error
            raise InputError(f"Cannot read {path}: {error}") from error
        yield {
            key: array
            for key, array in found.items()
            if array.dtype.kind in "biufc" and array.source.shape and array.ndim
        }


def is_array_file(path: str | os.PathLike[str]) -> bool:
    return _opener(Path(path)) is not None


def _opener(file: Path) -> Callable[[Path, ExitStack], dict[str, Stored]] | None:
    return next((call for ends, call in _OPENERS.items() if file.name.lower().endswith(ends)), None)


def _npy(file: Path, stack: ExitStack) -> dict[str, Stored]:
    return {file.stem: Stored(np.lib.format.open_memmap(file, mode="r"))}


def _npz(file: Path, stack: ExitStack) -> dict[str, Stored]:
    archive = stack.enter_context(np.lib.npyio.NpzFile(stack.enter_context(file.open("rb"))))
    found = {}
    for name in archive:
        try:
            found[name] = Stored(np.asarray(archive[name]))
        except ValueError as error:
            if "allow_pickle" not in str(error):  # a dict of settings is no reason to stop
                raise
    return found


def _hdf5(file: Path, stack: ExitStack) -> dict[str, Stored]:
    import h5py

    found = {}

    def visit(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            scales = [dim[0].name if len(dim) else dim.label for dim in item.dims]
            found[name] = Stored(decoded(item), dimensions=dict(enumerate(scales)))

    stack.enter_context(h5py.File(file, "r")).visititems(visit)
    return found


def _fits(file: Path, stack: ExitStack) -> dict[str, Stored]:
    from astropy.io import fits

    found: dict[str, Stored] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fits.verify.VerifyWarning)
        warnings.filterwarnings("error", "File may have been truncated")
        for number, hdu in enumerate(stack.enter_context(fits.open(file))):
            taken = {"", *(key.split("/")[0] for key in found)}
            name = str(number) if hdu.name in taken else hdu.name
            if hdu.data is None:
                continue
            if hdu.is_image:
                found[name] = Stored(hdu.data, axes=_header_axes(hdu.header, hdu.data.shape))
            else:
                found |= {f"{name}/{c.name}": Stored(_column(hdu.data, c)) for c in hdu.columns}
    return found


def _column(table: Any, column: Any) -> np.ndarray:
    """With NaN for TNULL, which marks an integer's missing value before it is scaled."""
    values = table[column.name]
    if not isinstance(column.null, int) or values.dtype.kind not in "iuf":
        return values
    return np.where(np.asarray(table)[column.name] == column.null, np.nan, values)


def _header_axes(header: Any, shape: tuple[int, ...]) -> dict[str, tuple[int, np.ndarray]]:
    """The linear time and frequency axes of an image, in the header's own units."""
    axes = {}
    for axis, length in enumerate(shape):
        n = len(shape) - axis
        kind = str(header.get(f"CTYPE{n}", "")).lower()
        step = header.get(
            f"CD{n}_{n}", header.get(f"CDELT{n}", 1.0) * header.get(f"PC{n}_{n}", 1.0)
        )
        offsets = step * (np.arange(1.0, length + 1) - header.get(f"CRPIX{n}", 0.0))
        start = header.get(f"CRVAL{n}", 0.0)
        values = start * np.exp(offsets / start) if kind.endswith("-log") else start + offsets
        if length > 1 and kind.startswith("freq"):
            axes["frequency"] = axis, values
        elif length > 1 and kind.startswith(("time", "utc", "mjd", "jd")):
            axes["time"] = axis, values
    return axes


_OPENERS: dict[tuple[str, ...], Callable[[Path, ExitStack], dict[str, Stored]]] = {
    (".npy",): _npy,
    (".npz",): _npz,
    (".fits", ".fit", ".fts", ".fits.gz", ".fit.gz", ".fits.fz"): _fits,
    (".h5", ".hdf5", ".hdf", ".nc"): _hdf5,
}
