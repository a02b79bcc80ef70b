"""Whether an optimum is so plainly the best that no other start need be tried.

A rival can gain only by explaining signal that is left in the residuals, and if they look like
noise there is little of that. To reach it, some parameter must move far, and give up what it
explains now. So the optimum stands if every such move loses more than all that could be left.
"""

import math

import torch
from torch import Tensor

from steadfit.engines.curvature import drops, inverse_root
from steadfit.engines.optimizer import Optimum
from steadfit.problem.problem import Problem

SIGMAS = 3.0
DISTANCE = 2.5
"""Times the root of the loss: a parabola would lose three times what is needed that far out."""
FEWEST_POINTS = 30
"""To tell noise from signal without error bars."""
MOST_SORTED = 10_000
"""Sorting more points costs more than the other starts do."""
FEWEST_OUTLIERS, MOST_OUTLYING = 10, 0.3
"""With fewer outliers the background has many optima, and with a larger share the curve has."""


def decisive(problem: Problem, optimum: Optimum) -> bool:
    """For one object's plain problem, or for one with outliers and error bars."""
    if problem.objects > 1 or not optimum.converged:
        return False
    root, null = inverse_root(optimum.curvature)
    if null.any() or not _leaves_only_noise(problem, optimum.u.unsqueeze(-1)):
        return False
    loss = SIGMAS * math.sqrt(2 * problem.points)  # χ²/2 across the range that passes for noise
    # The background's shape is left out: its few points could never lose so much.
    probed = problem.curve_dim + ("outlier_fraction" in problem.priors.free)
    steps = root @ (root / root.norm(dim=2, keepdim=True)).mT[..., :probed]
    steps = DISTANCE * math.sqrt(loss) * torch.cat([steps, -steps], 2)
    return bool((drops(problem, optimum, steps) > loss).all())


def _leaves_only_noise(problem: Problem, u: Tensor) -> bool:
    rows = problem.rows
    if problem.noise.outliers:
        outliers = float(problem.outlier_count(u))
        return FEWEST_OUTLIERS <= outliers <= MOST_OUTLYING * float(rows.count)
    if rows.variance is None:
        return _uncorrelated(problem, u)
    # Too low a χ² is no better: error bars that are too large can hide any signal.
    limits = 0 if rows.sign is None else int(rows.sign.count_nonzero())
    chi2, dof = float(problem.chi2(u)), float(rows.count) - problem.dim
    allowed = SIGMAS * math.sqrt(2 * max(dof, 1))
    return dof - limits - allowed < chi2 < dof + allowed


def _uncorrelated(problem: Problem, u: Tensor) -> bool:
    """Whether neighbouring residuals are unrelated, in the order of x."""
    x = problem.inputs[0][0]
    if x.ndim > 1 or len(x) < FEWEST_POINTS or problem.rows.weight is not None:
        return False
    ordered = bool((x[1:] >= x[:-1]).all() or (x[1:] <= x[:-1]).all())
    if not ordered and len(x) > MOST_SORTED:
        return False
    theta = problem.split(u)[0]
    residual = torch.cat([part.rows.y - part.curve_at(theta)[0] for part in problem.split_up()])
    residual = residual.flatten()[slice(None) if ordered else x.argsort()]
    return bool(residual[1:] @ residual[:-1] < SIGMAS / math.sqrt(len(x)) * (residual @ residual))
