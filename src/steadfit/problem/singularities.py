"""Keeping a model's gradient finite wherever its value is.

Autograd multiplies zero by infinity in the unused branch of a `torch.where`, in `(x / a) ** b` at
x = 0, and in `1 / (1 + exp(z))` once that overflows. One such point makes the whole gradient NaN.
Its true slope is that of the rest of the model, which is what remains if the number is held fixed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

ROOTS = frozenset({"sqrt", "pow", "hypot"})
"""At zero they have a value, but no slope."""
DIVISIONS = frozenset({"div", "true_divide"})
POLES = frozenset(
    """
    reciprocal __rdiv__ rsqrt log log2 log10 log1p lgamma asin acos acosh atanh
    arcsin arccos arccosh arctanh
    """.split()  # noqa: SIM905
)
OVERFLOWS = frozenset({"exp", "exp2", "expm1", "sinh", "cosh", "__rpow__"})
CARRIERS = frozenset(
    """
    mul square abs sin cos tan sinc tanh atan atan2 asinh arctan arctan2 arcsinh sigmoid softplus
    logaddexp erf erfc special_erf special_erfc special_erfcx special_ndtr special_log_ndtr
    """.split()  # noqa: SIM905
)
"""Harmless themselves, but their slopes are NaN if an argument is."""
SOURCES = ROOTS | DIVISIONS | POLES | OVERFLOWS
HARMLESS = 0.5


def _is_root(name: str, args: Sequence[Any]) -> bool:
    exponent = args[-1] if name == "pow" else None
    return name in ROOTS and not (isinstance(exponent, int | float) and exponent % 1 == 0)


def is_risky(name: str, args: Sequence[Any], result: Any) -> bool:
    """Whether an operation on the points shows that a model may need `guarded`."""
    if name == "where":
        return True
    if not (isinstance(result, Tensor) and result.requires_grad and result.ndim):
        return False
    if name in DIVISIONS:
        return getattr(args[-1], "ndim", 0) > 0
    if name == "pow" and not _is_root(name, args):
        return args[-1] < 0
    return name in POLES or name in ROOTS


class _Alarm(TorchFunctionMode):
    """Keeps a total that is not finite if some slope may not be. `vmap` allows no look at it."""

    def __init__(self) -> None:
        super().__init__()
        self.total: Tensor | float = 0.0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name in SOURCES and result.is_floating_point():
            seen = result.detach()
            self.total = self.total + (seen / seen if _is_root(name, args) else seen).sum()
        return result


class _Guard(TorchFunctionMode):
    """Gives every operation the same values, and no gradient where it has no finite one."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if kwargs or not (name in SOURCES or name in CARRIERS) or not result.is_floating_point():
            return result
        result = result.detach()
        sound = result.isfinite() & (result != 0 if _is_root(name, args) else True)
        for arg in filter(torch.is_tensor, args):
            sound = sound & arg.isfinite()
        stand_ins = (torch.where(sound, a, HARMLESS) if torch.is_tensor(a) else a for a in args)
        return torch.where(sound, func(*stand_ins), result)


def alarmed(model: Callable[..., Any], x: Tensor, /, **named: Any) -> Any:
    """The model, or NaN if its gradient needs `guarded`, which takes several times as long."""
    with _Alarm() as alarm:
        curve = model(x, **named)
    return curve + 0 * alarm.total


def guarded(model: Callable[..., Any], x: Tensor, /, **named: Any) -> Any:
    """The model, with a gradient that is finite wherever its value is."""
    with _Guard():
        return model(x, **named)
