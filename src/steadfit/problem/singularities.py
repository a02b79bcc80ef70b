"""Keeping a model's gradient finite wherever its value is.

Autograd multiplies zero by infinity in the unused branch of a `torch.where`, in `(x / a) ** b` at
x = 0, and in `1 / (1 + exp(z))` once that overflows. One such point makes the whole gradient NaN.
Its true slope is that of the rest of the model, which is what remains if the number is held fixed.
"""

from collections.abc import Callable, Mapping, Sequence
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


def _out_of_place(name: str) -> str:
    """The name of the operation that gives a new tensor, for one that may overwrite its first."""
    if name.startswith("__"):
        return {"__ipow__": "pow", "__idiv__": "div"}.get(name, name)
    return name.removesuffix("_")


def _is_root(name: str, operands: Sequence[Any]) -> bool:
    exponent = operands[-1] if name == "pow" else None
    return name in ROOTS and not (isinstance(exponent, int | float) and exponent % 1 == 0)


def is_risky(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> bool:
    """Whether an operation on the points shows that a model may need `guarded`."""
    name, operands = _out_of_place(name), [*args, *kwargs.values()]
    if name == "where":
        return True
    if not (isinstance(result, Tensor) and result.requires_grad and result.ndim):
        return False
    if name in DIVISIONS:
        return getattr(operands[1], "ndim", 0) > 0
    if name == "pow" and not _is_root(name, operands):
        return operands[-1] < 0
    return name in POLES or name in ROOTS


class _Alarm(TorchFunctionMode):
    """Keeps a total that is not finite if some slope may not be. `vmap` allows no look at it."""

    def __init__(self) -> None:
        super().__init__()
        self.total: Tensor | float = 0.0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = _out_of_place(getattr(func, "__name__", "")), kwargs or {}
        result = func(*args, **kwargs)
        if name in SOURCES and result.is_floating_point():
            seen, root = result.detach(), _is_root(name, [*args, *kwargs.values()])
            self.total = self.total + (seen / seen if root else seen).sum()
        return result


class _Guard(TorchFunctionMode):
    """Gives every operation the same values, and no gradient where it has no finite one.

    What autograd keeps of each is a copy, so the model may also overwrite its tensors.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        given, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name = _out_of_place(given)
        if "out" in kwargs or not (name in SOURCES or name in CARRIERS):
            return func(*args, **kwargs)
        if name != given:
            return args[0].copy_(_held(getattr(Tensor, name), name, args, kwargs))
        return _held(func, name, args, kwargs)


def _held(func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    result, operands = func(*args, **kwargs), [*args, *kwargs.values()]
    if not result.is_floating_point():
        return result
    result = result.detach()
    sound = result.isfinite() & (result != 0 if _is_root(name, operands) else True)
    for tensor in filter(torch.is_tensor, operands):
        sound = sound & tensor.isfinite()

    def stand_in(value: Any) -> Any:
        return torch.where(sound, value, HARMLESS) if torch.is_tensor(value) else value

    harmless = func(*map(stand_in, args), **{key: stand_in(v) for key, v in kwargs.items()})
    return torch.where(sound, harmless, result)


def alarmed(model: Callable[..., Any], x: Tensor, /, **named: Any) -> Any:
    """The model, or NaN if its gradient needs `guarded`, which takes several times as long."""
    with _Alarm() as alarm:
        curve = model(x, **named)
    return curve + 0 * alarm.total


def guarded(model: Callable[..., Any], x: Tensor, /, **named: Any) -> Any:
    """The model, with a gradient that is finite wherever its value is."""
    with _Guard():
        return model(x, **named)
