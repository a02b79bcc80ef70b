"""The distinct optima of a posterior: climbing to them, and turning them into a proposal."""

from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.engines.curvature import inverse_root
from steadfit.engines.mixture import Mixture, root_of
from steadfit.engines.optimizer import near_mode
from steadfit.engines.tempering import Population
from steadfit.likelihoods import LOG_ROOT_TWO_PI
from steadfit.problem.coordinates import standard_normal
from steadfit.problem.target import COSTLY, IMPOSSIBLE, Target

FEW_MODES = 4
NEGLIGIBLE = 12.0
"""A mode this far below the best, in ln evidence, is dropped."""
RIVAL_DROP = 2 * NEGLIGIBLE
"""In ln L: a peak that is lower by more could not make up for it in width."""
MAX_MODES = 32


class Modes(NamedTuple):
    """Distinct optima of one object, the highest first."""

    u: Tensor
    value: Tensor
    root: Tensor
    visits: Tensor
    """How many climbs ended at each."""

    @property
    def log_evidence(self) -> Tensor:
        """By the Laplace approximation."""
        log_widths = self.root.diagonal(dim1=1, dim2=2).log() + LOG_ROOT_TWO_PI
        return self.value + log_widths.sum(1)

    def mixture(self) -> Mixture:
        # Flattened, since the Laplace approximation may understate a mode by a large factor.
        log_weights = (self.log_evidence / 2).log_softmax(0).unsqueeze(0)
        widening = 1 + 0.4 / self.u.shape[1]
        return Mixture(log_weights, self.u[None, :, :, None], widening * self.root.unsqueeze(0))


def arena_for(target: Target) -> Target:
    """The target on as many of its points as a search can afford."""
    rungs = (*target.ladder(), target)
    return next((rung for rung in reversed(rungs) if rung.cost <= COSTLY), rungs[0])


def best_of(target: Target, u: Tensor) -> Tensor:
    """The densest (objects, dim, 1) of a few of the draws."""
    return target.highest(u[..., :: -(-u.shape[2] // 8)])


def climbed_from(target: Target, starts: Tensor) -> Modes | None:
    """The modes that matter among those reached from `starts` (count, dim)."""
    arena = arena_for(target) if len(starts) > 1 else target
    found = climbed(arena, starts, iterations=40 if len(starts) > 1 else 200)
    return that_matter(target, arena, distinct(found, None))


def that_matter(target: Target, arena: Target, modes: Modes) -> Modes | None:
    """The likeliest modes, climbed again on all the points if the search used only some."""
    if arena is not target and len(modes.u):
        modes = distinct(climbed(target, modes.u[:FEW_MODES]), None)
    if not len(modes.u):
        return None
    evidence = modes.log_evidence
    order = evidence.argsort(descending=True)[: int((evidence > evidence.max() - NEGLIGIBLE).sum())]
    return Modes(*(tensor[order[:MAX_MODES]] for tensor in modes))


def partly_kept(old: Tensor, fresh: Tensor) -> Tensor:
    """Fresh points with some numbers, but never all, taken from old ones.

    Keeping what a fit has right, such as a continuum, makes a trial far likelier to find the rest.
    """
    _, dim, count = fresh.shape
    kept = torch.rand(fresh.shape, dtype=torch.float32) < 1.3 * torch.rand(count) - 0.3
    kept[:, torch.randint(dim, (count,)), torch.arange(count)] = False
    return torch.where(kept, old, fresh)


def climbed(target: Target, starts: Tensor, iterations: int = 30) -> Modes:
    if target.differentiable:
        optima = near_mode(target, starts, iterations)
        root, null = inverse_root(optima.curvature)
        u, value, root = optima.u, optima.value, root_of(root @ root.mT)
        sound = optima.converged & ~null.any(1)
    else:
        u, value = climb_blindly(target, starts, jacobian=True)
        root, sound = torch.diag_embed(_widths(target, u, value)), value > IMPOSSIBLE / 2
    return Modes(u[sound], value[sound], root[sound], torch.ones_like(value[sound]))


def climb_blindly(
    target: Target, starts: Tensor, jacobian: bool, scale: Tensor | None = None, rounds: int = 60
) -> tuple[Tensor, Tensor]:
    """Climb without a gradient, by random steps whose size adapts for each number of each start."""
    u, rows = starts.clone(), torch.arange(len(starts))
    value = target.log_density(u.unsqueeze(-1), jacobian)[:, 0]
    scale = torch.full_like(u, 1e-2) if scale is None else scale.clone()
    for _ in range(rounds):
        shape = (*u.shape, 16)
        steps = (
            scale.unsqueeze(-1) * standard_normal(*shape) * (1.5 * standard_normal(*shape)).exp()
        )
        steps *= torch.rand(shape) < 2 / u.shape[1]
        reached, index = target.log_density(u.unsqueeze(-1) + steps, jacobian).max(1)
        better, step = (reached > value).unsqueeze(1), steps[rows, :, index]
        u, value = u + better * step, torch.maximum(value, reached)
        scale = torch.where(
            better, torch.where(step != 0, (scale * step.abs()).sqrt(), scale), 0.6 * scale
        )
    return u, value


def _widths(target: Target, u: Tensor, value: Tensor) -> Tensor:
    """How far each number can move, on either side, before the density falls by a factor e²."""
    lengths = torch.logspace(-10, 0, 31)
    steps = (torch.eye(u.shape[1]).unsqueeze(-1) * torch.cat([lengths, -lengths])).flatten(1)
    drop = value.unsqueeze(1) - target.log_density(u.unsqueeze(-1) + steps)
    within = (drop.view(*u.shape, 2, -1) < 2).cumprod(-1).sum(-1).amax(-1)
    return lengths[within.clamp(max=len(lengths) - 1)]


def distinct(found: Modes, earlier: Modes | None) -> Modes:
    """Merge the climbs that ended within a few widths of a higher one."""
    if earlier is not None:
        found = Modes(*(torch.cat(pair) for pair in zip(found, earlier, strict=True)))
    u, value, root, visits = (tensor[found.value.argsort(descending=True)] for tensor in found)
    if not len(u):
        return found
    offsets = torch.linalg.solve_triangular(root, (u - u.unsqueeze(1)).mT, upper=False)
    near = offsets.square().sum(1) < 4 * u.shape[1]
    leader = near.int().argmax(0)
    kept = leader == torch.arange(len(u))
    visits = torch.zeros_like(visits).index_add_(0, leader, visits)
    return Modes(u[kept], value[kept], root[kept], visits[kept])


def with_modes(population: Population, modes: Modes) -> Mixture:
    """The population's mixture and a component at each mode, in proportion to their evidence."""
    found = modes.mixture()
    odds = float(modes.log_evidence.logsumexp(0) - population.log_evidence)
    if odds > NEGLIGIBLE:
        return found
    share = min(max(float(torch.tensor(odds - 1).sigmoid()), 0.02), 0.9)
    return Mixture.blend([found, population.mixture], [share, 1 - share])
