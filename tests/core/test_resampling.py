import numpy as np
import pytest
import torch
from known import SIGMAS, floats, numpy
from scipy import optimize, stats
from torch.distributions import Normal

import steadfit as sf
from steadfit.engines import refits, resampling
from steadfit.runtime import scoped

TRUTH = {"amplitude": 5.0, "rate": 0.4}


def decay(x, amplitude, rate):
    return amplitude * torch.exp(-rate * x)


def decaying(points, noise=0.2):
    x = np.linspace(0, 10, points)
    return x, 5 * np.exp(-0.4 * x) + np.random.default_rng(points).normal(0, noise, points)


@pytest.mark.parametrize("yerr", [None, 0.5, "each"])
@pytest.mark.parametrize("own_function", [False, True])
def test_the_linear_jackknife_equals_a_loop(yerr, own_function, device, monkeypatch):
    monkeypatch.setattr("steadfit.engines.linear_refits.BLOCK_ELEMENTS", 32)
    rng = np.random.default_rng(0)
    x, y = np.sort(rng.uniform(1000, 1010, 30)), rng.normal(size=30)
    errors = rng.uniform(0.5, 2, 30) if yerr == "each" else np.ones(30)
    y[7] = np.nan
    model = (lambda x, c0, c1: c0 + c1 * x) if own_function else sf.models.polynomial(1)
    fit = sf.jackknife(model, sf.Data(x, y, errors if yerr == "each" else yerr).to(device))
    x, y, errors = (np.delete(column, 7) for column in (x, y, errors))
    rests = [np.arange(29) != k for k in range(29)]
    loop = np.array([np.polyfit(x[at], y[at], 1, w=1 / errors[at]) for at in rests])
    np.testing.assert_allclose(numpy(fit.samples["c1"]), loop[:, 0], 1e-7)
    band, spread = fit.predict(1003.0, 0.9), np.std(loop @ [1003, 1]) * 28**0.5
    assert float(band.upper - band.value) == pytest.approx(stats.t.ppf(0.95, 28) * spread)
    if yerr is None:
        squares = [np.polyfit(x[at], y[at], 1, full=True)[1][0] for at in rests]
        np.testing.assert_allclose(numpy(fit.samples["scatter"]) ** 2, np.divide(squares, 26))


@pytest.mark.parametrize("options", [{}, {"start": {"slope": 1.0}}])
def test_a_fit_that_rests_on_one_point_has_no_errors_and_no_band(options):
    fit = sf.jackknife(sf.models.line, sf.Data([0, 0, 0, 0, 1], [1, 2, 3, 2, 5], 1), **options)
    assert fit.status == "unconstrained" and fit.errors["slope"].isinf()
    assert fit.predict(1.0).upper.isnan()


def test_the_nonlinear_jackknife_of_many_points_equals_scipy(device, monkeypatch):
    monkeypatch.setattr(refits, "BLOCK_ELEMENTS", 2**14)
    x, y = decaying(300)

    def without(k):
        def residuals(theta):
            return np.delete(theta[0] * np.exp(-theta[1] * x) - y, k)

        return optimize.least_squares(residuals, [5, 0.4], "3-point", ftol=None, xtol=1e-13).x

    loop = np.array([without(k) for k in range(300)])
    fit = sf.jackknife(decay, sf.Data(x, y, 0.2).to(device), start=TRUTH)
    np.testing.assert_allclose(floats(fit.errors), loop.std(0) * 299**0.5, rtol=1e-5)


def cases():
    x, y = decaying(120)
    wild = np.where(np.arange(120) % 8 == 3, y + 4 * np.sin(np.arange(120)) + 6, y)
    yield "plain", sf.Data(x, y, 0.2), {}
    yield "few points", sf.Data(*decaying(12), 0.2), {}
    yield "error bars far too large", sf.Data(x, y, 2.0), {}
    yield "no errors", sf.Data(x, np.where(x == x[5], np.nan, y)), {}
    yield "limits", sf.Data(x, np.maximum(y, 0.4), 0.2, upper=y < 0.4), {}
    yield "scatter", sf.Data(x, y, 0.1), {"scatter": True}
    yield "scatter near zero", sf.Data(x, y, 0.95 * 0.2), {"scatter": True}
    yield "scatter of zero", sf.Data(x, y, 1.1 * 0.2), {"scatter": True}
    yield "x errors", sf.Data(x, y, 0.2, xerr=0.03), {}
    yield "outliers", sf.Data(x, wild, 0.2), {"outliers": "uniform"}
    yield "a prior", sf.Data(x, y, 0.2), {"priors": {"rate": Normal(0.38, 0.01)}}
    yield "a fixed value", sf.Data(x, y), {"priors": {"amplitude": 5.0}}


