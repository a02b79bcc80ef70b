"""From draws of the model's parameters under a cheap likelihood to draws of everything under the
real one, by the cheapest route that works."""

from dataclasses import replace

import torch
from torch import Tensor

from steadfit.engines import sampling, weights
from steadfit.engines.draws import Draws
from steadfit.engines.exploration import around
from steadfit.engines.mixture import Mixture
from steadfit.engines.optimizer import Optimum, maximize
from steadfit.engines.tempering import Path, Population, temper
from steadfit.errors import ConvergenceError
from steadfit.problem.priors import PriorSet
from steadfit.problem.target import COSTLY, Target
from steadfit.waterfall.differences import differences
from steadfit.waterfall.likelihood import PRIOR_CELLS, Tally
from steadfit.waterfall.search import GOOD_EFFICIENCY, Guide, efficiency

PARTICLES = 1024
FEWEST_DRAWS, USUAL_DRAWS = 3000, 10_000
LOST = 30.0
"""A posterior whose top lies this far below a point already seen has missed the solution."""
NEAR_TOP = 0.05
"""The squared distance from the top, in widths, at which a climb ends."""
SATURATED = 20.0
"""An unconstrained number this large stands for an end of its prior."""
VAGUE = 2.0
"""The width, in its logarithm, of a rate about which the residuals say nothing."""


def noise_guess(priors: PriorSet, model: Tensor, tally: Tally) -> tuple[Tensor, Tensor]:
    """A point (1, dim, 1) that joins the `model`'s parameters to the noise and the rate of
    anomalies that its residuals show, and the widths (1, the rest, 1) of those."""
    count = model.shape[1]
    guesses = {
        "scatter": (tally.sigma, (2 * tally.clean).rsqrt()),
        "outlier_fraction": (tally.fraction, (tally.bad + PRIOR_CELLS).rsqrt()),
        "extended_fraction": (tally.fraction, torch.tensor(VAGUE)),
    }
    ends = priors.constrain(torch.tensor([-SATURATED, 0.0, SATURATED]).expand(1, priors.dim, 3))
    low, values, high = ends[:, priors.free_rows].split(1, 2)
    values = values.repeat(1, 1, 3)
    for row, name in enumerate(priors.free[count:], count):
        centre, width = guesses[name]
        values[0, row] = centre * (width * torch.tensor([-1.0, 0.0, 1.0])).exp()
    below, centre, above = priors.unconstrain(values.clamp(low, high))[:, count:].split(1, 2)
    width = torch.minimum(above - centre, centre - below)
    return torch.cat([model, centre], 1), width.where(width > 0, 1.0).clamp(max=VAGUE)


class _Stated(Target):
    """A proposal, written as the prior times a likelihood, so that tempering can start from it."""

    def __init__(self, priors: PriorSet, proposal: Mixture) -> None:
        self.priors, self.proposal, self.differentiable = priors, proposal, False

    def log_likelihood(self, u: Tensor) -> Tensor:
        return self.proposal.log_prob(u) - self.priors.log_prob(u)


def approach(target: Target, guide: Guide, tally: Tally) -> tuple[Population, str]:
    """A population near the posterior, and how it was reached."""
    start, width = noise_guess(target.priors, guide.best, tally)
    count = guide.u.shape[1]
    model = guide.u[..., torch.arange(PARTICLES) * guide.u.shape[2] // PARTICLES]
    u = torch.cat([model, start[:, count:] + width * torch.randn(*width.shape[:2], PARTICLES)], 1)
    proposal = Mixture.matching(u)
    if guide.single:
        if efficiency(target, proposal, 256 if target.cost < COSTLY else 64) > GOOD_EFFICIENCY:
            return replace(Population.of(u), log_evidence=torch.tensor([-torch.inf])), "residuals"
        top = climb(target, start[..., 0], proposal, jacobian=True, iterations=60)
        if (population := around(target, top)) is not None:
            return population, "newton"
    else:
        proposal = proposal.grown(u, torch.full((1, PARTICLES), 1 / PARTICLES), 8, rounds=12)
    proposal = Mixture.blend([proposal, proposal.widened(3.0)], [0.8, 0.2])
    u = proposal.sample(2 * PARTICLES if target.cost < COSTLY else PARTICLES // 2)
    population = replace(Population.of(u), mixture=proposal)
    return temper(Path(target, _Stated(target.priors, proposal)), population), "tempering"


def sample_from(target: Target, population: Population, draws: int | None) -> Draws:
    """Posterior draws. A sampler that starts again from the priors must find its way back."""
    draws = draws or min(max(sampling.default_draws(target), FEWEST_DRAWS), USUAL_DRAWS)
    seen = target.log_density(population.u[..., :8]).max()
    result = sampling.sample(
        target, "auto" if target.cost < COSTLY else "reweight", draws, population
    )
    if target.log_density(result.best.unsqueeze(-1)) < seen - LOST - target.dim:
        raise ConvergenceError(
            "The sampler lost the solution on the flat part of the likelihood, where every cell is "
            "flagged. Narrow the priors, and look for parameters that duplicate each other."
        )
    return result


def climb(
    target: Target, start: Tensor, shape: Mixture, jacobian: bool, iterations: int
) -> Optimum:
    """To within a fraction of a width of the top, for a density of roughly this `shape`."""
    derivatives = differences(shape.roots[0, 0], jacobian)
    return maximize(
        target,
        start,
        jacobian=jacobian,
        derivatives=derivatives,
        tolerance=NEAR_TOP,
        iterations=iterations,
    )


def peak(target: Target, draws: Draws) -> Tensor:
    """The MAP (1, dim, 1). Only the draws near the best show the shape of its own mode."""
    distance = ((draws.u - draws.best.unsqueeze(-1)) / draws.u.std(2, keepdim=True)).square().sum(1)
    near = weights.take(
        draws.u, distance.argsort()[:, : max(distance.shape[1] // 20, 8 * target.dim)]
    )
    # Few steps: with hardly any anomalies their rate peaks at a bound, which is never reached.
    return climb(target, draws.best, Mixture.matching(near), False, 6).u.unsqueeze(-1)
