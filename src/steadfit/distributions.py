"""The likelihoods as Pyro distributions, for `obs=` in your own models.

>>> import pyro, torch
>>> import pyro.distributions as dist
>>> flux, faint = torch.tensor([5.2, 3.0]), torch.tensor([False, True])
>>> def model():
...     mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
...     with pyro.plate("points", 2):
...         pyro.sample("flux", CensoredNormal(mean, 1.0, upper=faint), obs=flux)
>>> trace = pyro.poutine.trace(pyro.condition(model, {"mean": torch.tensor(3.0)})).get_trace()
>>> trace.compute_log_prob()
>>> trace.nodes["flux"]["log_prob"]
tensor([-3.3389, -0.6931])

`sample` draws what the instrument would have measured before any limit was applied.
"""

import copy
from typing import Any, ClassVar, Self

import torch
from pyro.distributions import (
    MultivariateNormal,
    TorchDistribution,
    TransformedDistribution,
    Uniform,
)
from torch import Tensor
from torch.distributions import ExpTransform, constraints

from steadfit import likelihoods
from steadfit.errors import InputError, require_choice
from steadfit.likelihoods import Value

__all__ = [
    "AnomalyMixture",
    "CensoredNormal",
    "CorrelatedNormal",
    "HoggMixture",
    "LogUniform",
    "SplitNormal",
]

CorrelatedNormal = MultivariateNormal
"""Pyro's own `MultivariateNormal` is the Gaussian with a full covariance."""


class LogUniform(TransformedDistribution):
    """A prior that is uniform in the logarithm, from `low` to `high`."""

    def __init__(self, low: Value, high: Value, validate_args: bool | None = None) -> None:
        low, high = likelihoods.floating(low, high)
        if not ((low > 0) & (low < high)).all():
            raise InputError(f"LogUniform needs 0 < low < high, not {low} and {high}.")
        base = Uniform(low.log(), high.log(), validate_args=False)
        super().__init__(base, ExpTransform(), validate_args=validate_args)

    @property
    def low(self) -> Tensor:
        return self.base_dist.low.exp()

    @property
    def high(self) -> Tensor:
        return self.base_dist.high.exp()

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.low, self.high)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "LogUniform":
        return LogUniform(self.low.expand(batch_shape), self.high.expand(batch_shape))


