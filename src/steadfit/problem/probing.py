"""Finding out how a user's model can be run, by trying it. The findings are set on the model."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from steadfit.errors import InputError
from steadfit.problem.elementwise import trace
from steadfit.problem.function import REWRITE, ModelFunction
from steadfit.problem.signature import model_name
from steadfit.problem.singularities import guarded
from steadfit.problem.watch import Watch

PROBE_POINTS = 1024
BY_POINT_PARAMETERS = 4
"""With fewer, a backward pass for each parameter is as quick."""

type Slopes = Sequence[Tensor | None]
"""One for each parameter, None where it has no effect; or none at all, if autograd failed."""


def probe(
    model: ModelFunction, inputs: Sequence[Tensor], values: Tensor, shape: tuple[int, ...]
) -> None:
    """Find out how the model can be run, from a few trial `values` (parameters, draws)."""
    model.elementwise = model.any_layout = False
    if len(inputs) == 1 and inputs[0].shape == shape and _is_elementwise(model, inputs[0], values):
        return
    name = model_name(model.function)
    output = _choose_mode(model, inputs, values)
    if output.shape[1:] != shape:
        hint = " For a constant, return `value + 0 * x`." if output.ndim == 1 else ""
        raise InputError(
            f"model {name} returns shape {tuple(output.shape[1:])}, but must return one value "
            f"for each point: shape {shape}.{hint}"
        )
    model.differentiable = model.mode != "numpy"
    if model.differentiable:
        _watch(model, inputs, values, output)


def examine(model: ModelFunction, x: Tensor, values: Tensor) -> None:
    """`probe` a curve on some of the points, and find out whether it is `pointwise`."""
    some = x[:: -(-len(x) // PROBE_POINTS)]
    try:
        probe(model, (some,), values, (len(some),))
        if model.elementwise:
            return
        model.pointwise = _is_pointwise(model, some, values)
        model.by_point = model.pointwise and _suits_single_points(model, some, values)
        if model.pointwise or len(some) == len(x):
            return
    except (InputError, RuntimeError, ValueError, IndexError):
        pass  # It may hold an array as long as the whole data.
    model.pointwise = False
    probe(model, (x,), values[:, :2], (len(x),))


def _is_elementwise(model: ModelFunction, x: Tensor, values: Tensor) -> bool:
    named = zip(model.names, values[:, 0].unbind(), strict=True)
    free = {name: value for name, value in named if name not in model.constants}
    # Twice, since a model that keeps something from its first call shows it only in the next.
    seen = trace(model.function, x, free, model.constants)
    if (seen := seen and trace(model.function, x, free, model.constants)) is not None:
        model.elementwise, model.pointwise, model.work = True, True, seen.work
        model.periodic = tuple(name for name in model.names if name in seen.periodic)
        model.guard = "if needed" if seen.risky else "never"
    return seen is not None


def _is_pointwise(model: ModelFunction, x: Tensor, values: Tensor) -> bool:
    """Whether each third of the points gives the same alone, and a NaN in x stays in its place.

    The second test sees a convolution even where the trial curves happen to be flat.
    """
    # With equal parameters, the two sides of a step would look the same.
    nudges = torch.arange(len(values)).unsqueeze(1) / (100 * len(values))
    values = values - nudges * values.where(values != 0, -1.0)
    whole = model((x,), values)
    thirds = zip(x.tensor_split(3), whole.tensor_split(3, 1), strict=True)
    for part, expected in ((part, expected) for part, expected in thirds if len(part)):
        found = model((part,), values)
        if found.shape != expected.shape or not found.allclose(expected, 1e-12, 0.0, True):
            return False
    spoilt = torch.tensor([0, len(x) // 2, len(x) - 1])
    try:
        traced = model((x.index_fill(0, spoilt, torch.nan),), values)
    except (RuntimeError, ValueError, IndexError):
        return True  # A table lookup cannot take NaN.
    return not (traced.isnan() & ~whole.isnan()).index_fill(1, spoilt, False).any()


def _suits_single_points(model: ModelFunction, x: Tensor, values: Tensor) -> bool:
    if model.mode != "vmap" or len(model.names) < BY_POINT_PARAMETERS:
        return False
    x, draws = x[:: -(-len(x) // 8)], values.shape[1]
    singles = x.repeat(draws, *[1] * (x.ndim - 1)).unsqueeze(1)
    try:
        with Watch() as alone:
            model.once((x[:1],), values[:, 0])
        # Work on the parameters alone, such as an integral, is repeated for every point.
        if alone.total > len(model.names) * (model.work + 4):
            return False
        found = model((singles,), values.repeat_interleave(len(x), 1), paired=True)
        return found.view(draws, len(x)).allclose(model((x,), values), 1e-12, 0.0, True)
    except (RuntimeError, ValueError, IndexError, TypeError):
        return False


def _choose_mode(model: ModelFunction, inputs: Sequence[Tensor], values: Tensor) -> Tensor:
    failures = []
    for model.mode in ("vmap", "loop", "numpy"):
        try:
            with warnings.catch_warnings():
                # NumPy functions accept tensors, under protest, and are quicker on arrays.
                warnings.filterwarnings("error", ".*__array", DeprecationWarning)
                return model(inputs, values)
        except InputError:
            raise
        except Exception as error:
            if "same device" in str(error):
                raise InputError(
                    f"model {model_name(model.function)} holds a tensor that is not on "
                    f"{values.device}, where the data are. Use it as `tensor.to(x.device)`."
                ) from error
            failures.append(error)
    raise InputError(
        f"model {model_name(model.function)} fails with {type(failures[1]).__name__}: "
        f"{failures[1]}. It is given x as a float64 tensor, and each parameter as a tensor "
        f"holding one number. {REWRITE}"
    ) from failures[1]


def _watched(
    model: ModelFunction, inputs: Sequence[Tensor], values: Tensor
) -> tuple[Watch, Slopes, Slopes]:
    """One call, with the slopes of its result and of its periodic operations' arguments."""
    leaves, watch = [value.clone().requires_grad_() for value in values], Watch()

    def slopes(tensors: Sequence[Tensor]) -> Slopes:
        total = sum(tensor.sum().real for tensor in tensors)
        return torch.autograd.grad(total, leaves, None, True, allow_unused=True)  # type: ignore[arg-type]

    try:
        with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            with watch:
                result = model.once(inputs, leaves)
            return watch, slopes([result]), slopes(watch.phases) if watch.phases else ()
    except (RuntimeError, ArithmeticError, ValueError):
        return watch, (), ()


