"""Models whose autograd gradient is NaN somewhere, although their value is finite everywhere."""

import numpy as np
import pytest
import torch
from known import SIGMAS
from pyro.infer import MCMC
from scipy import optimize
from torch.distributions import Uniform

import steadfit as sf

X = np.linspace(0, 10, 101)


def overwriting(x, a, b):
    since = x - b
    since **= 1.5
    since *= a
    return torch.where(x > b, since, 0.0)


MODELS = {
    "in place": (overwriting, (2, 3.03)),
    "keyword": (lambda x, a, b: torch.where(x > b, torch.pow(x - b, exponent=a), 0), (1.5, 3.03)),
    "unused branch": (lambda x, a, b: torch.where(x > b, a * (x - b) ** 1.5, 0.0), (2, 3.03)),
    "zero over zero": (
        lambda x, a, b: a * torch.where(x > 0, (b * x).sin() / (b * x), 1),
        (5, 1.3),
    ),
    "root of zero": (lambda x, a, b: 5 * torch.exp(-((x / a) ** (1 / b))), (3, 2)),
    "summed roots": (lambda x, a, b: a * torch.exp(-(x[:, None] / b).sqrt()).sum(1), (5, 3)),
    "overflow": (lambda x, a, b: a / (1 + torch.exp(x**3 - b)), (5, 8)),
}


def simulated(name):
    """The model, the data, and SciPy's values and errors, from numerical derivatives."""
    model, truth = MODELS[name]

    def curve(x, *values):
        return model(torch.tensor(x), *torch.tensor(values, dtype=torch.float64)).numpy()

    y = curve(X, *truth) + 0.02 * np.random.default_rng(0).normal(size=len(X))
    values, cov = optimize.curve_fit(curve, X, y, truth, np.full(len(X), 0.02), True)
    return model, sf.Data(X, y, 0.02), values, np.sqrt(np.diag(cov))


@pytest.mark.parametrize("name", MODELS)
def test_the_best_fit_is_scipys(name, device):
    model, data, values, errors = simulated(name)
    naive = torch.tensor(values, requires_grad=True)
    assert torch.autograd.grad(model(data.x, *naive).sum(), naive)[0].isnan().any()

    best = sf.optimize(model, data.to(device), start={"a": 1.1 * values[0], "b": 0.9 * values[1]})
    assert (abs([float(v) for v in best.values.values()] - values) < 1e-3 * errors).all()
    # SciPy's errors leave out the curve's own second derivatives.
    np.testing.assert_allclose([float(e) for e in best.errors.values()], errors, rtol=0.01)
    assert best.predict(X).upper.isfinite().all()


def test_hmc_and_a_loaded_fit_have_the_gradient_too(tmp_path):
    model, data, values, errors = simulated("root of zero")
    priors = {"a": Uniform(1.0, 5.0), "b": Uniform(1.0, 5.0)}
    post = sf.fit(model, data, priors=priors, method="hmc", draws=2000, seed=0)
    assert abs(post.samples["a"].mean() - values[0]) < SIGMAS * errors[0] / post.ess.sqrt()

    best = sf.optimize(model, data, priors=priors)
    best.save(tmp_path / "root.fit")
    loaded = sf.load(tmp_path / "root.fit", model=model)
    torch.testing.assert_close(loaded.predict(X).upper, best.predict(X).upper)


def test_hmc_meets_the_edge_of_where_a_model_is_defined():
    x = np.linspace(1, 10, 15)
    y = 2 * np.sqrt(x - 0.8) + np.random.default_rng(11).normal(0, 0.5, 15)
    post = sf.fit(
        lambda x, a, c: a * torch.sqrt(x - c),
        sf.Data(x, y, 0.5),
        priors={"a": 2.0, "c": Uniform(-3.0, 5.0)},
        method="hmc",
        draws=4000,
        seed=0,
    )
    grid = np.linspace(-3, 1, 40_001)
    density = np.exp(-2 * ((y - 2 * np.sqrt(x - grid[:, None])) ** 2).sum(1))
    draws = post.samples["c"]
    assert (
        abs(draws.mean() - np.average(grid, weights=density)) < SIGMAS * draws.std() / post.ess**0.5
    )


def test_a_model_may_overwrite_what_autograd_keeps():
    def decay(x, a, b):
        curve = torch.exp(-b * x)
        curve *= a
        return curve

    best = sf.optimize(decay, sf.Data(X, 3 * np.exp(-0.4 * X), 0.1))
    assert [float(value) for value in best.values.values()] == pytest.approx([3, 0.4])


def test_the_pyro_model_runs_under_a_samplers_vmap():
    model, data, values, errors = simulated("root of zero")
    priors = {"a": Uniform(1.0, 5.0), "b": Uniform(1.0, 5.0)}
    kernel = sf.ManyChainHMC(sf.pyro_model(model, data, priors=priors), chains=64)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        mcmc = MCMC(kernel, 5, 10, disable_progbar=True)
        mcmc.run()
    assert abs(mcmc.get_samples()["a"][-1].mean() - values[0]) < SIGMAS * errors[0] / 64**0.5


def test_an_x_error_at_the_end_of_a_models_range_is_named():
    data = sf.Data(X, 2 * X**0.5, 0.1, xerr=0.01)
    with pytest.raises(sf.InputError, match="slope of model <lambda> at x = 0"):
        sf.optimize(lambda x, a, b: a * x**b, data, start={"a": 1, "b": 0.6})
