"""`flag` with a model: its posterior, its flags and its methods."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats
from torch.distributions import Normal, Uniform
from waterfall.flag_cases import assert_same_posterior, flag_toy

import steadfit as sf
from steadfit.distributions import LogUniform

toy_waterfall = sf.datasets.toy_waterfall


def on_a_grid(toy, post, form):
    """The toy's likelihood in NumPy alone, integrated on a grid. `post` only places the grid."""
    theta, sigma = (
        float(post.values[n]) + float(post.errors[n]) * np.linspace(-6, 6, 25)
        for n in ("theta", "scatter")
    )
    log_p = np.linspace(-18, -0.7, 121)[:-1] + 17.3 / 240
    x, data, gain = (t.cpu().numpy() for t in (toy.x, toy.waterfall, toy.gain))
    residual = (data - gain * (x / 100) ** -theta[:, None, None]).reshape(25, 1, 1, -1)
    good = stats.norm.logpdf(residual, 0, sigma[:, None, None]) + np.log1p(-np.exp(log_p))[:, None]
    bad = log_p[:, None] - np.log(np.ptp(data))
    terms = (np.logaddexp if form == "mixture" else np.maximum)(good, bad)
    cell = np.diff(theta)[0] / 5 * np.diff(sigma)[0] / (8 * sigma[:, None]) / 120
    log_mass = terms.sum(-1) + np.log(cell)
    mass = special.softmax(log_mass)
    means = [mass.sum((1, 2)) @ theta, mass.sum((0, 2)) @ sigma, mass.sum((0, 1)) @ log_p]
    probability = np.tensordot(mass, special.expit(bad - good), 3).reshape(data.shape)
    return special.logsumexp(log_mass), means, probability


@pytest.mark.parametrize("form", ["mixture", "threshold"])
def test_the_default_matches_quadrature(form, device):
    toy = toy_waterfall(12, 5, snr=5.5, channels=20, device=device)
    post = flag_toy(toy, form=form, draws=8000)
    evidence, means, probability = on_a_grid(toy, post, form)
    assert abs(post.log_evidence - evidence) < 4.5 * post.log_evidence_error
    theta, sigma, fraction = post.samples.values()
    for draws, mean in zip((theta, sigma, fraction.log()), means, strict=True):
        assert abs(draws.mean() - mean) < 4.5 * draws.std() / post.ess.sqrt()
    assert ((probability > 0.05) & (probability < 0.95)).any()
    # The average over 500 draws of a number between 0 and 1.
    np.testing.assert_allclose(
        post.outlier_probability.cpu(), probability, atol=4.5 * 0.5 / 500**0.5
    )


@pytest.mark.parametrize("form", ["mixture", "threshold"])
def test_the_three_methods_agree_and_recover_20_in_20(form, device):
    toy = toy_waterfall(20, 20, snr=20, device=device)
    posts = [
        flag_toy(toy, method=method, form=form, seed=seed)
        for seed, method in enumerate(["auto", "averaged", "full"])
    ]
    assert [post.method for post in posts] == ["folding", "averaged", "full"]
    for post in posts:
        assert torch.equal(post.flags, toy.anomalies)
        assert post.outlier_probability.device == post.samples["theta"].device == device
    assert_same_posterior(posts[0], posts[2])
    assert_same_posterior(posts[1], posts[2])
    figures = posts[1].diagnostics
    assert figures["one_step_ess"] < 0.02 * figures["one_step_draws"]
    assert figures["one_step_pareto_k"] > 0.7 > figures["pareto_k"]


def crowded(times, share, low, high):
    """A toy in which a `share` of the cells are raised by between `low` and `high` σ."""
    toy = toy_waterfall(times, round(share * times * 151), snr=0.0)
    sizes = np.random.default_rng(1).uniform(low, high, toy.gain.shape)
    return toy, toy.waterfall + 0.25 * toy.anomalies * torch.tensor(sizes)


