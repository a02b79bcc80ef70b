"""A model in the coordinates that suit one data set.

A polynomial in Julian dates cannot be evaluated from its printed coefficients, and a power law's
amplitude at x = 1 may lie decades from the data. So built-in models are fitted, given default
priors and evaluated in coordinates centred on the data, and converted only for the user.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, HalfNormal, LogNormal, Normal

from steadfit import models
from steadfit.errors import InputError
from steadfit.problem.autograd import derivative
from steadfit.problem.function import ModelFunction
from steadfit.problem.objects import picked
from steadfit.problem.target import CACHE_ELEMENTS

PRIOR_WIDTH = 10.0
"""Default priors are this many times wider than the data."""


@dataclass(kw_only=True)
class Curve:
    """Parameters `theta` are (objects, parameters, draws); x has a leading axis of objects or 1."""

    names: tuple[str, ...]

    @property
    def pointwise(self) -> bool:
        """Whether the value at one x depends on that x alone."""
        return True

    @property
    def size(self) -> int:
        """The largest temporary of `evaluate`, in elements for each element of its output."""
        return 1

    def inputs(self, x: Tensor) -> Tensor:
        """What `evaluate` needs of x, computed once: (objects or 1, points, ...)."""
        return x

    def evaluate(self, inputs: Tensor, theta: Tensor) -> Tensor:
        """The model, (points, objects, draws)."""
        raise NotImplementedError

    def public(self, theta: Tensor) -> Tensor:
        """The parameters as the user knows them."""
        return theta

    def public_slopes(self, theta: Tensor) -> Tensor:
        """d public / d theta for one draw, (objects or 1, parameters, parameters)."""
        return torch.eye(len(self.names)).unsqueeze(0)

    def default_priors(self, centre: Tensor, spread: Tensor) -> dict[str, Distribution]:
        """Weak priors on `theta`, for y with that centre and spread."""
        return {}

    def select(self, objects: Tensor) -> Self:
        return picked(self, objects)

    def affine(self, theta: Tensor, row: int) -> tuple[Tensor, Tensor]:
        """The shift and scale from a row of `theta` to its public value, given the later rows."""
        alone = torch.arange(theta.shape[1], device=theta.device).unsqueeze(1) == row
        shift = self.public(theta.masked_fill(alone, 0.0))[:, row]
        return shift, self._scale(theta, row)

    def _scale(self, theta: Tensor, row: int) -> Tensor:
        return torch.ones_like(theta[:, row])

    def internal(self, values: Tensor) -> Tensor:
        """The inverse of `public`."""
        theta = values.clone()
        for row in reversed(range(len(self.names))):
            shift, scale = self.affine(theta, row)
            theta[:, row] = (values[:, row] - shift) / scale
        return theta


@dataclass(kw_only=True)
class FunctionCurve(Curve):
    """A user's function, in its own parameters."""

    function: ModelFunction

    @property
    def pointwise(self) -> bool:
        return self.function.pointwise

    @property
    def size(self) -> int:
        return self.function.size

    def evaluate(self, inputs: Tensor, theta: Tensor) -> Tensor:
        objects, _, draws = theta.shape
        if self.function.elementwise and inputs.ndim == 2:
            each = theta.transpose(0, 1).contiguous().unbind()
            curve = self.function.broadcast(_by_point(inputs), each)
            full = curve.shape[1:] == (objects, draws)  # Not so if every parameter is fixed.
            return curve if full else curve.expand(-1, objects, draws).contiguous()
        values = theta.transpose(0, 1).flatten(1)
        if len(inputs) == 1:
            output = self.function((inputs[0],), values)
        else:
            output = self.function((inputs.repeat_interleave(draws, 0),), values, paired=True)
        return output.T.contiguous().view(-1, objects, draws)

    @property
    def by_point(self) -> bool:
        """Whether `with_slopes` applies."""
        function = self.function
        return function.by_point or (
            function.elementwise and len(function.constants) < len(self.names)
        )

    def with_slopes(self, inputs: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
        """One draw's curve (points, objects, 1) and its slopes (parameters, points, objects).

        With a copy of the parameters for each point, one backward pass gives them all.
        """
        copies = theta.permute(1, 2, 0).contiguous().expand(-1, inputs.shape[1], -1)
        with torch.enable_grad():
            if self.function.elementwise:
                leaves = [copy.requires_grad_() for copy in copies.detach().unbind()]
                mean = self.function.broadcast(inputs.T.contiguous(), leaves)
                each = torch.autograd.grad(mean.sum(), leaves, materialize_grads=True)
                return mean.detach().unsqueeze(-1), torch.stack(each)
            leaf = copies.flatten(1).detach().requires_grad_()
            x = inputs.expand(len(theta), *inputs.shape[1:]).transpose(0, 1).flatten(0, 1)
            mean = self.function((x.unsqueeze(1),), leaf, paired=True)
            slopes = derivative(mean.sum(), leaf).view(copies.shape)
        return mean.detach().view(-1, len(theta), 1), slopes


def _by_point(inputs: Tensor) -> Tensor:
    """One x for each point, as (points, objects or 1, 1)."""
    return inputs.T.contiguous().unsqueeze(-1)


@dataclass(kw_only=True)
class LinearCurve(Curve):
    """A built-in linear model. Parameters left to their defaults multiply orthonormal functions."""

    model: models.LinearModel
    centre: Tensor
    scale: Tensor
    """The middle and half the range of each column of x, (objects or 1, columns, 1)."""
    to_basis: Tensor
    """From `theta` to the coefficients of the basis in the centred and scaled x."""
    to_public: Tensor

    @classmethod
    def centred(cls, model: models.LinearModel, x: Tensor, used: Tensor | None) -> Self:
        """The curve whose `theta` multiplies the basis in x, scaled to the `used` points' range."""
        columns = _columns(model, x)
        low, high = _ranges(columns, used)
        centre = ((low + high) / 2).nan_to_num()
        scale = torch.where(high > low, (high - low) / 2, 1.0)
        names = model.names(columns.shape[1])
        identity = torch.eye(len(names)).unsqueeze(0)
        expansion = _expansion(model, centre, scale)
        return cls(
            names=names,
            model=model,
            centre=centre,
            scale=scale,
            to_basis=identity,
            to_public=expansion,
        )

    def orthonormal(self, x: Tensor, used: Tensor | None, given: Collection[str]) -> Self:
        """From a centred curve, the one whose `theta` is public where `given`, else orthonormal."""
        size = len(self.names)
        gram = torch.zeros(1, size, size)
        for block in self._blocks(x):
            basis = self.basis(x[:, block])
            if used is not None:
                basis = torch.where(used[block].permute(1, 2, 0), basis, 0.0)
            gram = gram + basis @ basis.mT
        # The ridge gives a direction that x does not span a very wide prior, not a singular one.
        gram = gram / gram[:, :1, :1].clamp(min=1) + 1e-14 * size * torch.eye(size)
        rows = torch.tensor([name in given for name in self.names]).unsqueeze(1)
        to_theta = torch.where(rows, self.to_public, torch.linalg.cholesky_ex(gram).L.mT)
        to_basis = torch.linalg.solve_triangular(to_theta, torch.eye(size), upper=True)
        to_public = torch.where(rows, torch.eye(size), self.to_public @ to_basis)
        return replace(self, to_basis=to_basis, to_public=to_public)

    def basis(self, x: Tensor) -> Tensor:
        """(objects or 1, parameters, points)."""
        columns = _columns(self.model, x)
        if columns.shape[1] != self.centre.shape[1]:
            raise InputError(f"x must have {self.centre.shape[1]} columns, not {columns.shape[1]}.")
        return self.model.basis((columns - self.centre) / self.scale)

    def inputs(self, x: Tensor) -> Tensor:
        columns = x.new_empty(max(len(x), len(self.centre)), len(self.names), x.shape[1])
        for block in self._blocks(x):
            columns[..., block] = self.to_basis.mT @ self.basis(x[:, block])
        return columns.mT

    def _blocks(self, x: Tensor) -> Iterator[slice]:
        """Runs of points whose basis stays in the cache."""
        step = max(2 * CACHE_ELEMENTS // (len(self.centre) * len(self.names)), 256)
        return (slice(start, start + step) for start in range(0, x.shape[1], step))

    def evaluate(self, inputs: Tensor, theta: Tensor) -> Tensor:
        if len(inputs) > 1:
            return (inputs @ theta).transpose(0, 1).contiguous()
        design, columns = inputs[0], theta.transpose(0, 1).flatten(1)
        # For a few draws of many parameters, the transposed product takes half the time.
        thin = 1 < columns.shape[1] <= len(columns) // 2
        curve = (columns.T @ design.T).T.contiguous() if thin else design @ columns
        return curve.view(-1, len(theta), theta.shape[2])

    def public(self, theta: Tensor) -> Tensor:
        return self.to_public @ theta

    def public_slopes(self, theta: Tensor) -> Tensor:
        return self.to_public

    def _scale(self, theta: Tensor, row: int) -> Tensor:
        return self.to_public[:, row, row, None]

    def default_priors(self, centre: Tensor, spread: Tensor) -> dict[str, Distribution]:
        width = PRIOR_WIDTH * spread
        level, others = (Normal(loc, width, validate_args=False) for loc in (centre, 0 * centre))
        return dict.fromkeys(self.names, others) | {self.names[0]: level}


def _columns(model: models.LinearModel, x: Tensor) -> Tensor:
    if x.ndim == 2:
        return x.unsqueeze(1)
    if model.degree is not None and x.shape[2] != 1:
        raise InputError(f"{model} takes one column of x, not {x.shape[2]}. Use sf.models.linear.")
    return x.mT


def _ranges(columns: Tensor, used: Tensor | None) -> tuple[Tensor, Tensor]:
    """The least and greatest of each column over the `used` points, (objects or 1, columns, 1)."""
    if used is not None:
        used = used.permute(1, 2, 0)
        low, high = (torch.where(used, columns, fill) for fill in (math.inf, -math.inf))
        return low.amin(-1, keepdim=True), high.amax(-1, keepdim=True)
    # Torch reduces contiguous runs ten times faster than strided ones.
    step = max(2 * CACHE_ELEMENTS // columns[..., 0].numel(), 256)
    runs = (run.contiguous() for run in columns.split(step, -1))
    ends = torch.stack([end for run in runs for end in (run.amin(-1), run.amax(-1))], -1)
    return ends.amin(-1, keepdim=True), ends.amax(-1, keepdim=True)


def _expansion(model: models.LinearModel, centre: Tensor, scale: Tensor) -> Tensor:
    """The matrix that multiplies out powers of (x - centre) / scale into powers of x."""
    shift = -centre / scale
    if model.degree is None:
        ones = torch.ones(len(centre), 1)
        matrix = torch.diag_embed(torch.cat([ones, 1 / scale[..., 0]], 1))
        matrix[:, 0, 1:] = shift[..., 0]
        return matrix
    powers = range(model.degree + 1)
    binomial = torch.tensor([[float(math.comb(j, k)) for j in powers] for k in powers])
    power = torch.arange(model.degree + 1.0)
    return (
        binomial * shift ** (power - power.unsqueeze(1)).clamp(min=0) / scale ** power.unsqueeze(1)
    )


@dataclass(kw_only=True)
class ScaledCurve(Curve):
    """`power_law` or `modified_blackbody`, with the amplitude taken in the middle of the data."""

    model: Any
    pivot: Tensor | None
    """The geometric mean of x, (objects or 1, 1); None if the amplitude has the user's prior."""
    x_factor: float = 1.0
    x_power: int = 1
    """The model's own x is x_factor * x**x_power."""

    def _call(self, x: Tensor, amplitude: Tensor | float, theta: Tensor) -> Tensor:
        shape = dict(zip(self.names[1:], theta[:, 1:].unbind(1), strict=True))
        return self.model(x, amplitude, **shape)

    def inputs(self, x: Tensor) -> Tensor:
        if x.ndim != 2 or (x <= 0).any():
            raise InputError(f"{self.model.__name__} needs one column of x, all positive.")
        x = self.x_factor * x**self.x_power
        # A power law can simply be rescaled, which keeps 1e45 erg/s from overflowing.
        return x / self.pivot if self._rescaled else x  # type: ignore[operator]

    @property
    def _rescaled(self) -> bool:
        return self.pivot is not None and self.model is models.power_law

    def evaluate(self, inputs: Tensor, theta: Tensor) -> Tensor:
        amplitude = theta[:, 0] if self._rescaled else theta[:, 0] * self._scale(theta, 0)
        return self._call(_by_point(inputs), amplitude, theta)

    def affine(self, theta: Tensor, row: int) -> tuple[Tensor, Tensor]:
        # There is no shift, and looking for one would run the model at a temperature of zero.
        return torch.zeros_like(theta[:, row]), self._scale(theta, row)

    def _scale(self, theta: Tensor, row: int) -> Tensor:
        if row or self.pivot is None:
            return super()._scale(theta, row)
        return 1 / self._call(self.pivot, 1.0, theta)

    def public(self, theta: Tensor) -> Tensor:
        return torch.cat([(theta[:, 0] * self._scale(theta, 0)).unsqueeze(1), theta[:, 1:]], 1)

    def public_slopes(self, theta: Tensor) -> Tensor:
        slopes = super().public_slopes(theta).repeat(len(theta), 1, 1)
        with torch.enable_grad():
            leaf = theta.detach().requires_grad_()
            slopes[:, 0] = derivative(self.public(leaf)[:, 0].sum(), leaf)[..., 0]
        return slopes

    def default_priors(self, centre: Tensor, spread: Tensor) -> dict[str, Distribution]:
        width = PRIOR_WIDTH * torch.hypot(centre, spread)
        # Positive and flat near zero, so that non-detections give an honest upper bound.
        amplitude: Distribution = HalfNormal(width, validate_args=False)
        if self.model is not models.power_law:
            temperature = LogNormal(math.log(30.0), 1.0)
            return {"amplitude": amplitude, "temperature": temperature, "beta": Normal(1.8, 1.0)}
        return {"amplitude": amplitude, "index": Normal(0.0, 5.0)}


def jacobian(output: Tensor, point: Tensor, count: int | None = None) -> Tensor:
    """d output / d point, as (points, objects, parameters), for one draw of each object.

    Differentiating a vector-Jacobian product again gives a column for each backward pass. With
    `count`, only the first so many are taken.
    """
    if not output.requires_grad:
        return torch.zeros(*output.shape[:2], count or point.shape[1])
    with torch.enable_grad():
        dual = torch.zeros_like(output, requires_grad=True)
        products = derivative((output * dual).sum(), point, create_graph=True).sum((0, 2))
        columns = [
            derivative(product, dual, keep_graph=True) for product in products.unbind()[:count]
        ]
    return torch.stack([column[..., 0] for column in columns]).permute(1, 2, 0)
