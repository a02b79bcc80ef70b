"""The full likelihood of a waterfall: every cell, for every draw."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadfit import likelihoods
from steadfit.problem.priors import PriorSet
from steadfit.problem.target import CHUNK_ELEMENTS, GPU_ELEMENTS, Target, possible
from steadfit.waterfall import chain
from steadfit.waterfall.blocks import Block
from steadfit.waterfall.cells import Cells
from steadfit.waterfall.signal import Signal, combined

NOISE_NAMES = ("scatter", "outlier_fraction", "extended_fraction")
WEIGHTLESS = 1e6
"""In σ. A cell this far out has no weight, and its square might overflow."""
PRIOR_CELLS = 0.3
"""The anomalies that are added to a tally, so that a rate of none has a logarithm."""
PASS_DRAWS, PASS_VALUES = 4096, 2**22
"""The most draws in one pass over the data, and the most values in their spectra."""
CHAINS_A_STEP = 2**12
"""So many chains outweigh Python's overhead at each step, and their states stay in the cache."""
STRETCH_CELLS = 2**15
"""Their emissions are made for so many cells at a time."""
CHAIN_CELLS = 2**21
"""The most residuals that are held at once for those chains."""


class Point(NamedTuple):
    """Draws of everything that a block needs, along the first axis."""

    model: Tensor
    """Spectra (draws, terms, channels) or, if the model does not factorise, its parameters."""
    sigma: Tensor
    """The noise or, where errors are given, the factor on them."""
    fraction: Tensor
    extended: Tensor


class Tally(NamedTuple):
    """The expected numbers of clean and bad cells, and the clean ones' squared residuals."""

    clean: Tensor
    bad: Tensor
    squares: Tensor

    @property
    def sigma(self) -> Tensor:
        return (self.squares / self.clean).nan_to_num(1.0).sqrt()

    @property
    def fraction(self) -> Tensor:
        return ((self.bad + PRIOR_CELLS) / (self.clean + self.bad + 1)).clamp(max=0.49)


