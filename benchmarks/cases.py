"""Simulated problems of any size and kind, each written for steadfit and for its peers."""

import inspect
from functools import cached_property

import numpy as np
import torch
from torch.distributions import Beta, HalfNormal, LogNormal, Normal

import steadfit as sf

OUTLIER_PRIORS = {
    "outlier_fraction": Beta(1.0, 9.0),
    "outlier_mean": Normal(0.0, 30.0),
    "outlier_scale": LogNormal(3.0, 1.0),
}
# The peers take the fraction's logit and the scale's logarithm.
OUTLIER_TRUTH = np.array([np.log(1 / 9), 10.0, np.log(20.0)])


def decay(x, amplitude, rate):
    return amplitude * torch.exp(-rate * x)


def spectrum(names):
    """A sum of Gaussian lines, as a function with one argument for each of `names`."""

    def lines(x, **named):
        height, centre, log_width = torch.stack([named[name] for name in names]).view(3, -1)
        return torch.exp(-0.5 * ((x[:, None] - centre) * torch.exp(-log_width)) ** 2) @ height

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    lines.__signature__ = inspect.Signature([inspect.Parameter(n, kind) for n in ("x", *names)])
    return lines


class Case:
    """`curve` is "linear", "decay" or "lines"; `noise` is "plain", "covariance", "limits",
    "outliers", or "scatter" for one that is fitted but truly zero.
    Each of the curve's parameters has the prior Normal(guess, doubt)."""

    def __init__(self, curve, noise, points, parameters):
        self.curve, self.noise, self.points, self.parameters = curve, noise, points, parameters
        rng = np.random.default_rng(points + parameters)
        getattr(self, f"_{curve}")(rng)
        self.errors, deviates = rng.uniform(0.5, 1.5, points), rng.normal(size=points)
        self.cov = None
        if noise == "covariance":
            lags = abs(np.subtract.outer(range(points), range(points)))
            self.cov = 0.6**lags * np.outer(self.errors, self.errors)
        scatter = self.errors * deviates if self.cov is None else self.root @ deviates
        y = self.mean(np, self.truth) + scatter
        if noise == "outliers":
            y = np.where(rng.uniform(size=points) < 0.1, rng.normal(10, 20, points), y)
            self.truth = np.append(self.truth, OUTLIER_TRUTH)
        threshold = np.quantile(y, 0.3) if noise == "limits" else -np.inf
        self.y, self.upper = np.maximum(y, threshold), y < threshold

    def _linear(self, rng):
        columns = self.parameters - 1
        self.x = rng.normal(size=(self.points, columns)) if columns else np.zeros(self.points)
        self.design = np.column_stack([np.ones(self.points), self.x])[:, : self.parameters].copy()
        self.model = sf.models.linear if columns else sf.models.polynomial(0)
        self.names, self.truth = self.model.names(columns), rng.normal(size=self.parameters)
        self.guess, self.doubt = np.zeros(self.parameters), np.full(self.parameters, 10.0)

    def _decay(self, rng):
        self.x, self.model, self.names = (
            np.linspace(0, 4, self.points),
            decay,
            ("amplitude", "rate"),
        )
        self.truth, self.guess, self.doubt = np.array([[8.0, 0.7], [1.0, 1.0], [10.0, 2.0]])

    def _lines(self, rng):
        count = self.parameters // 3
        self.names = [f"{kind}{k}" for kind in ("height", "centre", "width") for k in range(count)]
        self.x, self.model = np.linspace(0, count, self.points), spectrum(self.names)
        self.guess = np.concatenate(
            [np.full(count, 10), np.arange(count) + 0.5, np.full(count, -2)]
        )
        self.doubt = np.repeat([3.0, 0.08, 0.3], count)
        self.truth = self.guess + self.doubt * rng.uniform(-1, 1, self.parameters)

    def __str__(self):
        return f"{self.curve}, {self.noise}, {self.points:,} x {self.parameters}"

    def data(self):
        if self.cov is not None:
            return sf.Data(self.x, self.y, cov=self.cov)
        return sf.Data(self.x, self.y, self.errors, upper=self.upper if self.upper.any() else None)

    def priors(self):
        pairs = zip(self.names, self.guess.tolist(), self.doubt.tolist(), strict=True)
        own = {name: Normal(guess, doubt) for name, guess, doubt in pairs}
        noise = {"outliers": OUTLIER_PRIORS, "scatter": {"scatter": HalfNormal(2.0)}}
        return own | noise.get(self.noise, {})

    # The rest is for the peers. `xp` is NumPy, JAX or PyTensor, and theta is (..., parameters).

    @cached_property
    def root(self):
        return np.linalg.cholesky(self.cov)

    @cached_property
    def _whitening(self):
        return np.linalg.inv(self.root).T.copy()

    @cached_property
    def _whitened_system(self):
        system = np.vstack([self.design.T, self.y])
        system = system / self.errors if self.cov is None else system @ self._whitening
        return system[:-1].copy(), system[-1]

    def mean(self, xp, theta):
        if self.curve == "linear":
            return theta[..., : self.parameters] @ self.design.T
        if self.curve == "decay":
            return theta[..., :1] * xp.exp(-theta[..., 1:2] * self.x)
        count = self.parameters // 3
        height, centre, width = (theta[..., k * count : (k + 1) * count, None] for k in range(3))
        return (height * xp.exp(-0.5 * ((self.x - centre) * xp.exp(-width)) ** 2)).sum(-2)

    def scores(self, xp, theta):
        """The residuals in standard errors, made independent."""
        if self.curve == "linear":
            design, y = self._whitened_system
            return y - theta[..., : self.parameters] @ design
        residual = self.y - self.mean(xp, theta)
        if self.cov is None:
            return residual / self.errors
        # With the matrix on the right, JAX runs out of memory.
        return (self._whitening.T @ residual.T).T

    def log_likelihood(self, xp, log_ndtr, theta):
        """Up to a constant."""
        z = self.scores(xp, theta)
        if self.noise == "limits":
            detected, limits = (z[..., np.flatnonzero(rows)] for rows in (~self.upper, self.upper))
            return log_ndtr(limits).sum(-1) - (detected * detected).sum(-1) / 2
        if self.noise == "scatter":
            excess = 1 + xp.exp(2 * theta[..., -1, None]) / self.errors**2
            return -(z * z / excess + xp.log(excess)).sum(-1) / 2
        if self.noise != "outliers":
            return -(z * z).sum(-1) / 2
        logit, mean, log_scale = (theta[..., self.parameters + k, None] for k in range(3))
        variance = self.errors**2 + xp.exp(2 * log_scale)
        bad = logit - ((self.y - mean) ** 2 / variance + xp.log(variance)) / 2
        terms = xp.logaddexp(-z * z / 2 - np.log(self.errors), bad)
        return terms.sum(-1) - self.points * xp.log1p(xp.exp(logit[..., 0]))

    def log_posterior(self, xp, log_ndtr, theta):
        prior = -(((theta[..., : self.parameters] - self.guess) / self.doubt) ** 2).sum(-1) / 2
        if self.noise == "outliers":
            logit, mean, log_scale = (theta[..., self.parameters + k] for k in range(3))
            prior += logit - 10 * xp.log1p(xp.exp(logit))
            prior -= ((mean / 30) ** 2 + (log_scale - 3) ** 2) / 2
        if self.noise == "scatter":
            prior += theta[..., -1] - xp.exp(2 * theta[..., -1]) / 8
        return prior + self.log_likelihood(xp, log_ndtr, theta)
