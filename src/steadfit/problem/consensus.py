"""Curves that most of the points agree on, however far the rest would drag a fit.

A clump of outliers at one end of x tilts a plain fit, and no gradual rejection leads back from
there. Fits to a few points each, refitted to the half of all points nearest them, do not feel it
(least trimmed squares).
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from steadfit.problem.newton import linearised
from steadfit.problem.phases import with_values

if TYPE_CHECKING:
    from steadfit.problem.problem import Problem

FITS = 24
CONCENTRATIONS = 3
POINTS = 512
MAX_PARAMETERS = 20
"""Among more points than this, hardly any subset is free of outliers."""
OUTLYING = 3.0
MEDIAN_DEVIATION = 0.6745
"""Of a Gaussian, in σ."""


def applies(problem: "Problem") -> bool:
    small = 0 < problem.curve_dim <= min(MAX_PARAMETERS, problem.points / 3)
    return small and problem.noise.outliers is not None and problem.differentiable


def consensus(
    problem: "Problem", u: Tensor, fits: int = FITS, halvings: int = 1, among: Tensor | None = None
) -> Tensor:
    """Points (objects, dim, fits): such curves, linearised about u, each with its own outliers.

    Each keeps a half of the points, or a quarter with two `halvings`. With a mask `among`
    (objects, points), it is that share of those points, or of those on one side of the curve.
    """
    rows, count = problem.rows, problem.curve_dim
    mean, columns = linearised(problem, u, problem.split(u.unsqueeze(-1))[0])
    present = torch.ones_like(mean) if rows.weight is None else rows.weight.expand_as(mean)
    variance = rows.y.new_ones(1, 1, 1) if rows.variance is None else rows.variance
    # From here on: (objects, fits, points).
    y, start, present, variance = (
        t.permute(1, 2, 0) for t in (rows.y, rows.y - mean, present, variance)
    )
    design = columns.permute(2, 0, 1).nan_to_num(0.0, 0.0, 0.0)
    precision = present / torch.where(variance > 0, variance, variance.amax(2, keepdim=True))
    eligible = present > 0
    absent = torch.where(eligible, 0.0, torch.nan)
    if among is not None:
        side = torch.arange(fits).unsqueeze(1) % 3 - 1
        eligible = eligible & among.unsqueeze(1) & (start * side >= 0)
    excluded = torch.where(eligible, 0.0, torch.nan)

    lots = torch.rand(len(u), fits, problem.points) * eligible
    used = lots >= lots.topk(count + 1).values[..., -1:]
    products = (design.unsqueeze(1) * design.unsqueeze(2)).flatten(1, 2)
    for step in range(CONCENTRATIONS + 2):
        steps = _weighted_fits(design, products, start, used * precision)
        residual = start - steps @ design
        distance = residual.abs() * precision.sqrt() + absent
        kept = distance + excluded
        median = kept.nanmedian(2, keepdim=True).values
        for _ in range(halvings - 1):
            median = kept.masked_fill(kept > median, torch.nan).nanmedian(2, keepdim=True).values
        last = step >= CONCENTRATIONS
        used = distance <= OUTLYING * median / MEDIAN_DEVIATION if last else kept <= median

    outlying = present * ~used
    shown = residual if problem.noise.outliers == "offset" else y
    centre, spread = _moments(shown, outlying)
    changes = {
        "scatter": _moments(residual, used)[1],
        "outlier_fraction": (outlying.sum(2) + 0.5) / (present.sum(2) + 1),
        "outlier_mean": centre,
        "outlier_scale": spread,
    }
    moved = u.unsqueeze(-1).repeat(1, 1, fits)
    moved[:, :count] += steps.mT
    return with_values(problem.priors, moved, changes)


def _weighted_fits(design: Tensor, products: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Least squares (objects, fits, parameters) for a design (objects, parameters, points).

    `products` holds those of each pair of its rows.
    """
    gram = (weights @ products.mT).unflatten(2, (design.shape[1], -1))
    solution = torch.linalg.solve_ex(gram, ((weights * y) @ design.mT).unsqueeze(-1)).result
    return solution[..., 0].nan_to_num(0.0, 0.0, 0.0)


def _moments(values: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    count = chosen.sum(2, keepdim=True)
    mean = (values * chosen).sum(2, keepdim=True) / count
    return mean[..., 0], (((values - mean).square() * chosen).sum(2) / count[..., 0]).sqrt()
