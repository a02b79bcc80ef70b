"""Data and models that could give a wrong answer without any sign of it."""

import math

import numpy as np
import pyro.distributions
import pytest
import torch
from known import SIGMAS, assert_evidence, assert_mean, floats
from torch.distributions import Categorical, MixtureSameFamily, Normal, Uniform

import steadfit as sf
from steadfit.models import line

X = np.linspace(1, 10, 30)
Y = 1 + 2 * X + 0.5 * np.random.default_rng(0).normal(size=30)
CLEAN = sf.least_squares(line, sf.Data(X, Y, 0.5))


@pytest.mark.parametrize("error", [0.5, None])
@pytest.mark.parametrize(("x", "y"), [(5, 1e7), (5, 1e20), (-9999, 10), (1e6, 10), (-99, -99)])
def test_one_wild_point_does_not_set_the_default_priors(x, y, error):
    post = sf.fit(line, sf.Data([*X, x], [*Y, y], error), outliers=True, draws=4000, seed=0)
    assert post.flags.tolist() == [False] * 30 + [True]
    assert abs(post.values["slope"] - CLEAN.values["slope"]) < CLEAN.errors["slope"]


def test_a_point_with_a_huge_error_bar_is_as_good_as_absent():
    y = Y + 7 * (np.arange(30) % 10 == 3)
    data = sf.Data([*X, 5], [*y, 0], [0.5] * 30 + [1e6])
    post = sf.fit(line, data, scatter=True, outliers=True, draws=4000, seed=0)
    assert post.flags.nonzero().flatten().tolist() == [3, 13, 23]


def test_default_priors_stay_weak_when_nearly_all_points_are_limits():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=2000)
    y = 2 * x - 1 + rng.normal(size=2000)
    data = sf.Data(x, y.clip(2.5), upper=y < 2.5)
    wide = {
        "intercept": Normal(0.0, 100.0),
        "slope": Normal(0.0, 100.0),
        "scatter": Uniform(0.0, 50.0),
    }
    default, flat = (sf.fit(line, data, priors=priors, seed=0) for priors in (None, wide))
    assert (abs(floats(default.values) - floats(flat.values)) < 0.25 * floats(flat.errors)).all()


def smoothed(x, height, width):
    profile = height * torch.exp(-0.5 * ((x - 5) / width) ** 2)
    kernel = x.new_tensor([[[0.25, 0.5, 0.25]]])
    return torch.nn.functional.conv1d(profile[None, None], kernel, padding=1)[0, 0]


TEMPLATE = torch.tensor(np.sin(X))
NEIGHBOURLY = {
    "convolution": smoothed,
    "first point": lambda x, height, width: height * torch.exp((x[0] - x) / width),
    "largest x": lambda x, height, width: height * x / x.max() + width,
    "template": lambda x, height, width: height * TEMPLATE + width * x,
}


@pytest.mark.parametrize("name", NEIGHBOURLY)
@pytest.mark.parametrize("call", [sf.optimize, sf.fit, sf.bootstrap])
def test_a_missing_y_does_not_change_a_model_that_needs_every_x(name, call):
    model = NEIGHBOURLY[name]
    y = model(torch.tensor(X), 10.0, 0.6)
    y[[0, 13, 29]] = math.nan
    priors = {"height": Uniform(0.0, 20.0), "width": Uniform(0.1, 2.0)}
    result = call(model, sf.Data(X, y, 1e-3), priors=priors)
    np.testing.assert_allclose(floats(result.values), [10, 0.6], rtol=1e-4)


def test_a_model_of_all_x_is_not_split_up():
    x = torch.linspace(1, 10, 200_001, dtype=torch.float64)
    model = NEIGHBOURLY["largest x"]
    best = sf.optimize(model, sf.Data(x, model(x, 20.0, 1.0), 0.1))
    np.testing.assert_allclose(floats(best.values), [20, 1])


