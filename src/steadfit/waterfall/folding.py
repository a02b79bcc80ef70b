"""The full likelihood at the cost of one spectrum.

Let q be a cell's probability of being anomalous at a reference point. Its term is, exactly,

    ln(e^good + e^bad) = (1 − q) good + q bad + entropy(q) + KL(q ‖ q'),

where q' is that probability at the new parameters. The first three fold into sums for each
channel. KL vanishes at the reference, and everywhere for a cell that is surely clean or surely bad.
The cells nearest to the threshold are kept whole, and for all others KL is taken from the mean
and variance of the change in their log odds. `inference` measures the error that is left.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from steadfit import likelihoods
from steadfit.problem.target import Target
from steadfit.waterfall.blocks import Block
from steadfit.waterfall.cells import added
from steadfit.waterfall.likelihood import WEIGHTLESS, Flagging, Point, Tally, WaterfallTarget
from steadfit.waterfall.quadratic import Quadratic, whitened_gain

MOST_SHIFT = 5.0
"""Of the log odds. Far from the reference, an unbounded correction would make a false peak."""


class Near(NamedTuple):
    """The cells that are kept whole, along the last axis. `z` is in units of the noise."""

    odds: Tensor
    z: Tensor
    gain: Tensor
    yerr: Tensor
    channel: Tensor

    def nearest(self, count: int) -> "Near":
        chosen = (
            self.odds.abs().topk(min(count, len(self.odds)), largest=False, sorted=False).indices
        )
        return Near(*(values[..., chosen] for values in self))


class Sums(NamedTuple):
    totals: Tensor
    """Σ(1 − q), Σq, Σv and Σvq, where v = q(1 − q) is a cell's doubt."""
    clean: Quadratic
    """With weights 1 − q."""
    doubt: Quadratic
    """With weights v."""
    leverage: Quadratic
    """With weights v z²."""


class Fold(NamedTuple):
    log_likelihood: Tensor
    sums: Sums
    near: Near


def _sums(odds: Tensor, z: Tensor, gain: Tensor, valid: Tensor | None, hard: bool) -> Sums:
    bad = (odds > 0).to(z.dtype) if hard else odds.sigmoid()
    clean = 1 - bad
    if valid is not None:
        clean, bad = clean * valid, bad * valid
    doubt = clean * bad
    totals = torch.stack([clean.sum(), bad.sum(), doubt.sum(), (doubt * bad).sum()])
    return Sums(totals, *(Quadratic.of(w, z, gain) for w in (clean, doubt, doubt * z * z)))


def _fold_block(block: Block, flagging: Flagging, reference: Point, count: int) -> Fold:
    z = flagging.standardised(block, reference)[0].clamp_(-WEIGHTLESS, WEIGHTLESS)
    odds = flagging.log_odds(z, flagging.sigma(block, reference)[0], reference.fraction)
    gain = whitened_gain(block)
    sums = _sums(odds, z, gain, None if block.complete else block.valid, flagging.form != "mixture")
    distance = odds.abs() if block.complete else odds.abs().where(block.valid, torch.inf)
    least, chosen = distance.flatten().topk(min(count, z.numel()), largest=False, sorted=False)
    rows, channels = torch.unravel_index(chosen, z.shape)
    yerr = z.new_ones(()) if block.yerr is None else block.yerr
    near = Near(
        odds=least.copysign(odds[rows, channels]),
        z=z[rows, channels],
        gain=gain.expand(-1, *z.shape)[:, rows, channels],
        yerr=yerr.expand_as(z)[rows, channels],
        channel=channels,
    )
    return Fold(flagging.log_likelihood(block, reference), sums, near)


def _merged(first: Fold, second: Fold, count: int) -> Fold:
    near = Near(*(torch.cat(pair, -1) for pair in zip(first.near, second.near, strict=True)))
    total = first.log_likelihood + second.log_likelihood
    return Fold(total, added(first.sums, second.sums), near.nearest(count))


