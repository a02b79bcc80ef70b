"""Climbing from the points at which a curve has taken up a feature that it had missed."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.engines.curvature import inverse_root
from steadfit.engines.modes import RIVAL_DROP
from steadfit.engines.optimizer import Optimum, scout
from steadfit.problem.target import Draw, Target

GAIN = 1.0
"""A rise in ln L that marks another optimum, rather than a better approach to the same."""
SAME = 0.05
"""In ln L, between two ends of a climb that are one optimum."""
NEAR_ENOUGH = 1e-2
JUDGED, FINALISTS = 6, 2
"""The starts that are climbed from on a subset, and of those on all the points."""
WAYS = 8


class Placed(NamedTuple):
    optimum: Optimum
    moved: bool
    rivalled: bool
    """Whether it would fit about as well on another feature."""


def placed(target: Target, start: Optimum, draw: Draw, jacobian: bool = False) -> Placed:
    """From one object's optimum, place one feature after another while that gains.

    A part with nothing to do is offered even those that noise could have made.
    """
    best, rivalled = start, False
    for _ in range(target.dim):
        if (found := target.placements(best.u, draw, _guided, bool(has_idle_parts(best)))) is None:
            break
        arena, starts = found
        heights = arena.log_density(starts.T.unsqueeze(0), jacobian)[0]
        heights[0] = torch.inf
        starts = torch.cat([best.u, starts[heights.argsort(descending=True)[:JUDGED]]])
        ends = scout(arena, starts, NEAR_ENOUGH, 20, jacobian)
        gains = ends.value - ends.value[0]
        rivalled = bool(((gains > -RIVAL_DROP) & (gains.abs() > SAME)).any())
        ahead = gains.argsort(descending=True)[: min(int((gains > GAIN).sum()), FINALISTS)]
        # On a subset a broad feature shows only part of its worth, so the strongest always goes on.
        if arena is not target and gains[1].abs() > SAME:
            ahead = torch.cat([ahead, ahead.new_ones(1)]).unique()
        if not len(ahead):
            break
        finals = scout(target, ends.u[ahead], NEAR_ENOUGH, 25, jacobian)
        winner = finals.take(finals.value.argmax().view(1))
        if not winner.value > best.value + GAIN:
            break
        best = winner
    return Placed(best, best is not start, rivalled)


def every_way(target: Target) -> Tensor:
    """Where placing ends (count, dim) after each first move from a random start, under the priors.

    Which part takes which feature is settled by that move, so these include the rivals of a mode.
    """
    draw = partial(target.priors.sample, 1)
    blank = scout(target, target.highest(draw(8))[..., 0], NEAR_ENOUGH, 5, jacobian=True)
    if (found := target.placements(blank.u, draw, _guided, however_faint=True)) is None:
        return blank.u
    firsts = scout(target, torch.cat([blank.u, found[1]]), NEAR_ENOUGH, 20, jacobian=True)
    root = inverse_root(firsts.curvature)[0]
    ways: list[Tensor] = []
    for k in firsts.value.argsort(descending=True).unsqueeze(1):
        widths = root[k].norm(dim=2)
        if len(ways) < WAYS and all(
            ((firsts.u[k] - firsts.u[way]).abs() > 5 * widths).any() for way in ways
        ):
            ways.append(k)
    return torch.cat([placed(target, firsts.take(k), draw, True).optimum.u for k in ways])


def has_idle_parts(optimum: Optimum, curve_dim: int | None = None) -> Tensor:
    """For each object, whether its climb failed or some parameter does nothing."""
    bend = optimum.curvature[:, :curve_dim, :curve_dim]
    return ~optimum.converged | inverse_root(bend)[1].any(1)


def _guided(guide: Target, starts: Tensor) -> Tensor:
    return scout(guide, starts, NEAR_ENOUGH, 12).u
