"""Lines that fill a ten-thousandth of the range, against SciPy started at the truth."""

import math

import numpy as np
import pytest
import torch
from known import SIGMAS
from scipy import optimize
from torch.distributions import HalfNormal, Normal, Uniform

import steadfit as sf
from steadfit.engines import exploration
from steadfit.estimation import missed

X = np.linspace(4000.0, 8000.0, 4001)
WIDTH = sf.distributions.LogUniform(0.1, 500.0)


def bell(x, centre, width):
    return torch.exp(-0.5 * ((x - centre) / width) ** 2)


def line(x, level, height, centre, width):
    return level + height * bell(x, centre, width)


def by_flux(x, level, flux, centre, fwhm):
    return level + flux / fwhm * bell(x, centre, fwhm / 2.355)


def absorbed(x, norm, index, depth, centre, log_width):
    return norm * (x / 5000) ** index * torch.exp(-depth * bell(x, centre, log_width.exp()))


def doublet(x, level, height, z, width):
    return level + height * (bell(x, 5007 * (1 + z), width) + bell(x, 4959 * (1 + z), width) / 3)


def blurred(x, level, height, centre, width):
    kernel = x.new_tensor([[[0.25, 0.5, 0.25]]])
    sharp = height * bell(x, centre, width)
    return level + torch.nn.functional.conv1d(sharp.view(1, 1, -1), kernel, padding=1).flatten()


def pair(x, level, height, first, second, width):
    return level + height * (bell(x, first, width) + bell(x, second, width))


def three(x, level, h1, c1, h2, c2, h3, c3, width):
    return level + h1 * bell(x, c1, width) + h2 * bell(x, c2, width) + h3 * bell(x, c3, width)


CASES = {
    "emission": (line, (3, 6, 6123.4, 2), 1, None),
    "in tiny units": (by_flux, (3e-17, 4e-16, 7311.1, 5), 1e-17, None),
    "absorption": (absorbed, (20, -1.3, 0.6, 4567.8, 0.7), 1, None),
    "redshift": (doublet, (3, 10, 0.2345, 2), 1, {"z": 0.3, "width": 5.0}),
    "convolved": (blurred, (3, 8, 5432.1, 2), 1, None),
    "three": (three, (3, 8, 4500, -7, 5900, 12, 7700, 2), 1, None),
}


def curve(model, values):
    return model(
        torch.tensor(X, device="cpu"), *torch.tensor(values, device="cpu").double()
    ).numpy()


def observed(model, truth, error=1.0, seed=0):
    return curve(model, np.array(truth)) + error * np.random.default_rng(seed).normal(size=len(X))


def least_chi2(model, truth, y, error=1.0):
    fit = optimize.least_squares(
        lambda v: (y - curve(model, v * truth)) / error, np.ones(len(truth))
    )
    return 2 * fit.cost


@pytest.mark.parametrize("name", CASES)
def test_optimize_finds_them_from_nowhere(name, device):
    model, truth, error, start = CASES[name]
    y = observed(model, truth, error)
    best = sf.optimize(model, sf.Data(X, y, error).to(device), start=start)
    assert best.status == "ok"
    assert float(best.chi2) == pytest.approx(least_chi2(model, truth, y, error), abs=1e-3)


@pytest.mark.parametrize("kind", [True, "uniform", "offset", "no error bars", "limits", "shuffled"])
def test_under_any_noise(kind, device):
    rng, truth = np.random.default_rng(1), (3, -7, 6123.4, 3)
    x, y, errors, upper, outliers = X, observed(line, truth), 1.0, None, False
    if kind == "no error bars":
        errors = None
    elif kind == "limits":
        y, upper = np.maximum(y, -2.0), y < -2.0
    elif kind == "shuffled":
        order = rng.permutation(len(X))
        x, y = X[order], np.where(order % 9, y[order], np.nan)
    else:
        y, outliers = np.where(rng.random(len(X)) < 0.1, rng.normal(0, 40, len(X)), y), kind
    best = sf.optimize(line, sf.Data(x, y, errors, upper=upper).to(device), outliers=outliers)
    assert best.status == "ok" and best.errors["centre"] < 1
    assert abs(best.values["centre"] - truth[2]) < SIGMAS * best.errors["centre"]