CROWDS = {
    "a tenth bright": (0.1, 20, 20),
    "a tenth of every size": (0.1, 0, 40),
    "near the threshold": (0.01, 4, 7),
}


@pytest.mark.parametrize("form", ["mixture", "threshold"])
@pytest.mark.parametrize("crowd", CROWDS)
@pytest.mark.parametrize("times", [60, pytest.param(2000, marks=pytest.mark.slow)])
def test_folding_agrees_with_full_under_heavy_contamination(times, crowd, form):
    toy, data = crowded(times, *CROWDS[crowd])
    folded, full = (
        flag_toy(toy, waterfall=data, form=form, method=method, seed=seed)
        for seed, method in enumerate(["auto", "full"])
    )
    assert folded.method == "folding"
    assert_same_posterior(folded, full)
    assert (folded.outlier_probability - full.outlier_probability).abs().max() < 0.05


def test_a_fold_that_fails_its_check_is_made_again():
    toy, data = crowded(400, 0.1, 3, 9)
    post = flag_toy(
        toy, waterfall=data, yerr=0.25, priors={"theta": toy.priors["theta"]}, form="threshold"
    )
    assert post.diagnostics["folds"] > 1
    assert post.diagnostics["fold_error"] < 0.1


@pytest.mark.parametrize("snr", [9.0, 10.0, 11.0, 12.0])
def test_flags_and_a_larger_noise_are_weighed_by_their_evidence(snr):
    """With θ fixed, the two explanations of many modest anomalies can be integrated exactly."""
    toy = toy_waterfall(1, 15, snr=snr)
    post = flag_toy(toy, priors=toy.priors | {"theta": 2.55})
    residual = (toy.waterfall - toy.gain * toy.model(toy.x, 2.55)).numpy()[0]
    log_sigma, log_p = np.linspace(-3, 1, 201), np.linspace(-18, -0.7, 174)
    good = stats.norm.logpdf(residual, 0, np.exp(log_sigma)[:, None, None])
    bad = log_p[:, None] - math.log(post.anomaly_range)
    log_mass = np.logaddexp(good + np.log1p(-np.exp(log_p))[:, None], bad).sum(-1)
    evidence = special.logsumexp(log_mass) + math.log(0.02 / 8 * 0.1 / 17.3)
    assert abs(post.log_evidence - evidence) < 4.5 * post.log_evidence_error + 0.005
    quiet = special.softmax(log_mass)[log_sigma < math.log(0.45)].sum()
    assert abs((post.samples["scatter"] < 0.45).double().mean() - quiet) < 2.25 / post.ess.sqrt()


def test_one_anomaly_in_1000_times():
    toy = toy_waterfall(1000, 1, snr=20)
    post = flag_toy(toy)
    assert torch.equal(post.flags, toy.anomalies)
    (row, channel), (event,) = toy.anomalies.nonzero()[0], post.events.itertuples()
    assert (event.time, event.frequency) == (row, toy.x[channel])
    assert abs(event.snr - 20) < 4.5
    assert event.probability > 0.999


@pytest.mark.slow
def test_one_cell_in_302000_over_many_seeds():
    found, false = {10: 0, 8: 0}, 0
    for snr in found:
        for seed in range(100):
            toy = toy_waterfall(2000, 1, snr=snr, seed=1000 * snr + seed)
            flags = flag_toy(toy, seed=seed).flags
            found[snr] += int((flags & toy.anomalies).sum())
            false += int((flags & ~toy.anomalies).sum())
    print(found, false)
    assert found[10] >= 99
    assert found[8] >= 85
    assert false <= 1


