"""Any array-like to a tensor, with masked values as NaN."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from steadfit.errors import InputError

Device = torch.device | str | None


def as_tensor(value: Any, name: str, device: Device = None, *, copy: bool = False) -> Tensor:
    """A list, array, masked array, table column or tensor as a float64 tensor.

    Masked values become NaN. Without `device`, a tensor stays where it is and anything else goes
    to the CPU. The result may share memory with `value` unless `copy` is set.

    >>> as_tensor(np.ma.array([1, 2], mask=[False, True]), "y")
    tensor([1., nan], dtype=torch.float64)
    """
    if isinstance(value, Tensor):
        if value.is_complex():
            raise InputError(f"{name} must be real, not complex.")
        return value.to(device=device or value.device, dtype=torch.float64, copy=copy)
    if isinstance(value, list | tuple) and len(value) and _is_container(value[0]):
        if (table := _plain_table(value)) is not None:
            return torch.from_numpy(table).to(device or "cpu")
        return _stack([as_tensor(part, name, device) for part in value], name)
    tensor = torch.from_numpy(_as_array(value, name, copy))
    return tensor if device is None else tensor.to(device)


def as_mask(value: Any, name: str, device: Device = None) -> Tensor:
    """Booleans, or 0 and 1, as a float64 tensor of 0, 1 and NaN (unknown)."""
    numbers = as_tensor(value, name, device)
    other = (numbers != 0) & (numbers != 1) & ~numbers.isnan()
    if other.any():
        raise InputError(
            f"{name} must hold one True or False for each point, but it holds "
            f"{numbers[other][0].item():g}. Compare a flag with the value that marks a limit, "
            f"as in {name}=(flag == 2)."
        )
    return numbers


def is_plain(value: Any, kinds: str) -> bool:
    """Whether it has a NumPy dtype of one of these kinds, and no mask."""
    dtype = getattr(value, "dtype", None)
    masked = isinstance(value, np.ma.MaskedArray) or hasattr(value, "unmasked")
    return isinstance(dtype, np.dtype) and dtype.kind in kinds and not masked


def _is_container(value: Any) -> bool:
    """Whether NumPy, given a list of these, could drop a mask or fail to reach a device."""
    return isinstance(value, Tensor | list | tuple) or np.ndim(value) > 0


def _plain_table(rows: list | tuple) -> np.ndarray | None:
    """Equal rows of bare numbers, in one step. Any others are looked at one by one."""
    if not set(map(type, rows)) <= {list, tuple, np.ndarray}:
        return None
    try:
        table = np.array(rows)
    except (TypeError, ValueError, RuntimeError):
        return None
    # Deeper down there could be masked arrays, whose masks NumPy has dropped.
    plain = table.ndim == 2 and is_plain(table, "biuf")
    return table.astype(np.float64, copy=False) if plain else None


def _stack(parts: list[Tensor], name: str) -> Tensor:
    for row, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise InputError(
                f"{name} is ragged: {name}[0] has shape {tuple(parts[0].shape)} and {name}[{row}] "
                f"has shape {tuple(part.shape)}. Fill the gaps with NaN."
            )
    return torch.stack([part.to(parts[0].device) for part in parts])


def _as_array(value: Any, name: str, copy: bool) -> np.ndarray:
    if value is None:
        raise InputError(f"{name} must hold numbers, not None.")
    if hasattr(value, "jd1"):
        raise InputError(f"{name} is an astropy Time. Pass numbers, such as {name}.mjd.")
    plain, mask = _unmask(value, name)
    if plain.dtype.kind in "mM":
        raise InputError(f"{name} holds dates or durations. Convert them to numbers, such as MJD.")
    if plain.dtype.kind == "c":
        raise InputError(f"{name} must be real, not complex.")
    if mask is not None:
        plain = np.where(mask, "nan" if plain.dtype.kind in "SU" else np.nan, plain)
    try:
        # torch can share neither read-only memory nor negative strides.
        shared = mask is None and not isinstance(value, list | tuple)
        fresh = shared and (copy or not plain.flags.writeable)
        return np.array(plain, dtype=np.float64, order="C", copy=fresh or None)
    except (TypeError, ValueError):
        raise _not_numbers(plain, name) from None


def _unmask(value: Any, name: str) -> tuple[np.ndarray, np.ndarray | None]:
    """The bare values, and where they are masked (None for nowhere)."""
    mask = None
    if isinstance(value, np.ma.MaskedArray):
        value, mask = np.ma.getdata(value), np.ma.getmaskarray(value)
    elif hasattr(value, "unmasked"):  # astropy's masked quantities
        value, mask = value.unmasked, np.asarray(value.mask)
    elif hasattr(value, "isna") and not is_plain(value, "biuf"):  # pandas's NA is not a float
        mask = np.asarray(value.isna())
    try:
        plain = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}") from None
    return plain, mask if mask is not None and mask.any() else None


def _not_numbers(plain: np.ndarray, name: str) -> InputError:
    for index, cell in np.ndenumerate(plain):
        try:
            float(np.nan if cell is None else cell)
        except (TypeError, ValueError):
            place = f"{name}{list(index)}" if index else name
            shown = cell.item() if isinstance(cell, np.generic) else cell
            return InputError(
                f"{place} is {shown!r:.60}, which is not a number. "
                "For column names, or cells like '<0.5', use steadfit.read."
            )
    return InputError(f"{name} must hold numbers, not {plain.dtype}.")
