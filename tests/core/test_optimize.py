import math

import numpy as np
import pytest
import torch
from known import BANDS, SIGMAS, dust, floats, numpy
from scipy import optimize, stats
from torch.distributions import Normal, Uniform

import steadfit as sf
from steadfit.models import line, modified_blackbody

HOGG = sf.datasets.hogg2010()


@pytest.mark.parametrize("start", [None, {"intercept": 400.0, "slope": 0.0}])
def test_the_mixtures_maximum_even_from_the_false_optimum(start, device):
    best = sf.optimize(line, HOGG.to(device), outliers=True, start=start)
    np.testing.assert_allclose(
        floats(best.values), [32.003, 2.25882, 0.2573, 447.39, math.exp(8.533 / 2)], rtol=3e-4
    )
    assert float(best.log_likelihood) == pytest.approx(-105.174406, abs=1e-6)


def test_errors_on_both_axes_with_flat_x():
    best = sf.optimize(line, sf.datasets.hogg2010(xerr=True)[4:], x_population="flat")
    np.testing.assert_allclose(floats(best.values), [39.686, 2.17647], rtol=2e-5)


def test_profile_intervals_agree_with_scipy():
    x, y = np.arange(1.0, 7.0), np.array([2.9, 1.2, 1.3, 0.2, 0.5, -0.1])
    best = sf.optimize(lambda x, a, rate: a * torch.exp(-rate * x), sf.Data(x, y, 0.4))

    def excess(rate):
        shape = np.exp(-rate * x)
        return (
            (y @ y - (shape @ y) ** 2 / (shape @ shape)) / 0.16
            - float(best.chi2)
            - stats.chi2.ppf(0.95, 1)
        )

    rate = float(best.values["rate"])
    expected = [optimize.brentq(excess, 0, rate), optimize.brentq(excess, rate, 5)]
    np.testing.assert_allclose(best.interval(0.95)["rate"], expected, rtol=1e-4)


def test_the_profile_of_a_linear_fit_is_its_error_bar():
    best = sf.optimize(line, sf.Data(HOGG.x + 2_459_000, HOGG.y, HOGG.yerr))
    for name, bounds in best.interval(0.9).items():
        np.testing.assert_allclose(bounds, best.interval(0.9, "curvature")[name], rtol=1e-5)


def test_no_scatter_gives_a_one_sided_interval():
    y = np.array([0.1, -0.2, 0.3, -0.1, -0.1])
    best = sf.optimize(sf.models.polynomial(0), sf.Data(np.arange(5), y, 1.0), scatter=True)
    upper = optimize.brentq(
        lambda s: 5 * np.log(1 + s * s) + y @ y * (1 / (1 + s * s) - 1) - 1, 0, 9
    )
    assert best.values["scatter"] < 1e-6
    np.testing.assert_allclose(best.interval()["scatter"], [0, upper], rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "loose"),
    [
        (lambda x, a, b, c: a * b * x + c, ("a", "b")),
        (lambda x, a, b, c: a * x + b + c, ("b", "c")),
        (lambda x, a, b, c: a * x + c, ("b",)),
    ],
)
def test_unconstrained_parameters_are_reported(model, loose):
    best, plain = sf.optimize(model, HOGG), sf.least_squares(line, HOGG)
    assert (best.status, best.unconstrained) == ("unconstrained", loose)
    assert "not constrained" in str(best)
    for name, twin in {"a": "slope", "c": "intercept"}.items():
        if name not in loose:
            assert float(best.errors[name]) == pytest.approx(float(plain.errors[twin]), rel=1e-4)


def test_a_parameter_at_its_bound_is_reported():
    best = sf.optimize(line, HOGG, priors={"slope": Uniform(2.0, 3.0)})
    assert best.status == "at bound"
    assert float(best.values["slope"]) == pytest.approx(2.0)
    gap, error = 2 - 1.0767475, 0.0774068
    np.testing.assert_allclose(
        best.interval()["slope"], [2.0, 1.0767475 + math.hypot(gap, error)], rtol=1e-6
    )


def test_the_map_of_a_normal_prior():
    best = sf.optimize(
        lambda x, a: a + 0 * x, sf.Data([0, 1], [1, 3], 1), priors={"a": Normal(0.0, 2.0)}
    )
    assert (float(best.values["a"]), float(best.errors["a"])) == pytest.approx(
        (4 / 2.25, 2.25**-0.5)
    )