@pytest.mark.slow
def test_posteriors_are_calibrated_on_waterfalls_drawn_from_the_prior():
    rng, ranks = np.random.default_rng(0), []
    toy = toy_waterfall(30, 0, channels=40)
    priors = {
        "theta": Uniform(0.0, 5.0),
        "scatter": LogUniform(0.05, 5.0),
        "outlier_fraction": LogUniform(1e-3, 0.2),
    }
    for seed in range(500):
        truth = rng.uniform(0, 5), 0.05 * 100 ** rng.random(), 1e-3 * 200 ** rng.random()
        clean = (toy.gain * toy.model(toy.x, truth[0])).numpy() + rng.normal(0, truth[1], (30, 40))
        data = np.where(rng.random((30, 40)) < truth[2], rng.uniform(-100, 4400, (30, 40)), clean)
        post = flag_toy(toy, waterfall=data, priors=priors, anomaly_range=4500.0, seed=seed)
        ranks.append(
            [
                float((d < t).double().mean())
                for d, t in zip(post.samples.values(), truth, strict=True)
            ]
        )
    for column in np.transpose(ranks):
        assert stats.kstest(column, "uniform").pvalue > 0.001


@settings(max_examples=6)
@given(power=st.integers(-30, 30), offset=st.sampled_from([0.0, 1e4]))
def test_units_change_no_flag(power, offset):
    toy, unit = toy_waterfall(20, 30, snr=6), 10.0**power
    priors = {"theta": toy.priors["theta"]}
    plain = flag_toy(toy, priors=priors)
    scaled = sf.flag(
        lambda x, theta: torch.stack([toy.model(x, theta), torch.ones_like(x)]),
        toy.x,
        (toy.waterfall + offset) * unit,
        gain=[toy.gain * unit, torch.full_like(toy.gain, offset * unit)],
        priors=priors,
        seed=0,
    )
    assert 0 < plain.flags.sum() < 30
    assert torch.equal(plain.flags, scaled.flags)
    change = scaled.log_evidence + toy.gain.numel() * math.log(unit) - plain.log_evidence
    assert abs(change) < 4.5 * math.hypot(plain.log_evidence_error, scaled.log_evidence_error)


def test_masked_and_missing_cells_are_left_out():
    toy = toy_waterfall(30, 10)
    gone = torch.tensor(np.random.default_rng(0).random((30, 151)) < 0.3)
    gone[:, 7] = gone[4] = True
    wild = toy.waterfall.where(~gone, 1e9)
    posts = [
        flag_toy(toy, waterfall=wild, mask=gone),
        flag_toy(toy, waterfall=np.ma.array(wild.numpy(), mask=gone.numpy()), seed=1),
        flag_toy(toy, waterfall=wild, gain=toy.gain.where(~gone, torch.nan), seed=2),
        flag_toy(toy, waterfall=wild.where(~gone, torch.inf), method="averaged", seed=3),
    ]
    reference = flag_toy(toy, waterfall=wild.where(~gone, torch.nan), method="full", seed=4)
    for post in posts:
        assert torch.equal(post.outlier_probability.isnan(), gone)
        assert torch.equal(post.flags, toy.anomalies & ~gone)
        assert_same_posterior(post, reference)


@pytest.mark.parametrize("shape", [(), (151,), (30, 1), (30, 151)])
@pytest.mark.parametrize("method", ["auto", "averaged"])
def test_given_errors_match_weighted_least_squares(shape, method):
    """With a tiny fixed p and a linear model, the posterior and evidence have a closed form."""
    rng = np.random.default_rng(0)
    gain, yerr = rng.uniform(1, 2, (30, 151)), rng.uniform(0.1, 1, shape)
    data = 3 * gain + yerr * rng.normal(size=gain.shape)
    priors = {"level": Normal(0.0, 100.0), "outlier_fraction": 1e-12}
    post = sf.flag(
        lambda x, level: level + 0 * x,
        range(151),
        data,
        gain=gain,
        yerr=yerr,
        priors=priors,
        method=method,
        seed=0,
    )
    weight = ((gain / yerr) ** 2).sum()
    best = (gain * data / yerr**2).sum() / weight
    evidence = stats.norm.logpdf(data, best * gain, yerr).sum() + stats.norm.logpdf(best, 0, 100)
    evidence += 0.5 * math.log(2 * math.pi / weight)
    assert list(post.values) == ["level"]
    assert abs(post.samples["level"].mean() - best) < 4.5 / math.sqrt(weight * post.ess)
    assert abs(post.log_evidence - evidence) < 4.5 * post.log_evidence_error


