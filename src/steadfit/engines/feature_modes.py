"""The modes of a posterior whose model has narrow features, which could lie in many places."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from steadfit.engines.hunting import first_look, require_few_twins
from steadfit.engines.mixture import Mixture
from steadfit.engines.modes import (
    MAX_MODES,
    NEGLIGIBLE,
    RIVAL_DROP,
    Modes,
    best_of,
    climbed,
    distinct,
    that_matter,
)
from steadfit.engines.optimizer import near_mode
from steadfit.engines.placing import Placed, every_way, placed
from steadfit.engines.symmetries import images
from steadfit.engines.tempering import Population
from steadfit.problem.target import COSTLY, Target

ROVING = 100.0
"""A prior so many times wider than the posterior has room for a feature in other places."""


def on_features(target: Target, u: Tensor) -> Placed:
    """The point u (1, dim, 1), climbed and then moved onto the features that it misses."""
    here = near_mode(target, u[..., 0], iterations=15)
    return placed(target, here, partial(target.priors.sample, 1), jacobian=True)


def with_rivals(target: Target, found: Placed) -> Modes | None:
    """The modes that matter. They are hunted on the few points that tell them from that found."""
    if not len((best := climbed(target, found.optimum.u)).u):
        return None
    arena, mixture = target.focused(best.u), best.mixture()
    rivals = first_look(arena, replace(Population.of(mixture.sample(512)), mixture=mixture))
    rivals = distinct(climbed(arena, torch.cat([best.u, every_way(arena)])), rivals)
    near = torch.cat([best.u, rivals.u[rivals.value > rivals.value[:1] - RIVAL_DROP]])
    modes = that_matter(target, target, distinct(climbed(target, near[:MAX_MODES]), best))
    if modes is None or (twins := images(arena, modes.u)) is None:
        return None
    if len(twins) > len(modes.u):
        modes = distinct(climbed(target, twins[: 2 * MAX_MODES]), modes)
        require_few_twins(modes)
    return that_matter(target, target, modes)


def elsewhere(target: Target, population: Population) -> Modes | None:
    """The modes of a narrow feature, if it could also lie where the population has not been."""
    if not target.placeable:
        return None
    best = best_of(target, population.u)
    prior = (population.history or [Mixture.matching(target.priors.sample(1, 64))])[0]
    narrow = prior.roots[0, 0].norm(dim=1) > ROVING * population.u[0].std(1)
    roving = narrow.any() and (narrow & target.local(best[..., 0])).any()
    # A model whose every part is firmly in use across the data has none to spare for a feature.
    if narrow.all() and not roving and target.cost > COSTLY:
        return None
    if not (roving or target.unexplained(best)):
        return None
    found = on_features(target, best)
    return with_rivals(target, found) if roving or found.moved or found.rivalled else None


def indispensable(target: Target, modes: Modes) -> bool:
    """Whether redrawing any one number from its prior loses about what the best mode's width says.

    The position of a faint line loses little, and much of its posterior may then lie elsewhere.
    """
    fresh, u = target.priors.sample(1, 15), modes.u[:1, :, None]
    trials = torch.where(torch.eye(target.dim, dtype=torch.bool).unsqueeze(-1), fresh, u)
    drops = (target.likelihood(u) - target.likelihood(trials)).median(1).values
    narrowing = fresh[0].std(1) / modes.root[0].norm(dim=1)
    # Moving a line loses twice what removing it does, which also frees its other numbers.
    ample = 2 * (NEGLIGIBLE + 2 * narrowing.log())
    return bool((drops + 2 > ample.minimum(narrowing.square() / 40)).all())
