"""Running a user's model, written for one set of parameters, on many at once."""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from steadfit.errors import InputError
from steadfit.problem.arithmetic import Quicker
from steadfit.problem.signature import model_name
from steadfit.problem.singularities import alarmed, guarded

BULK = 2**13
LOOP_COST = 5000.0
"""A call from a Python loop takes about as long as this many Gaussian points."""

REWRITE = (
    "Use torch functions (torch.exp, not np.exp or math.exp), torch.where(condition, a, b) in "
    "place of `if` and of `out[i] = ...`, and torch.stack([a, b]) in place of torch.tensor([a, b])."
)


class SlowModelWarning(UserWarning):
    """The model cannot be batched, so it runs in a Python loop."""


@dataclass
class ModelFunction:
    """A user's function, batched by `vmap` or, where that fails, by a loop.

    Broadcasting is quicker, but a model with a sum inside would then give wrong values of the right
    shape, so it is kept for those seen to be `elementwise`. `inputs` is x followed by any
    arguments in `input_names`. `probing` finds out which applies.
    """

    function: Callable[..., Any]
    names: tuple[str, ...]
    constants: dict[str, Tensor] = field(default_factory=dict)
    input_names: tuple[str, ...] = ()
    mode: str = "vmap"
    """"vmap", "loop", or "numpy" for a loop that passes arrays and floats."""
    differentiable: bool = True
    pointwise: bool = False
    """Whether the value at one x is known to depend on that x alone."""
    periodic: tuple[str, ...] = ()
    """The parameters that enter a sine, a remainder or the like, and so may have aliases."""
    by_point: bool = False
    """Whether it pays, and is the same, to call it on each x alone with its own parameters."""
    size: int = 1
    """The largest temporary of one call, in elements for each element of the output."""
    work: float = 1.0
    """All elements computed by one call, for each element of the output."""

    def __post_init__(self) -> None:
        # Not fields, and so not saved: the function given to `load` may be written another way.
        self.elementwise = False
        self.any_layout = False
        """Whether it is known not to depend on how its tensors lie in memory."""
        self.guard = "always"
        """When its gradient is `guarded`: "never", "if needed", or "always", as `vmap` requires."""

    def wrapped(self, wrapper: Callable[..., Any]) -> Self:
        """The same, run through `alarmed` or `guarded`."""
        variant = copy.copy(self)
        variant.guard, variant.function = "never", partial(wrapper, self.function)
        return variant

    def _with_sound_gradient(self, run: Callable[..., Tensor], *arguments: Any) -> Tensor:
        if self.guard == "if needed":
            output = run(self.wrapped(alarmed), *arguments)
            if not output.detach().sum().isnan():
                return output
        return run(self.wrapped(guarded), *arguments)

    def broadcast(self, x: Tensor, values: Sequence[Tensor]) -> Tensor:
        """An `elementwise` model, for a tensor of each parameter that broadcasts against x."""
        if self.guard != "never" and torch.is_grad_enabled():
            return self._with_sound_gradient(ModelFunction.broadcast, x, values)
        named = dict(zip(self.names, values, strict=True)) | self.constants
        outputs = math.prod(np.broadcast_shapes(x.shape, values[0].shape))
        with self._arithmetic(x, outputs, powers=True):
            return self.function(x, **named)

    def _arithmetic(self, x: Tensor, outputs: int, powers: bool = False) -> AbstractContextManager:
        bulk = outputs * self.size >= BULK and x.is_cpu
        return Quicker(powers, self.any_layout) if bulk else nullcontext()

    def once(
        self, inputs: Sequence[Tensor], values: Tensor | Sequence[Tensor], batch: int = 1
    ) -> Tensor:
        """The model at one set of parameters, which under `vmap` stands for a `batch` of them."""
        # Cloned, because `x -= t0` inside a model must not change the data.
        x, *others = (tensor.clone() for tensor in inputs)
        numbers = values.clone().unbind(0) if isinstance(values, Tensor) else values
        if torch.is_grad_enabled():  # Autograd forbids changing one of several views in place.
            numbers = [number.clone() for number in numbers]
        named: dict[str, Any] = dict(zip(self.input_names, others, strict=True))
        named |= dict(zip(self.names, numbers, strict=True))
        named |= {name: value.clone() for name, value in self.constants.items()}
        if self.mode != "numpy":
            with self._arithmetic(x, batch * len(x)):
                result = self.function(x, **named)
        else:
            named = {name: value.detach().cpu().numpy()[()] for name, value in named.items()}
            with np.errstate(all="ignore"):
                result = self.function(x.cpu().numpy(), **named)
        if not isinstance(result, Tensor):
            result = torch.as_tensor(np.asarray(result), device=x.device)
        if result.is_complex():
            raise InputError(f"model {model_name(self.function)} returns complex values.")
        return result.to(torch.float64)

    def __call__(self, inputs: Sequence[Tensor], values: Tensor, paired: bool = False) -> Tensor:
        """The model (draws, ...) for `values` (parameters, draws).

        If `paired`, the inputs too have a leading axis, with one entry for each draw.
        """
        if self.guard != "never" and self.differentiable and torch.is_grad_enabled():
            return self._with_sound_gradient(ModelFunction.__call__, inputs, values, paired)
        if self.elementwise and not paired:
            (x,), shape = inputs, (values.shape[1], *inputs[0].shape)
            columns = values.reshape(*values.shape, *[1] * x.ndim).unbind()
            return self.broadcast(x, columns).expand(shape)
        if self.mode == "vmap":
            # Each argument of vmap costs as much as a small model does, so there are few.
            once = partial(self.once, batch=values.shape[1])
            if paired:
                return torch.func.vmap(lambda row, *own: once(own, row))(values.T, *inputs)
            if values.shape[1] == 1:
                return once(inputs, values[:, 0]).unsqueeze(0)
            return torch.func.vmap(partial(once, inputs), in_dims=1)(values)
        return torch.stack(
            [
                self._or_nan([tensor[k] for tensor in inputs] if paired else inputs, column)
                for k, column in enumerate(values.unbind(1))
            ]
        )

    def _or_nan(self, inputs: Sequence[Tensor], column: Tensor) -> Tensor:
        try:
            return self.once(inputs, column)
        except (OverflowError, ZeroDivisionError, ValueError) as error:
            # Where torch gives inf or NaN, `math` raises.
            if isinstance(error, ValueError) and "domain" not in str(error):
                raise
            return inputs[0].new_full(inputs[0].shape[:1], torch.nan)

    def cost(self, points: int) -> float:
        """The work of one call, in Gaussian points."""
        return points * self.work / 2 + (0.0 if self.mode == "vmap" else LOOP_COST)

    def require_gradient(self, method: str) -> None:
        """Refuse a model that loses its gradient."""
        if not self.differentiable:
            raise InputError(
                f"{method} needs the gradient of model {model_name(self.function)}, which is "
                f"lost inside it. {REWRITE} A sharp step has no gradient in its position. "
                "sf.fit with its default method needs no gradient."
            )

    def warn_if_slow(self) -> None:
        if self.mode != "vmap":
            warnings.warn(
                f"model {model_name(self.function)} cannot be batched, so it runs in a loop, "
                f"often a hundred times slower. {REWRITE}",
                SlowModelWarning,
                stacklevel=4,
            )
