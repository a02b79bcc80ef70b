"""Each cell's probability of being anomalous, averaged over the posterior."""

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor

from steadfit.waterfall.blocks import Block
from steadfit.waterfall.likelihood import WEIGHTLESS, Flagging, Point, WaterfallTarget
from steadfit.waterfall.quadratic import whitened_gain

SURE = 9.0
"""A cell is evaluated at the posterior's centre alone if that is right to e to minus this."""
MOST_DRAWS = 512
LEAST_DRAWS = 64
BLOCK_BUDGET = 2**21
"""Between those bounds, the draws times the near cells of a block."""
SPECTRA_BUDGET = 2**19
"""The draws times the size of their spectra."""
ALL_CELLS_BUDGET = 4e6
"""The same where every cell is averaged, in units of a target's cost."""


def averaged_probability(full: WaterfallTarget, u: Tensor) -> Callable[[Block], Tensor]:
    """What to map over the blocks, for posterior draws `u`."""
    flagging = full.flagging
    if flagging.general is not None or flagging.correlated:
        count = int(min(max(ALL_CELLS_BUDGET / full.cost, LEAST_DRAWS), MOST_DRAWS))
        return partial(_over_all_cells, flagging=flagging, draws=full.point(_thinned(u, count)))
    count = min(
        max(SPECTRA_BUDGET // (full.cells.channels * full.signal.terms), LEAST_DRAWS), MOST_DRAWS
    )
    draws = full.point(_thinned(u, count))
    centre = Point(*(values.mean(0, keepdim=True) for values in draws))
    reach = (draws.model - centre.model).abs().amax(0) / centre.sigma
    stretch = ((centre.sigma / draws.sigma).square() - 1).abs().max() / 2
    return partial(
        _over_near_cells,
        flagging=flagging,
        draws=draws,
        centre=centre,
        reach=reach,
        stretch=stretch,
        drift=stretch + (draws.fraction.logit() - centre.fraction.logit()).abs().max(),
    )


def _thinned(u: Tensor, count: int) -> Tensor:
    """Evenly spaced in the last parameter, a rate, on which the probabilities depend the most."""
    count = min(count, u.shape[2])
    return u[..., u[0, -1].argsort()[((torch.arange(count) + 0.5) * u.shape[2] / count).long()]]


def _over_all_cells(block: Block, flagging: Flagging, draws: Point) -> Tensor:
    chunks = flagging.chunks(block, draws)
    total = reduce(torch.add, (flagging.probability(block, chunk).sum(0) for chunk in chunks))
    return block.shown((total / len(draws.sigma)).clamp(0, 1))


def _over_near_cells(
    block: Block,
    flagging: Flagging,
    draws: Point,
    centre: Point,
    reach: Tensor,
    stretch: Tensor,
    drift: Tensor,
) -> Tensor:
    """`reach` (terms, channels) and `stretch` bound how far the draws stray from the `centre`,
    and `drift` how far that moves the log odds of a cell with no residual."""
    z, sigma = flagging.standardised(block, centre)[0], flagging.sigma(block, centre)[0]
    odds = flagging.log_odds(z, sigma, centre.fraction)
    moved = (whitened_gain(block).abs().amax(1) * reach[:, block.channels]).sum(0)
    size = z.abs_().clamp_(max=WEIGHTLESS)
    swing = torch.addcmul(moved.square(), size, torch.addcmul(moved, stretch, size))
    # A small swing cancels in the average, but for a part in its square.
    remainder = (swing + (moved + drift)).square_().div_(8).clamp_(max=1)
    play = remainder.log_().add_(swing).add_(SURE)
    rows, channels = ((odds.abs() < play) & block.valid).nonzero().unbind(1)
    probability = odds.sigmoid_()
    if len(rows):
        near = block.cells(rows, channels)
        every = max(min(len(rows) * len(draws.sigma) // BLOCK_BUDGET, MOST_DRAWS // LEAST_DRAWS), 1)
        some = Point(*(values[every // 2 :: every] for values in draws))
        probability[rows, channels] = _over_all_cells(near, flagging, some)[0]
    return block.shown(probability)
