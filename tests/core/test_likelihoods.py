import math

import mpmath
import numpy as np
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from known import SIGMAS, numpy
from scipy import integrate, special, stats
from torch.autograd import gradcheck, gradgradcheck

import steadfit as sf
from steadfit import distributions
from steadfit import likelihoods as lk

Y = np.array([-3.0, 0.2, 1.5, 9.0])
UPPER, LOWER = np.array([True, False, False, False]), np.array([False, False, True, False])
Q = np.array([1, 1, 0, 0])
COV = 0.6 ** abs(np.subtract.outer(range(4), range(4)))


def scipy_censored(mean, sigma):
    normal = stats.norm(mean, sigma)
    return np.select([UPPER, LOWER], [normal.logcdf(Y), normal.logsf(Y)], normal.logpdf(Y))


def scipy_hogg(mean, sigma):
    background = scipy_censored(2.0, np.hypot(sigma, 4.0))
    return scipy_censored(mean, sigma) + np.log(0.8), background + np.log(0.2)


def scipy_anomaly(mean, sigma):
    return stats.norm.logpdf(Y, mean, sigma) + np.log(0.8), np.log(0.2 / 12)


def scipy_split(mean, sigma):
    side = np.where(mean > Y, 2 * sigma, sigma)
    return stats.halfnorm.logpdf(abs(Y - mean), scale=side) + np.log(side / (3 * sigma))


CASES = {
    "gaussian": (lk.gaussian, lambda m, s: stats.norm.logpdf(Y, m, s)),
    "upper": (lk.upper_limit, lambda m, s: stats.norm.logcdf(Y, m, s)),
    "lower": (lk.lower_limit, lambda m, s: stats.norm.logsf(Y, m, s)),
    "split": (lambda y, m, s: lk.split_gaussian(y, m, s, 2 * s), scipy_split),
    "censored": (lambda y, m, s: lk.censored(y, m, s, UPPER, LOWER), scipy_censored),
    "hogg": (
        lambda y, m, s: lk.hogg_mixture(y, m, s, 0.2, 2.0, 4.0, UPPER, LOWER),
        lambda m, s: np.logaddexp(*scipy_hogg(m, s)),
    ),
    "flags": (
        lambda y, m, s: lk.hogg_flagged(y, m, s, 0.2, 2.0, 4.0, Q, UPPER, LOWER),
        lambda m, s: np.where(Q, *scipy_hogg(m, s)),
    ),
    "anomaly": (
        lambda y, m, s: lk.anomaly(y, m, s, 0.2, 12.0),
        lambda m, s: np.logaddexp(*scipy_anomaly(m, s)),
    ),
    "threshold": (
        lambda y, m, s: lk.anomaly(y, m, s, 0.2, 12.0, "threshold"),
        lambda m, s: np.maximum(*scipy_anomaly(m, s)),
    ),
    "correlated": (
        lambda y, m, s: lk.correlated_gaussian(y, m, s[..., None] ** 2 * y.new_tensor(COV)),
        lambda m, s: [
            stats.multivariate_normal.logpdf(Y - mean, cov=sigma**2 * COV)
            for mean, sigma in zip(m, s, strict=True)
        ],
    ),
}


def arguments(device, mean=(0.3, -1.0), sigma=(0.7, 2.0)):
    values = (Y, np.array(mean)[:, None], np.array(sigma)[:, None])
    return [torch.tensor(value, device=device, requires_grad=True) for value in values]


@pytest.mark.parametrize("name", CASES)
@given(mean=st.floats(-1e4, 1e4), log_sigma=st.floats(-4, 4))
def test_values_agree_with_scipy_far_into_the_tails(name, device, mean, log_sigma):
    ours, theirs = CASES[name]
    y, mean, sigma = arguments(device, (mean, 0.1), (10**log_sigma, 1.0))
    value = ours(y, mean, sigma)
    assert value.device == device
    np.testing.assert_allclose(numpy(value), theirs(numpy(mean), numpy(sigma)), 1e-10, 1e-290)
    slopes = torch.autograd.grad(value.sum(), [mean, sigma], create_graph=True)
    bends = torch.autograd.grad(sum(slope.sum() for slope in slopes), [mean, sigma])
    assert all(tensor.isfinite().all() for tensor in (*slopes, *bends))


