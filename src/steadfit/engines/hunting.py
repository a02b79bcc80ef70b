"""Hunting for narrow modes, which a tempered population can walk past.

The right period of a sinusoid may fill a millionth of its prior. Tempering then settles on some
peak of the noise, and looks converged. Trying very many points once each, and climbing from the
best, finds such a mode far sooner than a larger population would.
"""

import torch
from torch import Tensor

from steadfit.engines.modes import (
    FEW_MODES,
    MAX_MODES,
    NEGLIGIBLE,
    Modes,
    arena_for,
    climbed,
    climbed_from,
    distinct,
    partly_kept,
    that_matter,
)
from steadfit.engines.tempering import Population
from steadfit.errors import ConvergenceError
from steadfit.problem.target import IMPOSSIBLE, Target
from steadfit.runtime import progress

FIRST_TRIALS = 2**15
RUGGED_TRIALS = 2**20
MAX_TRIALS = 2**23
FAR = 0.05
"""As a fraction of the prior's interquartile range."""
REPEATS = 3
BUDGET = 8e9
"""The most trials, times the cost of one."""
CLIMBS = 24
CLIMB_BUDGET = 2e6
"""The most climbs at once, times the cost of a Hessian."""
UNANIMOUS = 0.4
"""The share of all climbs, failed ones included, that must end at the only mode."""
TWIN_GAP = 0.05
"""Modes whose log densities are this close are equally good."""
TWIN_PATIENCE = 20
"""The search for twins ends after this many fruitless climbs for each one known."""


def rival_modes(target: Target, population: Population) -> Modes | None:
    """The modes reached from the target's own suggestions."""
    arena = arena_for(target)
    count = int(min(max(2e6 / arena.cost, 64), 256))
    groups = arena.rivals(population.u[..., torch.randint(population.u.shape[2], (count,))])
    best = arena.log_density(groups.flatten(2)).view(groups.shape[2:]).argmax(1)
    starts = groups[0][:, torch.arange(len(best)), best].T
    return climbed_from(target, starts)


def hunt(target: Target, population: Population) -> Modes | None:
    """The modes that matter. A subset of long data is trusted only if it shows a clear winner."""
    arena = arena_for(target)
    if arena is not target:
        modes = first_look(arena, population)
        if _few(arena, modes) or (_leads(modes) and modes.visits[0] >= REPEATS):
            return that_matter(target, arena, modes)
    return with_twins(target, that_matter(target, target, _exhaustive(target, population)))


def first_look(target: Target, population: Population) -> Modes:
    trials = int(min(FIRST_TRIALS, BUDGET / target.cost / 64))
    return distinct(climbed(target, _promising(target, population, trials)), None)


def _few(target: Target, modes: Modes) -> bool:
    """Whether the climbs keep ending at the same few modes, of which the best fits the data."""
    if not 0 < len(modes.u) <= FEW_MODES or modes.visits[0] < REPEATS:
        return False
    # A poor fit is no reason to go on if nearly every climb, from wherever, ends at it.
    unanimous = len(modes.u) == 1 and modes.visits[0] >= UNANIMOUS * _affordable(target, CLIMBS)
    return bool(unanimous) or not target.suspect(modes.u[:1, :, None])


def _leads(modes: Modes) -> bool:
    """Whether the best mode stands clear of the field, as a peak of the noise would not."""
    field = modes.value[min(FEW_MODES, len(modes.u)) - 1 :][:1]
    return len(modes.u) > 1 and bool(modes.value[0] - field > NEGLIGIBLE)


def _exhaustive(target: Target, population: Population) -> Modes:
    """Search until the best mode has been found again, or a mode as narrow could not be missed."""
    modes = first_look(target, population)
    most = min(MAX_TRIALS, BUDGET / target.cost)
    spent = min(FIRST_TRIALS, most / 64)
    known = target.log_density(population.u[..., :256]).max()
    while len(modes.u) and not _few(target, modes):
        repeated = modes.visits[0] >= REPEATS or modes.value[0] < known + target.dim
        wanted = min(RUGGED_TRIALS, most / 8)
        if not _leads(modes):
            wanted = max(wanted, min(_trials_to_cover(modes), RUGGED_TRIALS))
        elif not target.suspect(modes.u[:1, :, None]):
            wanted /= 4  # A good fit is in hand, and its numbers lead the way to any equal.
        if repeated and spent >= wanted:
            break
        if spent >= most:
            if modes.visits[0] > 1 and spent >= wanted / 2:
                break
            raise ConvergenceError(
                "The posterior has too many narrow modes to be sure that the best was found. "
                "Narrow the prior on the period, position or other parameter that has them."
            )
        trials = min(max(spent, wanted / 4), 2 * RUGGED_TRIALS, most - spent + 1)
        modes = distinct(climbed(target, _promising(target, population, int(trials))), modes)
        spent += trials
    return modes


