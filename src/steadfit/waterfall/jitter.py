"""A gain that jumps about from row to row.

Across hundreds of channels, a third of a cell's noise would pass for a faint burst. But jitter
lowers rows as often as it raises them, and interference does not, so the low rows measure it.
"""

import math

from torch import Tensor

from steadfit.problem.scales import midway_median
from steadfit.waterfall.excess import MEDIAN_AND_SIGMA
from steadfit.waterfall.lines import MAD_TO_SIGMA

FEWEST_ROWS = 24
PLAIN = 1.5
"""The rows must scatter so many times more than their cells' noise explains."""
REACH = 4.0
"""In units of the jitter. A row that lies further out is a burst, and is not moved at all."""


def measured_jitter(z: Tensor) -> float:
    """In σ, from residuals (rows, channels) with NaN for missing cells; zero if none shows."""
    levels, chance = _levels(z)
    levels, chance = levels[levels.isfinite()], chance[levels.isfinite()]
    if len(levels) < FEWEST_ROWS:
        return 0.0
    middle, low = levels.quantile(levels.new_tensor(MEDIAN_AND_SIGMA))
    # A baseline that is still poor widens the first of these, and frequent bursts the second.
    spread = min(float(middle - low), float(MAD_TO_SIGMA * levels.diff().abs().median()) / 2**0.5)
    expected = float(chance.median())
    return math.sqrt(spread**2 - expected) if spread**2 > PLAIN**2 * expected else 0.0


def row_offsets(z: Tensor, jitter: float) -> Tensor:
    """(rows, 1): how much of each row's level is put down to a `jitter` of that size."""
    levels, chance = _levels(z)
    variance = jitter**2 + chance
    offsets = (levels * jitter**2 / variance).where(levels.square() < REACH**2 * variance, 0.0)
    return offsets.unsqueeze(1)


def _levels(z: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's median, and its variance under white noise."""
    return midway_median(z.T), math.pi / 2 / z.isfinite().sum(1)
