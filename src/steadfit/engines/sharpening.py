"""Recovering a direction that the curvature has lost to rounding.

With Julian dates for x, the intercept and slope of `a + b * x` are correlated to 1 - 1e-15. The
matrix still shows which direction that is, and along it the curvature can be taken afresh.
"""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from steadfit.engines.curvature import inverse_root
from steadfit.engines.optimizer import Optimum, maximize, scaled_eigen
from steadfit.problem.coordinates import Flat
from steadfit.problem.priors import PriorSet
from steadfit.problem.target import Target

FAINT = 1e-12
"""An eigenvalue of a correlation matrix below this has under four sound digits."""
LEAST = 1e-24
"""Below this, a step of one standard error is lost in the rounding of the model itself."""
PARABOLA = (2.0, 10.0)
"""The fall at three standard errors that makes a direction constrained; 4.5 for a parabola."""


class _Rotated(Target):
    """The density of a target's values at `origin + axes @ v`. Climb it with `jacobian=True`."""

    def __init__(self, target: Target, origin: Tensor, axes: Tensor) -> None:
        self.target, self.origin, self.axes = target, origin, axes
        self.objects, self.size = target.objects, target.size
        self.priors = PriorSet(dict.fromkeys(target.priors.free, Flat()))

    def place(self, v: Tensor) -> Tensor:
        return self.origin.unsqueeze(-1) + self.axes @ v

    def log_likelihood(self, v: Tensor) -> Tensor:
        return self.target.log_likelihood(self.place(v))

    def log_prior(self, v: Tensor, jacobian: bool = True) -> Tensor:
        return self.target.log_prior(self.place(v), jacobian=False)

    def parts(self) -> Sequence[Target]:
        return [_Rotated(part, self.origin, self.axes) for part in self.target.parts()]

    def select(self, objects: Tensor) -> Self:
        if self.objects == 1:
            return self
        return type(self)(self.target.select(objects), self.origin[objects], self.axes[objects])


def sharpened(target: Target, optimum: Optimum) -> Tensor | None:
    """Finish in place the climbs that have a faint direction, and give their covariance roots.

    Those (objects, dim, dim) are NaN for all other objects, such as one that is truly flat.
    None means all of them.
    """
    roots = None
    diagonal = optimum.curvature.diagonal(dim1=1, dim2=2)
    pivots = torch.linalg.cholesky_ex(optimum.curvature).L.diagonal(dim1=1, dim2=2)
    doubtful = ~(pivots.square() > FAINT**0.5 * diagonal).all(1) & (diagonal > 0).all(1)
    for block, some in target.blocks(doubtful.nonzero()[:, 0]):
        eigenvalues, directions = scaled_eigen(optimum.curvature[block])
        if len(faint := (eigenvalues[:, 0].abs() < FAINT).nonzero()[:, 0]):
            found, root = _along(some.select(faint), optimum.take(block[faint]), directions[faint])
            if len(kept := block[faint[found.converged]]):
                roots = torch.full_like(optimum.curvature, torch.nan) if roots is None else roots
                roots[kept] = root[found.converged]
                optimum.store(kept, found.take(found.converged))
    return roots


def _along(target: Target, start: Optimum, axes: Tensor) -> tuple[Optimum, Tensor]:
    """The top, which counts as converged only if it is a parabola every way, and its root."""
    rotated = _Rotated(target, start.u, axes)
    top = maximize(rotated, torch.zeros_like(start.u), jacobian=True, tolerance=1e-6, iterations=10)
    root, null = inverse_root(top.curvature)
    steps = top.u.unsqueeze(-1) + 3 * torch.cat([root, -root], 2)
    falls = top.value.unsqueeze(1) - rotated.log_density(steps)
    sound = ((falls > PARABOLA[0]) & (falls < PARABOLA[1])).all(1) & ~null.any(1)
    sound &= top.converged & (root.square().sum((1, 2)) < 1 / LEAST)
    u = rotated.place(top.u.unsqueeze(-1))[..., 0]
    return Optimum(u, top.value, start.curvature, sound), axes @ root
