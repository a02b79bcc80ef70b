"""Reweighting in small steps, with moves in between (sequential Monte Carlo).

A population passes from one density to another as β goes from 0 to 1.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.engines import hamiltonian, weights
from steadfit.engines.mixture import Mixture
from steadfit.errors import ConvergenceError
from steadfit.problem.target import IMPOSSIBLE, Target, possible
from steadfit.runtime import progress

KEPT_SHARE = 0.35
"""Each step in β leaves at least this fraction of the population effective."""
AIMED_SHARE, COLLAPSED_SHARE = 0.42, 0.21
"""Along a bridge, a step is aimed at the first and, below the second, is shortened."""
MAX_GROWTH = 8.0
STEP_TRIALS = 3
STALE_SHARE = 0.4
"""Moves go on until no more than this fraction has stayed where it was."""
POOR_ACCEPTANCE = 0.25
STAGE_WORK = 4
"""A stage takes about as long as this many passes over the population."""
MAX_STAGES = 400
MAX_ROUNDS = 5
MAX_COMPONENTS = 16
GRADIENT_DIM = 8
"""From here on, random walks are slower than Hamiltonian moves."""


class Particles(NamedTuple):
    """Positions (objects, dim, count), and the log densities (objects, kinds, count) of a path."""

    u: Tensor
    logs: Tensor

    def take(self, index: Tensor) -> "Particles":
        return Particles(weights.take(self.u, index), weights.take(self.logs, index))

    def where(self, accepted: Tensor, proposed: "Particles") -> "Particles":
        rows = accepted.unsqueeze(1)
        return Particles(
            *(torch.where(rows, new, old) for new, old in zip(proposed, self, strict=True))
        )


@dataclass
class Path:
    """The densities prior × L_start^(1 - β) × L_end^β. No `start` means the prior itself."""

    end: Target
    start: Target | None = None

    def evaluate(self, u: Tensor, beta: Tensor) -> Particles:
        prior = possible(self.end.log_prior(u))
        start = torch.zeros_like(prior) if self.start is None else self.start.likelihood(u)
        return Particles(u, torch.stack([prior, start, self.end.likelihood(u)], 1))

    def density(self, particles: Particles, beta: Tensor) -> Tensor:
        prior, start, end = particles.logs.unbind(1)
        return prior + (1 - beta) * start + beta * end

    def advance(self, particles: Particles, beta: Tensor) -> tuple[Particles, Tensor, Tensor]:
        """The particles at the next β, that β, and their log weights there."""
        gap = particles.logs[:, 2] - particles.logs[:, 1]
        later = _next_beta(gap, beta, torch.ones_like(beta))
        return particles, later, (later - beta) * gap

    def gradient(self, u: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        value, slope = self.end.gradient(u, beta)
        if self.start is None:
            return value, slope
        other, other_slope = self.start.gradient(u, 1 - beta, prior=0.0)
        return value + other, slope + other_slope

    @property
    def differentiable(self) -> bool:
        return self.end.differentiable and (self.start is None or self.start.differentiable)


@dataclass
class AnnealedPath(Path):
    """From the prior, along the target's own bridge. It is not linear in β, so steps are tried."""

    growth: Tensor | float = MAX_GROWTH
    """The factor on β to try next, judged from the last step."""

    def _at(self, beta: Tensor | None) -> Target:
        bridge = self.end.annealed(beta)
        assert bridge is not None
        return bridge

    def evaluate(self, u: Tensor, beta: Tensor) -> Particles:
        likelihood = self._at(beta if beta.any() else None).likelihood(u)
        return Particles(u, torch.stack([possible(self.end.log_prior(u)), likelihood], 1))

    def density(self, particles: Particles, beta: Tensor) -> Tensor:
        return particles.logs.sum(1)

    def advance(self, particles: Particles, beta: Tensor) -> tuple[Particles, Tensor, Tensor]:
        prior, present = particles.logs.unbind(1)
        if beta.any():
            trial = (beta * self.growth).clamp(max=1)
        else:
            trial, present = _next_beta(present, beta, torch.ones_like(beta)), 0 * prior
        for _ in range(STEP_TRIALS):
            later, reached = trial, self._at(trial).likelihood(particles.u)
            usable = (reached > IMPOSSIBLE / 2).sum(1, keepdim=True).clamp(min=1)
            kept = weights.effective_size(reached - present).unsqueeze(1) / usable
            collapsed = (kept < COLLAPSED_SHARE) & (later > beta)
            if not collapsed.any():
                break
            gap = possible((reached - present) / (later - beta))
            trial = torch.where(collapsed, _next_beta(gap, beta, later), later)
        # -ln kept grows as the square of the step.
        stretch = (math.log(AIMED_SHARE) / kept.clamp(max=0.99).log()).sqrt().clamp(max=2)
        self.growth = ((later / beta) ** stretch).clamp(max=MAX_GROWTH)
        return Particles(particles.u, torch.stack([prior, reached], 1)), later, reached - present

    def gradient(self, u: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        return self._at(beta).gradient(u)


def from_prior_to(target: Target) -> Path:
    return Path(target) if target.annealed(None) is None else AnnealedPath(target)


@dataclass
class Population:
    """Equally weighted particles, and what was learnt on the way to them."""

    u: Tensor
    log_evidence: Tensor
    mixture: Mixture
    """A proposal fitted to the particles."""
    variance: Tensor
    """Of `log_evidence`, if the moves had mixed perfectly."""
    acceptance: Tensor
    """The lowest rate at which draws from the mixture were accepted: low on a rugged density."""
    history: list[Mixture] = field(default_factory=list)
    """The moments of each earlier stage, for a proposal's far tails."""
    step_size: float = 0.5
    work: float = 0.0
    """What the tempering has cost, in the units of `Target.cost`."""

    @classmethod
    def of(cls, u: Tensor) -> "Population":
        zeros = torch.zeros(len(u))
        return cls(u, zeros, Mixture.matching(u), zeros, zeros + 1)

    def as_one_component(self) -> Mixture:
        return self.mixture if self.mixture.components == 1 else Mixture.matching(self.u)


def temper(path: Path, population: Population) -> Population:
    """Carry a population from the start of a path to its end."""
    beta, count = torch.zeros(len(population.u), 1), population.u.shape[2]
    particles = path.evaluate(population.u, beta)
    state = replace(population, history=list(population.history))
    for _ in range(MAX_STAGES):
        particles, beta, log_weights = path.advance(particles, beta)
        state.log_evidence = state.log_evidence + weights.log_mean(log_weights)
        state.variance = state.variance + weights.log_mean_error(log_weights).square()
        state.history.append(Mixture.matching(particles.u))
        state.mixture = state.mixture.refitted(particles.u, weights.normalised(log_weights))
        particles = _move(path, particles.take(weights.resample(log_weights, count)), beta, state)
        state.work += STAGE_WORK * count * path.end.cost
        lowest = float(beta.min())
        if lowest >= 1:
            state.u = particles.u
            return state
        progress("tempering", 1 / (1 - math.log(max(lowest, 1e-300)) / 4))
    raise ConvergenceError(
        f"Tempering did not reach the posterior in {MAX_STAGES} stages. Narrow the priors, and "
        "check that the model can describe the data within their errors."
    )


def _next_beta(gap: Tensor, beta: Tensor, most: Tensor) -> Tensor:
    """The largest β, from a grid around a rough guess, that keeps enough of the weight.

    `gap` is the change in each particle's log density for a unit step.
    """
    usable = gap > IMPOSSIBLE / 2
    behind = gap.amax(1, keepdim=True) - gap
    rough = behind.masked_fill(~usable, torch.nan).nanmedian(1, keepdim=True).values.nan_to_num(0.0)
    steps = torch.minimum(torch.logspace(-1.5, 1.5, 20) / rough, most - beta)
    shares = (behind.unsqueeze(1) * (steps.unsqueeze(2) / -math.log(2))).exp2_()
    needed = KEPT_SHARE * usable.sum(1, keepdim=True)
    enough = shares.sum(2).square() >= needed * shares.square_().sum(2)
    step = steps.gather(1, (enough.sum(1, keepdim=True) - 1).clamp(min=0))
    return torch.where(step < most - beta, beta + step, most)


def _move(path: Path, particles: Particles, beta: Tensor, state: Population) -> Particles:
    """Spread out the copies that resampling made, and improve the mixture if it fits poorly."""
    objects, dim, count = particles.u.shape
    stale = torch.ones(objects, count, dtype=torch.bool)
    most = min(MAX_COMPONENTS if objects == 1 else 2, count // (8 * dim + dim * dim))
    for attempt in range(MAX_ROUNDS):
        proposed = path.evaluate(state.mixture.sample(count), beta)
        old, new = state.mixture.log_prob(torch.cat([particles.u, proposed.u], 2)).chunk(2, 1)
        gain = path.density(proposed, beta) - path.density(particles, beta)
        accepted = hamiltonian.accept(gain + old - new)
        particles, stale = particles.where(accepted, proposed), stale & ~accepted
        rate = accepted.sum(1) / count
        state.acceptance = torch.minimum(state.acceptance, rate)
        # In a catalogue the worst few objects are fitted again alone, so they set no pace here.
        if float(rate.quantile(0.1)) < POOR_ACCEPTANCE:
            if dim >= GRADIENT_DIM and path.differentiable:
                particles, moved = _glide(path, particles, beta, state)
                stale &= ~moved
            else:
                particles = _walk(path, particles, beta)
            even = torch.full((objects, count), 1 / count)
            wanted = state.mixture.components * (2 if attempt == 0 else 1)
            state.mixture = state.mixture.grown(particles.u, even, min(wanted, most))
        if float((stale.sum(1) / count).quantile(0.9)) <= STALE_SHARE:
            break
    return particles


def _walk(path: Path, particles: Particles, beta: Tensor) -> Particles:
    """Steps along the differences of other particles, which have every scale of the density."""
    objects, dim, count = particles.u.shape
    others = particles.u
    for _ in range(1 + dim // 2):
        first, second = torch.randint(count, (2, objects, count))
        length = (4.5 * (torch.rand(objects, 1, count) - 0.9)).exp().clamp(max=dim**0.5) / dim**0.5
        step = length * (weights.take(others, first) - weights.take(others, second))
        proposed = path.evaluate(particles.u + step, beta)
        gain = path.density(proposed, beta) - path.density(particles, beta)
        particles = particles.where(hamiltonian.accept(gain), proposed)
    return particles


def _glide(
    path: Path, particles: Particles, beta: Tensor, state: Population
) -> tuple[Particles, Tensor]:
    """One Hamiltonian trajectory for each particle, with the step size tuned as it goes."""
    chains = hamiltonian.Chains(particles.u, *path.gradient(particles.u, beta))
    steps = min(math.ceil(1.5 / state.step_size), 24)
    chains, outcome = hamiltonian.transition(
        chains, lambda u: path.gradient(u, beta), state.mixture.within(), state.step_size, steps
    )
    state.step_size = min(state.step_size * math.exp(float(outcome.probability.mean()) - 0.75), 1.0)
    return path.evaluate(chains.u, beta), outcome.accepted