@pytest.mark.parametrize("name", CASES)
def test_gradients(name, device):
    assert gradcheck(CASES[name][0], arguments(device))
    assert gradgradcheck(CASES[name][0], arguments(device))


def test_gradients_in_the_outlier_parameters(device):
    rest = [torch.tensor(v, device=device).double().requires_grad_() for v in (0.2, 2.0, 4.0)]
    assert gradcheck(lk.hogg_mixture, [*arguments(device), *rest], check_forward_ad=True)
    assert gradcheck(lk.anomaly, [*arguments(device), *rest[:2]])


@pytest.mark.parametrize("z", [-1e9, -1e5, -1e3, -300.0, -40.0, -9.0, 0.0, 6.0, 30.0])
def test_the_limit_and_two_derivatives_against_mpmath(z):
    with mpmath.workdps(400):
        mills = mpmath.npdf(z) / mpmath.ncdf(z)
        expected = [float(v) for v in (mpmath.log(mpmath.ncdf(z)), mills, -mills * (z + mills))]
    first = torch.func.grad(lk.log_normal_cdf)
    point = torch.tensor(z, dtype=torch.float64)
    found = [float(f(point)) for f in (lk.log_normal_cdf, first, torch.func.grad(first))]
    np.testing.assert_allclose(found, expected, rtol=1e-9)
    if z < 10:
        assert float(first(point.float())) == pytest.approx(expected[1], rel=1e-5)


def test_the_mixture_is_the_sum_over_all_flags():
    flags = torch.cartesian_prod(*[torch.arange(2)] * 4)
    options = (torch.tensor(Y), 0.3, 0.7, 0.2, 2.0, 4.0)
    total = lk.hogg_flagged(*options, flags).sum(-1).logsumexp(0)
    assert float(total) == pytest.approx(float(lk.hogg_mixture(*options).sum()), rel=1e-13)


def test_known_slips_are_not_ours():
    # Breaking a limit is punished, and a one-sided 3σ holds 99.865%, whatever σ is.
    assert lk.upper_limit(3.0, 9.0, 1.0) < lk.upper_limit(3.0, 0.0, 1.0)
    assert math.exp(lk.upper_limit(21.0, 0.0, 7.0)) == pytest.approx(0.99865, abs=1e-5)
    # Clean data prefer a small p, and units change no flag.
    assert lk.anomaly(0.0, 0.0, 1.0, 1e-3, 50.0) > lk.anomaly(0.0, 0.0, 1.0, 0.5, 50.0)
    chances = [float(lk.anomaly_probability(4 * k, 0.0, k, 0.01, 50 * k)) for k in (1.0, 1e-20)]
    assert chances[0] == pytest.approx(chances[1])


def test_tiny_float32_fluxes_do_not_underflow():
    value = lk.gaussian(torch.tensor(2e-26), 1e-26, 1e-26)
    assert value.dtype == torch.float32
    assert float(value) == pytest.approx(stats.norm.logpdf(2e-26, 1e-26, 1e-26), rel=1e-6)


@pytest.mark.parametrize("name", [name for name in CASES if name != "correlated"])
def test_no_tensor_is_made_on_the_default_device(name):
    inputs = arguments("cpu")
    with torch.device("meta"):
        assert CASES[name][0](*inputs).is_cpu


