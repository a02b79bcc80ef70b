"""Simulation-based calibration (Talts et al. 2018). `make calibrate` runs this file.

Parameters are drawn from the prior and data from the parameters, in NumPy. If the posteriors are
right, the share of each posterior that lies below the truth is uniform between 0 and 1.
"""

import argparse
import math
import multiprocessing
import sys
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from known import SIGMAS
from scipy import stats
from torch.distributions import Beta, HalfNormal, LogNormal, Normal, Uniform

import steadfit as sf

DRAWS = 3000
LEVELS = (0.68, 0.95)
LINE = {"intercept": Normal(0.0, 2.0), "slope": Normal(0.0, 2.0)}
OUTLIERS = {
    "outlier_fraction": Beta(2.0, 10.0),
    "outlier_mean": Normal(0.0, 3.0),
    "outlier_scale": LogNormal(1.8, 0.4),
}
X_ERRORS = {"scatter": HalfNormal(1.0), "x_mean": Normal(0.0, 1.0), "x_scale": LogNormal(0.0, 0.3)}


def drawn(priors, seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return {name: float(prior.sample()) for name, prior in priors.items()}


def line(seed, limits=False, outliers=False, x_errors=False, truth=None, slip=None, points=25):
    """A posterior, the truth and the true flags. A given `truth` is fitted with default priors."""
    rng = np.random.default_rng(seed)
    priors = LINE | (X_ERRORS if x_errors else {}) | (OUTLIERS if outliers else {})
    given, truth = (priors, drawn(priors, seed)) if truth is None else (None, truth)
    true_x = rng.normal(truth.get("x_mean", 0), truth.get("x_scale", 1), points)
    errors, x_noise = rng.uniform(0.3, 1, points), rng.normal(size=points)
    rho = 0.4 * x_errors
    y = (
        truth["intercept"]
        + truth["slope"] * true_x
        + x_errors * truth.get("scatter", 0) * rng.normal(size=points)
    )
    y += errors * (rho * x_noise + math.sqrt(1 - rho**2) * rng.normal(size=points))
    bad = outliers & (rng.uniform(size=points) < truth.get("outlier_fraction", 0))
    if outliers:
        y = np.where(
            bad, rng.normal(truth["outlier_mean"], np.hypot(truth["outlier_scale"], errors)), y
        )
    low, high = (-1.0, 4.0) if limits else (-np.inf, np.inf)
    options = {"xerr": 0.4, "rho": rho} if x_errors else {}
    if slip != "limits as detections":
        options |= {"upper": y < low, "lower": y > high}
    errors = errors / 2**0.5 if slip == "a lost √2" else errors
    data = sf.Data(true_x + 0.4 * x_errors * x_noise, y.clip(low, high), errors, **options)
    post = sf.fit(
        sf.models.line,
        data,
        priors=given,
        scatter=x_errors,
        outliers=outliers,
        draws=DRAWS,
        seed=seed,
    )
    return post, truth, bad if outliers else None


def nonlinear(seed):
    priors = {
        "height": LogNormal(1.0, 0.5),
        "centre": Uniform(0.0, 10.0),
        "width": LogNormal(-0.5, 0.4),
    }
    truth, x = drawn(priors, seed), torch.linspace(0, 10, 40, dtype=torch.float64)

    def peak(x, height, centre, width):
        return height * torch.exp(-0.5 * ((x - centre) / width) ** 2)

    y = peak(x, **truth).numpy() + np.random.default_rng(seed).normal(size=40)
    return sf.fit(peak, sf.Data(x, y, 1.0), priors=priors, draws=DRAWS, seed=seed), truth, None


def waterfall(seed):
    priors = {
        "index": Uniform(2.0, 3.0),
        "scatter": LogNormal(-0.5, 0.3),
        "outlier_fraction": Beta(2.0, 60.0),
    }
    truth, rng = drawn(priors, seed), np.random.default_rng(seed)
    x, gain = np.linspace(0.8, 2, 30), rng.uniform(8, 12, (20, 30))
    clean = gain * x ** -truth["index"] + truth["scatter"] * rng.normal(size=gain.shape)
    bad = rng.uniform(size=gain.shape) < truth["outlier_fraction"]
    cells = np.where(bad, rng.uniform(-10, 40, gain.shape), clean)
    post = sf.flag(
        lambda x, index: x**-index,
        x,
        cells,
        gain=gain,
        priors=priors,
        anomaly_range=50.0,
        draws=DRAWS,
        seed=seed,
    )
    return post, truth, bad


KINDS = {
    "plain": line,
    "limits": partial(line, limits=True),
    "outliers": partial(line, outliers=True),
    "x errors and scatter": partial(line, x_errors=True),
    "all together": partial(line, limits=True, outliers=True, x_errors=True),
    "long table": partial(line, limits=True, x_errors=True, points=600),
    "nonlinear": nonlinear,
    "waterfall": waterfall,
}
CONTROLS = {
    slip: partial(line, limits=True, slip=slip) for slip in ("limits as detections", "a lost √2")
}
FIXED = {"intercept": 1.0, "slope": 1.5, "scatter": 0.7, "x_mean": 0.0, "x_scale": 1.0}
FIXED |= {"outlier_fraction": 0.15, "outlier_mean": 2.0, "outlier_scale": 6.0}


def trial(simulate, seed):
    """Each parameter's rank, (probability, truth) of each flag, and the evidence's z; or None."""
    try:
        post, truth, bad = simulate(seed)
    except (sf.ConvergenceError, sf.InputError):
        return None
    ranks = {
        name: float((draws < truth[name]).double().mean()) for name, draws in post.samples.items()
    }
    flags = (
        np.empty((2, 0))
        if bad is None
        else np.stack([post.outlier_probability.flatten(), bad.flatten()])
    )
    return ranks, flags, evidence_z(post) if simulate is line else np.nan


def evidence_z(post):
    x, y, errors = (column.numpy() for column in (post.data.x, post.data.y, post.data.yerr))
    exact = stats.multivariate_normal.logpdf(y, cov=np.diag(errors**2) + 4 * (1 + np.outer(x, x)))
    return float((post.log_evidence - exact) / post.log_evidence_error)


@dataclass
class Calibration:
    trials: list

    def __post_init__(self):
        done = [each for each in self.trials if each is not None]
        self.errors = len(self.trials) - len(done)
        self.ranks = {name: np.array([each[0][name] for each in done]) for name in done[0][0]}
        probability, bad = np.concatenate([each[1] for each in done], 1)
        near = abs(probability - 0.7) < 0.1
        self.claimed, self.bad = probability[near], bad[near]
        self.evidence_rms = np.sqrt(np.mean([each[2] ** 2 for each in done]))

    def uniformity(self):
        """The least Kolmogorov-Smirnov p-value, corrected for the number of parameters."""
        least = min(stats.kstest(ranks, "uniform").pvalue for ranks in self.ranks.values())
        return 1 - (1 - least) ** len(self.ranks)

    def coverage(self, level):
        return {name: np.mean(abs(ranks - 0.5) < level / 2) for name, ranks in self.ranks.items()}

    def failures(self, sigmas=SIGMAS):
        count, chance = len(self.trials) - self.errors, 2 * stats.norm.sf(sigmas)
        found = ["errors"] * (self.errors > 0.01 * len(self.trials))
        found += ["ranks"] * bool(self.uniformity() < chance)
        for level in LEVELS:
            for name, share in self.coverage(level).items():
                if stats.binomtest(round(share * count), count, level).pvalue < chance:
                    found.append(f"{level:.0%} interval of {name}")
        if abs((self.bad - self.claimed).sum()) > sigmas * (0.21 * len(self.bad)) ** 0.5:
            found.append("outlier probabilities")
        if abs(self.evidence_rms - 1) > sigmas / (2 * count) ** 0.5:
            found.append("evidence error")
        return found

    def row(self, names=None):
        shares = [[self.coverage(level)[name] for name in names or self.ranks] for level in LEVELS]
        return [f"{self.errors}", *(f"{min(each):.1%} to {max(each):.1%}" for each in shares)]


def calibrate(simulate, count, mapper=map):
    return Calibration(list(mapper(partial(trial, simulate), range(count))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--workers", type=int, default=2)
    options, sound = parser.parse_args(), True
    with multiprocessing.get_context("spawn").Pool(options.workers) as pool:
        print("problem | errors | 68% | 95% | ranks p | outliers near 0.7 | failed checks")
        for name, simulate in (KINDS | CONTROLS).items():
            result = calibrate(simulate, options.count, pool.imap)
            # Some seventy checks are made, so 3.5σ raises a false alarm in one run of thirty.
            failures = result.failures(sigmas=3.5)
            sound &= bool(failures) == (name in CONTROLS)
            flags = f"{result.bad.mean():.1%} of {len(result.bad)}" if len(result.bad) else ""
            print(
                name,
                *result.row(),
                f"{result.uniformity():.2g}",
                flags,
                ", ".join(failures),
                sep=" | ",
                flush=True,
            )
            if name == "plain":
                print(f"  rms of (ln Z - exact) / log_evidence_error: {result.evidence_rms:.3f}")
        print("default priors, fixed truth (intercept and slope) | errors | 68% | 95%")
        for name, simulate in list(KINDS.items())[:5]:
            result = calibrate(partial(simulate, truth=FIXED), options.count, pool.imap)
            print(name, *result.row(LINE), sep=" | ", flush=True)
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
