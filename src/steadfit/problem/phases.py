"""The rival explanations that every outlier mixture allows, and where to look for them."""

import torch
from torch import Tensor

from steadfit.problem.noise import Noise
from steadfit.problem.observations import Observations
from steadfit.problem.priors import PriorSet

SHRINKAGES = 12


def with_values(priors: PriorSet, u: Tensor, changes: dict[str, Tensor]) -> Tensor:
    """`u` with some parameters set to new values, where their priors allow."""
    values = priors.named(u)
    rows = [changes.get(name, values[name]).expand_as(values[name]) for name in priors.free]
    changed = priors.unconstrain(torch.stack(rows, 1))
    named = torch.tensor([name in changes for name in priors.free]).unsqueeze(1)
    return torch.where(named & changed.isfinite(), changed, u)


def all_outliers(
    noise: Noise, rows: Observations, priors: PriorSet, centre: Tensor, width: Tensor
) -> tuple[Tensor, Tensor] | None:
    """The centre and width (objects, dim) of the mode in which the background explains everything.

    The curve then keeps its prior, whose `centre` and `width` are given. The mode is seldom likely,
    but lies so far out that it sways every mean.
    """
    if noise.outliers not in ("hogg", "uniform") or "outlier_fraction" not in priors.free:
        return None
    side, count = torch.tensor([-1.0, 1.0]), rows.count.clamp(min=2).unsqueeze(1)
    mean, spread = (moment.unsqueeze(1) for moment in rows.moments(rows.y, None))
    changes = {
        "outlier_fraction": (count.log() + 1.2 * side).sigmoid(),
        "outlier_mean": mean + side * spread / count.sqrt(),
        "outlier_scale": spread * (side / count.sqrt()).exp(),
    }
    ends = with_values(priors, centre.unsqueeze(-1) + side * width.unsqueeze(-1), changes)
    return ends.mean(2), ends.diff(dim=2)[..., 0].abs() / 2


def tighter_fits(noise: Noise, rows: Observations, priors: PriorSet, u: Tensor) -> Tensor:
    """Variations (objects, dim, groups, trials) on draws u, with less scatter and more outliers.

    Wide scatter with no outliers, and narrow scatter with some, are separate modes, and tempering
    arrives at the first. Each group tries one degree of narrowing.
    """
    count = u.shape[2]
    varied = u.repeat(1, 1, SHRINKAGES)
    size = varied.shape[2]
    curve = varied[:, : len(set(priors.free) - set(noise.names))]
    middle = curve.mean(2, keepdim=True)
    curve.copy_(middle + (curve - middle) * rows.count.view(-1, 1, 1) ** (torch.rand(size) / 2))
    values = priors.named(varied)
    shrink = torch.logspace(-0.3, -1.5, SHRINKAGES).repeat_interleave(count)
    changes = {
        "scatter": values["scatter"] * shrink,
        "outlier_fraction": 0.1 + 0.4 * torch.rand(1, size),
    }
    if noise.outliers == "offset":
        # Every other group looks for a second sequence hidden within the scatter.
        parallel = torch.arange(size) // count % 2 == 0
        sizes = {
            "outlier_mean": 2 * torch.randn(size),
            "outlier_scale": 0.2 + 0.5 * torch.rand(size),
        }
        changes |= {
            k: torch.where(parallel, values["scatter"] * v, values[k]) for k, v in sizes.items()
        }
    return with_values(priors, varied, changes).unflatten(2, (SHRINKAGES, count))
