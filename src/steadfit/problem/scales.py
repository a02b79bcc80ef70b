"""How large the data are, for default priors and starts, unswayed by a few extreme points."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadfit.data import anywhere
from steadfit.problem.observations import Observations

MEDIAN_POINTS = 20_000
FAR_X, WILD_Y, VAGUE = 8.0, 100.0, 30.0
"""The first two in median absolute deviations, the last in median error bars."""


class Scales(NamedTuple):
    """One number for each object."""

    centre: Tensor
    spread: Tensor
    """Of the y that a curve must reach, errors included."""
    full_centre: Tensor
    full_spread: Tensor
    """With wild points too, which an outlier's background must reach."""


def _thinned(values: Tensor) -> Tensor:
    return values[:: -(-len(values) // MEDIAN_POINTS)]


def _median(values: Tensor, present: Tensor | None) -> Tensor:
    """Along the first axis."""
    values = _thinned(values)
    values = values if present is None else torch.where(_thinned(present), values, torch.nan)
    return midway_median(values)


def midway_median(values: Tensor) -> Tensor:
    """Along the first axis, without NaN, and midway between the middle two.

    Torch's own takes the lower, which would break the symmetry of y and -y.
    """
    rows = values.movedim(0, -1)
    # Both put NaN last. NumPy's whole sort takes a fifth of the time of torch's median.
    if values.is_cpu:
        ordered = torch.from_numpy(np.sort(np.ascontiguousarray(rows.numpy())))
    else:
        ordered = rows.sort().values
    count = (ordered == ordered).sum(-1, keepdim=True)
    middle = torch.cat([(count - 1).clamp_(min=0) // 2, count // 2], -1)
    return ordered.gather(-1, middle).sum(-1) / 2


def _far(
    values: Tensor, present: Tensor | None, limit: float, least: Tensor | float = 0.0
) -> Tensor:
    sample, chosen = _thinned(values), None if present is None else _thinned(present)
    centre = _median(sample, chosen)
    typical = _median((sample - centre).abs(), chosen) + least
    reach = torch.where(typical > 0, limit * typical, torch.inf)
    return (values > centre + reach) | (values < centre - reach)


def _without(excluded: Tensor, present: Tensor | None) -> Tensor | None:
    if not anywhere(excluded):
        return present
    return ~excluded if present is None else present & ~excluded


def central_x(x: Tensor, present: Tensor | None) -> Tensor | None:
    """Which points (points, objects, 1) have an ordinary x; None for all.

    A slope's prior is the spread of y over that of x, which one stray x must not make narrow.
    """
    columns = x.reshape(len(x), x.shape[1], -1).transpose(0, 1)
    if not anywhere(far := _far(columns, present, FAR_X)):
        return present
    central = _without(far.view(torch.uint8).amax(2, keepdim=True) > 0, present)
    assert central is not None
    # With many columns, or few points, too few may be left to span the model.
    enough = central.sum(0) >= max(2 * columns.shape[2] + 2, 0.5 * len(columns))
    return torch.where(enough, central, True if present is None else present)


def scales(rows: Observations, present: Tensor | None, outliers: bool) -> Scales:
    """`present` (points, objects, 1) marks the valid points; None means all."""
    variance, error = rows.variance, torch.zeros(())
    if variance is not None and not rows.correlated:
        variance = variance.expand_as(rows.y)
        error = _median(variance, present).sqrt()
        # A point given a huge error bar is a point that its owner does not believe.
        present = _without((variance > (VAGUE * error) ** 2) & (error > 0), present)
    elif rows.weight is not None:
        variance = None  # It belongs to rotated points, which `present` does not describe.

    def moments(mask: Tensor | None) -> tuple[Tensor, Tensor]:
        return rows.weighted(None if mask is None else mask.double()).moments(rows.y, variance)

    full_centre, full_spread = centre, spread = moments(present)
    detected = present if rows.sign is None else _without(rows.sign != 0, present)
    if outliers:
        centre, spread = moments(_without(_far(rows.y, detected, WILD_Y, error), present))
    if rows.sign is not None and detected is not None:
        # Thresholds hide how far the values behind them reach: a few detections are only a tail.
        ratio = (rows.count / detected.sum(0)[:, 0].clamp(min=1)).clamp(min=1)
        widening = ratio.sqrt() * (1 + ratio.log())
        spread, full_spread = spread * widening, full_spread * widening
    return Scales(centre, spread, full_centre, full_spread)
