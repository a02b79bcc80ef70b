"""Flagging with no model: a flexible baseline and the flags, fitted together by EM.

The baseline is a free bandpass times a slowly varying gain, plus each channel's own slow drift if
most channels show one. The noise is a level for each channel times a slow function of time.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from steadfit import likelihoods
from steadfit.waterfall import chain, skewness
from steadfit.waterfall.blocks import Block, Index
from steadfit.waterfall.excess import histograms
from steadfit.waterfall.jitter import row_offsets
from steadfit.waterfall.smoothing import MOST_DOF, TimeBasis

UNIFORM_DENSITY = (1e-12, 1 / 6)
"""The bounds on σ/Δ. Below them single precision fails. Above them, as where every count is 0 or
1, an anomaly would be no wider than the noise, and would explain every cell."""

FARTHEST = 1e15
"""In σ. The square of a residual beyond it would overflow in single precision."""

OUT_OF_FIT = 1e3
"""In σ. A cell beyond it is flagged, and its square times a weight near zero must stay small."""

LEAST_WEIGHT = 1e-3
"""Where all is flagged, even less weight than this would draw the gain towards the burst."""


class Sums(NamedTuple):
    """All that one step of EM needs from the cells."""

    normal: Tensor
    """(channels, terms, terms): the normal equations of each channel's level and drifts."""
    pull: Tensor
    squares: Tensor
    cells: Tensor
    """(channels,): the expected number of cells that measure the baseline."""
    shared_normal: Tensor
    """(2, knots, knots): the normal equations of the gain and of the noise's change with time."""
    shared_pull: Tensor
    lone: Tensor
    """The expected number of lone anomalies."""
    moves: Tensor
    flagged: Tensor
    histograms: Tensor
    moments: Tensor


class Flags(NamedTuple):
    """What the flags' model says about a block."""

    clean: Tensor
    faint: Tensor
    """The probability of being noise on top of the faintest kind of run."""
    lone: Tensor
    moves: Tensor