def sky(x, amplitude, index):
    return amplitude * (x / 100) ** -index


def rippled(x, amplitude, index, size, rate, phase):
    return sky(x, amplitude, index) + size * torch.sin(rate * x + phase)


def two_terms(x, amplitude, index, level):
    return torch.stack([sky(x, amplitude, index), level + 0 * x])


def drifting(x, time, amplitude, index, rate):
    return sky(x, amplitude, index + rate * time / 30)


SKY = {"amplitude": (3.0, LogUniform(1e-8, 1e8)), "index": (2.5, Uniform(-20.0, 20.0))}
MODELS = {
    sky: SKY,
    rippled: SKY
    | {
        "size": (0.1, Uniform(0.0, 1.0)),
        "rate": (1.3, Uniform(0.1, 2.0)),
        "phase": (2.0, Uniform(0.0, 6.28)),
    },
    two_terms: SKY | {"level": (2.0, Normal(0.0, 1e3))},
    drifting: SKY | {"rate": (0.1, Normal(0.0, 3.0))},
}


@pytest.mark.parametrize("model", MODELS)
def test_the_solution_is_found_on_a_flat_surface(model):
    """Known noise and a fixed p: far from the truth every cell is flagged, and nothing slopes."""
    toy, rng = toy_waterfall(30, 10, channels=100), np.random.default_rng(0)
    truth = {name: torch.tensor(value) for name, (value, _) in MODELS[model].items()}
    values = model(toy.x, *[toy.time[:, None]] * (model is drifting), **truth)
    gain = torch.stack([toy.gain, toy.gain.flip(0) - 110]) if model is two_terms else toy.gain
    mean = (gain * values[:, None]).sum(0) if model is two_terms else gain * values
    bad = toy.anomalies.clone()
    bad[:, 40:42] = bad[9] = True
    data = mean + 0.25 * (torch.tensor(rng.normal(size=bad.shape)) + 30 * bad)
    priors = {name: prior for name, (_, prior) in MODELS[model].items()} | {
        "outlier_fraction": 1e-3
    }
    post = sf.flag(model, toy.x, data, gain=gain, yerr=0.25, priors=priors, seed=0)
    assert torch.equal(post.flags, bad)
    for name, value in truth.items():
        assert abs(post.values[name] - value) < 4.5 * post.errors[name]


def test_a_model_of_time_gives_the_factorised_posterior():
    toy = toy_waterfall(20, 20)

    def general(x, time, theta):
        return toy.gain[time[:, 0].long()] * toy.model(x, theta)

    post = sf.flag(general, toy.x, toy.waterfall, priors=toy.priors, seed=1)
    assert torch.equal(post.flags, toy.anomalies)
    assert_same_posterior(post, flag_toy(toy))


def test_both_signs_of_a_squared_parameter_are_kept():
    toy = toy_waterfall(20, 5)
    one, both = (
        sf.flag(
            lambda x, root: toy.model(x, root**2),
            toy.x,
            toy.waterfall,
            gain=toy.gain,
            priors={"root": Uniform(low, 2.0)},
            seed=0,
        )
        for low in (0.0, -2.0)
    )
    assert abs((both.samples["root"] > 0).double().mean() - 0.5) < 4.5 * 0.5 / both.ess.sqrt()
    error = math.hypot(one.log_evidence_error, both.log_evidence_error)
    assert abs(one.log_evidence - both.log_evidence) < 4.5 * error


