"""Challenging an optimum with climbs from other starts."""

from collections.abc import Callable

import torch
from torch import Tensor

from steadfit.engines.kinks import summit
from steadfit.engines.optimizer import Optimum, scout
from steadfit.problem.plain import PlainProblem
from steadfit.problem.problem import Problem

SAME_HEIGHT = 1e-4
SPIKE = 1e6
ARENA_RUNGS = 4
WIDE_SEARCH_COST = 1e6
"""A narrow feature may be missing from a subset, so up to this cost a wide search has them all."""


def challenge(
    problem: Problem,
    optimum: Optimum,
    objects: Tensor,
    cloud: Callable[[Problem, Tensor], Tensor],
    climbs: int,
    candidates: int = 0,
    margin: float = SAME_HEIGHT,
) -> Tensor:
    """Change `optimum` in place wherever a start from `cloud` leads higher, by `margin`.

    `cloud` gives (objects, dim, candidates), and the best of each of `climbs` equal groups is
    climbed from. Returns, for each object, how many climbs reached the best optimum known.
    A wide search says how many `candidates` it brings.
    """
    agreeing = [torch.zeros(0, dtype=torch.long)]
    for block, some in problem.blocks(objects, max(climbs, candidates // 32), least=1):
        # On long data, the rivals compete on a subset and only the winner meets every point.
        whole = problem.objects > 1 or (candidates and some.cost < WIDE_SEARCH_COST)
        arena = some if whole else some.thinned(ARENA_RUNGS * some.first_rung)
        rivals, heights = _climbed(arena, cloud(some, block), climbs)
        top, winners = heights.max(1)
        held = optimum.take(block)
        height, slack = _height(some, held), 0.0
        if arena is not some:
            # The optimum of all the points falls short of a subset's own by chance alone.
            height, slack = arena.log_density(held.u[..., None], False)[:, 0], problem.dim + 5.0
        ahead = top > height + slack + (margin if arena is some else SAME_HEIGHT)
        agreeing.append((heights > torch.maximum(top, height).unsqueeze(1) - 0.01).sum(1))
        if (held.converged & ~ahead).all():
            continue
        start = rivals[torch.arange(len(block)), winners]
        iterations = 500 if problem.objects == 1 else 60
        rival = summit(some, start, iterations=iterations)
        # A tie goes to the first start, which keeps the user's choice among equivalent solutions.
        better = _height(some, rival) > _height(some, held) + margin
        better |= rival.converged & ~held.converged & (rival.value > held.value - SAME_HEIGHT)
        optimum.store(block[better], rival.take(better))
    return torch.cat(agreeing)


def _climbed(problem: Problem, candidates: Tensor, climbs: int) -> tuple[Tensor, Tensor]:
    """The ends (objects, climbs, dim) and heights of short climbs from the best candidates."""
    objects, dim, count = candidates.shape
    chosen = problem.log_density(candidates, jacobian=False).unflatten(1, (climbs, -1)).argmax(2)
    chosen += torch.arange(climbs) * (count // climbs)
    starts = candidates.gather(2, chosen.unsqueeze(1).expand(-1, dim, -1)).mT.flatten(0, 1)
    repeated = problem.select(torch.arange(objects).repeat_interleave(climbs))
    ends = scout(repeated, starts, 1e-4, 20 if isinstance(problem, PlainProblem) else 40)
    return ends.u.view(objects, climbs, dim), _height(repeated, ends).view(objects, climbs)


def _height(problem: Problem, optimum: Optimum) -> Tensor:
    """The value of each optimum, or far less for a spike.

    Without error bars a mixture's likelihood grows without bound as either component shrinks onto
    a few points, and such a climb says nothing about the curve. Nor does one in which an "offset"
    background, which has the curve's shape, takes its place: by leaving it a few points, or by
    holding most of them as tightly as the curve would.
    """
    unbounded = problem.rows.variance is None
    if not problem.noise.outliers or not (unbounded or problem.noise.outliers == "offset"):
        return optimum.value
    values = problem.split(optimum.u.unsqueeze(-1))[1]
    fraction = values["outlier_fraction"][:, 0]
    if unbounded:
        spike = (fraction > 0.5) | ~optimum.converged
    else:
        spike = (1 - fraction) * problem.rows.count < 2 * problem.curve_dim + 0.5
        noise = problem.rows.typical_variance + values.get("scatter", 0.0) ** 2
        spike |= (fraction > 0.5) & (values["outlier_scale"].square() < noise)[:, 0]
    return optimum.value - SPIKE * spike