@pytest.mark.parametrize("call", [sf.optimize, sf.fit])
def test_each_spectrum_of_a_catalogue_gets_its_own(call, device):
    centres = np.array([4321.0, 5555.5, 7777.7])
    y = np.stack([observed(line, (3, 9, centre, 3), seed=k) for k, centre in enumerate(centres)])
    priors = {"level": Normal(0.0, 9.0), "height": HalfNormal(30.0), "width": WIDTH}
    priors["centre"] = Uniform(4000.0, 8000.0)
    found = call(line, sf.Data(X, y, 1.0).to(device), priors=priors)
    values, errors = (numbers["centre"].cpu().numpy() for numbers in (found.values, found.errors))
    assert (errors < 1).all() and (abs(values - centres) < SIGMAS * errors).all()


def test_fit_counts_every_image_of_the_mode_and_needs_no_hunt(monkeypatch, device):
    monkeypatch.setattr(exploration, "hunt", None)
    data = sf.Data(X, observed(pair, (3, 9, 4800, 7100, 2)), 1.0).to(device)
    shared = {"level": Normal(0.0, 9.0), "height": HalfNormal(30.0)}
    anywhere = dict.fromkeys(("first", "second"), Uniform(4000.0, 8000.0))
    wide = sf.fit(pair, data, priors=shared | anywhere | {"width": Uniform(-9.0, 9.0)}, seed=0)
    near = {"first": Uniform(4790.0, 4810.0), "second": Uniform(7090.0, 7110.0)}
    one = sf.fit(pair, data, priors=shared | near | {"width": Uniform(0.0, 9.0)}, seed=0)
    # Either line may be the first. The width's two signs make up for its doubled range.
    expected = one.log_evidence + math.log(2 * (20 / 4000) ** 2)
    error = wide.log_evidence_error.hypot(one.log_evidence_error)
    assert abs(wide.log_evidence - expected) < SIGMAS * error
    for half in (wide.samples["first"] < 6000, wide.samples["width"] < 0):
        assert abs(half.double().mean() - 0.5) < SIGMAS * 0.5 / wide.ess.sqrt()


def apart(x, level, height, centre, gap, width):
    return pair(x, level, height, centre, centre + gap, width)


def two_decays(x, share, fast, slow):
    return 100 * (share * torch.exp((4000 - x) / fast) + (1 - share) * torch.exp((4000 - x) / slow))