def test_a_spectrum_with_a_built_in_model_needs_no_priors():
    rng = np.random.default_rng(0)
    x = 2459000 + np.linspace(0, 1, 200)
    y = 5 + 3 * (x - x[0]) ** 2 + 0.1 * rng.normal(size=200)
    y[[10, 99]] += 3
    post = sf.flag(sf.models.polynomial(2), x, y, seed=0)
    assert post.flags.nonzero().flatten().tolist() == [10, 99]
    assert abs(post.values["c2"] - 3) < 4.5 * post.errors["c2"]
    band = post.predict(x[100])
    assert abs(band.value - 5 - 3 * (x[100] - x[0]) ** 2) < 4.5 * (band.upper - band.value)


@pytest.mark.parametrize("axis", ["frequency", "time"])
def test_correlated_flags_find_what_no_single_cell_shows(axis):
    shape = (8, 120) if axis == "frequency" else (120, 8)
    toy = toy_waterfall(shape[0], 0, channels=shape[1])
    run = torch.zeros(8, 120, dtype=torch.bool)
    run[3, 20:100] = True
    run = run if axis == "frequency" else run.T
    data = toy.waterfall + 0.25 * 1.2 * run
    alone, linked = (flag_toy(toy, waterfall=data, correlated=c, draws=1000) for c in (False, axis))
    assert not alone.flags.any()
    assert linked.flags[run].double().mean() > 0.8
    assert linked.flags[~run].double().mean() < 0.02
    assert sf.compare({"alone": alone, "linked": linked})["log_bayes_factor"][0] < -10


@pytest.mark.parametrize("axis", ["frequency", "time"])
@pytest.mark.parametrize("uneven", [False, True])
def test_a_chain_without_runs_is_the_independent_mixture(axis, uneven):
    toy, rng = toy_waterfall(6, 4, channels=40), np.random.default_rng(0)
    priors, options = toy.priors, {}
    if uneven:
        options = {"yerr": rng.uniform(0.2, 0.4, 40), "mask": rng.random((6, 40)) < 0.2}
        del priors["scatter"]
    alone = flag_toy(toy, priors=priors, **options)
    priors["extended_fraction"] = 1e-14
    linked = flag_toy(toy, correlated=axis, priors=priors, seed=1, **options)
    assert_same_posterior(alone, linked)
    assert torch.equal(alone.flags, linked.flags)


def dipped(x, amplitude, index, depth, centre, width):
    return sky(x, amplitude, index) - depth * torch.exp(-0.5 * ((x - centre) / width) ** 2)


def test_both_signs_of_a_width_are_kept_in_a_wide_spectrum():
    x = torch.linspace(50, 200, 600, dtype=torch.float64)
    y = dipped(x, 100, 2.5, 3, 78, 8) + 0.5 * torch.tensor(
        np.random.default_rng(0).normal(size=600)
    )
    ends = {"amplitude": (1, 1e3), "index": (0, 5), "depth": (0, 20), "centre": (55, 190)}
    priors = {name: Uniform(*map(float, pair)) for name, pair in ends.items()}
    post = sf.flag(dipped, x, y, priors=priors | {"width": Uniform(-30.0, 30.0)}, seed=0)
    assert abs((post.samples["width"] > 0).double().mean() - 0.5) < 4.5 * 0.5 / post.ess.sqrt()


@pytest.mark.parametrize("whole_band", ["an array", "a sum"])
def test_a_wide_model_may_need_every_channel(whole_band):
    toy = toy_waterfall(1, 3, channels=1024)

    def model(x, theta):
        if whole_band == "an array":
            return toy.model(x, theta) * torch.ones(1024)
        return toy.model(x, theta) * x.sum() / toy.x.sum()

    post = sf.flag(model, toy.x, toy.waterfall, gain=toy.gain, priors=toy.priors, seed=1)
    assert_same_posterior(post, flag_toy(toy))


