"""Continuing a model that takes something from all of x, such as `x.mean()`, to other x.

Called on new x, such a model would be centred or normalised afresh, and so be another curve than
the one that was fitted. It is run on the fitted x first, and given those summaries again.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from steadfit.problem.curves import FunctionCurve


class _Summaries(TorchFunctionMode):
    """Keeps the result of each operation that removes the axis of the points, by its turn."""

    def __init__(self, points: int) -> None:
        super().__init__()
        self.points, self.turn, self.replaying = points, 0, False
        self.kept: dict[int, Any] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict | None = None
    ) -> Any:
        self.turn += 1
        if self.replaying and self.turn in self.kept:
            return self.kept[self.turn]
        result = func(*args, **(kwargs or {}))
        several = isinstance(result, tuple)
        outputs = result if several else (result,)
        reduced = all(isinstance(each, Tensor) and not self._spans(each) for each in outputs)
        if not self.replaying and reduced and any(map(self._spans, args)):
            # Copied, since the model may go on to change them in place.
            copies = [each.clone() for each in outputs]
            self.kept[self.turn] = type(result)(copies) if several else copies[0]
        return result

    def _spans(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self.points in value.shape


def _continued(model: Callable[..., Any], points: int, both: Tensor, /, **named: Tensor) -> Any:
    """The model at the x that follow the first so many, with the summaries of those."""
    fitted, new = both[:points], both[points:]
    copies = {name: value.clone() for name, value in named.items()}
    with _Summaries(points) as summaries:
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


def anchored(curve: FunctionCurve, x: Tensor, theta: Tensor) -> FunctionCurve:
    """The curve that was fitted at x, for any other x.

    A model that mixes its points in another way, as a convolution does, is returned as it is.
    `theta` (objects, parameters, 1) holds fitted parameters on which to find that out.
    """
    points = x.shape[1]
    continued = partial(_continued, curve.function.function, points)
    function = replace(curve.function, function=continued)
    candidate = AnchoredCurve(names=curve.names, function=function, fitted_x=x)
    first = theta.isfinite().flatten(1).all(1).int().argmax().view(1)
    some, values = candidate.select(first), theta[first]
    shuffled = torch.randperm(points)[: points // 2 + 1]
    expected = curve.evaluate(some.fitted_x, values)[shuffled]
    try:
        found = some.evaluate(some.inputs(some.fitted_x[:, shuffled]), values)
        same = found.shape == expected.shape and found.allclose(expected, 1e-10, 0.0, True)
    except (RuntimeError, ValueError, IndexError, TypeError):
        same = False
    return candidate if same else curve
