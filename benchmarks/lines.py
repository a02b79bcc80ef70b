"""Finding one narrow line anywhere in a spectrum, with no start, beside two global searches.

The peers are given the bounds below. `optimize` is given none, and `fit` has them as its priors.
"""

from functools import partial

import numpy as np
import torch
from measuring import report, timed
from nautilus import Sampler
from scipy import optimize
from torch.distributions import Uniform

import steadfit as sf

BOUNDS = {"level": (0, 6), "height": (-20, 20), "centre": (4000, 8000), "log_width": (-2, 5)}
LOW, HIGH = np.array([*BOUNDS.values()], float).T
SPECTRA = 10
PATIENCE = 40.0


def line(x, level, height, centre, log_width, xp=torch):
    return level + height * xp.exp(-0.5 * ((x - centre) * xp.exp(-log_width)) ** 2)


def model(x, level, height, centre, log_width):
    return line(x, level, height, centre, log_width)


def spectrum(points, seed):
    """A line of 8σ a point, and three points wide."""
    rng, x = np.random.default_rng(seed), np.linspace(4000, 8000, points)
    truth = 3, 8, rng.uniform(4100, 7900), np.log(3 * 4000 / points)
    return x, line(x, *truth, np) + rng.normal(size=points), truth[2]


def log_likelihood(x, y, theta):
    """For theta (draws, 4)."""
    residual = y - line(x, *theta.T[..., None], np)
    return -0.5 * (np.einsum("ij,ij->i", residual, residual) + len(x) * np.log(2 * np.pi))


def ours(x, y):
    return float(sf.optimize(model, sf.Data(x, y, 1.0)).values["centre"])


def evolved(x, y):
    # The default tolerance is relative to χ², and would stop before the line is found.
    options = {"vectorized": True, "updating": "deferred", "tol": 0, "atol": 1, "seed": 0}
    found = optimize.differential_evolution(
        lambda theta: -log_likelihood(x, y, np.atleast_2d(theta.T)).squeeze(),
        [*BOUNDS.values()],
        **options,
    )
    return found.x[2]


def best_fits(points):
    spectra, figures = [spectrum(points, seed) for seed in range(SPECTRA)], []
    for search in (ours, evolved):
        runs = [timed(partial(search, x, y)) for x, y, _ in spectra]
        seconds, centres = np.array(runs).T
        hits = abs(centres - [centre for *_, centre in spectra]) < 3 * 4000 / points
        figures.append((seconds.mean(), hits.sum()))
    (seconds, found), (spent, theirs) = figures
    note = f"finds {found} of {SPECTRA}; {spent / seconds:.1f} x differential_evolution, {theirs}"
    report(f"optimize, {points:,} points", f"{seconds:.3f} s", note)


def evidence(points):
    x, y, _ = spectrum(points, 0)
    priors = {name: Uniform(float(low), float(high)) for name, (low, high) in BOUNDS.items()}
    seconds, post = timed(lambda: sf.fit(model, sf.Data(x, y, 1.0), priors=priors, seed=0), 3)
    sampler = Sampler(
        lambda unit: LOW + (HIGH - LOW) * unit,
        partial(log_likelihood, x, y),
        n_dim=len(BOUNDS),
        n_live=500,
        n_networks=1,
        vectorized=True,
        seed=0,
    )
    spent, finished = timed(partial(sampler.run, timeout=PATIENCE))
    note = f"{spent / seconds:.0f} x nautilus" + ", which had not finished" * (not finished)
    both = f"ln Z {float(post.log_evidence):.2f} and {sampler.log_z:.2f}"
    report(f"fit, {points:,} points", f"{seconds:.3f} s", f"{note}; {both}")


if __name__ == "__main__":
    ours(*spectrum(100, 0)[:2])
    for points in (500, 5000, 20_000):
        best_fits(points)
    evidence(5000)
