"""A polynomial that stands in for a costly likelihood, across the posterior.

Many points make a posterior narrow, and over so small a region ln L is a polynomial to many
digits. A hundred exact values then fix it, and every further draw is nearly free. An rms error δ
in the log density shifts nothing by more than δ standard deviations. Means and quantiles shift far
less, since what least squares leaves over is nearly orthogonal to them. That shift is measured, and
counts like the Monte Carlo error of 1/shift² draws.
"""

import math
from dataclasses import replace
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from steadfit.engines import weights
from steadfit.engines.draws import Draws
from steadfit.engines.importance import importance_sample, tails_for
from steadfit.engines.mixture import Mixture, moments
from steadfit.engines.pool import Pool, draw, joined
from steadfit.engines.tempering import Population
from steadfit.problem.target import Target

DEGREES = (2, 3, 4, 5, 6)
MAX_TERMS, CHEAP_TERMS = 900, 300
"""Up to the second, a degree is tried even if it promises little."""
LEAST_COST = 600.0
"""A cheaper likelihood costs little more than the proposal does."""
SPARE_DRAWS = 56
"""Beyond two for each coefficient, so that the error is well measured even if there are few."""
FREE_DRAWS, FREE_COST = 320, 3e5
"""Draws within both limits take hardly longer than a few, and allow a start at up to degree 4."""
AMPLE = 3
"""No higher degree is tried once the emulator is worth this many times the draws."""
MOST_ERROR = 0.02
"""The most δ, however small the shift."""
QUANTILE_EDGES = (-2.0, -1.0, 0.0, 1.0, 2.0)
SHIFT_SIGMAS = 3.0
"""The shift is itself a noisy measurement, so this many of its errors are added."""
WIDENING = 1.25
TAIL_SHARE = 0.15
REACH = 4.0
"""The polynomial is used out to this many widths beyond the radius of a typical draw."""
NEGLIGIBLE_DROP = 12.0
FAR_ERROR, FAR_SLOPE = 0.3, 0.15
"""The error in ln L allowed at the furthest draws, and its growth as their density falls."""


