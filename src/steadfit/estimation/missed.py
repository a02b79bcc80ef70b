"""Lines and other local features that an optimum has missed."""

from functools import partial

import torch
from torch import Tensor

from steadfit.engines.kinks import finish_on_kinks
from steadfit.engines.optimizer import Derivatives, Optimum, maximize
from steadfit.engines.placing import has_idle_parts, placed
from steadfit.estimation.starts import Starts
from steadfit.problem import features
from steadfit.problem.problem import Problem
from steadfit.runtime import progress


def try_features(
    problem: Problem,
    simple: Problem,
    optimum: Optimum,
    starts: Starts,
    tolerance: float,
    derivatives: Derivatives | None = None,
) -> bool:
    """Improve `optimum` in place, and say whether any object's was. `simple` is the curve alone."""
    improved = False
    for only in _in_doubt(problem, optimum).unsqueeze(1):
        progress("placing features", int(only) / problem.objects)
        alone, draw = problem.select(only), partial(starts.cloud, simple.select(only), only)
        if not (near := placed(alone, optimum.take(only), draw)).moved:
            continue
        top = maximize(alone, near.optimum.u, derivatives=derivatives, tolerance=tolerance)
        finish_on_kinks(alone, top)
        if top.converged or not optimum.converged[only]:
            optimum.store(only, top)
            improved = True
    return improved


def _in_doubt(problem: Problem, optimum: Optimum) -> Tensor:
    """The objects that leave a feature."""
    objects = torch.arange(problem.objects)
    if not features.applies(problem):
        return objects[:0]
    if problem.objects == 1 and has_idle_parts(optimum):
        return objects
    blocks, plainly = problem.blocks(objects), problem.objects > 1
    return objects[
        torch.cat([some.unexplained(optimum.u[at, :, None], plainly) for at, some in blocks])
    ]
