"""Scanning a periodic model's frequencies for aliases of the mode in hand.

An alias fits nearly as well as the truth, so a good fit says nothing against one, and a subset of
the points may well prefer it. The scan runs on the fewest points that show the known mode plainly,
where trials are cheapest, and what it finds is judged on all of them.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from steadfit.engines.modes import NEGLIGIBLE, Modes, climbed, distinct, that_matter
from steadfit.engines.tempering import Population
from steadfit.problem.target import IMPOSSIBLE, Target
from steadfit.runtime import progress

BINS, CLIMBS = 96, 24
"""The best trials of so many stretches of the prior compete for so many climbs."""
LEAST_WIDTHS = 100
"""A prior that spans fewer of the mode's widths has no room for an alias that tempering missed."""
TRIALS_A_WIDTH = 2
BUDGET = 2e9
"""The most trials along one number, times the cost of each."""
STEP = 2**13
PLAINLY = 2 * NEGLIGIBLE


Draw = Callable[[int], Tensor]
"""So many random points (1, dim, count), which cover the range to be scanned."""


def aliases(target: Target, population: Population) -> Modes | None:
    """The modes that matter, if the population's mode has aliases within the prior."""
    if not target.periodic:
        return None
    some = population.u[..., :: -(-population.u.shape[2] // 16)]
    known = target.highest(some)[..., 0]
    widths = population.mixture.within()[0].norm(dim=1)
    found = scanned(target, known, widths, target.periodic, partial(target.priors.sample, 1))
    if len(found) < 2:
        return None
    return that_matter(target, target, distinct(climbed(target, torch.cat([known, found])), None))


def scanned(
    target: Target, known: Tensor, widths: Tensor, rows: Sequence[int], draw: Draw
) -> Tensor:
    """Points (count, dim) that fit about as well as `known`, from scans along `rows`."""
    edges = draw(16 * BINS)[0].quantile(torch.linspace(0, 1, BINS + 1), dim=1).T
    spans = 2 * (edges[:, 3 * BINS // 4] - edges[:, BINS // 4])
    rows = [row for row in rows if spans[row] > LEAST_WIDTHS * widths[row]]
    for arena in filter(None, (target.sketch(), *target.ladder(), target)) if rows else ():
        here = climbed(arena, known)
        if not len(here.u):
            continue
        trials = (TRIALS_A_WIDTH * spans / here.root[0].norm(dim=1)).tolist()
        scans = [_scan(arena, here.u, row, edges[row], trials[row], draw) for row in rows]
        if arena is target or all(here.value - typical > PLAINLY for _, typical in scans):
            modes = distinct(climbed(arena, torch.cat([starts for starts, _ in scans])), here)
            return modes.u[modes.value > modes.value[0] - PLAINLY]
    return known


def _scan(
    target: Target, known: Tensor, row: int, edges: Tensor, trials: float, draw: Draw
) -> tuple[Tensor, Tensor]:
    """The best starts (CLIMBS, dim) along one number, and the density of a typical stretch."""
    trials = int(min(max(trials, 16 * BINS), BUDGET / target.cost))
    best, heights = known.T.repeat(1, BINS), torch.full((BINS,), IMPOSSIBLE)
    for done in range(0, trials, STEP):
        fresh = draw(min(STEP, trials - done))
        # An alias has the same amplitude and level, but may have any phase.
        u = torch.where(torch.rand(fresh.shape) < 1.5 / target.dim, fresh, known.unsqueeze(-1))
        u[:, row] = fresh[:, row]
        values, bins = target.log_density(u)[0], torch.bucketize(u[0, row], edges[1:-1].clone())
        heights.scatter_reduce_(0, bins, values, "amax")
        records = values == heights[bins]
        best[:, bins[records]] = u[0][:, records]
        progress("searching for aliases", done / trials)
    return best.T[heights.topk(CLIMBS).indices], heights.median()
