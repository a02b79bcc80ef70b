"""Astropy units on the inputs. Astropy is imported only once a unit has been seen."""

from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from steadfit.data.convert import Device, as_tensor
from steadfit.errors import InputError


def split_unit(value: Any, name: str, device: Device) -> tuple[Tensor, Any]:
    """A copy of the numbers in `value`, and their astropy unit or None."""
    if (unit := _unit_of_parts(value)) is not None:
        value = [
            as_tensor(_without_unit(part), name, device)
            * scale_between(unit_of(part), unit, f"{name}[{row}]", f"the rest of {name}")
            for row, part in enumerate(value)
        ]
        return as_tensor(value, name, device), unit
    return as_tensor(value, name, device, copy=True).detach(), unit_of(value)


def error_in_unit(
    value: Any, name: str, unit: Any, of: str, device: Device, power: int = 1
) -> Tensor:
    """Errors (or, with `power` 2, covariances) in the unit of the values that they belong to."""
    numbers, own = split_unit(value, name, device)
    if own is None:
        return numbers
    if unit is not None and power != 1:
        unit = _of_differences(unit) ** power
    return numbers * error_scale(own, unit, name, of)


def error_scale(unit: Any, wanted: Any, name: str, of: str) -> float:
    """The factor that takes errors in `unit` to those of values in `wanted`."""
    # One dex is -2.5 mag, but an error has no sign.
    return abs(scale_between(_of_differences(unit), _of_differences(wanted), name, of))


def scale_between(unit: Any, wanted: Any, name: str, of: str) -> float:
    """The factor that takes numbers from `unit` to `wanted`. Bare numbers are in `wanted`."""
    if unit is None or unit == wanted:
        return 1.0
    if wanted is None:
        raise InputError(
            f"{name} is in {unit}, but {of} has no unit. Give both a unit, or neither."
        )
    try:
        if _of_differences(unit) is unit and _of_differences(wanted) is wanted:
            return float(unit.to(wanted))
    except (ValueError, TypeError):
        pass
    raise InputError(
        f"{name} is in {unit}, which cannot be scaled to {wanted} to match {of}. If a file has a "
        "unit wrong, give the right one under units."
    )


def unit_of(value: Any) -> Any:
    """The astropy unit of a quantity or a column, or None."""
    unit = getattr(value, "unit", None)
    # pandas has attributes of this name too: a time resolution, or a row called "unit".
    return unit if hasattr(unit, "is_equivalent") and str(unit) else None


def _unit_of_parts(value: Any) -> Any:
    """The first unit in a list of quantities, which the whole list then takes."""
    if not isinstance(value, list | tuple) or not value or not hasattr(value[0], "__len__"):
        return None
    if set(map(type, value)) <= {list, tuple, np.ndarray}:
        return None
    return next((unit for unit in map(unit_of, value) if unit is not None), None)


def _without_unit(value: Any) -> Any:
    return value if unit_of(value) is None else value.value


def _of_differences(unit: Any) -> Any:
    """The unit of a difference: mag for AB magnitudes, dex for dex(solMass), else the same."""
    return getattr(unit, "function_unit", unit)


def require_unambiguous(value: Any, name: str, x_unit: str | None, y_unit: str | None) -> None:
    """Refuse a parameter's value if its unit is another size of one that the fit works in.

    A model takes plain numbers, and nothing says which of them is a flux or a time.
    """
    if (unit := unit_of(value)) is None:
        return
    from astropy import units

    x, y = (units.Unit(text or "", parse_strict="silent") for text in (x_unit, y_unit))
    usual = [x, y, units.K, units.rad, units.one]
    with suppress(TypeError, ValueError):  # Magnitudes and unknown units have no ratios.
        usual += [x**-1, y / x, y * x]
    others = [own for own in usual if unit.is_equivalent(own)]
    if others and unit not in others:
        raise InputError(
            f"{name} is in {unit}, but the fit works in {str(others[0]) or 'pure numbers'}. Pass "
            "the plain number that the model expects, as from .to_value(unit)."
        )
