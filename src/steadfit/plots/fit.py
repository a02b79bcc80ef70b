"""The data, the fitted curve with its band, and the residuals."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter
from mpl_toolkits.axes_grid1 import make_axes_locatable
from torch import Tensor

from steadfit.data import Data
from steadfit.errors import InputError
from steadfit.io.fitted import fitted_values, needs_every_x
from steadfit.plots.points import Points, draw_points
from steadfit.plots.style import AS_TEXT, CURVE, PROBABILITY, axis_label
from steadfit.problem.curves import ScaledCurve
from steadfit.results.formatting import printable
from steadfit.results.intervals import ONE_SIGMA

if TYPE_CHECKING:
    from steadfit.results.base import Result

GRID_POINTS = 600
MOST_NAMED = 12
MOST_AVOIDED = 10_000  # beyond so many points, finding the legend a free place takes seconds
PLAIN_TICKS = (1, 10_000)  # in this range, 200 reads better than 2 × 10²
RIGHT_MARGIN = 0.85  # of the axis, beyond which a name goes to the left of its point


def plot_fit(
    result: "Result",
    ax: Axes | None = None,
    level: float = ONE_SIGMA,
    residuals: bool | None = None,
) -> Figure:
    """Draw a fit on `ax`, or in a new figure. With several x columns, y is drawn against the fit.

    Residuals are in units of each point's whole noise. They go below the fit if `residuals` is
    true or, by default, if the figure is new.
    """
    if result.is_catalogue:
        raise InputError("A catalogue has a fit for each object. Plot one with result[k].plot().")
    if result.data is None:
        raise InputError(
            "This result does not hold its data: those of a Dask catalogue stay on the cluster. "
            "Fit the one object again to plot it, or draw the curve from predict(x)."
        )
    if result.predictor is None or not result.data.valid.any():
        raise InputError("This result has no data and curve to plot.")
    data = result.data[result.data.valid]
    fitted = _array(fitted_values(result)[result.data.valid])
    points = _points(result, data, fitted)
    logarithmic = isinstance(result.predictor.curve, ScaledCurve)
    # Everything that can fail comes before a figure is opened.
    bands = None if data.x_has_columns else _bands(result, points.x, level, logarithmic)
    ax, below = _axes(ax, ax is None if residuals is None else residuals)
    if logarithmic:
        _use_log_axes(ax, points, fitted)
    draw_points(ax, points)
    ax.margins(0.04, 0.09)
    ax.autoscale_view()
    _draw_curve(ax, bands, level, points)
    _label(ax, below or ax, data)
    if below is not None:
        _draw_residuals(below, points, fitted, _noise(result, data, points, fitted, bands))
    if points.probability is not None:
        _mark_outliers(ax, points, data)
    return ax.figure.figure  # a subfigure's is the whole figure, and a figure's is itself


def _array(values: Tensor | None) -> Any:
    return None if values is None else values.cpu().numpy()


def _points(result: "Result", data: Data, fitted: np.ndarray) -> Points:
    yerr = data.yerr if data.cov is None else data.cov.diagonal().sqrt()
    probability = result.outlier_probability
    assert result.data is not None
    return Points(
        x=fitted if data.x_has_columns else _array(data.x),
        y=_array(data.y),
        side=_array(data.lower.int() - data.upper.int()),
        probability=None if probability is None else _array(probability[result.data.valid]),
        minus=_array(yerr if data.yerr_minus is None else data.yerr_minus),
        plus=_array(yerr if data.yerr_plus is None else data.yerr_plus),
        xerr=_array(data.xerr),
    )


def _scatter(result: "Result") -> float:
    return float((result.values | result.fixed)["scatter"]) if result.noise.scatter else 0.0


def _bands(
    result: "Result", x: np.ndarray, level: float, logarithmic: bool
) -> dict[str, np.ndarray]:
    """The curve, its band and, with scatter, the band in which true values lie, along a grid."""
    grid = (np.geomspace if logarithmic else np.linspace)(x.min(), x.max(), GRID_POINTS)
    if needs_every_x(result):  # on other x, such a function would be another function
        assert result.data is not None
        grid = _array(result.data.x[result.data.x.isfinite()])
    order = np.argsort(grid)
    parts = dict(zip(("value", "lower", "upper"), result.predict(grid, level), strict=True))
    if _scatter(result) > 0:
        _, parts["below"], parts["above"] = result.predict(grid, level, measurement=True, yerr=0.0)
    return {"x": grid[order]} | {name: _array(part)[order] for name, part in parts.items()}


def _axes(ax: Axes | None, residuals: bool) -> tuple[Axes, Axes | None]:
    if ax is None and residuals:
        _, (ax, below) = plt.subplots(
            2, sharex=True, height_ratios=(3, 1), figsize=(6.4, 5.2), layout="constrained"
        )
        return ax, below
    if ax is None:
        return plt.subplots(figsize=(6.4, 4.2), layout="constrained")[1], None
    if not residuals:
        return ax, None
    ax.tick_params(labelbottom=False)
    return ax, make_axes_locatable(ax).append_axes("bottom", "33%", pad=0.08, sharex=ax)


def _use_log_axes(ax: Axes, points: Points, fitted: np.ndarray) -> None:
    ax.set(xscale="log", yscale="log" if min(points.y.min(), fitted.min()) > 0 else "linear")
    low, high = PLAIN_TICKS
    for axis, values in ((ax.xaxis, points.x), (ax.yaxis, points.y)):
        if axis.get_scale() == "log" and low <= values.min() and values.max() <= high:
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.4)))


def _draw_curve(ax: Axes, bands: dict[str, Any] | None, level: float, points: Points) -> None:
    if bands is None:
        ends = [points.x.min(), points.x.max()]
        ax.plot(ends, ends, color=CURVE, linewidth=1.5, zorder=4)
        return
    x = bands["x"]
    ax.plot(x, bands["value"], color=CURVE, linewidth=1.5, label="fit", zorder=4)
    band: dict[str, Any] = {"color": CURVE, "alpha": 0.22, "linewidth": 0, "zorder": 1}
    ax.fill_between(x, bands["lower"], bands["upper"], label=f"{100 * level:.3g}% band", **band)
    if "below" in bands:
        dashes: dict[str, Any] = {"color": CURVE, "linewidth": 0.9, "linestyle": "--", "zorder": 4}
        ax.plot(x, bands["below"], x, bands["above"], **dashes)[0].set_label("with scatter")
    if ax.get_yscale() == "log":  # a band that nears zero would stretch the axis over many decades
        ax.set_ylim(max(ax.get_ylim()[0], points.y.min() / 10), auto=None)
    ax.legend(
        loc="best" if len(points.x) < MOST_AVOIDED else "upper left",
        frameon=False,
        fontsize="small",
    )


def _label(ax: Axes, bottom: Axes, data: Data) -> None:
    y_label = axis_label(data.y_label, data.y_unit)
    x_label = f"fitted {y_label}" if data.x_has_columns else axis_label(data.x_label, data.x_unit)
    ax.set_ylabel(y_label, **AS_TEXT)
    bottom.set_xlabel(x_label, **AS_TEXT)


def _noise(
    result: "Result", data: Data, points: Points, fitted: np.ndarray, bands: dict[str, Any] | None
) -> Any:
    """Each point's standard deviation about the curve."""
    variance = np.full(len(data), _scatter(result) ** 2)
    if points.minus is not None and points.plus is not None:
        # As in the likelihood, the side that faces the curve counts. A limit has but one noise.
        variance += np.where(fitted > points.y, points.plus, points.minus) ** 2
    if points.xerr is not None and bands is not None and np.ptp(bands["x"]) > 0:
        shift = points.xerr * np.interp(
            points.x, bands["x"], np.gradient(bands["value"], bands["x"])
        )
        variance += shift**2
        if data.rho is not None:
            variance -= 2 * _array(data.rho) * _array(data.yerr) * shift
    return np.sqrt(np.where(variance > 0, variance, np.nan))