def _watch(model: ModelFunction, inputs: Sequence[Tensor], values: Tensor, output: Tensor) -> None:
    best = values[:, int(output.flatten(1).isfinite().sum(1).argmax())]
    watch, slopes, turning = _watched(model, inputs, best)
    model.size = max(watch.largest // output[0].numel(), 1)
    model.work = max(watch.total / output[0].numel(), 1.0)
    model.differentiable = not watch.cut
    # Only under vmap is it certain that one call has shown every branch.
    complete = model.mode == "vmap" and bool(slopes)
    model.any_layout = complete and watch.viewed < len(inputs[0])
    model.guard = "never" if complete and not watch.risky else "if needed"
    if not slopes or watch.raises_in_place:
        # The model may have overwritten a tensor that autograd needs. The guard keeps copies.
        model.guard = "always"
        _, slopes, turning = _watched(model.wrapped(guarded), inputs, best)
    pairs = zip(model.names, turning, strict=False)
    model.periodic = tuple(name for name, slope in pairs if slope is not None)
    # A parameter with no gradient is harmless if it has no effect, but a step's position has.
    for row, slope in enumerate(slopes or [None] * len(model.names)):
        if slope is None and model.names[row] not in model.constants:
            changed = values.clone()
            changed[row] = values[row].roll(1)
            same = torch.equal(model(inputs, changed).nan_to_num(), output.nan_to_num())
            model.differentiable &= same
