"""Climbing from the points at which a curve has taken up a feature that it had missed."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.engines.curvature import inverse_root
from steadfit.engines.optimizer import Optimum, maximize
from steadfit.problem.target import Draw, Target

GAIN = 1.0
"""A rise in ln L that marks another optimum, rather than a better approach to the same."""
JUDGED = 5
FINALISTS = 2


class Placed(NamedTuple):
    optimum: Optimum
    moved: bool
    rivals: Tensor
    """(count, dim): the ends of the last round's climbs, on a subset of the points."""


def placed(target: Target, start: Optimum, draw: Draw, jacobian: bool = False) -> Placed:
    """From one object's optimum, place one feature after another while that gains."""

    climb = partial(_climb, jacobian=jacobian)
    best, u, rivals = start, start.u, start.u[:0]
    for _ in range(target.dim):
        if (found := target.placements(u, draw, _guided)) is None:
            break
        arena, starts = found
        heights = arena.log_density(starts.T.unsqueeze(0), jacobian)[0]
        ends = climb(arena, torch.cat([u, starts[heights.argsort(descending=True)[:JUDGED]]]))
        order = ends.value[1:].argsort(descending=True) + 1
        rivals, ahead = ends.u[order], ends.value[order] > ends.value[0] + GAIN
        if not ahead.any():
            break
        finals = climb(target, rivals[ahead][: 1 if arena is target else FINALISTS], 50)
        winner = finals.take(finals.value.argmax().view(1))
        if not winner.value > best.value + GAIN:
            break
        best, u, rivals = winner, winner.u, u[:0]
        if not (has_idle_parts(winner) or target.unexplained(u.unsqueeze(-1))):
            break
    return Placed(best, best is not start, rivals)


def has_idle_parts(optimum: Optimum, curve_dim: int | None = None) -> bool:
    """Whether some parameter does nothing, so that even the faintest feature is worth trying."""
    bend = optimum.curvature[:, :curve_dim, :curve_dim]
    return bool(~optimum.converged | inverse_root(bend)[1].any(1))


def _climb(target: Target, starts: Tensor, iterations: int = 20, jacobian: bool = False) -> Optimum:
    return maximize(
        target,
        starts,
        jacobian=jacobian,
        derivatives=lambda some, u: some.scouting_hessian(u, jacobian),
        tolerance=1e-2,
        iterations=iterations,
    )


def _guided(guide: Target, starts: Tensor) -> Tensor:
    return _climb(guide, starts, 12).u
