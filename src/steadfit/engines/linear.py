"""Least squares in closed form, for models that are linear in their parameters."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.errors import InputError
from steadfit.problem.curves import Curve, FunctionCurve, LinearCurve
from steadfit.problem.observations import Observations
from steadfit.problem.signature import model_name
from steadfit.problem.triangular import triangle

DEPENDENT = 1e-12
"""A column with less than this fraction of its length outside the others' span adds nothing."""
LINEARITY = 1e-9
"""A model is linear if it stays within this fraction of the size of its terms."""
TRIAL_SIZES = (0.37, -1.9, 53.0, -7e3)
"""Linearity is tried at parameters of both signs and many sizes, none of them special."""
LONG_STEP = 2.0**100
"""Across so long a step, a small column is not lost in the rounding of the offset."""


class LinearSystem(NamedTuple):
    """y - offset = A θ, with `design` giving A (objects or 1, parameters, points) for a slice."""

    rows: Observations
    design: Callable[[slice], Tensor]
    parameters: int
    holds_at: Callable[[Tensor], bool] = lambda theta: True
    """Whether the model is what the system says at theta (objects or 1, parameters, trials)."""


class LinearFit(NamedTuple):
    """One row for each object."""

    theta: Tensor
    root: Tensor
    """R⁻¹: the covariance of theta is root @ root.mT, for unit errors."""
    chi2: Tensor
    dependent: Tensor
    """(objects, parameters): columns that the earlier ones already span."""


def not_linear(model: object) -> InputError:
    return InputError(
        f"model {model_name(model)} is not linear in its parameters, so least_squares has no "
        "closed form for it. Use sf.optimize."
    )


def linear_system(curve: Curve, rows: Observations, x: Tensor) -> LinearSystem | None:
    """The linear system of a curve, or None if it is not linear."""
    count = len(curve.names)
    if isinstance(curve, LinearCurve):
        return LinearSystem(rows, lambda block: curve.inputs(x[:, block]).mT, count)
    if not isinstance(curve, FunctionCurve):
        return None

    def evaluate(theta: Tensor) -> Tensor:
        return curve.evaluate(x, theta.expand(len(x), -1, -1))

    offset = evaluate(torch.zeros(count, 1))
    design = evaluate(torch.eye(count)) - offset
    if offset.any():
        design = (evaluate(LONG_STEP * torch.eye(count)) - offset) / LONG_STEP

    def holds_at(theta: Tensor) -> bool:
        theta = theta.nan_to_num(0.0, 0.0, 0.0).expand(max(len(theta), len(x)), -1, -1)
        linear, size = (
            (a.transpose(0, 1) @ b).transpose(0, 1)
            for a, b in ((design, theta), (design.abs(), theta.abs()))
        )
        error = (curve.evaluate(x, theta) - offset - linear).abs()
        return bool((error.isfinite() & (error <= LINEARITY * (offset.abs() + size))).all())

    # Steps of the golden angle, so that no two parameters are tried at the same values.
    phases = 2.4 * torch.arange(1.0, count + 1)[:, None] + torch.arange(len(TRIAL_SIZES))
    if not holds_at(torch.tensor(TRIAL_SIZES) * phases.cos().unsqueeze(0)):
        return None
    shifted = replace(rows, y=rows.y - offset)
    return LinearSystem(shifted, lambda block: design[block].permute(1, 2, 0), count, holds_at)


def solve(system: LinearSystem | None) -> LinearFit | None:
    """By whitening and QR, which loses half as many digits as the normal equations.

    None if the model is not linear, which it may first show at the solution.
    """
    if system is None:
        return None
    size = system.parameters
    factor = triangle(system.rows, system.design, size)
    upper, projected = factor[:, :size, :size], factor[:, :size, size:]
    dependent = ~(upper.diagonal(dim1=1, dim2=2).abs() > DEPENDENT * upper.norm(dim=1))
    theta = torch.linalg.solve_triangular(upper, projected, upper=True)
    root = torch.linalg.solve_triangular(upper, torch.eye(size), upper=True)
    if not system.holds_at(theta.masked_fill(dependent.any(1).view(-1, 1, 1), 0.0)):
        return None
    return LinearFit(theta, root, factor[:, size, size].square(), dependent)
