"""The likelihood of many draws, with its slopes in the curve and in the noise in closed form.

This is the inner loop of HMC. Autograd gives the same numbers, and the tests compare them, but it
makes twice as many passes over the points.
"""

from typing import Any

import torch
from torch import Tensor

from steadfit import likelihoods
from steadfit.problem.noise import Noise, annealed
from steadfit.problem.observations import Observations
from steadfit.problem.scores import curve_scores


def applies(noise: Noise, rows: Observations) -> bool:
    """Whether each point counts once, with a Gaussian error in y alone and a fixed background."""
    plain = rows.x is None and rows.minus is None and rows.weight is None and not rows.correlated
    has_noise = noise.scatter or rows.variance is not None
    return plain and has_noise and noise.outliers in (None, "hogg", "uniform")


class Total(torch.autograd.Function):
    """ln L (objects, draws), annealed if `beta` is given. It can be differentiated only once."""

    @staticmethod
    def forward(
        ctx: Any, noise: Noise, rows: Observations, beta: Tensor | None, mean: Tensor, *own: Tensor
    ) -> Tensor:
        values = dict(zip(noise.names, own, strict=True))
        total, score, slopes = _with_slopes(noise, rows, mean, values, beta)
        ctx.save_for_backward(score, *(slopes[name] for name in noise.names))
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(grad * slope for slope in ctx.saved_tensors)


def _with_slopes(
    noise: Noise, rows: Observations, mean: Tensor, values: dict[str, Tensor], beta: Tensor | None
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """ln L, its slope in the curve at each point, and those in the noise's parameters."""
    parts, slopes = noise.components(rows, mean, None, values), {}
    tempered, now = (parts, values) if beta is None else annealed(parts, values, beta)
    if tempered.bad is None:
        total, good = rows.total(parts.good), mean.new_ones(())
    else:
        fraction = now["outlier_fraction"]
        total, bad = likelihoods.total_and_shares(tempered.good, tempered.bad, fraction)
        excess = bad.sum(0) - len(bad) * fraction
        slopes["outlier_fraction"] = excess / (values["outlier_fraction"] * (1 - fraction))
        good = 1 - bad
        if beta is not None:
            good, bad = good.mul_(beta), bad.mul_(beta)
        if noise.outliers == "hogg":
            score, widening = _weighted(rows, *noise.background(rows, parts, values), bad)
            slopes["outlier_mean"] = score.sum(0)
            slopes["outlier_scale"] = values["outlier_scale"] * widening
    score, widening = _weighted(rows, parts.residual, parts.extra, good)
    if noise.scatter:
        slopes["scatter"] = values["scatter"] * widening
    return total, score, slopes


def _weighted(
    rows: Observations, residual: Tensor, extra: Tensor | None, share: Tensor
) -> tuple[Tensor, Tensor]:
    """Of terms that count by `share`: each one's slope in its mean, and twice their sum's slope
    in the `extra` variance."""
    variance = rows.total_variance(extra)
    score, precision = curve_scores(rows, residual, variance)
    if extra is None:
        return score.mul_(share), score.new_zeros(())
    pull = score
    if rows.sign is not None:
        # A limit has no normalisation, which is what makes a wider detection less likely.
        pull, precision = residual / variance, (rows.sign == 0) / variance
    score = score * share
    return score, (score * pull).addcmul_(precision, share, value=-1).sum(0)
