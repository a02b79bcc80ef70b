"""The search for the best of several optima, for one object or a catalogue."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.engines.curvature import inverse_root
from steadfit.engines.modes import partly_kept
from steadfit.engines.optimizer import Optimum, led_in, maximize
from steadfit.errors import InputError
from steadfit.estimation.challenge import challenge
from steadfit.estimation.starts import CANDIDATES, Starts
from steadfit.estimation.verdict import decisive
from steadfit.problem import consensus
from steadfit.problem.coordinates import standard_normal
from steadfit.problem.curves import FunctionCurve, LinearCurve
from steadfit.problem.phases import SHRINKAGES
from steadfit.problem.plain import PlainProblem, plain
from steadfit.problem.priors import PriorSet
from steadfit.problem.problem import Problem
from steadfit.problem.target import IMPOSSIBLE

PILOT_OBJECTS = 48
CLIMBS = 8
"""This many of the candidate starts, the most promising, are climbed from."""
SEARCH_BUDGET = 5e8
"""The candidates in one round of a wide search, times the cost of each."""
MAX_CANDIDATES = 2**16
CATALOGUE_SHARE = 0.1
GAIN = 1.0
"""A rise in ln L that marks another optimum, rather than a better approach to the same."""
FIRM_TOLERANCE = 1e-7
"""So near a firm optimum, the last Newton step leaves an error of about this many σ."""
ROUNDS = 6
"""A wide search is repeated while it keeps finding something better, up to this often."""


class Found(NamedTuple):
    """The optimum of the whole problem, and the Gauss-Newton curvature of its curve."""

    optimum: Optimum
    curve_curvature: Tensor
    firm: bool = False
    """Whether every parameter is already known to be well constrained."""


def search(problem: Problem, starts: Starts) -> Found:
    """Fit the curve alone by Levenberg-Marquardt, then everything by Newton's method."""
    if not problem.curve_dim:
        nothing = Optimum(*(torch.zeros(problem.objects, *s) for s in ((0,), (), (0, 0), ())))
        return _challenged(_Whole(problem, starts, None, nothing))
    setup = starts.setup
    priors = PriorSet({name: setup.flat_priors[name] for name in problem.curve.names})
    simple = plain(problem, priors, lambda: setup.scales.spread)
    first = _climb(simple, _nearer(simple, starts.first(simple)))
    whole = _Whole(problem, starts, simple, first)
    if isinstance(simple.curve, LinearCurve):
        return _challenged(whole)
    if not problem.noise.outliers and decisive(simple, first):
        firm = set(problem.noise.names) <= {"scatter"}
        return Found(whole.climb(FIRM_TOLERANCE if firm else None), first.curvature, firm)
    _try_other_starts_where_needed(simple, first, starts)
    if simple.objects == 1 and first.value < IMPOSSIBLE / 2:
        raise InputError(
            "The model returns NaN or inf at some point for every start that was tried. Pass "
            "start={...}, and check for a logarithm, root or power of a negative number."
        )
    return _challenged(whole)


class _Whole(NamedTuple):
    """The whole problem, and the fit of the curve alone from which its climbs start."""

    problem: Problem
    starts: Starts
    simple: PlainProblem | None
    first: Optimum

    def cloud(self, some: Problem, block: Tensor, count: int = CANDIDATES) -> Tensor:
        part = None if self.simple is None else self.simple.select(block)
        return self.starts.with_noise(some, part, self.first.take(block), block, count)

    def climb(self, tolerance: float | None = None) -> Optimum:
        problem, start = self.problem, self.first.u
        if problem.dim > problem.curve_dim:
            blocks = problem.blocks(torch.arange(problem.objects))
            start = torch.cat([self.cloud(some, block, 1)[..., 0] for block, some in blocks])
        if problem.noise.outliers and not problem.noise.scatter:
            # Outliers can drag the plain fit many error bars from every point, where all is flat.
            start = led_in(problem, start, False, torch.arange(problem.dim) >= problem.curve_dim)
        tolerance = tolerance or (1e-14 if problem.objects == 1 else 1e-10)
        return maximize(problem, start, tolerance=tolerance)


def _challenged(whole: _Whole) -> Found:
    """The optimum from the plain fit, or a better one if there are outliers to make others."""
    problem, optimum = whole.problem, whole.climb()
    objects = torch.arange(problem.objects)
    if problem.noise.outliers:
        challenge(problem, optimum, objects, whole.cloud, None, 2 * CLIMBS)
        if not problem.has_rivals:
            blocks = problem.blocks(objects, consensus.FITS)
            objects = objects[
                torch.cat([some.contested(optimum.u[at, :, None]) for at, some in blocks])
            ]
        groups = SHRINKAGES * problem.has_rivals + consensus.applies(problem)
        challenge(problem, optimum, objects, partial(_rivals, optimum), None, groups)
    return Found(optimum, whole.first.curvature)


