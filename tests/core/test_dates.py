"""With dates for x, a model gives what it gives on days since the first observation."""

import math
import re
from functools import partial

import numpy as np
import pytest
import torch
from known import SIGMAS
from scipy import special, stats
from torch.distributions import Categorical, MixtureSameFamily, Normal, Uniform, VonMises

import steadfit as sf
from steadfit.distributions import LogUniform

JD = 2459000.0


def wave(t, height, period, phase):
    return height * torch.sin(2 * math.pi * t / period + phase)


def orbit(t, height, period, epoch):
    return height * torch.sin(2 * math.pi * (t - epoch) / period)


def observed(seed, phase=1.0, points=60):
    rng = np.random.default_rng(seed)
    days = np.sort(rng.uniform(0, 30, points))
    return days, wave(torch.tensor(days), 0.3, 0.584, phase).numpy() + rng.normal(0, 0.05, points)


def wave_priors(turn=2 * math.pi):
    return {"height": Uniform(0.0, 1.0), "period": Uniform(0.55, 0.62), "phase": Uniform(0.0, turn)}


def assert_same(first, second, names):
    for name in names:
        error = float(second.errors[name])
        assert float(first.values[name]) == pytest.approx(
            float(second.values[name]), abs=error / 100
        )
        assert float(first.errors[name]) == pytest.approx(error, rel=0.01)


@pytest.mark.parametrize("origin", [59000.0, JD])
@pytest.mark.parametrize("turn", [2 * math.pi, 6.28])
def test_the_ends_of_a_whole_turn_are_no_walls(origin, turn, device):
    days, y = observed(2)
    near, far = (
        sf.optimize(wave, sf.Data(start + days, y, 0.05).to(device), priors=wave_priors(turn))
        for start in (0.0, origin)
    )
    assert_same(far, near, ["height", "period"])
    assert far.status == "ok" and 0 <= far.values["phase"] <= 2 * math.pi
    interval = far.interval(0.95)
    assert float(interval["phase"].upper - interval["phase"].lower) == pytest.approx(2 * math.pi)
    width = float(interval["period"].upper - interval["period"].lower)
    assert width == pytest.approx(2 * 1.96 * float(near.errors["period"]), rel=0.01)


def test_resamples_of_a_phase_near_zero_cross_it():
    days, y = observed(0, phase=0.0)
    data = sf.Data(days, y, 0.05)
    free = sf.bootstrap(wave, data, start={"height": 0.3, "period": 0.584, "phase": 0}, seed=0)
    bounded = sf.bootstrap(wave, data, priors=wave_priors(), seed=0)
    # Each error is good to 1 / √(2 × 2,000).
    expected = pytest.approx(float(free.errors["phase"]), rel=SIGMAS / math.sqrt(2000))
    assert float(bounded.errors["phase"]) == expected


@pytest.mark.parametrize("origin", [59000.0, JD])
def test_the_posterior_does_not_depend_on_the_origin(origin, device):
    days, y = observed(0)
    near, far = (
        sf.fit(wave, sf.Data(start + days, y, 0.05), priors=wave_priors(), seed=0, device=device)
        for start in (0.0, origin)
    )
    error = near.log_evidence_error.hypot(far.log_evidence_error)
    assert abs(far.log_evidence - near.log_evidence) < SIGMAS * error
    noise = SIGMAS * (1 / near.ess + 1 / far.ess).sqrt()
    gap = far.samples["period"].mean() - near.samples["period"].mean()
    assert abs(gap) < noise * near.errors["period"]
    # Each draw's phase is the one at zero, and with its period gives the curve at the data.
    curves = [
        wave(start + 15, *post.samples.values()) for start, post in ((0, near), (origin, far))
    ]
    assert abs(curves[0].mean() - curves[1].mean()) < noise * curves[0].std()


@pytest.mark.parametrize("seed", range(6))
def test_an_epoch_stays_near_its_start(seed):
    rng = np.random.default_rng(seed)
    t = JD + np.sort(rng.integers(0, 700, 40) + rng.normal(0, 0.05, 40))
    y = orbit(torch.tensor(t), -80, 3.52, JD + 1.3).numpy() + rng.normal(0, 5, 40)
    best = sf.optimize(
        orbit, sf.Data(t, y, 5.0), start={"height": -50, "period": 3.5, "epoch": JD + 1}
    )
    assert abs(best.values["epoch"] - JD - 1) <= 3.52 / 2 + 0.01
    assert best.errors["epoch"] < 0.03


