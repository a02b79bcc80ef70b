"""Error bars and limits: what is missing, what is impossible, and the noise of a limit."""

import math
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steadfit.data.checks import Places, drop_missing, match_y
from steadfit.data.convert import as_mask, is_plain
from steadfit.data.units import error_in_unit
from steadfit.errors import InputError


def error_sides(yerr: Any, y: Tensor, unit: Any) -> list[Tensor]:
    """No tensor, one, or the minus and plus sides, each in y's shape and unit."""
    if yerr is None:
        return []
    if isinstance(yerr, tuple) and len(yerr) == 2:
        sides = [error_in_unit(side, "yerr", unit, "y", y.device) for side in yerr]
        if len(y) == 2 and all(side.ndim == y.ndim - 1 for side in sides):
            raise InputError(
                "yerr is a pair and y has two rows, so it could be (minus, plus) or one error for "
                "each row. Pass a list for one error a row, or two arrays of y's shape."
            )
    else:
        errors = error_in_unit(yerr, "yerr", unit, "y", y.device)
        sides = list(errors) if errors.shape == (2, *y.shape) else [errors]
    return [match_y(side, "yerr", y) for side in sides]


def limit_mask(value: Any, name: str, y: Tensor, valid: Tensor, places: Places) -> Tensor:
    """Where the valid points are limits."""
    if value is None:
        return torch.zeros_like(valid)
    if is_plain(value, "b"):
        return valid & match_y(torch.from_numpy(np.array(value)).to(y.device), name, y)
    flags = match_y(as_mask(value, name, y.device), name, y)
    places.refuse(
        valid & flags.isnan(),
        name,
        flags,
        "the point could be a limit or a detection. Say which, or set its y to NaN.",
    )
    return valid & (flags == 1)


def check_nsigma(limit_nsigma: Any, has_errors: bool) -> None:
    if limit_nsigma is None:
        return
    if not isinstance(limit_nsigma, Real) or not float(limit_nsigma) > 0:
        raise InputError(f"limit_nsigma must be a positive number, not {limit_nsigma!r}.")
    if not has_errors and math.isfinite(limit_nsigma):
        raise InputError(
            "limit_nsigma gives limits a noise, but the detections have none. Give yerr, or drop "
            "limit_nsigma to fit one scatter for all points."
        )


def drop_blank_bands(
    valid: Tensor, upper: Tensor, sides: list[Tensor], y: Tensor, limit_nsigma: float | None
) -> None:
    """An nσ limit of zero with no noise is a catalogue's way to write "not observed"."""
    if y.ndim == 2 and limit_nsigma is not None and math.isfinite(limit_nsigma):
        valid &= ~upper | (y != 0) | (sides[0] > 0)
        upper &= valid


def with_limit_noise(
    sides: list[Tensor],
    y: Tensor,
    unit: str | None,
    upper: Tensor,
    lower: Tensor,
    limit_nsigma: float | None,
    places: Places,
) -> list[Tensor]:
    """The errors, with one symmetric noise on each limit."""
    if len(sides) == 1 and sides[0].amin() > 0 and math.isfinite(sides[0].sum()):
        return sides
    limits = upper | lower
    for side in sides:
        places.refuse(limits & (side < 0) & side.isfinite(), "yerr", side, "noise is not negative.")
    noise = sides[0] if len(sides) == 1 else (sides[0] + sides[1]) / 2
    unknown = limits & ~(noise.isfinite() & (noise > 0))
    if limit_nsigma is None:
        places.refuse(
            unknown,
            "yerr",
            noise,
            "a limit needs a noise as well as a threshold. Give one, or say what the limits are: "
            "limit_nsigma=3 for 3σ upper limits on a flux, or limit_nsigma=inf for sharp "
            "thresholds, which need a fitted scatter.",
        )
    elif math.isinf(limit_nsigma):
        noise = noise.masked_fill(unknown, 0.0)
    else:
        places.refuse(
            unknown & (lower | (y <= 0)),
            "y",
            y,
            f"this limit has no noise, and y/{limit_nsigma:g} is the noise only of an upper limit "
            "on a positive flux. Give its yerr, or mark it as missing if it stands for no data.",
        )
        if unit is not None and unit.partition("(")[0] in ("mag", "dex"):
            # A small one may be an extinction or an amplitude, of which a third is the noise.
            places.refuse(
                unknown & (y > limit_nsigma),
                "y",
                y,
                f"it is in {unit}, and y/{limit_nsigma:g} is the noise only of a linear flux. Give "
                "its yerr. A faint limit in magnitudes is a lower limit.",
            )
        noise = torch.where(unknown, y / limit_nsigma, noise)
    return [torch.where(limits, noise, side) for side in sides]


def check_yerr(sides: list[Tensor], valid: Tensor, limits: Tensor | None, places: Places) -> None:
    """Clear `valid` where an error is missing, and refuse those that are zero or negative."""
    for side in sides:
        drop_missing(valid, side)
    for side in sides:
        if not side.amin() > 0:
            detected = valid if limits is None else valid & ~limits
            places.refuse(
                detected & (side <= 0),
                "yerr",
                side,
                "the error of a detection must be positive. Mark a limit with upper or lower, "
                "and an unknown error as missing (NaN).",
            )


def check_x_errors(xerr: Tensor, rho: Tensor | None, valid: Tensor, places: Places) -> None:
    """Clear `valid` where an x error or a correlation is missing, and refuse impossible ones."""
    drop_missing(valid, xerr)
    if rho is not None:
        drop_missing(valid, rho)
        places.refuse(valid & (rho.abs() >= 1), "rho", rho, "it must lie between -1 and 1.")
    places.refuse(valid & (xerr < 0), "xerr", xerr, "an error is not negative.")
