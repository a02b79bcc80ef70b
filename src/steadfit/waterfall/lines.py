"""Persistent narrow-band interference: channels that stand out from the bandpass around them.

No smooth curve is fitted, since real bandpasses have steps, ripples and steep edges. A channel is
compared with three guesses: one from each side, and one from both. On a peak of the bandpass the
one-sided guesses overshoot, in a trough the two-sided guess does, and at a step one side is right.
Only a line lies beyond all three.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from steadfit import likelihoods
from steadfit.problem.scales import midway_median

REACHES = (1, 3, 7, 15)
"""How many channels on each side make a guess. Lines up to about half as wide are seen."""

FEWEST_CHANNELS = 8
MAD_TO_SIGMA = 1.4826
LINE_SIGMAS = 6.0
EDGE_CAUTION = 3.0
"""At the ends of the band, where only one side makes a guess, a line must be so much higher."""
ROUGHNESS_REACH = 24
"""The channels on each side from which the usual scatter is read, to about a sixth."""
QUIET_SHARE, QUIET_TO_CAP = 0.15, 16.0
"""Where carriers crowd, only the quietest channels show that scatter. Times that quantile, this is
three times what Gaussian noise would give."""
PEELINGS = 8
BAND_GAP = 8.0
"""A step in frequency of so many usual ones separates two bands."""
ROUNDING = 1e-9
"""Relative. It keeps the rounding errors of a noiseless spectrum from looking like lines."""
WIDEST_PLATEAU = 14
LEAST_REPEATS = 8
LONGEST_PERIOD = 256
CLEAR_GAIN = 0.7
"""A multiple of a comb's true period fits as well, so a period must cut the jaggedness to this."""
LINE_SHARE = 0.02
"""The largest bends of a spectrum, which are lines and say nothing of a comb."""
SPIKED = 2.0
"""A filter bank's shape dips. One that rises so many times further is a comb of lines."""
DC_SPIKE = 2.0
"""Times the bandpass. A higher one is flagged like any line."""


class Lines(NamedTuple):
    """For each channel: how far it stands out, in units of `roughness`, and from what."""

    significance: Tensor
    background: Tensor
    roughness: Tensor

    @property
    def probability(self) -> Tensor:
        """From the usual two-part mixture, with odds that are even at `LINE_SIGMAS`."""
        even = likelihoods.gaussian(LINE_SIGMAS, 0.0, self.significance.new_ones(()))
        clean = likelihoods.gaussian(self.significance, 0.0, 1.0)
        return likelihoods.outlier_probability(clean, even, 0.5)


def robust_spread(residuals: Tensor) -> Tensor:
    """The σ of each column about zero, from its median size, ignoring NaN."""
    return MAD_TO_SIGMA * midway_median(residuals.abs())


def running_median(values: Tensor, reach: int) -> Tensor:
    """The median within `reach` of each entry of a vector, ignoring NaN."""
    return _windows(values, reach).nanmedian(-1).values


def _windows(values: Tensor, reach: int) -> Tensor:
    padded = torch.nn.functional.pad(values, (reach, reach), value=math.nan)
    return padded.unfold(0, 2 * reach + 1, 1)


def _shifted(values: Tensor, by: int) -> Tensor:
    """`values[k + by]` at each k, and NaN beyond the ends."""
    return _windows(values, abs(by))[:, abs(by) + by]


