"""The search for the best of several optima, for one object or a catalogue."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.engines.curvature import inverse_root
from steadfit.engines.optimizer import Optimum, led_in, maximize
from steadfit.errors import InputError
from steadfit.estimation.aliases import open_to_aliases, try_aliases
from steadfit.estimation.mixtures import challenge_mixture
from steadfit.estimation.restarts import try_other_starts_where_needed
from steadfit.estimation.starts import CANDIDATES, Starts
from steadfit.estimation.verdict import decisive, held_by_detections, unclustered
from steadfit.problem.curves import LinearCurve
from steadfit.problem.plain import PlainProblem, plain
from steadfit.problem.priors import PriorSet
from steadfit.problem.problem import Problem
from steadfit.problem.target import IMPOSSIBLE
from steadfit.runtime import progress

FIRM_TOLERANCE = 1e-8
"""For each point. The last Newton step to a firm optimum then leaves under 1e-5 σ."""
NEAR = 1e-5
"""A tolerance from which Newton's method finishes in a step."""
LONG = 10_000
FAIR_RUNGS, FAIR_SHARE = 8, 0.4
"""The size of a fair subset, and the least share of its due information in any direction."""
FEWEST_OUTLIERS = 10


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
    start = _nearer(simple, starts.first(simple))
    if not isinstance(simple.curve, LinearCurve):
        return _nonlinear(problem, starts, simple, *start)
    rows = problem.rows
    if not problem.noise.names and rows.x is None and rows.minus is None and all(priors.affine):
        # The plain problem is then the whole one, and its curvature the exact one.
        optimum = _climb(simple, *start, _tolerance(problem))
        return Found(optimum, optimum.curvature, held_by_detections(simple, optimum))
    return _challenged(_Whole(problem, starts, simple, _climb(simple, *start)))


def _nonlinear(
    problem: Problem, starts: Starts, simple: PlainProblem, start: Tensor, value: Tensor | None
) -> Found:
    # On long data, a step that gains this little is followed by one that gains almost nothing.
    hasty = simple.objects == 1 and simple.points >= LONG
    first = _climb(simple, start, value, simple.points / LONG if hasty else NEAR)
    if not problem.noise.outliers and decisive(simple, first):
        firm = set(problem.noise.names) <= {"scatter"}
        tolerance = min(FIRM_TOLERANCE * problem.points, 1e-3) if firm else None
        return Found(_Whole(problem, starts, simple, first).climb(tolerance), first.curvature, firm)
    if hasty:
        first = _climb(simple, first.u, first.value)
    whole = _Whole(problem, starts, simple, first)
    if (robust := _robust_and_decisive(whole)) is not None:
        return _challenged(whole, robust)
    try_other_starts_where_needed(simple, first, starts)
    if simple.objects == 1 and first.value < IMPOSSIBLE / 2:
        raise InputError(
            "The model returns NaN or inf at some point for every start that was tried. Pass "
            "start={...}, and check for a logarithm, root or power of a negative number."
        )
    return _challenged(whole)


def _robust_and_decisive(whole: "_Whole") -> Optimum | None:
    """The optimum with outliers, if its good points leave the curve alone no rival.

    Outliers spoil every plain fit, so a poor one is then no reason to search.
    """
    problem, simple = whole.problem, whole.simple
    if not problem.noise.outliers or problem.objects > 1 or problem.periodic or simple is None:
        return None
    if not whole.first.converged or not (optimum := whole.climb()).converged:
        return None
    probability = problem.outlier_probability(optimum.u.unsqueeze(-1))[0]
    present = 1.0 if simple.rows.weight is None else simple.rows.weight
    good = simple.changed(simple.rows.weighted(present * (1 - probability.view(-1, 1, 1))))
    refit = _climb(good, optimum.u[:, : problem.curve_dim], None)
    return optimum if unclustered(simple, probability) and decisive(good, refit) else None