def test_an_epoch_without_a_start_lies_among_the_data():
    days, y = observed(0)
    data = sf.Data(np.stack([59000 + days, 60000 + days]), np.stack([y, y]), 0.05)
    best = sf.optimize(orbit, data, priors={"period": Uniform(0.55, 0.62)})
    assert (abs(best.values["epoch"] - data.x.mean(1)) < 0.3).all()


def test_a_second_period_is_found_after_the_first():
    def both(t, first, a, phase_a, second, b, phase_b, level):
        return level + wave(t, a, first, phase_a) + wave(t, b, second, phase_b)

    rng = np.random.default_rng(9)
    rng.normal(size=740)
    t = np.sort(rng.uniform(0, 900, 70))
    y = both(torch.tensor(t), 4.23, 12, 1, 61.0, 7, 4, 0).numpy()
    y += 2 * np.random.default_rng(0).normal(size=70)
    priors = {"first": LogUniform(1.0, 20.0), "second": LogUniform(20.0, 500.0)}
    priors |= dict.fromkeys("ab", Uniform(0.0, 50.0)) | {"level": Uniform(-20.0, 20.0)}
    priors |= dict.fromkeys(["phase_a", "phase_b"], Uniform(0.0, 2 * math.pi))
    best = sf.optimize(both, sf.Data(t, y, 2.0), priors=priors)
    assert abs(best.values["second"] - 61) < SIGMAS * best.errors["second"] < 1


@pytest.mark.parametrize("centres", [[3.0], [2.5, -2.9]])
def test_a_von_mises_prior_covers_one_turn(centres):
    days, y = observed(7, phase=3.1, points=10)
    prior = VonMises(torch.tensor(centres), 2.0)
    if len(centres) > 1:
        prior = MixtureSameFamily(Categorical(torch.ones(2)), prior)
    priors = {"height": 0.3, "period": torch.tensor(0.584, dtype=torch.float64), "phase": prior}
    post = sf.fit(wave, sf.Data(days, y, 0.05), priors=priors, seed=0)
    grid = np.linspace(0, 2 * np.pi, 4000, endpoint=False)[:, None]
    terms = stats.norm.logpdf(y, 0.3 * np.sin(2 * np.pi * days / 0.584 + grid), 0.05).sum(1)
    density = stats.vonmises.pdf(grid, 2, centres).mean(1)
    exact = special.logsumexp(terms, b=density * 2 * np.pi / len(grid))
    assert abs(post.log_evidence - exact) < SIGMAS * post.log_evidence_error
    assert post.samples["phase"].std() < 0.2


def dip(t, level, slope, depth, centre):
    return level + slope * t - depth * torch.exp(-0.5 * ((t - centre) / 0.03) ** 2)


def dip_at(origin):
    days = np.linspace(0, 0.3, 200)
    y = dip(torch.tensor(days), 1, 0.02, 0.01, 0.06).numpy()
    y += np.random.default_rng(0).normal(0, 0.001, 200)
    start = {"level": 1 - 0.02 * origin, "slope": 0.02, "depth": 0.01, "centre": origin + 0.06}
    return sf.Data(origin + days, y, 0.001), start


@pytest.mark.parametrize("call", [sf.optimize, sf.jackknife])
def test_a_baseline_in_julian_dates_is_constrained(call, device):
    near, far = (call(dip, data.to(device), start=s) for data, s in map(dip_at, (0.0, JD)))
    assert far.status == "ok"
    assert_same(far, near, ["slope", "depth"])
    for found, expected in zip(far.interval()["slope"], near.interval()["slope"], strict=True):
        assert abs(found - expected) < near.errors["slope"] / 100


def test_a_cubic_in_angstroms_matches_the_closed_form():
    x = np.linspace(6500, 6620, 200)
    y = 1 + ((x - 6560) / 60) ** 3 + np.random.default_rng(0).normal(0, 0.05, (3, 200))
    data = sf.Data(x, y, 0.05)
    best = sf.optimize(lambda x, c0, c1, c2, c3: c0 + c1 * x + c2 * x**2 + c3 * x**3, data)
    exact = sf.least_squares(sf.models.polynomial(3), data)
    for k in range(3):
        assert_same(best[k], exact[k], exact.values)


@pytest.mark.parametrize("model", [lambda t, a, b: a * b * t, lambda t, a, b: (a + 0.3 * b) * t])
def test_two_parameters_that_do_one_job_are_still_unconstrained(model):
    assert sf.optimize(model, dip_at(JD)[0]).status == "unconstrained"


