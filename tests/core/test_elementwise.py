"""A model is broadcast only where that gives what calling it on each set of parameters does."""

import numpy as np
import pytest
import torch
from known import SIGMAS

import steadfit as sf
from steadfit.problem.curves import FunctionCurve
from steadfit.problem.function import ModelFunction
from steadfit.problem.probing import examine
from steadfit.runtime import scoped

POINTS = 128
OFFSETS = torch.linspace(0, 1, POINTS, dtype=torch.float64)


class Doubled(torch.autograd.Function):
    """Its backward knows that it is given one number."""

    @staticmethod
    def forward(ctx, value):
        return 2 * value

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad.sum()


def shifted_in_place(x, a, b):
    x -= b
    return a * x


def swallowing(x, a, b):
    try:
        total = x.sum()
    except Exception:
        total = 1.0
    return a * x / total + b


ELEMENTWISE = {
    "line": lambda x, a, b: a + b * x,
    "wings that underflow": lambda x, a, b: a * torch.exp(-0.5 * ((x - b) / 0.02) ** 2),
    "power law": lambda x, a, b: 10**a * (x / 3) ** -b,
    "power of zero": lambda x, a, b: a * (x - x) ** b + b * x,
    "broken": lambda x, a, b: torch.where(x > 2, a * x, b - x.sqrt()),
    "wave": lambda x, a, b: torch.tensor(2.0) * torch.sin(x / a + b),
}
OTHERS = {
    "normalised": lambda x, a, b: a * x**b / (x**b).sum(),
    "centred": lambda x, a, b: a + b * (x - x.mean()),
    "first point": lambda x, a, b: a + b * (x - x[0]),
    "length": lambda x, a, b: a + b * x / len(x),
    "shape": lambda x, a, b: a + b * x / x.shape[0],
    "own array": lambda x, a, b: a * x + b * OFFSETS.to(x.device),
    "running sum": lambda x, a, b: (a * x + b).cumsum(0),
    "branch": lambda x, a, b: a * x if b > 1 else b * x + a,
    "in place": shifted_in_place,
    "caught": swallowing,
    "own backward": lambda x, a, b: Doubled.apply(a) * x + b,
    "comb": lambda x, a, b: a * torch.exp(-(((x[:, None] - b * x[:9]) / 0.02) ** 2)).sum(1),
    "few lines": lambda x, a, b: torch.exp(-((x[:, None] - b * x[:3]) ** 2) / a) @ x[:3],
    "viewed lines": lambda x, a, b: (a * x[:2] / x[:, None]).view(-1)[::2] + b,
    "powers": lambda x, a, b: 10**a * (x[:, None] ** (b * x[:9])).mean(1),
    "step": lambda x, a, b: a * (x > b),
}


def examined(model, x):
    function = ModelFunction(model, ("a", "b"))
    examine(function, x, 0.5 + torch.rand(2, 4))
    return FunctionCurve(names=("a", "b"), function=function)


@pytest.mark.parametrize("name", ELEMENTWISE | OTHERS)
def test_every_model_equals_a_loop_over_its_parameters(name, device):
    model = (ELEMENTWISE | OTHERS)[name]
    with scoped(torch.device(device), seed=0):
        x, theta = 1 + 3 * torch.rand(2, POINTS), 0.5 + 2 * torch.rand(2, 2, 96)
        curve = examined(model, x[0])
        assert curve.function.elementwise == (name in ELEMENTWISE)
        for own in (x[:1], x):
            found = curve.evaluate(own, theta)
            for k in range(2):
                looped = torch.stack([model(own[k % len(own)].clone(), *t) for t in theta[k].T], 1)
                torch.testing.assert_close(found[:, k], looped, rtol=1e-12, atol=1e-300)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_slopes_from_one_backward_pass(name, device):
    with scoped(torch.device(device), seed=0):
        x, theta = 1 + 3 * torch.rand(3, 9), 1 + torch.rand(3, 2, 1)
        slopes = examined(ELEMENTWISE[name], x[0]).with_slopes(x, theta)[1]
        for k in range(3):
            each = torch.func.jacrev(ELEMENTWISE[name], (1, 2))(x[k], *theta[k, :, 0])
            torch.testing.assert_close(slopes[..., k], torch.stack(each))


@pytest.mark.parametrize("name", ["power law", "wings that underflow"])
def test_slopes_of_a_long_curve(name, device):
    with scoped(torch.device(device), seed=0):
        x, theta = 1 + 3 * torch.rand(1, 20_000), 1 + torch.rand(1, 2, 1)
        slopes = examined(ELEMENTWISE[name], x[0]).with_slopes(x, theta)[1][..., 0]
        each = torch.func.jacfwd(ELEMENTWISE[name], (1, 2))(x[0], *theta.flatten())
    torch.testing.assert_close(slopes, torch.stack(each), rtol=1e-11, atol=1e-290)


def test_only_what_enters_a_sine_is_periodic():
    with scoped(torch.device("cpu"), seed=0):
        curve = examined(lambda x, a, b: a * torch.cos(x * b.exp()), torch.rand(5))
    assert curve.function.periodic == ("b",)


def test_a_saved_fit_takes_its_model_written_another_way(tmp_path):
    x = np.linspace(0, 1, 30)
    best = sf.optimize(ELEMENTWISE["line"], sf.Data(x, 1 + 2 * x, 0.1))
    best.save(tmp_path / "line.fit")

    def stacked(x, a, b):
        return torch.stack([a, b]) @ torch.stack([torch.ones_like(x), x])

    loaded = sf.load(tmp_path / "line.fit", model=stacked)
    torch.testing.assert_close(tuple(loaded.predict(x)), tuple(best.predict(x)))


def test_scatter_about_a_curve_that_is_all_fixed():
    x = np.linspace(0, 1, 30)
    noise = np.random.default_rng(0).normal(size=30)
    fixed = {"a": 1.0, "b": 2.0}
    data = sf.Data(x, 1 + 2 * x + noise)
    best = sf.optimize(ELEMENTWISE["line"], data, priors=fixed)
    assert float(best.values["scatter"]) == pytest.approx(np.sqrt(np.mean(noise**2)))
    for result in (best, sf.fit(ELEMENTWISE["line"], data, priors=fixed, draws=500, seed=0)):
        np.testing.assert_allclose(result.predict(x).upper, 1 + 2 * x)


def test_a_model_that_keeps_a_function_of_x():
    kept, x = [], np.linspace(0, 1, 30)

    def model(x, a, b):
        kept[:] = kept or [torch.log(x + 1)]
        return a + b * kept[0]

    best = sf.optimize(model, sf.Data(x, 1 + 2 * np.log(x + 1), 0.1))
    assert float(best.values["b"]) == pytest.approx(2)


def test_limits_that_equal_the_model_exactly():
    """Before the onset both are zero, where the sign of z is a matter of its sign bit."""
    x = np.linspace(0, 10, 6000)
    y = 2 * np.clip(x - 5, 0, None) + 0.3 * np.random.default_rng(0).normal(size=len(x))
    data = sf.Data(x, y.clip(0), 0.3, upper=y < 0)
    best = sf.optimize(lambda x, a, b: a * torch.clamp(x - b, min=0), data, start={"a": 1, "b": 4})
    assert abs(best.values["b"] - 5) < SIGMAS * best.errors["b"]