@dataclass(frozen=True)
class Baseline:
    """One state of the fit. Its methods are what is mapped over the blocks."""

    basis: TimeBasis
    bands: list[int]
    correlated: str | None
    hard: bool
    anomaly_range: float
    terms: Tensor
    """(channels, terms): the bandpass, then the drifts' coefficients."""
    gain: Tensor
    jitter: float
    """In σ, how far whole rows jump about at random."""
    noise: Tensor
    """(channels,). It is 1 where the errors are given."""
    noise_change: Tensor
    """The spline of the logarithm of the factor on the noise."""
    dof: Tensor
    """(channels,): how well `noise` is known."""
    leverage: Tensor
    """(channels,): the baseline's own variance, in units of the noise's."""
    line: Tensor
    """(channels,): the probability of being interference all the time."""
    fraction: Tensor
    matrix: Tensor
    excess: Tensor
    step: Tensor
    """The value of one count, or zero if the data are not counts."""
    skew: Tensor | None
    """(channels,): the noise's skewness, if it has any."""

    def design(self, rows: Index) -> Tensor:
        gain = self.basis.curve(self.gain, rows)
        return torch.cat([gain.unsqueeze(1), self.basis.drifts(rows)], 1)

    def fitted(self, block: Block) -> Tensor:
        smooth = self.design(block.rows) @ self.terms[block.channels].T
        if not self.jitter:
            return smooth
        sigma, usual = self.sigma(block), self.line < 0.5
        z = block.shown((block.data - smooth) / sigma)[:, usual]
        return smooth + sigma * row_offsets(z, self.jitter)

    def sigma(self, block: Block) -> Tensor:
        if block.yerr is not None:
            return block.yerr
        factor = self.basis.curve(self.noise_change, block.rows).exp()
        return factor.unsqueeze(1) * self.noise[block.channels]

    def residuals(self, block: Block) -> Tensor:
        return block.shown((block.data - self.fitted(block)) / self.sigma(block))

    def probability(self, block: Block) -> Tensor:
        clean = self._flags(block, self.residuals(block).nan_to_num(), self.sigma(block)).clean
        return block.shown((1 - clean * (1 - self.line[block.channels])).clamp(0, 1))

    def _gaussian(self, z: Tensor, channels: Index) -> Tensor:
        """Residuals as Gaussian ones of the same rarity. Single precision halves the time of all
        that follows, and is ample for probabilities."""
        if self.skew is not None:
            gaussian = skewness.as_gaussian(z, self.skew[channels])
            # A stretch of empty cells lies at the mean of sparse counts, and is no excess.
            z = gaussian.minimum(z) if self.step else gaussian
        z = z.float().clamp_(-FARTHEST, FARTHEST)
        # The noise is only estimated, so z follows Student's t. This has a Gaussian's exponent.
        # Sparse counts are the exception: their noise is known to be less than is assumed.
        dof = self.dof.where(self.noise >= self.step, MOST_DOF)[channels].float()
        width = dof * (1 + self.leverage[channels].float())
        return z.square().div_(width).log1p_().mul_(dof + 1).sqrt_().copysign_(z)

    def _flags(self, block: Block, z: Tensor, sigma: Tensor) -> Flags:
        z, fraction = self._gaussian(z, block.channels), self.fraction.float()
        counted = block.valid & (self.line[block.channels] < 0.5)
        uniform = (sigma / self.anomaly_range).float().clamp_(*UNIFORM_DENSITY).expand_as(z)
        lone = likelihoods.anomaly_probability(z, 0.0, 1.0, fraction, uniform.reciprocal())
        if self.correlated is None:
            lone, none = lone.round() if self.hard else lone, torch.zeros_like(self.matrix)
            return Flags(1 - lone.double(), none.new_zeros(()), (lone * counted).sum(), none)
        # The run of wild cells is as short as the last Gaussian one, and is trusted as little.
        trust = torch.cat([self.excess, self.excess[-1:]]).reciprocal().float()
        uniform, valid = self._along(uniform), None if counted.all() else self._along(counted)
        emitted = chain.emissions(self._along(z), uniform, fraction, valid, trust)
        states, moves = chain.smooth(emitted, self.matrix)
        quiet = self._along(states[:, 0])
        faint = self._along(states[:, 1] * (1 - fraction * uniform / emitted[:, 1]))
        return Flags(
            clean=(1 - lone.double()).mul_(quiet.where(counted, 1.0)),
            faint=(faint * counted).double(),
            lone=(quiet * lone * counted).sum(),
            moves=moves.double(),
        )

    def _along(self, values: Tensor) -> Tensor:
        """(..., rows, channels) with the chain's axis first, and back again."""
        return values if self.correlated == "time" else values.mT.contiguous()

    def _expected(self, z: Tensor, flags: Flags, block: Block) -> tuple[Tensor, Tensor, Tensor]:
        """How far each cell counts as noise, and that noise's expected value and square.

        The faintest runs count too, less their level: with the clean cells alone, the baseline
        would sink to meet the lower half of the noise.
        """
        level, count = chain.RUNS[0].level, block.kept(flags.clean) + flags.faint
        counted = count > LEAST_WEIGHT
        count, shift = count.mul_(counted), flags.faint * counted * (level / self.excess[0])
        if self.skew is not None:
            # The fit starts at the median, below the mean of skewed noise. Rows would stay there
            # as faint runs if their whole level were taken off.
            shift = shift / (1 + self.skew[block.channels].square())
        pull = (count * z).sub_(shift)
        return count, pull, (pull - shift).mul_(z).add_(shift, alpha=level)

    def sums(self, block: Block) -> Sums:
        """The E step."""
        sigma, channels = self.sigma(block), len(self.noise)
        z = block.kept((block.data - self.fitted(block)).div_(sigma))
        flags = self._flags(block, z, sigma)
        count, pull, squares = self._expected(z.clamp_(-OUT_OF_FIT, OUT_OF_FIT), flags, block)
        usual = (self.line[block.channels] < 0.5).to(z.dtype)
        # In units of each channel's noise, so that no choice of units can overflow the squares.
        inverse = self.noise[block.channels] / sigma
        weight, pull = count * inverse.square(), pull.mul_(inverse)
        height, say = (values[block.channels] for values in self._say_on_gain())
        surplus = squares @ usual - count @ (usual / (1 + self.leverage[block.channels]))
        shared_normal, shared_pull = self.basis.equations(
            block.rows,
            torch.stack([weight @ (say * height), 2 * (count @ usual)]),
            torch.stack([pull @ say, surplus]),
        )
        design = self.design(block.rows)
        pairs = (design.unsqueeze(2) * design.unsqueeze(1)).flatten(1)
        return Sums(
            normal=block.widened(pairs.T @ weight, channels).T.unflatten(1, (design.shape[1], -1)),
            pull=block.widened(design.T @ pull, channels).T,
            squares=block.widened(squares.sum(0), channels),
            cells=block.widened(count.sum(0), channels),
            shared_normal=shared_normal,
            shared_pull=shared_pull,
            lone=flags.lone.double(),
            moves=flags.moves,
            flagged=block.kept(1 - flags.clean).sum(0) @ usual,
            histograms=histograms(z, block.kept(usual.expand_as(z)), self.correlated),
            moments=skewness.moments(z, count) @ usual,
        )

    def _say_on_gain(self) -> tuple[Tensor, Tensor]:
        """Each channel's level in units of its noise, and the weight of its residuals in the fit
        of the gain. That is capped, so that no one quiet channel can steer the gain."""
        height = (self.terms[:, 0] / self.noise).where(self.line < 0.5, 0.0)
        cap = 2 * height.abs().quantile(0.9)
        return height, height * (cap / height.abs()).nan_to_num(1.0).clamp(max=1).square()
