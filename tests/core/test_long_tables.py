"""Posteriors whose likelihood is emulated, against quadrature of the exact one."""

import numpy as np
import pytest
import torch
from known import SIGMAS, assert_evidence, assert_mean, floats, numpy, on_grid
from scipy import stats
from torch.distributions import Normal, Uniform

import steadfit as sf
from steadfit.engines.emulation import emulator
from steadfit.engines.exploration import explore
from steadfit.problem.build import setup
from steadfit.runtime import scoped

POINTS = 1500
X = np.linspace(0, 4, POINTS)
NOISE = np.random.default_rng(0).normal(size=POINTS)


def decay(x, amplitude, rate):
    return amplitude * torch.exp(-rate * x)


def axes_about(post, count=61):
    return [
        float(post.values[name]) + float(post.errors[name]) * np.linspace(-9, 9, count)
        for name in post.values
    ]


def test_a_skewed_posterior_with_limits(device):
    y = 1.5 * np.exp(-0.7 * X) + NOISE
    upper, y = y < 0, y.clip(0)
    priors = {"amplitude": Normal(0.0, 10.0), "rate": Normal(1.0, 1.0)}
    post = sf.fit(decay, sf.Data(X, y, 1.0, upper=upper), priors=priors, seed=0, device=device)

    def log_density(amplitude, rate):
        z = y - amplitude[..., None] * np.exp(-rate[..., None] * X)
        terms = stats.norm.logcdf(z[..., upper]).sum(-1) + stats.norm.logpdf(z[..., ~upper]).sum(-1)
        return terms + stats.norm.logpdf(amplitude, 0, 10) + stats.norm.logpdf(rate, 1, 1)

    log_evidence, means = on_grid(log_density, *axes_about(post))
    assert post.diagnostics["emulator_error"] > 0
    assert_evidence(post, log_evidence)
    for name, mean in zip(priors, means, strict=True):
        assert_mean(post, name, mean)
    best = sf.optimize(decay, post.data, priors=priors)
    assert abs(post.map["rate"] - best.values["rate"]) < 0.01 * best.errors["rate"]


@pytest.mark.parametrize("distance", [0.0, 1.5, 2.5, 3.0])
def test_an_edge_in_the_likelihood_is_kept(distance):
    """No polynomial has one, and the further out it lies the fewer of the exact values see it."""
    mean, error = NOISE.mean(), POINTS**-0.5

    def clipped(x, level):
        return level + 0 * x + 0 * torch.sqrt(mean + distance * error - level)

    for seed in range(4):
        post = sf.fit(clipped, sf.Data(X, NOISE, 1.0), priors={"level": Uniform(-1, 1)}, seed=seed)
        assert post.samples["level"].max() <= mean + distance * error
        assert_mean(post, "level", stats.truncnorm.mean(-np.inf, distance, mean, error))


def test_a_lesser_mode_is_kept():
    data = sf.Data(X, 4 + NOISE, 1.0)
    post = sf.fit(lambda x, a: a * a + 0 * x, data, priors={"a": Normal(1.0, 1.0)}, seed=0)
    share = 1 / (1 + np.exp(2 * np.sqrt(4 + NOISE.mean())))
    assert_mean(post, "a", share, transform=lambda a: a < 0)


def test_outlier_probabilities_match_those_of_all_the_draws():
    y = np.where(np.arange(POINTS) % 8, X + NOISE, 15 * NOISE)
    post = sf.fit(sf.models.line, sf.Data(X, y, 1.0), outliers=True, draws=4000, seed=0)
    assert "emulator_error" in post.diagnostics
    b, m, fraction, mean, scale = (numpy(draws)[:, None] for draws in post.samples.values())
    bad = fraction * stats.norm.pdf(y, mean, np.hypot(scale, 1))
    each = bad / (bad + (1 - fraction) * stats.norm.pdf(y, b + m * X))
    # The result averages over at least 64 of the draws.
    assert (
        abs(numpy(post.outlier_probability) - each.mean(0)) <= SIGMAS * each.std(0) / 8 + 1e-12
    ).all()


@pytest.mark.parametrize("seed", range(3))
def test_the_emulator_knows_its_own_error(seed):
    data = sf.Data(X, np.where(np.arange(POINTS) % 8, X + NOISE, 15 * NOISE), 1.0)
    with scoped(data.device, seed):
        problem = setup(sf.models.line, data, outliers=True).bayesian()
        population = explore(problem)
        stand_in = emulator(problem, population, 2000, 2000)
        errors = stand_in.likelihood(population.u) - problem.likelihood(population.u)
    assert 1 / 3 < float(errors.square().mean().sqrt()) / stand_in.error < 3
    # The shift is a bound at three of its own errors. The particles add noise of their own.
    z = (population.u[0] - population.u[0].mean(1, keepdim=True)) / population.u[0].std(
        1, keepdim=True
    )
    figures = torch.cat([z, z.sign()])
    shifts = (figures * (errors - errors.mean())).mean(1).abs()
    assert shifts.max() < stand_in.shift + SIGMAS * errors.std() / z.shape[1] ** 0.5


def with_rare_columns(points, columns, share, seed):
    """Each of the indicator `columns` is set for ten points. Returns the data and the clean fit."""
    rng = np.random.default_rng(seed)
    group = rng.permutation(points) // 10
    x = np.column_stack([rng.normal(size=points), *(group == k for k in range(columns))])
    bad = rng.random(points) < share
    y = 1 + x @ rng.normal(0, 20, columns + 1) + rng.normal(size=points)
    y = np.where(bad, rng.normal(0, 300, points), y)
    return x, y, np.linalg.lstsq(np.column_stack([np.ones(points), x])[~bad], y[~bad])[0]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("call", "points", "columns", "share"),
    [(sf.optimize, 20_000, 3, 0.15), (sf.optimize, 20_000, 1, 0.0002), (sf.fit, 3000, 30, 0.15)],
)
def test_a_parameter_that_rests_on_few_points_is_not_lost(call, points, columns, share, seed):
    x, y, clean = with_rare_columns(points, columns, share, seed)
    options = {"seed": 0, "method": "reweight", "draws": 2000} if call is sf.fit else {}
    found = call(sf.models.linear, sf.Data(x, y, 1.0), outliers=True, **options)
    # One error bar: the error of the mean of ten points is a third of that.
    np.testing.assert_allclose(floats(found.values)[: len(clean)], clean, atol=1.0)


def test_a_stranded_parameter_is_moved_onto_its_points():
    x, y, clean = with_rare_columns(5000, 2, 0.15, seed=0)
    with scoped(torch.device("cpu"), seed=0):
        problem = setup(sf.models.linear, sf.Data(x, y, 1.0), outliers=True).flat(torch.zeros(1))
        values = torch.tensor([*clean, 0.15, 0.0, 300.0]).view(1, -1, 1)

        def at(values):
            theta = torch.cat([problem.curve.internal(values[:, :4]), values[:, 4:]], 1)
            return problem.priors.unconstrain(theta)[..., 0]

        assert problem.rescued(at(values)) is None
        values[0, 2:4] += 500
        found = problem.reported(problem.rescued(at(values)).unsqueeze(-1))
    np.testing.assert_allclose(found[0, :4, 0], clean, atol=SIGMAS)
