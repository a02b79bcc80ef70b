"""Quicker ways to the same numbers, for the operations of a user's model on large CPU tensors."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

OUTER = frozenset({"add", "sub", "mul", "div", "true_divide"})
SHORT, LONG = 16, 32
"""A last axis below the first is put ahead of one that reaches the second."""


class Quicker(TorchFunctionMode):
    """Takes exponentials through `exp2`, and lays a few components out one after another.

    `exp2` is two to five times faster, and ten times where the result underflows, as it does in the
    wings of every Gaussian line. The exponent is rounded once more, and nothing else changes.
    With `powers`, a tensor's are taken so too; that looks at its values, which `vmap` forbids.

    Torch vectorises along the axis that is last in memory, which in `x[:, None] - centres` is a few
    numbers long. With `transposing` it is that of x, and later operations keep it so.
    """

    def __init__(self, powers: bool, transposing: bool) -> None:
        super().__init__()
        self.powers, self.transposing = powers, transposing

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if kwargs:
            return func(*args, **kwargs)
        if name in ("exp", "pow", "__rpow__"):
            return self._power(func, name, args)
        if self.transposing and name in OUTER and _is_thin_outer(args):
            return func(*(torch.atleast_2d(tensor).T for tensor in args)).T
        return func(*args)

    def _power(self, func: Any, name: str, args: Any) -> Any:
        base, exponent = (math.e, *args) if name == "exp" else args[:: 1 if name == "pow" else -1]
        if not isinstance(exponent, Tensor) or exponent.dtype != torch.float64:
            return func(*args)
        if isinstance(base, int | float) and 0 < base < math.inf and base != 1:
            return (exponent * math.log2(base)).exp2_()
        # A base that is x alone is small beside the result, so its logarithm costs little.
        if self.powers and isinstance(base, Tensor) and _is_shared(base, exponent):
            logarithm = base.log2()
            if (logarithm.sum() + exponent.sum()).isfinite():
                return (exponent * logarithm).exp2_()
        return func(*args)


def _is_shared(base: Tensor, exponent: Tensor) -> bool:
    if base.dtype != exponent.dtype:
        return False
    sizes = zip(reversed(base.shape), reversed(exponent.shape), strict=False)
    return any(own == 1 and other >= 8 for own, other in sizes)


def _is_thin_outer(args: Any) -> bool:
    """Whether a long column meets a short row."""
    if len(args) != 2 or not all(isinstance(arg, Tensor) and 0 < arg.ndim < 3 for arg in args):
        return False
    column, row = sorted((arg.shape for arg in args), key=lambda shape: shape[-1])
    return column[1:] == (1,) and column[0] >= LONG and 1 < row[-1] == row.numel() < SHORT
