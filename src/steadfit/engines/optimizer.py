"""Damped Newton ascent of many objects, or many starts, at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadfit.problem.target import IMPOSSIBLE, Target
from steadfit.runtime import progress

Derivatives = Callable[[Any, Tensor], tuple[Tensor, Tensor]]
"""From a target and points (objects, dim) to the gradient and a curvature matrix."""

NONLINEAR_STEP = 2.0
"""The longest step in a logit or a logarithm, beyond which the map saturates."""
STALLED_DECREMENT = 1e-3
"""Where rounding stops the ascent, it must be within √this of a standard error from the top."""
ROUGH_TOLERANCE = 1e-5
"""A climb that need come no closer than this takes the cheaper, rough curvature."""
_DAMPED = [(length, 0.0) for length in (1.0, 0.5, 0.2, 0.05)] + [
    (1.0, 10.0**power) for power in (-10, -8, *range(-6, 4), 5, 8, 12)
]
"""The steps to try when Newton's own fails, each a length and a damping."""
PATIENCE = 4
"""A true optimum takes two steps from that close. An object that takes more is drifting along a
flat direction, and need not hold up its catalogue."""


class Optimum(NamedTuple):
    """One row for each start."""

    u: Tensor
    value: Tensor
    curvature: Tensor
    converged: Tensor

    def take(self, index: Tensor) -> "Optimum":
        return Optimum(*(tensor[index] for tensor in self))

    def store(self, index: Tensor, rows: "Optimum") -> None:
        for stored, new in zip(self, rows, strict=True):
            stored[index] = new


def maximize(
    target: Target,
    start: Tensor,
    *,
    jacobian: bool = False,
    derivatives: Derivatives | None = None,
    tolerance: float = 1e-10,
    iterations: int = 200,
    value: Tensor | None = None,
) -> Optimum:
    """Climb from `start` (objects, dim). A target of one object takes any number of starts.

    The climb ends when the squared distance to the top, in standard errors, is below `tolerance`.
    Without `jacobian`, the density is that of the parameters' values, as for a MAP.
    `value` is the density at the start, for a caller that knows it.
    """
    derivatives = derivatives or _newton(jacobian, rough=tolerance >= ROUGH_TOLERANCE)
    count, dim = start.shape
    climbs = _Climbs(derivatives, jacobian, tolerance, patient=target.objects == 1)
    best = Optimum(
        start.clone(),
        torch.empty(count) if value is None else value.clone(),
        torch.full((count, dim, dim), torch.nan),
        torch.zeros(count, dtype=torch.bool),
    )
    left, lingered = np.full(count, iterations), np.zeros(count, int)
    active = torch.arange(count)
    while len(active):
        # Regrouped as climbs end, so that a catalogue's few slow objects share their iterations.
        for block, some in target.blocks(active):
            u, at = best.u[block], _host(block)
            heights = best.value[block]
            if value is None:
                heights = some.log_density(u.unsqueeze(-1), jacobian)[:, 0]
            found, left[at], lingered[at] = climbs.together(
                some, u, _host(heights), left[at], lingered[at], 1 - len(active) / count
            )
            best.store(block, found)
        value, active = best.value, torch.as_tensor(np.flatnonzero(left))
    return best


def _host(tensor: Tensor) -> np.ndarray:
    """What steers a climb is kept in NumPy, whose small operations cost a fifth of torch's."""
    return tensor.numpy(force=True)


class _Climbs(NamedTuple):
    """The settings of `maximize`."""

    derivatives: Derivatives
    jacobian: bool
    tolerance: float
    patient: bool

    def together(
        self,
        target: Target,
        u: Tensor,
        value: np.ndarray,
        left: np.ndarray,
        lingered: np.ndarray,
        done: float,
    ) -> tuple[Optimum, np.ndarray, np.ndarray]:
        """Step until one of the climbs has no steps `left`, as one that has ended has not."""
        while True:
            progress("optimising", done)
            slope, bend = self.derivatives(target, u)
            before = value
            with np.errstate(all="ignore"):
                u, value, decrement, stalled = self._advance(target, u, value, slope, bend)
            near = decrement < STALLED_DECREMENT
            if not self.patient:
                lingered = lingered + (near & (value - before < STALLED_DECREMENT / 10))
                stalled |= lingered > PATIENCE
            usable = (value > IMPOSSIBLE / 2) & np.isfinite(_host(bend.sum((1, 2))))
            close = (decrement < self.tolerance) | (stalled & near)
            left = (left - 1) * (usable & ~(close | stalled))
            if not left.all():
                converged = torch.as_tensor(usable & close)
                return Optimum(u, torch.as_tensor(value), bend, converged), left, lingered

    def _advance(
        self, target: Target, u: Tensor, value: np.ndarray, slope: Tensor, bend: Tensor
    ) -> tuple[Tensor, np.ndarray, np.ndarray, np.ndarray]:
        """The next point and its value, the Newton decrement, and where no step could gain."""
        root, failed = torch.linalg.cholesky_ex(bend)
        pull = slope.unsqueeze(-1)
        step = torch.cholesky_solve(pull, root)
        decrement = np.where(_host(failed), np.inf, _host((pull * step).sum((1, 2))))
        trial = u.unsqueeze(-1) + _shortened(target, step)
        reached = _host(target.log_density(trial, self.jacobian))[:, 0]
        # Close to the top, the gain is lost in the value's rounding, but the step is still good.
        gain, rounding = reached - value, 1e-13 * abs(value) + 1e-10
        good = (gain > decrement / 8) | ((decrement < 1e-6) & (gain > -rounding))
        stalled = good & (gain < self.tolerance / 10)
        if good.all():
            return trial.squeeze(-1), reached, decrement, stalled
        u = torch.where(torch.as_tensor(good[:, None]), trial.squeeze(-1), u)
        value = np.where(good, reached, value)
        if len(hard := np.flatnonzero(~good & ~(decrement < self.tolerance))):
            rows = torch.as_tensor(hard)
            some = target if len(hard) == len(u) else target.select(rows)
            steps, rough_decrement = _damped_steps(slope[rows], bend[rows])
            trials = u[rows].unsqueeze(-1) + _shortened(target, steps)
            heights = _host(some.log_density(trials, self.jacobian))
            gain, decrement[hard] = heights.max(1) - value[hard], _host(rough_decrement)
            stalled[hard] = ~(gain > 1e-3 * rounding[hard] + self.tolerance / 10)
            better = np.flatnonzero(gain > 0)
            choice = heights.argmax(1)[better]
            u[hard[better]], value[hard[better]] = (
                trials[better, :, choice],
                heights[better, choice],
            )
        return u, value, decrement, stalled


