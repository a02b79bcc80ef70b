"""Finding the model's parameters from wide priors, where the flagging likelihood is flat.

Far from the solution every cell is flagged, and nothing points the way. So the search is made on
a stand-in: a robust average of the channels' root-mean-square residuals. It slopes everywhere, a
bad channel counts for little, and near the solution it is the Gaussian likelihood of all the data.
"""

import copy
import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.problem.priors import PriorSet
from steadfit.problem.target import Target
from steadfit.waterfall.blocks import Block
from steadfit.waterfall.cells import Cells
from steadfit.waterfall.lines import MAD_TO_SIGMA
from steadfit.waterfall.quadratic import Quadratic, whitened_gain
from steadfit.waterfall.signal import Signal, combined

CLIP = 5.0
"""In σ. Cells further than this from their channel's own fit are left out of the sums."""
SAMPLE_ROWS = 48
"""For each term: enough for a channel's median and spread to a sixth of σ."""
ROWS_A_TERM = 4
"""A channel with fewer cannot show which of its cells to clip."""
GENERAL_CELLS, GENERAL_ROWS = 2**13, 16
"""The least that the search sees for a model that takes `time`."""
POOR_FIT = 50.0
"""A channel that misses its own best fit by this χ² prompts a longer search."""
POOR_MEDIAN = 3.0
"""So does a typical channel that misses it by this χ² for each term."""
SOFTENING = 30.0
"""Up to so many σ, a channel's pull grows no weaker as it moves away."""
LURED = 0.3
"""The leverage of a channel under a narrow feature."""
LEFT_OVER = 2.5
"""In standard deviations of the χ² of the other channels."""
FLAGGED = 4.5
"""In σ: about where the likelihood gives a cell up."""
ROBUST_ROUNDS = 20
MODEL_STEP = 1e-7
"""For differences, in widths of the prior: about √ε."""


class Clipped(NamedTuple):
    sums: Quadratic
    counts: Tensor


