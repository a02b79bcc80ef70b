"""Bringing many chains to a posterior that has too many dimensions to be tempered."""

import math

import torch
from torch import Tensor

from steadfit.engines import hamiltonian
from steadfit.engines.mixture import root_of
from steadfit.errors import ConvergenceError
from steadfit.problem.target import Target
from steadfit.runtime import progress

MAX_ROUNDS, STEPS = 400, 12
MOST_DENSE = 200
"""Above so many dimensions, correlations are not measured: that takes more chains than numbers."""
STRAGGLING = 10.0
"""Times the drop from the median log density to its lower quartile: about seven σ."""
SETTLED, SETTLED_ROUNDS = 1.25, 8
"""The excess spread that the chains must stay under, and for how many rounds."""


def settled(target: Target, chains: int) -> tuple[Tensor, Tensor, float]:
    """Positions (1, dim, count) from the posterior, a root of its covariance, and a step size.

    Whatever the posterior, the covariance of a number with minus its slope is one (Stein's
    identity). Chains that have yet to arrive have far more, or are still climbing.
    """
    dense = target.dim <= MOST_DENSE
    u = target.priors.sample(1, max(chains, 3 * target.dim if dense else 64)) / 4
    state, step, calm = hamiltonian.Chains(u, *target.gradient(u)), 0.25, 0
    for done in range(MAX_ROUNDS):
        progress("warming up", done / MAX_ROUNDS)
        root, before = _root(state, dense), state.log_density
        state, outcome = hamiltonian.transition(state, target.gradient, root, step, STEPS)
        step = min(step * math.exp(float(outcome.probability.mean()) - 0.8), 1.0)
        state = _without_stragglers(state)
        offsets = state.u - state.u.mean(2, keepdim=True)
        excess = -(offsets * state.gradient).mean()
        climbing = (state.log_density - before).median() > target.dim**0.5 / 4
        calm = calm + 1 if excess < SETTLED and not climbing else 0
        if calm == SETTLED_ROUNDS:
            return state.u, root_of(root @ root.mT), step
    raise ConvergenceError(
        f"The chains did not settle in these {target.dim:,} dimensions. Narrow the priors, or "
        "rewrite the model in less correlated parameters."
    )


def _without_stragglers(state: hamiltonian.Chains) -> hamiltonian.Chains:
    """A chain that is stuck far below the others starts again from one of them."""
    heights = state.log_density[0]
    low, middle = heights.quantile(torch.tensor([0.25, 0.5]))
    keeps_up = heights >= middle - STRAGGLING * (middle - low)
    others = torch.multinomial(keeps_up.double(), len(heights), replacement=True)
    chosen = torch.arange(len(heights)).where(keeps_up, others)
    return hamiltonian.Chains(*(part[..., chosen] for part in state))


def _root(state: hamiltonian.Chains, dense: bool) -> Tensor:
    """Of the geometric mean of the positions' covariance and the inverse of the slopes'.

    For a Gaussian that is its covariance, however far off the chains are.
    """
    u, slopes = state.u[0], state.gradient[0].nan_to_num(0.0, 0.0, 0.0)
    widths = (u.std(1) / slopes.std(1)).sqrt().nan_to_num(1.0, 1.0).clamp(1e-150, 1).unsqueeze(1)
    if not dense:
        return torch.diag_embed(widths.T)
    u, slopes = (each - each.mean(1, keepdim=True) for each in (u / widths, slopes * widths))
    axes, pulls = _axes(slopes)
    turned, sizes = _axes(pulls.unsqueeze(1) * (axes.T @ u))
    return (widths * (axes / pulls) @ (turned * sizes.sqrt())).unsqueeze(0)


def _axes(draws: Tensor) -> tuple[Tensor, Tensor]:
    """The principal axes and spreads, by SVD, which keeps twice the digits of a covariance."""
    axes, sizes, _ = torch.linalg.svd(draws.nan_to_num(0.0, 0.0, 0.0), full_matrices=False)
    return axes, sizes.clamp(min=1e-15 * sizes[0] + 1e-150) / draws.shape[1] ** 0.5
