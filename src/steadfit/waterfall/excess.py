"""How much more than white noise a stretch of residuals varies.

Spectrometers correlate neighbouring channels, and no baseline is perfect. Either would pass for
faint interference if the residuals were taken to be independent.
"""

import torch
from torch import Tensor

from steadfit.waterfall import chain

BINS = 512
CLIP = 4.0
"""In σ, so that one bright cell cannot carry its whole stretch."""
MEDIAN_AND_SIGMA = (0.5, 0.1587)
"""The shares of a Gaussian below its centre, and below one σ less."""


def histograms(z: Tensor, counted: Tensor, correlated: str | None) -> Tensor:
    """For each kind of run, the standardised mean residuals over its length."""
    counts = z.new_zeros(len(chain.RUNS), BINS)
    if correlated is None:
        return counts
    both = torch.stack([z.float().clamp(-CLIP, CLIP).mul_(counted), counted.float()])
    both = both.mT if correlated == "time" else both
    for count, run in zip(counts, chain.RUNS, strict=True):
        length = min(int(run.length), both.shape[-1])
        total, cells = both.unfold(-1, length, length // 2 or 1).sum(-1).flatten(1)
        score = total / cells.clamp(min=1).sqrt()
        bins = (BINS / 2 * (1 + torch.nn.functional.softsign(score))).long()
        count.scatter_add_(0, bins, (cells > length / 4).to(counts.dtype))
    return counts


def excess_variance(counts: Tensor) -> Tensor:
    """At least one. It is read from the histograms' lower half, which interference leaves alone."""
    below = counts.cumsum(1) / counts.sum(1, keepdim=True)
    bins = torch.stack([(below < share).sum(1) for share in MEDIAN_AND_SIGMA]).double() + 0.5
    place = 2 * bins / BINS - 1
    middle, one_sigma = place / (1 - place.abs())
    # Long stretches are few, and the gain absorbs some of their scatter: trust the shorter ones.
    return (middle - one_sigma).square().clamp(min=1).flip(0).cummax(0).values.flip(0)
