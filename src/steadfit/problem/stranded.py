"""Parameters whose few points have all been written off as outliers.

The offset of one instrument among thousands of points may rest on ten of them. An outlier among
those drags it away from the rest, or a subset of the data misses them. They are then all flagged,
nothing pulls the parameter back, and no random start is likely to land on them.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from steadfit import likelihoods
from steadfit.data import where_set
from steadfit.problem.newton import linearised

if TYPE_CHECKING:
    from steadfit.problem.problem import Problem

LEVERAGE = 0.25
"""Above this, the curve at a flagged point rests on fewer than four good points' worth."""
TRIALS = 48
RIDGE = 1e-9
GAIN = 3.0
"""Less than one rescued point gains, and more than polishing a draw does."""


def rescued(problem: "Problem", u: Tensor) -> Tensor | None:
    """A higher point than u (1, dim), from moving the curve onto such flagged points, or None."""
    if problem.objects > 1 or not (problem.noise.outliers and problem.differentiable):
        return None
    best = None
    for _ in range(problem.curve_dim):
        steps = _steps(problem, u)
        if not steps.shape[1]:
            break
        trials = u.unsqueeze(-1).repeat(1, 1, 1 + steps.shape[1])
        trials[0, : problem.curve_dim, 1:] += steps
        heights = problem.log_density(trials, jacobian=False)[0]
        if not heights.max() > heights[0] + GAIN:
            break
        u = best = trials[..., int(heights.argmax())]
    return best


def _steps(problem: "Problem", u: Tensor) -> Tensor:
    """Steps (the curve's numbers, trials) that each reach a flagged point, at the least cost."""
    theta, values = problem.split(u.unsqueeze(-1))
    gram, flagged, misses = torch.zeros(problem.curve_dim, problem.curve_dim), [], []
    for part in problem.parts():
        rows, (mean, columns) = part.rows, linearised(part, u, theta)
        good, bad, _, _, extra = part.components(theta, values)
        assert bad is not None
        scale = rows.total_variance(extra).rsqrt()
        scale = (scale if rows.weight is None else scale * rows.weight)[:, 0, 0]
        design = (columns[..., 0] * scale).nan_to_num(0.0, 0.0, 0.0)
        outlying = likelihoods.outlier_probability(good, bad, values["outlier_fraction"])[:, 0, 0]
        gram += (design * (1 - outlying + RIDGE)) @ design.T
        chosen = where_set(outlying > 0.5)
        flagged.append(design.index_select(1, chosen))
        misses.append(((rows.y - mean)[:, 0, 0] * scale).index_select(0, chosen))
    design, miss = torch.cat(flagged, 1), torch.cat(misses)
    directions = torch.linalg.inv_ex(gram).inverse @ design
    leverage = (design * directions).sum(0)
    loose = where_set(leverage > LEVERAGE)
    loose = loose[torch.randperm(len(loose))[:TRIALS]]
    return directions[:, loose] * (miss / leverage)[loose]
