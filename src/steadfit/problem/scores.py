"""The first two derivatives of the likelihood of independent points, in closed form.

Autograd gives the same numbers, and the tests compare them, but takes several times as long. Every
term is a function of a residual r and a variance v, and a mixture's derivatives follow from those
of its two terms.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from steadfit import likelihoods
from steadfit.problem.coordinates import Pair
from steadfit.problem.noise import STRAYS, Noise
from steadfit.problem.observations import Observations


class Scores(NamedTuple):
    """Derivatives in the curve's value at each point, and in the noise's variables.

    Those are its parameters, with a variance for each width and the log odds for the fraction.
    """

    score: Tensor
    """(objects, points): the slope in the curve."""
    weight: Tensor
    """(objects, points): minus the curvature in the curve."""
    across: Tensor
    """(objects, variables, points): minus the mixed derivatives."""
    slope: Tensor
    bend: Tensor
    """(objects, variables) and minus the Hessian in them, summed over the points."""


def curve_scores(rows: Observations, residual: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The slope of each point's term in the curve's value there, and minus its curvature."""
    precision = variance.reciprocal()
    score, weight = residual * precision, precision.expand_as(residual)
    if rows.sign is not None:
        index, z, factor = rows.limit_scores(residual, variance)
        mills = likelihoods.inverse_mills(z)
        score = rows.on_limits(score, index, -mills * factor)
        weight = rows.on_limits(weight, index, likelihoods.limit_curvature(z, mills) * factor**2)
    return score, weight


def chained(name: str, value: Tensor, first: Tensor, second: Tensor, beta: Tensor | None) -> Pair:
    """From the first two derivatives of a noise parameter, those of the variable that it sets."""
    if name == "outlier_mean":
        return first, second
    if name != "outlier_fraction":
        return 2 * value * first, 2 * torch.addcmul(first * first, value, second)
    share = value if beta is None else value * beta.sqrt()
    spread = value * (1 - share)
    slope = first / spread
    return slope, second / spread - (1 - 2 * share) * slope * slope


def _term(rows: Observations, residual: Tensor, extra: Tensor | None) -> Tensor:
    """(objects, 5, points): slopes in a term's mean m and in v, then -∂mm, -∂mv and -∂vv."""
    variance = rows.total_variance(extra)
    if rows.minus is None or rows.plus is None:
        first = variance.reciprocal()
        second = first.square()
    else:
        minus, plus = (side if extra is None else side + extra for side in (rows.minus, rows.plus))
        first = (minus * plus).rsqrt()
        second = (minus + plus) / 2 * first**3
        side = torch.where(residual < 0, plus, minus)
        variance = side if rows.sign is None else torch.where(rows.sign == 0, side, variance)
    if rows.sign is not None:
        # Those two come from the normalisation, which a limit lacks.
        first, second = (part * (rows.sign == 0) for part in (first, second))
    # The rest depends on r / √v alone, so derivatives in v follow from those in r.
    score, weight = curve_scores(rows, residual, variance)
    half = 0.5 / variance
    lever = residual * half
    pull, mixed = score * lever, torch.addcmul(score * half, weight, lever)
    own = torch.addcmul(mixed * lever, pull, half, value=2).sub_(second, alpha=0.5)
    stacked = torch.stack([score, pull.sub_(first, alpha=0.5), weight, mixed, own])
    return stacked[..., 0].permute(2, 0, 1).contiguous()


def _among_strays(rows: Observations, residual: Tensor, extra: Tensor) -> Tensor:
    """`_term` for the "offset" background, part of which is uniform."""
    assert rows.log_uniform is not None
    term = _term(rows, residual, extra)
    stray = likelihoods.outlier_probability(rows.terms(residual, extra), rows.log_uniform, STRAYS)
    stray = stray.permute(1, 2, 0)
    term[:, 2:] -= stray * term[:, [0, 0, 1]] * term[:, [0, 1, 1]]
    return term.mul_(1 - stray)


def _summed(term: Tensor, moved: Tensor, follows_curve: bool) -> Scores:
    """From a weighted `_term`. `moved` (variables, 2) says which variables add to its m and v."""
    total = term.sum(2)
    bend = moved @ total[:, 2:].unfold(1, 2, 1) @ moved.T
    by_point = term if follows_curve else term.new_zeros(1, 5, 1)
    across = moved @ by_point[:, 2:4]
    return Scores(by_point[:, 0], by_point[:, 2], across, total[:, :2] @ moved.T, bend)


def scores(
    noise: Noise, rows: Observations, mean: Tensor, values: dict[str, Tensor], beta: Tensor | None
) -> Scores:
    """For one draw of the curve `mean` and the noise's `values`, annealed if `beta` is given."""

    def marks(*groups: tuple[str, ...]) -> Tensor:
        table = [[float(name in group) for group in groups] for name in noise.names]
        return torch.tensor(table).view(-1, len(groups))

    parts = noise.components(rows, mean, None, values)
    count = None if rows.weight is None else rows.weight.permute(1, 2, 0)
    good, moves_good = _term(rows, parts.residual, parts.extra), marks((), ("scatter",))
    if parts.bad is None:
        return _summed(good if count is None else good * count, moves_good, True)

    offset, fraction = noise.outliers == "offset", values["outlier_fraction"]
    moves_bad = marks(("outlier_mean",), ("outlier_scale", "scatter" * offset))
    if noise.outliers == "uniform":
        bad = torch.zeros_like(good)
    else:
        bad = (_among_strays if offset else _term)(rows, *noise.background(rows, parts, values))
    densities = parts.good, parts.bad
    if beta is not None:
        densities, fraction = (beta * parts.good, beta * parts.bad), fraction * beta.sqrt()
        good, bad = good.mul_(beta.unsqueeze(-1)), bad.mul_(beta.unsqueeze(-1))
    outlying = likelihoods.outlier_probability(*densities, fraction).permute(1, 2, 0).contiguous()
    shares = (
        (1 - outlying, outlying) if count is None else (count - outlying * count, outlying * count)
    )
    first = _summed(good * shares[0], moves_good, True)
    second = _summed(bad * shares[1], moves_bad, offset)

    # A point that could belong to either term flattens the likelihood, along the gap in slopes.
    odds, doubt = marks(("outlier_fraction",)), shares[0] * outlying
    gap = moves_bad @ bad[:, :2] - moves_good @ good[:, :2] + odds
    in_curve = bad[:, :1] - good[:, :1] if offset else -good[:, :1]
    weighted, expected = doubt * gap, rows.count[:, None] * fraction
    return Scores(
        first.score + second.score,
        first.weight + second.weight - (doubt * in_curve * in_curve)[:, 0],
        torch.addcmul(first.across + second.across, weighted, in_curve, value=-1),
        first.slope + second.slope + (shares[1].sum(2) - expected) * odds.T,
        first.bend
        + second.bend
        - weighted @ gap.mT
        + (expected * (1 - fraction)).unsqueeze(-1) * (odds * odds.T),
    )