class FoldedTarget(Target):
    """`full`, folded in one pass about the `reference` point, with `count` cells kept whole."""

    def __init__(self, full: WaterfallTarget, reference: Point, count: int) -> None:
        self.full, self.reference, self.priors = full, reference, full.priors
        self.reported = full.reported  # type: ignore[method-assign]
        self.differentiable = full.differentiable
        summarise = partial(_fold_block, flagging=full.flagging, reference=reference, count=count)
        self.at_reference, sums, near = full.cells.reduce(summarise, partial(_merged, count=count))
        clean, bad = sums.totals[:2]
        self.tally = Tally(clean, bad, sums.clean.squares.sum() * reference.sigma[0] ** 2)
        self.near = Near(*(values[..., near.odds.isfinite()] for values in near))
        self.sums = self._without_near(sums)
        squares, cross, gram = (torch.stack(t, -1) for t in zip(*self.sums[1:], strict=True))
        self.stacked = squares.sum(0), cross.flatten(0, -2), gram.flatten(0, -2)
        self.near_at_reference = self._near_terms(reference, torch.zeros_like(reference.model))
        spectrum = reference.model.numel()
        self.size = max(spectrum, len(self.near.z))
        self.cost = spectrum * (full.signal.work + len(reference.model[0])) + 2.0 * len(self.near.z)

    def _without_near(self, sums: Sums) -> Sums:
        near, hard = self.near, self.full.flagging.form != "mixture"
        own = _sums(near.odds[None], near.z[None], near.gain[:, None], None, hard)

        def without(whole: Quadratic, part: Quadratic) -> Quadratic:
            pairs = zip(whole, part, strict=True)
            return Quadratic(*(w.index_add(-1, near.channel, p, alpha=-1) for w, p in pairs))

        return Sums(sums.totals - own.totals, *map(without, sums[1:], own[1:]))

    def log_likelihood(self, u: Tensor) -> Tensor:
        point = self.full.point(u)
        reference, (squares, cross, gram) = self.reference, self.stacked
        change = (point.model - reference.model) / reference.sigma
        # A column for each weighting: how its sum of squares falls with the change, and rises.
        linear = change.flatten(1) @ cross
        bend = (change.unsqueeze(1) * change.unsqueeze(2)).flatten(1) @ gram
        ratio = (reference.sigma / point.sigma).square().unsqueeze(1)
        growth = ((ratio - 1) * squares + ratio * (bend - 2 * linear)) / 2
        good = ((1 - point.fraction) / (1 - reference.fraction)).log() + ratio[:, 0].log() / 2
        bad = (point.fraction / reference.fraction).log()
        total = self.sums.totals[0] * good + self.sums.totals[1] * bad - growth[:, 0]
        stretch = (ratio[:, 0] - 1) / 2
        second = stretch * (stretch * squares[2] - 2 * linear[:, 2]) + bend[:, 2]
        total = total + self._divergence(bad - good, growth[:, 1], second)
        total = total + self._near_terms(point, change) - self.near_at_reference
        return (total + self.at_reference).view(len(u), -1)

    def _divergence(self, shift: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """ΣKL, as if the folded cells were all alike: right to third order in the common `shift`
        of their log odds, and for any shift if they are nearly sure. `first` and `second` are Σvη
        and Σvη², where η is the rest of a cell's change."""
        doubt = self.sums.totals[2].clamp(min=1e-12)
        typical = (self.sums.totals[3] / doubt).clamp(1e-9, 1 - 1e-9)
        mean = (first / doubt).clamp(-MOST_SHIFT, MOST_SHIFT)
        variance = (second / doubt - mean.square()).clamp(0, 1)
        shift, odds = shift + mean, typical.logit()
        now = (odds + shift).sigmoid()
        each = softplus(odds + shift) - softplus(odds) - typical * shift
        return doubt / (typical * (1 - typical)) * (each + now * (1 - now) * variance / 2)

    def _near_terms(self, point: Point, change: Tensor) -> Tensor:
        near, flagging, unit = self.near, self.full.flagging, self.reference.sigma
        return likelihoods.anomaly(
            near.z,
            (change[:, :, near.channel] * near.gain).sum(1),
            (point.sigma / unit).unsqueeze(1),
            point.fraction.unsqueeze(1),
            flagging.anomaly_range / (unit * near.yerr),
            flagging.form,
        ).sum(1)
