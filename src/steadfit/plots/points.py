"""Measurements with their error bars, and limits as arrows."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.path import Path

from steadfit.plots.style import POINT, PROBABILITY

MOST_ERROR_BARS = 5000
# A bar at the threshold and an arrow below it, in units of the marker's size.
_ARROW = Path(
    [(-0.3, 0), (0.3, 0), (0, 0), (0, -1), (-0.2, -0.68), (0, -1), (0.2, -0.68)],
    [Path.MOVETO, Path.LINETO, Path.MOVETO, Path.LINETO, Path.MOVETO, Path.LINETO, Path.LINETO],
)


@dataclass(frozen=True)
class Points:
    """One value for each valid point. `side` is -1 on an upper limit and +1 on a lower one."""

    x: np.ndarray
    y: np.ndarray
    side: np.ndarray
    probability: np.ndarray | None = None
    minus: np.ndarray | None = None
    plus: np.ndarray | None = None
    xerr: np.ndarray | None = None

    @property
    def flagged(self) -> np.ndarray:
        return np.zeros(len(self.x), bool) if self.probability is None else self.probability > 0.5


def draw_points(ax: Axes, points: Points) -> None:
    """Shaded by outlier probability. Flagged points are diamonds, so colour is not needed."""
    count = len(points.x)
    probability = np.zeros(count) if points.probability is None else points.probability
    colours = PROBABILITY(probability)
    size, alpha = _size_and_opacity(count)
    dense = count > MOST_ERROR_BARS
    detected, flagged = points.side == 0, points.flagged
    if not dense:
        _draw_error_bars(ax, points, detected, colours, alpha)
    for rows, marker in ((detected & ~flagged, "o"), (detected & flagged, "D")):
        if rows.any():
            ax.scatter(
                points.x[rows],
                points.y[rows],
                s=size if marker == "o" else max(1.3 * size, 7),
                c=colours[rows] if points.probability is not None else POINT,
                marker=marker,
                alpha=alpha if marker == "o" else 1.0,
                edgecolors=POINT if marker == "D" else "none",
                linewidths=0.5,
                rasterized=dense,
                zorder=3,
            )
    for side in (-1, 1):
        if (rows := points.side == side).any():
            _draw_arrows(ax, points.x[rows], points.y[rows], side, colours[rows], size, alpha)


def _size_and_opacity(count: int) -> tuple[float, float]:
    """Markers start to shrink at about 100 points and to fade at 200, so that a crowd has shape."""
    return float(np.clip(600 / count**0.75, 1.5, 20)), float(np.clip(14 / count**0.5, 0.35, 1))


def _draw_error_bars(
    ax: Axes, points: Points, detected: np.ndarray, colours: np.ndarray, alpha: float
) -> None:
    x, y = points.x, points.y
    bars = []
    if points.minus is not None and points.plus is not None:
        bars.append((detected, (x, y - points.minus, x, y + points.plus)))
    if points.xerr is not None:
        bars.append((points.xerr > 0, (x - points.xerr, y, x + points.xerr, y)))
    for rows, ends in bars:
        segments = list(np.stack(ends, axis=1)[rows].reshape(-1, 2, 2))
        if segments:
            lines = LineCollection(segments, colors=colours[rows], linewidths=0.9 * alpha**0.5)
            lines.set(alpha=alpha**2, zorder=2)
            ax.add_collection(lines)


def _draw_arrows(
    ax: Axes,
    x: np.ndarray,
    y: np.ndarray,
    side: int,
    colours: np.ndarray,
    size: float,
    alpha: float,
) -> None:
    arrows = ax.scatter(
        x,
        y,
        s=max(6 * size, 40),
        facecolors="none",
        edgecolors=list(colours),
        linewidths=0.9,
        alpha=alpha,
        rasterized=len(x) > MOST_ERROR_BARS,
        gid="upper limits" if side < 0 else "lower limits",
        zorder=3,
    )

    def aim(axes: Axes) -> None:
        """An axis of magnitudes is often turned over after the figure is made."""
        down = (side < 0) != axes.yaxis_inverted()
        arrows.set_paths([Path(np.asarray(_ARROW.vertices) * (1, 1 if down else -1), _ARROW.codes)])

    aim(ax)
    ax.callbacks.connect("ylim_changed", aim)
