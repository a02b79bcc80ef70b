"""Searching the priors on the stand-in: by climbing where all climbs agree, else by tempering."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from steadfit.engines import weights
from steadfit.engines.curvature import inverse_root
from steadfit.engines.exploration import explore
from steadfit.engines.mixture import Mixture, root_of
from steadfit.engines.modes import NEGLIGIBLE
from steadfit.engines.optimizer import Optimum, maximize
from steadfit.engines.pool import draw
from steadfit.problem.coordinates import standard_normal
from steadfit.problem.target import Target
from steadfit.waterfall.scouting import Scout

GUIDE_DRAWS = 2048
GOOD_EFFICIENCY = 0.3
"""A proposal with this share of its draws effective needs no more than polishing."""
LEAST_EFFICIENCY = 0.05
STARTS_A_PARAMETER, MOST_STARTS = 8, 48
TRIALS = 16
"""Each climb starts from the best of so many draws from the prior."""
QUORUM = 10
"""The climbs that must reach one top. A twin of it is then missed once in 500 times at most."""
MOST_STEPS = 20
SEARCH_CHANNELS = 256
"""A wider spectrum is searched on so many of its channels."""


@dataclass
class Guide:
    """Equally weighted draws (1, dim, draws) of the model's free parameters, and a best one."""

    u: Tensor
    best: Tensor
    single: bool
    """Whether they form one roughly Gaussian mode."""


def efficiency(target: Target, proposal: Mixture, count: int) -> float:
    return float(draw(target, proposal, count).efficiency())


def search(scout: Scout) -> list[Guide]:
    """Draws on the stand-in's peaks and, if interference may have made those, on the others."""
    if (guide := _by_climbing(scout)) is not None:
        return [guide]
    guide = _by_tempering(scout)
    if scout.dim < 3 or (rest := scout.without_lures(_some(guide.u))) is None:
        return [guide]
    return [guide, _by_climbing(rest) or _by_tempering(rest)]


def _by_climbing(scout: Scout) -> Guide | None:
    """The Gaussian about the top, if that fits the data and has no rival."""
    count = min(STARTS_A_PARAMETER * (scout.dim + 1), MOST_STARTS)
    draws = scout.priors.sample(1, count * TRIALS)
    arena = scout.thinned(SEARCH_CHANNELS, draws[..., :4])
    groups = draws[0].unflatten(1, (count, TRIALS)).transpose(0, 1)
    starts = arena.highest(groups)[..., 0]
    widths = draws[0].quantile(torch.tensor([0.25, 0.75]), dim=1).diff(dim=0)[0]
    top = _agreed(_climbed(arena, starts, widths))
    if top is None:
        return None
    top = top if arena is scout else _climbed(scout, top.u, widths)
    centre, (root, null) = top.u.unsqueeze(-1), inverse_root(top.curvature)
    if null.any() or not top.converged or scout.suspect(centre):
        return None
    if efficiency(scout, Mixture.single(top.u, root_of(root @ root.mT)), 64) < GOOD_EFFICIENCY:
        return None
    return Guide(centre + root @ standard_normal(1, scout.dim, GUIDE_DRAWS), centre, True)


def _climbed(scout: Scout, starts: Tensor, widths: Tensor) -> Optimum:
    derivatives = partial(Scout.gauss_newton, widths=widths)
    return maximize(
        scout, starts, jacobian=True, derivatives=derivatives, tolerance=0.1, iterations=MOST_STEPS
    )


def _agreed(tops: Optimum) -> Optimum | None:
    """The highest top, if enough climbs reached it and all the others ended far below."""
    best = tops.take(tops.value.argmax(0, keepdim=True))
    offsets = tops.u - best.u
    arrived = ((offsets @ best.curvature[0]) * offsets).sum(1) < 4 * offsets.shape[1]
    rivals = ~arrived & (tops.value > best.value - NEGLIGIBLE)
    return best if arrived.sum() >= QUORUM and not rivals.any() else None


def _by_tempering(scout: Scout) -> Guide:
    population = explore(scout)
    u = population.u
    if population.mixture.components > 1:
        # A mode that was hunted down may be in the proposal, and not yet among the particles.
        pool = draw(scout, population.mixture, 2 * GUIDE_DRAWS)
        if float(pool.efficiency()) > LEAST_EFFICIENCY:
            u = pool.take(weights.resample(pool.log_weights, GUIDE_DRAWS)).u
    best = scout.highest(_some(u))
    return Guide(u, best, efficiency(scout, Mixture.matching(u), 128) > GOOD_EFFICIENCY)


def _some(u: Tensor) -> Tensor:
    return u[..., :: -(-u.shape[2] // 256)]