def test_a_posterior_across_the_ends_of_a_turn_is_summarised_on_the_circle(tmp_path):
    days, y = observed(0, phase=0.0)
    fixed = {"period": torch.tensor(0.584, dtype=torch.float64), "height": 0.3}
    across, within = (
        sf.fit(wave, sf.Data(days, y, 0.05), priors=fixed | {"phase": prior}, seed=0)
        for prior in (Uniform(0.0, 2 * math.pi), Uniform(-math.pi, math.pi))
    )
    draws = across.samples["phase"]
    assert 0 <= draws.min() < 0.01 and 6.27 < draws.max() < 6.2832
    across.save(tmp_path / "phase.fit")
    found, expected = (p.interval()["phase"] for p in (sf.load(tmp_path / "phase.fit"), within))
    # A quantile at 1σ has 1.5 times the error of a mean.
    noise = 1.5 * SIGMAS * within.errors["phase"] * (1 / across.ess + 1 / within.ess).sqrt()
    assert abs(across.errors["phase"] - within.errors["phase"]) < noise
    assert abs(found.upper - found.lower - expected.upper + expected.lower) < 2 * noise
    shown = re.findall(r"(?:\\pm |\{[-+])([\d.]+)", across.to_latex())
    assert shown and max(map(float, shown)) < 2 * within.errors["phase"]
    assert abs((across.values["phase"] - within.values["phase"]).sin()) < noise


def series(t, period, a, b, phase_a, phase_b):
    angles = 2 * math.pi * t[:, None] * torch.tensor([1.0, 2.0]) / period
    return torch.sin(angles + torch.stack([phase_a, phase_b])) @ torch.stack([a, b])


def nested(t, period, a, b, phase_a, phase_b):
    angle = 2 * math.pi * t / period + phase_a
    return a * angle.sin() + b * torch.sin(2 * angle + phase_b)


@pytest.mark.parametrize("model", [series, nested])
def test_harmonics_in_julian_dates(model):
    days, y = observed(3)
    y += wave(torch.tensor(days), 0.1, 0.292, 4.0).numpy()
    priors = dict.fromkeys("ab", Uniform(0.0, 1.0)) | {"period": Uniform(0.55, 0.62)}
    priors |= dict.fromkeys(["phase_a", "phase_b"], Uniform(0.0, 2 * math.pi))
    tables = [sf.Data(start + days, y, 0.05) for start in (0.0, JD)]
    assert_same(*(sf.optimize(model, data, priors=priors) for data in tables), ["period", "a", "b"])
    near, far = (sf.fit(model, data, priors=priors, draws=5000, seed=0) for data in tables)
    error = near.log_evidence_error.hypot(far.log_evidence_error)
    assert abs(far.log_evidence - near.log_evidence) < SIGMAS * error


def pair(t, a, b, period):
    return a * torch.sin(2 * math.pi * t / period) + b * torch.cos(2 * math.pi * t / period)


def two_pairs(t, a, b, period, c, d):
    angle = 4 * math.pi * (t / period % 1)
    return pair(t, a, b, period) + c * torch.cos(angle) - d * torch.sin(angle)


def near_and_far(call, model, origin=JD, device="cpu", **options):
    days, y = observed(3)
    tables = (sf.Data(start + days, y, 0.05).to(device) for start in (0.0, origin))
    return [call(model, data, **options) for data in tables]


def assert_same_band(near, far, origin=JD, rtol=0.01):
    days = np.array([3.0, 15.0, 33.0])
    expected, found = near.predict(days), far.predict(days + origin)
    width = expected.upper - expected.lower
    assert ((found.value - expected.value).abs() < rtol * width).all()
    torch.testing.assert_close(found.upper - found.lower, width, rtol=rtol, atol=0)


@pytest.mark.parametrize("origin", [300.0, JD])
@pytest.mark.parametrize("prior", [None, Normal(0.0, 1.0), Uniform(-1.0, 1.0)])
@pytest.mark.parametrize("model", [pair, two_pairs])
def test_a_sine_and_a_cosine_in_julian_dates(model, prior, origin, device):
    priors = {} if prior is None else {"a": prior, "b": prior}
    options = {"start": {"period": 0.585}, "priors": priors}
    near, far = near_and_far(sf.optimize, model, origin, device, **options)
    assert_same(far, near, ["period"])
    assert_same_band(near, far, origin)


