"""The images of a mode when components swap places, or a width changes its sign.

Random climbs find such twins of a broad mode, but would never land on those of a narrow one.
"""

import math
from itertools import combinations

import torch
from torch import Tensor

from steadfit.engines.modes import MAX_MODES, RIVAL_DROP
from steadfit.problem.target import Target

MOST_MOVES = 4
"""The parameters of one component."""
MOST_TRIED, BUDGET = 1e5, 3e8
"""The most combinations of moves that are tried, and the most times the cost of each."""
SAME = 1e-6
"""In ln L."""


def images(target: Target, u: Tensor) -> Tensor | None:
    """Points (count, dim): u (modes, dim), and its images that the priors allow.

    It stops once there are too many to sample. None means that there are too many moves to try.
    """
    priors = target.priors
    values = priors.constrain(u.unsqueeze(-1))[:, priors.free_rows, 0]
    # A move is a signed permutation: entry k of its row picks from the values and their negatives.
    moves = _allowed(target, values[0], _single_moves(target.dim))
    most = min(BUDGET / target.cost, MOST_TRIED)
    sizes = [size for size in range(1, MOST_MOVES + 1) if math.comb(len(moves), size) <= most]
    if len(sizes) < MOST_MOVES - 1:
        return None
    tried = torch.cat([_combined(moves, size) for size in sizes])
    level = target.likelihood(u[:1, :, None])
    symmetries = (
        tried[(target.likelihood(_opened(target, values[0], tried)) - level).abs()[0] < SAME]
        if len(tried)
        else tried
    )
    while len(values) <= MAX_MODES and len(symmetries):
        more = torch.cat(
            [values, *(_moved(point, _allowed(target, point, symmetries)) for point in values)]
        ).unique(dim=0)
        if len(more) == len(values):
            break
        values = more
    return priors.unconstrain(values.unsqueeze(-1))[..., 0]


def _single_moves(dim: int) -> Tensor:
    rows = torch.arange(dim)
    first, second = torch.triu_indices(dim, dim, 1).unsqueeze(-1)
    swaps = torch.where(rows == first, second, torch.where(rows == second, first, rows))
    return torch.cat([swaps, rows + dim * torch.eye(dim, dtype=torch.long)])


def _moved(values: Tensor, moves: Tensor) -> Tensor:
    return torch.cat([values, -values])[moves]


def _opened(target: Target, values: Tensor, moves: Tensor) -> Tensor:
    return target.priors.unconstrain(_moved(values, moves).T.unsqueeze(0))


def _allowed(target: Target, values: Tensor, moves: Tensor) -> Tensor:
    u = _opened(target, values, torch.cat([torch.arange(target.dim).unsqueeze(0), moves]))
    density = target.log_prior(u, jacobian=False)[0]
    return moves[(density[1:] > density[0] - RIVAL_DROP) & u[0, :, 1:].isfinite().all(0)]


def _combined(moves: Tensor, size: int) -> Tensor:
    """Every so many moves at once, of which no two touch the same number."""
    chosen = torch.tensor(list(combinations(range(len(moves)), size)), dtype=torch.long).view(
        -1, size
    )
    rows = torch.arange(moves.shape[1])
    changes = (moves - rows)[chosen]
    return (rows + changes.sum(1))[((changes != 0).sum(1) <= 1).all(1)]
