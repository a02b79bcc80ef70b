"""The result of flagging a waterfall."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from steadfit.errors import InputError
from steadfit.results.events import FlaggedCells, event_table
from steadfit.results.intervals import ONE_SIGMA
from steadfit.results.new_points import in_unit
from steadfit.results.posterior import Posterior
from steadfit.results.prediction import Prediction
from steadfit.runtime import scoped

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


@dataclass(kw_only=True, repr=False, eq=False)
class Flagged(Posterior):
    """A posterior, with a flag for each cell.

    `outlier_probability`, `flags`, `waterfall`, `fitted`, `sigma` and `residuals` have the shape of
    the input. They are Dask arrays if it was one.
    """

    x: Tensor
    time: Tensor
    anomaly_range: float
    counts: Tensor
    """The number of valid cells in each channel."""
    maps: Mapping[str, Any]
    """The arrays behind the four properties below. A large waterfall's are made on first use."""
    line_probability: Tensor | None = None
    """With no model: each channel's probability of holding interference all the time."""

    @property
    def cells_used(self) -> int:
        return int(self.counts.sum())

    @property
    def waterfall(self) -> Tensor:
        """The data, with NaN in the cells that were left out."""
        return self.maps["waterfall"]

    @property
    def fitted(self) -> Tensor:
        """The model at `map`, or the baseline."""
        return self.maps["fitted"]

    @property
    def sigma(self) -> Tensor:
        """The noise in each cell."""
        return self.maps["sigma"]

    @property
    def residuals(self) -> Tensor:
        """The data less `fitted`, in units of `sigma`."""
        return self.maps["residuals"]

    @cached_property
    def events(self) -> "DataFrame":
        """A row for each group of flagged cells that touch, the most significant first.

        `time`, `frequency`, `row`, `channel` and `snr` are those of the group's brightest cell, and
        `probability` is its highest. `total_snr` is Σ residuals / √`cells`. The last columns give
        the group's extent.
        """
        lines = torch.zeros_like(self.x) if self.line_probability is None else self.line_probability
        axes = (self.x, self.time, self.counts > 0, lines > 0.5)
        return event_table(self._flagged_cells(), *(axis.cpu().numpy() for axis in axes))

    def _flagged_cells(self) -> FlaggedCells:
        probability: Any = self.outlier_probability
        flags = probability > 0.5
        if isinstance(flags, Tensor):
            index = flags.flatten().nonzero().squeeze(1)
            columns = (index, self.residuals.flatten()[index], probability.flatten()[index])
            return FlaggedCells(*(column.cpu().numpy() for column in columns))
        import dask

        lazy = (np.flatnonzero(flags), self.residuals[flags], probability[flags])
        return FlaggedCells(*dask.compute(*lazy))

    def plot(self, inserted: Any = None) -> "Figure":  # type: ignore[override]
        """The data, the residuals and the flags, beside any `inserted` anomalies."""
        from steadfit.plots.waterfall import plot_waterfall

        return plot_waterfall(self, inserted)

    def predict(self, x: Any, level: float = ONE_SIGMA) -> Prediction:  # type: ignore[override]
        """The model's spectrum at `x`, before the gain, with the bounds of its central band."""
        if self.predictor is None:
            raise InputError(
                "predict needs a model that gives one spectrum. For the model in each cell, use "
                ".fitted, or run your function on .samples."
            )
        with scoped(self.x.device, seed=0):
            x = in_unit(x, "x", self.diagnostics.get("x_unit"))
            predictor, row = self.predictor, x.reshape(1, -1)
            if not predictor.curve.pointwise:
                predictor = predictor.away_from(self.x.unsqueeze(0), row)
            prediction = predictor.predict(row, level, None)
        return Prediction(*(values.reshape(x.shape) for values in prediction))

    def observed(self) -> dict[str, Tensor | None]:
        if math.isnan(self.log_evidence):
            raise InputError("Flags found with no model have no evidence to compare.")
        data: Any = self.waterfall
        # Sums over time tell two waterfalls apart without holding either.
        sums = data.nansum(0) if isinstance(data, Tensor) else np.asarray(np.nansum(data, 0))
        return {"y": torch.as_tensor(sums), "valid": torch.tensor(self.cells_used)}

    def _title(self) -> str:
        size = f"{len(self.time):,} times by " * (len(self.time) > 1) + f"{len(self.x):,} channels"
        left_out = len(self.time) * len(self.x) - self.cells_used
        return f"{super()._title()}: {size}" + f", {left_out:,} cells left out" * (left_out > 0)

    def _notes(self) -> list[str]:
        notes = [] if math.isnan(self.log_evidence) else self._figures()
        if not self.diagnostics.get("converged", True):
            notes.append("The baseline was still moving at the last pass: look at the residuals.")
        if not isinstance(self.outlier_probability, Tensor):
            return [*notes, "The flags are a Dask array. .events computes those that are set."]
        count = int(torch.count_nonzero(self.outlier_probability > 0.5))
        found = f"{count:,} of {self.cells_used:,} cells ({100 * count / self.cells_used:.2g}%)"
        if self.line_probability is not None and (
            lines := int((self.line_probability > 0.5).sum())
        ):
            found += f", of which {lines:,} whole channel{'s' * (lines > 1)}"
        return [*notes, f"Flagged (probability above 0.5): {found}"]
