"""Best fits and profiles that meet a wall, a kink, a plateau or a second peak."""

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch import distributions as dist

import steadfit as sf
from steadfit.models import line, modified_blackbody

X = np.linspace(0, 5, 20)
Y = 1 + 0.05 * X + np.resize([0.3, -0.3], 20)
DATA = sf.Data(X, Y, 0.5)
SLOPES = np.linspace(-1, 1, 200_001)


def own_line(x, intercept, slope):
    return intercept + slope * x


def profile_of_slope():
    return -0.5 * len(X) * (Y - SLOPES[:, None] * X).var(1) / 0.5**2


def test_a_profile_stops_where_the_model_is_undefined():
    fit = sf.optimize(lambda x, a, b: a + b.sqrt() * x, DATA, start={"b": 0.01})
    profile = profile_of_slope()
    steepest = SLOPES[profile > profile.max() - 0.5][-1]
    assert [float(end) for end in fit.interval()["b"]] == pytest.approx([0, steepest**2], abs=1e-5)


def two_peaks(share, centres):
    peaks = dist.Normal(torch.tensor(centres), 0.01)
    return dist.MixtureSameFamily(dist.Categorical(torch.tensor([share, 1 - share])), peaks)


@pytest.mark.parametrize("model", [line, own_line])
@pytest.mark.parametrize(
    "prior",
    [
        dist.Laplace(0.0, 0.01),
        dist.Laplace(0.3, 0.1),
        two_peaks(0.3, [0.0, 0.5]),
        two_peaks(0.8, [-0.3, 0.1]),
        dist.Cauchy(0.5, 0.01),
    ],
)
def test_the_map_and_its_interval_under_a_prior_of_any_shape(model, prior):
    density = profile_of_slope() + prior.log_prob(torch.tensor(SLOPES)).numpy()
    expected = [SLOPES[density.argmax()], *SLOPES[density > density.max() - 0.5][[0, -1]]]
    fit = sf.optimize(model, DATA, priors={"slope": prior})
    found = [float(value) for value in (fit.values["slope"], *fit.interval()["slope"])]
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("flux", [[2.67, 2, 2, 2, 2.02], [9.44, 2, 2, 2.81, 2]])
def test_a_profile_leaves_the_plateau_of_an_infinite_temperature(flux):
    bands, flux = np.array([100.0, 160, 250, 350, 500]), np.array(flux)
    data = sf.Data(bands, flux, 1.0, upper=flux == 2)
    fit = sf.optimize(modified_blackbody, data, priors={"beta": 1.8})
    assert fit.status == "unconstrained"
    amplitudes = np.geomspace(0.03, 2, 420)
    grid = bands, amplitudes[:, None, None], np.geomspace(10, 1e6, 800)[:, None], 1.8
    z = flux - modified_blackbody(*(torch.tensor(np.array(axis)) for axis in grid)).numpy()
    profile = np.where(flux == 2, stats.norm.logcdf(z), -0.5 * z**2).sum(2).max(1)
    found = [float(end) for end in fit.interval()["amplitude"]]
    assert found == pytest.approx(amplitudes[profile > profile.max() - 0.5][[0, -1]], rel=0.02)


def king(x, peak, core, tidal):
    return peak * ((1 + (x / core) ** 2) ** -0.5 - (1 + (tidal / core) ** 2) ** -0.5) ** 2


def test_asymmetric_errors_bring_back_a_parameter_that_ran_away():
    radii, truth = np.geomspace(0.1, 10, 10), {"peak": 100.0, "core": 1.0, "tidal": 60.0}
    exact, rng = king(radii, *truth.values()), np.random.default_rng(0)
    minus, plus = 0.05 * exact + 0.01, 0.4 * exact + 0.02
    z = rng.normal(size=(60, 10))
    y = exact + z * np.where(z > 0, minus, plus)
    fit = sf.optimize(king, sf.Data(radii, y, (minus, plus)), start=truth)

    def residuals(values, row):
        excess = king(radii, *values) - row
        return excess / np.where(excess > 0, plus, minus)

    peer = [2 * optimize.least_squares(residuals, [*truth.values()], args=(r,)).cost for r in y]
    assert (fit.chi2.numpy() < np.array(peer) + 0.01).all()


@pytest.mark.parametrize("prior", [dist.HalfNormal(1e-5), dist.LogNormal(-3.0, 1e-4)])
def test_the_aic_of_a_posterior_ignores_a_tight_prior(prior):
    post = sf.fit(own_line, DATA, priors={"intercept": prior, "slope": dist.Normal(0, 1)}, seed=0)
    best = stats.norm.logpdf(Y, np.polyval(np.polyfit(X, Y, 1), X), 0.5).sum()
    assert sf.compare({"tight": post})["aic"][0] == pytest.approx(4 - 2 * best, abs=1e-3)


@pytest.mark.parametrize(
    "prior", [dist.HalfNormal(1e43), dist.HalfCauchy(1e43), dist.Gamma(2, 1e40)]
)
def test_a_prior_that_has_overflowed_is_named(prior):
    with pytest.raises(sf.InputError, match=r"slope.*float32"):
        sf.fit(line, DATA, priors={"slope": prior})


@pytest.mark.parametrize("prior", [dist.HalfNormal(1e4), dist.Uniform(0.0, 10.0)])
@pytest.mark.parametrize("model", [line, own_line])
def test_an_optimum_just_inside_its_range_keeps_its_value_and_error(model, prior):
    y = Y + (0.01 - np.polyfit(X, Y, 1)[0]) * X
    fit = sf.optimize(model, sf.Data(X, y, 0.5), priors={"slope": prior})
    assert fit.status == "ok"
    assert float(fit.values["slope"]) == pytest.approx(0.01, rel=1e-3)
    assert float(fit.errors["slope"]) == pytest.approx(0.5 / X.std() / len(X) ** 0.5, rel=1e-3)


def test_resamples_that_end_on_a_bound_are_kept():
    y = Y + (0.02 - np.polyfit(X, Y, 1)[0]) * X
    data, options = sf.Data(X, y, 0.5), {"resamples": 1000, "seed": 0}
    found = sf.bootstrap(line, data, priors={"slope": dist.Uniform(0.0, 10.0)}, **options)
    rows = np.random.default_rng(0).integers(20, size=(4000, 20))
    share = np.mean([np.polyfit(X[some], y[some], 1)[0] < 0 for some in rows])
    assert found.diagnostics["degenerate"] == 0
    on_bound = float((found.samples["slope"] < 1e-4).double().mean())
    assert abs(on_bound - share) < 4.5 * np.sqrt(share * (1 - share) * (1 / 1000 + 1 / 4000))


@pytest.mark.parametrize("temperature", [40.0, 9000.0, 3e6])
def test_a_blackbody_in_cgs_needs_no_start(temperature):
    def blackbody(nu, kelvin, solid_angle):
        return solid_angle * 1.4744e-47 * nu**3 / torch.expm1(4.799e-11 * nu / kelvin)

    nu = np.geomspace(1e10, 1.5e11, 10) * temperature
    truth = blackbody(torch.tensor(nu), temperature, 3e-22).numpy()
    y = truth * np.random.default_rng(0).normal(1, 0.05, 10)
    best = sf.optimize(blackbody, sf.Data(nu, y, 0.05 * truth))
    assert abs(best.values["kelvin"] / temperature - 1) < 0.03
    assert best.chi2 <= (((y - truth) / (0.05 * truth)) ** 2).sum()
