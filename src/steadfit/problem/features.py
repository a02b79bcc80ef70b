"""Local features that a curve leaves in the residuals: a line, a flare or a transit that it missed.

Runs of 1, 2, 4, ... neighbouring points are compared with the runs on either side, so a feature
stands out whatever its width, and however poor the curve is on larger scales.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from steadfit import likelihoods
from steadfit.problem.consensus import MEDIAN_DEVIATION
from steadfit.problem.curves import FunctionCurve

if TYPE_CHECKING:
    from steadfit.problem.problem import Problem

FEWEST_POINTS = 16
MAX_PARAMETERS = 40
MARGIN = 1.5
"""In σ, above `by_chance`."""
SPIKE, NEIGHBOURS = 4.0, 5
"""An outlier lies so many σ from the median of so many points about it. A line's points do not."""
NOISE_PAIRS = 4096
LIKE_LENGTHS = 8
"""Overlapping runs whose lengths are within this factor show the same feature."""
CONTENDERS = 64
"""For each length."""


class Residuals(NamedTuple):
    """All (objects, points), in the order of x."""

    order: Tensor
    x: Tensor
    y: Tensor
    """In place of a limit, the mean of what could lie beyond it."""
    values: Tensor
    precision: Tensor
    """Zero where a point is missing, or is a spike."""
    spikes: Tensor | None
    """None unless outliers are fitted."""


class Feature(NamedTuple):
    """A run of `Residuals`."""

    first: int
    length: int
    strength: float
    """In σ."""


def applies(problem: "Problem") -> bool:
    along_one_axis = isinstance(problem.curve, FunctionCurve) and problem.inputs[0].ndim == 2
    sized = problem.points >= FEWEST_POINTS and 0 < problem.curve_dim <= MAX_PARAMETERS
    return along_one_axis and sized and problem.differentiable


def residuals(problem: "Problem", u: Tensor) -> Residuals:
    """From the curve at u (objects, dim, 1)."""
    rows, theta = problem.rows, problem.split(u)[0]
    x = problem.inputs[0].expand(len(u), -1)
    order, rising = torch.arange(problem.points).expand_as(x), bool((x.diff() >= 0).all())
    if not rising:
        x, order = x.sort(stable=True)

    def ordered(values: Tensor) -> Tensor:
        values = values.expand(problem.points, len(u), 1)[..., 0].T
        return values if rising else values.gather(1, order)

    curve = torch.cat([part.curve_at(theta)[0] for part in problem.split_up()])
    values = ordered(rows.y - curve).nan_to_num(0.0, 0.0, 0.0)
    counted = torch.ones_like(values, dtype=torch.bool)
    if rows.weight is not None and not rows.correlated:
        counted = ordered(rows.weight) > 0
    known = rows.variance is not None and not rows.correlated
    variance = ordered(rows.total_variance(None)) if known else torch.zeros_like(values)
    # Error bars may be too small, and fitted scatter has swallowed the feature. The differences of
    # neighbours hardly feel it.
    pairs = values.masked_fill(~counted, torch.nan).unfold(1, 2, -(-problem.points // NOISE_PAIRS))
    steps = pairs.diff()[..., 0].abs().nanmedian(1, True).values
    least = 1e-6 * values.abs().amax(1, keepdim=True)
    variance = variance.maximum(torch.fmax(steps / MEDIAN_DEVIATION, least).square() / 2)
    y = ordered(rows.y)
    if rows.sign is not None:
        sign, sigma = ordered(rows.sign), variance.clamp(min=1e-280).sqrt()
        expected = -sign * sigma * likelihoods.inverse_mills(sign * values / sigma)
        y, values = y + (sign != 0) * (expected - values), values.where(sign == 0, expected)
    precision, spikes = (counted / variance).nan_to_num(0.0, 0.0), None
    if problem.noise.outliers:
        medians = values.unfold(1, NEIGHBOURS, 1).median(2).values
        medians = pad(medians, (NEIGHBOURS // 2, NEIGHBOURS // 2), "replicate")
        spikes = (values - medians).square() * precision > SPIKE**2
        precision = precision * ~spikes
    return Residuals(order, x, y, values, precision, spikes)


def spikes(problem: "Problem", u: Tensor) -> Tensor:
    """Which rows (points, objects, 1) are plainly outliers, whatever smooth curve u gives."""
    found = residuals(problem, u)
    assert found.spikes is not None
    by_row = torch.empty_like(found.spikes).scatter_(1, found.order, found.spikes)
    return by_row.T.contiguous().unsqueeze(-1)


def _contrasts(found: Residuals) -> dict[int, Tensor]:
    """For each length, the strengths (objects, runs) of runs that start half a length apart."""
    score = found.values * found.precision
    if found.spikes is not None:
        # Where three outliers meet, one is their median.
        root = found.precision.sqrt()
        z = (found.values * root).clamp(-SPIKE, SPIKE)
        score = z * root / (z.diff().square().mean(1, keepdim=True) / 2).clamp(min=1).sqrt()
    # In units of a typical σ, so that the cube of a precision stays in range.
    unit = found.precision.mean(1, keepdim=True).rsqrt()
    runs, length, strengths = torch.stack([score * unit, found.precision * unit**2]), 1, {}
    while 2 * length <= score.shape[1]:
        apart = length // _stride(length)
        padded = pad(runs, (apart, apart))
        beside, other = padded[..., : -2 * apart] + padded[..., 2 * apart :]
        contrast = (runs[0] * other).sub_(beside.mul_(runs[1]))
        variance = (runs[1] + other).mul_(other).mul_(runs[1])
        strengths[length] = contrast.abs_().mul_(variance.rsqrt_()).nan_to_num_(0.0, 0.0)
        runs, length = runs[..., :-apart:apart] + runs[..., apart::apart], 2 * length
    return strengths


def _stride(length: int) -> int:
    return max(length // 2, 1)


def present(problem: "Problem", u: Tensor, plainly: bool) -> Tensor:
    """For each object, whether the curve at u (objects, dim, 1) leaves a feature."""
    strengths = torch.stack(
        [each.amax(1) for each in _contrasts(residuals(problem, u)).values()], 1
    )
    return strengths.amax(1) > by_chance(problem) + MARGIN * plainly


def by_chance(problem: "Problem") -> float:
    """The strength that noise alone reaches in about one table of four."""
    return math.sqrt(2 * math.log(2 * problem.points))


def strongest(found: Residuals, count: int) -> list[Feature]:
    """Up to `count` separate features of one object, the strongest first."""
    runs = []
    for length, strengths in _contrasts(found).items():
        top, places = (t.tolist() for t in strengths[0].topk(min(CONTENDERS, strengths.shape[1])))
        runs += [Feature(k * _stride(length), length, s) for k, s in zip(places, top, strict=True)]
    chosen: list[Feature] = []
    for run in sorted(runs, key=lambda run: -run.strength):
        if len(chosen) < count and not any(_same(run, other) for other in chosen):
            chosen.append(run)
    return chosen


def _same(run: Feature, stronger: Feature) -> bool:
    """A feature also gives a contrast, of the other sign, to the runs beside it."""
    gap = abs(run.first + run.length / 2 - stronger.first - stronger.length / 2)
    alike = stronger.length / LIKE_LENGTHS < run.length
    return alike and gap <= max(run.length, stronger.length) + stronger.length / 2
