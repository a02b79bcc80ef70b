"""The same passes over a Dask array: each chunk is summarised by the worker that holds it."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import dask
import dask.array
import numpy as np
import torch
from torch import Tensor

from steadfit.data.chunked import is_dask
from steadfit.waterfall.blocks import Arrays, Block
from steadfit.waterfall.cells import Cells, added

FAN_IN = 8

Split = Callable[..., Iterator[Block]]


class ClusterCells(Cells):
    """Cells in Dask arrays, computed by whichever scheduler or client the user has set up."""

    def _load(self) -> None:
        self.axis = int(self.by_channel)
        lead = next(
            (a for a in self.arrays if is_dask(a) and a.shape[-2:] == (self.times, self.channels)),
            dask.array.empty((self.times, self.channels)),
        )
        if lead.numblocks[-1 - self.axis] > 1:
            lead = lead.rechunk({-1 - self.axis: -1, self.axis - 2: "auto"})
        self.lengths = lead.chunks[self.axis - 2]
        columns = [self._pieces(array) for array in self.arrays]
        self.chunks = list(zip(*columns, strict=True))
        self.split = partial(
            Arrays.blocks, cells=self.block_cells, by_channel=self.by_channel, device=self.device
        )

    def _pieces(self, array: Any) -> list[Any]:
        """An input, cut at the chunks' edges. One that all chunks share is sent whole."""
        if isinstance(array, Tensor):
            array = array.detach().cpu().numpy()
        if array is None or array.shape[self.axis - 2] == 1:
            return [dask.delayed(array)] * len(self.lengths)
        layout = [-1] * array.ndim
        layout[self.axis - 2] = self.lengths
        if not is_dask(array):
            array = dask.array.from_array(array, chunks=tuple(layout), name=False)
        return list(array.rechunk(tuple(layout)).to_delayed().ravel())

    def _tasks(self, run: Callable[..., Any], *functions: Callable[..., Any]) -> list[Any]:
        # Wrapped once, so that the functions and the tensors inside them travel once.
        job = dask.delayed(partial(run, self.split, *functions), traverse=False)
        spans = pairwise(accumulate(self.lengths, initial=0))
        return [
            job(first, *chunk)
            for (first, stop), chunk in zip(spans, self.chunks, strict=True)
            if stop > first
        ]

    def reduce[Summary](
        self,
        summarise: Callable[[Block], Summary],
        combine: Callable[[Summary, Summary], Summary] = added,
    ) -> Summary:
        tasks = self._tasks(_summarised, summarise, combine)
        merge = dask.delayed(partial(reduce, combine))
        while len(tasks) > 1:
            tasks = [merge(tasks[k : k + FAN_IN]) for k in range(0, len(tasks), FAN_IN)]
        return tasks[0].compute()

    def collect(self, evaluate: Callable[[Block], Tensor]) -> Any:
        """A Dask array, of which nothing is computed yet."""
        shapes = [
            (self.times, length) if self.by_channel else (length, self.channels)
            for length in self.lengths
            if length
        ]
        tasks = self._tasks(partial(_evaluated, self.axis), evaluate)
        parts = [
            dask.array.from_delayed(task, shape, np.float64)
            for task, shape in zip(tasks, shapes, strict=True)
        ]
        return dask.array.concatenate(parts, self.axis)

    def _fetch(self, arrays: Arrays) -> Arrays:
        return Arrays(*dask.compute(*arrays))


def _summarised(split: Split, summarise: Any, combine: Any, first: int, *arrays: Any) -> Any:
    return reduce(combine, map(summarise, split(Arrays(*arrays), first=first)))


def _evaluated(axis: int, split: Split, evaluate: Any, first: int, *arrays: Any) -> np.ndarray:
    blocks = split(Arrays(*arrays), first=first)
    return torch.cat([evaluate(b).expand_as(b.data) for b in blocks], axis).cpu().numpy()
