"""Recognising a model that treats every number alone, and so can simply be broadcast."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from steadfit.problem.singularities import is_risky
from steadfit.problem.watch import is_periodic

OPERATIONS = frozenset(
    """
    add sub mul div true_divide neg positive reciprocal pow square sqrt rsqrt hypot abs sign
    exp exp2 expm1 log log2 log10 log1p logaddexp sigmoid logit softplus relu erf erfc lgamma
    sin cos tan asin acos atan atan2 arcsin arccos arctan arctan2 sinc deg2rad rad2deg
    sinh cosh tanh asinh acosh atanh arcsinh arccosh arctanh remainder fmod floor ceil round
    minimum maximum clamp clip clamp_min clamp_max where gt ge lt le ones_like zeros_like
    special_erf special_erfc special_erfcx special_expit special_ndtr special_log_ndtr tensor
    __rsub__ __rdiv__ __rpow__ __rmod__ __and__ __or__ __invert__
    """.split()  # noqa: SIM905
)
"""None looks at a shape, reads a value into Python, or changes its input."""


class Trace(NamedTuple):
    """What one call of an elementwise model showed."""

    work: float
    """The elements computed for each x."""
    periodic: frozenset[str]
    risky: bool


class _Unrecognised(BaseException):
    """Not an `Exception`, which the model might catch."""


class _Tracer(TorchFunctionMode):
    """Follows which parameters each tensor has a gradient in, and stops at anything unlisted."""

    def __init__(self, x: Tensor, arguments: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.sources = {id(value): frozenset([name]) for name, value in arguments.items()}
        self.sources[id(x)] = frozenset()
        self.results: list[Tensor] = []  # Kept, so that no id is used twice.
        self.periodic: frozenset[str] = frozenset()
        self.risky = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        # Gradients are off inside an autograd.Function, whose own backward may not be elementwise.
        if (
            name not in OPERATIONS
            or {"out", "inplace"} & set(kwargs)
            or not torch.is_grad_enabled()
        ):
            raise _Unrecognised
        sources: frozenset[str] = frozenset()
        for value in (*args, *kwargs.values()):
            if id(value) in self.sources and name != "tensor":
                sources |= self.sources[id(value)]
            elif value is not None and not isinstance(value, Real):
                raise _Unrecognised
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            raise _Unrecognised
        self.results.append(result)
        self.sources[id(result)] = sources if result.requires_grad else frozenset()
        self.risky = self.risky or is_risky(name, args, kwargs, result)
        if is_periodic(name):
            self.periodic |= sources
        return result


def trace(
    model: Callable[..., Any], x: Tensor, free: Mapping[str, Tensor], fixed: Mapping[str, Tensor]
) -> Trace | None:
    """None unless the model is made of `OPERATIONS` alone, with a gradient in each `free` value.

    It then has no branch on a value or a shape, so one call shows what every call will do.
    """
    named = {name: value.detach().requires_grad_() for name, value in free.items()} | dict(fixed)
    tracer = _Tracer(x, named)
    try:
        with torch.enable_grad(), tracer:
            curve = model(x, **named)
    except (_Unrecognised, Exception):
        return None
    reached = tracer.sources.get(id(curve))
    if reached is None or not reached.issuperset(free):
        return None
    if curve.shape != x.shape or curve.dtype != torch.float64:
        return None
    work = sum(result.numel() for result in tracer.results) / len(x)
    return Trace(max(work, 1.0), tracer.periodic.intersection(free), tracer.risky)
