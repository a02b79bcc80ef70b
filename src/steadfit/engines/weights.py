"""Importance weights, kept as logarithms along the last axis."""

import math

import numpy as np
import torch
from torch import Tensor

PRIOR_DRAWS = 10
"""The Pareto k is drawn towards 0.5 as if by so many more weights (Vehtari et al. 2024)."""
TOO_UNEVEN = 1e-100
"""With a quarter of the tail below this fraction of the largest weight, float64 cannot fit it."""
EQUAL = 1e-9
"""Weights that differ by a smaller fraction differ only by rounding."""


def normalised(log_weights: Tensor) -> Tensor:
    """Weights that sum to one."""
    return log_weights.softmax(-1)


def effective_size(log_weights: Tensor) -> Tensor:
    """(Σw)² / Σw².

    >>> float(effective_size(torch.zeros(8)))
    8.0
    """
    return normalised(log_weights).square().sum(-1).reciprocal()


def log_mean(log_weights: Tensor) -> Tensor:
    """ln of the mean weight: the ratio of two evidences."""
    return log_weights.logsumexp(-1) - math.log(log_weights.shape[-1])


def log_mean_error(log_weights: Tensor) -> Tensor:
    """The standard error of `log_mean`, for independent draws."""
    return error_of_log_mean(effective_size(log_weights), log_weights.shape[-1])


def error_of_log_mean(ess: Tensor, draws: int) -> Tensor:
    """The same from an effective size that is already known."""
    return (1 / ess - 1 / draws).clamp(min=0).sqrt()


def k_threshold(draws: int) -> float:
    """The Pareto k below which so many weights can be trusted (Vehtari et al. 2024)."""
    return min(1 - 1 / math.log10(max(draws, 2)), 0.7)


def pareto_k(log_weights: Tensor) -> Tensor:
    """The shape of a generalised Pareto distribution fitted to the largest weights.

    The estimator is Zhang & Stephens's (2009), with the weak prior of Vehtari et al. (2024). Equal
    weights have no tail, and give -inf. Too few weights to tell give inf.
    """
    draws = log_weights.shape[-1]
    tail = math.ceil(min(draws / 5, 3 * math.sqrt(draws)))
    if tail < 5:
        return log_weights.new_full(log_weights.shape[:-1], math.inf)
    largest = _largest(log_weights, tail + 1)
    weights = (largest - largest[..., -1:]).exp()
    excess = weights[..., 1:] - weights[..., :1]
    k = (tail * _pareto_shape(excess) + PRIOR_DRAWS / 2) / (tail + PRIOR_DRAWS)
    k = k.nan_to_num(math.inf, math.inf)
    k = k.masked_fill(weights[..., tail // 4] < TOO_UNEVEN, math.inf)
    return k.masked_fill(excess[..., -1] < EQUAL, -math.inf)


def _pareto_shape(excess: Tensor) -> Tensor:
    """Zhang & Stephens's posterior mean over their grid, for rising excesses over a cut-off."""
    tail, top = excess.shape[-1], excess[..., -1:]
    # Repeated draws tie with the cut-off, and would leave the grid below without a scale.
    smallest = excess.masked_fill(excess <= 0, math.inf).amin(-1, keepdim=True)
    quartile = torch.maximum(excess[..., int(tail / 4 + 0.5) - 1, None], smallest)
    points = 30 + math.isqrt(tail)
    index = torch.arange(0.5, points, dtype=excess.dtype, device=excess.device)
    grid = 1 / top + (1 - (points / index).sqrt()) / (3 * quartile)
    shapes = torch.log1p(-grid.unsqueeze(-1) * excess.unsqueeze(-2)).mean(-1)
    profile = tail * ((-grid / shapes).log() - shapes - 1)
    best = (profile.nan_to_num(-math.inf).softmax(-1) * grid).sum(-1, keepdim=True)
    return torch.log1p(-best * excess).mean(-1)


def _largest(values: Tensor, count: int) -> Tensor:
    """In rising order. NumPy's vectorised selection is many times faster than torch's."""
    if not values.is_cpu:
        return values.topk(count).values.flip(-1)
    return torch.from_numpy(np.sort(np.partition(values.detach().numpy(), -count)[..., -count:]))


def resample(log_weights: Tensor, count: int) -> Tensor:
    """Indices of `count` equally weighted draws, by systematic resampling; (objects, count)."""
    weights = normalised(log_weights)
    offset = torch.rand_like(weights[:, :1])
    # Draw j is the first whose cumulative count exceeds j, found without a search.
    reached = (weights.cumsum(-1) * count + offset).long().clamp_(max=count)[:, :-1]
    passed = reached.new_zeros(len(weights), count + 1).scatter_add_(
        1, reached, torch.ones_like(reached)
    )
    return passed[:, :count].cumsum(-1)


def take(values: Tensor, index: Tensor) -> Tensor:
    """The draws `index` (objects, count) of values (objects, ..., draws)."""
    if values.ndim == 3:
        index = index.unsqueeze(1).expand(-1, values.shape[1], -1)
    return values.gather(-1, index)
