"""A waterfall as a whole: its checks, and the two kinds of pass that are ever made over it.

`reduce` maps a function over the blocks and adds up the small summaries that it returns.
`collect` maps one that returns a value for each cell. Nothing else touches the data, so the same
code serves tensors, memory-mapped files and Dask arrays.
"""

import math
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadfit.data import as_tensor
from steadfit.data.chunked import is_dask
from steadfit.errors import InputError
from steadfit.problem.target import CACHE_ELEMENTS, GPU_ELEMENTS
from steadfit.waterfall.blocks import Arrays, Block

RESIDENT_CELLS = 2**23
"""Up to this size a waterfall is converted once. A larger one is read again in every pass."""


def added(first: Any, second: Any) -> Any:
    """The sum of two tensors, or of two named tuples of tensors."""
    if isinstance(first, tuple):
        return type(first)(*map(added, first, second))
    return first + second


class Census(NamedTuple):
    """How many cells of each channel are valid, and the range of their values."""

    counts: Tensor
    low: Tensor
    high: Tensor
    least_error: Tensor

    def merged(self, other: "Census") -> "Census":
        return Census(
            self.counts + other.counts,
            self.low.minimum(other.low),
            self.high.maximum(other.high),
            self.least_error.minimum(other.least_error),
        )


class Cells:
    """The cells of a waterfall on this machine.

    Args:
        arrays: From `aligned`.
        device: Where the blocks are put.
        by_channel: Make blocks of whole channels, not of whole rows.
        scale: Make the blocks so many times larger than fits in a core's cache.
    """

    def __init__(
        self, arrays: Arrays, device: torch.device, by_channel: bool = False, scale: int = 1
    ) -> None:
        self.arrays, self.device, self.by_channel = arrays, device, by_channel
        self.times, self.channels = arrays.waterfall.shape
        self.block_cells = CACHE_ELEMENTS * scale if device.type == "cpu" else GPU_ELEMENTS // 8
        self.resident = self._load()
        census = self._census()
        self.counts, self.used = census.counts, int(census.counts.sum())
        self.range = float(census.high - census.low)
        if not self.used:
            raise InputError(
                "waterfall has no valid cell: each is NaN, infinite or masked, or has such a gain "
                "or yerr. In mask, True means that a cell is left out."
            )
        if census.least_error <= 0:
            raise InputError(
                f"yerr must be positive, but it is {float(census.least_error):g} in a valid cell. "
                "To leave such cells out, pass mask=(yerr <= 0)."
            )

    def _load(self) -> list[Block] | None:
        on_device = isinstance(self.arrays.waterfall, Tensor) and self.device.type != "cpu"
        if self.times * self.channels > RESIDENT_CELLS and not on_device:
            return None
        return list(self.arrays.blocks(self.block_cells, self.by_channel, self.device))

    def _census(self) -> Census:
        channels = self.channels

        def count(block: Block) -> Census:
            data = block.data
            low, high = data.aminmax()
            counts = data.new_full(data.shape[1:], len(data))
            if not block.complete:
                low, high = (
                    data.where(block.valid, math.inf).min(),
                    data.where(block.valid, -math.inf).max(),
                )
                counts = block.valid.sum(0, dtype=data.dtype)
            error = data.new_ones(()) if block.yerr is None else block.yerr.min()
            return Census(block.widened(counts, channels), low, high, error)

        return self.reduce(count, Census.merged)

    def blocks(self) -> Iterable[Block]:
        return self.resident or self.arrays.blocks(self.block_cells, self.by_channel, self.device)

    def reduce[Summary](
        self,
        summarise: Callable[[Block], Summary],
        combine: Callable[[Summary, Summary], Summary] = added,
    ) -> Summary:
        """One pass: a summary of each block, all combined into one."""
        return reduce(combine, map(summarise, self.blocks()))

    def collect(self, evaluate: Callable[[Block], Tensor]) -> Any:
        """One pass: a value for each cell. Those of a large waterfall go to a temporary file."""
        shape = (self.times, self.channels)
        values = (
            torch.empty(shape, dtype=torch.float64, device=self.device)
            if self.resident
            else _on_disk(shape)
        )
        for block in self.blocks():
            values[block.rows, block.channels] = evaluate(block)
        return values

    def sample(self, count: int) -> Block:
        """So many rows, or all that there are, spread over the whole observation."""
        count = min(count, self.times)
        edges = np.arange(count + 1) * self.times // count
        # Irregular, so that a periodic transmitter cannot be on in every one of them.
        jitter = np.arange(count) * (math.sqrt(5) - 1) / 2 % 1
        rows = edges[:-1] + (jitter * np.diff(edges)).astype(int)
        return self._fetch(self.arrays.cut(rows, slice(None))).block(rows, slice(None), self.device)

    def _fetch(self, arrays: Arrays) -> Arrays:
        return arrays


