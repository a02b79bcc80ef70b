"""The search for the best of several optima, for one object or a catalogue."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from steadfit.engines.curvature import inverse_root
from steadfit.engines.kinks import summit
from steadfit.engines.optimizer import Optimum, maximize, scout
from steadfit.engines.placing import GAIN
from steadfit.errors import InputError
from steadfit.estimation.aliases import open_to_aliases, try_aliases
from steadfit.estimation.epochs import move_to_natural_cycle
from steadfit.estimation.minorities import CROWDED
from steadfit.estimation.missed import try_features
from steadfit.estimation.mixtures import challenge_mixture
from steadfit.estimation.restarts import (
    try_across_rugged_priors,
    try_afresh_in_own_noise,
    try_other_starts_where_needed,
)
from steadfit.estimation.starts import Starts
from steadfit.estimation.verdict import complete, decisive, held_by_detections, unclustered
from steadfit.estimation.whole import Whole, final_tolerance
from steadfit.problem import features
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
BRIEF = 50
"""The steps after which a first climb is interrupted, to look for what it has missed."""


class Found(NamedTuple):
    """The optimum of the whole problem, and the Gauss-Newton curvature of its curve."""

    optimum: Optimum
    curve_curvature: Tensor
    firm: bool = False
    """Whether every parameter is already known to be well constrained."""
    roots: Tensor | None = None
    """From `sharpened`."""

    def take(self, block: Tensor) -> "Found":
        roots = None if self.roots is None else self.roots[block]
        return Found(self.optimum.take(block), self.curve_curvature[block], self.firm, roots)


def search(problem: Problem, starts: Starts) -> Found:
    """Fit the curve alone by Levenberg-Marquardt, then everything by Newton's method."""
    if not problem.curve_dim:
        nothing = Optimum(*(torch.zeros(problem.objects, *s) for s in ((0,), (), (0, 0), ())))
        return _challenged(Whole(problem, starts, None, nothing))
    setup = starts.setup
    priors = PriorSet({name: setup.flat_priors[name] for name in problem.curve.names})
    simple = plain(problem, priors, lambda: setup.scales.spread)
    start = starts.first(simple)
    if problem.noise.outliers and features.applies(problem) and not problem.periodic:
        simple = _without_spikes(problem, simple, start)
    found = _from_start(problem, starts, simple, *_nearer(simple, start))
    if not (problem.priors.rugged or problem.periodic):
        return found
    optimum, before = found.optimum, found.optimum.value.clone()
    if problem.priors.rugged:
        try_across_rugged_priors(problem, optimum, starts)
    moved = move_to_natural_cycle(problem, optimum, starts)
    found = Found(optimum, found.curve_curvature.clone())
    _follow(simple, found, before.masked_fill(moved, IMPOSSIBLE))
    return found


def _from_start(
    problem: Problem, starts: Starts, simple: PlainProblem, start: Tensor, value: Tensor | None
) -> Found:
    if not isinstance(simple.curve, LinearCurve):
        return _nonlinear(problem, starts, simple, start, value)
    rows, quadratic = problem.rows, all(simple.priors.affine) and not problem.may_have_kinks
    if not problem.noise.names and rows.x is None and rows.minus is None and quadratic:
        # The plain problem is then the whole one, and its curvature the exact one.
        optimum = _climb(simple, start, value, final_tolerance(problem))
        return Found(optimum, optimum.curvature, held_by_detections(simple, optimum))
    return _challenged(Whole(problem, starts, simple, _climb(simple, start, value)))


def _without_spikes(problem: Problem, simple: PlainProblem, start: Tensor) -> PlainProblem:
    """Least squares would shrink a line onto the nearest outlier, however good its start."""
    u = pad(start, (0, problem.dim - simple.dim)).unsqueeze(-1)
    blocks = problem.blocks(torch.arange(problem.objects))
    kept = torch.cat([~features.spikes(some, u[block]) for block, some in blocks], 1)
    # Among so many, the median of a few neighbours is often an outlier itself.
    kept |= (~kept).sum(0) > CROWDED * problem.rows.count.unsqueeze(1)
    if kept.all():
        return simple
    own = simple.rows.weight
    return simple.changed(simple.rows.weighted(kept.double() if own is None else kept * own))


def _nonlinear(
    problem: Problem, starts: Starts, simple: PlainProblem, start: Tensor, value: Tensor | None
) -> Found:
    # On long data, a step that gains this little is followed by one that gains almost nothing.
    hasty = simple.objects == 1 and simple.points >= LONG
    # A line that has found nothing to fit wanders for as long as it is allowed to.
    brief = BRIEF if simple.objects == 1 and features.applies(problem) else None
    first = _climb(simple, start, value, simple.points / LONG if hasty else NEAR, brief)
    whole, robust = Whole(problem, starts, simple, first), None
    if not problem.noise.outliers:
        if (found := _unrivalled(whole, simple)) is not None:
            return found
    elif problem.objects == 1 and not problem.periodic:
        robust, settled = _robust(whole, simple)
        if settled is not None:
            return _challenged(whole._replace(first=settled), robust)
    if hasty or (brief and not first.converged):
        first.store(torch.arange(1), _climb(simple, first.u, first.value))
    return _searched(whole, simple, robust)


def _unrivalled(whole: Whole, simple: PlainProblem) -> Found | None:
    """The optimum, if the plain fit needs no search. That fit is moved onto what it has missed."""
    problem, first = whole.problem, whole.first
    if decisive(simple, first):
        firm = set(problem.noise.names) <= {"scatter"}
        tolerance = min(FIRM_TOLERANCE * problem.points, 1e-3) if firm else None
        # So firm a fit to so many points is all but linear across its errors.
        if tolerance and problem.points >= LONG:
            top = scout(problem, whole.start(), tolerance, BRIEF)
            if top.converged:
                return Found(top, first.curvature, firm)
        return Found(whole.finish(tolerance), first.curvature, firm)
    moved = try_features(simple, simple, first, whole.starts, NEAR)
    if moved and problem.placeable and complete(problem, optimum := whole.finish()):
        return Found(optimum, first.curvature)
    return None


