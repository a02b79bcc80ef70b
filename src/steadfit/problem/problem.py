"""One fit's model, data and priors, as a `Target`."""

import copy
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from steadfit import likelihoods
from steadfit.problem import consensus, features, newton, phases, placement, slopes, stranded
from steadfit.problem.curves import Curve, FunctionCurve, LinearCurve
from steadfit.problem.noise import Components, Noise, annealed, summed, summed_total
from steadfit.problem.objects import pick
from steadfit.problem.observations import Observations
from steadfit.problem.priors import PriorSet
from steadfit.problem.target import Climb, Draw, Target
from steadfit.problem.triangular import sufficient

PART_ELEMENTS = 2**17
PACE_POINTS = 1024
LADDER_GROWTH = 4
WIDE_LINEAR, WIDE_CURVE = 4, 10
"""From so many parameters on, the curvature is taken from the Jacobian."""
UNEXPLAINED = 0.7
"""Scatter above this fraction of the spread of y means that the curve explains under half."""
SLOPE_STEP = 0.01
"""The slope is taken across this fraction of the x error, either side of x."""


def curve_inputs(curve: Curve, x: Tensor, rows: Observations) -> tuple[Tensor, ...]:
    """The curve's inputs at x. With x errors: at either side of x, then 1 / their separation."""
    if rows.x_variance is None:
        return (curve.inputs(x),)
    step = SLOPE_STEP * rows.x_variance[..., 0].T.sqrt()
    left, right = x - step, x + step
    return curve.inputs(left), curve.inputs(right), (1 / (right - left)).nan_to_num(posinf=0.0)


def curve_at(curve: Curve, inputs: Sequence[Tensor], theta: Tensor) -> tuple[Tensor, Tensor | None]:
    """The curve at the points and, if they have x errors, its slope."""
    if len(inputs) == 1:
        return curve.evaluate(inputs[0], theta), None
    left, right = (curve.evaluate(side, theta) for side in inputs[:2])
    return (left + right) / 2, (right - left) * inputs[2].T.unsqueeze(-1)


