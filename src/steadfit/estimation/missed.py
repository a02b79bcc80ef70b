"""Lines and other local features that an optimum has missed."""

from functools import partial

import torch
from torch import Tensor

from steadfit.engines.kinks import summit
from steadfit.engines.optimizer import Optimum
from steadfit.engines.placing import has_idle_parts, placed
from steadfit.estimation.starts import Starts
from steadfit.problem import features
from steadfit.problem.problem import Problem
from steadfit.runtime import progress

PATIENCE = 12
"""After so many objects in a row have gained nothing, the rest are not tried."""


def try_features(
    problem: Problem,
    simple: Problem,
    optimum: Optimum,
    starts: Starts,
    tolerance: float,
) -> bool:
    """Improve `optimum` in place, and say whether any object's was. `simple` is the curve alone."""
    improved = False
    for group in _in_doubt(problem, optimum):
        fruitless = 0
        for only in group.unsqueeze(1):
            progress("placing features", int(only) / problem.objects)
            alone, held = problem.select(only), optimum.take(only)
            near = placed(alone, held, partial(starts.cloud, simple.select(only), only))
            fruitless += 1
            if near.moved:
                top = summit(alone, near.optimum.u, tolerance)
                # A line that has shrunk onto one wild point is no better for being higher.
                if has_idle_parts(held, simple.dim) or not has_idle_parts(top, simple.dim):
                    optimum.store(only, top)
                    improved, fruitless = True, 0
            if fruitless == PATIENCE:
                break
    return improved


def _in_doubt(problem: Problem, optimum: Optimum) -> list[Tensor]:
    """The objects that may leave a feature: those with a part to spare, and then the others."""
    objects = torch.arange(problem.objects)
    if not features.applies(problem):
        return []
    if problem.objects == 1:
        return [objects]
    blocks = problem.blocks(objects)
    left = [some.unexplained(optimum.u[at, :, None], plainly=True) for at, some in blocks]
    objects = objects[torch.cat(left)]
    objects = objects[torch.randperm(len(objects))]
    idle = has_idle_parts(optimum.take(objects))
    return [objects[idle], objects[~idle]]
