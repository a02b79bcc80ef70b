"""Curvature from the curve's Jacobian J, in a few passes over the data however many parameters.

Each point's likelihood depends on the curve only through its value there, so minus the Hessian is
JᵀWJ, with a weight W for each point. That leaves out the curve's own second derivatives (the
Gauss-Newton approximation), and is exact for a curve that is linear in the unconstrained numbers.
"""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from steadfit.problem.curves import FunctionCurve, LinearCurve, jacobian
from steadfit.problem.target import derivative

if TYPE_CHECKING:
    from steadfit.problem.problem import Problem

JACOBIAN_ELEMENTS = 2**21
"""Starts on one object are taken a few at a time, so that their Jacobians stay below this."""


def linearised(problem: "Problem", u: Tensor) -> tuple[Tensor, Tensor]:
    """The curve (points, objects, 1) at u, and J (the curve's numbers, points, objects or 1)."""
    curve, count, (x, *sides) = problem.curve, problem.curve_dim, problem.inputs
    point = u.unsqueeze(-1)
    if isinstance(curve, FunctionCurve) and curve.by_point and not sides:
        mean, columns = curve.with_slopes(x, problem.split(point)[0])
    elif isinstance(curve, LinearCurve) and not sides:
        mean, columns = curve.evaluate(x, problem.split(point)[0]), x.permute(2, 1, 0)
    else:
        with torch.enable_grad():
            mean = problem.curve_at(problem.split(point.requires_grad_())[0])[0]
        return mean.detach(), jacobian(mean, point, count).permute(2, 0, 1)
    if count < len(columns):
        columns = columns[problem.priors.free_rows[:count]]
    if not all(problem.priors.unchanged[:count]):
        columns = columns * problem.priors.slopes(point)[:, :count].permute(1, 2, 0)
    return mean, columns


def normal_equations(columns: Tensor, score: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Jᵀ score (objects, k) and JᵀWJ, for a score and a weight (points, objects)."""
    if len(columns) <= 4 and score.shape[1] > 64:
        # For so many matrices so thin, elementwise products are far quicker than bmm.
        products = (columns * weight).unsqueeze(1) * columns
        return (columns * score).sum(1).T, products.sum(2).permute(2, 0, 1)
    rows = columns.permute(2, 0, 1)
    return (rows @ score.T.unsqueeze(-1))[..., 0], (rows * weight.T.unsqueeze(1)) @ rows.mT


def prior_derivatives(problem: "Problem", u: Tensor, jacobian: bool) -> tuple[Tensor, Tensor]:
    """The prior's gradient, and the diagonal of minus its Hessian, which is all there is of it."""
    with torch.enable_grad():
        leaf = u.unsqueeze(-1).clone().requires_grad_()
        first = derivative(problem.log_prior(leaf, jacobian).sum(), leaf, create_graph=True)
        second = derivative(first.sum(), leaf)
    return first.detach()[..., 0], -second[..., 0]


def in_groups(problem: "Problem", u: Tensor) -> tuple[Tensor, ...]:
    """The points u (starts, dim), split so that each group's Jacobian is small in memory."""
    elements = problem.size * problem.dim
    most = max(JACOBIAN_ELEMENTS // elements, 1)
    return u.split(most) if problem.objects == 1 and u.shape[0] > most else (u,)


def gauss_newton(problem: "Problem", u: Tensor, jacobian: bool) -> tuple[Tensor, Tensor]:
    """The gradient at u (objects, dim) and the curvature, under any noise of independent points."""
    slope, diagonal = prior_derivatives(problem, u, jacobian)
    bend = torch.diag_embed(diagonal)
    for part in problem.parts():
        pieces = zip(*map(partial(_with_any_noise, part), in_groups(part, u)), strict=True)
        slope, bend = (old + torch.cat(new) for old, new in zip((slope, bend), pieces, strict=True))
    return slope, bend


def _with_any_noise(problem: "Problem", u: Tensor) -> tuple[Tensor, Tensor]:
    mean, columns = linearised(problem, u)
    count, bend = problem.curve_dim, torch.zeros(len(u), problem.dim, problem.dim)
    with torch.enable_grad():
        leaves = mean.requires_grad_(), u.unsqueeze(-1).clone().requires_grad_()
        values = problem.split(leaves[1])[1]
        terms = problem.combine(problem.noise.components(problem.rows, mean, None, values), values)
        differentiate = partial(torch.autograd.grad, inputs=leaves, materialize_grads=True)
        score, slope = differentiate(problem.rows.total(terms).sum(), create_graph=True)
        weight = -derivative(score.sum(), mean, keep_graph=True)
        second = [differentiate(total, retain_graph=True) for total in slope.sum((0, 2))[count:]]
    slope = slope.detach()[..., 0].clone()
    slope[:, :count], bend[:, :count, :count] = normal_equations(
        columns, score.detach()[..., 0], weight[..., 0]
    )
    for row, (mixed, own) in enumerate(second, count):
        bend[:, row] = -own[..., 0]
        across = (columns.permute(2, 0, 1) @ mixed.transpose(0, 1))[..., 0]
        bend[:, row, :count] = bend[:, :count, row] = -across
    return slope, bend
