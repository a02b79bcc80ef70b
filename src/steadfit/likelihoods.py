r"""Log-likelihoods as differentiable torch functions.

All but `correlated_gaussian` return one term for each point: sum over the last axis for the total.
Arguments broadcast against each other, and plain numbers take the dtype and device of the tensors
beside them.

>>> import torch
>>> y, mean = torch.tensor([1.0, 2.0]), torch.zeros(3, 1)
>>> gaussian(y, mean, 0.5).sum(-1).shape
torch.Size([3])
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steadfit.errors import InputError, require_choice

__all__ = [
    "anomaly",
    "anomaly_probability",
    "censored",
    "correlated_gaussian",
    "flagged",
    "gaussian",
    "gaussian_residual",
    "hogg_components",
    "hogg_flagged",
    "hogg_mixture",
    "inverse_mills",
    "limit_curvature",
    "log_normal_cdf",
    "lower_limit",
    "mixture",
    "outlier_probability",
    "split_gaussian",
    "upper_limit",
]

Value = Tensor | float
FORMS = ("mixture", "threshold")
LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
LONG = 2048
"""From so many numbers on, arithmetic costs more than calling an operation does."""
UNDERFLOW = -35.0


def floating(*values: Any) -> list[Tensor]:
    """Numbers and arrays as tensors as precise as any array among them, or else float64."""
    given = [value for value in values if isinstance(value, Tensor)]
    kinds = [value.dtype for value in given if value.is_floating_point()]
    if len(kinds) == len(values):
        return list(values)
    kinds += [torch.float64 for v in values if isinstance(v, np.ndarray) and v.dtype == float]
    dtype = max(kinds, key=lambda kind: kind.itemsize, default=torch.float64)
    device = given[0].device if given else None
    return [torch.as_tensor(value, dtype=dtype, device=device) for value in values]


def gaussian_residual(
    residual: Tensor, variance: Tensor | None = None, peak: Tensor | None = None
) -> Tensor:
    r"""The Gaussian term :math:`-\frac12 [r^2 / v + \ln 2\pi v]`, for variances that are sums.

    No `variance` means one. `peak` is the term at zero residual, for a caller that has it.
    """
    if peak is None:
        log_variance = residual.new_zeros(()) if variance is None else variance.log()
        peak = torch.rsub(log_variance, -LOG_ROOT_TWO_PI, alpha=0.5)
    scaled = residual if variance is None else residual / variance
    return torch.addcmul(peak, residual, scaled, value=-0.5)


def gaussian(y: Value, mean: Value, sigma: Value) -> Tensor:
    r""":math:`\ln N(y \mid \mu, \sigma^2)`.

    >>> round(float(gaussian(1.0, 0.0, 1.0)), 6)
    -1.418939
    """
    y, mean, sigma = floating(y, mean, sigma)
    # Dividing first keeps float32 fluxes near 1e-26 from underflowing when squared.
    return gaussian_residual((y - mean) / sigma, None, -LOG_ROOT_TWO_PI - sigma.log())


def split_gaussian(y: Value, mean: Value, minus: Value, plus: Value) -> Tensor:
    r"""A measurement :math:`y^{+\sigma_+}_{-\sigma_-}`: a mean above `y` is judged by `plus`."""
    y, mean, minus, plus = floating(y, mean, minus, plus)
    side = torch.where(mean > y, plus, minus)
    return gaussian(y, mean, side) + torch.log(2 * side / (minus + plus))


def correlated_gaussian(y: Tensor, mean: Value, cov: Tensor) -> Tensor:
    r""":math:`\ln N(y \mid \mu, \Sigma)`: one total for points (..., n) and `cov` (..., n, n)."""
    y, mean, cov = floating(y, mean, cov)
    root, failed = torch.linalg.cholesky_ex(cov)
    if failed.any():
        raise InputError(f"cov is not positive definite: it fails at row {int(failed.max())}.")
    whitened = torch.linalg.solve_triangular(root, (y - mean).unsqueeze(-1), upper=False)
    terms = gaussian_residual(whitened.squeeze(-1))
    return (terms - root.diagonal(dim1=-2, dim2=-1).log()).sum(-1)


def _in_bulk(z: Tensor) -> bool:
    """Whether more operations of a quicker kind pay, as `erfc` does in place of `erfcx`."""
    return z.numel() >= LONG and z.is_cpu and z.dtype == torch.float64


def _mended(values: Tensor, z: Tensor, safe: Callable[[Tensor], Tensor]) -> Tensor:
    """`values`, with those of `safe` in the tail where `erfc` underflows."""
    if not z.min() > UNDERFLOW:
        far = z <= UNDERFLOW
        values[far] = safe(z[far])
    return values


class _Elementwise(torch.autograd.Function):
    """A function of one tensor, which keeps its input and output for its own derivative."""

    @classmethod
    def vmap(cls, info: Any, in_dims: tuple[int], z: Tensor) -> tuple[Tensor, int]:
        """A generated rule would not let `forward` branch on the values."""
        return cls.apply(z), in_dims[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)
        ctx.save_for_forward(inputs[0], output)


class _LogNormalCdf(_Elementwise):
    @staticmethod
    def forward(z: Tensor) -> Tensor:
        if not _in_bulk(z):
            return torch.special.log_ndtr(z)
        upper, tail = (~z.signbit()).double(), torch.erfc(z.abs().mul_(math.sqrt(0.5))).mul_(0.5)
        cdf = upper + tail.copysign_(-z)
        # What that sum rounded away is all of ln Φ, far above zero.
        rounded = tail.add_(upper.sub_(cdf)).div_(cdf)
        return _mended(cdf.log_().add_(rounded), z, torch.special.log_ndtr)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * inverse_mills(ctx.saved_tensors[0])

    jvp = backward


class _InverseMills(_Elementwise):
    @staticmethod
    def forward(z: Tensor) -> Tensor:
        def safe(z: Tensor) -> Tensor:
            return math.sqrt(2 / math.pi) / torch.special.erfcx(z * -math.sqrt(0.5))

        if not _in_bulk(z):
            return safe(z)
        scaled = z * -math.sqrt(0.5)
        density = scaled.square().neg_().exp_().mul_(math.sqrt(2 / math.pi))
        return _mended(density.div_(scaled.erfc_()), z, safe)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return -grad * limit_curvature(*ctx.saved_tensors)

    jvp = backward


def log_normal_cdf(z: Value) -> Tensor:
    r""":math:`\ln \Phi(z)`, with derivatives that stay right where those of `log_ndtr` fail.

    >>> z = torch.tensor(-40.0, dtype=torch.float64, requires_grad=True)
    >>> value = log_normal_cdf(z)
    >>> f"{value.item():.7f} {torch.autograd.grad(value, z)[0].item():.7f}"
    '-804.6084420 40.0249688'
    """
    return _LogNormalCdf.apply(*floating(z))


def inverse_mills(z: Value) -> Tensor:
    r""":math:`\phi(z) / \Phi(z)`, the derivative of :math:`\ln \Phi(z)`."""
    return _InverseMills.apply(*floating(z))


def limit_curvature(z: Tensor, mills: Tensor) -> Tensor:
    r""":math:`-d^2 \ln \Phi / dz^2`, given `inverse_mills(z)`: a limit's weight, from 0 to 1."""
    # z + mills cancels in the far tail, where the asymptotic series takes over.
    edge = -(torch.finfo(z.dtype).eps ** (-1 / 6))
    series = 1 - z.clamp(max=edge).square().reciprocal()
    return torch.where(z < edge, series, mills * (z + mills))


