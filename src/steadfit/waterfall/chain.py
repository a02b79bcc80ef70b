"""Correlated flags: a hidden Markov chain along one axis, summed exactly.

State 0 is quiet. Each other state is a run of interference, with its own level and typical
length. Any cell, in any state, may also be a lone anomaly, so without runs this is the
independent mixture. Arrays are (steps, ..., states, chains), so that every step is vectorised
across the chains.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from steadfit import likelihoods


class Run(NamedTuple):
    """A kind of interference: its level and spread in units of the noise, and its mean length."""

    level: float
    spread: float
    length: float


RUNS = (Run(0.5, 1.0, 128.0), Run(1.0, 1.0, 32.0), Run(2.0, 1.3, 8.0), Run(0.0, 5.0, 4.0))
"""A fainter run must be longer to be seen at all. Faint interference only ever adds power."""

LENGTHS = (*(run.length for run in RUNS), 4.0)
"""The last state is a run of cells that may hold anything, like the lone anomalies."""

FEW_CHAINS = 96
MANY_STEPS = 256
"""With fewer chains and more steps, Python's overhead at each step outweighs the arithmetic."""


class Moves(NamedTuple):
    """One step of the chains. Those of different draws differ only in how often runs start, so
    they can lie side by side under one `matrix`."""

    matrix: Tensor
    starts: Tensor | None = None
    """(states, chains): what each chain adds to the first column of the matrix."""

    def __call__(self, law: Tensor) -> Tensor:
        moved = self.matrix @ law
        return moved if self.starts is None else moved.addcmul_(self.starts, law[..., :1, :])

    def repeated(self, count: int) -> "Moves":
        return self if self.starts is None else Moves(self.matrix, self.starts.repeat(1, count))


class Smoothed(NamedTuple):
    """What the whole chain says about each step."""

    states: Tensor
    """The probability of each state, in the shape of the emissions."""
    moves: Tensor
    """The expected number of steps (..., to, from). A chain's first step is from quiet."""


def emissions(
    z: Tensor, uniform: Tensor, fraction: Tensor, valid: Tensor | None, trust: Tensor | None = None
) -> Tensor:
    """The density in each state of residuals `z` (steps, ..., chains), lone anomalies included.

    `uniform` is an anomaly's density and `fraction` their rate; both broadcast against `z`. A cell
    that is not `valid` favours no state. `trust` multiplies each run's log evidence.
    """
    # The last state's Gaussian only holds its place, and gets no weight.
    level, spread = z.new_tensor([(0.0, 1.0), *(run[:2] for run in RUNS), (0.0, 1.0)]).T
    peak = likelihoods.gaussian(0.0, level, spread)
    powers = torch.stack([peak, level / spread**2, -0.5 / spread**2])
    if trust is not None:
        powers[:, 1:] = torch.lerp(powers[:, :1], powers[:, 1:], trust)
    constant, linear, square = powers.unsqueeze(-1) / math.log(2)  # exp2 is quicker than exp
    z, uniform, fraction = (torch.atleast_1d(v).unsqueeze(-2) for v in (z, uniform, fraction))
    exponent = torch.addcmul(constant, z, (z * square).add_(linear))
    least = math.log2(torch.finfo(z.dtype).tiny) * 0.7  # subnormal numbers are slow
    last = torch.arange(len(level), device=z.device).unsqueeze(1) > len(RUNS)
    emitted = exponent.clamp_(min=least).exp2_().lerp(uniform, fraction.where(~last, 1.0))
    if trust is not None:
        quiet, wild = emitted[..., 0, :], emitted[..., -1, :]
        wild.log_().lerp_(quiet.log(), 1 - trust[-1]).exp_()
    return emitted if valid is None else emitted.where(valid.unsqueeze(-2), 1.0)


def transitions(
    shares: Tensor, exits: Tensor | None = None, lengths: Tensor | None = None
) -> Tensor:
    """The matrix (..., to, from) under which runs that start from quiet take up the given
    `shares` (..., runs) of the cells.

    Runs end in the quiet state, or else in proportion to `exits` (states, runs): real bursts
    taper, so that a bright run often goes on as a fainter one.
    """
    leave = (shares.new_tensor(LENGTHS) if lengths is None else lengths).reciprocal()
    enter = shares * leave / (1 - shares.sum(-1, keepdim=True))
    from_quiet = torch.cat([1 - enter.sum(-1, keepdim=True), enter], -1).unsqueeze(-1)
    identity = torch.eye(len(leave) + 1, dtype=shares.dtype, device=shares.device)
    stay = identity[:, 1:]
    exits = identity[:, :1] if exits is None else exits * (1 - stay)
    from_runs = torch.lerp(stay, (exits / exits.sum(0)).expand_as(stay), leave)
    return torch.cat([from_quiet, from_runs.expand(*shares.shape[:-1], -1, -1)], -1)


