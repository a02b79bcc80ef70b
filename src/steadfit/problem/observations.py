"""The measurements, laid out for evaluating many sets of parameters at once."""

import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from steadfit import likelihoods
from steadfit.data import Data, anywhere, where_set
from steadfit.data.covariance import cholesky
from steadfit.problem.objects import pick


@dataclass
class Observations:
    """Each tensor is (points, objects, 1), to broadcast against (points, objects, draws).
    An axis of length one is shared.

    Points that no object has are left out. Those that only some objects lack hold harmless
    numbers and a weight of zero, since a NaN would spoil the gradient even if masked.
    """

    y: Tensor
    variance: Tensor | None = None
    weight: Tensor | None = None
    """How many times each point counts: 0 if missing, or its multiplicity in a resample."""
    sign: Tensor | None = None
    """1 for an upper limit, -1 for a lower limit, 0 for a detection."""
    minus: Tensor | None = None
    plus: Tensor | None = None
    """The variances of the two sides of a split normal."""
    x: Tensor | None = None
    x_variance: Tensor | None = None
    xy_covariance: Tensor | None = None
    log_uniform: Tensor | None = None
    """Each point's density under a uniform background."""
    floor: Tensor | None = None
    """(1, objects, 1): the variance of rounding, which keeps exact data from having no noise."""
    rotation: Tensor | None = None
    """(points, objects, points): makes correlated residuals independent, with `variance`."""
    mixing: Tensor | None = None
    """In place of `rotation`, its inverse, which is triangular and far quicker to find."""
    constant: Tensor | None = None
    """Added to each point's log likelihood, after a change of variables."""

    def _changed(self, tensors: dict[str, Tensor]) -> Self:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return type(self)(**(fields | tensors))

    def _tensors(self) -> dict[str, Tensor]:
        fields = ((name, getattr(self, name)) for name in self.__dataclass_fields__)
        return {name: value for name, value in fields if value is not None}

    def select(self, objects: Tensor) -> Self:
        return self._changed({k: pick(v, objects, 1) for k, v in self._tensors().items()})

    def subset(self, points: Tensor | slice) -> Self:
        return self._changed({k: v[points] for k, v in self._tensors().items() if len(v) > 1})

    def weighted(self, weight: Tensor | None) -> Self:
        """The same points, each counted `weight` times."""
        reweighted = copy.copy(self)
        reweighted.weight = weight
        vars(reweighted).pop("typical_variance", None)
        return reweighted

    @cached_property
    def _limits(self) -> tuple[int, Tensor, Tensor]:
        sign = torch.zeros(0) if self.sign is None else self.sign.flatten()
        index = where_set(sign != 0)
        return len(sign), index, sign.index_select(0, index).unsqueeze(1)

    @cached_property
    def _peak(self) -> Tensor:
        variance = self.total_variance(None)
        return likelihoods.gaussian_residual(variance.new_zeros(()), variance)

    @cached_property
    def _bare_factor(self) -> Tensor:
        return self._factor(self.total_variance(None))

    def _factor(self, variance: Tensor) -> Tensor:
        return self._limits[2] * self._at_limits(variance).rsqrt()

    def _at_limits(self, values: Tensor) -> Tensor:
        assert self.sign is not None
        rows, index, _ = self._limits
        shape = self.sign.shape[0], max(self.sign.shape[1], values.shape[-2]), -1
        flat = values.expand(shape).reshape(rows, -1)
        # Torch picks single numbers several times faster than rows of one.
        if flat.shape[1] == 1:
            return flat.squeeze(1).index_select(0, index).unsqueeze(1)
        return flat.index_select(0, index)

    def limit_scores(self, residual: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Where the limits are among the flattened points, their z, and dz/d(residual)."""
        if variance is self.variance:
            factor = self._bare_factor
        else:
            residual, variance = torch.broadcast_tensors(residual, variance)
            factor = self._factor(variance)
        return self._limits[1], self._at_limits(residual) * factor, factor

    def on_limits(self, values: Tensor, index: Tensor, replacement: Tensor) -> Tensor:
        """`values` with the limits' entries replaced."""
        flat = values.reshape(self._limits[0], -1)
        return flat.index_copy(0, index, replacement).view(values.shape)

    def total_variance(self, extra: Tensor | None) -> Tensor:
        """The error bars and `extra` in quadrature. One of them is always there."""
        parts = [part for part in (self.variance, extra) if part is not None]
        return parts[0] if len(parts) == 1 else parts[0] + parts[1]

    def terms(self, residual: Tensor, extra: Tensor | None) -> Tensor:
        """Each point's log likelihood, with the variance `extra` added to its error bar."""
        variance = self.total_variance(extra)
        terms = self._as_detections(residual, variance, extra)
        if self.sign is not None:
            # ln Φ costs ten times a Gaussian term, so it is computed on the limits alone.
            index, z, _ = self.limit_scores(residual, variance)
            terms = self.on_limits(terms, index, likelihoods.log_normal_cdf(z))
        return terms if self.constant is None else terms + self.constant

    def highest_terms(self, extra: Tensor | None) -> Tensor:
        """The most that `terms` could be: a detection on the curve, or a limit far from it."""
        terms = self._as_detections(self.y.new_zeros(()), self.total_variance(extra), extra)
        terms = terms if self.sign is None else terms.where(self.sign == 0, 0.0)
        return terms if self.constant is None else terms + self.constant

    def _as_detections(self, residual: Tensor, variance: Tensor, extra: Tensor | None) -> Tensor:
        if self.minus is None or self.plus is None:
            peak = self._peak if extra is None else None
            return likelihoods.gaussian_residual(residual, variance, peak)
        added = 0.0 if extra is None else extra
        minus, plus = (self.minus + added).sqrt(), (self.plus + added).sqrt()
        return likelihoods.split_gaussian(residual, 0.0, minus, plus)

    def peak(self) -> Tensor:
        """The log likelihood (objects or 1,) if every residual were zero, a block at a time."""
        step = len(self.y) if self.correlated else 2**16
        blocks = (
            [self]
            if len(self.y) <= step
            else (self.subset(slice(k, k + step)) for k in range(0, len(self.y), step))
        )
        return torch.stack([rows.total(rows._peak)[:, 0] for rows in blocks]).sum(0)

    def rotated(self, values: Tensor) -> Tensor:
        """Values at the points, in the basis in which the errors are independent."""
        matrix = self.rotation if self.mixing is None else self.mixing
        if matrix is None:
            return values
        apply = (
            torch.matmul
            if self.mixing is None
            else partial(torch.linalg.solve_triangular, upper=False)
        )
        if matrix.shape[1] == 1:
            return apply(matrix[:, 0], values.flatten(1)).contiguous().view(values.shape)
        return apply(matrix.transpose(0, 1), values.transpose(0, 1)).transpose(0, 1)

    @property
    def correlated(self) -> bool:
        return self.rotation is not None or self.mixing is not None

    def rotation_matrix(self) -> Tensor:
        """What `rotated` multiplies one object's values by."""
        return self.rotated(torch.eye(len(self.y)).unsqueeze(1))[:, 0]

    def total(self, terms: Tensor) -> Tensor:
        """The sum over the points."""
        if self.weight is None:
            return terms.sum(0) if len(terms) > 1 else terms[0] * len(self.y)
        return (terms * self.weight).sum(0)

    @property
    def count(self) -> Tensor:
        """The number of points of each object, (objects or 1,)."""
        return self.total(self.y.new_ones(1, 1, 1))[:, 0]

    @cached_property
    def typical_variance(self) -> Tensor:
        """Of the error bars, (objects or 1, 1): the geometric mean, which no one point sways."""
        logs = self.total_variance(None).clamp(min=1e-300).log()
        return (self.total(logs) / self.count.clamp(min=1).unsqueeze(1)).exp()

    def moments(self, values: Tensor, variance: Tensor | None) -> tuple[Tensor, Tensor]:
        """The mean of values at the points and their spread, errors included; each (objects,)."""
        count = self.count.clamp(min=1).unsqueeze(1)
        mean = self.total(values) / count
        squares = self.total((values - mean).square())
        if variance is not None:
            squares = squares + self.total(variance)
        spread = (squares / count).sqrt()
        spread = torch.where(spread > 0, spread, torch.where(mean != 0, mean.abs(), 1.0))
        return mean[:, 0], spread[:, 0]


def observe(
    data: Data, diagonalise: bool = False, every_x: bool = False
) -> tuple[Observations, Tensor, Tensor | None]:
    """The observations, their x (objects or 1, points, ...), and which points were kept.

    With `diagonalise`, a covariance is rotated rather than whitened, so that scatter can be added.
    With `every_x`, a point that lacks only its y stays, for a model that needs its neighbours.
    """
    x, valid, kept = kept_points(data, every_x)
    complete = kept is None or bool(valid.all())

    def laid_out(values: Tensor, fill: float | Tensor = 0.0) -> Tensor:
        values = torch.atleast_2d(values)
        values = values if kept is None else values[:, kept]
        values = values if complete else torch.where(valid, values, fill)
        return values.T.contiguous().unsqueeze(-1)

    weight = None if complete else valid.T.contiguous().unsqueeze(-1).double()
    rows = Observations(laid_out(data.y), weight=weight)
    if data.yerr is not None:
        errors = laid_out(data.yerr, 1.0)
        # One error for all points saves a logarithm for each, wherever a variance is added to it.
        rows.variance = (errors[:1] if torch.equal(errors[1:], errors[:-1]) else errors).square()
    if data.yerr_minus is not None and data.yerr_plus is not None:
        rows.minus, rows.plus = (
            laid_out(side, 1.0).square() for side in (data.yerr_minus, data.yerr_plus)
        )
    if data.has_limits:
        rows.sign = laid_out((data.upper.view(torch.int8) - data.lower.view(torch.int8)).double())
    if data.xerr is not None and bool((xerr := laid_out(data.xerr)).any()):
        rows.x, rows.x_variance = x.T.contiguous().unsqueeze(-1), xerr.square()
        rows.xy_covariance = torch.zeros_like(xerr)
        if data.rho is not None and rows.variance is not None:
            # With the narrower side of a split normal, the joint covariance is valid on both.
            sides = rows.minus, rows.plus
            narrower = rows.variance if rows.minus is None else torch.minimum(*sides)  # type: ignore[arg-type]
            rows.xy_covariance = laid_out(data.rho) * xerr * narrower.sqrt()
    if data.cov is not None:
        cov = data.cov.reshape(-1, *data.cov.shape[-2:])
        root = data.known_cov_root if kept is None else None
        if kept is not None:
            cov = cov[:, kept][:, :, kept]
        present = None if complete else valid.unsqueeze(-1) & valid.unsqueeze(-2)
        if diagonalise:
            _diagonalise(rows, cov, present)
        else:
            _whiten(rows, _root(cov, present) if root is None else root.reshape(cov.shape))
    return rows, x, kept


def kept_points(data: Data, every_x: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The x that a model is given, which of them are valid, and their indices unless all are."""
    valid = torch.atleast_2d(data.valid)
    x = data.x if data.x_per_object else data.x.unsqueeze(0)
    if not anywhere(~valid):
        return x, valid, None
    placed = x.isfinite().reshape(*x.shape[:2], -1).all(2) if every_x else valid
    kept = placed.any(0).nonzero().squeeze(1)
    x = filled(x[:, kept], placed[:, kept]) if data.x_per_object else x[:, kept]
    return x, valid[:, kept], kept


def filled(x: Tensor, valid: Tensor) -> Tensor:
    """Each object's x, with its first valid x in place of the missing ones."""
    first = x[torch.arange(len(x)), valid.int().argmax(1)].unsqueeze(1).nan_to_num(1.0, 1.0, 1.0)
    return torch.where(valid if x.ndim == 2 else valid.unsqueeze(-1), x, first)


def _diagonalise(rows: Observations, cov: Tensor, present: Tensor | None) -> None:
    """Set the rotation that makes the errors independent. Missing points stay apart in it."""
    if present is not None:
        size = cov.nan_to_num(0.0, 0.0, 0.0).abs().amax((-2, -1), keepdim=True)
        cov = torch.where(present, cov, -size * torch.eye(cov.shape[-1]))
        # The missing points have the negative eigenvalues, which come first.
        rows.weight = present.diagonal(dim1=1, dim2=2).double().sort(1).values.T.unsqueeze(-1)
    variance, vectors = torch.linalg.eigh(cov)
    rows.rotation, rows.variance = vectors.permute(2, 0, 1), variance.abs().T.unsqueeze(-1)


def _root(cov: Tensor, present: Tensor | None) -> Tensor:
    if present is not None:
        cov = torch.where(present, cov, torch.eye(cov.shape[-1]))
    return cholesky(cov)[0]


def _whiten(rows: Observations, root: Tensor) -> None:
    """A unit diagonal leaves `variance` in the units of y, with the covariance's determinant."""
    deviation = root.diagonal(dim1=-2, dim2=-1)
    rows.variance = deviation.square().T.unsqueeze(-1)
    rows.mixing = (root / deviation.unsqueeze(1)).transpose(0, 1)
