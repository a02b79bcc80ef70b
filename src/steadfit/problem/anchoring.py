"""Continuing a model that takes something from all of x, such as `x.mean()`, to other x.

Called on new x, such a model would be centred or normalised afresh, and so be another curve than
the one that was fitted. It is run on the fitted x first, and given those summaries again.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from steadfit.errors import InputError
from steadfit.problem.curves import FunctionCurve
from steadfit.problem.objects import first_finite, pick

SAME_CURVE = 1e-3
"""Of its range, for a model that is called on half of the points."""


class _Summaries(TorchFunctionMode):
    """Keeps, by its turn, the result of each operation that sums up the points.

    An array that is handed to NumPy is kept too, and with `lengths` so is the number of points.
    """

    def __init__(self, points: int, lengths: bool) -> None:
        super().__init__()
        self.points, self.lengths, self.turn, self.replaying = points, lengths, 0, False
        self.kept: dict[int, Any] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        self.turn += 1
        if self.replaying and self.turn in self.kept:
            return self.kept[self.turn]
        result = func(*args, **(kwargs or {}))
        if not self.replaying and args and self._sums_up(func, args, result):
            # Copied, since the model may go on to change it in place.
            self.kept[self.turn] = _copied(result)
        return result

    def _sums_up(self, func: Any, args: Any, result: Any) -> bool:
        given = args[0]
        if not (isinstance(given, Tensor) and given.ndim):
            return False
        if isinstance(result, int | torch.Size):
            return self.lengths and self.points in given.shape
        if isinstance(result, np.ndarray):
            return True
        outputs = result if isinstance(result, tuple) else (result,)
        if not all(isinstance(each, Tensor) for each in outputs):
            return False
        if not any(each.ndim for each in outputs):
            return True
        # What a mask picks out is still a number for each of some points.
        picks = func is Tensor.__getitem__ and not (isinstance(args[1], slice) and len(result) == 1)
        reduces = self.points in given.shape and not picks
        return reduces and not any(self.points in each.shape for each in outputs)


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    return type(value)([*map(_copied, value)]) if isinstance(value, tuple) else copy.copy(value)


def _continued(
    model: Callable[..., Any], points: int, lengths: bool, both: Tensor, /, **named: Tensor
) -> Any:
    """The model at the x that follow the first so many, with the summaries of those."""
    fitted, new = both[:points], both[points:]
    copies = {name: _copied(value) for name, value in named.items()}
    with _Summaries(points, lengths) as summaries:
        model(fitted, **copies)
        summaries.turn, summaries.replaying = 0, True
        return model(new, **named)


@dataclass(kw_only=True)
class AnchoredCurve(FunctionCurve):
    """Its inputs are the x of the fit, followed by the new x."""

    fitted_x: Tensor

    def inputs(self, x: Tensor) -> Tensor:
        objects = max(len(x), len(self.fitted_x))
        return torch.cat([each.expand(objects, *each.shape[1:]) for each in (self.fitted_x, x)], 1)


def anchored(curve: FunctionCurve, x: Tensor, theta: Tensor, new: Tensor) -> FunctionCurve:
    """The curve that was fitted at x, for the `new` x.

    A model that only mixes nearby points, as a convolution does, is returned as it is.
    `theta` (objects, parameters, 1) holds fitted parameters on which to find that out.
    """
    first, points = first_finite(theta), x.shape[1]
    if not theta[first].isfinite().all():
        return curve
    own, values = pick(x, first), theta[first]
    fitted = curve.evaluate(own, values)
    scale = fitted.max() - fitted.min() + 1e-3 * fitted.abs().max() + 1e-300

    def errors(candidate: FunctionCurve, chosen: Tensor) -> Tensor:
        """On some of the points alone, in units of the fitted curve's range."""
        with suppress(RuntimeError, ValueError, IndexError, TypeError):
            found = candidate.evaluate(candidate.inputs(own[:, chosen]), values)
            if len(found) == len(chosen):
                return ((found - fitted[chosen]).abs() / scale).nan_to_num(torch.inf)
        return torch.full((1,), torch.inf)

    # Two halves, since one of them holds the largest x, and may have no need of a summary.
    order, half = torch.randperm(points), max(points // 2, 2)
    shuffled = order[:half], order[-half:]
    for lengths in (False, True):
        continued = partial(_continued, curve.function.function, points, lengths)
        function = replace(curve.function, function=continued)
        candidate = AnchoredCurve(names=curve.names, function=function, fitted_x=x)
        if all(errors(candidate.select(first), some).max() < 1e-10 for some in shuffled):
            return candidate
    local = any(errors(curve, half).median() < SAME_CURVE for half in torch.arange(points).chunk(2))
    if local and all(_spared(curve, own, values, pick(new, first), end) for end in (0, -1)):
        return curve
    raise InputError(
        "At other x the model is another curve, or fails: it depends on all of the fitted x, or "
        "holds an array as long as the data. Predict at the data's x, or give the model a fixed "
        "number in place of the likes of np.mean(x)."
    )


def _spared(curve: FunctionCurve, x: Tensor, theta: Tensor, new: Tensor, end: int) -> bool:
    """Whether the new x have the same first or last `end`, or distant points do not feel it, as
    they would through `x[0]` or `x.max()`."""
    along, later = (each.reshape(each.shape[1], -1)[:, 0] for each in (x, new))
    order = along.argsort()
    if later[end] == along[end] and later.sort().values[end] == along[order[end]]:
        return True
    # A spacing is no end: x[1] - x[0] and, when both ends move, the mean one stay as they were.
    before, quarter = curve.evaluate(x, theta).flatten(), len(along) // 4 + 1
    outer = {0: [0, 1, int(order[0])], -1: [-1, -2, int(order[-1])]}
    for points in (outer[end], outer[0] + outer[-1]):
        moved = x.clone()
        moved[:, points] += (along.max() - along.min()) / (10 * len(along))
        change = (curve.evaluate(moved, theta).flatten() - before).abs()
        change[points] = 0.0
        if not (change[quarter:-quarter] > 1e-12 * before.abs().max()).any():
            return True
    return False
