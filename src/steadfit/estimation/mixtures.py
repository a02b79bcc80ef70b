"""The other optima that a mixture with outliers may have."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from steadfit.engines.curvature import inverse_root
from steadfit.engines.optimizer import Optimum, maximize
from steadfit.estimation.challenge import challenge
from steadfit.estimation.minorities import try_minorities
from steadfit.estimation.restarts import CLIMBS
from steadfit.estimation.starts import CANDIDATES
from steadfit.problem import consensus
from steadfit.problem.coordinates import standard_normal
from steadfit.problem.phases import SHRINKAGES
from steadfit.problem.problem import Problem


def challenge_mixture(
    problem: Problem,
    optimum: Optimum,
    cloud: Callable[[Problem, Tensor], Tensor],
    plain: Tensor,
    tolerance: float,
) -> None:
    """Improve `optimum` in place. `cloud` gives starts about `plain`, the fit to all the points."""
    objects = torch.arange(problem.objects)
    challenge(problem, optimum, objects, cloud, 2 * CLIMBS)
    if not problem.has_rivals:
        blocks = problem.blocks(objects, consensus.FITS)
        objects = objects[
            torch.cat([some.contested(optimum.u[at, :, None]) for at, some in blocks])
        ]
    if groups := SHRINKAGES * problem.has_rivals + consensus.applies(problem):
        challenge(problem, optimum, objects, partial(_rivals, optimum), groups)
    try_minorities(problem, optimum, plain)
    _rescue(problem, optimum, tolerance)


def _rivals(optimum: Optimum, some: Problem, block: Tensor) -> Tensor:
    root = inverse_root(optimum.curvature[block])[0]
    steps = (root @ standard_normal(len(block), some.dim, CANDIDATES // 4)).nan_to_num()
    steps = torch.where(some.priors.nonlinear[:, None], steps.clamp(-2, 2), steps)
    return some.rivals(optimum.u[block, :, None] + steps).flatten(2)


def _rescue(problem: Problem, optimum: Optimum, tolerance: float) -> None:
    """In a catalogue of short tables, the other starts have already reached every point."""
    if problem.objects > 1 and problem.points < problem.first_rung:
        return
    for only in torch.arange(problem.objects).unsqueeze(1):
        alone = problem.select(only)
        if (start := alone.rescued(optimum.u[only])) is not None:
            higher = maximize(alone, start, tolerance=tolerance)
            if higher.converged:
                optimum.store(only, higher)