DISTRIBUTIONS = {
    "censored": lambda m, s: distributions.CensoredNormal(m, s, UPPER, LOWER),
    "split": lambda m, s: distributions.SplitNormal(m, s, 2 * s),
    "hogg": lambda m, s: distributions.HoggMixture(m, s, 0.2, 2.0, 4.0, UPPER, LOWER),
    "anomaly": lambda m, s: distributions.AnomalyMixture(m, s, 0.2, 12.0),
    "threshold": lambda m, s: distributions.AnomalyMixture(m, s, 0.2, 12.0, "threshold"),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distributions_score_observations_in_a_plate(name, device):
    y, mean, sigma = arguments(device)

    def model():
        with pyro.plate("points", 4), pyro.plate("chains", 2):
            pyro.sample("y", DISTRIBUTIONS[name](mean, sigma), obs=y)

    total = pyro.poutine.trace(model).get_trace().log_prob_sum().item()
    assert total == pytest.approx(CASES[name][1](numpy(mean), numpy(sigma)).sum())
    assert DISTRIBUTIONS[name](mean, sigma).expand((3, 2, 4)).sample((5,)).shape == (5, 3, 2, 4)


@pytest.mark.parametrize(
    "distribution",
    [
        distributions.CensoredNormal(1.0, 2.0),
        distributions.SplitNormal(1.0, 0.5, 2.0),
        distributions.HoggMixture(1.0, 0.5, 0.3, -2.0, 3.0),
    ],
    ids=lambda distribution: type(distribution).__name__,
)
def test_draws_follow_the_density(distribution):
    grid = torch.linspace(-30, 30, 60_001, dtype=torch.float64)
    cdf = integrate.cumulative_trapezoid(distribution.log_prob(grid).exp(), grid, initial=0)
    assert cdf[-1] == pytest.approx(1, abs=1e-6)
    torch.manual_seed(0)
    draws = distribution.sample((20_000,))
    chance = stats.kstest(draws, lambda value: np.interp(value, grid, cdf)).pvalue
    assert chance > 2 * stats.norm.sf(SIGMAS)


def test_bad_arguments_are_named():
    with pytest.raises(sf.InputError, match="form"):
        lk.anomaly(0.0, 0.0, 1.0, 0.1, 1.0, form="treshold")
    with pytest.raises(sf.InputError, match="row 2"):
        lk.correlated_gaussian(torch.zeros(2), 0.0, torch.tensor([[1.0, 2.0], [2.0, 1.0]]))


def test_long_arrays_of_limits_keep_every_digit(device):
    """They take another route than short ones do."""
    z = np.concatenate(
        [np.linspace(-60, 30, 4001), [0.0, -0.0, 5e-324, -5e-324, -1e9, -np.inf, np.inf, np.nan]]
    )
    long = torch.tensor(z, device=device)
    found = sf.likelihoods.log_normal_cdf(long).cpu()
    # The rounding of z / √2 alone costs z² units in the last place.
    np.testing.assert_allclose(found, special.log_ndtr(z), rtol=1e-12)
    mills = np.sqrt(2 / np.pi) / special.erfcx(-z[:-3] / np.sqrt(2))
    np.testing.assert_allclose(sf.likelihoods.inverse_mills(long).cpu()[:-3], mills, rtol=1e-12)


@pytest.mark.parametrize("points", [3, 3000])
@pytest.mark.parametrize("graph", [False, True])
def test_a_limit_under_vmap_and_forward_mode(points, graph):
    z = -torch.logspace(0, 9, 2 * points, dtype=torch.float64).view(2, points)
    batched = torch.func.vmap(sf.likelihoods.log_normal_cdf)
    with torch.set_grad_enabled(graph):
        np.testing.assert_allclose(batched(z), special.log_ndtr(z.numpy()), rtol=1e-12)
        slopes = [
            torch.func.jvp(f, (z,), (torch.ones_like(z),))[1]
            for f in (batched, sf.likelihoods.log_normal_cdf)
        ]
    for slope in slopes:
        np.testing.assert_allclose(
            slope, np.sqrt(2 / np.pi) / special.erfcx(-z.numpy() / np.sqrt(2))
        )


def test_a_long_mixture_keeps_its_values_and_slopes_at_any_odds(device):
    gaps = np.geomspace(1e-9, 1e200, 2000)
    logs = np.stack([np.r_[-gaps, -np.ones(2000)], np.r_[-np.ones(2000), -gaps]])
    leaf = torch.tensor(logs, device=device, requires_grad=True)
    value = lk.mixture(*leaf, 0.5)
    slopes = torch.autograd.grad(value.sum(), leaf)[0].cpu()
    np.testing.assert_allclose(value.detach().cpu(), np.logaddexp(*logs) - np.log(2), rtol=1e-14)
    np.testing.assert_allclose(slopes, special.softmax(logs, 0), rtol=1e-12, atol=1e-300)


def test_a_float32_tensor_does_not_round_a_numpy_array():
    found = sf.likelihoods.gaussian(np.array([2459000.125]), 2459000.1, torch.tensor([0.5]).float())
    assert float(found) == pytest.approx(stats.norm.logpdf(0.025, scale=0.5))
