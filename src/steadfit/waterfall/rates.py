"""The M step for the flags of a `Baseline`: how common each kind of anomaly is, and how long."""

from dataclasses import replace

import torch
from torch import Tensor

from steadfit.waterfall import chain
from steadfit.waterfall.baseline import Baseline, Sums
from steadfit.waterfall.cells import Cells

DOUBT = 0.9
"""Expected counts are lowered by this (a sparse prior), so no chance run vouches for itself."""

LEAST_CELLS = 0.3
"""No kind of anomaly is expected in fewer cells than this, or none could be found again."""

LEAST_SIGNAL = 8.0
"""The χ² that a run must be able to reach within one chain."""

LONGEST_RUN = 64
"""The most that the mean length of the bright runs may be, however long one burst is."""

CHANGE_OF_LEVEL = 0.25
"""Beforehand, the odds that a run moves to a neighbouring level rather than ends."""


def with_rates(state: Baseline, sums: Sums, cells: Cells, fit_fraction: bool) -> Baseline:
    # Bright runs show how long they are. Those of single cells must not claim their neighbours.
    inside, stayed = sums.moves[:, 1:].sum(0), sums.moves.diagonal()[1:]
    measured = ((inside + 2) / (inside - stayed + 1)).clamp(max=LONGEST_RUN)
    bright = torch.tensor([*(run.level == 0 for run in chain.RUNS), True])
    lengths = torch.cat([torch.ones(1), measured.where(bright, torch.tensor(chain.LENGTHS))])
    starts = torch.cat([sums.lone.view(1), sums.moves[1:, 0]])
    # A run may also start in a missing cell, or be under way where a chain begins.
    chains = cells.channels if cells.by_channel else cells.times
    chances = cells.times * cells.channels + (lengths - 1) * chains
    chances[0] = cells.used
    shares = ((starts - DOUBT) * lengths).clamp(min=LEAST_CELLS) / chances
    shares = shares / (2 * shares.sum()).clamp(min=1)  # most of the data must be clean
    matrix = transition_matrix(cells, shares[1:], sums.moves[:, 1:], lengths[1:])
    return replace(state, fraction=shares[0] if fit_fraction else state.fraction, matrix=matrix)


def transition_matrix(
    cells: Cells, shares: Tensor, exits: Tensor | float = 0.0, lengths: Tensor | None = None
) -> Tensor:
    """The chain's transitions, without runs that are too faint to be seen in chains so short."""
    length = cells.times if cells.by_channel else cells.channels
    seen = [run.level == 0 or length * run.level**2 >= LEAST_SIGNAL for run in chain.RUNS]
    allowed = torch.tensor([True, *seen, True]).double().clamp(min=1e-8)
    # Beforehand, a run is expected to end, or else to move to a neighbouring level.
    states = torch.arange(len(allowed))
    prior = CHANGE_OF_LEVEL * ((states.unsqueeze(1) - states[1:]).abs() == 1)
    prior[0] = 1.0
    return chain.transitions(shares * allowed[1:], (prior + exits) * allowed.unsqueeze(1), lengths)