@pytest.mark.parametrize("model", [sky, two_terms, drifting])
def test_the_map_is_scipys(model):
    toy, names = toy_waterfall(6, 9, channels=60), [*MODELS[model], "scatter", "outlier_fraction"]
    gain = torch.stack([toy.gain, toy.gain.flip(0) - 110]) if model is two_terms else toy.gain
    priors = {name: Uniform(-5.0, 5.0) for name in MODELS[model]}
    priors |= {"scatter": Uniform(0.01, 2.0), "outlier_fraction": Uniform(0.0, 0.5)}
    post = sf.flag(model, toy.x, toy.waterfall, gain=gain, priors=priors, seed=0)
    found, errors = (np.array([float(d[n]) for n in names]) for d in (post.map, post.errors))

    def misfit(steps):
        *theta, sigma, p = torch.tensor(found + errors * steps)
        values = model(toy.x, *[toy.time[:, None]] * (model is drifting), *theta)
        mean = (gain * values[:, None]).sum(0) if model is two_terms else gain * values
        good = (1 - p.item()) * stats.norm.pdf(toy.waterfall, mean, sigma)
        return -np.log(good + p.item() / post.anomaly_range).sum()

    best = optimize.minimize(misfit, np.zeros(len(names)), options={"eps": 1e-4})
    assert misfit(0) - best.fun < 0.01


@pytest.mark.parametrize(("times", "share"), [(1, 0.03), (20, 0.02), (60, 0.3)])
def test_the_probabilities_are_those_of_averaging_every_cell(times, share):
    rng, x = np.random.default_rng(times), np.linspace(1, 2, 100)
    shape = (times, len(x))
    data = 5 * x + rng.normal(size=shape) + (rng.random(shape) < share) * rng.uniform(3, 60, shape)
    priors = {"slope": torch.distributions.Normal(0.0, 10.0)}
    post = sf.flag(lambda x, slope: slope * x, x, data, priors=priors, draws=256, seed=0)
    slope, sigma, rate = (draws.view(-1, 1, 1) for draws in post.samples.values())
    each = sf.likelihoods.anomaly_probability(
        data, slope * torch.tensor(x), sigma, rate, np.ptp(data)
    )
    np.testing.assert_allclose(post.outlier_probability, each.mean(0), atol=np.exp(-9))


def test_a_transmitter_does_not_lure_the_model_from_a_faint_wide_line():
    def trough(x, level, height, centre, width):
        return level + height * torch.exp(-0.5 * ((x - centre) / width) ** 2)

    x = torch.arange(64.0, dtype=torch.float64)
    data = trough(x, 10, -2.5, 40, 5).numpy() + np.random.default_rng(0).normal(size=(60, 64))
    data[:, 12] += 300
    ranges = {"level": (0, 30), "height": (-500, 500), "centre": (0, 63), "width": (0.2, 10)}
    post = sf.flag(trough, x, data, priors={k: Uniform(*v) for k, v in ranges.items()}, seed=0)
    assert abs(post.values["centre"] - 40) < 4.5 * post.errors["centre"] < 1
    assert post.flags.all(0).nonzero().flatten().tolist() == [12]


@pytest.mark.parametrize("seed", [2, 4])
def test_a_fold_does_not_suppress_one_of_two_equal_lines(seed):
    """The data are mirrored, so each line has exactly half of the posterior."""

    def line(x, centre, height):
        return 1 + height * torch.exp(-0.5 * ((x - centre) / 0.1) ** 2)

    x, noise = np.linspace(0, 10, 150), 0.3 * np.random.default_rng(0).normal(size=(20, 75))
    half = line(torch.tensor(x[:75]), 2.5, 0.6).numpy() + noise
    priors = {"centre": Uniform(0.0, 10.0), "height": Uniform(0.0, 5.0)}
    post = sf.flag(line, x, np.hstack([half, half[:, ::-1]]), priors=priors, seed=seed)
    share = (post.samples["centre"] > 5).double().mean()
    assert abs(share - 0.5) < 5 * 0.5 / post.ess.sqrt()