def test_an_object_with_no_detection_has_an_honest_upper_bound():
    data, fixed = (
        sf.Data(BANDS, np.full(5, 3.0), 1.0, upper=np.ones(5, bool)),
        {"temperature": 20.0, "beta": 1.8},
    )

    def log_likelihood(amplitude):
        return stats.norm.logcdf(3 - dust(BANDS, np.asarray(amplitude)[..., None], 20.0)).sum(-1)

    best = sf.optimize(modified_blackbody, data, priors=fixed)
    assert best.status == "unconstrained"
    bound = optimize.brentq(lambda a: -2 * log_likelihood(a) - stats.chi2.ppf(0.95, 1), 0, 9)
    np.testing.assert_allclose(best.interval(0.95)["amplitude"], [-np.inf, bound], rtol=1e-4)
    post = sf.fit(modified_blackbody, data, priors=fixed, seed=0)
    grid = np.linspace(0, 6, 6001)
    flat = np.exp(log_likelihood(grid)).cumsum()
    assert float(post.interval(0.9)["amplitude"].upper) == pytest.approx(
        np.interp(0.95, flat / flat[-1], grid), rel=0.01
    )


def test_a_peak_is_found_without_a_start():
    def peak(x, height, centre, width):
        return height * torch.exp(-0.5 * ((x - centre) / width) ** 2)

    x = torch.linspace(6400, 6700, 300, dtype=torch.float64)
    y = peak(x, 3e-15, 6563.0, 8.0) + 1e-16 * torch.tensor(
        np.random.default_rng(0).normal(size=300)
    )
    best = sf.optimize(peak, sf.Data(x, y, 1e-16))
    assert abs(best.values["centre"] - 6563) < SIGMAS * best.errors["centre"] < 2


def test_exact_data_without_errors():
    x = np.linspace(0, 3, 20)
    best = sf.optimize(lambda x, a, b: a * torch.exp(-b * x), sf.Data(x, 2 * np.exp(-0.7 * x)))
    np.testing.assert_allclose(floats(best.values)[:2], [2, 0.7], rtol=1e-12)


def test_a_runaway_or_a_cusp_is_not_presented_as_a_fit():
    def saturating(x, a):
        return x / (1 + torch.log(1 + a * a))

    data = sf.Data([1, 2, 3], [-1, -2, -3], 0.01)
    assert sf.optimize(saturating, data).values["a"].isnan()
    with pytest.raises(sf.ConvergenceError):
        sf.optimize(lambda x, a: x * (a - 0.3).abs().sqrt(), data)


def test_a_model_that_loses_its_gradient_is_refused():
    with pytest.raises(sf.InputError, match=r"torch\.stack"):
        sf.optimize(lambda x, a, b: torch.tensor([a, b]).sum() * x, HOGG)


def simulated_lines(seed, objects=400, points=200):
    rng = np.random.default_rng(seed)
    true_x = rng.normal(size=(objects, points))
    x = true_x + 0.5 * rng.normal(size=true_x.shape)
    return x, 1 + 2 * true_x + np.hypot(0.5, 0.3) * rng.normal(size=x.shape)


def bias_in_errors(result):
    assert set(result.status) == {"ok"}
    slopes = numpy(result.values["slope"])
    return (slopes.mean() - 2) / stats.sem(slopes)


@pytest.mark.parametrize("limits", [False, True])
def test_the_slope_is_unbiased_with_x_errors_scatter_and_limits(limits):
    x, y = simulated_lines(0)
    upper = (y < 1) & limits
    data = sf.Data(x, np.where(upper, 1, y), 0.3, xerr=0.5, upper=upper)
    assert abs(bias_in_errors(sf.optimize(line, data, scatter=True))) < SIGMAS
    assert bias_in_errors(sf.optimize(line, data, scatter=True, x_population="flat")) < -2 * SIGMAS


def test_a_model_too_curved_for_its_x_errors_is_refused():
    x = np.linspace(-2, 2, 200)
    with pytest.raises(sf.InputError, match="curves too much"):
        sf.optimize(sf.models.polynomial(2), sf.Data(x, x**2, 0.05, xerr=0.4))
    best = sf.optimize(sf.models.polynomial(2), sf.Data(x, x**2, 0.05, xerr=0.01))
    assert abs(best.values["c2"] - 1) < best.errors["c2"]


def test_asymmetric_errors():
    best = sf.optimize(sf.models.polynomial(0), sf.Data([0, 1], [0, 10], ([1, 2], [3, 7])))
    assert float(best.values["c0"]) == pytest.approx(10 / 4 / (1 / 9 + 1 / 4))


