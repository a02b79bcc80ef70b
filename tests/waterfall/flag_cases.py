"""What the flagging tests share."""

import math

import numpy as np

import steadfit as sf


def flag_toy(toy, **options):
    options = {"gain": toy.gain, "priors": toy.priors, "seed": 0} | options
    return sf.flag(toy.model, toy.x, options.pop("waterfall", toy.waterfall), **options)


def assert_same_posterior(first, second):
    """Means and ln Z within 4.5 Monte Carlo errors, and widths within 4.5 of theirs."""
    error = math.hypot(first.ess**-0.5, second.ess**-0.5)
    for name in first.samples:
        a, b = (post.samples[name] for post in (first, second))
        a, b = (a.log(), b.log()) if name.endswith("fraction") else (a, b)
        assert abs(a.mean() - b.mean()) < 4.5 * error * a.std(), name
        assert abs(a.std() / b.std() - 1) < 4.5 * error, name
    evidence_error = math.hypot(first.log_evidence_error, second.log_evidence_error)
    assert abs(first.log_evidence - second.log_evidence) < 4.5 * evidence_error


def clean_waterfall(seed, times=100, channels=256):
    """Noise on one of four kinds of bandpass, under a drifting gain. Returns it with the noise."""
    rng = np.random.default_rng(seed)
    x, t = np.linspace(0, 1, channels), np.linspace(0, 1, times)[:, None]
    bandpass = [
        100 * (0.5 + 1.5 * x) ** -2.55,
        50 * (1 + 0.2 * np.sin(rng.uniform(10, 40) * x)) * np.exp(-2 * (x - 0.5) ** 2),
        20 * np.tanh(15 * x + 0.05) * np.tanh(15 * (1 - x) + 0.05) * np.where(x > 0.6, 0.7, 1),
        30 * (1 + 0.05 * rng.normal(size=channels)),
    ][seed % 4]
    mean = bandpass * (1 + 0.05 * np.sin(rng.uniform(1, 6) * t + rng.uniform(0, 6)))
    sigma = 10 ** rng.uniform(-3, -2) * (mean if seed % 3 else bandpass.mean() + 0 * mean)
    return mean + sigma * rng.normal(size=mean.shape), sigma


def drift_scan(seed, width, noise, times=300, channels=128):
    """A steep sky with a flatter transit, through a beam that narrows with frequency."""
    x, t = np.linspace(1, 2, channels), np.linspace(0, 1, times)[:, None]
    mean = x**-2.55 * (1 + 2 * x**0.3 * np.exp(-0.5 * ((t - 0.45) * x**0.5 / width) ** 2))
    return mean * (1 + noise * np.random.default_rng(seed).normal(size=mean.shape)), noise * mean
