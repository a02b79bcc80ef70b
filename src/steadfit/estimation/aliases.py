"""The aliases of a periodic model's optimum."""

from functools import partial

import torch
from torch import Tensor

from steadfit.engines.aliasing import ROUGH_DRAWS, has_room, scanned
from steadfit.engines.curvature import inverse_root
from steadfit.engines.optimizer import Optimum
from steadfit.engines.placing import GAIN
from steadfit.estimation.challenge import challenge
from steadfit.estimation.starts import Starts
from steadfit.problem.problem import Problem


def try_aliases(problem: Problem, simple: Problem, optimum: Optimum, starts: Starts) -> None:
    """For one object, scan each periodic parameter whose range a prior gives."""
    if not (rows := _scanned_rows(problem, starts)):
        return
    only = torch.arange(1)
    draw = partial(_draws, simple, optimum, starts, only)
    # A second period may show only once the first is right.
    for _ in rows:
        before, widths = optimum.value.clone(), inverse_root(optimum.curvature)[0][0].norm(dim=1)
        found = scanned(problem, optimum.u, widths, rows, draw).T.unsqueeze(0)
        if count := found.shape[2]:
            challenge(problem, optimum, only, lambda *_, found=found: found, count, count)
        if not (optimum.value > before + GAIN and problem.suspect(optimum.u.unsqueeze(-1))):
            break


def open_to_aliases(problem: Problem, simple: Problem, optimum: Optimum, starts: Starts) -> Tensor:
    """The objects of a catalogue whose priors leave room for an alias."""
    found = [torch.zeros(0, dtype=torch.long)]
    if rows := _scanned_rows(problem, starts):
        enough = (problem.rows.count >= problem.curve_dim).expand(problem.objects)
        for block, some in problem.blocks(enough.nonzero()[:, 0], 16):
            widths = inverse_root(optimum.curvature[block])[0].norm(dim=2)
            draws = _draws(simple, optimum, starts, block, ROUGH_DRAWS)
            rooms = [has_room(some, optimum.u[block], widths, row, draws) for row in rows]
            found.append(block[torch.stack(rooms).any(0)])
    return torch.cat(found)


def _scanned_rows(problem: Problem, starts: Starts) -> list[int]:
    return [row for row in problem.periodic if problem.priors.free[row] in starts.setup.given]


def _draws(simple: Problem, optimum: Optimum, starts: Starts, block: Tensor, count: int) -> Tensor:
    noise = optimum.u[block, simple.dim :, None].expand(-1, -1, count)
    return torch.cat([starts.cloud(simple.select(block), block, count), noise], 1)
