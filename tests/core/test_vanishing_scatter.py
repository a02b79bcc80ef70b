"""A scatter that long tables allow to be zero, against the line integrated out exactly."""

import numpy as np
import pytest
from known import SIGMAS
from scipy import stats
from torch.distributions import HalfNormal, Normal

import steadfit as sf

GRID = (np.arange(600) + 0.5) / 1000


def simulated(points, columns, scatter, seed):
    rng = np.random.default_rng(seed)
    x, yerr = rng.normal(size=(points, columns)), rng.uniform(0.5, 1.5, points)
    return x, 1 + x.sum(1) + rng.normal(0, np.hypot(yerr, scatter)), yerr


def exact(x, y, yerr):
    """ln Z, and the mean and standard deviation of the scatter."""
    design, logs = np.column_stack([np.ones(len(y)), x]), []
    for scatter in GRID:
        variance = yerr**2 + scatter**2
        weighted = design.T / variance
        precision, pull = weighted @ design + np.eye(design.shape[1]) / 100, weighted @ y
        misfit = y @ (y / variance) - pull @ np.linalg.solve(precision, pull)
        volume = np.log(2 * np.pi * variance).sum() + np.linalg.slogdet(100 * precision)[1]
        logs.append(stats.halfnorm.logpdf(scatter, scale=2) - (misfit + volume) / 2)
    weights = np.exp(logs - np.max(logs))
    mean = np.average(GRID, weights=weights)
    spread = np.average((GRID - mean) ** 2, weights=weights) ** 0.5
    return np.max(logs) + np.log(weights.sum() / 1000), mean, spread


def fitted(x, y, yerr, seed, device="cpu"):
    priors = dict.fromkeys(sf.models.linear.names(x.shape[1]), Normal(0.0, 10.0))
    data, priors = sf.Data(x, y, yerr).to(device), priors | {"scatter": HalfNormal(2.0)}
    return sf.fit(sf.models.linear, data, priors=priors, scatter=True, seed=seed)


@pytest.mark.parametrize(("columns", "scatter"), [(1, 0.0), (4, 0.0), (2, 0.3), (24, 0.0)])
def test_the_scatter_and_the_evidence(columns, scatter, device):
    table = simulated(6000, columns, scatter, seed=0)
    post, (log_evidence, mean, spread) = fitted(*table, 0, device), exact(*table)
    assert abs(post.log_evidence - log_evidence) < SIGMAS * post.log_evidence_error
    assert abs(post.samples["scatter"].mean() - mean) < SIGMAS * spread / post.ess.sqrt()
    assert ("emulator_error" in post.diagnostics) == (columns < 10)
