"""Choosing a sampler, and working harder until its diagnostics pass."""

import torch
from torch import Tensor

from steadfit.engines.aliasing import ROUGH_DRAWS, has_room
from steadfit.engines.draws import Draws
from steadfit.engines.emulation import emulated_sample, emulator
from steadfit.engines.exploration import by_one_climb, doubtful, explore, including, is_rugged
from steadfit.engines.importance import adapt, importance_sample
from steadfit.engines.modes import climb_blindly, climbed_from
from steadfit.engines.optimizer import maximize
from steadfit.engines.tempering import GRADIENT_DIM, Population
from steadfit.errors import ConvergenceError
from steadfit.problem.target import COSTLY, Target

FEWEST_DRAWS, MOST_DRAWS = 2000, 100_000
DRAWS_EACH = 50
"""For each parameter, so that the covariance of many is still well measured."""
DRAW_BUDGET = 1e8
"""Draws times the cost of each: about a quarter of a second."""
MOST_NUMBERS = 1.5e6
BEYOND_WORTH = 3
"""Past so many times the draws that an emulator is worth, its own error sets the ESS."""
FALLBACK_DRAWS = 12_000
"""A posterior that defeats reweighting is costly for HMC too."""

_ADVICE = (
    "Look for a parameter that the data do not constrain or that duplicates another, narrow the "
    "priors, or rewrite the model in less correlated parameters."
)


def default_draws(target: Target, work: float = 0.0) -> int:
    """As many draws as take about as long as finding the posterior did, within sensible bounds."""
    draws = min(max(DRAW_BUDGET, work) / target.cost, MOST_NUMBERS / target.dim)
    fewest = max(FEWEST_DRAWS, DRAWS_EACH * target.dim)
    return int(min(round(max(draws, fewest), -3), MOST_DRAWS))


def sample(
    target: Target, method: str, draws: int | None, population: Population | None = None
) -> Draws:
    """Trusted draws for one object, by "auto", "reweight" or "hmc", or a `ConvergenceError`.

    A `population` that is already near the posterior saves the first search for it.
    """
    chain_draws = draws or min(default_draws(target), 10**9 if method == "hmc" else FALLBACK_DRAWS)
    for thorough in (False, True):
        if thorough or population is None:
            population = explore(target, thorough)
        if method == "hmc":
            population.mixture = adapt(target, population, min(chain_draws, 32_000))[0]
        else:
            result = _reweighted(target, population, draws)
            if not result.trusted and (modes := climbed_from(target, result.best)) is not None:
                population = including(target, population, modes)
                result = _reweighted(target, population, draws)
            if result.trusted:
                return result
        # Chains cannot cross a forest of peaks, and take minutes to show it. More particles can.
        forest = not thorough and target.dim < GRADIENT_DIM and is_rugged(population)
        if method == "hmc" or (method == "auto" and target.differentiable and not forest):
            from steadfit.engines.markov import many_chains

            result = many_chains(target, population, chain_draws)
            if result.trusted:
                return result
    hint = ' method="auto" would go on to HMC.' if method == "reweight" else ""
    if not target.differentiable:
        hint = " The model has no gradient, so HMC could not be tried."
    return require_trusted(result, hint)


def _reweighted(target: Target, population: Population, draws: int | None) -> Draws:
    """On an emulator of the likelihood where one holds, and else on the likelihood itself."""
    # An emulator worth a third of the usual draws is still the quicker way to them.
    least = draws or max(default_draws(target) // 3, FEWEST_DRAWS)
    if (stand_in := emulator(target, population, least, draws or MOST_DRAWS)) is not None:
        affordable = min(default_draws(stand_in), round(BEYOND_WORTH * stand_in.draws_worth, -3))
        result = emulated_sample(stand_in, population, draws or int(affordable))
        if result is not None:
            return result
    return importance_sample(target, population, draws or default_draws(target, population.work))


def require_trusted(result: Draws, hint: str = "") -> Draws:
    if result.trusted.all():
        return result
    shown = ("pareto_k", "efficiency", "r_hat", "divergences")
    figures = [f"{k} {float(v):.3g}" for k, v in result.diagnostics.items() if k in shown]
    raise ConvergenceError(
        f"method={result.diagnostics['method']!r} could not sample this posterior reliably "
        f"(ESS {float(result.ess):.0f}, {', '.join(figures)}). {_ADVICE}{hint}"
    )


def sample_block(target: Target, draws: int, climb: bool = False) -> Draws:
    """One pass over many objects, of which some may come back untrusted.

    Their proposals come from tempering or, far more cheaply, from a `climb` to one mode each.
    """
    population, sound = by_one_climb(target) if climb else (explore(target), True)
    result = importance_sample(target, population, draws)
    result.trusted &= ~doubtful(target, population) & sound
    for row in target.periodic:
        # Aliases are sought for one object at a time.
        widths, prior = (
            population.mixture.within().norm(dim=2),
            target.priors.sample(target.objects, ROUGH_DRAWS),
        )
        result.trusted &= ~has_room(target, result.best, widths, row, prior)
    return result


def climbing_suffices(target: Target, tempered: Draws) -> bool:
    """Whether one climb for each of these objects finds all that their tempering found."""
    if target.annealed(None) is not None or tempered.trusted.double().mean() < 0.8:
        return False
    climbed = sample_block(target, 500, climb=True)
    error = climbed.log_evidence_error.hypot(tempered.log_evidence_error)
    agree = (climbed.log_evidence - tempered.log_evidence).abs() < 5 * error
    both = climbed.trusted & tempered.trusted
    return bool(both.double().mean() > 0.7 and agree[both].all())


def peak(target: Target, u: Tensor, best: Tensor) -> Tensor:
    """The MAP (objects, dim): the top of the density of the parameters' own values."""
    some = u[..., :: -(-u.shape[2] // (256 if target.cost < COSTLY else 16))]
    best = target.highest(torch.cat([best.unsqueeze(-1), some], 2), jacobian=False)
    if target.differentiable:
        return maximize(target, best[..., 0], tolerance=1e-5, iterations=30).u
    return climb_blindly(target, best[..., 0], False, 0.1 * some.std(2), rounds=30)[0]
