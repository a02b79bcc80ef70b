"""From an optimum in unconstrained numbers to the parameters' values and covariance."""

from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.engines.curvature import SATURATED, inverse_root, spread
from steadfit.estimation.search import Found
from steadfit.problem.curves import jacobian
from steadfit.problem.priors import PriorSet
from steadfit.problem.problem import Problem


class Solution(NamedTuple):
    """One row for each object."""

    values: Tensor
    """The free parameters as the user knows them; NaN where unconstrained."""
    cov: Tensor
    theta: Tensor
    """(objects, all parameters, 1), with the curve's in its own coordinates."""
    curve_root: Tensor
    """A root of the covariance of the curve's part of `theta`."""
    at_bound: Tensor
    unconstrained: Tensor


def solution(problem: Problem, found: Found) -> Solution:
    """A block of objects at a time, since the graphs and probes are many times the result."""
    pieces = [
        _solved(some, Found(found.optimum.take(block), found.curve_curvature[block], found.firm))
        for block, some in problem.blocks(torch.arange(problem.objects))
    ]
    return Solution(*map(torch.cat, zip(*pieces, strict=True)))


def _solved(problem: Problem, found: Found) -> Solution:
    priors, count = problem.priors, len(problem.curve.names)
    if found.firm:
        root, loose = inverse_root(found.optimum.curvature)
    else:
        root, loose = spread(problem, found.optimum, found.curve_curvature)
    u = found.optimum.u.unsqueeze(-1)
    with torch.enable_grad():
        leaf = u.clone().requires_grad_()
        theta = priors.constrain(leaf)
        values = problem.public(theta)[:, priors.free_rows]
        to_theta, to_values = (
            jacobian(t.transpose(0, 1), leaf).transpose(0, 1) for t in (theta, values)
        )
    at_bound = loose & _on_edge(priors, u)
    loose &= ~at_bound
    # An intercept is lost with the slope, if it is worked out from it.
    lost = loose | ((to_values != 0) & loose.unsqueeze(1)).any(2)
    root = root.masked_fill(at_bound.unsqueeze(-1), 0.0)
    public_root, undefined = to_values @ root, lost | at_bound
    cov = (public_root @ public_root.mT).masked_fill(
        undefined[:, None] | undefined[..., None], torch.nan
    )
    cov.diagonal(dim1=1, dim2=2).masked_fill_(lost, torch.inf)
    curve_lost = lost[:, : problem.curve_dim].any(1).view(-1, 1, 1)
    curve_root = (to_theta[:, :count] @ root).masked_fill(curve_lost, torch.nan)
    values = values.detach()[..., 0].masked_fill(lost, torch.nan)
    return Solution(values, cov, theta.detach(), curve_root, at_bound.any(1), lost.any(1))


def _on_edge(priors: PriorSet, u: Tensor) -> Tensor:
    """Pushed further, a parameter at the edge of its range stays put, and a runaway does not."""
    probes = torch.cat([0 * u, u, u + SATURATED * u.sign()], 2)
    middle, here, beyond = priors.constrain(probes)[:, priors.free_rows].unbind(2)
    stays = (beyond - here).abs() <= 1e-2 * (beyond - middle).abs()
    return priors.nonlinear & stays & (u[..., 0].abs() > 5)
