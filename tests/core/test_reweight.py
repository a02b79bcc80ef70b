import math

import numpy as np
import pytest
import torch
from known import SIGMAS
from scipy import stats
from torch.distributions import Normal

import steadfit as sf
from steadfit.engines import weights

PRIORS = {"a": Normal(0.0, 5.0), "b": Normal(0.0, 5.0)}


def likelihood(centre, width):
    return lambda draws: sum(sf.likelihoods.gaussian(centre, v, width) for v in draws.values())


def exact(centre, width):
    """One parameter's posterior mean and width, and the evidence of both."""
    variance = 1 / (1 / 25 + 1 / width**2)
    evidence = 2 * stats.norm.logpdf(centre, 0, math.hypot(5, width))
    return variance * centre / width**2, variance**0.5, evidence


@pytest.fixture
def draws(device):
    values = np.random.default_rng(0).normal(*exact(0.0, 1.0)[:2], (2, 4000))
    return dict(zip(PRIORS, torch.tensor(values, device=device), strict=True))


@pytest.mark.parametrize(
    ("centre", "width", "moved"), [(0.3, 0.8, False), (6.0, 0.01, True), (0.0, 4.0, True)]
)
def test_weights_or_moves_give_the_closed_form(draws, device, centre, width, moved):
    result = sf.reweight(
        draws, likelihood(0.0, 1.0), likelihood(centre, width), priors=PRIORS, seed=0
    )
    mean, spread, evidence = exact(centre, width)
    assert result.moved == moved
    assert result.log_weights.device == device
    assert abs(result.mean()["a"] - mean) < SIGMAS * spread / result.ess**0.5
    assert abs(result.std()["b"] / spread - 1) < SIGMAS / result.ess**0.5
    ratio = evidence - exact(0.0, 1.0)[2]
    assert abs(result.log_evidence_ratio - ratio) < SIGMAS * result.log_evidence_ratio_error
    assert (
        abs(result.resample(seed=0)["a"].mean() - mean) < SIGMAS * spread * (2 / result.ess) ** 0.5
    )


def test_collapse_without_priors_is_an_error_unless_unchecked(draws):
    functions = likelihood(0.0, 1.0), likelihood(6.0, 0.01)
    with pytest.raises(sf.ConvergenceError, match="priors="):
        sf.reweight(draws, *functions)
    result = sf.reweight(draws, *functions, check=False)
    assert result.ess < 2
    assert result.pareto_k > 0.7


def test_equal_likelihoods_give_equal_weights_at_any_magnitude(draws):
    fast = likelihood(0.0, 1.0)
    result = sf.reweight(draws, fast, lambda values: fast(values) - 1e6)
    assert float(result.ess) == pytest.approx(4000)
    assert float(result.log_evidence_ratio) == pytest.approx(-1e6, abs=1e-6)


@pytest.mark.parametrize(
    ("full", "message"),
    [
        (lambda d: torch.stack([d["a"], d["b"]], 1), "Sum over"),
        (lambda d: d["a"].log(), "log_full is NaN"),
    ],
)
def test_bad_likelihoods_are_named(draws, full, message):
    with pytest.raises(sf.InputError, match=message):
        sf.reweight(draws, likelihood(0.0, 1.0), full)


@pytest.mark.parametrize("k", [-0.3, 0.2, 0.9])
def test_pareto_k_recovers_the_shape(k, device):
    sample = stats.genpareto.rvs(k, size=(50, 20_000), random_state=0)
    found = weights.pareto_k(torch.tensor(np.log(sample), device=device))
    shrunk = (425 * k + 5) / 435  # the estimator's weak prior, on a tail of 425 weights
    assert abs(found.mean() - shrunk) < SIGMAS * found.std() / 50**0.5


def test_systematic_resampling_gives_each_draw_its_share(device):
    log_weights = torch.tensor(np.random.default_rng(0).normal(0, 3, (1, 200)), device=device)
    counts = weights.resample(log_weights, 1000)[0].bincount(minlength=200)
    assert ((counts - 1000 * log_weights.softmax(1)).abs() < 1).all()


@pytest.mark.parametrize(
    ("points", "repeated", "largest"), [(4096, 0, 32), (4096, 2**18, 511), (4096, 2**20, 1952)]
)
def test_a_large_likelihood_gets_fewer_draws_at_a_time(points, repeated, largest):
    values, batches = torch.linspace(-2, 2, 2000, dtype=torch.float64), []

    def full(draws):
        batches.append(len(draws["a"]))
        torch.zeros(repeated)
        return (draws["a"][:, None] / 10).repeat(1, points).mean(1)

    result = sf.reweight({"a": values}, lambda draws: draws["a"].zero_(), full)
    torch.testing.assert_close(result.log_weights, (values / 10).log_softmax(0))
    assert (sum(batches), max(batches)) == (2000, largest)


@pytest.mark.parametrize(("library", "largest"), [(np, 1024), (torch, 16_384)])
def test_a_likelihood_whose_size_cannot_be_seen_gets_few_draws(library, largest):
    batches = []

    def full(draws):
        batches.append(len(draws["a"]))
        return library.tanh(library.asarray(draws["a"]))

    sf.reweight({"a": torch.linspace(-1, 1, 20_000)}, lambda draws: 0 * draws["a"], full)
    assert max(batches) == largest


def test_draws_move_to_a_wider_posterior_before_their_weights_collapse():
    fast, full = (lambda s: -(s["a"] ** 2) / 2), (lambda s: -((s["a"] / 1.7) ** 2) / 2)
    draws = {"a": stats.norm.ppf((np.arange(4000) + 0.5) / 4000)}
    result = sf.reweight(draws, fast, full, priors={"a": Normal(0.0, 1e3)}, seed=0)
    assert 0.5 < result.diagnostics["one_step_pareto_k"] < 0.7
    assert abs(result.std()["a"] / 1.7 - 1) < SIGMAS / (2 * result.ess).sqrt()
    assert abs(result.log_evidence_ratio - np.log(1.7)) < SIGMAS * result.log_evidence_ratio_error


def test_the_priors_of_a_fit_may_hold_a_fixed_value():
    priors = {"intercept": 1.0, "slope": Normal(0.0, 1.0)}
    draws = {"slope": np.random.default_rng(0).normal(size=4000)}
    moved = sf.reweight(
        draws,
        lambda s: 0 * s["slope"],
        lambda s: -50 * (s["slope"] - 4) ** 2,
        priors=priors,
        seed=0,
    )
    error = (101 * float(moved.ess)) ** -0.5
    assert float(moved.mean()["slope"]) == pytest.approx(400 / 101, abs=SIGMAS * error)