@dataclass(frozen=True)
class Flagging:
    """The likelihood of one block. It holds no data, so it is cheap to send to a worker."""

    anomaly_range: float
    form: str
    correlated: str | None
    general: Signal | None
    """The signal, if it does not factorise."""

    def mean(self, block: Block, point: Point) -> Tensor:
        if self.general is None:
            return combined(block, point.model)
        return block.kept(self.general.mean(block, point.model.T))

    def sigma(self, block: Block, point: Point) -> Tensor:
        sigma = point.sigma.view(-1, 1, 1)
        return sigma if block.yerr is None else sigma * block.yerr

    def standardised(self, block: Block, point: Point) -> Tensor:
        return (block.data - self.mean(block, point)).div_(self.sigma(block, point))

    def log_odds(self, z: Tensor, sigma: Tensor, fraction: Tensor) -> Tensor:
        """ln of the odds that a cell with residual `z` is a lone anomaly."""
        peak = likelihoods.gaussian(0.0, 0.0, sigma / self.anomaly_range)
        return torch.addcmul(fraction.logit() - peak, z, z, value=0.5)

    def log_likelihood(self, block: Block, point: Point) -> Tensor:
        """(draws,)"""
        run = self._chain_likelihood if self.correlated else self._independent_likelihood
        return torch.cat([run(block, chunk) for chunk in self.chunks(block, point)])

    def chunks(self, block: Block, point: Point) -> Iterator[Point]:
        """A few draws at a time. A chain takes one column in a step, so it has room for more."""
        room = (CHUNK_ELEMENTS if block.data.is_cpu else GPU_ELEMENTS) // block.data.numel()
        if self.correlated and block.data.is_cpu:
            chains = block.data.shape[self.correlated == "time"]
            room = min(CHAINS_A_STEP // chains, CHAIN_CELLS // block.data.numel())
        pieces = (values.split(max(room, 1)) for values in point)
        return (Point(*parts) for parts in zip(*pieces, strict=True))

    def _independent_likelihood(self, block: Block, point: Point) -> Tensor:
        terms = likelihoods.anomaly(
            block.data,
            self.mean(block, point),
            self.sigma(block, point),
            point.fraction.view(-1, 1, 1),
            self.anomaly_range,
            self.form,
        )
        return block.kept(terms).sum((1, 2))

    def _along(self, values: Tensor) -> Tensor:
        """(draws, rows, channels) as (steps, draws, chains)."""
        return values.movedim(1 if self.correlated == "time" else 2, 0)

    def _chain_likelihood(self, block: Block, point: Point) -> Tensor:
        errors = (
            0.0 if block.yerr is None else block.kept(block.yerr.log().expand_as(block.data)).sum()
        )
        jacobian = block.valid.sum() * point.sigma.log() + errors
        return chain.log_likelihood(self._stretches(block, point), _transitions(point)) - jacobian

    def _stretches(self, block: Block, point: Point) -> Iterator[Tensor]:
        """The emissions of a few steps at a time, with the chains of all draws side by side."""
        z = self._along(self.standardised(block, point))

        def beside(values: Tensor) -> Tensor:
            """(steps, draws × chains), without copying what all steps share."""
            return (
                self._along(values)
                .expand(-1, *z.shape[1:])
                .flatten(1)
                .contiguous()
                .expand(len(z), -1)
            )

        uniform = beside(self.sigma(block, point) / self.anomaly_range)
        fraction, residuals = beside(point.fraction.view(-1, 1, 1))[0], z.flatten(1).contiguous()
        valid = None if block.complete else beside(block.valid[None])
        length = max(STRETCH_CELLS // len(fraction), 1)
        for some in (slice(start, start + length) for start in range(0, len(z), length)):
            counted = None if valid is None else valid[some]
            yield chain.emissions(residuals[some], uniform[some], fraction, counted)

    def probability(self, block: Block, point: Point) -> Tensor:
        """Each cell's probability of being anomalous, (draws, rows, channels)."""
        z, sigma = self.standardised(block, point), self.sigma(block, point)
        lone = self.log_odds(z, sigma, point.fraction.view(-1, 1, 1)).sigmoid_()
        if not self.correlated:
            return lone
        z, uniform = (self._along(values) for values in (z, sigma / self.anomaly_range))
        valid = None if block.complete else self._along(block.valid[None])
        emitted = chain.emissions(z.contiguous(), uniform, point.fraction.unsqueeze(1), valid)
        quiet = chain.smooth(emitted, _transitions(point)).states[:, :, 0]
        return 1 - quiet.movedim(0, 1 if self.correlated == "time" else 2) * (1 - lone)

    def tally(self, block: Block, point: Point) -> Tally:
        """For one draw, with every anomaly taken as lone."""
        z = self.standardised(block, point).clamp_(-WEIGHTLESS, WEIGHTLESS)
        odds = self.log_odds(z, self.sigma(block, point), point.fraction)
        clean = block.kept(odds.neg_().sigmoid_())
        squares = block.kept(clean * z.square()).sum() * point.sigma[0] ** 2
        return Tally(clean.sum(), block.valid.sum() - clean.sum(), squares)


def _transitions(point: Point) -> Tensor:
    """With a model, all kinds of run take equal shares."""
    kinds = len(chain.LENGTHS)
    return chain.transitions((point.extended / kinds).unsqueeze(1).expand(-1, kinds))


class WaterfallTarget(Target):
    """The model's parameters come first in `priors`, then those of `NOISE_NAMES` that it has."""

    def __init__(self, cells: Cells, signal: Signal, flagging: Flagging, priors: PriorSet) -> None:
        self.cells, self.signal, self.flagging, self.priors = cells, signal, flagging, priors
        self.differentiable = signal.differentiable
        self.size = min(cells.times * cells.channels, cells.block_cells)
        self.cost = cells.times * cells.channels * (12.0 if flagging.correlated else 2.0)
        self.cost += cells.channels * signal.terms * signal.work

    def point(self, u: Tensor) -> Point:
        """From unconstrained draws (starts, dim, draws), those of all starts in a row."""
        values = self.priors.constrain(u).transpose(0, 1).flatten(1)
        count = len(self.signal.curve.names)
        noise = dict(zip(self.priors.names[count:], values[count:], strict=True))
        theta, ones = values[:count], torch.ones_like(values[0])
        model = self.signal.spectra(theta) if self.flagging.general is None else theta.T
        return Point(model, *(noise.get(name, ones) for name in NOISE_NAMES))

    def reported(self, u: Tensor) -> Tensor:
        values, count = self.priors.constrain(u), len(self.signal.curve.names)
        values = torch.cat([self.signal.curve.public(values[:, :count]), values[:, count:]], 1)
        return values[:, self.priors.free_rows]

    def likelihood(self, u: Tensor) -> Tensor:
        """One pass over the data serves many draws."""
        draws = u.transpose(0, 1).reshape(1, self.dim, -1)
        step = max(PASS_VALUES // (self.cells.channels * self.signal.terms), 1)
        passes = map(self.point, draws.split(min(step, PASS_DRAWS), 2))
        totals = [self.cells.reduce(partial(self.flagging.log_likelihood, point=p)) for p in passes]
        return possible(torch.cat(totals)).view(len(u), -1)

    def parts(self) -> Any:
        """Only gradients go through these: one block's graph is in memory at a time."""
        return (_BlockTarget(self, block) for block in self.cells.blocks())

    def tally(self, point: Point) -> Tally:
        return self.cells.reduce(partial(self.flagging.tally, point=point))


class _BlockTarget(Target):
    def __init__(self, whole: WaterfallTarget, block: Block) -> None:
        self.whole, self.block, self.priors = whole, block, whole.priors
        self.size = block.data.numel()

    def log_likelihood(self, u: Tensor) -> Tensor:
        return self.whole.flagging.log_likelihood(self.block, self.whole.point(u)).view(len(u), -1)