def narrow_line(x, height, centre):
    return height * torch.exp(-0.5 * (x - centre) ** 2)


def spectra(objects, pixels):
    rng, x = np.random.default_rng(0), torch.arange(pixels, dtype=torch.float64)
    centres = torch.tensor(rng.uniform(0.1, 0.9, (objects, 1)) * pixels)
    return (
        x,
        narrow_line(x, 6.0, centres) + torch.tensor(rng.normal(size=(objects, pixels))),
        centres[:, 0],
    )


@pytest.mark.parametrize(("objects", "pixels"), [(1, 3000), (20, 200)])
def test_optimize_finds_a_narrow_line_among_peaks_of_noise(objects, pixels):
    x, y, centres = spectra(objects, pixels)
    best = sf.optimize(
        narrow_line, sf.Data(x, y, 1.0), priors={"centre": Uniform(0.0, float(pixels))}
    )
    assert ((best.values["centre"] - centres).abs() < 1).all()


@pytest.mark.parametrize("pixels", [2000, pytest.param(20_000, marks=pytest.mark.slow)])
def test_fit_finds_a_line_that_a_subset_of_the_points_would_miss(pixels):
    x, y, centres = spectra(1, pixels)
    priors = {"height": Normal(0.0, 20.0), "centre": Uniform(0.0, float(pixels))}
    post = sf.fit(narrow_line, sf.Data(x, y[0], 1.0), priors=priors, seed=0)
    assert abs(post.values["centre"] - centres[0]) < SIGMAS * post.errors["centre"] < 2


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, 8))]
)
def test_interchangeable_components_share_the_posterior_equally(seed):
    def three(x, a1, m1, a2, m2, a3, m3):
        return sum(narrow_line(x / 0.3, a, m / 0.3) for a, m in ((a1, m1), (a2, m2), (a3, m3)))

    x = torch.linspace(0, 10, 80, dtype=torch.float64)
    data = sf.Data(x, three(x, 1, 2, 2, 5, 3, 8), 0.1)
    heights = {f"a{k}": Uniform(0.0, 5.0) for k in (1, 2, 3)}
    free = heights | {f"m{k}": Uniform(0.0, 10.0) for k in (1, 2, 3)}
    ordered = heights | {f"m{k}": Uniform(3.0 * k - 2, 3.0 * k) for k in (1, 2, 3)}
    post, one = (sf.fit(three, data, priors=p, draws=4000, seed=seed) for p in (free, ordered))
    assert_mean(post, "m1", 5.0)
    assert_evidence(
        post, float(one.log_evidence) + math.log(6 / 125), SIGMAS * float(one.log_evidence_error)
    )


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(s, marks=pytest.mark.slow) for s in range(2, 20))]
)
def test_a_ripple_and_its_alias_are_equally_likely(seed):
    def rippled(x, level, height, rate, phase):
        return level * (x / 100) ** -2.5 + height * torch.sin(rate * x + phase)

    x = torch.linspace(50, 200, 100, dtype=torch.float64)
    ends = {"level": (0, 100), "height": (0, 1), "rate": (0.1, 3), "phase": (0, 2 * math.pi)}
    priors = {name: Uniform(float(low), float(high)) for name, (low, high) in ends.items()}
    data = sf.Data(x, rippled(x, 3.0, 0.1, 1.3, 2.0), 0.002)
    post = sf.fit(rippled, data, priors=priors, draws=2000, seed=seed)
    assert_mean(post, "rate", 0.5, lambda rate: rate > 2)


def test_compare_keeps_a_posteriors_maximum_inside_its_priors():
    data, bounded = sf.Data(X, Y, 0.5), {"slope": Uniform(-1.0, 0.0)}
    fits = {
        "fit": sf.fit(line, data, priors=bounded, seed=0),
        "optimize": sf.optimize(line, data, priors=bounded),
    }
    assert sf.compare(fits)["delta_aic"].max() < 1e-3