def _trials_to_cover(modes: Modes) -> float:
    """Enough trials to land several times in a mode, along the number where modes differ most."""
    if len(modes.u) <= FEW_MODES:
        return 0.0
    widths = modes.root.norm(dim=2).median(0).values
    return float((modes.u.std(0) / widths).max()) * 5


def _promising(target: Target, population: Population, trials: int) -> Tensor:
    """The best of many trials: particles with some or all numbers redrawn from the prior.

    Trials on the slopes of the known mode would take every place, and hide its equal elsewhere. So
    for each number, those that are far from that mode in it also compete among themselves.
    """
    mixture, count = population.mixture, population.u.shape[2]
    known = mixture.log_prob(population.u).quantile(0.02)
    record, holder = target.likelihood(population.u[..., :256])[0].max(0)
    quartiles = target.priors.sample(1, 256)[0].quantile(torch.tensor([0.25, 0.75]), dim=1)
    reach = FAR * quartiles.diff(dim=0).T
    climbs = _affordable(target, CLIMBS * (1 if trials <= FIRST_TRIALS else 4))
    places = [climbs // 2, *[max(climbs // (2 * target.dim), 1)] * target.dim]
    step = int(min(trials, 2**14, max(1e8 / target.cost, 256)))
    points, scores = torch.zeros(target.dim, 0), torch.zeros(len(places), 0)
    for done in range(0, trials, step):
        particles = population.u[..., torch.randint(count, (step,))]
        u = partly_kept(particles, target.priors.sample(1, step))
        value = target.likelihood(u)
        far = (u[0] - population.u[0, :, holder, None]).abs() > reach
        contests = torch.cat([value, torch.where(far, value, IMPOSSIBLE)])
        finalists = contests.topk(min(step, 256)).indices.unique()
        # Trials no better than the population, and among it, teach nothing.
        stale = (mixture.log_prob(u[..., finalists]) > known) & (value[:, finalists] < record)
        points = torch.cat([points, u[0][:, finalists]], 1)
        scores = torch.cat([scores, contests[:, finalists].masked_fill(stale, IMPOSSIBLE)], 1)
        winners = [
            row.topk(min(n, len(row))).indices for row, n in zip(scores, places, strict=True)
        ]
        kept = torch.cat(winners).unique()
        points, scores = points[:, kept], scores[:, kept]
        progress("searching for modes", done / trials)
    return points.T


def _affordable(target: Target, climbs: int) -> int:
    return min(climbs, max(int(CLIMB_BUDGET / (target.cost * target.dim)), FEW_MODES + 2))


def with_twins(target: Target, modes: Modes | None) -> Modes | None:
    """Complete a set of equally good modes, such as interchangeable components give.

    The most promising starts all lead to the twins already known, so these climbs start anywhere.
    """
    if modes is None or _twins(modes) < 2:
        return modes
    arena, barren = arena_for(target), 0
    climbs = _affordable(arena, 4 * CLIMBS)
    while barren * climbs < TWIN_PATIENCE * (known := _twins(modes)):
        draws = arena.priors.sample(1, 64 * climbs)
        best = arena.likelihood(draws).view(climbs, 64).argmax(1) + 64 * torch.arange(climbs)
        found = climbed(arena, draws[0].T[best], 60)
        if arena is not target and len(found.u):
            found = climbed(target, distinct(found, None).u[:MAX_MODES])
        modes = distinct(found, modes)
        barren = 0 if _twins(modes) > known else barren + 1
        require_few_twins(modes)
        progress("searching for modes", barren * climbs / (TWIN_PATIENCE * known))
    return that_matter(target, target, modes)


def require_few_twins(modes: Modes) -> None:
    if _twins(modes) >= MAX_MODES:
        raise ConvergenceError(
            f"The posterior has over {MAX_MODES} equally good modes. If components of the "
            "model can swap places, give them priors that do not overlap. Confine a periodic "
            "parameter to one period."
        )


def _twins(modes: Modes) -> int:
    return int((modes.value > modes.value.max() - TWIN_GAP).sum())
