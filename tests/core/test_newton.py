"""The curvature from the Jacobian, against automatic differentiation of the whole density."""

import numpy as np
import pytest
import torch
from torch.distributions import Beta, Gamma, HalfCauchy, LogNormal, Normal, Uniform

import steadfit as sf
from steadfit.problem import newton, slopes
from steadfit.problem.build import setup
from steadfit.problem.coordinates import Flat, Folded, Fraction, Positive
from steadfit.problem.priors import PriorSet
from steadfit.problem.target import Target
from steadfit.runtime import scoped

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 5)), RNG.normal(size=(3, 40))
Y[1, 7] = np.nan


def both(model, data, starts, **options):
    with scoped(data.device, seed=0):
        problem = setup(model, data, **options).bayesian()
        u = 0.1 * torch.randn(starts, problem.dim)
        return newton.gauss_newton(problem, u, True), Target.hessian(problem, u, True), problem


@pytest.mark.parametrize("catalogue", [False, True])
@pytest.mark.parametrize("outliers", [False, True, "uniform", "offset"])
@pytest.mark.parametrize("errors", [None, 0.5, (0.4, 0.7)])
def test_it_is_exact_for_a_linear_model(errors, outliers, catalogue, device):
    y = Y if catalogue else Y[1]
    data = sf.Data(X, y, errors, upper=y < -1).to(device)
    priors = {"c2": 0.3, "c4": Normal(1.0, 2.0)}
    found, expected, _ = both(sf.models.linear, data, 3, priors=priors, outliers=outliers)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-8)


@pytest.mark.parametrize("fixed", [{}, {"outlier_fraction": 0.2}, {"scatter": 0.3}])
@pytest.mark.parametrize("outliers", [True, "uniform", "offset"])
@pytest.mark.parametrize("beta", [None, 0.07])
def test_it_is_exact_without_priors_and_along_the_bridge(beta, outliers, fixed, device):
    data = sf.Data(X[:, 0], Y[1], (0.4, 0.7), upper=Y[1] < -1, lower=Y[1] > 1).to(device)
    with scoped(data.device, seed=0):
        problem = setup(sf.models.line, data, fixed, True, outliers).flat(torch.zeros(1, 2, 4))
        problem = problem if beta is None else problem.annealed(torch.tensor([[beta]]))
        u = torch.randn(4, problem.dim)
        found, expected = newton.gauss_newton(problem, u, False), Target.hessian(problem, u, False)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-8)


@pytest.mark.parametrize("jacobian", [False, True])
def test_the_derivatives_of_every_kind_of_prior(jacobian, device):
    with scoped(torch.device(device), seed=0):
        kinds = [Flat(), Folded(), Positive(), Fraction(), Normal(1.0, 2.0), LogNormal(0.3, 0.5)]
        kinds += [Uniform(2.0, 5.0), Beta(2.0, 7.0), sf.distributions.LogUniform(0.1, 9.0)]
        priors = PriorSet(
            dict(zip("abcdefghijk", [*kinds, Gamma(2, 3), HalfCauchy(2)], strict=True))
        )
        u = 2 * torch.randn(2, priors.dim, 5)

        def density(u):
            return priors.log_prob(u) - (0 if jacobian else priors.log_jacobian(u))

        for function, found in (
            (priors.constrain, priors.derivatives(u)),
            (density, priors.prior_derivatives(u, jacobian)),
        ):
            first = torch.func.grad(lambda u, function=function: function(u).sum())
            second = torch.func.grad(lambda u, first=first: first(u).sum())
            torch.testing.assert_close(found, (first(u), second(u)))


def peak(x, level, height, centre, width):
    return level + height * torch.exp(-0.5 * ((x - centre) / width) ** 2)


def squeezed(x, level, height, centre, width):
    return peak(x.squeeze()[:, None], level, height, centre, width)[:, 0]


def normalised(x, level, height, centre, width):
    return peak(x - x.mean(), level, height, centre, width)


def integrated(x, level, height, centre, width):
    return (
        peak(x, level, height, centre, width)
        + peak(torch.linspace(0, 1, 500), 0, 1, 0, width).mean()
    )


@pytest.mark.parametrize("catalogue", [False, True])
@pytest.mark.parametrize("model", [peak, squeezed, normalised, integrated])
def test_the_gradient_of_any_model_is_exact(model, catalogue, device):
    priors = {
        "level": 0.2,
        "height": Normal(1.0, 1.0),
        "centre": Uniform(-1.0, 1.0),
        "width": LogNormal(0.0, 1.0),
    }
    x = X[:, :3].T if catalogue else X[:, 0]
    data = sf.Data(x, Y if catalogue else Y[0], 1.0).to(device)
    found, expected, problem = both(model, data, 3, priors=priors, scatter=True)
    assert problem.curve.by_point == (model is peak)
    torch.testing.assert_close(found[0], expected[0], rtol=1e-9, atol=1e-9)
    # Only the curve's own block is approximate.
    torch.testing.assert_close(found[1][:, 3], expected[1][:, 3], rtol=1e-9, atol=1e-9)


def wave(x, height, pace):
    return height * torch.sin(pace * x)


@pytest.mark.parametrize("fixed", [{}, {"pace": 1.0}, {"pace": 1.0, "height": 2.0}])
@pytest.mark.parametrize("limits", [False, True])
@pytest.mark.parametrize("errors", [None, np.linspace(0.3, 0.9, 40)])
@pytest.mark.parametrize(
    ("outliers", "beta"), [(False, None), (True, None), (True, 0.07), ("uniform", 0.5)]
)
def test_the_gradient_of_many_draws(outliers, beta, errors, limits, fixed, device):
    y = Y[[0, 2]]
    data = sf.Data(X[:, 0], y, errors, upper=limits & (y < -1), lower=limits & (y > 1)).to(device)
    priors = {"height": Normal(0.0, 2.0), "pace": Gamma(2.0, 3.0)} | fixed
    with scoped(data.device, seed=0):
        problem = setup(wave, data, priors, True, outliers).bayesian()
        problem = problem if beta is None else problem.annealed(torch.tensor([[beta], [1.0]]))
        assert slopes.applies(problem.noise, problem.rows)
        u, weight = problem.priors.sample(2, 50), torch.tensor([[0.3], [1.0]])
        found = problem.gradient(u, weight)
        with torch.enable_grad():
            density = weight * problem.log_likelihood(u.requires_grad_()) + problem.log_prior(u)
            expected = density.detach(), torch.autograd.grad(density.sum(), u)[0]
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-8)