TIMES = sf.distributions.LogUniform(2.0, 4000.0)
LINES = {"level": 3.0, "height": HalfNormal(30.0), "centre": Uniform(4e3, 8e3), "width": WIDTH}
TWINS = {
    "a gap of either sign": (
        apart,
        (3, 9, 5600, 700, 3),
        LINES | {"gap": Uniform(-1e3, 1e3)},
        lambda draws: draws["gap"] > 0,
    ),
    "a share and its complement": (
        two_decays,
        (0.6, 20, 1200),
        {"share": Uniform(0.0, 1.0), "fast": TIMES, "slow": TIMES},
        lambda draws: draws["fast"] < draws["slow"],
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_twins_that_no_swap_gives_have_equal_shares(name, device):
    model, truth, priors, is_first = TWINS[name]
    post = sf.fit(model, sf.Data(X, observed(model, truth), 1.0).to(device), priors=priors, seed=0)
    assert abs(is_first(post.samples).double().mean() - 0.5) < SIGMAS * 0.5 / post.ess.sqrt()


@pytest.mark.parametrize("seed", range(3))
def test_one_line_is_shared_between_two_equal_features(seed):
    y = observed(pair, (0, 9, 5010, 7010, 3))
    y[2970:3050] = y[970:1050]  # the same noise too
    priors = {"level": 0.0, "height": Normal(0.0, 5.0), "centre": Uniform(4e3, 8e3), "width": 3.0}
    post = sf.fit(line, sf.Data(X, y, 1.0), priors=priors, seed=seed)
    share = (post.samples["centre"] < 6000).double().mean()
    assert abs(share - 0.5) < SIGMAS * 0.5 / post.ess.sqrt()


@pytest.mark.parametrize("call", [sf.optimize, sf.fit])
def test_the_model_is_never_called_outside_its_priors(call):
    table = torch.linspace(0, 1, 101, dtype=torch.float64)

    def looked_up(x, height, fraction, centre):
        step = table[(100 * fraction).long().view(1)]
        return height * bell(x, centre, 2 + fraction + step)

    y = observed(looked_up, (9, 0.5, 6000))
    priors = {"height": HalfNormal(30.0), "fraction": Uniform(0.0, 1.0)}
    found = call(looked_up, sf.Data(X, y, 1.0), priors=priors | {"centre": Uniform(4e3, 8e3)})
    assert abs(found.values["centre"] - 6000) < 1


def test_a_broad_line_beats_the_spikes_of_the_noise():
    for seed in range(6):
        truth = (3, 1.2, 4500 + 500 * seed, 30)
        y = observed(line, truth, seed=seed)
        assert sf.optimize(line, sf.Data(X, y, 1.0)).chi2 < least_chi2(line, truth, y) + 1e-3


def test_a_catalogue_that_the_model_cannot_explain_is_not_searched_one_by_one(monkeypatch):
    calls, placed = [], missed.placed
    monkeypatch.setattr(missed, "placed", lambda *args: calls.append(1) or placed(*args))
    x = np.linspace(0, 10, 100)
    y = 50 * np.exp(-x / 3) + 4 * np.sin(3 * x) + np.random.default_rng(0).normal(size=(200, 100))
    sf.optimize(lambda x, a, rate: a * torch.exp(-rate * x), sf.Data(x, y, 1.0))
    assert len(calls) == missed.PATIENCE


def test_a_faint_line_keeps_its_share_of_the_posterior(device):
    def spike(x, centre):
        return 0.9 * bell(x, centre, 3.0)

    y = observed(spike, (6000.0,), seed=2)
    grid = np.arange(4000.125, 8000, 0.25)
    logs = np.array([-0.5 * ((y - curve(spike, [centre])) ** 2).sum() for centre in grid])
    shares = np.exp(logs - logs.max())
    expected = shares[abs(grid - grid[logs.argmax()]) < 20].sum() / shares.sum()
    post = sf.fit(
        spike, sf.Data(X, y, 1.0).to(device), priors={"centre": Uniform(4e3, 8e3)}, seed=0
    )
    found = ((post.samples["centre"] - grid[logs.argmax()]).abs() < 20).double().mean()
    assert 0.05 < expected < 0.95
    assert abs(found - expected) < SIGMAS * (expected * (1 - expected) / post.ess).sqrt()


def broken(x, level, before, after, knee):
    return level + torch.where(x < knee, before, after) * (x - knee)


def test_an_optimum_on_a_kink_is_found(device):
    x = np.sort(np.random.default_rng(0).uniform(0, 10, 25))
    start = {"level": 1.0, "before": -0.5, "after": -2.0, "knee": 5.0}
    y = 1 + np.where(x < 5, -0.5, -2) * (x - 5) + np.random.default_rng(1).normal(0, 0.5, (120, 25))
    found = sf.optimize(broken, sf.Data(x, y, 0.5).to(device), start=start)
    assert set(found.status) == {"ok"}
    knees = found.values["knee"].cpu().numpy()
    assert (abs(knees[:, None] - x).min(1) < 1e-3).sum() >= 3

    def chi2(knee, row):
        design = np.stack([np.ones(25), np.minimum(x - knee, 0), np.maximum(x - knee, 0)], 1)
        return np.linalg.lstsq(design / 0.5, row / 0.5)[1][0]

    for knee, row, reached in zip(knees, y, found.chi2.tolist(), strict=True):
        assert reached < min(chi2(knee + step, row) for step in (-1e-3, 0, 1e-3)) + 1e-2


def test_resamples_whose_optimum_is_on_a_kink_are_kept():
    rng = np.random.default_rng(0)
    x, start = np.sort(rng.uniform(0, 10, 60)), {"before": -0.5, "after": -2.0, "knee": 5.0}
    y = 1 + np.where(x < 5, -0.5, -2) * (x - 5) + rng.normal(0, 0.5, 60)
    found = sf.bootstrap(broken, sf.Data(x, y, 0.5), start=start, resamples=300, seed=0)
    on_a_point = abs(found.samples["knee"].numpy()[:, None] - x).min(1) < 1e-3
    assert on_a_point.sum() >= 3
    assert found.diagnostics["degenerate"] == 0
