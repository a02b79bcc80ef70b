"""From the fit of the curve alone to the optimum of the curve and the noise together."""

from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.engines.curvature import inverse_root
from steadfit.engines.kinks import summit
from steadfit.engines.optimizer import Optimum, led_in, scout
from steadfit.estimation.starts import CANDIDATES, Starts
from steadfit.problem.plain import PlainProblem, plain
from steadfit.problem.problem import Problem

FAIR_RUNGS, FAIR_SHARE = 8, 0.4
"""The size of a fair subset, and the least share of its due information in any direction."""
FEWEST_OUTLIERS = 10


def final_tolerance(problem: Problem) -> float:
    return 1e-14 if problem.objects == 1 else 1e-10


class Whole(NamedTuple):
    """The whole problem, and the fit of the curve alone from which its climbs start."""

    problem: Problem
    starts: Starts
    simple: PlainProblem | None
    first: Optimum

    def cloud(self, some: Problem, block: Tensor, count: int = CANDIDATES) -> Tensor:
        part = None if self.simple is None else self.simple.select(block)
        return self.starts.with_noise(some, part, self.first.take(block), block, count)

    def finish(self, tolerance: float | None = None) -> Optimum:
        """The top of the hill that the plain fit leads to."""
        return summit(self.problem, self.start(), tolerance or final_tolerance(self.problem))

    def start(self) -> Tensor:
        """The plain fit with a guess at the noise, and with any outliers already let in."""
        problem, start = self.problem, self.first.u
        if problem.dim > problem.curve_dim:
            blocks = problem.blocks(torch.arange(problem.objects))
            start = torch.cat([self.cloud(some, block, 1)[..., 0] for block, some in blocks])
        if problem.noise.outliers:
            arena = self._fair_subset()
            if not problem.noise.scatter:
                # Outliers can drag the plain fit many error bars away, where all is flat.
                start = led_in(arena, start, False, torch.arange(problem.dim) >= problem.curve_dim)
            if arena is not problem:
                near = scout(arena, start, tolerance=1.0, iterations=40)
                # With no outlier in the subset their share runs to zero, and is slow to return.
                if arena.outlier_count(near.u.unsqueeze(-1)) > FEWEST_OUTLIERS:
                    start = near.u
        return start

    def _fair_subset(self) -> Problem:
        """Some points of a long table, if they bear on each parameter as all do; else the whole."""
        problem, count = self.problem, FAIR_RUNGS * self.problem.first_rung
        if problem.objects > 1 or self.simple is None or problem.points < 3 * count:
            return problem
        if len(problem.inputs) > 1 or (subset := problem.thinned(count)) is problem:
            return problem
        simple = plain(subset, self.simple.priors, lambda: self.starts.setup.scales.spread)
        root = inverse_root(self.first.curvature)[0]
        shares = root.mT @ simple.hessian(self.first.u)[1] @ root * (problem.points / count)
        least = torch.linalg.eigvalsh(shares.nan_to_num(0.0, 0.0, 0.0)).min()
        return subset if least > FAIR_SHARE else problem