def test_dust_in_gigahertz_equals_dust_in_microns():
    from astropy import units

    flux = dust(BANDS, 5.0, 22.0)
    frequency = (BANDS * units.um).to("GHz", units.spectral())
    best = sf.optimize(modified_blackbody, sf.Data(frequency, flux * units.Jy, 0.1))
    np.testing.assert_allclose(floats(best.values), [5.0, 22.0, 1.8], rtol=1e-6)


def gaussian_line(x, height, centre):
    return height * torch.exp(-0.5 * ((x - centre) / 0.02) ** 2)


@pytest.mark.parametrize("error", [1.0, 3.0, None])
@pytest.mark.parametrize(("points", "heights"), [(300, (8, 12)), (20_000, (0.3, 0.5))])
def test_a_start_on_the_weaker_of_two_lines_does_not_settle_it(points, heights, error):
    """On many points, or under too large an error bar, the stronger hardly shows in χ²."""
    x = torch.linspace(0, 1, points, dtype=torch.float64)
    y = gaussian_line(x, heights[0], 0.3) + gaussian_line(x, heights[1], 0.7)
    data = sf.Data(x, y.numpy() + np.random.default_rng(0).normal(size=points), error)
    best = sf.optimize(gaussian_line, data, start={"height": heights[0], "centre": 0.3})
    assert abs(best.values["centre"] - 0.7) < 0.02


@pytest.mark.parametrize("points", [5000, 200_000])
@pytest.mark.parametrize("error", [0.5, None])
def test_a_sound_fit_from_one_start_equals_curve_fit(error, points, monkeypatch):
    monkeypatch.delattr("steadfit.estimation.restarts.challenge")
    x = np.linspace(0, 4, points)
    y = 8 * np.exp(-0.7 * x) + 0.5 * np.random.default_rng(0).normal(size=len(x))
    best = sf.optimize(lambda x, a, rate: a * torch.exp(-rate * x), sf.Data(x, y, error))
    values, cov = optimize.curve_fit(
        lambda x, a, rate: a * np.exp(-rate * x), x, y, ftol=1e-15, xtol=1e-15
    )
    np.testing.assert_allclose(floats(best.values)[:2], values, rtol=1e-7)
    np.testing.assert_allclose(floats(best.errors)[:2], cov.diagonal() ** 0.5, rtol=0.02)


def test_an_offset_background_does_not_take_the_place_of_the_curve():
    best = sf.optimize(line, HOGG, outliers="offset")
    assert best.flags.nonzero().flatten().tolist() == [1, 2, 3]


@pytest.mark.parametrize("seed", range(3))
def test_a_stronger_line_is_not_written_off_as_outliers(seed):
    rng, x = np.random.default_rng(seed), torch.linspace(0, 1, 400, dtype=torch.float64)
    y = (gaussian_line(x, 8, 0.3) + gaussian_line(x, 30, 0.7)).numpy() + rng.normal(size=400)
    y = np.where(rng.uniform(size=400) < 0.05, rng.normal(0, 10, 400), y)
    start = {"height": 8.0, "centre": 0.3}
    best = sf.optimize(gaussian_line, sf.Data(x, y, 1.0), start=start, outliers=True)
    assert abs(best.values["centre"] - 0.7) < 0.02


def test_a_model_may_pass_torch_its_arguments_by_keyword():
    data = sf.Data([0, 1, 2, 3], [4, 2, 1, 0.5], 0.1)
    best = sf.optimize(lambda x, a, rate: a * torch.exp(input=-rate * x), data)
    np.testing.assert_allclose(floats(best.values), [4, math.log(2)], rtol=1e-6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("outliers", [True, "uniform", "offset"])
def test_the_good_points_may_be_a_minority(outliers, seed):
    rng = np.random.default_rng(seed)
    x, bad = rng.uniform(0, 10, 200), rng.random(200) < 0.65
    y = 1 + 2 * x + 0.4 * rng.normal(size=200) + bad * rng.normal(6, 2, 200)
    best = sf.optimize(line, sf.Data(x, y, 0.4), outliers=outliers)
    assert abs(best.values["intercept"] - 1) < SIGMAS * best.errors["intercept"]


def test_a_tight_clump_does_not_swap_roles_with_the_curve():
    """With the curve through the clump, and all else an "offset" background, ln L is higher."""
    rng = np.random.default_rng(0)
    x, kind = rng.uniform(0, 10, 200), rng.random(200)
    shift = np.where(kind < 0.08, -15.0, np.where(kind < 0.3, rng.normal(0, 8, 200), 0.0))
    data = sf.Data(x, 1 + 2 * x + shift + 0.4 * rng.normal(size=200), 0.4)
    best = sf.optimize(line, data, outliers="offset")
    assert abs(best.values["intercept"] - 1) < SIGMAS * best.errors["intercept"]
