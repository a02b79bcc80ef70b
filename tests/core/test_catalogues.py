import numpy as np
import pytest
import torch
from known import BANDS, SIGMAS, assert_evidence, assert_mean, dust, floats, on_grid, sed_catalogue
from scipy import optimize, stats
from torch.distributions import Gamma, Normal, Uniform

import steadfit as sf
from steadfit.models import line, modified_blackbody

BETA = {"beta": 1.8}


def seds(objects):
    flux, upper, *_ = sed_catalogue(objects)
    flux[::3, 1] = np.nan
    return sf.Data(BANDS, flux, 1.0, upper=upper)


def own_dust(wavelength, amplitude, temperature, beta):
    return modified_blackbody(wavelength, amplitude, temperature, beta)


@pytest.mark.parametrize("model", [modified_blackbody, own_dust])
def test_optimize_agrees_with_scipy_object_by_object(model, device):
    data = seds(120)
    best = sf.optimize(
        model, data.to(device), priors=BETA, start={"amplitude": 10, "temperature": 20}
    )
    assert set(best.status) == {"ok"}
    for row in range(0, 120, 7):
        y, upper, valid = (t[row].numpy() for t in (data.y, data.upper, data.valid))

        def cost(theta, y=y, upper=upper, valid=valid):
            z = y - dust(BANDS, *theta)
            return np.where(upper, -2 * stats.norm.logcdf(z), z * z)[valid].sum()

        peer = optimize.minimize(
            cost, [10, 20], method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-12}
        )
        np.testing.assert_allclose(floats(best[row].values), peer.x, rtol=1e-6)
        assert float(best.chi2[row]) == pytest.approx(peer.fun)


def test_fit_agrees_with_each_object_alone(device):
    data = seds(12).to(device)
    redshift = np.linspace(0, 1, 12)
    shape = torch.linspace(5, 9, 12)
    priors = BETA | {"redshift": redshift, "temperature": Gamma(shape, 0.25)}
    post = sf.fit(modified_blackbody, data, priors=priors, seed=0)
    assert post.samples["temperature"].shape == (12, 1000)
    assert post.predict(BANDS).upper.shape == (12, 5)
    for row in (0, 7, 11):
        own = BETA | {"redshift": redshift[row], "temperature": Gamma(shape[row], 0.25)}
        alone = sf.fit(modified_blackbody, data[row], priors=own, seed=0)
        assert (
            abs(post.log_evidence[row] - alone.log_evidence) < SIGMAS * post.log_evidence_error[row]
        )
        for name, draws in alone.samples.items():
            assert (
                abs(post.samples[name][row].mean() - draws.mean())
                < SIGMAS * draws.std() / post.ess[row] ** 0.5
            )


def test_a_large_catalogue_agrees_with_quadrature():
    flux, upper, *_ = sed_catalogue(400, faint=True)
    priors = BETA | {"amplitude": Uniform(0.0, 300.0), "temperature": Uniform(10.0, 50.0)}
    post = sf.fit(own_dust, sf.Data(BANDS, flux, 1.0, upper=upper), priors=priors, seed=0)
    assert set(post.status) == {"ok"}
    for row in np.argsort(flux.sum(1))[[0, 5, 20, 60, 150, 300]]:

        def log_density(amplitude, temperature, row=row):
            z = flux[row] - dust(BANDS, amplitude[..., None], temperature[..., None])
            terms = np.where(upper[row], stats.norm.logcdf(z), stats.norm.logpdf(z))
            return terms.sum(-1) - np.log(300 * 40)

        evidence, means = on_grid(log_density, np.linspace(0, 40, 801), np.linspace(10, 50, 161))
        assert_evidence(post[row], evidence)
        assert_mean(post[row], "temperature", means[1])


def test_a_large_catalogue_with_two_modes_keeps_both():
    priors = {"a": Normal(0.0, 2.0)}
    post = sf.fit(
        lambda x, a: a * a + x, sf.Data([0.0], np.full((250, 1), 4.0), 0.1), priors=priors, seed=0
    )
    shares = (post.samples["a"] > 0).double().mean(1)
    assert ((shares - 0.5).abs() < SIGMAS * 0.5 / post.ess.sqrt()).all()


