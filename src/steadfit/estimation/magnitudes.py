"""Starts for parameters that may lie many decades from any guess, as in cgs units."""

import torch
from torch import Tensor

from steadfit.engines.optimizer import Optimum
from steadfit.estimation.challenge import challenge
from steadfit.estimation.starts import Starts
from steadfit.problem.coordinates import standard_normal
from steadfit.problem.problem import Problem

CANDIDATES, CLIMBS = 2048, 8
DECADES = 4.0
"""The width of the range of logarithms that is tried."""
SCALING_POINTS = 64


def try_other_magnitudes(
    simple: Problem, optimum: Optimum, objects: Tensor, starts: Starts
) -> None:
    """Change `optimum` in place, for the parameters that have neither a start nor a prior.

    No draw would hit an amplitude of 1e-22. So in each candidate one parameter is taken for the
    amplitude, and multiplied by the factor that brings the curve closest to the data.
    """
    known = {*starts.start, *starts.setup.given}
    unknown = torch.tensor([name not in known for name in simple.priors.free])
    if not unknown.any():
        return

    def cloud(some: Problem, block: Tensor) -> Tensor:
        u = starts.cloud(some, block, CANDIDATES)
        changed = unknown.unsqueeze(1) & (torch.rand(u.shape) < 0.5)
        u = torch.where(changed, 10 ** (DECADES * standard_normal(*u.shape)), u)
        arena = some.thinned(SCALING_POINTS)
        factor = torch.cat([_best_factor(arena, u[..., chunk]) for chunk in arena.chunks(u)], 1)
        amplitude = torch.multinomial(unknown.double(), CANDIDATES, replacement=True)
        u[:, amplitude, torch.arange(CANDIDATES)] *= factor
        return u

    challenge(simple, optimum, objects, cloud, CLIMBS, CANDIDATES)


def _best_factor(problem: Problem, u: Tensor) -> Tensor:
    rows, curve = problem.rows, problem.curve_at(problem.priors.constrain(u))[0]
    size = curve.abs().amax(0)
    shape = curve / size  # Its square could overflow or vanish.
    return (rows.total(shape * rows.y) / rows.total(shape.square()) / size).nan_to_num(
        1.0, 1.0, 1.0
    )