@dataclass
class Problem(Target):
    """`problem.build` makes one. Its parameters are the curve's, then those of the noise."""

    curve: Curve
    noise: Noise
    priors: PriorSet
    rows: Observations
    inputs: tuple[Tensor, ...]
    """From `curve_inputs`."""
    objects: int = 1
    pointwise: bool = True
    """Whether the curve at one x depends on that x alone, so that the points can be split up."""
    unimodal: bool = False
    is_bridge: bool = False
    beta: Tensor | None = None
    """How far a bridge has `annealed` the mixture."""
    _parts: Sequence["Problem"] | None = field(default=None, repr=False)

    @property
    def points(self) -> int:
        return len(self.rows.y)

    @property
    def size(self) -> int:  # type: ignore[override]
        return max(self.points * self.curve.size, self.dim)

    @property
    def cost(self) -> float:  # type: ignore[override]
        points = sum(part.points for part in self.parts())
        each = 1.0 + len(self.noise.names) + (self.rows.sign is not None) * 4
        if self.rows.correlated and points == self.points:
            each += points / 30
        if isinstance(self.curve, FunctionCurve):
            return points * each + self.curve.function.cost(points)
        return points * (each + len(self.curve.names) / 30) + 4 * self.dim

    @property
    def differentiable(self) -> bool:  # type: ignore[override]
        return not isinstance(self.curve, FunctionCurve) or self.curve.function.differentiable

    @property
    def may_have_kinks(self) -> bool:  # type: ignore[override]
        return isinstance(self.curve, FunctionCurve) or not self.priors.smooth

    @property
    def placeable(self) -> bool:  # type: ignore[override]
        return self.objects == 1 and features.applies(self) and not self.periodic

    @property
    def curve_dim(self) -> int:
        """How many of the unconstrained numbers, which come first, belong to the curve."""
        return bisect_left(self.priors.free_rows, len(self.curve.names))

    @property
    def periodic(self) -> list[int]:  # type: ignore[override]
        names = self.curve.function.periodic if isinstance(self.curve, FunctionCurve) else ()
        return [row for row, name in enumerate(self.priors.free) if name in names]

    def split(self, u: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The curve's parameters as one tensor, and those of the noise by name."""
        theta = self.priors.constrain(u)
        if not self.noise.names:
            return theta, {}
        theta, rest = theta.split([len(self.curve.names), len(self.noise.names)], 1)
        return theta, dict(zip(self.noise.names, rest.unbind(1), strict=True))

    def public(self, theta: Tensor) -> Tensor:
        """All the parameters as the user knows them, from `priors.constrain(u)`."""
        count = len(self.curve.names)
        return torch.cat([self.curve.public(theta[:, :count]), theta[:, count:]], 1)

    def reported(self, u: Tensor) -> Tensor:
        values = self.public(self.priors.constrain(u))
        return values if self.dim == values.shape[1] else values[:, self.priors.free_rows]

    @property
    def vanishing(self) -> int | None:  # type: ignore[override]
        fitted = self.noise.scatter and "scatter" in self.priors.free
        return self.curve_dim if fitted and self.rows.variance is not None else None

    def smoothed(self, u: Tensor) -> Tensor:
        if (row := self.vanishing) is None:
            return u
        variance = self.split(u)[1]["scatter"].square() + self.rows.typical_variance
        return torch.cat([u[:, :row], variance.log().unsqueeze(1), u[:, row + 1 :]], 1)

    def curve_at(self, theta: Tensor) -> tuple[Tensor, Tensor | None]:
        return curve_at(self.curve, self.inputs, theta)

    def components(self, theta: Tensor, values: dict[str, Tensor]) -> Components:
        return self.noise.components(self.rows, *self.curve_at(theta), values)

    def terms(self, u: Tensor) -> Tensor:
        """Each point's log likelihood, (points, objects, draws)."""
        return summed(*self._mixture(u))

    def _mixture(self, u: Tensor) -> tuple[Components, dict[str, Tensor]]:
        theta, values = self.split(u)
        parts = self.components(theta, values)
        return annealed(parts, values, self.beta) if self.is_bridge else (parts, values)

    def log_likelihood(self, u: Tensor) -> Tensor:
        return summed_total(self.rows, *self._mixture(u))

    def first_order_likelihood(self, u: Tensor) -> Tensor:
        without_outliers = self.is_bridge and self.beta is None
        if without_outliers or len(self.inputs) > 1 or not slopes.applies(self.noise, self.rows):
            return self.log_likelihood(u)
        theta, values = self.split(u)
        mean = self.curve_at(theta)[0]
        return slopes.Total.apply(self.noise, self.rows, self.beta, mean, *values.values())

    def hessian(self, u: Tensor, jacobian: bool) -> tuple[Tensor, Tensor]:
        linear = isinstance(self.curve, LinearCurve) and all(self.priors.affine[: self.curve_dim])
        if (
            linear
            and self._has_weights
            and self.curve_dim >= (1 if self.noise.outliers else WIDE_LINEAR)
        ):
            return newton.gauss_newton(self, u, jacobian)
        return super().hessian(u, jacobian)

    def rough_hessian(self, u: Tensor, jacobian: bool) -> tuple[Tensor, Tensor]:
        wide = self.curve_dim >= WIDE_CURVE
        return self.scouting_hessian(u, jacobian) if wide else self.hessian(u, jacobian)

    def scouting_hessian(self, u: Tensor, jacobian: bool) -> tuple[Tensor, Tensor]:
        if self._has_weights and self.curve_dim:
            return newton.gauss_newton(self, u, jacobian)
        return self.hessian(u, jacobian)

    @property
    def _has_weights(self) -> bool:
        """Whether each point's likelihood depends on the curve only through its value there."""
        return len(self.inputs) == 1 and (self.reducible or not self.rows.correlated)

    def outlier_probability(self, u: Tensor) -> Tensor:
        """Each point's probability of being an outlier, averaged over the draws."""
        totals = []
        for part in self.parts():
            total = torch.zeros(part.points, len(u))
            for chunk in part.chunks(u):
                theta, values = part.split(u[..., chunk])
                good, bad = part.components(theta, values)[:2]
                assert bad is not None
                fraction = values["outlier_fraction"]
                total += likelihoods.outlier_probability(good, bad, fraction).sum(2)
            totals.append(total)
        return torch.cat(totals).T / u.shape[2]

    def outlier_count(self, u: Tensor) -> Tensor:
        """The expected number of outliers of each object."""
        return self.rows.total(self.outlier_probability(u).T.unsqueeze(-1))[:, 0]

    def chi2(self, u: Tensor) -> Tensor:
        """Σ (residual / σ)² over the detections, and -2 ln Φ for each limit; (objects, draws)."""
        total = torch.zeros_like(u[:, 0])
        for part in self.parts():
            rows, pieces = part.rows, part.components(*part.split(u))
            total += 2 * rows.total(rows.highest_terms(pieces.extra) - pieces.good)
        return total

    def remote_mode(self, centre: Tensor, width: Tensor) -> tuple[Tensor, Tensor] | None:
        return phases.all_outliers(self.noise, self.rows, self.priors, centre, width)

    @property
    def has_rivals(self) -> bool:  # type: ignore[override]
        return self.noise.outliers is not None and "scatter" in self.priors.free

    def contested(self, u: Tensor) -> Tensor:
        if not consensus.applies(self):
            return super().contested(u)
        arena = self.thinned(consensus.POINTS)
        trials = torch.cat([u, consensus.consensus(arena, u[..., 0])], 2)
        heights = arena.log_density(trials, jacobian=False)
        # A rival gains about dim / 2 merely by being fitted to these very points.
        return heights[:, 1:].amax(1) > heights[:, 0] + self.dim

    def rivals(self, u: Tensor) -> Tensor:
        groups = (
            [phases.tighter_fits(self.noise, self.rows, self.priors, u)] if self.has_rivals else []
        )
        if consensus.applies(self):
            fits = consensus.consensus(self.thinned(consensus.POINTS), u[..., 0])
            groups.append(fits[:, :, None, torch.arange(u.shape[2]) % consensus.FITS])
        return torch.cat(groups, 2)

    def rescued(self, u: Tensor) -> Tensor | None:
        return stranded.rescued(self, u)

    def unexplained(self, u: Tensor, plainly: bool = False) -> Tensor:
        return (
            features.present(self, u, plainly) if features.applies(self) else super().unexplained(u)
        )

    def placements(
        self, u: Tensor, draw: Draw, climb: Climb, however_faint: bool
    ) -> tuple[Target, Tensor] | None:
        if not features.applies(self):
            return None
        return placement.placements(self, u, draw, climb, however_faint)

    def local(self, u: Tensor) -> Tensor:
        return placement.local(self, u)

    def focused(self, u: Tensor) -> Target:
        return placement.focused(self, u) if features.applies(self) else self

    def pace(self, u: Tensor, step: Tensor) -> Tensor:
        arena = self.thinned(PACE_POINTS)
        here, there = (arena.curve_at(arena.split(at)[0])[0].nan_to_num() for at in (u, u + step))
        spread = (here - here.mean(2, keepdim=True)).square().sum(0).mean(1, keepdim=True)
        return ((there - here).square().sum(0) / spread).sqrt()

    def suspect(self, u: Tensor) -> Tensor:
        if self.noise.outliers:
            return (self.outlier_count(u) > self.rows.count / 2) | self.contested(u)
        if isinstance(self.curve, LinearCurve):
            return super().suspect(u)
        if not self.noise.scatter:
            return self.poor_fit(u)
        # Fitted scatter absorbs any misfit, so ask instead whether the curve explains much.
        spread = self.rows.moments(self.rows.y, None)[1]
        return self.split(u)[1]["scatter"][:, 0] > UNEXPLAINED * spread

    def poor_fit(self, u: Tensor) -> Tensor:
        """Whether χ² at u (objects, dim, 1) is far beyond what the error bars allow."""
        count = self.rows.count
        return self.chi2(u)[:, 0] > count + 5 * (2 * count).sqrt() + 5

    def changed(self, rows: Observations, inputs: Sequence[Tensor] | None = None) -> Self:
        """The same model and priors with other rows."""
        other = copy.copy(self)
        other.rows, other.inputs, other._parts = rows, tuple(inputs or self.inputs), None
        return other

    def annealed(self, beta: Tensor | None) -> Self | None:
        if not self.noise.outliers:
            return None
        bridge = self.changed(self.rows)
        bridge.is_bridge, bridge.beta = True, beta
        return bridge

    def select(self, objects: Tensor) -> Self:
        if self.objects == 1:
            return self
        chosen = self.changed(self.rows.select(objects), [pick(t, objects) for t in self.inputs])
        chosen.curve, chosen.priors = self.curve.select(objects), self.priors.select(objects)
        chosen.objects = len(objects)
        return chosen

    def subset(self, points: Tensor | slice) -> Self:
        return self.changed(self.rows.subset(points), [t[:, points] for t in self.inputs])

    @property
    def reducible(self) -> bool:
        """Whether the likelihood depends on the data only through a few sums."""
        rows = self.rows
        plain = rows.sign is None and rows.minus is None and rows.weight is None
        one_error = rows.variance is None or len(rows.variance) == 1
        one_noise = not self.noise.names or (self.noise.names == ("scatter",) and one_error)
        small = self.points <= 2 * len(self.curve.names) + 16
        linear = isinstance(self.curve, LinearCurve) and len(self.inputs) == 1
        return linear and plain and one_noise and self.objects == 1 and not small

    @property
    def separable(self) -> bool:
        return self.pointwise and not self.rows.correlated

    def parts(self) -> Sequence["Problem"]:
        if self._parts is None:
            if self.reducible:
                rows, design = sufficient(self.rows, self.inputs[0])
                self._parts = [self.changed(rows, [design])]
            elif len(pieces := self.split_up()) > 1:
                self._parts = pieces
            else:
                # Not stored: a problem that held itself would wait for the garbage collector.
                return (self,)
        return self._parts

    def split_up(self) -> Sequence["Problem"]:
        """The points in consecutive runs that stay in the cache, if they can be taken apart."""
        if not (self.separable and self.size > PART_ELEMENTS and self.rows.y.is_cpu):
            return (self,)
        step = max(PART_ELEMENTS * self.points // self.size, 1)
        return [self.subset(slice(start, start + step)) for start in range(0, self.points, step)]

    def thinned(self, count: int) -> Self:
        """One point at random from each of `count` runs; itself if that would save little."""
        if self.reducible or not self.separable or self.points < 2 * count:
            return self
        edges = torch.arange(count + 1) * self.points // count
        return self.subset(edges[:-1] + (torch.rand(count) * edges.diff()).long())

    @property
    def first_rung(self) -> int:
        """The fewest points that give a fair idea of the fit."""
        return max(256, 20 * self.dim)

    def sketch(self) -> "Problem | None":
        count = max(128, 16 * self.dim)
        subset = self.thinned(count) if self.objects == 1 and self.points >= 3 * count else self
        return None if subset is self else subset

    def ladder(self) -> Sequence["Problem"]:
        count, rungs = self.first_rung, [self]
        if self.points < LADDER_GROWTH * count:
            return ()
        while 2 * LADDER_GROWTH * count <= self.points:
            count *= LADDER_GROWTH
        # From the top down, so that each rung holds the points of those below.
        while count >= self.first_rung and (rung := rungs[-1].thinned(count)) is not rungs[-1]:
            rungs.append(rung)
            count //= LADDER_GROWTH
        return rungs[:0:-1]
