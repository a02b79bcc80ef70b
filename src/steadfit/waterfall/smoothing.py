"""Slowly varying functions of time, and noise levels that borrow from their neighbours."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from steadfit.waterfall.blocks import Index
from steadfit.waterfall.lines import MAD_TO_SIGMA, running_median

ROWS_A_KNOT = 4
CELLS_A_KNOT = 100
MOST_KNOTS = 256
ROWS_A_DEGREE = 8
HIGHEST_DEGREE = 12
GAPS = (0.01, 20.0)
"""The bounds on a step in time, in usual steps, so that the knots go where the data are."""
MOST_DOF = 1000.0
"""The most that a channel's neighbours can say about its noise."""
NEIGHBOURS = 8
"""The channels on each side whose noise is a guess at a channel's own."""
TREND_REACH = 6.0
"""How far, in ln variance, following the bandpass may move that guess: a level may be zero."""
SURPRISE = 3.0
"""A channel that differs from its neighbours by more than so many errors keeps its own noise."""
STIFFNESS = (10.0, 1e11)
"""The bounds on the variance of a spline's differences, in units of a coefficient's own."""


def knot_intervals(rows: int, cells: int) -> int:
    # In a handful of rows nothing can be called slow, so there the gain is free in each.
    wanted = max(rows // ROWS_A_KNOT, min(rows - 3, 4))
    return max(min(wanted, cells // CELLS_A_KNOT, MOST_KNOTS), 1)


@dataclass(frozen=True)
class TimeBasis:
    """A cubic spline for what all channels share, and polynomials for each channel's own drift."""

    place: Tensor
    """Each row's place in the observation, from 0 to 1."""
    intervals: int
    degree: int
    shapes: Tensor | None = None
    """(polynomials, shapes): finer drifts than those, which the data have been seen to follow."""

    @classmethod
    def of(cls, time: Tensor, cells: int) -> "TimeBasis":
        steps = time.diff().abs()
        steps = (steps / steps.median()).nan_to_num(1.0).clamp(*GAPS)
        place = torch.cat([steps.new_zeros(1), steps.cumsum(0)])
        degree = min(len(time) // ROWS_A_DEGREE, HIGHEST_DEGREE)
        return cls(place / place[-1], knot_intervals(len(time), cells), degree)

    def some(self, count: int) -> slice:
        """At least so many of the rows, or all, evenly spread."""
        return slice(None, None, max(len(self.place) // count, 1))

    def _local(self, rows: Index) -> tuple[Tensor, Tensor]:
        """The numbers and values (rows, 4) of the cubic B-splines that are not zero in a row."""
        place = self.place[rows].unsqueeze(1) * self.intervals
        first = place.long().clamp(max=self.intervals - 1)
        numbers = first + torch.arange(4, device=place.device)
        away = (place + 1 - numbers).abs()
        return numbers, ((2 - away) ** 3 - 4 * (1 - away).clamp(min=0) ** 3) / 6

    def curve(self, coefficients: Tensor, rows: Index = slice(None)) -> Tensor:
        """The spline with these `intervals` + 3 coefficients. If all are one, so is the curve."""
        numbers, values = self._local(rows)
        return (coefficients[numbers] * values).sum(1)

    def equations(self, rows: Index, weight: Tensor, pull: Tensor) -> tuple[Tensor, Tensor]:
        """The spline's normal equations, for the rows' weights and weighted values (..., rows)."""
        (numbers, values), size = self._local(rows), self.intervals + 3
        pairs = (numbers.unsqueeze(2) * size + numbers.unsqueeze(1)).flatten()
        products = weight[..., None, None] * values.unsqueeze(2) * values.unsqueeze(1)
        normal, right = (weight.new_zeros(*weight.shape[:-1], n) for n in (size * size, size))
        normal.index_add_(-1, pairs, products.flatten(-3))
        right.index_add_(-1, numbers.flatten(), (pull.unsqueeze(-1) * values).flatten(-2))
        return normal.unflatten(-1, (size, size)), right

    def polynomials(self, rows: Index, degree: int) -> Tensor:
        """Legendre's from degree one, (rows, degree)."""
        place = 2 * self.place[rows].unsqueeze(1) - 1
        degrees = torch.arange(1, degree + 1, device=place.device, dtype=place.dtype)
        return torch.special.legendre_polynomial_p(place, degrees)

    def drifts(self, rows: Index) -> Tensor:
        """The `shapes`, if there are any, or else the polynomials; (rows, drifts)."""
        if self.shapes is None:
            return self.polynomials(rows, self.degree)
        return self.polynomials(rows, len(self.shapes)) @ self.shapes


def spline_step(normal: Tensor, pull: Tensor, current: Tensor, slope: Tensor | float) -> Tensor:
    """The Newton step of a spline's coefficients, under a prior on their differences.

    The differences are of size `slope`, or else of a few times a typical coefficient's error.
    The prior carries the curve level across stretches in which everything is flagged.
    """
    identity = torch.eye(len(current), dtype=current.dtype, device=current.device)
    weight = normal.diagonal().mean().clamp(min=1e-300)
    differences = identity.diff(dim=0)
    penalty = (
        differences.T @ differences / (weight * slope**2 + STIFFNESS[0]).clamp(max=STIFFNESS[1])
    )
    system = normal / weight + penalty + 1e-12 * identity
    return torch.linalg.solve(system, pull / weight - penalty @ current)


def pooled_noise(variance: Tensor, dof: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's noise, and the degrees of freedom with which that is known.

    A few rows say little about one channel, so its variance is drawn towards its neighbours', by
    as much as the channels agree with each other (empirical Bayes).
    """
    half = dof.clamp(min=0.5) / 2
    logs = variance.log() - half.digamma() + half.log()
    logs = logs.where(logs.isfinite() & (dof >= 0.5), math.nan)
    guess = _neighbours_guess(logs, level)
    chance = half.polygamma(1)
    spread = (MAD_TO_SIGMA * running_median((logs - guess).abs(), 4 * NEIGHBOURS)).square()
    prior = 2 / (spread - chance).nan_to_num(1.0).clamp(min=2 / MOST_DOF)
    prior = prior.clamp(max=4 * dof.clamp(min=1))
    surprise = ((logs - guess).square() / (chance + 2 / prior)).nan_to_num()
    prior = prior / (surprise / SURPRISE**2).clamp(min=1).square()
    dof = dof.clamp(min=0)
    pooled = (prior * guess.exp() + dof * variance.nan_to_num()) / (prior + dof)
    return pooled.sqrt(), prior + dof


def _neighbours_guess(logs: Tensor, level: Tensor) -> Tensor:
    """Each channel's ln variance, from those around it. The noise may follow the bandpass `level`
    or not: whichever leaves the channels more alike is used."""
    trend = 2 * level.abs().clamp(min=1e-150).log()
    flat = running_median(logs, NEIGHBOURS)
    following = trend + running_median(logs - trend, NEIGHBOURS)
    guesses = torch.stack([flat, following.clamp(flat - TREND_REACH, flat + TREND_REACH)])
    misses = (logs - guesses).abs().clamp(max=TREND_REACH / 2)
    guess = guesses[misses.nanmean(1).nan_to_num().argmin()]
    return guess.where(guess.isfinite(), logs.nanmedian())