class Scout(Target):
    """The stand-in, over the model's parameters alone."""

    def __init__(self, cells: Cells, signal: Signal, priors: PriorSet | None) -> None:
        self.signal, self.differentiable = signal, signal.differentiable
        self.known = cells.arrays.yerr is not None
        if priors is not None:
            self.priors = priors
        if signal.time is None:
            self._fold(cells)
        else:
            self._subsample(cells)
        self._weigh()

    def _weigh(self) -> None:
        self.size = self.sums.cross.numel()
        self.cost = self.size * (self.signal.work + self.signal.terms)
        # Each channel is given one more cell, with the typical noise, so that its sum is never 0.
        self.floor = 1 / (self.counts + 1)
        self.scale = self.floor / self.variance
        sizes = (self.counts + 1) * (self.counts > 0)
        self.total, self.shares = sizes.sum(), sizes / sizes.sum()

    def _fold(self, cells: Cells) -> None:
        """Each channel is fitted alone, with no model, and summed without its outliers."""
        sample = cells.sample(SAMPLE_ROWS * self.signal.terms)
        self.reference, reach = _own_fits(sample, self.signal.terms)
        self.sums, self.counts = cells.reduce(partial(_clip, reference=self.reference, reach=reach))
        self.least = self.sums.per_channel(self.sums.best_change().unsqueeze(0))[0].clamp(min=0)
        spare = self.counts - self.signal.terms
        variance = (self.least / (spare - 2 / 3)).where(spare > 0, math.nan).nanmedian()
        self.variance = variance if variance > 0 else _rough_variance(sample, self.known)
        self.left_out = cells.used - self.counts.sum()

    def _subsample(self, cells: Cells) -> None:
        """Here each cell of a few rows is its own channel."""
        self.sample = cells.sample(max(GENERAL_CELLS // cells.channels, GENERAL_ROWS))
        self.variance = _rough_variance(self.sample, self.known)
        self.counts = self.sample.valid.flatten().double()
        self.least, self.left_out = torch.zeros_like(self.counts), torch.zeros(())
        self.sums = Quadratic(self.least, self.least[None], self.counts[None, None])

    def thinned(self, count: int, trial: Tensor) -> "Scout":
        """The same on `count` channels, if there are many more and the model can do without them.
        They are picked at random, since a regular comb would give a ripple an alias."""
        used = self.counts.nonzero()[:, 0]
        if self.signal.time is not None or len(used) < 2 * count:
            return self
        channels = used[torch.randperm(len(used))[:count]].sort().values
        if (signal := self.signal.at(channels, self._theta(trial))) is None:
            return self
        thin = copy.copy(self)
        thin.signal, thin.sums = signal, Quadratic(*(sums[..., channels] for sums in self.sums))
        thin.reference, thin.counts = self.reference[:, channels], self.counts[channels]
        thin._weigh()
        return thin

    def without_lures(self, u: Tensor) -> "Scout | None":
        """The same without the channels that the draws `u` flag or spend their parameters on.

        A bright channel counts for more here than in the likelihood, and can lure a model's line
        from a faint, wide one. None if there is no sign of that.
        """
        change = self.change(self._theta(u))
        excess = self.sums.per_channel(change).median(0).values - self.least
        change = change - change.mean(0)
        leverage = (change * self.sums.applied(change)).sum(1).mean(0) / self.variance
        lured, flagged = leverage > LURED, excess > FLAGGED**2 * self.variance * self.counts
        kept = ~(lured | flagged) & (self.counts > 0)
        expected = self.signal.terms * kept.sum()
        surplus = (excess[kept].sum() / self.variance - expected) / (2 * expected).sqrt()
        # What the model could take up instead is either faint, or flagged over several channels.
        left_over = surplus > LEFT_OVER or (flagged[1:] & flagged[:-1]).any()
        if not (lured.any() and left_over) or 2 * kept.sum() < (self.counts > 0).sum():
            return None
        other = copy.copy(self)
        other.sums = Quadratic(*(sums * kept for sums in self.sums))
        other.counts, other.least = self.counts * kept, self.least * kept
        other._weigh()
        return other

    def change(self, theta: Tensor) -> Tensor:
        """How far the model lies from each channel's own fit, (draws, terms, channels)."""
        if self.signal.time is None:
            return self.signal.spectra(theta) - self.reference
        residual = self.sample.whitened(self.signal.mean(self.sample, theta) - self.sample.data)
        return self.sample.kept(residual).flatten(1).unsqueeze(1)

    def misfit(self, theta: Tensor) -> Tensor:
        """Each channel's sum of squared residuals, (draws, channels)."""
        return self.sums.per_channel(self.change(theta))

    def _theta(self, u: Tensor) -> Tensor:
        return self.priors.constrain(u).transpose(0, 1).flatten(1)

    def _spreads(self, misfit: Tensor) -> tuple[Tensor, Tensor]:
        """Each channel's rms residual in σ, and their geometric mean, so that no channel can
        outvote the rest. It is softened, so that none can make a peak by fitting exactly."""
        spread = torch.addcmul(self.floor, misfit.abs(), self.scale).sqrt()
        return spread, ((spread + SOFTENING).log() @ self.shares).exp()

    def log_likelihood(self, u: Tensor) -> Tensor:
        typical = self._spreads(self.misfit(self._theta(u)))[1]
        return ((SOFTENING + 1 - typical) * self.total).view(len(u), -1)

    def gauss_newton(self, u: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
        """The log density's slope and curvature at points (count, dim), as for reweighted least
        squares. `widths` are the priors'."""
        steps = torch.nn.functional.pad(widths.diag(), (1, 0))
        changes = self.change(self._theta(u.unsqueeze(-1) + MODEL_STEP * steps))
        change, moved = changes.unflatten(0, (len(u), -1)).tensor_split([1], 1)
        spread, typical = self._spreads(self.sums.per_channel(change[:, 0]))
        weight = (self.shares * self.scale) / (spread * (spread + SOFTENING))
        weight = (self.total * typical.unsqueeze(1) * weight)[:, None, None]
        effect = moved - change
        weighted = (effect * weight).flatten(2)
        pull = (self.sums.cross - self.sums.applied(change)).flatten(2)
        slope = (weighted @ pull.mT)[..., 0] / (MODEL_STEP * widths)
        bend = weighted @ self.sums.applied(effect).flatten(2).mT
        first, second = self.priors.prior_derivatives(u.unsqueeze(-1), jacobian=True)
        bend = bend / (MODEL_STEP**2 * widths.outer(widths))
        return slope + first[..., 0], bend - torch.diag_embed(second[..., 0])

    def noise_at(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """A first guess at the noise and at the number of bad cells, for one set of parameters."""
        each = (self.misfit(theta)[0] / self.counts).where(self.counts > 0, math.nan)
        # The median of χ²(n)/n is close to (1 − 2/9n)³.
        typical = (each / (1 - 2 / (9 * self.counts)) ** 3).nanmedian()
        good = (each < CLIP**2 * typical) & (each < typical * (1 + CLIP**2 / self.counts.sqrt()))
        variance = (each * self.counts).where(good, 0.0).sum() / (self.counts * good).sum()
        bad = self.left_out + (self.counts * (each > CLIP**2 * typical)).sum()
        return (variance if variance > 0 else self.variance).sqrt(), bad

    def suspect(self, u: Tensor) -> Tensor:
        excess = (self.misfit(self.priors.constrain(u)[0])[0] - self.least) / self.variance
        if self.signal.function is None:  # a built-in model has no second solution to miss
            return torch.zeros(1, dtype=torch.bool)
        clipped = self.counts.median() >= ROWS_A_TERM * self.signal.terms
        # A few bad channels are interference, unless the model has a narrow feature to place.
        if clipped and self.dim > 2:
            return (excess.max() > POOR_FIT).view(1)
        return (excess[self.counts > 0].median() > POOR_MEDIAN * self.signal.terms).view(1)


def _own_fits(sample: Block, terms: int) -> tuple[Tensor, Tensor]:
    """Robust spectra (terms, channels) that fit each channel, and how far a cell may stray."""
    data, gain = sample.whitened(sample.data), whitened_gain(sample)
    valid = sample.valid.to(data.dtype)
    if terms == 1:
        ratio = sample.shown(data / gain[0]).nan_to_num(math.nan, math.nan, math.nan)
        spectra = ratio.nanmedian(0).values.nan_to_num().unsqueeze(0)
    else:
        spectra, weight = torch.zeros(terms, data.shape[1]), valid
        for _ in range(ROBUST_ROUNDS):
            residual = data - (spectra.unsqueeze(1) * gain).sum(0)
            spectra = spectra + Quadratic.of(weight, residual, gain).best_change()
            size = (data - (spectra.unsqueeze(1) * gain).sum(0)).abs()
            scale = sample.shown(size).nanmedian(0).values.nan_to_num().clamp(min=1e-150)
            weight = valid / (1 + (size / (3 * scale)).square())
    size = sample.shown((data - (spectra.unsqueeze(1) * gain).sum(0)).abs())
    enough = valid.sum(0) >= ROWS_A_TERM * terms
    spread = MAD_TO_SIGMA * size.nanmedian(0).values.where(enough, math.nan)
    reach = CLIP * spread.fmax(spread.nanmedian())
    return spectra, reach.where(enough & (reach > 0), math.inf)


def _clip(block: Block, reference: Tensor, reach: Tensor) -> Clipped:
    residual = block.whitened(block.data - combined(block, reference.unsqueeze(0))[0])
    weight = block.kept((residual.abs() <= reach[block.channels]).to(residual.dtype))
    sums = Quadratic.of(weight, residual, whitened_gain(block))
    return Clipped(sums.widened(block, len(reach)), block.widened(weight.sum(0), len(reach)))


def _rough_variance(sample: Block, known: bool) -> Tensor:
    """From second differences along the smoother axis, where there is nothing better."""
    if known:
        return torch.ones(())
    data = sample.shown(sample.data)
    sizes = [data.diff(n=2, dim=axis).abs().nanmedian() for axis in (0, 1) if data.shape[axis] > 2]
    floor = 1e-9 * data.abs().nan_to_num().median().clamp(min=1e-140)
    size = torch.stack([*sizes, data.nan_to_num().abs().max()]).nan_to_num(math.inf).min()
    return (MAD_TO_SIGMA * size.maximum(floor)).square() / 6
