"""Choosing among the equivalent values of a phase or an epoch."""

import torch
from torch import Tensor

from steadfit.engines.kinks import summit
from steadfit.engines.optimizer import Optimum
from steadfit.estimation.starts import Starts
from steadfit.estimation.whole import final_tolerance
from steadfit.problem.cycles import Cycle, cycles
from steadfit.problem.problem import Problem


def move_to_natural_cycle(problem: Problem, optimum: Optimum, starts: Starts) -> Tensor:
    """Change `optimum` in place by whole cycles. Returns which objects have moved."""
    priors, moved = problem.priors, torch.zeros(problem.objects, dtype=torch.bool)
    unbounded = [place for place in problem.periodic if priors.unchanged[place]]
    for block, some in problem.blocks(optimum.converged.nonzero()[:, 0]) if unbounded else ():
        u, x = optimum.u[block], some.inputs[0]
        found = cycles(some.curve, x, some.split(u.unsqueeze(-1))[0])
        for place in unbounded:
            if (row := priors.free_rows[place]) in found:
                home = _home(starts, block, row, found[row], x)
                count = ((home - u[:, place]) / found[row].step).round()
                u[:, place] += (count * found[row].step).nan_to_num()
        if len(changed := (u != optimum.u[block]).any(1).nonzero()[:, 0]):
            # The errors of an epoch depend on the cycle, so the curvature is taken again.
            there = summit(some.select(changed), u[changed], final_tolerance(problem))
            kept = block[changed[there.converged]]
            optimum.store(kept, there.take(there.converged))
            moved[kept] = True
    return moved


def _home(starts: Starts, block: Tensor, row: int, cycle: Cycle, x: Tensor) -> Tensor:
    """What the value should be near: the start or, for an epoch without one, the data."""
    home, name = starts.theta[block, row, 0], starts.setup.curve.names[row]
    if (phase := starts.setup.phases.get(row)) is not None:
        margin = min(abs(phase.step), phase.span) / 2
        return home.clamp(phase.low + margin, phase.low + phase.span - margin)
    if name in starts.start:
        return home
    return torch.where(cycle.is_epoch, x.reshape(*x.shape[:2], -1)[..., 0].mean(1), home)
