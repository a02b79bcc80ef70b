"""A deeper search for when many points are called outliers, and the good ones may be a minority.

The curve may then have settled on the outliers, or between two sequences. Neither a start near the
plain fit nor a curve that half of the points agree on leads away from there.
"""

from functools import partial

import torch
from torch import Tensor

from steadfit.engines.optimizer import Optimum
from steadfit.estimation.challenge import challenge
from steadfit.problem import consensus
from steadfit.problem.problem import Problem

CROWDED = 0.25
"""From this share of outliers on, an optimum is in doubt."""
WIDE_SCATTER = 5.0
"""In error bars."""
FITS = 96
CLIMBS = 6
"""Both for each kind of start."""
KINDS = 4
ROUNDS = 3


def try_minorities(problem: Problem, optimum: Optimum, plain: Tensor) -> None:
    """Improve `optimum` in place. `plain` (objects, curve's numbers) is the fit to all points."""
    if not consensus.applies(problem):
        return
    # A curve through a few chosen points gains about so much by chance.
    objects, margin = torch.arange(problem.objects), problem.curve_dim + 2.0
    for _ in range(ROUNDS):
        crowded = [_crowded(some, optimum.u[at, :, None]) for at, some in problem.blocks(objects)]
        objects = objects[torch.cat(crowded) | ~optimum.converged[objects]]
        before, starts = optimum.value[objects], partial(_starts, optimum, plain)
        challenge(problem, optimum, objects, starts, KINDS * CLIMBS, KINDS * FITS, margin)
        if not len(objects := objects[optimum.value[objects] > before]):
            return


def _crowded(problem: Problem, u: Tensor) -> Tensor:
    """Whether there are many outliers, or a scatter so wide that it could be hiding them."""
    arena = problem.thinned(consensus.POINTS)
    crowded = arena.outlier_count(u) > CROWDED * arena.rows.count
    if not arena.has_rivals or arena.rows.variance is None:
        return crowded
    scatter = arena.split(u)[1]["scatter"]
    return crowded | (scatter.square() > WIDE_SCATTER**2 * arena.rows.typical_variance)[:, 0]


def _starts(optimum: Optimum, plain: Tensor, problem: Problem, block: Tensor) -> Tensor:
    """Curves through a quarter of all points, and through half of those now called outliers."""
    arena, u = problem.thinned(consensus.POINTS), optimum.u[block]
    outlying = arena.outlier_probability(u.unsqueeze(-1)) > 0.5
    # The optimum may have lost a feature altogether, and be no place to linearise about.
    other = torch.cat([plain[block], u[:, problem.curve_dim :]], 1)
    curves = [
        consensus.consensus(arena, base, FITS, halvings, among)
        for base in (u, other)
        for halvings, among in ((2, None), (1, outlying))
    ]
    return torch.cat(curves, 2)