class Emulator(Target):
    """A target's prior, and a polynomial in whitened numbers fitted to its log likelihood."""

    def __init__(self, target: Target, gaussian: Mixture, degree: int, pool: Pool) -> None:
        """`gaussian` matches the posterior in the target's `smoothed` numbers."""
        self.target, self.priors, self.vanishing = target, target.priors, target.vanishing
        self.centre = gaussian.means[:, 0]
        self.whitening = torch.linalg.inv(gaussian.roots[:, 0])
        # Each term is a product of two shorter ones, so that a matrix product does the work.
        terms, halves = _monomials(self.dim, degree), _monomials(self.dim, -(-degree // 2))
        place = {half: row for row, half in enumerate(halves)}
        cut, padding = len(halves[0]), (0,) * (degree % 2)
        self.left = torch.tensor([place[term[:cut]] for term in terms])
        self.right = torch.tensor([place[padding + term[cut:]] for term in terms])
        self.halves = torch.tensor(halves).T
        self.size = len(halves)
        self.cost = 2.0 * self.size
        self.error, self.shift = self._fit(pool)

    def whitened(self, u: Tensor) -> Tensor:
        return self.whitening @ (self.target.smoothed(u) - self.centre)

    def _features(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The shorter products (features, draws), and how many times out of reach each draw is."""
        z = self.whitened(u)[0]
        excess = (z.square().sum(0) / (self.dim**0.5 + REACH) ** 2).clamp(min=1).sqrt()
        z = torch.cat([torch.ones_like(z[:1]), z / excess])
        return math.prod((z[rows] for rows in self.halves[1:]), start=z[self.halves[0]]), excess

    def _fit(self, pool: Pool) -> tuple[float, float]:
        """Fit by least squares under the posterior. Returns δ and the shift, both from the errors
        that are made on leaving out each draw."""
        features, excess = self._features(pool.u)
        exact = (pool.log_density - self.log_prior(pool.u))[0]
        self.top, self.highest_density = exact[pool.log_density.argmax()], pool.log_density.max()
        log_shares = pool.log_weights[0].log_softmax(0)
        root = (log_shares / 2).exp() * (excess == 1)
        design = (features[self.left] * features[self.right] * root).T
        # Whitened, the terms are near enough to orthogonal for the normal equations.
        factor = torch.linalg.cholesky_ex(design.T @ design).L
        basis = torch.linalg.solve_triangular(factor, design.T, upper=False)
        projected = basis @ ((exact - self.top) * root)
        coefficients = torch.linalg.solve_triangular(factor.T, projected[:, None], upper=True)
        self.matrix = torch.zeros(self.size, self.size)
        self.matrix[self.left, self.right] = coefficients[:, 0]
        errors = (self.likelihood(pool.u)[0] - exact) / (1 - basis.square().sum(0)).clamp(min=1e-9)
        # A draw counts with the larger of its two weights, so that a false mode shows too.
        shares = (log_shares + errors.clamp(min=0)).exp()
        errors = errors.clamp(-1, 1)
        rms = float((shares @ errors.square()).sqrt().nan_to_num(math.inf))
        return rms, min(rms, _largest_shift(pool.u[0], shares, errors))

    def log_likelihood(self, u: Tensor) -> Tensor:
        features, excess = self._features(u)
        rise = ((self.matrix @ features) * features).sum(0)
        # Out of reach, where a polynomial could turn upwards, it goes on as a parabola.
        # The second derivative of `abs` would make torch import its compiler.
        fall = torch.where(rise < 0, -rise, rise) * (excess.square() - 1)
        return (self.top + rise - fall).unsqueeze(0)

    def reported(self, u: Tensor) -> Tensor:
        return self.target.reported(u)

    def holds_at(self, u: Tensor) -> bool:
        """Whether it is near the truth at those of the points u where the density matters."""
        exact, emulated = self.target.log_density(u), self.log_density(u)
        drop = self.highest_density - torch.maximum(exact, emulated)
        near = (exact - emulated).abs() < FAR_ERROR + FAR_SLOPE * drop
        return bool((near | (drop > NEGLIGIBLE_DROP + self.dim)).all())

    @property
    def draws_worth(self) -> float:
        """The number of draws whose Monte Carlo error equals its own."""
        return 1 / max(self.shift * self.shift, 1e-300) if self.error <= MOST_ERROR else 0.0


def _largest_shift(u: Tensor, shares: Tensor, errors: Tensor) -> float:
    """In standard deviations, of the evidence, or of any number's mean, variance or quantiles."""
    mean, cov = moments(u, shares / shares.sum())
    z = (u - mean) * cov.diagonal().rsqrt().unsqueeze(1)
    figures = torch.cat([z, z.square(), *(z > edge for edge in QUANTILE_EDGES)])
    figures = figures - figures @ shares.unsqueeze(1)
    figures = figures * (figures.square() @ shares).clamp(min=1e-3).rsqrt().unsqueeze(1)
    figures, pulls = torch.cat([figures, torch.ones_like(z[:1])]), shares * errors
    doubt = (figures.square() @ pulls.square()).sqrt()
    return float((figures @ pulls).hypot(SHIFT_SIGMAS * doubt).max().nan_to_num(math.inf))


def _monomials(dim: int, degree: int) -> list[tuple[int, ...]]:
    """Products of up to `degree` numbers, as their indices from 1, with 0 for a factor of one."""
    return list(combinations_with_replacement(range(dim + 1), degree))


def emulator(target: Target, population: Population, least: int, most: int) -> Emulator | None:
    """An emulator worth `most` draws or, failing that, `least`, for less than those cost."""
    if target.cost < LEAST_COST:
        return None
    gaussian = population.as_one_component()
    if target.vanishing is not None:
        gaussian = Mixture.matching(target.smoothed(population.u))
        gaussian.roots[:, :, target.vanishing] *= 2  # It is one-sided, so it needs more reach.
    # In many dimensions, a proposal that is much wider wastes nearly all of its draws.
    widening = min(WIDENING, 1 + 2 / target.dim)
    parts = [population.mixture.widened(widening), tails_for(target, population)]
    proposal = Mixture.blend(parts, [1 - TAIL_SHARE, TAIL_SHARE])
    pools: list[Pool] = []
    best, errors = None, [1.0]
    free = int(min(FREE_DRAWS, FREE_COST / target.cost))
    counts = {k: max(2 * math.comb(target.dim + k, k) + SPARE_DRAWS, free) for k in DEGREES}
    first = max((k for k in DEGREES[:3] if counts[k] == free), default=DEGREES[0])
    for degree in range(first, DEGREES[-1] + 1):
        terms, count = math.comb(target.dim + degree, degree), counts[degree]
        if pools:
            count = max(count, sum(pool.size for pool in pools) + free // 2)
        # Each degree tends to shrink the error by the same factor as the last.
        hoped = errors[-1] * errors[-1] / errors[-2] / 2 if errors[1:] else 0.0
        futile = terms > CHEAP_TERMS and hoped > MOST_ERROR
        if terms > MAX_TERMS or count > least or futile:
            break
        pools.append(draw(target, proposal, count - sum(pool.size for pool in pools)))
        candidate = Emulator(target, gaussian, degree, joined(pools))
        errors.append(candidate.error)
        best = candidate if best is None or candidate.error < best.error else best
        if best.draws_worth >= AMPLE * most:
            break
    return best if best is not None and best.draws_worth >= least else None


def emulated_sample(stand_in: Emulator, population: Population, draws: int) -> Draws | None:
    """Trusted draws, with the emulator's error counted in, or None."""
    result = importance_sample(stand_in, replace(population), draws)
    # The furthest draws would show an edge in the likelihood, and the centres another mode.
    z = stand_in.whitened(result.u)
    furthest = weights.take(result.u, torch.cat([z.argmax(2), z.argmin(2)], 1))
    tails = tails_for(stand_in.target, population)
    centres = torch.cat([population.mixture.means, tails.means], 1)[..., 0].mT
    if not (result.trusted and stand_in.holds_at(torch.cat([furthest, centres], 2))):
        return None
    variance = stand_in.shift**2
    result.ess = 1 / (1 / result.ess + variance)
    result.log_evidence_error = (result.log_evidence_error.square() + variance).sqrt()
    result.diagnostics["emulator_error"] = stand_in.error
    result.emulator = stand_in
    return result
