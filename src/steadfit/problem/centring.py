"""Taking a periodic model's phases in the middle of the data, rather than at x = 0.

With dates for x, the phase at zero winds through its range hundreds of times across the error of a
period. The coefficients of a sine and a cosine wind round a helix, which no climb can follow.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.problem.curves import FunctionCurve, jacobian
from steadfit.problem.cycles import Phase, ends, phases, turns
from steadfit.problem.problem import Problem
from steadfit.problem.quadrature import Quadrature


@dataclass(kw_only=True)
class CentredCurve(FunctionCurve):
    """Turning a phase or a pair about leaves its prior as it was, and has a Jacobian of one."""

    phases: dict[int, Phase]
    pairs: tuple[Quadrature, ...]
    middle: Tensor
    """The x whose first and last `turns` have the mean that is taken out."""

    @property
    def by_point(self) -> bool:
        return False

    def evaluate(self, inputs: Tensor, theta: Tensor) -> Tensor:
        return super().evaluate(inputs, self.public(theta))

    def public(self, theta: Tensor) -> Tensor:
        return self._turned(theta, -1)

    def internal(self, values: Tensor) -> Tensor:
        return self._turned(values, 1)

    def _turned(self, theta: Tensor, way: int) -> Tensor:
        without = theta.index_fill(1, torch.tensor([*self.phases], dtype=torch.long), 0.0)
        middles, values = way * turns(self, self.middle, without).mean(1), list(theta.unbind(1))
        for row, (operation, step, low, span, _) in self.phases.items():
            turned = values[row] + step * middles[operation]
            values[row] = turned if span == math.inf else low + (turned - low).remainder(span)
        for first, second, operation, multiple, _ in self.pairs:
            angle = 2 * math.pi * multiple * middles[operation]
            a, b, cos, sin = values[first], values[second], angle.cos(), angle.sin()
            values[first], values[second] = a * cos - b * sin, a * sin + b * cos
        return torch.stack(values, 1)

    def public_slopes(self, theta: Tensor) -> Tensor:
        with torch.enable_grad():
            leaf = theta.detach().requires_grad_()
            return jacobian(self.public(leaf).transpose(0, 1), leaf).transpose(0, 1)


class Centring(NamedTuple):
    """What can be centred in one fit."""

    phases: dict[int, Phase]
    pairs: tuple[Quadrature, ...]

    @property
    def rows(self) -> list[int]:
        return [*self.phases, *(row for pair in self.pairs for row in pair[:2])]

    def applied(self, problem: Problem) -> Problem:
        """The problem in centred coordinates, or itself if there is nothing to centre."""
        if not self.rows:
            return problem
        curve, centred = problem.curve, problem.changed(problem.rows)
        assert isinstance(curve, FunctionCurve)
        middle = ends(curve, problem.inputs[0])
        if curve.pointwise and middle.ndim == 2:
            # The mean of two arguments would jump, if the model folds them.
            middle = middle.mean(1, keepdim=True)
        centred.curve = CentredCurve(
            names=curve.names, function=curve.function, middle=middle, **self._asdict()
        )
        return centred

    def out_of_reach(self, theta: Tensor) -> Tensor:
        """For each object, whether some of `theta` lie where a prior depends on the phase."""
        beyond = torch.zeros(len(theta), dtype=torch.bool)
        for pair in self.pairs:
            beyond |= (theta[:, pair.sine].hypot(theta[:, pair.cosine]) > pair.reach).any(1)
        return beyond


def with_open_phases(problem: Problem, u: Tensor) -> tuple[Problem, Tensor]:
    """One object's problem and its point u (1, dim), with each phase that has no prior centred."""
    curve, priors, x = problem.curve, problem.priors, problem.inputs[0]
    rows = [priors.free_rows[place] for place in problem.periodic if priors.unchanged[place]]
    theta = problem.split(u.unsqueeze(-1))[0]
    found = phases(curve, x, theta, dict.fromkeys(rows, (0.0, math.inf)))
    if not (winding := {row: phase for row, phase in found.items() if phase.needs_centring}):
        return problem, u
    pairs = curve.pairs if isinstance(curve, CentredCurve) else ()
    centred = Centring(winding, pairs).applied(problem)
    u, places = u.clone(), [priors.free_rows.index(row) for row in winding]
    u[:, places] = centred.curve.internal(theta)[:, [*winding], 0]
    return centred, u
