"""The range of values that a prior allows."""

import math

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.distributions.constraints import Constraint


def bounds(support: Constraint) -> list[Tensor]:
    """The lower and upper ends of a support."""
    return [
        torch.as_tensor(getattr(support, name, default), dtype=torch.float64)
        for name, default in (("lower_bound", -math.inf), ("upper_bound", math.inf))
    ]


def circular_centre(prior: object) -> Tensor | None:
    """For a prior on an angle, which torch repeats along the whole line: the middle of one turn."""
    if isinstance(prior, torch.distributions.MixtureSameFamily):
        if (each := circular_centre(prior.component_distribution)) is None:
            return None
        shares = prior.mixture_distribution.probs
        return torch.atan2((shares * each.sin()).sum(-1), (shares * each.cos()).sum(-1))
    return prior.loc if isinstance(prior, torch.distributions.VonMises) else None


def true_support(prior: Distribution) -> Constraint:
    """Where a prior is positive. Torch gives a transformed prior its last transform's whole range,
    which for the exponential of a uniform would let a fit leave the interval."""
    if (centre := circular_centre(prior)) is not None:
        return constraints.interval(centre - math.pi, centre + math.pi)
    if isinstance(prior, torch.distributions.MixtureSameFamily):
        low, high = bounds(true_support(prior.component_distribution))
        return _between(low.amin(-1), high.amax(-1))
    if not isinstance(prior, torch.distributions.TransformedDistribution):
        return prior.support  # type: ignore[return-value]
    base = true_support(prior.base_dist)
    if base is constraints.real or type(prior).support is not _TRANSFORMED_SUPPORT:
        return prior.support
    ends = bounds(base)
    for transform in prior.transforms:
        ends = [transform(end) for end in ends]
    return _between(torch.minimum(*ends), torch.maximum(*ends))


def _between(low: Tensor, high: Tensor) -> Constraint:
    if low.isfinite().all() and high.isfinite().all():
        return constraints.interval(low, high)
    if low.isfinite().all():
        return constraints.greater_than(low)
    return constraints.less_than(high) if high.isfinite().all() else constraints.real


_TRANSFORMED_SUPPORT = torch.distributions.TransformedDistribution.support