def _rivals(optimum: Optimum, some: Problem, block: Tensor) -> Tensor:
    root = inverse_root(optimum.curvature[block])[0]
    steps = (root @ standard_normal(len(block), some.dim, CANDIDATES // 4)).nan_to_num()
    steps = torch.where(some.priors.nonlinear[:, None], steps.clamp(-2, 2), steps)
    return some.rivals(optimum.u[block, :, None] + steps).flatten(2)


def _climb(simple: PlainProblem, start: Tensor) -> Optimum:
    """Near enough to the top for Newton's method to finish in a step."""
    iterations = 1000 if simple.objects == 1 else 60
    return maximize(
        simple, start, derivatives=PlainProblem.gauss_newton, tolerance=1e-5, iterations=iterations
    )


def _try_other_starts_where_needed(simple: PlainProblem, optimum: Optimum, starts: Starts) -> None:
    """On a sample of a catalogue first; then on all if that helped, or else on the poor fits."""
    order = torch.randperm(simple.objects)
    pilot, rest = order[:PILOT_OBJECTS], order[PILOT_OBJECTS:].sort().values
    fooled = _try_other_starts(simple, optimum, pilot, starts)
    if len(rest) and not fooled:
        rest = rest[~optimum.converged[rest] | _misfit(simple, optimum, rest)]
    if len(rest):
        _try_other_starts(simple, optimum, rest, starts)


def _try_other_starts(
    simple: PlainProblem, optimum: Optimum, objects: Tensor, starts: Starts
) -> bool:
    """A few starts for every object, then very many for those on whose best they do not agree.

    Returns whether some fit that had looked sound was bettered.
    """
    before = optimum.take(objects)
    looked_sound = before.converged & ~_misfit(simple, optimum, objects)
    agreeing = challenge(simple, optimum, objects, starts.cloud, PlainProblem.gauss_newton, CLIMBS)
    if isinstance(simple.curve, FunctionCurve):
        misfit = _misfit(simple, optimum, objects)
        # Starts never agree on a flat optimum. It needs no search if it fits, as limits alone do.
        flat = inverse_root(optimum.curvature[objects])[1].any(1) | ~optimum.converged[objects]
        unjudged = misfit | (simple.rows.variance is None)
        doubtful = torch.where(flat, unjudged, agreeing < torch.where(misfit, 5, 3))
        if _search_widely(simple, optimum, objects[doubtful], starts):
            # One object's hidden optimum suggests that the others' starts agreed only by chance.
            _search_widely(simple, optimum, objects[~doubtful], starts)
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
        challenge(simple, optimum, objects, varied, PlainProblem.gauss_newton, 2 * CLIMBS, count)
        objects = objects[optimum.value[objects] > before + GAIN]
        if not len(objects):
            return attempt > 0
    return True


def _nearer(simple: PlainProblem, start: Tensor) -> Tensor:
    """A start improved on subsets of long data, where the first wild steps are cheap."""
    if simple.objects > 1 or simple.points < 8 * simple.first_rung:
        return start
    counts = [4 * simple.first_rung, simple.points // 32]
    rough = start
    for count in counts if counts[1] > 8 * counts[0] else counts[:1]:
        if (subset := simple.thinned(count)) is simple:
            return start
        found = maximize(
            subset, rough, derivatives=PlainProblem.gauss_newton, tolerance=1.0, iterations=50
        )
        # A narrow feature may be missing from the subset, so it must be plainly seen there.
        root, null = inverse_root(found.curvature)
        errors = root.norm(dim=2)
        seen = ((found.u - start).abs() > 5 * errors) | (found.u.abs() > 5 * errors).all()
        rough = torch.where(seen & ~null, found.u, start)
    options = torch.stack([start, rough], 2)
    return options[..., int(simple.log_density(options, jacobian=False).argmax())]


def _misfit(simple: PlainProblem, optimum: Optimum, objects: Tensor) -> Tensor:
    """The objects whose fit is too poor for their error bars or, without any, for the rest's."""
    if simple.rows.variance is None:
        each = optimum.value / simple.rows.count
        return each[objects] < each.median() - 1
    blocks = simple.blocks(objects)
    return torch.cat([some.poor_fit(optimum.u[block, :, None]) for block, some in blocks])
