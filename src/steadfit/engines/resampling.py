"""Weights that stand for resampled data, in blocks (resamples, points)."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from steadfit.data.covariance import cholesky
from steadfit.runtime import progress

BLOCK_ELEMENTS = 2**17
"""So many weights stay in a core's cache."""
SHUFFLED_POINTS = 256
"""From so many points on, the same counts in another order are all but a fresh resample."""
SCALED_POINTS = 2**16
"""Up to here, 32 random bits scaled to a point are even to one part in 2^16."""


def block_sizes(total: int, most: int) -> Iterator[int]:
    """Sizes that add up to `total`, with the progress shown between them."""
    for done in range(0, total, most):
        progress("resampling", done / total)
        yield min(most, total - done)


def bootstrap_counts(points: int, resamples: int, block: int) -> Iterator[Tensor]:
    """How often each point is drawn. Each block overwrites the one before."""
    bits = np.random.SFC64(int(torch.randint(2**62, ())))
    shape = (min(block, resamples), points)
    # Fresh buffers would cost more in page faults than the counting does.
    chosen, tally = (torch.empty(shape, dtype=kind) for kind in (torch.long, torch.float32))
    counts, shuffled = torch.empty(2, *shape)
    ones = tally.new_ones(1, 1).expand(shape)
    for turn, size in enumerate(block_sizes(resamples, block)):
        if turn % 2 and points >= SHUFFLED_POINTS:
            yield torch.gather(counts, 1, torch.randperm(points).expand(shape), out=shuffled)[:size]
        else:
            _choose(chosen, points, bits)
            yield counts.copy_(tally.zero_().scatter_add_(1, chosen, ones))[:size]


def _choose(chosen: Tensor, points: int, bits: np.random.BitGenerator) -> None:
    """Fill `chosen` with random points. Scaling raw bits is several times faster than torch."""
    if not chosen.is_cpu or points > SCALED_POINTS:
        chosen.random_(points)
        return
    raw = bits.random_raw(-(-chosen.numel() // 2)).view(np.int32)[: chosen.numel()]
    chosen.view(-1).copy_(torch.from_numpy(raw))
    torch.add(torch.tensor(points * 2**31), chosen, alpha=points, out=chosen)
    chosen.bitwise_right_shift_(32)


def leave_one_out_counts(points: int, block: int) -> Iterator[Tensor]:
    """Weights that drop each point in turn. Each block overwrites the one before."""
    counts = torch.ones(min(block, points), points)
    for turn, size in enumerate(block_sizes(points, block)):
        dropped = counts.diagonal(turn * block).fill_(0.0)
        yield counts[:size]
        dropped.fill_(1.0)


def weighted_grams(columns: Tensor, counts: Tensor) -> Tensor:
    """Σ count · c cᵀ over the points, (resamples, size, size), for `columns` (size, points).

    The products of each pair of rows serve every resample, in one matrix product.
    """
    size = len(columns)
    first, second = torch.tril_indices(size, size)
    sums = torch.zeros(len(counts), len(first))
    step = max(BLOCK_ELEMENTS // len(first), 256)  # A shorter product leaves the CPU idle.
    for some, weights in zip(columns.split(step, 1), counts.split(step, 1), strict=True):
        products = torch.empty(len(first), some.shape[1])
        for row, pairs in enumerate(products.split(list(range(1, size + 1)))):
            torch.mul(some[: row + 1], some[row], out=pairs)
        sums.addmm_(weights, products.T)
    pair = torch.empty(size, size, dtype=torch.long)
    pair[first, second] = pair[second, first] = torch.arange(len(first))
    return sums.gather(1, pair.view(1, -1).expand(len(sums), -1)).view(-1, size, size)


def factored(grams: Tensor, least: float) -> tuple[Tensor, Tensor]:
    """The Cholesky factors, and for which of them every squared pivot is above `least`."""
    factor, failed = cholesky(grams)
    return factor, (failed == 0) & (factor.diagonal(dim1=1, dim2=2).amin(1) > least**0.5)
