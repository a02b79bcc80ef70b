"""Checking the points at which a prediction is asked for."""

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from steadfit.data import Data, as_tensor
from steadfit.data.units import split_unit, unit_of
from steadfit.errors import InputError


def abscissa(
    x: Any, data: Data | None, objects: tuple[int, ...], columns: int
) -> tuple[Tensor, tuple[int, ...]]:
    """New x as (objects or 1, points, ...), and the shape that a prediction there should have.

    `objects` is the result's leading shape. `columns` is used only where there are no `data`.
    """
    x = _on_axis(x, "x", data, "x")
    if data is not None:
        columns = data.x.shape[-1] if data.x_has_columns else 0
    last = (columns,) if columns else ()
    if columns and x.shape[-1:] != last:
        raise InputError(f"x must have {columns} columns, as the data's has; got {tuple(x.shape)}.")
    shape = x.shape[: x.ndim - len(last)]
    if not shape.numel():
        raise InputError("x is empty.")
    if len(shape) == 2 and shape[:1] == objects:
        return x, tuple(shape)
    return x.reshape(1, -1, *last), (*objects, *shape)


def given_errors(yerr: Any, data: Data | None, shape: tuple[int, ...], points: int) -> Tensor:
    """A new measurement's `yerr` as (objects, points), for a prediction of this `shape`."""
    errors = _on_axis(yerr, "yerr", data, "y")
    if not (errors >= 0).all():
        raise InputError("yerr must not be negative or missing.")
    for wanted in (shape, (math.prod(shape) // points, points)):
        with suppress(RuntimeError):
            return errors.expand(wanted).reshape(-1, points)
    raise InputError(
        f"yerr must be one error, or one for each x: shape {shape}, not {tuple(errors.shape)}."
    )


def typical_errors(data: Data | None, points: int) -> Tensor:
    """The median of each object's error bars, as (objects, points)."""
    if data is None:
        raise InputError("This result does not hold its data, so a new measurement needs yerr.")
    if data.yerr_minus is not None:
        raise InputError("The data's errors are asymmetric, so give the new measurement's yerr.")
    given = data.yerr if data.cov is None else data.cov.diagonal(dim1=-2, dim2=-1).sqrt()
    if given is None:
        return torch.zeros(1, points)
    given = torch.atleast_2d(torch.where(data.valid, given, torch.nan))
    return given.nanmedian(1, keepdim=True).values.expand(-1, points)


def _on_axis(value: Any, name: str, data: Data | None, axis: str) -> Tensor:
    unit, label = (getattr(data, f"{axis}_{part}", None) or "" for part in ("unit", "label"))
    own = unit_of(value)
    if label.startswith("log10(") and not unit and own is not None and "dex" not in str(own):
        raise InputError(f"The fit is in {label}. Pass {name} in that form, as plain numbers.")
    return in_unit(value, name, unit)


def in_unit(value: Any, name: str, unit: str | None) -> Tensor:
    """The numbers of a quantity in the data's unit, if they have one."""
    numbers, own = split_unit(value, name, torch.get_default_device())
    if own is None or not unit:
        return numbers
    try:
        return as_tensor(own.to(unit, numbers.cpu().numpy()), name, numbers.device)
    except ValueError as error:
        raise InputError(f"{name} cannot be converted to the data's unit: {error}") from error