def _draw_residuals(ax: Axes, points: Points, fitted: np.ndarray, noise: np.ndarray) -> None:
    ax.axhspan(-1, 1, color="0.9", linewidth=0, zorder=0)
    ax.axhline(0, color=CURVE, linewidth=1, zorder=1)
    draw_points(ax, Points(points.x, (points.y - fitted) / noise, points.side, points.probability))
    ax.margins(0.04, 0.25)
    ax.set_ylabel("residual / σ", **AS_TEXT)


def _mark_outliers(ax: Axes, points: Points, data: Data) -> None:
    flagged = np.flatnonzero(points.flagged).tolist()
    names = defaultdict(list)  # repeated rows share a place
    for row in flagged if len(flagged) <= MOST_NAMED else ():
        names[points.x[row], points.y[row]].append(printable(data.labels[row]))
    for place, group in names.items():
        near_edge = (ax.transScale + ax.transLimits).transform(place)[0] > RIGHT_MARGIN
        offset, side = ((-5, 4), "right") if near_edge else ((5, 4), "left")
        style = {"textcoords": "offset points", "fontsize": "small", "ha": side, **AS_TEXT}
        ax.annotate(", ".join(group), place, offset, **style)
    # An inset leaves the axis its size, so that it stays aligned with the residuals.
    bar = ax.inset_axes((1.02, 0, 0.03, 1))
    ax.figure.colorbar(
        ScalarMappable(Normalize(0, 1), PROBABILITY), bar, label="outlier probability"
    )
