"""The curve alone, by least squares with limits: where every optimisation starts."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from steadfit.problem import newton
from steadfit.problem.noise import Noise
from steadfit.problem.priors import PriorSet
from steadfit.problem.problem import Problem
from steadfit.problem.scores import curve_scores


class PlainProblem(Problem):
    """No scatter, outliers or x errors. Its curvature is Gauss-Newton's, which is never
    negative, and so leads downhill from starts where the true Hessian does not."""

    def _extra(self, residual: Tensor) -> Tensor | None:
        """Without error bars, the variance that fits best: the mean squared residual."""
        if self.rows.variance is not None or self.rows.floor is None:
            return None
        return self.rows.total(residual.square()) / self.rows.count[:, None] + self.rows.floor

    def parts(self) -> tuple[Problem, ...]:
        # The best variance belongs to all the points together.
        whole = self.rows.variance is None and not self.reducible
        return (self,) if whole else tuple(super().parts())

    def curve_at(self, theta: Tensor) -> tuple[Tensor, None]:
        return super().curve_at(theta)[0], None

    def terms(self, u: Tensor) -> Tensor:
        residual = self.rows.rotated(self.rows.y - self.curve_at(self.priors.constrain(u))[0])
        return self.rows.terms(residual, self._extra(residual))

    def log_likelihood(self, u: Tensor) -> Tensor:
        return self.rows.total(self.terms(u))

    def hessian(self, u: Tensor, jacobian: bool = False) -> tuple[Tensor, Tensor]:
        """The gradient at u (objects, dim), and JᵀWJ plus the curvature of the prior."""
        return newton.summed(PlainProblem._normal_equations, self, u, jacobian, concave=True)

    scouting_hessian = hessian

    def _normal_equations(self, u: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.rows
        mean, columns = newton.linearised(self, u, self.priors.constrain(u.unsqueeze(-1)))
        if rows.correlated:
            columns = rows.rotated(columns.expand(-1, -1, len(u)).permute(1, 2, 0)).permute(2, 0, 1)
        score, weight = self._scores(rows.rotated(rows.y - mean))
        return newton.normal_equations(columns, score[..., 0], weight[..., 0])

    def scores_at(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """Each point's score and weight (points,), for one object at u (1, dim)."""
        theta = self.priors.constrain(u.unsqueeze(-1))
        pieces = [
            cast(PlainProblem, part)._scores(
                part.rows.rotated(part.rows.y - part.curve_at(theta)[0])
            )
            for part in self.parts()
        ]
        score, weight = (torch.cat(tensors).flatten() for tensors in zip(*pieces, strict=True))
        return score, weight

    def _scores(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The slope of each point's term in the curve's value there, and minus its curvature."""
        rows = self.rows
        score, weight = curve_scores(rows, residual, rows.total_variance(self._extra(residual)))
        return (
            (score, weight) if rows.weight is None else (score * rows.weight, weight * rows.weight)
        )


def plain(problem: Problem, curve_priors: PriorSet, spread: Callable[[], Tensor]) -> PlainProblem:
    """The plain form of a problem. `spread` (objects,) stands in for noise that is not known."""
    rows = problem.rows
    if rows.minus is not None or rows.x is not None:
        rows = replace(rows, minus=None, plus=None, x=None, x_variance=None)
    if rows.sign is not None and (rows.variance is None or not rows.variance.min() > 0):
        guess = spread().square().view(1, -1, 1)
        known = guess if rows.variance is None else rows.variance
        rows = replace(rows, variance=torch.where(known > 0, known, guess / 4))
    simple = PlainProblem(
        problem.curve,
        Noise(),
        curve_priors,
        rows,
        problem.inputs,
        problem.objects,
        problem.pointwise,
    )
    if problem.reducible or (rows is problem.rows and len(problem.parts()) > 1):
        # Shared, with what each has worked out about its rows.
        simple._parts = [simple.changed(part.rows, part.inputs) for part in problem.parts()]
    return simple
