"""Phases and epochs: parameters that give the same curve again after a fixed step."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.distributions import Uniform
from torch.overrides import TorchFunctionMode

from steadfit.problem.curves import Curve, FunctionCurve, jacobian
from steadfit.problem.priors import Prior

TURN = {"sin": 2 * math.pi, "cos": 2 * math.pi, "tan": 2 * math.pi}
TURN |= dict.fromkeys(("floor", "ceil", "round", "frac"), 1.0)
REMAINDERS = ("remainder", "fmod", "mod")
CHECKED_POINTS = 256
SAME_CURVE = 1e-6
"""Of the curve's range. Rounding in Julian dates stays well below it."""
NEARLY_WHOLE = 0.99
"""Uniform(0, 6.28) is meant as a whole turn."""
WINDING = 2.0
"""From this one of the `levers` on, a phase is better taken in the middle of the data."""


class _Arguments(TorchFunctionMode):
    """Collects what goes into each periodic operation, in turns."""

    def __init__(self) -> None:
        super().__init__()
        self.turns: list[Tensor] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if args and name in TURN:
            self.turns.append(args[0] / TURN[name])
        elif len(args) == 2 and name in REMAINDERS:
            self.turns.append(args[0] / args[1])
        return func(*args, **(kwargs or {}))


def _arguments(model: Callable[..., Any], x: Tensor, named: Mapping[str, Tensor]) -> list[Tensor]:
    with _Arguments() as seen:
        model(x, **{name: value.clone() for name, value in named.items()})
    return [turns.flatten() for turns in seen.turns] or [x.new_zeros(1)]


def _at_each_end(model: Callable[..., Any], x: Tensor, /, **named: Tensor) -> Tensor:
    """One x at a time, so that every number is a term of its own, as of a Fourier series."""
    return torch.cat([torch.cat(_arguments(model, x[[end]], named)) for end in (0, -1)])


def _at_outer_points(model: Callable[..., Any], x: Tensor, /, **named: Tensor) -> Tensor:
    each = _arguments(model, x, named)
    return torch.stack([turns[end] for end in (0, -1) for turns in each])


def turns(curve: FunctionCurve, x: Tensor, theta: Tensor) -> Tensor:
    """The periodic arguments at the first and last x, (operations, 2, objects, draws)."""
    collect = _at_each_end if curve.pointwise else _at_outer_points
    function = replace(curve.function, function=partial(collect, curve.function.function))
    function.guard = curve.function.guard
    probe = FunctionCurve(names=curve.names, function=function)
    return probe.evaluate(x, theta).unflatten(0, (2, -1)).transpose(0, 1)


def ends(curve: FunctionCurve, x: Tensor) -> Tensor:
    """The least and the greatest x, or all of them for a model that needs all."""
    if not curve.pointwise:
        return x
    first = x.reshape(*x.shape[:2], -1)[..., 0]
    places = torch.stack([first.argmin(1), first.argmax(1)], 1)
    return x[torch.arange(len(x)).unsqueeze(1), places]


