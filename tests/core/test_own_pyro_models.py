"""`ManyChainHMC` on users' Pyro models, against closed forms."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from known import BANDS, SIGMAS
from scipy import stats

import steadfit as sf


def chains_of(model):
    """Each site's draws, (steps, chains, ...), with the settings of the manual."""
    pyro.set_rng_seed(0)
    mcmc = pyro.infer.MCMC(sf.ManyChainHMC(model, chains=128), 20, 20, disable_progbar=True)
    mcmc.run()
    return {name: draws.numpy() for name, draws in mcmc.get_samples().items()}


def assert_mean(draws, expected):
    means = draws.mean(0)
    assert (abs(means.mean(0) - expected) < SIGMAS * stats.sem(means)).all()


@pytest.mark.parametrize("origin", [0.0, 3000.0])
def test_more_dimensions_than_can_be_tempered(origin):
    rng, groups = np.random.default_rng(0), 70
    x, group = origin + rng.uniform(0, 100, 5 * groups), np.arange(5 * groups) % groups
    design = np.column_stack([x, np.eye(groups)[group]])
    y = design @ np.append(0.02, rng.normal(20, 1, groups)) + rng.normal(0, 0.05, len(x))
    cov = np.linalg.inv(design.T @ design / 0.05**2 + np.eye(groups + 1) / 100**2)
    mean = cov @ design.T @ y / 0.05**2

    def model():
        weights = pyro.sample("weights", dist.Normal(0.0, 100.0).expand([groups + 1]).to_event(1))
        curve = torch.as_tensor(design) @ weights
        pyro.sample("y", dist.Normal(curve, 0.05).to_event(1), obs=torch.as_tensor(y))

    scores = (chains_of(model)["weights"] - mean) / np.sqrt(np.diag(cov))
    assert_mean(scores[..., :2], 0)
    assert_mean(scores[..., :2] ** 2, 1)
    assert_mean((scores**2).mean(2), 1)


def test_an_observed_range_that_depends_on_a_parameter():
    y = torch.tensor(stats.pareto(2.0, scale=3).rvs(30, random_state=0))

    def model():
        least = pyro.sample("least", dist.Uniform(0.0, 10.0))
        with pyro.plate("points", len(y)):
            pyro.sample("y", dist.Pareto(least, 2.0), obs=y)

    # The posterior is a power law of index 60 that ends at the least y.
    assert_mean(chains_of(model)["least"], float(y.min()) * 61 / 62)


def test_a_latent_range_that_depends_on_another_site_is_refused():
    def model():
        pyro.sample("b", dist.Uniform(0.0, pyro.sample("a", dist.Uniform(1.0, 10.0))))

    with pytest.raises(sf.InputError, match="site 'b' depends on another"):
        chains_of(model)


def test_a_float32_matrix_is_named_as_the_cause():
    design = torch.ones(3, 2, dtype=torch.float32)

    def model():
        weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        pyro.sample("y", dist.Normal(design @ weights, 1.0).to_event(1), obs=design[:, 0])

    with pytest.raises(sf.InputError, match=r"\.double\(\)"):
        chains_of(model)


def test_the_pyro_model_of_a_blackbody_agrees_with_fit():
    model, bands = sf.models.modified_blackbody, torch.as_tensor(BANDS, dtype=torch.float64)
    data = sf.Data(bands, model(bands, 50.0, 22.0, 1.8), 3.0)
    expected = sf.fit(model, data, seed=0).samples["temperature"].mean()
    assert_mean(chains_of(sf.pyro_model(model, data))["temperature"], float(expected))
