"""A robust first baseline, from a sample of the rows."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.errors import InputError
from steadfit.problem.scales import midway_median
from steadfit.waterfall.blocks import Block
from steadfit.waterfall.cells import Cells
from steadfit.waterfall.lines import jumps, robust_spread, running_median
from steadfit.waterfall.skewness import count_step
from steadfit.waterfall.sky import changing_sky
from steadfit.waterfall.smoothing import (
    NEIGHBOURS,
    TimeBasis,
    knot_intervals,
    pooled_noise,
    spline_step,
)

SAMPLE_ROWS, FEWEST_ROWS = 256, 16
SAMPLE_CELLS = 2**21
FEWEST_FOR_BURSTS = 8
"""Fewer rows do not show what a usual one is."""
JUMP_SIGMAS = 8.0
"""A step between two rows that is this far beyond the usual is the edge of a burst."""
BURST_SIGMAS = 5.0
"""A row this far from the usual level is in a burst, even if that rose smoothly."""
GAIN_SLOPE = 10.0
"""The gain may cross the rows' spread about so many times in an observation."""
LEAST_GAIN = 0.05
"""A first gain that falls below this has followed noise, and the data are divided by it."""
KNOWN_DOF = 1e9
"""Of errors that are given."""
MAD_EFFICIENCY = 0.37
"""A spread read from the median is as noisy as a variance from this share of the cells."""


class Start(NamedTuple):
    """`gain` is a spline's coefficients. The rest have a value for each channel."""

    sample: Block
    basis: TimeBasis
    gain: Tensor
    terms: Tensor
    noise: Tensor
    dof: Tensor
    floor: Tensor
    """The least noise possible: digitised data are never known to better than half a step."""
    stuck: Tensor
    """Channels that hold one value throughout."""
    step: Tensor
    """The value of one count, or zero if the data are not counts."""


def first_guess(cells: Cells, basis: TimeBasis) -> Start:
    block = cells.sample(max(min(SAMPLE_ROWS, SAMPLE_CELLS // cells.channels), FEWEST_ROWS))
    data, count = block.shown(block.data), block.valid.sum(0)
    level, spread = _centre_and_spread(data)
    step = count_step(data) * (block.yerr is None)
    floor, stuck = _resolution(block, spread, step)
    gain = _gain(basis, block, (data / level).where((level.abs() > 2 * spread) & ~stuck, math.nan))
    level, spread = _centre_and_spread(data / basis.curve(gain, block.rows).unsqueeze(1))
    drifts = level.new_zeros(len(level), basis.degree)
    residuals = data - level * basis.curve(gain, block.rows).unsqueeze(1)
    if (sky := changing_sky(basis, block, residuals)) is not None:
        basis, gain = replace(basis, shapes=sky.shapes), torch.ones_like(gain)
        level, spread = sky.terms[:, 0], _centre_and_spread(sky.residuals)[1]
        drifts = sky.terms[:, 1:]
    level = level.where(count > 0, level.nanmedian())
    begun = partial(Start, block, basis, gain, torch.cat([level.unsqueeze(1), drifts], 1))
    if block.yerr is not None:
        noise = block.shown(block.yerr).nanmedian().expand_as(level)
        return begun(noise, torch.full_like(level, KNOWN_DOF), floor, stuck, step)
    variance = spread.clamp(min=floor).square().where(~stuck, math.nan) * count / (count - 1)
    noise, dof = pooled_noise(variance, MAD_EFFICIENCY * (count - 1), level)
    # Too low a noise grows in a pass or two. Too high a one hides what inflated it, and stays.
    noise = noise.fmin(1.1 * running_median(noise, NEIGHBOURS // 2))
    unseen = (count == 0) & (cells.counts > 0)
    return begun(noise.where(~unseen, cells.range), dof, floor, stuck, step)


def _centre_and_spread(data: Tensor) -> tuple[Tensor, Tensor]:
    centre = midway_median(data)
    return centre, robust_spread(data - centre)


def _resolution(block: Block, spread: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """`Start.floor` and `Start.stuck`."""
    gaps, count = block.shown(block.data).sort(0).values.diff(dim=0), block.valid.sum(0)
    if not (gaps > 0).any() and block.yerr is None:
        raise InputError(
            "waterfall is constant in time, so its noise cannot be measured. Pass yerr, or one row."
        )
    steps = gaps.where(gaps > 0, math.inf).amin(0).nan_to_num(posinf=math.nan)
    digitised = 4 * (gaps == 0).sum(0) > count
    floor = (
        step.expand_as(steps) if step else running_median(steps * digitised, NEIGHBOURS)
    ).nan_to_num() / 2
    coarse = running_median(spread, NEIGHBOURS) < 4 * floor
    return floor, steps.isnan() & (count > 2) & ~coarse & (block.yerr is None)


def _gain(basis: TimeBasis, block: Block, relative: Tensor) -> Tensor:
    """A spline through each row's median of the data `relative` to their channel's level."""
    medians, ones = relative.nanmedian(1).values, torch.ones(basis.intervals + 3)
    seen = medians.isfinite()
    if int(seen.sum()) < 2:
        return ones
    place, rows, spread = _without_bursts(basis.place[block.rows][seen], medians[seen])
    # The sample may have too few rows for every knot.
    intervals = min(knot_intervals(len(rows), int(relative.isfinite().sum())), basis.intervals)
    coarse, flat = replace(basis, place=place, intervals=intervals), torch.ones(intervals + 3)
    # A row's median is known from the scatter of its channels about it.
    scatter = (relative - medians.unsqueeze(1)).abs().nanmedian()
    weight = (2 * scatter / relative.isfinite().sum(1).max().sqrt()).clamp(min=1e-9) ** -2
    normal, pull = coarse.equations(slice(None), weight.expand_as(rows), weight * (rows - 1))
    fitted = flat + spline_step(normal, pull, flat, GAIN_SLOPE * spread / intervals)
    grid = torch.linspace(0, 1, 4 * basis.intervals + 4)
    curve, fine = replace(coarse, place=grid).curve(fitted), replace(basis, place=grid)
    gain = torch.linalg.solve(*fine.equations(slice(None), torch.ones_like(grid), curve))
    return gain if basis.curve(gain, block.rows).min() > LEAST_GAIN else ones


def _without_bursts(place: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows' places and levels, and their spread. A gain drifts, but a burst switches on."""
    size, significance = jumps(place, rows)
    offsets = torch.nn.functional.pad(size.where(significance > JUMP_SIGMAS, 0.0).cumsum(0), (1, 0))
    rows = rows - offsets + offsets.median()
    centre, spread = _centre_and_spread(rows)
    usual = ((rows - centre).abs() <= BURST_SIGMAS * spread) | (len(rows) < FEWEST_FOR_BURSTS)
    return place[usual], rows[usual], spread
