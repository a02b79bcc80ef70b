"""Periods under nightly sampling, against a least-squares periodogram."""

from functools import partial

import numpy as np
import pytest
import torch
from known import SIGMAS
from torch.distributions import HalfNormal, Normal, Uniform

import steadfit as sf
from steadfit.estimation import search

PRIORS = {
    "amplitude": HalfNormal(3.0),
    "period": sf.distributions.LogUniform(0.3, 20.0),
    "phase": Uniform(-3.1416, 3.1416),
    "level": Normal(0.0, 3.0),
}
NIGHTS, ERROR = 300, 0.5


def wave(x, amplitude, period, phase, level):
    return level + amplitude * torch.sin(2 * torch.pi * x / period + phase)


def nightly(frequencies, phases, points=200):
    rng = np.random.default_rng(0)
    x = np.sort(rng.integers(0, NIGHTS, points) + rng.normal(0, 0.05, points))
    curves = np.sin(2 * np.pi * np.outer(frequencies, x) + np.array(phases)[:, None])
    return x, curves + ERROR * rng.normal(size=curves.shape)


def best_frequencies(x, y):
    grid, explained = np.arange(1 / 20, 1 / 0.3, 1 / NIGHTS / 20), []
    for some in np.array_split(grid, 20):
        angle = 2 * np.pi * np.outer(some, x)
        design = np.stack([np.ones_like(angle), np.sin(angle), np.cos(angle)], 1)
        pull = design @ y.T
        explained.append((pull * np.linalg.solve(design @ design.mT, pull)).sum(1))
    return grid[np.concatenate(explained).argmax(0)]


@pytest.mark.parametrize("call", [sf.optimize, sf.fit])
def test_each_object_of_a_catalogue_gets_its_own_period(call):
    """The first is near the alias at 18 days, and two have a phase near the end of its range."""
    x, y = nightly([1.944, 1.218, 0.41, 2.9], [-2.6, -2.9, 1.0, 3.0])
    found = call(
        wave, sf.Data(x, y, ERROR), priors=PRIORS, **({"seed": 0} if call is sf.fit else {})
    )
    np.testing.assert_allclose(1 / found.values["period"], best_frequencies(x, y), atol=1 / NIGHTS)


@pytest.mark.parametrize("start", [18.0, 7.3])
def test_the_scan_alone_leads_from_a_long_period_to_a_short_one(start, monkeypatch):
    """One start is an alias, and the other fits only noise."""
    monkeypatch.setattr(search, "try_other_starts_where_needed", lambda *_: None)
    x, y = nightly([1.944], [-2.6])
    guess = {"amplitude": 1.0, "period": start, "phase": -0.4, "level": 0.0}
    best = sf.optimize(wave, sf.Data(x, y[0], ERROR), priors=PRIORS, start=guess)
    assert abs(1 / best.values["period"] - best_frequencies(x, y)[0]) < 1 / NIGHTS


def test_a_catalogue_of_known_periods_is_fitted_together(monkeypatch):
    monkeypatch.setattr(search, "_search_alone", lambda *_: pytest.fail("a phase has no alias"))
    phases = np.linspace(-2.5, 2.5, 12)
    x, y = nightly([0.41] * 12, phases)
    best = sf.optimize(wave, sf.Data(x, y, ERROR), priors=PRIORS | {"period": 1 / 0.41})
    assert (
        abs(best.values["phase"].numpy() - phases) < SIGMAS * best.errors["phase"].numpy()
    ).all()


def test_a_missing_or_impossible_start_does_not_stop_the_search():
    x, y = nightly([0.41, 0.13, 0.29], [1.0, -1.0, 0.0], points=60)
    priors, start = PRIORS | {"period": Uniform(2.0, 10.0)}, {"period": [1 / 0.41, np.nan, 30.0]}
    best = sf.optimize(wave, sf.Data(x, y, ERROR), priors=priors, start=start)
    np.testing.assert_allclose(1 / best.values["period"], [0.41, 0.13, 0.29], atol=1 / NIGHTS)


@pytest.mark.parametrize("call", [sf.optimize, partial(sf.fit, seed=0)], ids=["optimize", "fit"])
def test_the_true_period_beats_the_aliases_of_nightly_sampling(call):
    """On a subset of the points they fit equally well, and on all of them χ² passes each."""
    rng = np.random.default_rng(0)
    x = torch.tensor(np.sort(rng.integers(0, 700, 3000) + rng.normal(0, 0.02, 3000)))
    data = sf.Data(x, wave(x, 1, 1 / 1.31, 1, 0).numpy() + 0.7 * rng.normal(size=3000), 0.7)
    found = call(wave, data, priors=PRIORS)
    assert abs(found.values["period"] - 1 / 1.31) < SIGMAS * found.errors["period"]
