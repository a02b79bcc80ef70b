"""Other starts for the curve alone: a few, and very many if those disagree."""

import torch
from torch import Tensor

from steadfit.engines.curvature import inverse_root, spread
from steadfit.engines.modes import partly_kept
from steadfit.engines.optimizer import Optimum
from steadfit.engines.placing import GAIN
from steadfit.estimation.challenge import challenge
from steadfit.estimation.magnitudes import try_other_magnitudes
from steadfit.estimation.starts import CANDIDATES, Starts
from steadfit.problem.curves import FunctionCurve
from steadfit.problem.plain import PlainProblem
from steadfit.problem.priors import PriorSet
from steadfit.problem.problem import Problem

PILOT_OBJECTS = 48
CLIMBS = 8
"""This many of the candidate starts, the most promising, are climbed from."""
SEARCH_BUDGET = 5e8
"""The candidates in one round of a wide search, times the cost of each."""
MAX_CANDIDATES = 2**16
CATALOGUE_SHARE = 0.1
ROUNDS = 6
"""A wide search is repeated while it keeps finding something better, up to this often."""


def try_other_starts_where_needed(simple: PlainProblem, optimum: Optimum, starts: Starts) -> None:
    """On a sample of a catalogue first; then on all if that helped, or else on the poor fits."""
    order = torch.randperm(simple.objects)
    pilot, rest = order[:PILOT_OBJECTS], order[PILOT_OBJECTS:].sort().values
    fooled = _try_other_starts(simple, optimum, pilot, starts)
    if len(rest) and not fooled:
        rest = rest[~optimum.converged[rest] | _misfit(simple, optimum, rest)]
    if len(rest):
        _try_other_starts(simple, optimum, rest, starts)


def try_afresh_in_own_noise(
    problem: Problem, simple: PlainProblem, optimum: Optimum, starts: Starts
) -> None:
    """The plain fit has other error bars, so it can lead the whole problem onto a plateau, or onto
    a hill that is lower than the start."""
    if not (problem.noise.scatter or problem.rows.minus is not None or problem.rows.x is not None):
        return
    first = torch.cat([starts.first(simple), optimum.u[:, simple.dim :]], 1).unsqueeze(-1)

    def misled(some: Problem, block: Tensor) -> Tensor:
        held = optimum.take(block)
        fallen = some.log_density(first[block], jacobian=False)[:, 0] > held.value
        loose = spread(some, held).loose[:, : simple.dim].any(1)
        return fallen | loose | ~held.converged | some.poor_fit(held.u.unsqueeze(-1))

    def cloud(_: Problem, block: Tensor) -> Tensor:
        u, own = first[block].repeat(1, 1, CANDIDATES), CANDIDATES // CLIMBS
        u[:, : simple.dim, own:] = starts.cloud(simple.select(block), block, CANDIDATES - own)
        return u

    objects = torch.arange(problem.objects)
    doubtful = torch.cat([misled(some, block) for block, some in problem.blocks(objects)])
    challenge(problem, optimum, objects[doubtful], cloud, CLIMBS)


def try_across_rugged_priors(problem: Problem, optimum: Optimum, starts: Starts) -> None:
    """Climb from each stretch of a prior that may have several peaks, or conflict with the data."""
    rows = [problem.priors.free.index(name) for name in problem.priors.rugged]
    priors = PriorSet({name: starts.setup.given[name] for name in problem.priors.rugged})

    def cloud(_: Problem, block: Tensor) -> Tensor:
        u = optimum.u[block, :, None].repeat(1, 1, CANDIDATES)
        drawn = priors.select(block).sample(len(block), CANDIDATES).sort(2).values
        for row, stretches in zip(rows, drawn.unflatten(2, (CLIMBS, -1)).unbind(1), strict=True):
            u[:, row] = stretches[:, torch.randperm(CLIMBS)].flatten(1)
        return u

    challenge(problem, optimum, torch.arange(problem.objects), cloud, CLIMBS)


def _try_other_starts(
    simple: PlainProblem, optimum: Optimum, objects: Tensor, starts: Starts
) -> bool:
    """A few starts for every object, then very many for those on whose best they do not agree.

    Returns whether some fit that had looked sound was bettered.
    """
    before = optimum.take(objects)
    looked_sound = before.converged & ~_misfit(simple, optimum, objects)
    agreeing = challenge(simple, optimum, objects, starts.cloud, CLIMBS)
    if isinstance(simple.curve, FunctionCurve):
        misfit = _misfit(simple, optimum, objects)
        # Starts never agree on a flat optimum. It needs no search if it fits, as limits alone do.
        flat, unjudged = _flat(optimum, objects), misfit | (simple.rows.variance is None)
        doubtful = torch.where(flat, unjudged, agreeing < torch.where(misfit, 5, 3))
        if _search_widely(simple, optimum, objects[doubtful], starts):
            # One object's hidden optimum suggests that the others' starts agreed only by chance.
            _search_widely(simple, optimum, objects[~doubtful], starts)
        lost = doubtful & (_misfit(simple, optimum, objects) | _flat(optimum, objects))
        try_other_magnitudes(simple, optimum, objects[lost], starts)
    return bool((looked_sound & (optimum.value[objects] > before.value + GAIN)).any())


def _search_widely(simple: PlainProblem, optimum: Optimum, objects: Tensor, starts: Starts) -> bool:
    """Screen many candidates, again while that finds something better. Returns whether it did."""
    share = 1 if simple.objects == 1 else CATALOGUE_SHARE
    count = int(max(share * min(SEARCH_BUDGET / simple.cost, MAX_CANDIDATES), CANDIDATES))
    count -= count % (2 * CLIMBS)

    def varied(some: Problem, block: Tensor) -> Tensor:
        return partly_kept(optimum.u[block, :, None], starts.cloud(some, block, count))

    for attempt in range(ROUNDS):
        before = optimum.value[objects]
        challenge(simple, optimum, objects, varied, 2 * CLIMBS, count)
        objects = objects[optimum.value[objects] > before + GAIN]
        if not len(objects):
            return attempt > 0
    return True


def _flat(optimum: Optimum, objects: Tensor) -> Tensor:
    return inverse_root(optimum.curvature[objects])[1].any(1) | ~optimum.converged[objects]


def _misfit(simple: PlainProblem, optimum: Optimum, objects: Tensor) -> Tensor:
    """The objects whose fit is too poor for their error bars or, without any, for the rest's."""
    if simple.rows.variance is None:
        each = optimum.value / simple.rows.count
        return each[objects] < each.median() - 1
    blocks = simple.blocks(objects)
    return torch.cat([some.poor_fit(optimum.u[block, :, None]) for block, some in blocks])
