"""An optimisation repeated on resampled data.

A resample's optimum lies about a standard error from that of all the data, where the curvature is
nearly the same. So a few gradients settle most resamples, and only the rest need Newton's method.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from steadfit.engines import resampling
from steadfit.engines.curvature import inverse_root, on_edge, spread
from steadfit.engines.kinks import summit
from steadfit.engines.optimizer import Optimum
from steadfit.engines.sharpening import sharpened
from steadfit.problem.autograd import derivative
from steadfit.problem.centring import CentredCurve
from steadfit.problem.curves import jacobian
from steadfit.problem.problem import Problem

BLOCK_ELEMENTS = 2**21
"""Resamples climb together in blocks of so many weights, and the slow ones share iterations."""
BOOTSTRAP_PRECISION = 1e-3
"""As a fraction of the refits' spread: below the Monte Carlo error of 100,000 resamples."""
JACKKNIFE_PRECISION = 1e-5
"""Finer, because the jackknife has no Monte Carlo error."""
SECANT_STEPS = 30
LONGEST_STEP = 3.0
"""A step this many times the first shows that the curvature has changed too much."""
UNINFORMED = 1e-6
"""Where a resample's scores vary less than this along some direction, against their mean over all
directions, the gradient cannot tell an optimum from a flat valley or a saddle."""
FEW_POINTS = 200
"""Up to here a point can move the fit far, so its influence is found by leaving it out."""
EDGE = 4.0
"""A logit or logarithm at which the slope towards the middle of the range has not vanished."""


