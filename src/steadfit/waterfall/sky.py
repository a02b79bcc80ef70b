"""A sky that drifts through the beam, which no gain common to all channels can follow.

A start from each channel's median would take the transit for a burst. It differs from one in being
smooth down to the noise, in most channels. The few shapes in time that those channels share then
join the baseline, and are too stiff to absorb the interference in the others.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.problem.scales import midway_median
from steadfit.waterfall.blocks import Block
from steadfit.waterfall.lines import robust_spread
from steadfit.waterfall.smoothing import TimeBasis

FEWEST_ROWS, FEWEST_CHANNELS, MOST_CHANNELS = 48, 16, 128
ROWS_A_DEGREE, HIGHEST_DEGREE = 3, 40
TAIL = 0.9
"""Residuals are sized by this quantile, which a transit moves and a few spikes do not."""
MISFIT, WHITE = 1.5, 1.3
"""Against what the steps between rows show: a fit that needs more, and one that leaves noise."""
SHOWN = 2.0
"""In σ, for the median channel."""
MOST_SHAPES = 6
MOST = 0.6
"""The share of the channels that must be left with noise alone."""
RUN_SIGMAS = 4.0
ROBUST_ROUNDS = 6


class Sky(NamedTuple):
    shapes: Tensor
    """As `TimeBasis.shapes`."""
    terms: Tensor
    """(channels, 1 + shapes): the level, and how much of each shape."""
    residuals: Tensor


def changing_sky(basis: TimeBasis, block: Block, residuals: Tensor) -> Sky | None:
    """None unless a common gain leaves `residuals` that smooth shapes would remove."""
    seen = (block.valid.sum(0) >= FEWEST_ROWS).nonzero()[:, 0]
    if len(seen) < FEWEST_CHANNELS:
        return None
    some = seen[:: -(-len(seen) // MOST_CHANNELS)]
    if not _excess(residuals[:, some]).nanmedian() > MISFIT:
        return None
    data = block.shown(block.data)
    degree = min(int(block.valid.sum(0)[some].median()) // ROWS_A_DEGREE, HIGHEST_DEGREE)
    polynomials = basis.polynomials(block.rows, degree)
    own, left = _robust_fits(polynomials, data[:, some])
    smooth = _is_noise(left)
    if not smooth.double().mean() > MOST:
        return None
    shapes = _shared(polynomials, own[smooth, 1:] / robust_spread(left)[smooth, None])
    if not shapes.shape[1]:
        return None
    terms, left = _robust_fits(polynomials @ shapes, data)
    # Each channel's own polynomial follows much of a solar burst too, but a few shapes do not.
    return Sky(shapes, terms, left) if _is_noise(left[:, some]).double().mean() > MOST else None


def _excess(residuals: Tensor) -> Tensor:
    """For each channel, how many times larger they are than white noise with such steps."""
    size, steps = (each.abs().nanquantile(TAIL, 0) for each in (residuals, residuals.diff(dim=0)))
    return math.sqrt(2) * size / steps


def _is_noise(residuals: Tensor) -> Tensor:
    """The channels that are white, and have no three rows together far out, as a burst's are."""
    far = residuals.abs() > RUN_SIGMAS * robust_spread(residuals)
    return (_excess(residuals) < WHITE) & ~far.unfold(0, 3, 1).all(2).any(0)


def _shared(polynomials: Tensor, coefficients: Tensor) -> Tensor:
    """The combinations of polynomials that most channels show, from `coefficients` in their σ."""
    root = torch.linalg.qr(polynomials - polynomials.mean(0), mode="r").R
    scores = coefficients @ root.T
    # Each channel has the same say, however bright.
    directions = torch.linalg.svd(scores / scores.norm(dim=1, keepdim=True), False).Vh[:MOST_SHAPES]
    shown = (scores @ directions.T).abs().median(0).values > SHOWN
    shapes = torch.linalg.solve_triangular(root, directions[shown].T, upper=True)
    return shapes * math.sqrt(len(polynomials))


def _robust_fits(columns: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's constant and coefficients of the `columns`, and the residuals."""
    design = torch.nn.functional.pad(columns, (1, 0), value=1.0)
    products = (design.unsqueeze(1) * design.unsqueeze(2)).flatten(1)
    ridge = 1e-12 * len(design) * torch.eye(design.shape[1])
    terms = torch.nn.functional.pad(
        midway_median(data).nan_to_num()[:, None], (0, columns.shape[1])
    )
    # Spikes are left out from the start, since one of any height would sway the first fit.
    around = torch.stack([data.roll(1, 0), data, data.roll(-1, 0)]).nanmedian(0).values
    weight = ((data - around).abs() <= 10 * robust_spread(data.diff(dim=0))).double()
    for _ in range(ROBUST_ROUNDS):
        pull = (weight * (data - design @ terms.T).nan_to_num()).T @ design
        normal = (weight.T @ products).unflatten(1, ridge.shape) + ridge
        terms = terms + torch.linalg.solve_ex(normal, pull).result
        residuals = data - design @ terms.T
        weight = (1 + (residuals / (4 * robust_spread(residuals))).square()).pow(-2).nan_to_num()
    return terms, residuals
