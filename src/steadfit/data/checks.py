"""Shapes, missing values and impossible values, with errors that name the argument and row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from steadfit.errors import InputError


def anywhere(mask: Tensor) -> bool:
    """`mask.any()`, which torch runs twenty times faster on bytes than on booleans."""
    return bool(mask.view(torch.uint8).any())


def where_set(mask: Tensor) -> Tensor:
    """The places of a flat mask's true values, which NumPy finds ten times faster than torch."""
    return torch.from_numpy(mask.numpy().nonzero()[0]) if mask.is_cpu else mask.nonzero()[:, 0]


@dataclass(frozen=True)
class Places:
    """Names a point in a message: by its index, and as the rest of the output calls it."""

    labels: Sequence[Any]
    object_labels: Sequence[Any] | None

    def refuse(self, bad: Tensor, name: str, values: Tensor, reason: str) -> None:
        """Raise an error about the first point where `bad` is set, if there is one."""
        if not anywhere(bad):
            return
        index = bad.nonzero()[0].tolist()
        place = f"point {self.labels[index[-1]]}"
        if self.object_labels is not None and len(index) == 2:
            place = f"object {self.object_labels[index[0]]}, {place}"
        others = int(bad.sum()) - 1
        also = f" The same goes for {others} more." if others else ""
        value = values.expand(bad.shape)[tuple(index)].item()
        raise InputError(f"{name}{index} ({place}) is {value:g}: {reason}{also}")


def check_y(y: Tensor) -> None:
    if y.ndim not in (1, 2):
        raise InputError(
            "y must have shape (points,), or (objects, points) for a catalogue, "
            f"not {tuple(y.shape)}."
        )
    if not y.numel():
        raise InputError("y is empty.")


def is_per_object(x: Tensor, y: Tensor) -> bool:
    """Whether each object of a catalogue has its own x. Refuses an x that does not match y."""
    if y.ndim == 2 and x.ndim in (2, 3) and x.shape[:2] == y.shape and x.numel():
        return True
    if x.ndim in (1, 2) and len(x) == y.shape[-1] and x.numel():
        return False
    if x.ndim == y.ndim == 1:
        raise InputError(f"x has {len(x)} values but y has {len(y)}: their lengths must agree.")
    allowed = "(points,) or (points, columns)"
    if y.ndim == 2:
        allowed = f"{allowed}, or start with y's shape, as a 2-D y is (objects, points)"
    raise InputError(
        f"x has shape {tuple(x.shape)} and y has shape {tuple(y.shape)}. x must be {allowed}."
    )


def match_y(values: Tensor, name: str, y: Tensor) -> Tensor:
    """One value for each point, from one for all, for each band or for each object."""
    if values.shape == y.shape:
        return values
    if values.shape in ((), y.shape[-1:]) or (y.ndim == 2 and values.shape == (len(y), 1)):
        return values.expand(y.shape)
    if values.ndim == y.ndim == 1:
        raise InputError(
            f"{name} has {len(values)} values but y has {len(y)}: their lengths must agree."
        )
    raise InputError(f"{name} has shape {tuple(values.shape)} but y has shape {tuple(y.shape)}.")


def drop_missing(valid: Tensor, values: Tensor, has_columns: bool = False) -> None:
    """Clear `valid` wherever `values` is NaN or infinite."""
    if not math.isfinite(values.sum()):  # one pass settles the usual case
        finite = values * 0 == 0  # half the passes of isfinite
        valid &= finite.all(-1) if has_columns else finite
