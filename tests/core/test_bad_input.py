"""Each mistake gets an error that names it, and awkward models still work."""

import math
import signal

import numpy as np
import pytest
import torch
from known import assert_mean
from scipy import stats
from torch.distributions import HalfNormal, Normal, Poisson, Uniform

import steadfit as sf
from steadfit import runtime
from steadfit.models import line
from steadfit.problem.function import SlowModelWarning

X = np.linspace(0.1, 2, 8)
DATA = sf.Data(X, 3 * np.exp(-X), 0.1)
PRIORS = {"a": Uniform(1.0, 5.0), "b": Uniform(0.1, 3.0)}


def decay(x, a, b):
    return a * torch.exp(-b * x)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (decay, {"priors": {"a": PRIORS["a"]}}, "no entry for 'b'"),
        (line, {"priors": {"slop": 1.0}}, "Did you mean 'slope'"),
        (line, {"priors": {"scatter": HalfNormal(1.0)}}, "scatter=True"),
        (line, {"priors": {"slope": (0, 1)}}, "Uniform"),
        (line, {"priors": {"slope": stats.norm()}}, "torch or Pyro"),
        (line, {"priors": {"slope": Poisson(1.0)}}, "continuous"),
        (line, {"priors": {"slope": Normal(torch.zeros(3), 1.0)}}, r"shape \(3,\)"),
        (line, {"priors": {"slope": math.nan}}, "not finite"),
        (line, {"priors": {"slope": Normal(2459000.37, 0.01)}}, "float64"),
        (line, {"priors": {"slope": 1.0, "intercept": 0.0}}, "nothing to fit"),
        (line, {"priors": {"scatter": Normal(0.0, 1.0)}, "scatter": True}, "positive"),
        (line, {"priors": {"outlier_fraction": 2.0}, "outliers": True}, "between 0 and 1"),
        (line, {"outliers": "unifrom"}, "Did you mean 'uniform'"),
        (line, {"scatter": 0.3}, "True or False"),
        (line, {"method": "emcee"}, "method must be"),
        (line, {"draws": 0}, "draws"),
        (line, {"draws": 10**12}, "draws"),
        (line, {"seed": 1.5}, "seed"),
        (line, {"device": "nowhere"}, "device"),
        (sf.models.polynomial, {}, "degree"),
        ("line", {}, "must be a function"),
        (lambda x, *p: x, {}, "name each parameter"),
        (lambda x, a, b: (a * x + b)[:, None], {"priors": PRIORS}, r"shape \(8, 1\)"),
        (lambda x, a, b: (a * x + b).sum(), {"priors": PRIORS}, r"shape \(\)"),
        (lambda x, a, b: torch.log(-a * x - b), {"priors": PRIORS}, "NaN"),
        (lambda x, a, b: a * x + 1j * b, {"priors": PRIORS}, "complex"),
        (lambda x, a, b: x.no_such_method(), {"priors": PRIORS}, "AttributeError"),
        (
            lambda x, a, b: torch.tensor([a, b]).sum() * x,
            {"priors": PRIORS, "method": "hmc"},
            "stack",
        ),
        (lambda x, a, b: a * x + math.exp(a) + b, {"priors": PRIORS, "method": "nuts"}, "math.exp"),
    ],
)
def test_fit_names_the_mistake(model, options, message):
    with pytest.raises(sf.InputError, match=message):
        sf.fit(model, DATA, **options)


def with_branch(x, a, b):
    return a * torch.exp(-b * x) if a > 0 else x


def with_assignment(x, a, b):
    out = torch.zeros(len(x))
    out[:] = a * torch.exp(-b * x)
    return out


@pytest.mark.parametrize(
    "model",
    [
        lambda x, a, b: a * np.exp(-b * x),
        lambda x, a, b: [a * math.exp(-b * each) for each in x],
        with_branch,
        with_assignment,
    ],
    ids=["numpy", "math", "if", "assignment"],
)
def test_a_model_that_cannot_be_batched_runs_in_a_loop(model):
    with pytest.warns(SlowModelWarning, match="torch.where"):
        post = sf.fit(model, DATA, priors=PRIORS, seed=0)
    assert_mean(post, "b", float(sf.fit(decay, DATA, priors=PRIORS, seed=0).samples["b"].mean()))
    assert float(post.predict(1.0).value) == pytest.approx(3 / math.e, abs=0.02)


def test_a_model_is_never_broadcast_and_cannot_change_the_data():
    def normalised(x, a, b):
        x -= 1.0
        shape = torch.exp(-b * x)
        return a * shape / shape.sum()

    best = sf.optimize(normalised, DATA)
    assert float(best.values["a"]) == pytest.approx(float(DATA.y.sum()))
    assert DATA.x.tolist() == X.tolist()


def test_keyword_only_arguments_keep_their_defaults_unless_named():
    def model(x, a, *, b=1.0):
        return decay(x, a, b)

    assert list(sf.optimize(model, DATA).values) == ["a"]
    assert list(sf.optimize(model, DATA, start={"b": 2}).values) == ["a", "b"]


def test_outliers_with_a_covariance_are_refused():
    with pytest.raises(sf.InputError, match="cov"):
        sf.fit(line, sf.Data(X, X, cov=np.eye(8)), outliers=True)


def test_a_long_run_shows_progress_and_ctrl_c_stops_it(monkeypatch, request):
    # A shell's background job starts with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    bars = []
    monkeypatch.setattr(runtime, "QUIET_SECONDS", 0.0)

    def interrupted(x, a, b):
        if runtime._progress.bar is not None:
            bars.append(runtime._progress.bar)
            signal.raise_signal(signal.SIGINT)
        return decay(x, a, b)

    with pytest.raises(KeyboardInterrupt):
        sf.fit(interrupted, DATA, priors=PRIORS)
    assert len(bars) == 1
    assert runtime._progress.bar is None
    assert torch.get_default_dtype() == torch.float32


def test_a_model_that_holds_a_tensor_on_another_device_is_told_so(device):
    if device.type == "cpu":
        pytest.skip("needs --device")
    template = torch.ones(len(DATA.x), device="cpu")
    with pytest.raises(sf.InputError, match=r"to\(x.device\)"):
        sf.optimize(lambda x, a: a * template * x, DATA.to(device))


@pytest.mark.parametrize("argument", ["priors", "start"])
def test_a_value_in_another_size_of_the_datas_unit_is_refused(argument):
    units = pytest.importorskip("astropy.units")
    data = sf.Data([1, 2, 3] * units.day, [3, 5, 7] * units.Jy, 0.1)
    best = sf.optimize(sf.models.line, data, **{argument: {"intercept": 1 * units.Jy}})
    assert float(best.values["slope"]) == pytest.approx(2)
    for given in ({"intercept": 1000 * units.mJy}, {"slope": 2 * units.Jy / units.hour}):
        with pytest.raises(sf.InputError, match="but the fit works in Jy"):
            sf.optimize(sf.models.line, data, **{argument: given})
    with pytest.raises(sf.InputError, match="but the fit works in rad"):
        sf.optimize(lambda x, a, b: a * (x + b).sin(), data, **{argument: {"b": 90 * units.deg}})
