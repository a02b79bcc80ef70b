"""What the figures draw, read back from their artists."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from astropy import units as u
from numpy.testing import assert_allclose

import steadfit as sf
from steadfit.plots.corner import plot_corner
from steadfit.plots.style import PROBABILITY


@pytest.fixture(autouse=True)
def style_is_left_alone():
    before = dict(plt.rcParams)
    yield
    plt.close("all")
    assert dict(plt.rcParams) | {"backend": None} == before | {"backend": None}


@pytest.fixture(scope="module")
def posterior():
    return sf.fit(sf.models.line, sf.datasets.hogg2010(), outliers=True, draws=2000, seed=0)


def markers(ax):
    return [item for item in ax.collections if type(item).__name__ == "PathCollection"]


def test_outliers_are_shaded_shaped_and_named(posterior):
    ax = posterior.plot().axes[0]
    good, bad = markers(ax)
    assert bad.get_offsets().tolist() == [[244, 401], [47, 583], [287, 402]]
    probability = posterior.outlier_probability[~posterior.flags].numpy()
    assert_allclose(good.get_facecolors(), PROBABILITY(probability))
    assert [text.get_text() for text in ax.texts] == ["2", "3", "4"]


def test_curve_band_and_residuals_are_those_of_least_squares():
    data = sf.datasets.hogg2010()[4:]
    x, y, sigma = data.x.numpy(), data.y.numpy(), data.yerr.numpy()
    line, cov = np.polyfit(x, y, 1, w=1 / sigma, cov="unscaled")
    ax, below = sf.least_squares(sf.models.line, data).plot(level=0.95).axes
    grid, curve = ax.lines[0].get_data()
    assert_allclose(curve, np.polyval(line, grid))
    along, edge = ax.collections[-1].get_paths()[0].vertices.T
    width = np.sqrt(cov[0, 0] * along**2 + 2 * cov[0, 1] * along + cov[1, 1])
    assert_allclose(abs(edge - np.polyval(line, along)), 1.959964 * width, rtol=1e-6)
    assert_allclose(markers(below)[0].get_offsets()[:, 1], (y - np.polyval(line, x)) / sigma)


def test_arrows_point_to_the_allowed_side_even_on_an_inverted_axis():
    x = np.arange(1.0, 7)
    data = sf.Data(x, [2, 2, 3, np.nan, 5, 5], 0.3, upper=x == 1, lower=x == 6)
    _, ax = plt.subplots()
    assert sf.optimize(sf.models.line, data).plot(ax) is ax.figure and ax.figure.axes == [ax]
    arrows = {item.get_gid(): item for item in markers(ax)}
    assert arrows["upper limits"].get_offsets().tolist() == [[1, 2]]
    assert arrows[None].get_offsets()[:, 0].tolist() == [2, 3, 5]

    def directions():
        sides = ("upper limits", "lower limits")
        return [np.sign(arrows[side].get_paths()[0].vertices[:, 1].sum()) for side in sides]

    assert directions() == [-1, 1]
    ax.invert_yaxis()
    assert directions() == [1, -1]


def test_labels_have_units_and_stay_text():
    x = np.geomspace(1, 100, 8)
    data = sf.Data(x * u.GHz, x**-0.7 * u.Jy, 10 * u.mJy, x_label=r"$\bad{$", y_label="flux")
    figure = sf.optimize(sf.models.power_law, data).plot()
    figure.canvas.draw()
    ax, below = figure.axes
    assert (below.get_xlabel(), ax.get_ylabel()) == (r"$\bad{$ [GHz]", "flux [Jy]")
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")


def test_a_model_that_sums_over_x_is_drawn_at_the_data():
    x = np.arange(1.0, 9)
    data = sf.Data(x, np.where(x == 3, np.nan, 2 * x.cumsum()), 1.0)
    result = sf.least_squares(lambda x, rate: rate * torch.cumsum(x, 0), data)
    ax, below = result.plot().axes
    assert_allclose(ax.lines[0].get_ydata(), 2 * x.cumsum())  # the x without a y still counts
    assert_allclose(markers(below)[0].get_offsets()[:, 1], 0, atol=1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {"yerr": None},
        {"yerr": (0.2, 0.4)},
        {"xerr": 0.1, "rho": 0.3},
        {"yerr": None, "cov": 0.1 * np.eye(12) + 0.05},
        {"x": np.stack([np.arange(12), np.arange(12) % 3], 1)},
    ],
    ids=["no errors", "split", "both axes", "covariance", "two predictors"],
)
def test_every_kind_of_data_has_residuals_of_order_one(options):
    y = np.arange(12) + 0.3 * np.random.default_rng(0).normal(size=12)
    data = sf.Data(**{"x": np.arange(12), "y": y, "yerr": 0.3, **options})
    _, ax = plt.subplots()
    below = sf.optimize(sf.models.linear, data).plot(ax, residuals=True).axes[1]
    assert 0.3 < markers(below)[0].get_offsets()[:, 1].std() < 1.5


def test_a_catalogue_is_plotted_an_object_at_a_time():
    result = sf.least_squares(sf.models.line, sf.Data([1, 2, 3], [[1, 2, 3], [2, 4, 6]], 1.0))
    with pytest.raises(sf.InputError, match=r"result\[k\]"):
        result.plot()
    assert_allclose(result[1].plot().axes[0].lines[0].get_ydata()[[0, -1]], [2, 6])


def test_corner_shows_the_chosen_parameters(posterior):
    figure = plot_corner(posterior, ["slope", "outlier_scale"], truths={"slope": 1.0})
    slope, _, pair, _ = figure.axes
    assert (pair.get_xlabel(), pair.get_ylabel()) == ("slope", "outlier_scale")
    assert slope.get_title().startswith("slope\n2.2") and slope.get_xlim()[0] < 1
    assert len(posterior.corner(["slope"]).axes) == 1
    with pytest.raises(sf.InputError, match="Did you mean 'slope'"):
        posterior.corner(["slop"])


@pytest.mark.filterwarnings("error::UserWarning")
def test_corner_ignores_a_layout_engine_in_the_users_style():
    post = sf.fit(sf.models.line, sf.datasets.hogg2010(), draws=2000, seed=0)
    with plt.rc_context({"figure.constrained_layout.use": True}):
        for figure in (None, plt.figure()):
            drawn = post.corner(figure=figure)
            drawn.canvas.draw()
            assert drawn.subplotpars.wspace == 0.06


def test_an_object_that_was_not_fitted_has_no_corner_plot():
    data = sf.Data([1, 2, 3], [[1, 2, 3], [np.nan] * 3], 1.0)
    with pytest.raises(sf.InputError, match="status is 'no data'"):
        sf.fit(sf.models.line, data, draws=500, seed=0)[1].corner()
    assert not plt.get_fignums()


def test_a_residual_is_in_units_of_the_error_that_faces_the_curve():
    data = sf.Data([0.0, 1.0, 2.0], [-3.0, 0.4, 0.0], (0.2, 3.0))
    best = sf.optimize(sf.models.line, data, priors={"slope": 0.0})
    residuals = data.y.numpy() - float(best.values["intercept"])
    drawn = markers(best.plot(residuals=True).axes[1])[0].get_offsets()[:, 1]
    assert_allclose(drawn, residuals / np.where(residuals < 0, 3.0, 0.2))