def turning(curve: FunctionCurve, outer: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
    """One draw's `turns` (operations, 2, objects), and their slopes (..., parameters)."""
    with torch.enable_grad():
        leaf = theta.clone().requires_grad_()
        angles = turns(curve, outer, leaf)
        slopes = jacobian(angles.flatten(0, 1), leaf).unflatten(0, (-1, 2)).nan_to_num()
    return angles.detach()[..., 0], slopes


def levers(slopes: Tensor) -> Tensor:
    """(operations, objects, parameters): how many times more a period turns the middle of the data
    than it stretches them. That is their distance from x = 0, in units of their span."""
    first, last = slopes.unbind(1)
    stretches = ~first.isclose(last, 1e-12, 0.0)
    return ((first + last) / (last - first)).abs().where(stretches, 0.0) / 2


def can_trace(curve: Curve) -> TypeGuard[FunctionCurve]:
    """Whether it has periodic operations that can be watched."""
    if not isinstance(curve, FunctionCurve):
        return False
    function = curve.function
    return bool(function.periodic) and function.differentiable and function.mode == "vmap"


class Cycle(NamedTuple):
    """How one parameter turns the first periodic operation that it enters."""

    operation: int
    step: Tensor
    """(objects,): the change that adds one turn; NaN where that does not restore the curve."""
    is_epoch: Tensor
    """(objects,): whether it is subtracted from x."""
    winds: Tensor
    """(objects,): whether x lies so far from zero that the period and it are hard to tell apart."""
    others: Tensor
    """(parameters,): which others enter that operation."""


def cycles(curve: Curve, x: Tensor, theta: Tensor) -> dict[int, Cycle]:
    """By row, for parameters `theta` (objects, parameters, 1)."""
    if not can_trace(curve):
        return {}
    try:
        return _cycles(curve, x, theta)
    except (RuntimeError, IndexError):
        return {}  # A step may leave the range of a table inside the model.


def _cycles(curve: FunctionCurve, x: Tensor, theta: Tensor) -> dict[int, Cycle]:
    outer = ends(curve, x)
    angles, slopes = turning(curve, outer, theta)
    length = (outer[:, -1] - outer[:, 0]).reshape(len(x), -1)[:, 0]
    rates = angles.diff(dim=1)[:, 0] / length
    some = x[:, :: -(-x.shape[1] // CHECKED_POINTS)] if curve.pointwise else x
    here, found = curve.evaluate(some, theta)[..., 0], {}
    for row in map(curve.names.index, curve.function.periodic):
        operation = int(slopes[..., row].flatten(1).any(1).int().argmax())
        first, last = slopes[operation, ..., row]
        # A period, too, nearly restores a curve whose x lie far from zero, but not at every x.
        if not (even := first.isclose(last, 1e-12, 0.0) & (first != 0)).any():
            continue
        stepped = theta.clone()
        stepped[:, row, 0] += (1 / first).where(even, 0.0)
        change = (curve.evaluate(some, stepped)[..., 0] - here).abs().amax(0)
        restores = even & (change <= SAME_CURVE * (here.amax(0) - here.amin(0)))
        is_epoch = rates[operation].isclose(-first, 1e-3, 0.0)
        winds = levers(slopes)[operation].amax(1) > WINDING
        others = slopes[operation].flatten(0, 1).any(0).index_fill(0, torch.tensor(row), False)
        if restores.any():
            step = (1 / first).where(restores, math.nan)
            found[row] = Cycle(operation, step, is_epoch, winds, others)
    return found


class Phase(NamedTuple):
    """A parameter with a step of its own, and a range, perhaps infinite, that covers one."""

    operation: int
    step: float
    low: float
    span: float
    needs_centring: bool
    """Whether it winds, and no other phase that could be centred enters its operation."""

    @property
    def is_one_turn(self) -> bool:
        """Whether the prior covers no more than that, so that its two ends meet."""
        return self.span < 1.01 * abs(self.step)


def uniform_ranges(curve: Curve, priors: Mapping[str, Prior]) -> dict[int, tuple[float, float]]:
    """By row, the lower end and the span of each uniform prior that all objects share."""
    return {
        row: (float(prior.low), float(prior.high - prior.low))
        for row, name in enumerate(curve.names)
        if isinstance(prior := priors.get(name), Uniform) and prior.batch_shape.numel() == 1
    }


def phases(
    curve: Curve, x: Tensor, theta: Tensor, ranges: Mapping[int, tuple[float, float]]
) -> dict[int, Phase]:
    """Among the rows with `ranges`, from one object's x and trial parameters (1, parameters, 1)."""
    # At two sets of parameters, since an epoch's step changes with the period.
    each = cycles(curve, x, torch.cat([theta, 1.01 * theta])) if ranges else {}
    found: dict[int, Phase] = {}
    for row, cycle in sorted(each.items(), key=lambda item: int(item[1].others.sum())):
        if row in ranges and cycle.step[0].isclose(cycle.step[1], 1e-12, 0.0):
            (low, span), step = ranges[row], float(cycle.step[0])
            alone = not any(cycle.others[other] for other in found)
            if span > NEARLY_WHOLE * abs(step):
                found[row] = Phase(cycle.operation, step, low, span, alone and bool(cycle.winds[0]))
    return found