class Refits:
    """Refits are (all parameters, resamples), with the curve's as a result holds them.

    They are NaN where the climb fails, or leaves a parameter of the curve unconstrained.
    """

    def __init__(self, problem: Problem, best: Tensor, points: int, undefined: Tensor) -> None:
        """`best` (1, dim) is the optimum, and `undefined` marks the numbers with no error there."""
        self.problem, self.points = problem, points
        self.block = max(BLOCK_ELEMENTS // max(points, problem.dim**2), 1)
        # On the flat edge of a range the gradient vanishes, and no resample could leave it.
        self.best = torch.where(problem.priors.nonlinear & undefined, best.clamp(-EDGE, EDGE), best)
        self.secant = None
        if not (undefined.any() or problem.rows.correlated):
            self.secant = _Secant(problem, best)

    def resampled(self, resamples: int) -> Tensor:
        """From the points drawn with replacement."""
        blocks = resampling.bootstrap_counts(self.points, resamples, self.block)
        return self._weighted(blocks, BOOTSTRAP_PRECISION)

    def simulated(self, resamples: int) -> Tensor:
        """From new data drawn about the fit, with the given covariance."""
        problem, rows = self.problem, self.problem.rows
        theta, values = problem.split(self.best.unsqueeze(-1))
        mean = problem.curve_at(theta)[0]
        deviation = rows.total_variance(problem.components(theta, values).extra).sqrt()[:, 0]
        mixing = rows.rotation_matrix().T if rows.mixing is None else rows.mixing[:, 0]
        optima = []
        for size in resampling.block_sizes(resamples, self.block):
            noise = mixing @ (deviation * torch.randn(problem.points, size))
            simulation = problem.changed(replace(rows, y=mean + noise.unsqueeze(-1)))
            simulation.objects = size
            optima.append(self._by_newton(simulation))
        return self._parameters(torch.cat(optima))

    def leaving_one_out(self) -> Tensor:
        """Without each point in turn."""
        blocks = resampling.leave_one_out_counts(self.points, self.block)
        return self._weighted(blocks, JACKKNIFE_PRECISION / self.points**0.5)

    def influenced(self) -> Tensor:
        """`leaving_one_out` or, for many points, its first order, which takes no climb."""
        if self.points <= FEW_POINTS:
            return self.leaving_one_out()
        secant = self.secant or _Secant(self.problem, self.best)
        return self._parameters(secant.at(-secant.scores.T))

    def _weighted(self, blocks: Iterable[Tensor], precision: float) -> Tensor:
        optima = []
        for counts in blocks:
            u = torch.full((len(counts), self.problem.dim), torch.nan)
            if self.secant is not None:
                u = self.secant.climb(counts, precision)
            if (hard := u[:, 0].isnan()).any():
                u[hard] = self._by_newton(_with_counts(self.problem, counts[hard]))
            optima.append(u)
        return self._parameters(torch.cat(optima))

    def _by_newton(self, resampled: Problem) -> Tensor:
        start = self.best.expand(resampled.objects, -1)
        optimum = summit(resampled, start, tolerance=1e-8, iterations=100)
        roots = sharpened(resampled, optimum)
        free, loose = resampled.priors.free, spread(resampled, optimum, roots=roots).loose
        needed, mean, scale = (
            torch.tensor([name in names for name in free])
            for names in (resampled.curve.names, ["outlier_mean"], ["outlier_scale"])
        )
        at_bound = on_edge(resampled.priors, optimum.u.unsqueeze(-1))
        lost = ~optimum.converged | (loose & needed & ~at_bound).any(1)
        # A resample without outliers says nothing of their background, which may drift anywhere.
        # A scale that falls to zero is an answer: one outlier has no spread.
        grown = (self._parameters(optimum.u) > self._parameters(start))[resampled.priors.free_rows]
        drifted = loose & (mean | (scale & grown.T))
        return torch.where(drifted, start, optimum.u).masked_fill(lost.unsqueeze(1), torch.nan)

    def _parameters(self, u: Tensor) -> Tensor:
        problem = self.problem
        theta = problem.priors.constrain(u.T.unsqueeze(0))
        return (problem.public(theta) if isinstance(problem.curve, CentredCurve) else theta)[0]


class _Secant:
    """BFGS for many resamples, in numbers z that make the full fit's curvature the identity."""

    def __init__(self, problem: Problem, best: Tensor) -> None:
        self.problem, self.best = problem, best
        bend = problem.hessian(best, False)[1]
        sharp = sharpened(problem, Optimum(best.clone(), torch.zeros(1), bend, torch.ones(1) > 0))
        self.root = (inverse_root(bend)[0] if sharp is None else sharp)[0]
        used = slice(None) if problem.rows.weight is None else problem.rows.weight.flatten() > 0
        # With weights, a linear problem is not reduced to a few sums, and keeps its points.
        parts = problem.changed(problem.rows.weighted(torch.ones_like(problem.rows.y))).parts()
        terms, scores = zip(*(_terms_and_scores(part, best) for part in parts), strict=True)
        self.terms = torch.cat(terms)[used]
        self.scores = self.root.T @ torch.cat(scores)[used].T
        """Each point's gradient at the optimum, (dim, points)."""
        self.variance = float(self.scores.square().sum()) / problem.dim
        """Of the bootstrap's z, to first order. It is near 1 if the error bars are right."""

    def at(self, z: Tensor) -> Tensor:
        return torch.addmm(self.best, z, self.root.T)

    def climb(self, counts: Tensor, precision: float) -> Tensor:
        """The optima (resamples, dim), to a fraction of the spread; NaN where they are in doubt."""
        optima = torch.full((len(counts), self.problem.dim), torch.nan)
        grams = resampling.weighted_grams(self.scores, counts)
        index = resampling.factored(grams, UNINFORMED * self.variance)[1].nonzero()[:, 0]
        # The gradient at the start is known: all the points' scores balance that of the prior.
        slope = step = (counts @ self.scores.T - self.scores.sum(1))[index]
        floor = counts @ self.terms + self.problem.log_prior(self.best[..., None], False)[0]
        floor -= 1e-12 * self.terms.abs().sum()  # for rounding
        tolerance = precision * self.variance**0.5
        reach = LONGEST_STEP * step.norm(dim=1) + tolerance
        z, inverse = step, torch.eye(self.problem.dim).expand(len(index), -1, -1)
        for _ in range(SECANT_STEPS):
            if not len(index):
                break
            value, new_slope = self._gradient(z, counts, index)
            inverse = _updated(inverse, step, slope - new_slope)
            last, slope = step.norm(dim=1), new_slope
            step = (inverse @ slope.unsqueeze(-1))[..., 0]
            z, length = z + step, step.norm(dim=1)
            # What is left after this step shrinks about as the step did.
            settled = length * (length / last).clamp(min=precision**0.5) < tolerance
            done = settled & (value >= floor[index])
            optima[index[done]] = self.at(z[done])
            going = (~settled & (length < reach)).nonzero()[:, 0]
            index, z, step, slope, inverse, reach = (
                each[going] for each in (index, z, step, slope, inverse, reach)
            )
        return optima

    def _gradient(self, z: Tensor, counts: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """The log density of the resamples `index` at z, and its gradient in z."""
        with torch.enable_grad():
            u = self.at(z).unsqueeze(-1).requires_grad_()
            prior = self.problem.log_prior(u, jacobian=False)
            value, slope = prior.detach(), derivative(prior.sum(), u).clone()
        step = max(resampling.BLOCK_ELEMENTS // self.problem.size, 1)
        for start in range(0, len(index), step):
            some = slice(start, start + step)
            resampled = _with_counts(self.problem, counts.index_select(0, index[some]))
            likelihood, pull = resampled.gradient(u[some], prior=0.0)
            value[some] += likelihood
            slope[some] += pull
        return value[:, 0], slope[..., 0] @ self.root


def _terms_and_scores(problem: Problem, u: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        leaf = u.unsqueeze(-1).clone().requires_grad_()
        terms = problem.terms(leaf)
    return terms.detach().flatten(), jacobian(terms, leaf)[:, 0]


def _updated(inverse: Tensor, step: Tensor, fall: Tensor) -> Tensor:
    """BFGS's inverse curvature after a `step` along which the slope fell; NaN if it rose."""
    bend = torch.threshold((step * fall).sum(1, keepdim=True), 0.0, torch.nan)
    pushed = (inverse @ fall.unsqueeze(-1))[..., 0]
    stretch = (1 + (fall * pushed).sum(1, keepdim=True) / bend) / 2
    half = ((stretch * step - pushed) / bend).unsqueeze(2) * step.unsqueeze(1)
    return inverse + half + half.mT


def _with_counts(problem: Problem, counts: Tensor) -> Problem:
    """One object's problem as a catalogue of its resamples."""
    weight, own = counts.T.contiguous().unsqueeze(-1), problem.rows.weight
    if own is not None:
        weight = torch.zeros(len(own), len(counts), 1).index_put_((own.flatten() > 0,), weight)
    resampled = problem.changed(problem.rows.weighted(weight))
    resampled.objects = len(counts)
    return resampled