def upper_limit(limit: Value, mean: Value, sigma: Value) -> Tensor:
    r"""A non-detection: :math:`\ln \Phi((F_\mathrm{lim} - \mu) / \sigma)` (Sawicki 2012)."""
    limit, mean, sigma = floating(limit, mean, sigma)
    return log_normal_cdf((limit - mean) / sigma)


def lower_limit(limit: Value, mean: Value, sigma: Value) -> Tensor:
    r"""Saturation: :math:`\ln \Phi((\mu - F_\mathrm{sat}) / \sigma)`."""
    return upper_limit(mean, limit, sigma)


def censored(
    y: Value, mean: Value, sigma: Value, upper: Tensor | None = None, lower: Tensor | None = None
) -> Tensor:
    """Detections and limits together. Where a mask is true, `y` is the threshold."""
    y, mean, sigma = floating(y, mean, sigma)
    terms = gaussian(y, mean, sigma)
    for mask, limit in ((upper, upper_limit), (lower, lower_limit)):
        if mask is not None:
            rows = torch.as_tensor(mask, dtype=torch.bool, device=terms.device)
            terms = torch.where(rows, limit(y, mean, sigma), terms)
    return terms


class _LogAddExp(torch.autograd.Function):
    """Torch's own has a NaN second derivative once its arguments differ by over 709."""

    generate_vmap_rule = True

    @staticmethod
    def forward(first: Tensor, second: Tensor) -> Tensor:
        return _bare_log_add(first, second)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        lead = ctx.saved_tensors[0] - ctx.saved_tensors[1]
        if torch.is_grad_enabled() or not _in_bulk(lead):
            return grad * lead.sigmoid(), grad * (-lead).sigmoid()
        odds = lead.mul_(1 / math.log(2)).exp2_()
        return grad / odds.reciprocal().add_(1), grad / odds.add_(1)

    @staticmethod
    def jvp(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        lead = ctx.saved_tensors[0] - ctx.saved_tensors[1]
        return first * lead.sigmoid() + second * (-lead).sigmoid()


class _TotalLogAddExp(_LogAddExp):
    """The same, summed over the first axis."""

    @staticmethod
    def forward(first: Tensor, second: Tensor) -> Tensor:
        return _total_of(*_larger_and_factor(first, second))

    @staticmethod
    def jvp(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        return _LogAddExp.jvp(ctx, first, second).sum(0)


def _log_add(first: Tensor, second: Tensor) -> Tensor:
    if first.requires_grad or second.requires_grad:
        return _LogAddExp.apply(first, second)
    return (torch.logaddexp if torch.is_grad_enabled() else _bare_log_add)(first, second)


def _bare_log_add(first: Tensor, second: Tensor) -> Tensor:
    if not _in_bulk(first):
        return torch.logaddexp(first, second)
    top, factor = _larger_and_factor(first, second)
    return factor.log_().add_(top)


def _larger_and_factor(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The larger of two logarithms, and the factor by which the sum of both numbers exceeds it.

    The samplers' inner loop. On a CPU, exp2 and log are far quicker than exp and log1p.
    """
    top = torch.maximum(first, second)
    gap = torch.minimum(first, second).sub_(top).mul_(1 / math.log(2)).nan_to_num_()
    return top, gap.clamp_min_(-200).exp2_().add_(1)


def _total_of(top: Tensor, factors: Tensor) -> Tensor:
    # Each factor is at most 2, so a thousand of them can share one logarithm.
    return sum((some.prod(0).log_() for some in factors.split(1000)), top.sum(0))


def _joint(log_good: Value, log_bad: Value, fraction: Value) -> tuple[Tensor, Tensor]:
    """The log probability of a point together with each value of its flag."""
    log_good, log_bad, fraction = floating(log_good, log_bad, fraction)
    return log_good + torch.log1p(-fraction), log_bad + fraction.log()


def mixture(log_good: Value, log_bad: Value, fraction: Value) -> Tensor:
    r"""Two components with the flag summed out: :math:`\ln [(1 - P) p_{fg} + P p_{bg}]`."""
    return _log_add(*_joint(log_good, log_bad, fraction))


def mixture_total(log_good: Tensor, log_bad: Tensor, fraction: Tensor) -> Tensor:
    """`mixture`, summed over the *first* axis."""
    if not _in_bulk(log_good):
        return mixture(log_good, log_bad, fraction).sum(0)
    return _TotalLogAddExp.apply(*_joint(log_good, log_bad, fraction))


def total_and_shares(log_good: Tensor, log_bad: Tensor, fraction: Tensor) -> tuple[Tensor, Tensor]:
    """`mixture_total` and `outlier_probability` from one exponential, outside autograd."""
    good, bad = _joint(log_good, log_bad, fraction)
    top, factors = _larger_and_factor(good, bad)
    total = _total_of(top, factors)
    return total, factors.reciprocal_().sub_(0.5).copysign_(good.neg_().add_(bad)).add_(0.5)


def flagged(log_good: Value, log_bad: Value, fraction: Value, q: Tensor) -> Tensor:
    r""":math:`\ln p(y, q)` with explicit flags, their prior included. `q = 1` is a good point."""
    good, bad = _joint(log_good, log_bad, fraction)
    return torch.where(torch.as_tensor(q, device=good.device).bool(), good, bad)


def outlier_probability(log_good: Value, log_bad: Value, fraction: Value) -> Tensor:
    r""":math:`P p_{bg} / [(1 - P) p_{fg} + P p_{bg}]`, for one set of parameters."""
    good, bad = _joint(log_good, log_bad, fraction)
    return torch.sigmoid(bad - good)


def hogg_components(
    y: Value,
    mean: Value,
    sigma: Value,
    outlier_mean: Value,
    outlier_scale: Value,
    upper: Tensor | None = None,
    lower: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    r""":math:`\ln N(y \mid \mu, \sigma^2)` and :math:`\ln N(y \mid Y_b, V_b + \sigma^2)`.

    `outlier_scale` is :math:`\sqrt{V_b}`. On a limit row both components are censored.
    """
    y, mean, sigma, outlier_mean, scale = floating(y, mean, sigma, outlier_mean, outlier_scale)
    good = censored(y, mean, sigma, upper, lower)
    return good, censored(y, outlier_mean, torch.hypot(sigma, scale), upper, lower)


def hogg_mixture(
    y: Value,
    mean: Value,
    sigma: Value,
    fraction: Value,
    outlier_mean: Value,
    outlier_scale: Value,
    upper: Tensor | None = None,
    lower: Tensor | None = None,
) -> Tensor:
    """The outlier model of Hogg, Bovy & Lang (2010), summed over the flags."""
    components = hogg_components(y, mean, sigma, outlier_mean, outlier_scale, upper, lower)
    return mixture(*components, fraction)


def hogg_flagged(
    y: Value,
    mean: Value,
    sigma: Value,
    fraction: Value,
    outlier_mean: Value,
    outlier_scale: Value,
    q: Tensor,
    upper: Tensor | None = None,
    lower: Tensor | None = None,
) -> Tensor:
    """The same model with explicit flags `q`, their prior included."""
    components = hogg_components(y, mean, sigma, outlier_mean, outlier_scale, upper, lower)
    return flagged(*components, fraction, q)


def anomaly(
    y: Value,
    mean: Value,
    sigma: Value,
    fraction: Value,
    anomaly_range: Value,
    form: str = "mixture",
) -> Tensor:
    r"""A cell that is Gaussian or, with probability `fraction`, has density :math:`1/\Delta`.

    `form="mixture"` sums the two cases, which is exact and smooth. `form="threshold"` keeps the
    larger, as in Leeney, Handley & de Lera Acedo (2023).

    >>> round(float(anomaly(50.0, 0.0, 1.0, 0.01, 100.0, form="threshold")), 4)
    -9.2103
    """
    require_choice("form", form, FORMS)
    y, mean, sigma, fraction, width = floating(y, mean, sigma, fraction, anomaly_range)
    combine = _log_add if form == "mixture" else torch.maximum
    return combine(*_joint(gaussian(y, mean, sigma), -width.log(), fraction))


def anomaly_probability(
    y: Value, mean: Value, sigma: Value, fraction: Value, anomaly_range: Value
) -> Tensor:
    """The probability that a cell is anomalous, for one set of parameters."""
    y, mean, sigma, fraction, width = floating(y, mean, sigma, fraction, anomaly_range)
    return outlier_probability(gaussian(y, mean, sigma), -width.log(), fraction)
