"""Finding where the posterior lies, by the cheapest route that can be trusted."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from steadfit.engines import weights
from steadfit.engines.aliasing import aliases
from steadfit.engines.curvature import inverse_root
from steadfit.engines.feature_modes import elsewhere, indispensable, on_features, with_rivals
from steadfit.engines.hunting import hunt, rival_modes, with_twins
from steadfit.engines.importance import with_long_tail
from steadfit.engines.mixture import Mixture, root_of
from steadfit.engines.modes import (
    NEGLIGIBLE,
    Modes,
    best_of,
    climbed_from,
    distinct,
    that_matter,
    with_modes,
)
from steadfit.engines.optimizer import Optimum, led_in, near_mode
from steadfit.engines.placing import Placed
from steadfit.engines.pool import draw
from steadfit.engines.tempering import GRADIENT_DIM, Path, Population, from_prior_to, temper
from steadfit.errors import InputError
from steadfit.problem.target import COSTLY, IMPOSSIBLE, Target

RUGGED_ACCEPTANCE = 0.2
"""A mixture accepted less often than this at some stage has met many modes or sharp bends."""
LAPLACE_DIM = 12
LAPLACE_STARTS = 8
CHECK_BUDGET = 3e6
"""The draws that test a Gaussian approximation, times the cost of each."""
SETTLED_SHARE, ONE_MODE_SHARE, SOME_MODES_SHARE = 0.5, 0.15, 0.05
"""The share of them that must be effective: on a subset, about one mode, and about several."""
SETTLED_WIDTH = 0.4
"""A subset has settled if no direction is wider than this fraction of the prior."""
UNCONSTRAINED_WIDTH = 0.3
NUDGE, JITTER = 0.01, 0.1
"""The likelihood is rough if a nudge of this many widths changes its logarithm by more."""
LONG_TAIL_SHARE = 0.25
CHEAP_COST = 400
HIDDEN_EVIDENCE = 0.5
"""Modes that raise ln Z by more than this were missed by the population."""


def particle_count(target: Target) -> int:
    if target.objects > 1:
        return max(512, 64 * target.dim)
    return max(2048 if target.cost < CHEAP_COST else 1024, 48 * target.dim)


def explore(target: Target, thorough: bool = False) -> Population:
    """A population on the posterior. `thorough` takes no shortcuts, and uses more particles."""
    if not thorough and target.objects == 1 and target.differentiable:
        population = _by_newton(target)
        if population is None and target.placeable and target.dim >= GRADIENT_DIM:
            population = _by_placing(target, target.priors.sample(1, 8))
        if population is not None:
            return including(target, population, aliases(target, population))
    count = particle_count(target) * (4 if thorough else 1)
    population, placed = _by_tempering(target, count, shortcuts=not thorough)
    if placed or target.objects > 1:
        return population
    if target.has_rivals or target.contested(population.u[..., :1]):
        population = including(target, population, rival_modes(target, population))
    population = including(target, population, _rescued(target, population.u))
    population = including(target, population, elsewhere(target, population))
    if thorough or doubtful(target, population):
        modes = None if thorough else _by_scanning(target, population)
        population = including(target, population, modes or hunt(target, population))
    return including(target, population, aliases(target, population))


def _rescued(target: Target, u: Tensor) -> Modes | None:
    """The mode that `Target.rescued` leads to from the best of some draws u, if there is one."""
    if target.annealed(None) is None:
        return None
    start = target.rescued(best_of(target, u)[..., 0])
    return None if start is None else climbed_from(target, start)


def _by_placing(target: Target, u: Tensor) -> Population | None:
    """Gaussians about the modes, if moving the best of some draws onto features gives a plain fit.

    Tempering would come upon a narrow line late, and only after many passes over all the points.
    """
    return _if_plain(target, on_features(target, best_of(target, u))) if target.placeable else None


def _if_plain(target: Target, found: Placed) -> Population | None:
    modes = with_rivals(target, found) if found.moved else None
    if modes is None or not indispensable(target, modes):
        return None
    # A narrow line explains little of the spread of y, which alone would make the fit suspect.
    best, excused = modes.u[:1, :, None], target.annealed(None) is None
    if target.unexplained(best, plainly=True) or (not excused and target.suspect(best)):
        return None
    population = _about(target, modes)
    if population is not None and target.has_rivals:
        population = including(target, population, rival_modes(target, population))
    return population


def _about(target: Target, modes: Modes) -> Population | None:
    population, efficiency = _weighted_from(target, modes.mixture(), _check_count(target))
    return population if efficiency > SOME_MODES_SHARE else None


def _by_scanning(target: Target, population: Population) -> Modes | None:
    """A period that tempering missed, if a scan finds one that plainly fits."""
    modes = aliases(target, population)
    if modes is None or modes.log_evidence[0] < population.log_evidence + NEGLIGIBLE:
        return None
    return None if target.suspect(modes.u[:1, :, None]) else with_twins(target, modes)


def doubtful(target: Target, population: Population) -> Tensor:
    """For each object, whether a better mode may have been missed."""
    if target.unimodal:
        return torch.zeros(len(population.u), dtype=torch.bool)
    some = population.u[..., :: max(population.u.shape[2] // 16, 1)]
    best = weights.take(some, target.likelihood(some).argmax(1, keepdim=True))
    rugged = is_rugged(population) | _rough(target, population, some)
    return rugged | target.suspect(best)


def is_rugged(population: Population) -> Tensor:
    return population.acceptance < RUGGED_ACCEPTANCE


def _rough(target: Target, population: Population, some: Tensor) -> Tensor:
    """Whether the likelihood jitters along a number that still fills its prior.

    That is the position of a feature which has not been found: it scans over the noise, and the
    population looks healthy whether or not a real peak lies between its particles.
    """
    rough = torch.zeros(len(some), dtype=torch.bool)
    if not population.history:
        return rough
    widths = population.u.std(2)
    wide = widths > UNCONSTRAINED_WIDTH * population.history[0].roots[:, 0].norm(dim=2)
    if wide.any():
        before = target.likelihood(some)
        for row in wide.any(0).nonzero().flatten().tolist():
            nudged = some.clone()
            nudged[:, row] += NUDGE * widths[:, row, None]
            change = (target.likelihood(nudged) - before).abs().median(1).values
            rough |= wide[:, row] & (change > JITTER)
    return rough


def including(target: Target, population: Population, modes: Modes | None) -> Population:
    """The population, redrawn if the modes hold more than it does."""
    if modes is None:
        return population
    mixture = with_modes(population, modes)
    if modes.log_evidence.logsumexp(0) < population.log_evidence + HIDDEN_EVIDENCE:
        return replace(population, mixture=mixture)
    redrawn = _weighted_from(target, mixture, 2 * population.u.shape[2])[0]
    return replace(redrawn, history=population.history, acceptance=population.acceptance)


def from_prior(target: Target, count: int) -> Population:
    """Draws from the prior, of which some must be possible."""
    u = target.priors.sample(target.objects, count)
    if target.objects == 1 and not (target.likelihood(u[..., :16]) > IMPOSSIBLE / 2).any():
        usable = int((target.likelihood(u) > IMPOSSIBLE / 2).sum())
        if not usable:
            raise InputError(
                f"The model returns NaN or inf at some point for all of {count:,} parameter values "
                "drawn from the priors. Check for a logarithm, root or power of a negative number, "
                "and that the priors cover the values at which the model is defined."
            )
    return Population.of(u)


def _by_tempering(target: Target, count: int, shortcuts: bool) -> tuple[Population, bool]:
    """Temper from the prior, through growing subsets of the data if there are many points.

    Also says whether placing features has cut that short, and so found all the modes.
    """
    rungs = [*(target.ladder() if target.objects == 1 else ()), target]
    # Letting outliers in takes a stage for every few dozen points, so fewer points save twice.
    slow = len(rungs) == 1 and target.annealed(None) is not None
    if shortcuts and slow and (sketch := target.sketch()) is not None:
        population = temper(from_prior_to(sketch), from_prior(sketch, count))
        if _constrained(sketch, population):
            return _caught_up(target, temper(Path(target, sketch), population)), False
        if (found := _by_placing(target, population.u)) is not None:
            return found, True
    population = temper(from_prior_to(rungs[0]), from_prior(rungs[0], count))
    for level, rung in enumerate(rungs[1:], 1):
        if shortcuts and target.differentiable and _settled(rungs[level - 1], population):
            optimum = _up_the_ladder(rungs[level:], population.u.mean(2), iterations=30)
            if (found := around(target, optimum)) is not None:
                return found, False
            shortcuts = False
        elif shortcuts and level == 1 and (found := _by_placing(target, population.u)) is not None:
            return found, True
        if rung.cost > COSTLY and population.u.shape[2] > (fewer := max(512, 48 * target.dim)):
            chosen = torch.randperm(population.u.shape[2])[:fewer]
            population = replace(population, u=population.u[..., chosen])
        population = temper(Path(rung, rungs[level - 1]), population)
    return _caught_up(target, population) if shortcuts else population, False


def _caught_up(target: Target, population: Population) -> Population:
    """The population or, if it lags far behind a shrinking scatter, one about the mode."""
    single = target.objects == 1 and population.mixture.components == 1
    if target.vanishing is None or not (single and target.differentiable):
        return population
    if _weighted_from(target, population.mixture, _check_count(target))[1] > SOME_MODES_SHARE:
        return population
    found = around(target, near_mode(target, population.u.mean(2), iterations=30))
    if found is None or found.log_evidence < population.log_evidence:
        return population
    return replace(found, history=population.history, acceptance=population.acceptance)


def _up_the_ladder(rungs: Sequence[Target], start: Tensor, iterations: int) -> Optimum:
    """The mode of the last rung, where each climb starts from the mode of the one before."""
    for rung in rungs:
        optimum = near_mode(rung, start, iterations)
        start = optimum.u
    return optimum


def _constrained(target: Target, population: Population) -> bool:
    """Whether a tempered population is much narrower than the prior in every direction."""
    prior, present = population.history[0].roots, Mixture.matching(population.u).roots
    if target.vanishing is not None:
        present[:, :, target.vanishing] = 0.0  # No number of points narrows its logarithm.
    shrinkage = torch.linalg.solve_triangular(prior, present, upper=False)
    return float(torch.linalg.matrix_norm(shrinkage, 2)) <= SETTLED_WIDTH


def _settled(target: Target, population: Population) -> bool:
    """Whether the data so far give one nearly Gaussian mode, and constrain every direction."""
    if not _constrained(target, population):
        return False
    if target.vanishing is not None and population.mixture.components == 1:
        # The cloud is skewed, and may lag far behind a shrinking scatter. A climb catches up.
        return True
    count = min(_check_count(target), 512)
    return _weighted_from(target, Mixture.matching(population.u), count)[1] > SETTLED_SHARE


def _check_count(target: Target) -> int:
    """How many draws test a Gaussian approximation: the fewer, the more each costs."""
    return int(min(max(CHECK_BUDGET / target.cost, 32 + 2 * target.dim), 1024))


def _weighted_from(target: Target, mixture: Mixture, count: int) -> tuple[Population, float]:
    """A population resampled from a proposal, and the share of the draws that was effective."""
    pool = draw(target, mixture, count)
    u = weights.take(pool.u, weights.resample(pool.log_weights, count))
    variance = weights.log_mean_error(pool.log_weights).square()
    population = Population(
        u, weights.log_mean(pool.log_weights), mixture, variance, torch.ones(len(u))
    )
    return population, float(pool.efficiency().min())


def _by_newton(target: Target) -> Population | None:
    """Gaussians about the modes, if only one is possible, or if there are many parameters.

    Tempering needs many more particles and stages as the dimension grows, and Newton's method
    does not.
    """
    if target.unimodal:
        start = target.priors.sample(1, 64).median(2).values
        return around(target, _up_the_ladder([*target.ladder(), target], start, iterations=200))
    if target.dim < LAPLACE_DIM:
        return None
    modes = with_twins(target, climbed_from(target, _starts(target)))
    if modes is not None and (higher := _rescued(target, modes.u[:1, :, None])) is not None:
        modes = that_matter(target, target, distinct(higher, modes))
    if modes is None or target.suspect(best := modes.u[:1, :, None]):
        return None
    # A feature that may be noise could draw away only a part that is doing little.
    if target.placeable and (
        target.unexplained(best, plainly=True) or not indispensable(target, modes)
    ):
        found = on_features(target, best)
        return _if_plain(target, found) if found.moved else _about(target, modes)
    return _about(target, modes)


def by_one_climb(target: Target) -> tuple[Population, Tensor]:
    """For each object, the Gaussian about one mode, and whether the climb to it converged."""
    draws = target.priors.sample(target.objects, 64)
    start = target.highest(draws)[..., 0]
    optimum = near_mode(target, start, iterations=20)
    root, null = inverse_root(optimum.curvature)
    gaussian = Mixture.single(optimum.u, root_of(root @ root.mT))
    population = _weighted_from(target, gaussian, 128)[0]
    population.history = [Mixture.matching(draws), gaussian.widened(1.5)]
    return population, optimum.converged & ~null.any(1)


def _starts(target: Target) -> Tensor:
    """The middle of the prior and the best of some draws."""
    first = (*target.ladder(), target)[0]
    draws = target.priors.sample(1, 32 * LAPLACE_STARTS)
    # A bridge brings all starts to the same place, so then few are needed.
    count = LAPLACE_STARTS if first.annealed(None) is None else 1 + (first.cost < COSTLY)
    best = draws[0][:, first.likelihood(draws)[0].topk(count - 1).indices]
    return led_in(first, torch.cat([draws.median(2).values, best.T]), jacobian=True)


def around(target: Target, optimum: Optimum) -> Population | None:
    """A population from the Laplace approximation at one object's mode, if that fits."""
    root, failed = torch.linalg.cholesky_ex(optimum.curvature)
    if failed.any() or not optimum.converged.all():
        return None
    mixture = Mixture.single(optimum.u, root_of(torch.cholesky_inverse(root)))
    proposal = with_long_tail(target, mixture, mixture, LONG_TAIL_SHARE)
    population, efficiency = _weighted_from(target, proposal, _check_count(target))
    return replace(population, mixture=mixture) if efficiency > ONE_MODE_SHARE else None