class _Pointwise(TorchDistribution):
    """A scalar distribution whose parameters, and limit masks if any, broadcast together."""

    support = constraints.real
    loc: Tensor
    upper: Tensor | None
    lower: Tensor | None

    def __init__(
        self,
        parameters: tuple[Value, ...],
        validate_args: bool | None,
        upper: Tensor | None = None,
        lower: Tensor | None = None,
    ) -> None:
        tensors = dict(zip(self.arg_constraints, likelihoods.floating(*parameters), strict=True))
        self.upper = self.lower = None
        for name, mask in (("upper", upper), ("lower", lower)):
            if mask is not None:
                tensors[name] = torch.as_tensor(mask, device=tensors["loc"].device).bool()
        for name, value in zip(tensors, torch.broadcast_tensors(*tensors.values()), strict=True):
            setattr(self, name, value)
        super().__init__(self.loc.shape, validate_args=validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:  # type: ignore[override]
        expanded = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(expanded, name, value.expand(batch_shape))
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    def _blank(self, sample_shape: Any) -> Tensor:
        return self.loc.new_empty(self._extended_shape(torch.Size(sample_shape)))


class CensoredNormal(_Pointwise):
    """A Gaussian measurement that is an upper or lower limit where a mask is true.

    With no masks it is the plain Gaussian. See `likelihoods.censored`.
    """

    arg_constraints: ClassVar = {"loc": constraints.real, "scale": constraints.positive}
    scale: Tensor

    def __init__(
        self,
        loc: Value,
        scale: Value,
        upper: Tensor | None = None,
        lower: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__((loc, scale), validate_args, upper, lower)

    def log_prob(self, value: Tensor) -> Tensor:
        return likelihoods.censored(value, self.loc, self.scale, self.upper, self.lower)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.loc + self.scale * self._blank(sample_shape).normal_()


class SplitNormal(_Pointwise):
    """A measurement with error bars `minus` and `plus`. See `likelihoods.split_gaussian`."""

    arg_constraints: ClassVar = {
        "loc": constraints.real,
        "minus": constraints.positive,
        "plus": constraints.positive,
    }
    minus: Tensor
    plus: Tensor

    def __init__(
        self, loc: Value, minus: Value, plus: Value, validate_args: bool | None = None
    ) -> None:
        super().__init__((loc, minus, plus), validate_args)

    def log_prob(self, value: Tensor) -> Tensor:
        return likelihoods.split_gaussian(value, self.loc, self.minus, self.plus)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        low = self._blank(sample_shape).uniform_() < self.plus / (self.minus + self.plus)
        size = self._blank(sample_shape).normal_().abs()
        return self.loc + size * torch.where(low, -self.plus, self.minus)


class HoggMixture(_Pointwise):
    """A good point or an outlier, with the flag summed out. See `likelihoods.hogg_mixture`."""

    arg_constraints: ClassVar = {
        "loc": constraints.real,
        "scale": constraints.positive,
        "fraction": constraints.unit_interval,
        "outlier_mean": constraints.real,
        "outlier_scale": constraints.nonnegative,
    }
    scale: Tensor
    fraction: Tensor
    outlier_mean: Tensor
    outlier_scale: Tensor

    def __init__(
        self,
        loc: Value,
        scale: Value,
        fraction: Value,
        outlier_mean: Value,
        outlier_scale: Value,
        upper: Tensor | None = None,
        lower: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        parameters = (loc, scale, fraction, outlier_mean, outlier_scale)
        super().__init__(parameters, validate_args, upper, lower)

    def _components(self, value: Tensor) -> tuple[Tensor, Tensor]:
        background = (self.outlier_mean, self.outlier_scale)
        return likelihoods.hogg_components(
            value, self.loc, self.scale, *background, self.upper, self.lower
        )

    def log_prob(self, value: Tensor) -> Tensor:
        return likelihoods.mixture(*self._components(value), self.fraction)

    def outlier_probability(self, value: Tensor) -> Tensor:
        """The probability that `value` came from the background."""
        return likelihoods.outlier_probability(*self._components(value), self.fraction)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        bad = self._blank(sample_shape).uniform_() < self.fraction
        noise = self._blank(sample_shape).normal_()
        background = self.outlier_mean + torch.hypot(self.scale, self.outlier_scale) * noise
        return torch.where(bad, background, self.loc + self.scale * noise)


class AnomalyMixture(_Pointwise):
    """A clean cell or an anomaly of density 1/Δ. See `likelihoods.anomaly`.

    As published, the anomaly's density has no edges, so it is not normalised over the whole real
    line. `sample` draws anomalies from the range of width Δ about `loc`.
    """

    arg_constraints: ClassVar = {
        "loc": constraints.real,
        "scale": constraints.positive,
        "fraction": constraints.unit_interval,
        "anomaly_range": constraints.positive,
    }
    scale: Tensor
    fraction: Tensor
    anomaly_range: Tensor

    def __init__(
        self,
        loc: Value,
        scale: Value,
        fraction: Value,
        anomaly_range: Value,
        form: str = "mixture",
        validate_args: bool | None = None,
    ) -> None:
        require_choice("form", form, likelihoods.FORMS)
        self.form = form
        super().__init__((loc, scale, fraction, anomaly_range), validate_args)

    def log_prob(self, value: Tensor) -> Tensor:
        return likelihoods.anomaly(
            value, self.loc, self.scale, self.fraction, self.anomaly_range, self.form
        )

    def outlier_probability(self, value: Tensor) -> Tensor:
        """The probability that `value` is an anomaly."""
        return likelihoods.anomaly_probability(
            value, self.loc, self.scale, self.fraction, self.anomaly_range
        )

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        bad = self._blank(sample_shape).uniform_() < self.fraction
        anomalous = self.anomaly_range * self._blank(sample_shape).uniform_(-0.5, 0.5)
        clean = self.scale * self._blank(sample_shape).normal_()
        return self.loc + torch.where(bad, anomalous, clean)
