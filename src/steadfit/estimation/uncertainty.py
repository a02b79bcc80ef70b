"""From an optimum in unconstrained numbers to the parameters' values and covariance."""

from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.data import anywhere
from steadfit.engines.curvature import inverse_root, on_edge, spread
from steadfit.estimation.search import Found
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
    """A block of objects at a time, since the probes are many times the result."""
    if problem.objects == 1:
        return _solved(problem, found)
    pieces = [
        _solved(some, found.take(block))
        for block, some in problem.blocks(torch.arange(problem.objects))
    ]
    return Solution(*map(torch.cat, zip(*pieces, strict=True)))


def _solved(problem: Problem, found: Found) -> Solution:
    priors, count = problem.priors, len(problem.curve.names)
    if found.firm and found.roots is None:
        root, loose = inverse_root(found.optimum.curvature)
    else:
        root, loose = spread(problem, found.optimum, found.curve_curvature, found.roots)
    u = found.optimum.u.unsqueeze(-1)
    theta, own = priors.constrain(u), priors.free_rows[: problem.curve_dim]
    slopes, values = priors.derivatives(u)[0], problem.reported(u)[..., 0]
    mixing = problem.curve.public_slopes(theta[:, :count])
    mixing = mixing if len(own) == count else mixing[:, own][..., own]
    at_bound, regular = loose, not anywhere(loose)
    if not regular:
        at_bound = loose & on_edge(priors, u)
        root = root.masked_fill(at_bound.unsqueeze(-1), 0.0)
    public_root = slopes * root
    curve_root = torch.zeros(len(u), count, problem.dim)
    curve_root[:, own] = public_root[:, : len(own)]
    public_root[:, : len(own)] = mixing @ public_root[:, : len(own)]
    cov, lost = public_root @ public_root.mT, loose & ~at_bound
    if not regular:
        # An intercept is lost with the slope, if it is worked out from it.
        lost[:, : len(own)] |= ((mixing != 0) & lost[:, None, : len(own)]).any(2)
        undefined = lost | at_bound
        cov.masked_fill_(undefined[:, None] | undefined[..., None], torch.nan)
        cov.diagonal(dim1=1, dim2=2).masked_fill_(lost, torch.inf)
        curve_root.masked_fill_(lost[:, : len(own)].any(1).view(-1, 1, 1), torch.nan)
        values = values.masked_fill(lost, torch.nan)
    return Solution(values, cov, theta, curve_root, at_bound.any(1), lost.any(1))