def _tolerance(problem: Problem) -> float:
    return 1e-14 if problem.objects == 1 else 1e-10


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
        if problem.noise.outliers:
            arena = self._fair_subset()
            if not problem.noise.scatter:
                # Outliers can drag the plain fit many error bars away, where all is flat.
                start = led_in(arena, start, False, torch.arange(problem.dim) >= problem.curve_dim)
            if arena is not problem:
                scouting = partial(Problem.scouting_hessian, jacobian=False)
                near = maximize(arena, start, derivatives=scouting, tolerance=1.0, iterations=40)
                # With no outlier in the subset their share runs to zero, and is slow to return.
                if arena.outlier_count(near.u.unsqueeze(-1)) > FEWEST_OUTLIERS:
                    start = near.u
        return maximize(problem, start, tolerance=tolerance or _tolerance(problem))

    def _fair_subset(self) -> Problem:
        """Some points of a long table, if they bear on each parameter as all do; else the whole."""
        problem, count = self.problem, FAIR_RUNGS * self.problem.first_rung
        if problem.objects > 1 or self.simple is None or problem.points < 3 * count:
            return problem
        if len(problem.inputs) > 1 or (subset := problem.thinned(count)) is problem:
            return problem
        simple = plain(subset, self.simple.priors, lambda: self.starts.setup.scales.spread)
        root = inverse_root(self.first.curvature)[0]
        shares = root.mT @ simple.gauss_newton(self.first.u)[1] @ root * (problem.points / count)
        least = torch.linalg.eigvalsh(shares.nan_to_num(0.0, 0.0, 0.0)).min()
        return subset if least > FAIR_SHARE else problem


def _challenged(whole: _Whole, optimum: Optimum | None = None) -> Found:
    """The optimum from the plain fit, or a better one if there are outliers to make others."""
    problem, optimum = whole.problem, optimum or whole.climb()
    if problem.noise.outliers:
        challenge_mixture(problem, optimum, whole.cloud, whole.first.u, _tolerance(problem))
    found = Found(optimum, whole.first.curvature)
    if whole.simple is not None and problem.objects > 1:
        for only in open_to_aliases(problem, whole.simple, optimum, whole.starts).unsqueeze(1):
            _search_alone(whole, found, only)
    elif whole.simple is not None and optimum.converged:
        try_aliases(problem, whole.simple, optimum, whole.starts)
    return found


def _search_alone(whole: _Whole, found: Found, only: Tensor) -> None:
    """Give one object of a catalogue the search of a single table, which a period needs."""
    progress("objects", int(only) / whole.problem.objects)
    try:
        alone = search(whole.problem.select(only), whole.starts.select(only))
    except InputError:
        found.optimum.converged[only] = False
        return
    held = found.optimum.take(only)
    if not (held.converged and held.value > alone.optimum.value):
        found.optimum.store(only, alone.optimum)
        found.curve_curvature[only] = alone.curve_curvature


def _climb(
    simple: PlainProblem, start: Tensor, value: Tensor | None, tolerance: float = NEAR
) -> Optimum:
    return maximize(
        simple,
        start,
        derivatives=PlainProblem.gauss_newton,
        tolerance=tolerance,
        iterations=1000 if simple.objects == 1 else 60,
        value=value,
    )


def _nearer(simple: PlainProblem, start: Tensor) -> tuple[Tensor, Tensor | None]:
    """A start improved on subsets of long data, where wild steps are cheap, and its density."""
    if simple.objects > 1 or simple.points < 8 * simple.first_rung:
        return start, None
    counts = [4 * simple.first_rung, simple.points // 32]
    rough = start
    for count in counts if counts[1] > 8 * counts[0] else counts[:1]:
        if (subset := simple.thinned(count)) is simple:
            return start, None
        found = maximize(
            subset, rough, derivatives=PlainProblem.gauss_newton, tolerance=1.0, iterations=50
        )
        # A narrow feature may be missing from the subset, so it must be plainly seen there.
        root, null = inverse_root(found.curvature)
        errors = root.norm(dim=2)
        seen = ((found.u - start).abs() > 5 * errors) | (found.u.abs() > 5 * errors).all()
        rough = torch.where(seen & ~null, found.u, start)
    options = torch.stack([start, rough], 2)
    value, choice = simple.log_density(options, jacobian=False).max(1)
    return options[..., int(choice)], value