def near_mode(target: Target, start: Tensor, iterations: int) -> Optimum:
    """Within a tenth of a width of a posterior's mode, which is near enough for a proposal."""
    return maximize(target, start, jacobian=True, tolerance=1e-2, iterations=iterations)


def scout(
    target: Target, start: Tensor, tolerance: float, iterations: int, jacobian: bool = False
) -> Optimum:
    """A climb by the cheapest curvature, of which only the end point and its height are needed."""
    return maximize(
        target,
        start,
        jacobian=jacobian,
        derivatives=lambda some, u: some.scouting_hessian(u, jacobian),
        tolerance=tolerance,
        iterations=iterations,
    )


def _newton(jacobian: bool, rough: bool) -> Derivatives:
    """The target's own derivatives."""
    return lambda target, u: (target.rough_hessian if rough else target.hessian)(u, jacobian)


def holding(held: Tensor, slope: Tensor, bend: Tensor) -> tuple[Tensor, Tensor]:
    """Derivatives under which a step leaves the numbers in the mask `held` (..., dim) alone."""
    frozen = held.unsqueeze(-1) | held.unsqueeze(-2)
    return slope.masked_fill(held, 0.0), torch.where(frozen, torch.eye(held.shape[-1]), bend)


def led_in(target: Target, start: Tensor, jacobian: bool, held: Tensor | None = None) -> Tensor:
    """Starts carried along the target's bridge, if it has one, to where its likelihood slopes."""
    limit = target.annealed(None)
    if limit is None:
        return start
    misfit = -limit.likelihood(start.unsqueeze(-1))
    beta = 1 / misfit.masked_fill(misfit > -IMPOSSIBLE / 2, 1.0).amax().clamp(1, 1e40).view(1, 1)

    def derivatives(bridge: Target, u: Tensor) -> tuple[Tensor, Tensor]:
        slope, bend = bridge.scouting_hessian(u, jacobian)
        return (slope, bend) if held is None else holding(held, slope, bend)

    while (beta := 10 * beta) < 1:
        bridge = target.annealed(beta)
        assert bridge is not None
        start = maximize(
            bridge, start, jacobian=jacobian, derivatives=derivatives, tolerance=0.1, iterations=10
        ).u
    return start


def _shortened(target: Target, steps: Tensor) -> Tensor:
    if not target.priors.saturates:
        return steps
    longest = steps[:, target.priors.nonlinear].abs().amax(1, keepdim=True)
    return steps * (NONLINEAR_STEP / longest).clamp(max=1)


def scaled_eigen(bend: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues of the curvature in correlation form, and directions in the parameters' units."""
    bend = bend.nan_to_num(0.0, 0.0, 0.0)
    diagonal = bend.diagonal(dim1=1, dim2=2).abs()
    scale = torch.where(diagonal > 1e-290, diagonal.rsqrt(), 1.0).unsqueeze(-1)
    eigenvalues, vectors = torch.linalg.eigh((scale * bend * scale.mT).clamp(-1e100, 1e100))
    return eigenvalues, scale * vectors


def _damped_steps(slope: Tensor, bend: Tensor) -> tuple[Tensor, Tensor]:
    """Levenberg-Marquardt steps for a whole range of dampings, to be tried in one batch."""
    eigenvalues, directions = scaled_eigen(bend)
    pull = (slope.unsqueeze(1) @ directions)[:, 0]
    size = eigenvalues.abs().clamp(min=1e-14)
    decrement = (pull.square() / size).sum(1)
    # At a saddle there is no slope to follow, so push off along the negative curvature.
    push = torch.maximum(pull.abs(), size.sqrt()).copysign(pull)
    pull = torch.where(eigenvalues < -1e-8, push, pull).unsqueeze(-1)
    length, damping = torch.tensor(_DAMPED).T
    return directions @ (length * pull / (size.unsqueeze(-1) + damping)), decrement
