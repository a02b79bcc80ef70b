"""One Hamiltonian transition for many chains at once, on Pyro's integrator."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.problem.coordinates import standard_normal
from steadfit.problem.target import IMPOSSIBLE

Gradient = Callable[[Tensor], tuple[Tensor, Tensor]]
DIVERGENCE = 100.0
"""An error in the energy beyond which the integrator has failed."""
AT_A_WALL = 0.7
"""The probability that is reported for a chain that left the region where the model is defined.
Shorter steps would not help it, so this is only a little below what a tuner aims at."""


class Chains(NamedTuple):
    """Positions (objects, dim, chains) with their log density and its gradient."""

    u: Tensor
    log_density: Tensor
    gradient: Tensor

    def where(self, accepted: Tensor, proposed: "Chains") -> "Chains":
        rows = accepted.unsqueeze(1)
        return Chains(
            torch.where(rows, proposed.u, self.u),
            torch.where(accepted, proposed.log_density, self.log_density),
            torch.where(rows, proposed.gradient, self.gradient),
        )


class Outcome(NamedTuple):
    """What happened to each chain, (objects, chains)."""

    probability: Tensor
    accepted: Tensor
    diverged: Tensor


def accept(log_ratio: Tensor) -> Tensor:
    """The Metropolis decision. NaN is a refusal."""
    return torch.rand_like(log_ratio).log() < log_ratio


def transition(
    chains: Chains, gradient: Gradient, root: Tensor, step_size: float, steps: int
) -> tuple[Chains, Outcome]:
    """Advance every chain along a trajectory, with the inverse mass matrix `root @ root.mT`."""
    from pyro.ops.integrator import velocity_verlet

    # Chains with short steps get through narrow places that stop the others.
    stride = step_size * (0.4 + 0.8 * torch.rand_like(chains.log_density)).unsqueeze(1)
    latest, walled = chains, torch.zeros_like(chains.log_density, dtype=torch.bool)
    lowest = chains.log_density - DIVERGENCE

    def potential(position: dict[str, Tensor]) -> Tensor:
        # Pyro integrates the whitened displacement, in units of each chain's stride. The gradient
        # is taken in chunks, to bound the memory, and handed over as a linear function.
        nonlocal latest
        u = chains.u + root @ (stride * position["u"].detach())
        sound, latest = latest.log_density > lowest, Chains(u, *gradient(u))
        walled.logical_or_(sound & (latest.log_density < IMPOSSIBLE / 2))
        return (position["u"] * force(latest)).sum()

    def force(state: Chains) -> Tensor:
        return -stride * (root.mT @ state.gradient)

    momentum = standard_normal(*chains.u.shape)
    start, first = {"u": torch.zeros_like(chains.u)}, {"u": force(chains)}
    with torch.enable_grad():
        final = velocity_verlet(start, {"u": momentum}, potential, dict, 1.0, steps, first)[1]["u"]
    gain = latest.log_density - chains.log_density + (momentum.square() - final.square()).sum(1) / 2
    gain = gain.nan_to_num(-math.inf)
    accepted = accept(gain)
    probability = gain.clamp(max=0).exp().masked_fill(walled, AT_A_WALL)
    outcome = Outcome(probability, accepted, (gain < -DIVERGENCE) & ~walled)
    return chains.where(accepted, latest), outcome
