"""`predict` continues the fitted curve, even if the model takes something from all of x."""

import numpy as np
import pytest
import torch
from astropy import units as u
from torch.distributions import Normal

import steadfit as sf

X = np.linspace(1, 5, 40)
NEW = np.array([4.5, 0.5, 7.0])
PRIORS = {"a": Normal(0.0, 10.0), "b": Normal(0.0, 3.0)}


def in_place(x, a, b):
    middle = x.mean()
    middle -= 1
    x -= middle
    a *= 2
    return a + b * x


def branching(x, a, b):
    return a + (b if b > 0 else 2 * b) * (x - x.mean())


def masked(x, a, b):
    offset, curve = x - x.mean(), a + 0 * x
    curve[offset > 0] += b * offset[offset > 0]
    return curve


# Each with the same curve written for any x, given the x of the fit.
MODELS = {
    "centred": (
        lambda x, a, b: a + b * (x - x.mean()),
        lambda x, a, b, at: a + b * (x - at.mean()),
    ),
    "first": (lambda x, a, b: a + b * (x - x[0]), lambda x, a, b, at: a + b * (x - at[0])),
    "scaled": (
        lambda x, a, b: a + b * x / x.max(0).values,
        lambda x, a, b, at: a + b * x / at.max(),
    ),
    "normalised": (
        lambda x, a, b: a * x**b / torch.trapezoid(x**b, x),
        lambda x, a, b, at: a * x**b / np.trapezoid(at**b, at),
    ),
    "NumPy's median": (
        lambda x, a, b: a + b * (x - np.median(x.cpu())),
        lambda x, a, b, at: a + b * (x - np.median(at)),
    ),
    "length": (
        lambda x, a, b: a + b * (x - x.sum() / len(x)),
        lambda x, a, b, at: a + b * (x - at.mean()),
    ),
    "masked": (masked, lambda x, a, b, at: a + b * np.maximum(x - at.mean(), 0)),
    "in place": (in_place, lambda x, a, b, at: 2 * a + b * (x - at.mean() + 1)),
    "branching": (branching, lambda x, a, b, at: a + b * (x - at.mean())),
}


def simulated(name, x=X):
    noise = 0.05 * np.random.default_rng(0).normal(size=x.shape)
    return MODELS[name][1](x, 3.0, 0.7, x) + noise


@pytest.mark.filterwarnings("ignore:.*cannot be batched")
@pytest.mark.parametrize("name", MODELS)
def test_a_best_fit_is_continued_with_its_band(name, device):
    model, anywhere = MODELS[name]
    y = simulated(name)
    y[0] = np.nan  # The model still sees this x.
    best = sf.optimize(model, sf.Data(X, y, 0.05).to(device), start={"a": 3, "b": 1})
    values = np.array([float(value) for value in best.values.values()])
    steps = [anywhere(NEW, *values + step, X) for step in 1e-7 * np.eye(2)]
    slopes = (np.array(steps) - anywhere(NEW, *values, X)) / 1e-7
    error = np.sqrt(np.diag(slopes.T @ best.cov.cpu().numpy() @ slopes))
    curve = best.predict(NEW)
    np.testing.assert_allclose(curve.value.cpu(), anywhere(NEW, *values, X), rtol=1e-12)
    np.testing.assert_allclose((curve.upper - curve.value).cpu(), error, rtol=1e-4)


@pytest.mark.parametrize("name", ["centred", "normalised"])
def test_a_posterior_is_continued_after_loading(name, tmp_path):
    model, anywhere = MODELS[name]
    post = sf.fit(model, sf.Data(X, simulated(name), 0.05), priors=PRIORS, draws=501, seed=0)
    post.save(tmp_path / "post.fit")
    draws = zip(*(values.tolist() for values in post.samples.values()), strict=True)
    expected = np.median([anywhere(NEW, a, b, X) for a, b in draws], 0)
    loaded = sf.load(tmp_path / "post.fit", model=model)
    np.testing.assert_allclose(loaded.predict(NEW).value, expected, rtol=1e-10)


def test_each_object_keeps_its_own_centre():
    x = np.stack([X, 10 + 2 * X])
    y = np.stack([simulated("centred", row) for row in x])
    best = sf.optimize(MODELS["centred"][0], sf.Data(x, y, 0.05))
    a, b = (values.numpy()[:, None] for values in best.values.values())
    expected = a + b * (NEW - x.mean(1, keepdims=True))
    np.testing.assert_allclose(best.predict(NEW).value, expected)
    np.testing.assert_allclose(best[1].predict(NEW).value, expected[1])


