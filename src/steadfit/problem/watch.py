"""Watching the torch operations inside a user's function."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from steadfit.problem.singularities import is_risky

PERIODIC = frozenset(
    {"sin", "cos", "tan", "polar", "sinc", "special_sinc", "special_bessel_j0", "special_bessel_j1"}
    | {"remainder", "fmod", "frac", "floor", "ceil", "round", "trunc", "floor_divide"}
    | {"mod", "rmod", "floordiv", "rfloordiv"}
)


def is_periodic(operation: str) -> bool:
    return operation.strip("_") in PERIODIC


class Watch(TorchFunctionMode):
    """Counts the elements that a model computes, and sees if it cuts the graph or repeats."""

    EXPORTS = frozenset({"item", "__float__", "tolist", "numpy", "__array__", "__dlpack__"})
    CUTS = EXPORTS | {"detach", "tensor"}
    VIEWS = ("view", "as_strided", "reshape", "flatten", "ravel", "contiguous", "stride")

    def __init__(self) -> None:
        super().__init__()
        self.largest = self.total = 0
        self.viewed = 0
        """The size of the largest tensor given to an operation that depends on its layout."""
        self.cut = self.exported = False
        """Whether a gradient was lost, and whether any value was taken out of torch."""
        self.risky = self.raises_in_place = False
        """Whether `is_risky` held, and whether it has `**=`, which vmap cannot differentiate."""
        self.phases: list[Tensor] = []
        """What depends on the parameters, and goes into a periodic function."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        rebuilds = name in ("as_tensor", "asarray") and not isinstance(args[0], Tensor)
        self.exported |= name in self.EXPORTS
        if name in self.CUTS or rebuilds:
            self.cut |= _tracked(args)
        tensors = [arg for arg in (*args, *(kwargs or {}).values()) if isinstance(arg, Tensor)]
        if name.startswith(self.VIEWS) and tensors and tensors[0].squeeze().ndim > 1:
            self.viewed = max(self.viewed, tensors[0].numel())
        rotates = name == "exp" and any(tensor.is_complex() for tensor in tensors)
        if is_periodic(name) or rotates:
            self.phases += [tensor for tensor in tensors if tensor.requires_grad]
        result = func(*args, **(kwargs or {}))
        self.risky = self.risky or is_risky(name, args, kwargs or {}, result)
        self.raises_in_place |= name in ("pow_", "__ipow__")
        if isinstance(result, Tensor):
            self.largest = max(self.largest, result.numel())
            self.total += result.numel()
        return result


def _tracked(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_tracked, value))
    return isinstance(value, Tensor) and value.requires_grad