def _on_disk(shape: tuple[int, int]) -> Tensor:
    """A tensor in a temporary file, which goes when the tensor does."""
    folder, size = tempfile.gettempdir(), 8 * math.prod(shape)
    if shutil.disk_usage(folder).free < size:  # writing to the map would kill the process
        raise InputError(
            f"A value for each cell takes {size / 1e9:.1f} GB, for which {folder} has no room. Set "
            "the environment variable TMPDIR to a larger folder, or pass a Dask array."
        )
    with tempfile.TemporaryFile() as file:
        return torch.from_numpy(np.memmap(file, np.float64, "w+", shape=shape))


def aligned(waterfall: Any, gain: Any, yerr: Any, mask: Any) -> tuple[Arrays, tuple[int, ...]]:
    """The inputs with (time, channel) as their last axes, and the waterfall's own shape."""
    waterfall = _sliceable(waterfall, "waterfall")
    given = tuple(waterfall.shape)
    if len(given) not in (1, 2) or 0 in given:
        raise InputError(
            f"waterfall must be a spectrum (channels,) or an array (times, channels), with at "
            f"least one cell, but it has shape {given}. Flag each polarisation or baseline alone."
        )
    if len(given) == 1:
        waterfall = waterfall[:][None]
    others = {"gain": gain, "yerr": yerr, "mask": mask}
    shape = tuple(waterfall.shape)
    return Arrays(waterfall, *(_beside(v, name, shape, given) for name, v in others.items())), given


def _sliceable(value: Any, name: str) -> Any:
    """Arrays, memory maps, HDF5 data sets and Dask arrays stay unread. The rest become tensors."""
    dtype = getattr(value, "dtype", None)
    if getattr(dtype, "kind", "") == "c" or getattr(dtype, "is_complex", False):
        raise InputError(
            f"{name} is complex, and the likelihood is for real values. Pass the amplitude, "
            "abs(...), or flag the real and imaginary parts one after the other."
        )
    value = value.data if hasattr(value, "coords") else value  # xarray
    lazy = isinstance(value, np.ndarray) or hasattr(value, "chunks")
    if not lazy or getattr(dtype, "kind", "") not in "biuf":
        return as_tensor(value, name)
    if any(map(math.isnan, value.shape)):
        raise InputError(f"{name} has chunks of unknown size. Call {name}.compute_chunk_sizes().")
    return value


def _beside(value: Any, name: str, shape: tuple[int, ...], given: tuple[int, ...]) -> Any:
    if value is None:
        return None
    if name == "gain" and isinstance(value, list | tuple) and any(map(is_dask, value)):
        value = sys.modules["dask.array"].stack(value)
    array = _sliceable(value, name)
    own = tuple(array.shape)
    if len(own) < 2:
        array = array[...].reshape(1, -1)
    elif name == "gain" and len(own) == 2 and len(given) == 1:
        array = array[...][:, None]  # a spectrum's gain may be (terms, channels)
    fits = all(n in (1, m) for n, m in zip(array.shape[-2:], shape, strict=True))
    if fits and len(own) <= (3 if name == "gain" else 2) and 0 not in own:
        return array
    hint = ""
    if own[-2:] == shape[::-1]:
        hint = " Its axes seem to be swapped: transpose it."
    elif own == shape[:1]:
        hint = f" For one value a time, pass {name}[:, None]."
    elif name == "gain":
        hint = " The gains of several terms go along a first axis."
    raise InputError(
        f"{name} has shape {own}, but waterfall has shape {given}, with channels last. "
        f"Give one value, one for each channel, or one for each cell.{hint}"
    )
