"""Draws from a proposal, with their importance weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.engines import weights
from steadfit.engines.mixture import Mixture
from steadfit.problem.target import Target
from steadfit.runtime import progress


class Pool(NamedTuple):
    """Draws with their log weights and log densities."""

    u: Tensor
    log_weights: Tensor
    log_density: Tensor

    @property
    def size(self) -> int:
        return self.u.shape[2]

    def efficiency(self) -> Tensor:
        return weights.effective_size(self.log_weights) / self.size

    def low_efficiency(self) -> float:
        """That of all but a catalogue's worst few objects, which are fitted again alone."""
        return float(self.efficiency().quantile(0.1) if len(self.u) > 1 else self.efficiency())

    def take(self, index: Tensor) -> "Pool":
        return Pool(*(weights.take(tensor, index) for tensor in self))


def draw(target: Target, proposal: Mixture, count: int) -> Pool:
    """Weighted draws from a proposal."""
    step = int(max(min(2**14, 2e8 / target.cost), 64))
    pools = []
    for done in range(0, count, step):
        u = proposal.sample(min(step, count - done))
        density = target.log_density(u)
        pools.append(Pool(u, density - proposal.log_prob(u), density))
        progress("reweighting", done / count)
    return joined(pools)


def joined(pools: list[Pool]) -> Pool:
    if len(pools) == 1:
        return pools[0]
    return Pool(*(torch.cat(tensors, -1) for tensors in zip(*pools, strict=True)))