@pytest.mark.parametrize("call", [sf.least_squares, sf.optimize, sf.fit])
def test_one_bad_object_spoils_no_other(call):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(5, 6))
    y = 2 * x + 0.1 * rng.normal(size=x.shape)
    y[1], y[2, 1:], x[3] = np.nan, np.nan, 0.5
    data = sf.Data(x, y, 0.1)
    result = call(line, data)
    expected = {
        sf.least_squares: ["too few points", "degenerate"],
        sf.optimize: ["too few points", "unconstrained"],
        sf.fit: ["ok", "ok"],
    }
    table = result.to_table()
    assert list(table["status"]) == ["ok", "no data", *expected[call], "ok"]
    assert np.isnan(table["slope"][1])
    assert "1 no data" in str(result)
    for row in (0, 4):
        alone = sf.least_squares(line, data[row])
        assert abs(table["slope"][row] - alone.values["slope"]) < 0.3 * alone.errors["slope"]


@pytest.mark.parametrize("call", [sf.optimize, sf.fit])
def test_a_missing_redshift_fails_only_its_object(call):
    result = call(modified_blackbody, seds(4), priors=BETA | {"redshift": [0.0, np.nan, 0.1, 0.2]})
    assert list(result.status) == ["ok", "not converged", "ok", "ok"]


@pytest.mark.parametrize("call", [sf.optimize, sf.fit])
def test_outliers_differ_by_object(call):
    x, rng = np.linspace(0, 1, 30), np.random.default_rng(0)
    y = 5 * x + 0.05 * rng.normal(size=(6, 30))
    bad = (np.arange(30) + np.arange(6)[:, None]) % 10 == 0
    y += bad * rng.uniform(2, 4, y.shape)
    y[0, 5] = np.nan
    result = call(line, sf.Data(x, y, 0.05), outliers=True)
    assert result.flags.tolist() == bad.tolist()
    assert result.outlier_probability[0, 5].isnan()


@pytest.mark.parametrize("call", [sf.optimize, sf.fit])
def test_each_object_finds_its_own_mode(call):
    rng = np.random.default_rng(0)
    t, frequency = rng.uniform(0, 10, 40), rng.uniform(1, 12, 60 if call is sf.optimize else 8)
    y = np.sin(frequency[:, None] * t) + 0.2 * rng.normal(size=(len(frequency), 40))
    priors = {"a": Normal(1.0, 1.0), "w": Uniform(0.5, 13.0)}
    result = call(lambda t, a, w: a * torch.sin(w * t), sf.Data(t, y, 0.2), priors=priors)
    np.testing.assert_allclose(result.values["w"], frequency, atol=0.05)


def test_profile_intervals_of_a_catalogue():
    data = seds(6)
    together = sf.optimize(modified_blackbody, data, priors=BETA).interval()
    for name, bounds in sf.optimize(modified_blackbody, data[3], priors=BETA).interval().items():
        np.testing.assert_allclose([bound[3] for bound in together[name]], bounds, rtol=1e-5)


def test_a_negative_source_among_positive_ones_keeps_its_own_prior(device):
    x = np.array([1.0, 2.0, 4.0, 8.0])
    y = np.array([[3.0], [-3.0], [0.0]]) / x**0.5 + np.random.default_rng(0).normal(0, 0.1, (3, 4))
    data = sf.Data(x, y, 0.1).to(device)
    together = sf.fit(sf.models.power_law, data, priors={"index": -0.5}, seed=0)
    for index in range(3):
        alone = sf.fit(sf.models.power_law, data[index], priors={"index": -0.5}, seed=0)
        draws, one = alone.samples["amplitude"], together[index]
        noise = draws.std() * (1 / one.ess + 1 / alone.ess).sqrt()
        assert abs(one.samples["amplitude"].mean() - draws.mean()) < SIGMAS * noise
        error = one.log_evidence_error.hypot(alone.log_evidence_error)
        assert abs(one.log_evidence - alone.log_evidence) < SIGMAS * error
