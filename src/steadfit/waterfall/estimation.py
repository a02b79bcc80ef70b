"""The EM loop that fits a `Baseline`: where it starts, its M step, and when it stops."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.runtime import progress
from steadfit.waterfall import chain
from steadfit.waterfall.baseline import Baseline, Sums
from steadfit.waterfall.cells import Cells
from steadfit.waterfall.excess import excess_variance, histograms
from steadfit.waterfall.jitter import measured_jitter
from steadfit.waterfall.lines import MAD_TO_SIGMA, bands, find_lines, running_median
from steadfit.waterfall.rates import transition_matrix, with_rates
from steadfit.waterfall.skewness import skewness, with_counts
from steadfit.waterfall.smoothing import NEIGHBOURS, TimeBasis, pooled_noise, spline_step
from steadfit.waterfall.start import Start, first_guess

MOST_PASSES = 200
"""Some ten do for most data. A burst that fills most of the observation takes many more."""
SETTLING_PASSES = 13
"""The most that are made before lines are looked for and the rates of anomalies are freed."""
SETTLED = 0.04
"""The fit stops once a step moves the baseline and the noise by less than this share of σ."""

STEADY = 0.003
"""...and changes the number of flags by less than this share."""

OPEN_FRACTION = 1e-3
OPEN_SHARE = 0.01
"""Until the baseline is roughly right, each kind of run is taken to cover this share of cells."""

QUIET_FLAGS = 1 / 300
"""Data with few flags are judged steady as if they had this share more."""

NOISE_STEP = 0.5
"""The longest step in the logarithm of the noise, beyond which Newton's method overshoots."""

GAIN_SLOPE = 3.0
"""In one step, the gain may grow so many times steeper than it is."""

SOME_ROWS, FEW_ROWS = 4096, 64
"""Enough to resolve every knot, and enough to tell how far the baseline moved."""

FROZEN, FREE = 1e12, 1e-6
"""The prior precisions of a drift that is not allowed, and of a channel's level."""


class Fitted(NamedTuple):
    baseline: Baseline
    lone: Tensor
    runs: Tensor
    """The expected numbers of lone anomalies and of runs."""
    passes: int
    converged: bool


def fit_baseline(
    cells: Cells,
    x: Tensor,
    time: Tensor,
    correlated: str | None,
    hard: bool,
    anomaly_range: float,
    fraction: Tensor | None,
) -> Fitted:
    """Alternate between flags and baseline. A `fraction` fixes the rate of lone anomalies."""
    start = first_guess(cells, TimeBasis.of(time, cells.used))
    state = Baseline(
        basis=start.basis,
        bands=bands(x),
        correlated=correlated,
        hard=hard,
        anomaly_range=anomaly_range,
        terms=start.terms,
        gain=start.gain,
        jitter=0.0,
        noise=start.noise,
        noise_change=torch.zeros_like(start.gain),
        dof=start.dof,
        leverage=1 / start.sample.valid.sum(0).clamp(min=1),
        line=start.stuck.double(),
        fraction=torch.tensor(OPEN_FRACTION) if fraction is None else fraction,
        matrix=transition_matrix(cells, torch.full((len(chain.LENGTHS),), OPEN_SHARE)),
        excess=torch.ones(len(chain.RUNS)),
        step=start.step,
        skew=with_counts(None, start.step, start.noise, start.terms[:, 0]),
    )
    z = state.residuals(start.sample)
    if correlated == "frequency" and (jitter := measured_jitter(z)):
        state = replace(state, jitter=jitter)
        z = state.residuals(start.sample)
    z = z.nan_to_num()
    state = replace(
        state,
        excess=excess_variance(histograms(z, start.sample.valid.double(), correlated)),
        # Intermittent interference shifts a median too, so for now only plain lines count.
        line=_lines(state, cells, start.stuck, state.noise)[0],
    )
    return _iterated(state, cells, start, fit_fraction=fraction is None)


def _iterated(state: Baseline, cells: Cells, start: Start, fit_fraction: bool) -> Fitted:
    settling, flagged, converged = True, 0.0, False
    for passes in range(1, MOST_PASSES + 1):
        progress("fitting the baseline", passes / (passes + SETTLING_PASSES))
        sums = cells.reduce(state.sums)
        before, state = state, _maximised(state, sums, start, cells.arrays.yerr is not None)
        moved = _distance(before, state, sums)
        if settling:
            settling = moved > SETTLED and passes <= SETTLING_PASSES
            if settling:
                continue
            state = replace(state, line=_lines(state, cells, start.stuck)[0])
        elif converged := moved < SETTLED and _steady(flagged, sums, cells):
            break
        flagged, state = float(sums.flagged), with_rates(state, sums, cells, fit_fraction)
    final = _under_lines(state, cells, start.stuck)
    return Fitted(final, sums.lone, sums.moves[1:, 0].sum(), passes, bool(converged))


def _steady(before: float, sums: Sums, cells: Cells) -> bool:
    return abs(float(sums.flagged) - before) < 1 + STEADY * (before + QUIET_FLAGS * cells.used)


def _maximised(state: Baseline, sums: Sums, start: Start, errors_given: bool) -> Baseline:
    """The M step."""
    state, fitted = _with_levels(state, sums)
    return state if errors_given else _with_noise(state, sums, start, sums.cells - fitted)


