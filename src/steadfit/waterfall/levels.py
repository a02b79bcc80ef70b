"""The noise levels at which the likelihood peaks.

Many anomalies of modest size can be explained in two ways: as anomalies, or as a larger noise with
nothing flagged. Each is a mode of the posterior, and a search that starts in one never sees the
other.
"""

import torch
from torch import Tensor

from steadfit import likelihoods
from steadfit.waterfall.approach import SATURATED
from steadfit.waterfall.likelihood import WEIGHTLESS, Point, Tally, WaterfallTarget

SAMPLE_CELLS = 2**13
SMALLEST = 0.02
"""In σ. Smaller residuals share a bin."""
BINS_AN_E_FOLD = 11
NOISE_GRID = (1.2, -8, 28)
"""The ratio and range of powers by which the known noise is multiplied."""
RATE_HALVINGS = (1, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 9, 12, 17)
"""The grid of rates is finest where anomalies are common, since only there can they be noise."""
SAME_LEVEL = 0.25
"""A peak within this of the known one, in ln σ, is that one."""
MARGIN, CHANCE = 0.3, 20.0
"""How far a lesser peak may lie below the best: for each cell, since refitting the model lifts it,
and in all."""


def other_levels(full: WaterfallTarget, point: Point, known: Tally) -> list[Tally]:
    """Guesses at the modes other than the `known` one, from some residuals about `point`."""
    if "scatter" not in full.priors.free:
        return []
    size, counts = _binned_residuals(full, point, known.sigma)
    ratio, lowest, highest = NOISE_GRID
    factors, rates = ratio ** torch.arange(float(lowest), highest), _rates(full)
    width, form = full.flagging.anomaly_range / known.sigma, full.flagging.form
    terms = likelihoods.anomaly(size, 0.0, factors[:, None, None], rates[:, None], width, form)
    profile, best = (terms @ counts).max(1)
    inner = profile[1:-1]
    peaks = (inner > profile[:-2]) & (inner >= profile[2:])
    peaks &= inner > profile.max() - MARGIN * counts.sum() - CHANCE
    peaks &= factors[1:-1].log().abs() > SAME_LEVEL
    bad = full.cells.used * rates[best[1:-1][peaks]]
    clean, sigma = full.cells.used - bad, known.sigma * factors[1:-1][peaks]
    return list(map(Tally, clean, bad, clean * sigma.square()))


def _binned_residuals(full: WaterfallTarget, point: Point, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """The rms size, in units of `sigma`, and the number of the residuals in each bin."""
    block = full.cells.sample(max(SAMPLE_CELLS // full.cells.channels, 1))
    size = (block.data - full.flagging.mean(block, point)[0]).abs()[block.valid] / sigma
    size = size.nan_to_num(WEIGHTLESS).clamp(SMALLEST, WEIGHTLESS)
    bins = (BINS_AN_E_FOLD * (size / SMALLEST).log()).long()
    counts = torch.bincount(bins).to(size.dtype)
    return (torch.bincount(bins, size.square()) / counts.clamp(min=1)).sqrt(), counts


def _rates(full: WaterfallTarget) -> Tensor:
    """A grid over the rates of anomalies that the prior allows."""
    ends = full.priors.named(torch.tensor([-SATURATED, SATURATED]).expand(1, full.dim, 2))
    return (0.5 ** torch.tensor(RATE_HALVINGS)).clamp(*ends["outlier_fraction"][0])