def test_a_jackknife_that_rests_on_one_point_has_no_error_bar():
    fit = sf.jackknife(line, sf.Data([0] * 9 + [1], Y[:10], 1.0))
    assert (fit.diagnostics["degenerate"], fit.status) == (1, "unconstrained")
    assert fit.errors["slope"].isinf()


def test_a_model_that_is_linear_only_far_from_the_solution_is_refused():
    with pytest.raises(sf.InputError, match="not linear"):
        sf.least_squares(lambda x, a, b: (a + b * x).clamp(max=1e6), sf.Data(X, 1e5 * Y, 1.0))


def test_outliers_with_x_errors_by_optimize():
    best = sf.optimize(line, sf.Data(X, Y + 9 * (X == 1), 0.5, xerr=0.05), outliers=True)
    assert best.flags.tolist() == [True] + [False] * 29


def test_unusual_priors_and_models():
    class Line(torch.nn.Module):
        def forward(self, x, a, b):
            return a + b * x

    data = sf.Data(X, Y, 0.5)
    two_humps = MixtureSameFamily(
        Categorical(torch.ones(2)), Normal(torch.tensor([-2.0, 2.0]), 9.0)
    )
    post = sf.fit(
        Line(),
        data,
        priors={"a": pyro.distributions.Delta(torch.tensor(1.0)), "b": two_humps},
        seed=0,
    )
    assert_mean(post, "b", (X * (Y - 1)).sum() / (X * X).sum())
    improper = pyro.distributions.ImproperUniform(torch.distributions.constraints.real, (), ())
    for prior, message in ((improper, "proper"), (Uniform(-1e15, 1e15), "too wide")):
        with pytest.raises(sf.InputError, match=message):
            sf.fit(line, data, priors={"slope": prior}, draws=2000, seed=0)


def with_a_distant_clump(seed, points=400):
    """A line of slope 2, with 15% of the points in a clump that tilts a plain fit to 1.4."""
    rng, clump = np.random.default_rng(seed), np.arange(points) < 0.15 * points
    x = np.where(clump, rng.normal(25, 1, points), rng.uniform(0, 10, points))
    return x, np.where(clump, rng.normal(38, 1.5, points), 1 + 2 * x + rng.normal(size=points))


@pytest.mark.parametrize("error", [1.0, None])
@pytest.mark.parametrize("outliers", [True, "offset"])
def test_a_distant_clump_does_not_tilt_the_best_line(outliers, error):
    x, y = map(np.stack, zip(*map(with_a_distant_clump, range(6)), strict=True))
    best = sf.optimize(sf.models.line, sf.Data(x, y, error), outliers=outliers)
    assert (abs(best.values["slope"] - 2) < SIGMAS * best.errors["slope"]).all()


@pytest.mark.parametrize("seed", range(3))
def test_a_distant_clump_does_not_tilt_the_posterior(seed):
    data = sf.Data(*with_a_distant_clump(seed, 1000), 1.0)
    post = sf.fit(sf.models.line, data, outliers=True, seed=seed)
    assert abs(post.values["slope"] - 2) < SIGMAS * post.errors["slope"]


def test_a_start_at_an_alias_does_not_settle_the_period():
    """The alias fits nightly data so well that χ² finds no fault with it."""

    def wave(x, amplitude, frequency):
        return amplitude * torch.sin(2 * torch.pi * frequency * x)

    rng = np.random.default_rng(0)
    x = torch.tensor(np.arange(1000) + rng.normal(0, 0.04, 1000))
    data = sf.Data(x, wave(x, 1.0, 1.31).numpy() + 0.7 * rng.normal(size=1000), 0.7)
    start, priors = {"amplitude": 1, "frequency": 0.31}, {"frequency": Uniform(0.05, 2.0)}
    best = sf.optimize(wave, data, start=start, priors=priors)
    assert float(best.values["frequency"]) == pytest.approx(1.31, abs=1e-3)