def stationary(matrix: Tensor) -> Tensor:
    """The share of cells in each state, (..., states, 1). Every chain starts from this law."""
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    law = torch.linalg.solve(identity - matrix + 1, torch.ones_like(matrix[..., :1]))
    return law.clamp(min=1e-18)


def log_likelihood(stretches: Iterable[Tensor], matrices: Tensor) -> Tensor:
    """The log probability of each draw's data, summed over every path.

    The emissions come in `stretches` (steps, states, draws × chains) that fit in the cache.
    `matrices` (draws, to, from) may differ in their first column alone.
    """
    matrix = torch.nn.functional.pad(matrices[0, :, 1:], (1, 0))
    law, starts = stationary(matrices)[..., 0].T, matrices[..., 0].T
    total = matrices.new_zeros(())
    for emitted in stretches:
        if (chains := emitted.shape[-1] // law.shape[1]) > 1:
            law, starts = (values.repeat_interleave(chains, 1) for values in (law, starts))
        law, gained = _filter(emitted, law, Moves(matrix, starts.contiguous()))
        total = total + gained
    return total.view(len(matrices), -1).sum(1)


def smooth(emitted: Tensor, matrix: Tensor) -> Smoothed:
    """The forward-backward algorithm, in the precision of `emitted`."""
    law, matrix = stationary(matrix).to(emitted), matrix.to(emitted)
    # The backward pass is the same recursion, on the reversed data with the transposed matrix.
    both = torch.stack([emitted, emitted.flip(0)], 1)
    laws, matrices = torch.stack([law, torch.ones_like(law)]), torch.stack([matrix, matrix.mT])
    _filter(both, laws, Moves(matrices), keep=True)
    forward, backward = both[:, 0], both[:-1, 1].flip(0)
    states = forward.clone()
    states[:-1] *= matrix.mT.expand(len(backward), *matrix.shape) @ backward
    totals = states.sum(-2, keepdim=True)
    moves = matrix * (backward @ forward[:-1].div_(totals[:-1]).mT).sum(0)
    states /= totals
    moves[..., 0] += states[0].sum(-1)
    return Smoothed(states, moves)


def _filter(
    emitted: Tensor, law: Tensor, moves: Moves, keep: bool = False
) -> tuple[Tensor, Tensor]:
    """As `_sweep`. A few long chains are cut into pieces that run side by side."""
    if len(emitted) < MANY_STEPS or emitted[0, ..., 0, :].numel() >= FEW_CHAINS:
        return _sweep(emitted, law, moves, keep)
    length = math.isqrt(len(emitted))
    count = (len(emitted) - 1) // length
    cut = emitted[: count * length].unflatten(0, (count, length)).movedim(0, -2)
    pieces, together = cut.flatten(-2).contiguous(), moves.repeated(count)
    starts, total = _starts(pieces, law.expand_as(emitted[0]), together, count)
    if keep:
        _sweep(pieces, torch.cat(starts[:-1], -1), together, keep)
        cut.copy_(pieces.view_as(cut))
    law, last = _sweep(emitted[count * length :], starts[-1], moves, keep)
    return law, total + last


def _sweep(emitted: Tensor, law: Tensor, moves: Moves, keep: bool = False) -> tuple[Tensor, Tensor]:
    """The law of the state after the last, from that of the first, and the data's log probability.

    `keep` overwrites each step of `emitted` with its state's law, given the data so far.
    """
    norms = []
    for step in emitted.unbind(0):
        joint = step.mul_(law) if keep else step * law
        norms.append(joint.sum(-2, keepdim=True))
        law = moves(joint.div_(norms[-1]))
    return law, torch.cat(norms, -2).log().sum(-2)


def _starts(pieces: Tensor, law: Tensor, moves: Moves, count: int) -> tuple[list[Tensor], Tensor]:
    """The state's law at each edge of `count` pieces, and the log probability of them all."""
    states = law.shape[-2]
    each_state = torch.eye(states, dtype=law.dtype, device=law.device)
    ends, gains = _sweep(pieces, each_state.view(states, *[1] * (law.ndim - 2), -1, 1), moves)
    starts, total = [law], law.new_zeros(())
    for end, gain in zip(ends.chunk(count, -1), gains.chunk(count, -1), strict=True):
        joint = starts[-1].movedim(-2, 0).log() + gain
        starts.append((joint.softmax(0).unsqueeze(-2) * end).sum(0))
        total = total + joint.logsumexp(0)
    return starts, total
