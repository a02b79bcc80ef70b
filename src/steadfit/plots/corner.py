"""Each parameter's distribution, and each pair's, drawn by the corner package."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from matplotlib.layout_engine import TightLayoutEngine

from steadfit.errors import InputError, require_choice
from steadfit.plots.style import AS_TEXT, CURVE, OUTLIER
from steadfit.results.formatting import printable, with_error
from steadfit.results.intervals import ONE_SIGMA, tails

if TYPE_CHECKING:
    from steadfit.results.posterior import Posterior

MOST_PARAMETERS = 20
PANEL_INCHES, MARGIN_INCHES = 2.1, 1.3
FEWEST_BINS, MOST_BINS = 22, 40
SHOWN_QUANTILES = (0.002, 0.998)


def plot_corner(
    result: "Posterior",
    names: Sequence[str] | None = None,
    *,
    truths: Mapping[str, float] | None = None,
    figure: Figure | None = None,
) -> Figure:
    """Contours hold 68% and 95% of the draws, and dashes mark the median and the 68% interval.

    `truths` are marked by lines. `figure` is an empty one, or an earlier corner plot to draw over.
    """
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        import corner  # it imports ArviZ, which announces its next version

    names = _chosen_names(result, names, truths or {})
    samples = result.unwrapped_samples()
    draws = np.stack([samples[name].cpu().numpy() for name in names], axis=1)
    if np.isnan(draws).any():
        raise InputError(f"This object has no draws to plot: its status is {result.status!r}.")
    marked = [float(truths[name]) if truths and name in truths else None for name in names]
    if figure is None:
        figure = plt.figure(figsize=(PANEL_INCHES * len(names) + MARGIN_INCHES,) * 2, layout="none")
    # Corner places its own axes, which a layout engine from the user's style would fight.
    figure.set_layout_engine("tight")  # "none" alone would keep the old engine's restrictions
    figure.set_layout_engine("none")
    figure = corner.corner(
        draws,
        range=[_span(column, truth) for column, truth in zip(draws.T, marked, strict=True)],
        # Smoothing widens a narrow ridge, so use as little as the draws allow.
        bins=int(np.clip(len(draws) ** (1 / 3), FEWEST_BINS, MOST_BINS)),
        smooth=1.0,
        color=CURVE,
        levels=(0.68, 0.95),
        quantiles=(tails(ONE_SIGMA)[0], 0.5, tails(ONE_SIGMA)[1]),
        plot_datapoints=False,
        plot_density=False,
        fill_contours=True,
        max_n_ticks=4,
        truths=marked if truths else None,
        truth_color=OUTLIER,
        hist_kwargs={"density": True},
        fig=figure,
        quiet=True,
    )
    _label(figure, result, names)
    return figure


def _chosen_names(
    result: "Posterior", names: Sequence[str] | None, truths: Mapping[str, float]
) -> list[str]:
    if result.is_catalogue:
        raise InputError("A catalogue has a posterior for each object. Use result[k].corner().")
    names = [names] if isinstance(names, str) else list(names or result.samples)
    for name in (*names, *truths):
        require_choice("A parameter's name", name, result.samples)
    if len(names) > MOST_PARAMETERS:
        raise InputError(
            f"A corner plot of {len(names)} parameters cannot be read. Choose up to "
            f"{MOST_PARAMETERS} with names=[...]."
        )
    return names


def _span(draws: np.ndarray, truth: float | None) -> tuple[float, float]:
    """A mixture's far tails would squeeze the body of its posterior into one bin."""
    low, high = np.quantile(draws, SHOWN_QUANTILES)
    if truth is not None:
        margin = (high - low) / 20
        low, high = min(low, truth - margin), max(high, truth + margin)
    return low, high


def _label(figure: Figure, result: "Posterior", names: list[str]) -> None:
    axes = np.reshape(np.array(figure.axes[: len(names) ** 2]), (len(names), len(names)))
    for at, name in enumerate(names):
        summary = with_error(float(result.values[name]), float(result.errors[name]))
        axes[at, at].set_title(f"{printable(name)}\n{summary}", fontsize="medium", **AS_TEXT)
        axes[-1, at].set_xlabel(printable(name), **AS_TEXT)
        if at:
            axes[at, 0].set_ylabel(printable(name), **AS_TEXT)
    # Corner's fixed margins cut off long tick labels, and leave no room for two lines of title.
    TightLayoutEngine().execute(figure)
    figure.subplots_adjust(wspace=0.06, hspace=0.06)