def jumps(place: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Each step's excess over the slope around it, and that in units of the usual excess."""
    steps, gaps = values.diff(), place.diff()
    size = steps - gaps * running_median(steps / gaps, 3)
    bends = torch.nn.functional.pad((steps / gaps).diff().abs(), (0, 1), value=math.nan)
    usual = MAD_TO_SIGMA * running_median(bends, ROUGHNESS_REACH) * gaps / math.sqrt(2)
    # Across a gap, anything may have happened.
    usual = usual.fmax(ROUNDING * values[1:].abs()) * (gaps / gaps.median()).clamp(min=1)
    return size, (size.abs() / usual).nan_to_num(0.0, 0.0) * (len(steps) >= FEWEST_CHANNELS)


def bands(x: Tensor) -> list[int]:
    """The sizes of the runs of channels that are neighbours in frequency `x`."""
    steps, sizes = x.diff().abs(), [0]
    gaps = (steps > BAND_GAP * running_median(steps, FEWEST_CHANNELS)) if len(steps) else steps
    for start, stop in pairwise([0, *(gaps.nonzero()[:, 0] + 1).tolist(), len(x)]):
        if min(sizes[-1], stop - start) >= FEWEST_CHANNELS:
            sizes.append(0)
        sizes[-1] += stop - start
    return sizes


def find_lines(spectrum: Tensor, error: Tensor, sizes: list[int]) -> Lines:
    """The lines in a `spectrum` whose channels have standard errors `error`; NaN is missing.

    Each of the `bands`, which have these `sizes`, is searched alone.
    """
    comb = _comb(spectrum)
    found = map(_in_band, (spectrum / comb).split(sizes), (error / comb).split(sizes))
    significance, background, roughness = map(torch.cat, zip(*found, strict=True))
    return Lines(significance, comb * background, comb * roughness)


def _in_band(spectrum: Tensor, error: Tensor) -> Lines:
    present = spectrum.isfinite().nonzero().squeeze(1)
    found = Lines(torch.zeros_like(spectrum), spectrum.clone(), error.clone())
    if len(present) < FEWEST_CHANNELS:
        return found
    values, error = spectrum[present], running_median(error[present], 8)
    place = present.to(spectrum.dtype)
    significance, roughness = _peeled(place, values, error)
    significance = significance.maximum(_plateaus(place, values))
    # A clean channel between two lines looks like a dip, until the lines are taken out.
    height = (values - _background(place, values, significance)).abs() / roughness
    significance = significance.minimum(1.5 * height.nan_to_num())
    found.significance[present] = significance
    found.background[present] = _background(place, values, significance)
    found.roughness[present] = roughness
    return found


def _peeled(place: Tensor, values: Tensor, error: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's significance and roughness. Lines hide their weaker neighbours, so the search
    is repeated without those that it has found."""
    significance, roughness = torch.zeros_like(values), error.clone()
    left = torch.arange(len(values), device=values.device)
    for _ in range(PEELINGS):
        reaches = [reach for reach in REACHES if FEWEST_CHANNELS * reach <= len(left)]
        tests = [_stand_out(place[left], values[left], error[left], reach) for reach in reaches]
        significance[left] = torch.stack([test.significance for test in tests]).amax(0)
        roughness[left] = tests[0].roughness
        raised = (tests[0].significance > LINE_SIGMAS) & (values[left] > tests[0].background)
        if not raised.any() or len(left := left[~raised]) < FEWEST_CHANNELS:
            break
    # A line's own was measured among the others.
    return significance, roughness.minimum(_carried_over(roughness, left))


def _carried_over(values: Tensor, known: Tensor) -> Tensor:
    """At each place, the value at the next of the `known` places."""
    if not len(known):
        return values
    places = torch.arange(len(values), device=values.device)
    return values[known[torch.searchsorted(known, places).clamp(max=len(known) - 1)]]


def _stand_out(place: Tensor, values: Tensor, error: Tensor, reach: int) -> Lines:
    half = reach // 2
    level = _windows(values, half).median(-1).values

    def through(near: int, far: int) -> Tensor:
        """The straight line through the levels so many channels away."""
        share = (place - _shifted(place, near)) / (_shifted(place, far) - _shifted(place, near))
        return torch.lerp(_shifted(level, near), _shifted(level, far), share)

    near, far = half + 1, half + 1 + reach
    left, right, between = through(-near, -far), through(near, far), through(-near, near)
    misses = _windows((values - between).abs(), max(ROUGHNESS_REACH, 4 * reach))
    least = error.fmax(ROUNDING * values.abs())
    roughness = (MAD_TO_SIGMA * misses.nanmedian(-1).values).fmax(least)
    above = values - left.fmax(right).fmax(between)
    below = left.minimum(right).minimum(between) - values
    # At the ends only one side speaks, so judge it by how it does a little further in. A dip
    # there is the band's roll-off.
    inner = _shifted(values - right, near).where(left.isnan(), _shifted(values - left, -near))
    inside = (left + right).isfinite()
    scale = roughness.where(inside, EDGE_CAUTION * roughness.fmax(inner.abs()))
    significance = above.fmax(below) / scale
    if reach == 1:
        rank = int(QUIET_SHARE * misses.shape[1]) + 1
        quiet = misses.nan_to_num(math.inf).kthvalue(rank).values
        among_carriers = above / (QUIET_TO_CAP * quiet.fmax(least / 4))
        significance = significance.fmax(among_carriers.where(inside, math.nan))
    return Lines(significance.nan_to_num(0.0).clamp(0, 1e3), between, roughness)


def _plateaus(place: Tensor, values: Tensor) -> Tensor:
    """The significance of bands that begin and end with a sharp step, which on a rippled bandpass
    may be too wide to stand out otherwise."""
    size, significance = jumps(place, values)
    edges = (significance > 2 * LINE_SIGMAS).nonzero().squeeze(1)
    start, stop = edges[:-1], edges[1:]
    ratio = -size[stop] / size[start]
    paired = (size[start] > 0) & (ratio > 0.5) & (ratio < 2) & (stop - start <= WIDEST_PLATEAU)
    marks = torch.zeros_like(values)
    marks[start[paired] + 1] += 1
    marks[stop[paired] + 1] -= 1
    return 2 * LINE_SIGMAS * marks.cumsum(0)


def _background(place: Tensor, values: Tensor, significance: Tensor) -> Tensor:
    """At each channel, the straight line between the nearest others that are not lines."""
    clean = significance < LINE_SIGMAS
    known = clean.nonzero().squeeze(1)
    if len(known) < 2:
        return values
    before = clean.cumsum(0) - clean.long()
    left = known[(before - 1).clamp(min=0)]
    right = known[(before + clean).clamp(max=len(known) - 1)]
    share = ((place - place[left]) / (place[right] - place[left])).nan_to_num(0.0, 0.0, 0.0)
    return torch.lerp(values[left], values[right], share)


def _comb(spectrum: Tensor) -> Tensor:
    """The shape that a filter bank repeats in each of its coarse channels, or else ones."""
    count = len(spectrum)
    comb = torch.ones_like(spectrum)
    if count < LEAST_REPEATS or (spectrum <= 0).sum() > count / 4:
        return comb
    logs = spectrum.where(spectrum > 0, math.nan).log()
    least = _jaggedness(logs)
    for period in range(4, min(count // LEAST_REPEATS, LONGEST_PERIOD) + 1):
        if count % period and period & (period - 1):
            continue
        steps = torch.nn.functional.pad(logs, (0, -count % period), value=math.nan).view(-1, period)
        shape = (steps - steps.nanmedian(1, keepdim=True).values).nanmedian(0).values
        trial = shape.nan_to_num().repeat(len(steps))[:count]
        if (jaggedness := _jaggedness(logs - trial)) < CLEAR_GAIN * least and not _spiked(shape):
            comb, least = trial.exp(), jaggedness
    return comb


def _spiked(shape: Tensor) -> bool:
    """Whether it is a spike, other than the DC offset that a filter bank leaks at its middle."""
    # The slope of the bandpass is in the shape too.
    level = shape - shape.diff().nanmedian() * torch.arange(len(shape), device=shape.device)
    level = (level - running_median(level, 3)).nan_to_num()
    if 2 * level.argmax() == len(shape) and level.max() < math.log(DC_SPIKE):
        return False
    return bool(level.max() > -SPIKED * level.min())


def _jaggedness(values: Tensor) -> Tensor:
    """The mean size of the second differences, with those of the lines capped."""
    bends = values.diff(n=2).abs()
    return bends.clamp(max=bends.nanquantile(1 - LINE_SHARE)).nanmean()