def _robust(whole: Whole, simple: PlainProblem) -> tuple[Optimum, Optimum | None]:
    """The optimum with outliers and, if that has no rival, the plain fit to challenge it from.

    Outliers spoil every plain fit, so a poor one is then no reason to search.
    """
    problem, tolerance = whole.problem, final_tolerance(whole.problem)
    optimum = summit(problem, whole.start(), tolerance, BRIEF)
    if optimum.converged and whole.first.converged:
        probability = problem.outlier_probability(optimum.u.unsqueeze(-1))[0]
        present = 1.0 if problem.rows.weight is None else problem.rows.weight
        good = simple.changed(simple.rows.weighted(present * (1 - probability.view(-1, 1, 1))))
        refit = _climb(good, optimum.u[:, : simple.dim], None, NEAR, BRIEF)
        if unclustered(simple, probability) and decisive(good, refit):
            return optimum, whole.first
    moved = try_features(problem, simple, optimum, whole.starts, tolerance)
    return optimum, _climb_at(simple, optimum) if moved and complete(problem, optimum) else None


def _searched(whole: Whole, simple: PlainProblem, robust: Optimum | None) -> Found:
    """From other starts too. `robust` is an optimum with outliers that is already known."""
    problem, first, starts = whole.problem, whole.first, whole.starts
    tried = first.value.clone()
    try_other_starts_where_needed(simple, first, starts)
    if simple.objects == 1 and first.value < IMPOSSIBLE / 2:
        raise InputError(
            "The model returns NaN or inf at some point for every start that was tried. Pass "
            "start={...}, and check for a logarithm, root or power of a negative number."
        )
    optimum = whole.finish()
    if robust is not None and robust.value > optimum.value + GAIN:
        whole, optimum = whole._replace(first=_climb_at(simple, robust)), robust
    found = _challenged(whole, optimum)
    before = optimum.value.clone()
    try_afresh_in_own_noise(problem, simple, optimum, starts)
    # Without outliers, features have been tried at the first optimum, and need not be again.
    elsewhere = problem.objects == 1 and (problem.noise.names or first.value > tried + GAIN)
    if problem.noise.outliers or elsewhere:
        try_features(problem, simple, optimum, starts, final_tolerance(problem))
    _follow(simple, found, before)
    if problem.objects > 1:
        for only in open_to_aliases(problem, simple, optimum, starts).unsqueeze(1):
            _search_alone(whole, found, only)
    elif optimum.converged:
        try_aliases(problem, simple, optimum, starts)
    return found


def _climb_at(simple: PlainProblem, optimum: Optimum) -> Optimum:
    """The curve of an optimum of the whole problem, as if the plain fit had ended there."""
    u = optimum.u[:, : simple.dim].clone()
    value = simple.log_density(u.unsqueeze(-1), jacobian=False)[:, 0]
    return Optimum(u, value, simple.hessian(u)[1], optimum.converged.clone())


def _challenged(whole: Whole, optimum: Optimum | None = None) -> Found:
    """The optimum from the plain fit, or a better one if there are outliers to make others."""
    problem, optimum = whole.problem, optimum or whole.finish()
    found, before = Found(optimum, whole.first.curvature.clone()), optimum.value.clone()
    if problem.noise.outliers:
        challenge_mixture(problem, optimum, whole.cloud, whole.first.u, final_tolerance(problem))
        if whole.simple is not None and not isinstance(problem.curve, LinearCurve):
            _follow(whole.simple, found, before)
    return found


def _follow(simple: PlainProblem, found: Found, before: Tensor) -> None:
    """Take the curve's curvature again wherever the optimum has moved up from `before`."""
    optimum = found.optimum
    for block, some in simple.blocks((optimum.value > before + GAIN).nonzero()[:, 0]):
        found.curve_curvature[block] = some.hessian(optimum.u[block, : some.dim])[1]


def _search_alone(whole: Whole, found: Found, only: Tensor) -> None:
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
    simple: PlainProblem,
    start: Tensor,
    value: Tensor | None,
    tolerance: float = NEAR,
    iterations: int | None = None,
) -> Optimum:
    return maximize(
        simple,
        start,
        tolerance=tolerance,
        iterations=iterations or (1000 if simple.objects == 1 else 60),
        value=value,
    )


def _nearer(simple: PlainProblem, start: Tensor) -> tuple[Tensor, Tensor | None]:
    """A start improved on subsets of long data, where wild steps are cheap, and its density."""
    if simple.objects > 1 or simple.points < 32 * simple.first_rung:
        return start, None
    counts = [4 * simple.first_rung, simple.points // 32]
    rough = start
    for count in counts if counts[1] > 8 * counts[0] else counts[:1]:
        if (subset := simple.thinned(count)) is simple:
            return start, None
        found = maximize(subset, rough, tolerance=1.0, iterations=50)
        # A narrow feature may be missing from the subset, so it must be plainly seen there.
        root, null = inverse_root(found.curvature)
        errors = root.norm(dim=2)
        seen = ((found.u - start).abs() > 5 * errors) | (found.u.abs() > 5 * errors).all()
        rough = torch.where(seen & ~null, found.u, start)
    options = torch.stack([start, rough], 2)
    value, choice = simple.log_density(options, jacobian=False).max(1)
    return options[..., int(choice)], value
