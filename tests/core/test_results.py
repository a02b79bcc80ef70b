"""Intervals, predictions and comparisons, made from a finished fit."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from known import numpy
from scipy import optimize
from torch.distributions import Normal, Uniform

import steadfit as sf
from steadfit.results import prediction
from steadfit.results.intervals import quantiles

X = np.linspace(0, 10, 25)
Y = 5 * np.exp(-0.4 * X) + 1 + np.random.default_rng(0).normal(0, 0.3, (3, 25))
PRIORS = {"amplitude": Normal(5.0, 2.0), "rate": Normal(0.4, 0.1), "level": Normal(1.0, 1.0)}


def decay(x, amplitude, rate, level):
    return amplitude * torch.exp(-rate * x) + level


@given(
    st.sampled_from([1, 2, 7, 1999, 2000, 4001]),
    st.lists(st.sampled_from([0.0, 1e-4, 0.5, 0.5003, 1.0]) | st.floats(0, 1), min_size=1),
    st.sampled_from([0, 8]),
)
def test_quantiles_are_numpys(count, probabilities, digits):
    draws = np.random.default_rng(count).normal(size=(3, count)).round(digits)
    draws[1, count // 3] = np.nan
    tensor = torch.tensor(draws)
    expected = np.quantile(draws, probabilities, -1)
    np.testing.assert_allclose(quantiles(tensor, probabilities), expected, atol=1e-11)
    np.testing.assert_array_equal(tensor, draws)


@pytest.mark.parametrize("call", [sf.optimize, sf.fit])
@pytest.mark.parametrize("measurement", [False, True])
def test_a_prediction_does_not_depend_on_its_blocks(call, measurement, monkeypatch):
    result = call(decay, sf.Data(X, Y), priors=PRIORS)
    x = np.linspace(0, 12, 21).reshape(3, 7)
    whole = result.predict(x, measurement=measurement)
    monkeypatch.setattr(prediction, "BLOCK_ELEMENTS", 8)
    torch.testing.assert_close(result.predict(x, measurement=measurement), whole)
    alone = result[1].predict(x[1], measurement=measurement)
    torch.testing.assert_close([bound[1] for bound in whole], list(alone))


def test_a_posteriors_band_is_that_of_its_draws_and_undefined_where_any_is():
    def root(x, start):
        return (x - start).sqrt()

    data = sf.Data([5.0, 6.0], [2.0, 2.2], 1.0)
    post = sf.fit(root, data, priors={"start": Uniform(0.0, 2.0)}, draws=4000, seed=0)
    band = np.stack([numpy(bound) for bound in post.predict([3.0, 1.5], 0.9)])
    curves = np.sqrt(3 - numpy(post.samples["start"]))
    np.testing.assert_allclose(band[:, 0], np.quantile(curves, [0.5, 0.05, 0.95]))
    assert np.isnan(band[:, 1]).all()


def test_every_profile_of_a_catalogue_ends_where_scipy_finds_chi2_risen(device):
    fit = sf.optimize(decay, sf.Data(X, Y, 0.3).to(device), start={"rate": 0.4})
    best = np.stack([numpy(value) for value in fit.values.values()], 1)
    for row, bounds in enumerate(fit.interval(0.9544997361).values()):
        for k, ends in enumerate(numpy(torch.stack(bounds, 1))):
            assert ends[0] < best[k, row] < ends[1]
            for end in ends:

                def residuals(others, end=end, k=k, row=row):
                    amplitude, rate, level = np.insert(others, row, end)
                    return (amplitude * np.exp(-rate * X) + level - Y[k]) / 0.3

                chi2 = 2 * optimize.least_squares(residuals, np.delete(best[k], row)).cost
                assert chi2 - float(fit.chi2[k]) == pytest.approx(4, abs=1e-4)


def test_compare_tells_the_sides_of_asymmetric_errors_apart():
    fits = {
        str(sides): sf.optimize(sf.models.line, sf.Data(X, Y[0], sides))
        for sides in ((0.25, 0.75), (0.75, 0.25))
    }
    with pytest.raises(sf.InputError, match="different data"):
        sf.compare(fits)


def test_compare_takes_a_missing_point_for_an_absent_one_with_a_covariance():
    cov = np.eye(25) + 0.5
    gap = sf.Data(X, np.where(X == 0, np.nan, Y[0]), cov=cov)
    fits = {k: sf.least_squares(sf.models.line, data) for k, data in enumerate((gap, gap[1:]))}
    np.testing.assert_allclose(sf.compare(fits)["delta_aic"], 0, atol=1e-10)


def test_a_new_measurements_errors_take_the_shape_of_its_x():
    fit = sf.least_squares(sf.models.line, sf.Data(X, Y, 0.3))
    x, errors = np.arange(8.0).reshape(4, 2), np.arange(1.0, 9.0).reshape(4, 2)
    for result in (fit, fit[0]):
        curve, new = result.predict(x), result.predict(x, yerr=errors)
        expected = np.hypot(numpy(curve.upper - curve.value), errors)
        np.testing.assert_allclose(numpy(new.upper - new.value), expected)
        with pytest.raises(sf.InputError, match="one for each x"):
            result.predict([1.0, 2.0], yerr=errors)
    with pytest.raises(TypeError, match="one integer"):
        fit[:2]
