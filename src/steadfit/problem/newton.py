"""Curvature from the curve's Jacobian J, in a few passes over the data however many parameters.

Each point's likelihood depends on the curve only through its value there, so minus the Hessian is
JᵀWJ, with a weight W for each point. That leaves out the curve's own second derivatives (the
Gauss-Newton approximation), and is exact for a curve that is linear in the unconstrained numbers.
"""

from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from steadfit.problem import scores
from steadfit.problem.coordinates import Pair
from steadfit.problem.curves import FunctionCurve, LinearCurve, jacobian

if TYPE_CHECKING:
    from steadfit.problem.problem import Problem

JACOBIAN_ELEMENTS = 2**21
"""Starts on one object are taken a few at a time, so that their Jacobians stay below this."""


def linearised(problem: "Problem", u: Tensor, theta: Tensor) -> Pair:
    """The curve (points, objects, 1) at u, and J (the curve's numbers, points, objects or 1).

    `theta` is the curve's parameters at u.
    """
    curve, count, (x, *sides) = problem.curve, problem.curve_dim, problem.inputs
    point = u.unsqueeze(-1)
    if isinstance(curve, FunctionCurve) and curve.by_point and not sides:
        mean, columns = curve.with_slopes(x, theta)
    elif isinstance(curve, LinearCurve) and not sides:
        mean, columns = curve.evaluate(x, theta), x.permute(2, 1, 0)
    else:
        with torch.enable_grad():
            mean = problem.curve_at(problem.split(point.requires_grad_())[0])[0]
        return mean.detach(), jacobian(mean, point, count).permute(2, 0, 1)
    if count < len(columns):
        columns = columns[problem.priors.free_rows[:count]]
    if not all(problem.priors.unchanged[:count]):
        columns = columns * problem.priors.derivatives(point)[0][:, :count].permute(1, 2, 0)
    return mean, columns


def normal_equations(columns: Tensor, score: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Jᵀ score (objects, k) and JᵀWJ, for a score and a weight (points, objects)."""
    if len(columns) <= 4 and score.shape[1] > 64:
        # For so many matrices so thin, elementwise products are far quicker than bmm.
        products = (columns * weight).unsqueeze(1) * columns
        return (columns * score).sum(1).T, products.sum(2).permute(2, 0, 1)
    rows = columns.permute(2, 0, 1)
    return (rows @ score.T.unsqueeze(-1))[..., 0], (rows * weight.T.unsqueeze(1)) @ rows.mT


def summed(
    derivatives: Callable[[Any, Tensor], Pair],
    problem: "Problem",
    u: Tensor,
    jacobian: bool,
    concave: bool = False,
) -> Pair:
    """The prior's derivatives, plus the likelihood's from each part of the data.

    With `concave`, a prior that curves upwards is counted as curving down.
    """
    totals = []
    for part in problem.parts():
        most = max(JACOBIAN_ELEMENTS // (part.size * part.dim), 1)
        if part.objects > 1 or u.shape[0] <= most:
            totals.append(derivatives(part, u))
        else:
            slopes, bends = zip(*(derivatives(part, some) for some in u.split(most)), strict=True)
            totals.append((torch.cat(slopes), torch.cat(bends)))
    if jacobian or not problem.priors.flat:
        first, second = problem.priors.prior_derivatives(u.unsqueeze(-1), jacobian)
        diagonal = second.abs() if concave else -second
        totals.append((first[..., 0], torch.diag_embed(diagonal[..., 0])))
    slope, bend = (reduce(torch.add, terms) for terms in zip(*totals, strict=True))
    return slope, bend


def gauss_newton(problem: "Problem", u: Tensor, jacobian: bool) -> Pair:
    """The gradient at u (objects, dim) and the curvature, under any noise of independent points."""
    return summed(_with_any_noise, problem, u, jacobian)


def _with_any_noise(problem: "Problem", u: Tensor) -> Pair:
    priors, count, point = problem.priors, problem.curve_dim, u.unsqueeze(-1)
    theta, values = problem.split(point)
    mean, columns = linearised(problem, u, theta)
    found = scores.scores(problem.noise, problem.rows, mean, values, problem.beta)
    slope, bend = normal_equations(columns, found.score.T, found.weight.T)
    if problem.dim == count:
        return slope, bend
    across, own_slope, own = found.across @ columns.permute(2, 1, 0), found.slope, found.bend
    free = [row - len(problem.curve.names) for row in priors.free_rows[count:]]
    if len(free) < len(values):
        across, own_slope, own = across[:, free], own_slope[:, free], own[:, free][..., free]
    stretches, curls = (slopes[:, count:].unbind(1) for slopes in priors.derivatives(point))
    chained = [
        scores.chained(name, values[name], stretch, curl, problem.beta)
        for name, stretch, curl in zip(priors.free[count:], stretches, curls, strict=True)
    ]
    first, second = (torch.cat(slopes, 1) for slopes in zip(*chained, strict=True))
    column = first.unsqueeze(-1)
    across, own = across * column, own * column * column.mT - torch.diag_embed(own_slope * second)
    bend = torch.cat([torch.cat([bend, across.mT], 2), torch.cat([across, own], 2)], 1)
    return torch.cat([slope, own_slope * first], 1), bend
