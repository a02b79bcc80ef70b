"""Whether an optimum is so plainly the best that no other start need be tried.

A rival can gain only by explaining signal that is left in the residuals, and if they look like
noise there is little of that. To reach it, some parameter must move far, and give up what it
explains now. So the optimum stands if every such move loses more than all that could be left.
A periodic model is the exception: at an alias it gives up nothing.
"""

import math

import torch
from torch import Tensor

from steadfit.engines.curvature import drops, inverse_root
from steadfit.engines.optimizer import Optimum
from steadfit.engines.placing import has_idle_parts
from steadfit.problem import newton
from steadfit.problem.plain import PlainProblem
from steadfit.problem.problem import Problem

SIGMAS = 3.0
DISTANCE = 2.5
"""Times the root of the loss: a parabola would lose three times what is needed that far out."""
SAMPLED, WORTH_SAMPLING = 10, 1e6
"""Times the root of the number of points, and the least cost of the moves on all of them."""
AMPLE, OVERSAMPLED = 2.0, 8.0
"""In the loss that is needed. A move that loses between these on a subset is tried no further."""
FEWEST_POINTS = 30
"""To tell noise from signal without error bars."""
MOST_SORTED = 20_000
"""Sorting more points costs more than the other starts do."""
DETECTED_SHARE = 0.05
"""With so much of the curvature, ln L falls by ten times `FLAT_DROP` within 3σ."""
SCAN_MARGIN = 1.0
"""In σ, above the largest excursion that noise is expected to make."""


def complete(problem: Problem, optimum: Optimum) -> bool:
    """For a `placeable` fit that has been moved: whether it is sound, and leaves no feature."""
    if has_idle_parts(optimum, problem.curve_dim):
        return False
    u = optimum.u.unsqueeze(-1)
    # Without error bars a narrow line is always suspect, since it explains little of the spread.
    judged = problem.noise.outliers or (
        problem.rows.variance is not None and not problem.noise.scatter
    )
    return not (problem.unexplained(u, plainly=True) or (judged and problem.suspect(u)))


def decisive(problem: PlainProblem, optimum: Optimum) -> bool:
    if problem.objects > 1 or problem.periodic or not optimum.converged:
        return False
    root, null = inverse_root(optimum.curvature)
    if null.any() or not _leaves_only_noise(problem, optimum.u):
        return False
    loss = SIGMAS * math.sqrt(2 * problem.points)  # χ²/2 across the range that passes for noise
    steps = root @ (root / root.norm(dim=2, keepdim=True)).mT
    steps = DISTANCE * math.sqrt(loss) * torch.cat([steps, -steps], 2)
    if (sampled := _sampled_drops(problem, optimum, steps)) is not None:
        share = sampled[0] / loss
        # A subset that shows far more than a parabola's loss has chanced on a few telling points.
        if share.max() < OVERSAMPLED:
            steps = steps[..., share < AMPLE]
    return not steps.shape[2] or bool((drops(problem, optimum, steps) > loss).all())


def _sampled_drops(problem: PlainProblem, optimum: Optimum, steps: Tensor) -> Tensor | None:
    """`drops`, scaled up from so many points that noise moves them by a fifth of the loss."""
    count = int(SAMPLED * math.sqrt(problem.points))
    if problem.cost * steps.shape[2] < WORTH_SAMPLING or not problem.priors.flat:
        return None
    if (some := problem.thinned(count)) is problem:
        return None
    top = optimum._replace(value=some.log_density(optimum.u.unsqueeze(-1), False)[:, 0])
    return drops(some, top, steps) * (problem.points / count)


def held_by_detections(simple: PlainProblem, optimum: Optimum) -> bool:
    """Whether the detections alone give a linear fit a fair share of its curvature, every way.

    Their terms are parabolas and the limits' are concave, so it then falls off on all sides.
    """
    rows = simple.rows
    if simple.objects > 1 or not simple.priors.flat or rows.variance is None:
        return False
    root, null = inverse_root(optimum.curvature)
    if null.any() or rows.sign is None:
        return not null.any()
    weight = (rows.sign == 0) / rows.variance * (1.0 if rows.weight is None else rows.weight)
    columns = newton.linearised(simple, optimum.u, simple.priors.constrain(optimum.u[..., None]))[1]
    bend = newton.normal_equations(columns, weight[..., 0], weight[..., 0])[1]
    return bool(torch.linalg.eigvalsh(root.mT @ bend @ root).min() > DETECTED_SHARE)


def unclustered(problem: PlainProblem, probability: Tensor) -> bool:
    """Whether the outliers lie anywhere in x, and not in runs, as those on a missed line would."""
    order, share = _order(problem.inputs[0][0]), probability.mean()
    # At least the variance of one in ten, since rarer events are far from Gaussian in short runs.
    variance = (share * (1 - share)).clamp(min=0.09).expand_as(probability)
    return order is not None and _featureless(probability[order] - share, variance)


def _leaves_only_noise(problem: PlainProblem, u: Tensor) -> bool:
    """Whether χ² is as the error bars say, and no run of neighbouring points stands out."""
    rows, order = problem.rows, _order(problem.inputs[0][0])
    if order is None or (rows.variance is None and problem.points < FEWEST_POINTS):
        return False
    score, weight = problem.scores_at(u)
    chi2, dof = float(score @ (score / weight).nan_to_num_()), float(rows.count) - problem.dim
    limits = 0 if rows.sign is None else int(rows.sign.count_nonzero())
    allowed = SIGMAS * math.sqrt(2 * max(dof, 1))
    # Too low a χ² is no better than too high: error bars that are too large can hide any signal.
    return dof - limits - allowed < chi2 < dof + allowed and _featureless(
        score[order], weight[order]
    )


def _order(x: Tensor) -> Tensor | slice | None:
    """What puts the points in the order of x, if that is quick to find."""
    if x.ndim > 1:
        return None
    steps = x.diff()
    if not len(steps) or steps.min() >= 0 or steps.max() <= 0:
        return slice(None)
    return x.argsort() if len(x) <= MOST_SORTED else None


def _featureless(score: Tensor, weight: Tensor) -> bool:
    """Whether no run of 2, 4, 8, ... points departs from the curve by more than noise would."""
    limit = (math.sqrt(2 * math.log(2 * len(score))) + SCAN_MARGIN) ** 2
    sums, runs = torch.stack([score, weight]), []
    while (end := sums.shape[1] // 2 * 2) > 0:
        runs.append(sums := sums[:, :end:2] + sums[:, 1:end:2])
    score, weight = torch.cat(runs, 1) if runs else sums
    return bool(torch.addcmul(weight, score, score, value=-1 / limit).min() >= 0)
