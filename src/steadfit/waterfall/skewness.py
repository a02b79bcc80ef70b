"""Counts, and powers and amplitudes from short integrations, whose noise has a long upper tail.

A Gaussian would take that tail for interference. A mean of N exponential powers has a skewness of
2/√N, which is twice its noise over its level, and its cube root is very nearly Gaussian. Counts
have such a tail too.
"""

import torch
from torch import Tensor

SIGNIFICANCE = 3.0
"""In standard errors of a Gaussian sample's skewness."""

NEGLIGIBLE = 0.05
"""Such a skewness moves a 4σ residual by an eighth of a σ."""

MOST_NOISE = 1.5
"""A power's noise is at most its level. Well past that, the level has been subtracted."""

LEAST = 1e-6
"""`as_gaussian` divides by the skewness."""

ROUNDING = 1e-3
"""In counts: rates that were saved in single precision are not exact multiples."""


def moments(z: Tensor, weight: Tensor) -> Tensor:
    """The weighted sums of z⁰ to z³ in each channel."""
    first = weight * z
    second = first * z
    return torch.stack([weight.sum(0), first.sum(0), second.sum(0), (second * z).sum(0)])


def skewness(sums: Tensor, noise: Tensor, level: Tensor) -> Tensor | None:
    """Each channel's skewness, from the `moments` of the clean cells, or None if they show none.

    Faint interference also skews residuals, so it is at most what a radiometer would have.
    """
    mean, square, cube = sums[1:] / sums[0]
    measured = (cube - 3 * mean * square + 2 * mean**3) / (square - mean**2) ** 1.5
    if not measured > SIGNIFICANCE * (6 / sums[0]).sqrt():
        return None
    ratio = noise / level
    most = 2 * ratio.where((ratio > 0) & (ratio < MOST_NOISE), 0.0)
    skew = most.minimum(measured)
    return skew.clamp(min=LEAST) if skew.quantile(0.9) > NEGLIGIBLE else None


def count_step(data: Tensor) -> Tensor:
    """The value of one count, if the `data` are counts in any unit, and otherwise zero.

    >>> count_step(torch.tensor([0.0, 1.5, 0.5, torch.nan])), count_step(torch.tensor([0.0, 2, 3]))
    (tensor(0.5000), tensor(0.))
    """
    step = data.where(data > 0, torch.inf).min()
    counts = data / step
    whole = not ((counts - counts.round()).abs() > ROUNDING).any() and not (data < 0).any()
    return step.nan_to_num(posinf=0.0) * (whole and bool((data == 0).any()))


def with_counts(skew: Tensor | None, step: Tensor, noise: Tensor, level: Tensor) -> Tensor | None:
    """At least a Poisson law's skewness. That of sparse counts cannot be measured, since the few
    cells that show it would have been flagged."""
    if not step:
        return skew
    poisson = (step / noise).minimum(noise / level.abs()).clamp(min=LEAST)
    return poisson if skew is None else poisson.fmax(skew)


def as_gaussian(z: Tensor, skew: Tensor) -> Tensor:
    """Standardised residuals of this skewness, as Gaussian ones of the same rarity.

    >>> as_gaussian(torch.tensor(10.0), torch.tensor(2.0)).round()  # e⁻¹¹ is as rare as 4σ
    tensor(4.)
    """
    root = (1 + skew * z / 2).clamp(min=0) ** (1 / 3)
    gaussian = 6 / skew * (root - 1) + skew / 6
    # Near zero power the root is so steep that an error in the baseline would make a dip.
    return gaussian.where(z > 0, gaussian.maximum(z - skew / 2).minimum(z + skew / 6))