def _with_levels(state: Baseline, sums: Sums) -> tuple[Baseline, Tensor]:
    """The shared gain first, then what is left for each channel, and how many terms that took."""
    step = torch.zeros_like(state.gain)
    if state.basis.shapes is None:  # shapes hold the gain's change, and would trade with it
        slope = GAIN_SLOPE * state.gain.diff().square().mean().sqrt()
        step = spline_step(sums.shared_normal[0], sums.shared_pull[0], state.gain, slope)
    rows = state.basis.some(SOME_ROWS)
    design, change = state.design(rows), state.basis.curve(step, rows)
    identity = torch.eye(design.shape[1])
    like_terms = torch.linalg.solve(design.T @ design + 1e-9 * identity, design.T @ change)
    terms = state.terms / state.noise.unsqueeze(1)
    pull = sums.pull - terms[:, :1] * (sums.normal @ like_terms)
    ridge = _ridge(terms, pull, sums.normal, _usual(state, sums))
    inverse = torch.linalg.inv(sums.normal + torch.diag(ridge))
    pull[:, 1:] -= ridge[1:] * terms[:, 1:]
    steps = (inverse @ pull.unsqueeze(2)).squeeze(2)
    fitted = (inverse * sums.normal).sum((1, 2))
    return replace(
        state,
        terms=(terms + steps) * state.noise.unsqueeze(1),
        gain=state.gain + step,
        leverage=fitted / sums.cells.clamp(min=1),
        excess=excess_variance(sums.histograms),
    ), fitted


def _with_noise(state: Baseline, sums: Sums, start: Start, dof: Tensor) -> Baseline:
    variance = (state.noise.square() * sums.squares / dof).clamp(min=start.floor**2)
    noise, dof = pooled_noise(variance, dof, state.terms[:, 0])
    step = spline_step(sums.shared_normal[1], sums.shared_pull[1], state.noise_change, 0.0)
    change = state.noise_change + step.clamp(-NOISE_STEP, NOISE_STEP)
    level = state.terms[:, 0] * state.gain.mean()
    skew = with_counts(skewness(sums.moments, noise, level), start.step, noise, level)
    # The jitter is in units of the noise, which at first included it.
    jitter = state.jitter and state.jitter * float((state.noise / noise).nanmedian())
    change = change - change.mean()
    return replace(state, noise=noise, dof=dof, noise_change=change, skew=skew, jitter=jitter)


def _usual(state: Baseline, sums: Sums) -> Tensor:
    """The channels that measure the baseline."""
    return (state.line < 0.5) & (sums.cells > 1)


def _ridge(terms: Tensor, pull: Tensor, normal: Tensor, usual: Tensor) -> Tensor:
    """The prior precision of each term. A drift is allowed only as large as most channels show,
    so interference in a part of the band cannot pass for one."""
    precision = normal.diagonal(dim1=1, dim2=2)
    scores = (terms * precision + pull) / precision.sqrt()
    scores, precision = (v.where(usual.unsqueeze(1), math.nan) for v in (scores, precision))
    variance = (MAD_TO_SIGMA * scores.abs().nanmedian(0).values).square()
    # Differenced or overlapping integrations alone can double the variance of the scores.
    chance = 2 + 7 / usual.sum().clamp(min=1).sqrt()
    ridge = precision.nanmedian(0).values / (variance - 1)
    ridge = ridge.where(variance > chance, FROZEN)
    ridge[0] = FREE
    return ridge


def _lines(
    state: Baseline, cells: Cells, stuck: Tensor, error: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each channel's probability of being a line, and the bandpass under the lines."""
    level = state.terms[:, 0].where((cells.counts > 0) & ~stuck, math.nan)
    error = state.noise * state.leverage.sqrt() if error is None else error
    # Where the level is near zero, nothing holds the gain near one.
    lines = find_lines(level, error / state.gain.abs().mean().clamp(max=1), state.bands)
    return lines.probability.maximum(stuck.double()), lines.background


def _under_lines(state: Baseline, cells: Cells, stuck: Tensor) -> Baseline:
    """The state with its lines found, and under them the level and noise of their neighbours."""
    line, background = _lines(state, cells, stuck)
    under = (line > 0.5) & ~stuck
    terms = state.terms.where(~under.unsqueeze(1), 0.0)
    terms[:, 0] = background.where(under, terms[:, 0])
    around = running_median(
        state.noise.where((line < 0.5) & (cells.counts > 0), math.nan), 2 * NEIGHBOURS
    )
    noise = around.where(under & around.isfinite(), state.noise)
    return replace(state, line=line, terms=terms, noise=noise)


def _distance(before: Baseline, after: Baseline, sums: Sums) -> float:
    """How far a step moved the baseline and the noise, in σ, for most channels."""
    rows = after.basis.some(FEW_ROWS)
    moved = after.design(rows) @ after.terms.T - before.design(rows) @ before.terms.T
    each = (moved / after.noise).square().mean(0).sqrt() + (after.noise / before.noise).log().abs()
    return float(each.where(_usual(after, sums), math.nan).nanquantile(0.9))
