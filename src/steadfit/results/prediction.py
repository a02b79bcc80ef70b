"""The fitted curve at new x, with its uncertainty."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from steadfit.engines.linear import linear_system
from steadfit.problem.anchoring import anchored
from steadfit.problem.curves import Curve, FunctionCurve, LinearCurve, jacobian
from steadfit.problem.objects import picked
from steadfit.problem.observations import Observations
from steadfit.results.intervals import critical, quantiles, tails

PREDICTION_DRAWS = 4000
"""With so many, the ends of a 68% band are right to 2% of a standard error."""
BLOCK_ELEMENTS = 2**17
"""Temporaries of this size stay in the cache."""
WHOLE_ELEMENTS = 2**25
"""A curve whose points cannot be split up takes fewer draws, to stay within so many values..."""
FEWEST_DRAWS = 100
"""...but no fewer than these."""


class Prediction(NamedTuple):
    value: Tensor
    lower: Tensor
    upper: Tensor


@dataclass(kw_only=True)
class Predictor:
    """The curve's parameters in its own coordinates, where nothing is lost to rounding.

    Every tensor has a leading axis of objects. The band comes from `draws`, or else from `root`.
    """

    curve: Curve
    theta: Tensor
    """(objects, parameters, 1): the best fit."""
    root: Tensor | None = None
    """(objects, parameters, k): the covariance of `theta` is root @ root.mT."""
    draws: Tensor | None = None
    """(objects, parameters, draws)."""
    scatter: Tensor | None = None
    """(objects, 1 or draws)."""
    dof: Tensor | None = None
    """(objects,): for Student's t, where the noise was estimated."""
    median: bool = False
    """Whether the value is the median over the draws, rather than the curve at `theta`."""

    def select(self, objects: Tensor) -> Self:
        return replace(picked(self, objects), curve=self.curve.select(objects))

    def away_from(self, fitted_x: Tensor, x: Tensor) -> Self:
        """The predictor to use at x, for a curve that is not `pointwise`."""
        assert isinstance(self.curve, FunctionCurve)
        if x.shape == fitted_x.shape and ((x == fitted_x) | ~x.isfinite()).all():
            return self
        return replace(self, curve=anchored(self.curve, fitted_x, self.theta, x))

    def predict(self, x: Tensor, level: float, variance: Tensor | None) -> Prediction:
        """At x (objects or 1, points, ...), as (objects, points).

        `variance` (objects or 1, points) is that of a new measurement; None is for the curve.
        """
        objects, points = len(self.theta), x.shape[1]
        whole = self._thinned(points)
        # One set of deviates for all blocks, or the band would jump between them.
        deviates = None
        if whole.draws is not None and variance is not None:
            deviates = _even_deviates(whole.draws.shape[2])
        width = whole._width()
        step = min(max(BLOCK_ELEMENTS // width, 1), points) if self.curve.pointwise else points
        group = max(BLOCK_ELEMENTS // (width * step), 1)
        band = torch.empty(3, objects, points)
        for first in range(0, objects, group):
            rows = slice(first, first + group)
            some = whole if group >= objects else whole.select(torch.arange(objects)[rows])
            for start in range(0, points, step):
                at = slice(start, start + step)
                noise = None if variance is None else _part(variance, rows, at)
                some._fill(band[:, rows, at], _part(x, rows, at), level, noise, deviates)
        return Prediction(*band)

    def _width(self) -> int:
        """Elements in the largest temporary, for one point of one object."""
        if self.draws is not None:
            return self.draws.shape[2]
        return max(self.curve.size, self.theta.shape[1])

    def _thinned(self, points: int) -> Self:
        if self.draws is None:
            return self
        most = PREDICTION_DRAWS
        if not self.curve.pointwise:
            most = min(most, max(WHOLE_ELEMENTS // points, FEWEST_DRAWS))
        every = -(-self.draws.shape[2] // most)
        scatter = None if self.scatter is None else self.scatter[:, ::every]
        return replace(self, draws=self.draws[..., ::every].contiguous(), scatter=scatter)

    def _fill(
        self, band: Tensor, x: Tensor, level: float, noise: Tensor | None, deviates: Tensor | None
    ) -> None:
        """Write the value and its bounds into `band` (3, objects, points)."""
        if noise is not None:
            noise = noise.unsqueeze(-1)
            noise = noise if self.scatter is None else noise + self.scatter[:, None].square()
        if self.draws is None:
            value, variance = self._linearised(x)
            error = (variance if noise is None else variance + noise[..., 0]).sqrt_()
            half = error.mul_(critical(level, None if self.dof is None else self.dof[:, None]))
            band[0], band[1], band[2] = value, value - half, value + half
            return
        inputs, (low, high) = self.curve.inputs(x), tails(level)
        curves = self._curves(inputs, self.draws)
        measured = None if noise is None or deviates is None else curves + noise.sqrt() * deviates
        band[0], band[1], band[2] = quantiles(curves, (0.5, low, high), overwrite=True)
        if measured is not None:
            band[1], band[2] = quantiles(measured, (low, high), overwrite=True)
        if not self.median:
            band[0] = self._curves(inputs, self.theta)[..., 0]

    def _linearised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The curve at `theta` and its variance, each (objects, points)."""
        assert self.root is not None
        if isinstance(self.curve, LinearCurve):
            # The change of basis is applied to the parameters, which are fewer than the points.
            columns = self.curve.to_basis @ torch.cat([self.theta, self.root], 2)
            both = columns.mT @ self.curve.basis(x)
            return both[:, 0], both[:, 1:].square_().sum(1)
        value, slopes = self._with_slopes(self.curve.inputs(x))
        return value, (self.root.mT @ slopes).square_().sum(1)

    def _with_slopes(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The curve, and d curve / d theta as (objects or 1, parameters, points)."""
        if isinstance(self.curve, FunctionCurve) and not self.curve.function.differentiable:
            # Only least_squares takes such a model, and only if it is linear.
            system: Any = linear_system(self.curve, Observations(torch.zeros(1, 1, 1)), inputs)
            return self._curves(inputs, self.theta)[..., 0], system.design(slice(None))
        if isinstance(self.curve, FunctionCurve) and self.curve.by_point:
            value, slopes = self.curve.with_slopes(inputs, self.theta)
            return value[..., 0].T, slopes.permute(2, 0, 1)
        with torch.enable_grad():
            leaf = self.theta.clone().requires_grad_()
            value = self.curve.evaluate(inputs, leaf)
        return value.detach()[..., 0].T, jacobian(value, leaf).permute(1, 2, 0)

    def _curves(self, inputs: Tensor, draws: Tensor) -> Tensor:
        """(objects, points, draws), in pieces if the model's temporaries are larger than that."""
        step = max(2 * BLOCK_ELEMENTS // (self.curve.size * inputs.shape[1] * len(draws)), 1)
        pieces = [self.curve.evaluate(inputs, some) for some in draws.split(step, 2)]
        return (pieces[0] if len(pieces) == 1 else torch.cat(pieces, 2)).transpose(0, 1)


def _part(values: Tensor, objects: slice, points: slice) -> Tensor:
    return values[:, points] if len(values) == 1 else values[objects, points]


def _even_deviates(count: int) -> Tensor:
    """Normal deviates at evenly spaced quantiles, in random order: smoother than random ones."""
    return torch.special.ndtri((torch.randperm(count) + 0.5) / count)
