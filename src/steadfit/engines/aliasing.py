"""Scanning a periodic model's frequencies for aliases of the mode in hand.

An alias fits nearly as well as the truth, so a good fit says nothing against one, and a subset of
the points may well prefer it. The scan runs on the fewest points that show the known mode plainly,
where trials are cheapest, and what it finds is judged on all of them.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from steadfit.engines.modes import NEGLIGIBLE, Modes, climbed, distinct, that_matter
from steadfit.engines.tempering import Population
from steadfit.problem.target import IMPOSSIBLE, Draw, Target
from steadfit.runtime import progress

BINS, CLIMBS = 96, 24
"""The best trials of so many stretches of the prior compete for so many climbs."""
LEAST_RADIANS = 12.0
"""A prior that turns the curve through less, as that of a phase does, has no room for an alias."""
ROUGH_BINS, ROUGH_DRAWS = 8, 128
NUDGE = 0.3
"""In widths of the mode: the step across which the curve's pace is measured."""
TRIALS_A_WIDTH, TRIALS_A_RADIAN = 2, 32
"""Whichever gives fewer: precise data make a mode narrow, but not the slopes that lead to it."""
BUDGET = 2e9
"""The most trials along one number, times the cost of each."""
EDGE = 3.5
"""In logits: within 3% of the end of a range."""
STEP = 2**13
PLAINLY = 2 * NEGLIGIBLE


def aliases(target: Target, population: Population) -> Modes | None:
    """The modes that matter, if the population's mode has aliases within the prior."""
    if not target.periodic:
        return None
    some = population.u[..., :: -(-population.u.shape[2] // 16)]
    known = target.highest(some)[..., 0]
    widths = population.mixture.within()[0].norm(dim=1)
    found = scanned(target, known, widths, target.periodic, partial(target.priors.sample, 1))
    if not len(found):
        return None
    return that_matter(target, target, distinct(climbed(target, torch.cat([known, found])), None))


def has_room(target: Target, known: Tensor, widths: Tensor, row: int, draws: Tensor) -> Tensor:
    """For each object, whether its `draws` along `row` cover several cycles of the curve.

    `known` and `widths` (objects, dim) describe the mode in hand.
    """
    edges = _edges(draws[:, row], ROUGH_BINS)
    pace = _pace(target, known, widths, row, edges)[:, 1:]
    # A mode that has no width, because it fits nothing, rules nothing out.
    return ~((pace * edges.diff()).sum(1) < LEAST_RADIANS)


def _edges(draws: Tensor, bins: int) -> Tensor:
    return draws.quantile(torch.linspace(0, 1, bins + 1), dim=1).T


def _pace(target: Target, known: Tensor, widths: Tensor, row: int, edges: Tensor) -> Tensor:
    """`Target.pace` at the mode itself, and then in the middle of each bin."""
    u = known.unsqueeze(-1).repeat(1, 1, edges.shape[1])
    u[:, row, 1:] = (edges[:, 1:] + edges[:, :-1]) / 2
    step = torch.zeros_like(known)
    step[:, row] = torch.fmin(NUDGE * widths[:, row], 1e-3 * (edges[:, -1] - edges[:, 0]))
    return target.pace(u, step.unsqueeze(-1)) / step[:, row, None]


def scanned(
    target: Target, known: Tensor, widths: Tensor, rows: Sequence[int], draw: Draw
) -> Tensor:
    """Points (count, dim) that fit about as well as `known` or better, from scans along `rows`.

    There are none if `known` has no rival.
    """
    draws, widths = draw(16 * BINS), widths.unsqueeze(0)
    rows = [row for row in rows if has_room(target, known, widths, row, draws)]
    for arena in filter(None, (target.sketch(), *target.ladder(), target)) if rows else ():
        here = climbed(arena, known)
        if not len(here.u):
            continue
        scans = [_scan(arena, here, row, _edges(draws[:, row], BINS), draw) for row in rows]
        if arena is target or all(here.value - typical > PLAINLY for _, typical in scans):
            modes = distinct(climbed(arena, torch.cat([starts for starts, _ in scans])), here)
            if len(wrapped := _wrapped(arena, modes.u)):
                modes = distinct(climbed(arena, wrapped), modes)
            kept = modes.value > modes.value[0] - PLAINLY
            unrivalled = kept.sum() == 1 and modes.value[0] < here.value + 1
            return known[:0] if unrivalled else modes.u[kept]
    return known[:0]


def _periodic_mask(target: Target) -> Tensor:
    return torch.tensor([row in target.periodic for row in range(target.dim)])


def _wrapped(target: Target, u: Tensor) -> Tensor:
    """Where a climb has stopped at one end of a phase's range, a start at the other end."""
    stopped = _periodic_mask(target) & target.priors.nonlinear & (u.abs() > EDGE)
    return torch.where(stopped, -EDGE * u.sign(), u)[stopped.any(1)]


def _scan(
    target: Target, mode: Modes, row: int, edges: Tensor, draw: Draw
) -> tuple[Tensor, Tensor]:
    """The best starts (CLIMBS, dim) along one number, and the density of a typical stretch."""
    known, widths = mode.u.unsqueeze(-1), mode.root.norm(dim=2)
    # Peaks are the narrower the faster the curve changes: far narrower at short periods.
    pace = _pace(target, mode.u, widths, row, edges)[0]
    starts, lengths = edges[0, :-1], edges[0].diff()
    needs = (pace[1:] / pace[0]).nan_to_num(1.0, 1.0) * lengths * TRIALS_A_WIDTH / widths[0, row]
    needs = torch.fmin(needs, TRIALS_A_RADIAN * pace[1:] * lengths).clamp(16, BUDGET)
    trials = int(min(float(needs.sum()), BUDGET / target.cost))
    periodic = _periodic_mask(target).unsqueeze(1)
    best, heights = mode.u.T.repeat(1, BINS), torch.full((BINS,), IMPOSSIBLE)
    for done in range(0, trials, STEP):
        fresh = draw(count := min(STEP, trials - done))
        # An alias has the same amplitude and level, but may have any phase. Half of the trials
        # seek that among all the numbers, for a model that writes it as a sine and a cosine.
        changed = torch.rand(fresh.shape) < 1.5 / target.dim
        phases = periodic & (torch.rand(fresh.shape) < 2 / len(target.periodic))
        u = torch.where(torch.where(torch.arange(count) % 2 == 0, changed, phases), fresh, known)
        bins = torch.multinomial(needs, count, replacement=True)
        u[0, row] = starts[bins] + lengths[bins] * torch.rand(count)
        values = target.log_density(u)[0]
        heights.scatter_reduce_(0, bins, values, "amax")
        records = values == heights[bins]
        best[:, bins[records]] = u[0][:, records]
        progress("searching for aliases", done / trials)
    return best.T[heights.topk(CLIMBS).indices], heights.median()