def test_a_waterfall_spectrum_is_continued():
    waterfall = simulated("centred") + 0.05 * np.random.default_rng(1).normal(size=(6, len(X)))
    post = sf.flag(MODELS["centred"][0], X, waterfall, priors=PRIORS, seed=0)
    torch.testing.assert_close(post.predict(X[:5]).value, post.predict(X).value[:5])


def test_a_running_integral_takes_the_spacing_of_the_new_x():
    def integral(x, a, b):
        return a + b * torch.ones_like(x).cumsum(0) * (x[1] - x[0])

    best = sf.optimize(integral, sf.Data(X, 2 * X, 0.05))
    fine = torch.linspace(1, 5, 400, dtype=torch.float64)
    torch.testing.assert_close(best.predict(fine).value, integral(fine, *best.values.values()))


def test_a_model_with_its_own_template_names_the_cause():
    template = torch.as_tensor(X).sin()
    best = sf.optimize(lambda x, a, b: a * template + b * x, sf.Data(X, 2 * X, 0.05))
    np.testing.assert_allclose(best.predict(X).value, 2 * X)
    with pytest.raises(sf.InputError, match="array as long as the data"):
        best.predict(NEW)


@pytest.mark.filterwarnings("ignore:.*cannot be batched")
def test_a_numpy_model_that_would_be_centred_afresh_is_refused():
    def model(x, a, b):
        return np.exp(a) + b * (x - np.mean(x))

    post = sf.fit(model, sf.Data(X, simulated("centred"), 0.05), priors=PRIORS, draws=200, seed=0)
    assert abs(post.predict(X).value.numpy() - simulated("centred")).max() < 0.25
    with pytest.raises(sf.InputError, match="another curve"):
        post.predict(NEW)


def test_a_convolution_is_called_on_the_new_x():
    def smoothed(x, a, b):
        return torch.nn.functional.avg_pool1d((a + b * x**2)[None], 3, 1, 1)[0]

    best = sf.optimize(smoothed, sf.Data(X, smoothed(torch.tensor(X), 1, 2), 0.05))
    torch.testing.assert_close(best.predict(NEW).value, smoothed(torch.tensor(NEW), 1, 2))


@pytest.mark.filterwarnings("ignore:.*cannot be batched")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "shape", [lambda x: np.exp(3 * (x[0] - x)), lambda x: x - x.min(), lambda x: x / x.max()]
)
def test_a_numpy_model_that_takes_an_end_of_x_needs_that_end(shape, seed):
    x = np.sort(np.random.default_rng(seed).uniform(1, 5, 40 + seed))
    data = sf.Data(x, 1 + 2 * shape(x), 0.05)
    best = sf.least_squares(lambda x, a, b: a + b * shape(np.asarray(x)), data)
    ends = [0, 7, -1]
    np.testing.assert_allclose(best.predict(x[ends]).value, data.y[ends])
    with pytest.raises(sf.InputError, match="another curve"):
        best.predict(x[10:20])


@pytest.mark.parametrize(
    "model", [lambda x, a, b: a + b * (x - x[:1]), lambda x, a, b: torch.where(x > x.mean(), a, b)]
)
def test_a_slice_and_a_step_at_the_mean_are_continued(model):
    y = model(*(torch.as_tensor(each, dtype=torch.float64) for each in (X, 1.0, 2.0)))
    torch.testing.assert_close(sf.optimize(model, sf.Data(X, y, 0.05)).predict(X[-3:])[0], y[-3:])


def test_the_padding_of_a_catalogue_stays_out_of_a_mean():
    x = np.stack([X, np.where(X < 4, X, np.nan)])
    data = sf.Data(x, 1 + 2 * x, 0.05)
    with pytest.raises(sf.InputError, match="object 1 lacks some x"):
        sf.optimize(MODELS["centred"][0], data)
    best = sf.optimize(lambda x, a, b: a + b * (x - x[0]), data)
    assert best.values["a"].tolist() == pytest.approx([3, 3])


def test_a_waterfall_spectrum_converts_its_frequencies(tmp_path):
    waterfall = 1 + 2 * X + 0.05 * np.random.default_rng(1).normal(size=(6, len(X)))
    post = sf.flag(sf.models.line, X * u.GHz, waterfall, seed=0)
    post.save(tmp_path / "flagged.sf")
    for result in (post, sf.load(tmp_path / "flagged.sf")):
        torch.testing.assert_close(result.predict(3000 * u.MHz), post.predict(3.0))
