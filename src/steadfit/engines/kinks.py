"""Finishing a climb that has stopped on a kink, as that of a broken power law often does.

Where the break meets a data point the slope jumps, and no step that either side suggests can gain.
The least mixture of the slopes all around leads along the ridge, and vanishes at its top (gradient
sampling; Burke, Lewis & Overton 2005).
"""

import numpy as np
import torch
from torch import Tensor

from steadfit.engines.curvature import inverse_root
from steadfit.engines.optimizer import Optimum, maximize
from steadfit.problem.coordinates import standard_normal
from steadfit.problem.target import IMPOSSIBLE, Target

RADII = (3e-2, 1e-3)
"""In standard errors: how far around the slopes are taken, first roughly and then finely."""
JUMP = 3.0
"""Across a kink, the slope changes this many times more than the curvature accounts for."""
STEPS = 25


def summit(
    target: Target, start: Tensor, tolerance: float = 1e-10, iterations: int = 200
) -> Optimum:
    """A final climb: `maximize`, and on from any kink at which that stops."""
    optimum = maximize(target, start, tolerance=tolerance, iterations=iterations)
    if not target.may_have_kinks or optimum.converged.all():
        return optimum
    stuck = (~optimum.converged & (optimum.value > IMPOSSIBLE / 2)).nonzero().squeeze(1)
    for block, some in target.blocks(stuck):
        for only in block[_kinked(some, optimum.u[block])].unsqueeze(1):
            optimum.store(only, _along_the_ridge(target.select(only), optimum.take(only)))
    return optimum


def _kinked(target: Target, u: Tensor) -> Tensor:
    slope, bend = target.scouting_hessian(u, False)
    root, null = inverse_root(bend)
    pull = slope.unsqueeze(1) @ root
    step = RADII[0] * (root @ (pull / pull.norm(dim=2, keepdim=True)).mT)[..., 0]
    change = (target.scouting_hessian(u + step, False)[0] - slope).unsqueeze(1) @ root
    # A smooth slope has hardly changed, or had no need to.
    turned = change.norm(dim=(1, 2)) > (pull.norm(dim=(1, 2)) / 2).clamp(max=JUMP * RADII[0])
    return turned & ~null.any(1)


def _along_the_ridge(target: Target, start: Optimum) -> Optimum:
    u, value, radii = start.u, start.value, list(RADII)
    lengths = torch.logspace(0, -4, 13)
    for _ in range(STEPS):
        bend = target.scouting_hessian(u, False)[1]
        root = inverse_root(bend)[0][0]
        offsets = radii[0] * standard_normal(4 * target.dim + 8, target.dim) @ root.T
        slopes = target.scouting_hessian(u + offsets, False)[0] @ root
        if not slopes.isfinite().all():
            return start
        pull = _least_mixture(slopes)
        trials = u.unsqueeze(-1) + (root @ pull).unsqueeze(1) * lengths
        reached, best = target.log_density(trials, jacobian=False).max(1)
        if reached > value:
            u, value = trials[..., int(best)], reached
        if pull.norm() < radii[0]:
            radii.pop(0)
            if not radii:
                break
    return Optimum(u, value, bend, torch.tensor([len(radii) < len(RADII)]))


def _least_mixture(slopes: Tensor) -> Tensor:
    """The point nearest to zero in the convex hull of the rows."""
    from scipy.optimize import nnls

    system = np.vstack([slopes.T.numpy(force=True), np.ones(len(slopes))])
    shares = nnls(system, np.eye(len(system))[-1])[0]
    return torch.as_tensor(shares / shares.sum()) @ slopes