def test_the_intervals_of_a_sine_and_a_cosine():
    near, far = near_and_far(sf.optimize, pair, start={"period": 0.585})
    found = far.interval(0.95)
    torch.testing.assert_close(found["period"], near.interval(0.95)["period"], rtol=1e-6, atol=0)
    # The phase at zero is unknown, so either coefficient may be the whole amplitude.
    days, y = observed(3)
    start = {"height": 0.3, "period": 0.584}
    height = sf.optimize(wave, sf.Data(days, y, 0.05), start=start)
    most, error = float(height.interval(0.95)["height"].upper), float(height.errors["height"])
    for name in "ab":
        assert list(map(float, found[name])) == pytest.approx([-most, most], abs=error / 4)


@pytest.mark.parametrize("model", [pair, wave])
@pytest.mark.parametrize("call", [sf.jackknife, partial(sf.bootstrap, resamples=200, seed=0)])
def test_resampling_in_julian_dates(call, model):
    near, far = near_and_far(call, model, start={"period": 0.584})
    assert_same(far, near, ["period"])
    assert_same_band(near, far)


def folded(t, height, period, phase):
    return height * torch.sin(2 * math.pi * (t / period % 1) + phase)


@pytest.mark.parametrize("model", [pair, folded])
def test_the_posterior_of_a_pair_and_of_a_folded_phase(model):
    priors = wave_priors()
    if model is pair:
        priors = {"a": Normal(0.0, 1.0), "b": Normal(0.0, 1.0), "period": priors["period"]}
    near, far = near_and_far(sf.fit, model, priors=priors, seed=0)
    error = near.log_evidence_error.hypot(far.log_evidence_error)
    assert abs(far.log_evidence - near.log_evidence) < SIGMAS * error
    noise = (1 / near.ess + 1 / far.ess).sqrt() * near.samples["period"].std()
    assert abs(far.samples["period"].mean() - near.samples["period"].mean()) < SIGMAS * noise
    days, y = observed(3)
    assert (far.predict(JD + days).value.numpy() - y).std() < 0.06


@pytest.mark.parametrize(
    ("model", "priors"),
    [
        (pair, {"a": Uniform(0.0, 1.0), "b": Uniform(0.0, 1.0)}),
        (pair, {"a": Uniform(-0.25, 0.25), "b": Uniform(-0.25, 0.25)}),
        (wave, {"phase": VonMises(0.0, 0.1)}),
    ],
)
def test_a_prior_on_the_phase_at_a_distant_zero_is_refused(model, priors):
    days, y = observed(3)
    data = sf.Data(JD + days, y, 0.05)
    with pytest.raises(sf.InputError, match="Subtract an epoch"):
        sf.optimize(model, data, priors=priors, start={"period": 0.584})
    assert sf.optimize(model, data, priors=priors | {"period": 0.584}).chi2.isfinite()


def test_a_catalogue_of_sines_and_cosines_with_their_own_dates():
    days, y = (np.stack(each) for each in zip(*map(observed, range(3)), strict=True))
    origins = np.array([[0.0], [JD + 500], [59000.0]])
    near, far = (
        sf.optimize(pair, sf.Data(days + start, y, 0.05), start={"period": 0.585})
        for start in (0.0, origins)
    )
    for index in range(3):
        assert_same(far[index], near[index], ["period"])
        assert_same_band(near[index], far[index], origins[index, 0])
    found, expected = (best.interval()["period"] for best in (far, near))
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)


def with_trend(t, a, b, period, slope):
    return pair(t, a, b, period) + slope * (t - t.mean())


def with_products(t, a, b, period, c, d):
    sine, cosine = pair(t, 1.0, 0.0, period), pair(t, 0.0, 1.0, period)
    return a * sine + b * cosine + c * 2 * sine * cosine + d * (cosine**2 - sine**2)


@pytest.mark.parametrize("model", [with_trend, with_products])
def test_pairs_beside_a_trend_and_in_products(model):
    near, far = near_and_far(sf.optimize, model, start={"period": 0.585})
    assert_same(far, near, ["period"])
    assert_same_band(near, far)


def test_a_harmonic_that_shares_the_coefficients_is_refused():
    def model(t, a, b, period, h, k):
        return pair(t, a, b, period) + pair(t, a * k - b * h, a * h + b * k, period / 2)

    with pytest.raises(sf.InputError, match="Subtract an epoch"):
        near_and_far(sf.optimize, model, start={"period": 0.585})
    # With no other way to turn it, a phase of zero at x = 0 merely pins the period down.
    days = 1000 + np.linspace(0, 3, 60)
    data = sf.Data(days, pair(torch.tensor(days), 0.3, 0.0, 0.584), 0.05)
    best = sf.optimize(pair, data, priors={"b": 0.0}, start={"period": 0.58401})
    assert float(best.values["period"]) == pytest.approx(0.584, abs=1e-8)