@pytest.mark.parametrize("case", list(cases()), ids=lambda case: case[0])
def test_secant_steps_reach_the_optima_of_newtons_method(case, monkeypatch):
    def run():
        return sf.bootstrap(decay, case[1], resamples=300, seed=0, start={"rate": 0.4}, **case[2])

    quick = run()
    monkeypatch.setattr(refits, "SECANT_STEPS", 0)
    careful = run()
    for name, error in careful.errors.items():
        # The precision is that of an estimate of what is left, so single refits stray further.
        gaps = numpy((quick.samples[name] - careful.samples[name]).abs() / error)
        assert np.sqrt(np.mean(gaps**2)) < refits.BOOTSTRAP_PRECISION


def test_a_parameter_that_two_of_many_points_set_is_missed_by_some_resamples():
    def stepped(x, amplitude, rate, step):
        return decay(x, amplitude, rate) + step * (x > 9.96)

    data = sf.Data(*decaying(400), 0.2)
    fit = sf.bootstrap(stepped, data, resamples=1000, seed=0, start=TRUTH)
    low, high = stats.binom.interval(1 - 2 * stats.norm.sf(SIGMAS), 1000, (398 / 400) ** 400)
    assert low < fit.diagnostics["degenerate"] < high


@pytest.mark.parametrize("options", [{}, {"start": {"c0": 1.0}}])
def test_the_acceleration_of_a_mean_is_a_sixth_of_its_skewness(options):
    y = np.random.default_rng(0).lognormal(size=500)
    data = sf.Data(np.arange(500), y, 1.0)
    fit = sf.bootstrap(sf.models.polynomial(0), data, resamples=10, **options)
    found = float(fit.diagnostics["acceleration"]["c0"])
    assert found == pytest.approx(stats.skew(y) / 500**0.5 / 6)


@pytest.mark.parametrize(
    "options", [{"start": {"slope": 1.0}}, {"scatter": True, "priors": {"scatter": 0.7}}]
)
def test_data_simulated_from_a_covariance_give_its_errors(options):
    x = np.arange(20.0)
    cov = np.exp(-abs(x - x[:, None]) / 5) * np.outer(1 + x / 10, 1 + x / 10)
    y = np.where(x == 4, np.nan, x)
    fit = sf.bootstrap(sf.models.line, sf.Data(x, y, cov=cov), resamples=4000, seed=0, **options)
    total = sf.Data(x, y, cov=cov + 0.49 * np.eye(20) * ("scatter" in options))
    expected = floats(sf.least_squares(sf.models.line, total).errors)
    np.testing.assert_allclose(floats(fit.errors), expected, rtol=SIGMAS / 8000**0.5)


def test_weighted_grams_of_long_columns():
    columns, counts = torch.from_numpy(np.random.default_rng(0).random((43, 700))).split(40)
    with scoped(columns.device):
        found = resampling.weighted_grams(columns, counts)
    torch.testing.assert_close(found, torch.einsum("in,jn,bn->bij", columns, columns, counts))


def test_resamples_without_outliers_do_not_send_the_background_away():
    data = sf.datasets.hogg2010()
    fit = sf.bootstrap(sf.models.line, data, outliers=True, resamples=1000, seed=0)
    assert (fit.samples["outlier_fraction"] < 1e-4).any()
    # A maximum-likelihood background is a weighted mean and spread of the points.
    low, high = data.y.aminmax()
    assert low <= fit.samples["outlier_mean"].min() < fit.samples["outlier_mean"].max() <= high
    assert fit.samples["outlier_scale"].max() < high - low
