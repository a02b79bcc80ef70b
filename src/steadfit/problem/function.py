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
from steadfit.problem.elementwise import trace
from steadfit.problem.signature import model_name
from steadfit.problem.singularities import alarmed, guarded
from steadfit.problem.watch import Watch

PROBE_POINTS = 1024
BULK = 2**13
BY_POINT_PARAMETERS = 4
"""With fewer, a backward pass for each parameter is as quick."""
LOOP_COST = 5000.0
"""A call from a Python loop takes about as long as this many Gaussian points."""

REWRITE = (
    "Use torch functions (torch.exp, not np.exp or math.exp), torch.where(condition, a, b) in "
    "place of `if` and of `out[i] = ...`, and torch.stack([a, b]) in place of torch.tensor([a, b])."
)

type Slopes = Sequence[Tensor | None]
"""One for each parameter, None where it has no effect; or none at all, if autograd failed."""


class SlowModelWarning(UserWarning):
    """The model cannot be batched, so it runs in a Python loop."""


@dataclass
class ModelFunction:
    """A user's function, batched by `vmap` or, where that fails, by a loop.

    Broadcasting is quicker, but a model with a sum inside would then give wrong values of the right
    shape, so it is kept for those seen to be `elementwise`. `inputs` is x followed by any
    arguments in `input_names`.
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

    def _wrapped(self, wrapper: Callable[..., Any]) -> Self:
        variant = copy.copy(self)
        variant.guard, variant.function = "never", partial(wrapper, self.function)
        return variant

    def _with_sound_gradient(self, run: Callable[..., Tensor], *arguments: Any) -> Tensor:
        if self.guard == "if needed":
            output = run(self._wrapped(alarmed), *arguments)
            if not output.detach().sum().isnan():
                return output
        return run(self._wrapped(guarded), *arguments)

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

    def probe(self, inputs: Sequence[Tensor], values: Tensor, shape: tuple[int, ...]) -> None:
        """Find out how the model can be run, from a few trial `values` (parameters, draws)."""
        self.elementwise = self.any_layout = False
        if (
            len(inputs) == 1
            and inputs[0].shape == shape
            and self._is_elementwise(inputs[0], values)
        ):
            return
        name = model_name(self.function)
        output = self._choose_mode(inputs, values)
        if output.shape[1:] != shape:
            hint = " For a constant, return `value + 0 * x`." if output.ndim == 1 else ""
            raise InputError(
                f"model {name} returns shape {tuple(output.shape[1:])}, but must return one value "
                f"for each point: shape {shape}.{hint}"
            )
        self.differentiable = self.mode != "numpy"
        if self.differentiable:
            self._watch(inputs, values, output)

    def examine(self, x: Tensor, values: Tensor) -> None:
        """`probe` a curve on some of the points, and find out whether it is `pointwise`."""
        some = x[:: -(-len(x) // PROBE_POINTS)]
        try:
            self.probe((some,), values, (len(some),))
            if self.elementwise:
                return
            self.pointwise = self._is_pointwise(some, values)
            self.by_point = self.pointwise and self._suits_single_points(some, values)
            if self.pointwise or len(some) == len(x):
                return
        except (InputError, RuntimeError, ValueError, IndexError):
            pass  # It may hold an array as long as the whole data.
        self.pointwise = False
        self.probe((x,), values[:, :2], (len(x),))

    def _is_elementwise(self, x: Tensor, values: Tensor) -> bool:
        named = zip(self.names, values[:, 0].unbind(), strict=True)
        free = {name: value for name, value in named if name not in self.constants}
        # Twice, since a model that keeps something from its first call shows it only in the next.
        seen = trace(self.function, x, free, self.constants)
        if (seen := seen and trace(self.function, x, free, self.constants)) is not None:
            self.elementwise, self.pointwise, self.work = True, True, seen.work
            self.periodic = tuple(name for name in self.names if name in seen.periodic)
            self.guard = "if needed" if seen.risky else "never"
        return seen is not None

    def _is_pointwise(self, x: Tensor, values: Tensor) -> bool:
        """Whether each third of the points gives the same alone, and a NaN in x stays in its place.

        The second test sees a convolution even where the trial curves happen to be flat.
        """
        whole = self((x,), values)
        thirds = zip(x.tensor_split(3), whole.tensor_split(3, 1), strict=True)
        for part, expected in ((part, expected) for part, expected in thirds if len(part)):
            found = self((part,), values)
            if found.shape != expected.shape or not found.allclose(expected, 1e-12, 0.0, True):
                return False
        spoilt = torch.tensor([0, len(x) // 2, len(x) - 1])
        try:
            traced = self((x.index_fill(0, spoilt, torch.nan),), values)
        except (RuntimeError, ValueError, IndexError):
            return True  # A table lookup cannot take NaN.
        return not (traced.isnan() & ~whole.isnan()).index_fill(1, spoilt, False).any()

    def _suits_single_points(self, x: Tensor, values: Tensor) -> bool:
        if self.mode != "vmap" or len(self.names) < BY_POINT_PARAMETERS:
            return False
        x, draws = x[:: -(-len(x) // 8)], values.shape[1]
        singles = x.repeat(draws, *[1] * (x.ndim - 1)).unsqueeze(1)
        try:
            with Watch() as alone:
                self.once((x[:1],), values[:, 0])
            # Work on the parameters alone, such as an integral, is repeated for every point.
            if alone.total > len(self.names) * (self.work + 4):
                return False
            found = self((singles,), values.repeat_interleave(len(x), 1), paired=True)
            return found.view(draws, len(x)).allclose(self((x,), values), 1e-12, 0.0, True)
        except (RuntimeError, ValueError, IndexError, TypeError):
            return False

    def _choose_mode(self, inputs: Sequence[Tensor], values: Tensor) -> Tensor:
        failures = []
        for self.mode in ("vmap", "loop", "numpy"):
            try:
                with warnings.catch_warnings():
                    # NumPy functions accept tensors, under protest, and are quicker on arrays.
                    warnings.filterwarnings("error", ".*__array", DeprecationWarning)
                    return self(inputs, values)
            except InputError:
                raise
            except Exception as error:
                if "same device" in str(error):
                    raise InputError(
                        f"model {model_name(self.function)} holds a tensor that is not on "
                        f"{values.device}, where the data are. Use it as `tensor.to(x.device)`."
                    ) from error
                failures.append(error)
        raise InputError(
            f"model {model_name(self.function)} fails with {type(failures[1]).__name__}: "
            f"{failures[1]}. It is given x as a float64 tensor, and each parameter as a tensor "
            f"holding one number. {REWRITE}"
        ) from failures[1]

    def _watched(self, inputs: Sequence[Tensor], values: Tensor) -> tuple[Watch, Slopes, Slopes]:
        """One call, with the slopes of its result and of its periodic operations' arguments."""
        leaves, watch = [value.clone().requires_grad_() for value in values], Watch()

        def slopes(tensors: Sequence[Tensor]) -> Slopes:
            total = sum(tensor.sum().real for tensor in tensors)
            return torch.autograd.grad(total, leaves, None, True, allow_unused=True)  # type: ignore[arg-type]

        try:
            with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
                with watch:
                    result = self.once(inputs, leaves)
                return watch, slopes([result]), slopes(watch.phases) if watch.phases else ()
        except (RuntimeError, ArithmeticError, ValueError):
            return watch, (), ()

    def _watch(self, inputs: Sequence[Tensor], values: Tensor, output: Tensor) -> None:
        best = values[:, int(output.flatten(1).isfinite().sum(1).argmax())]
        watch, slopes, turning = self._watched(inputs, best)
        self.size = max(watch.largest // output[0].numel(), 1)
        self.work = max(watch.total / output[0].numel(), 1.0)
        self.differentiable = not watch.cut
        # Only under vmap is it certain that one call has shown every branch.
        complete = self.mode == "vmap" and bool(slopes)
        self.any_layout = complete and watch.viewed < len(inputs[0])
        self.guard = "never" if complete and not watch.risky else "if needed"
        if not slopes or watch.raises_in_place:
            # The model may have overwritten a tensor that autograd needs. The guard keeps copies.
            self.guard, (_, slopes, turning) = (
                "always",
                self._wrapped(guarded)._watched(inputs, best),
            )
        pairs = zip(self.names, turning, strict=False)
        self.periodic = tuple(name for name, slope in pairs if slope is not None)
        # A parameter with no gradient is harmless if it has no effect, but a step's position has.
        for row, slope in enumerate(slopes or [None] * len(self.names)):
            if slope is None and self.names[row] not in self.constants:
                changed = values.clone()
                changed[row] = values[row].roll(1)
                same = torch.equal(self(inputs, changed).nan_to_num(), output.nan_to_num())
                self.differentiable &= same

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
