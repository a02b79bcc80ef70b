"""A checked call of `flag`, and what its two kinds of fit share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from steadfit.errors import InputError
from steadfit.problem.priors import Prior, checked_priors
from steadfit.problem.supports import bounds, true_support
from steadfit.waterfall.cells import Cells
from steadfit.waterfall.maps import Maps, PerCell


@dataclass(frozen=True, kw_only=True)
class Request:
    cells: Cells
    shape: tuple[int, ...]
    """Of the waterfall as it was given."""
    x: Tensor
    time: Tensor
    priors: Mapping[str, Any]
    anomaly_range: float
    form: str
    correlated: str | None
    method: str
    draws: int | None
    seed: int

    def checked_priors(self, names: tuple[str, ...]) -> dict[str, Prior]:
        if self.cells.arrays.yerr is not None and "scatter" in self.priors:
            raise InputError(
                "yerr gives the noise, so `scatter` is not fitted. Drop yerr, or priors['scatter']."
            )
        given = checked_priors(self.priors, names, self.cells.device)
        for name, top in (("scatter", math.inf), ("outlier_fraction", 1), ("extended_fraction", 1)):
            prior = given.get(name)
            if isinstance(prior, Tensor):
                inside = bool(0 < prior < top)
            else:
                low, high = (0, top) if prior is None else bounds(true_support(prior))
                inside = bool(low >= 0 and high <= top)
            if not inside:
                raise InputError(
                    f"priors[{name!r}] must lie between 0 and {top}, the ends excluded."
                )
        return given

    def described(self, probability: PerCell, fitted: PerCell, sigma: PerCell) -> dict[str, Any]:
        """The fields of a result that describe the cells."""
        return {
            "x": self.x,
            "time": self.time,
            "anomaly_range": self.anomaly_range,
            "counts": self.cells.counts.long(),
            "outlier_probability": self.cells.collect(probability).reshape(self.shape),
            "maps": Maps(self.cells, self.shape, fitted, sigma).settled(),
        }
