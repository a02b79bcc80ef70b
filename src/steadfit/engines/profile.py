"""Profile-likelihood intervals, for all objects, parameters and both sides at once."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from steadfit.engines.curvature import SATURATED, spread
from steadfit.engines.kinks import summit
from steadfit.engines.optimizer import NONLINEAR_STEP, Optimum, holding
from steadfit.engines.sharpening import sharpened
from steadfit.problem.target import IMPOSSIBLE, Target

ROUNDS = 60
EXPANSIONS = 24
"""A bound that so many doublings of the distance have not passed is infinite."""
PRECISION = 1e-5
"""In standard errors."""
JUMP = 1e-9
"""A bracket narrower than this fraction of its distance holds a jump, which is the bound."""
OVERSHOOT, LONGEST_GROWTH = 1.02, 4.0
"""An extrapolation aims just past the bound, so as to bracket it, but trusts no great leap."""
FAR_OUT = 30.0
"""From a logarithm beyond this, which may be an ordinary value in odd units, a search goes on."""


def profile_bounds(
    target: Target,
    start: Tensor,
    home: Tensor,
    rows: Sequence[int],
    folded: Sequence[bool],
    cycle: Tensor,
    sigmas: float,
) -> Tensor:
    """Where the density, maximised over the other numbers, has fallen by sigmas² / 2.

    Returns (objects, rows, 2) values of u[row], which are infinite where it never falls so far and
    NaN where the search failed. A `folded` number is an absolute value, and stops at zero.
    A number that repeats after its `cycle` (objects, rows) stops at half of one.
    `start` is the top, and `home` an ordinary point to climb from if that lies on a plateau.
    """
    start = start.clone()
    absolute = torch.tensor(rows)[torch.tensor(folded)]
    start[:, absolute] = start[:, absolute].abs()
    searches = _Searches.begun(
        target, start, home, torch.tensor(rows), torch.tensor(folded), cycle, sigmas
    )
    bounds = torch.full((len(start) * len(rows) * 2,), torch.nan)
    for attempt in range(ROUNDS):
        if not len(searches.place):
            break
        excess = searches.tried(target, sigmas)
        found, ended = searches.ended(excess, attempt)
        bounds[searches.place[ended]] = found[ended]
        searches = searches.take(~ended)
        searches.distance = searches.next_distance(sigmas, attempt).minimum(searches.reach)
    return bounds.view(len(start), len(rows), 2)


@dataclass
class _Searches:
    """One row for each bound that is still sought. Distances are from the top, along `side`."""

    place: Tensor
    owner: Tensor
    held: Tensor
    """A mask of the number that is profiled."""
    side: Tensor
    origin: Tensor
    peak: Tensor
    reach: Tensor
    limit: Tensor
    """The bound, if the density has not fallen far enough by `reach`."""
    lean: Tensor
    """How all the numbers follow the held one, by the curvature at the top."""
    loose: Tensor
    """Whether the top leaves some other number unconstrained."""
    home: Tensor
    anchor: Tensor
    """The best point at the distance `inner`."""
    distance: Tensor
    resolution: Tensor
    inner: Tensor
    outer: Tensor
    inner_excess: Tensor
    outer_excess: Tensor
    """The ends of the bracket, and by how many sigmas each is past the bound."""

    @classmethod
    def begun(
        cls,
        target: Target,
        start: Tensor,
        home: Tensor,
        rows: Tensor,
        folded: Tensor,
        cycle: Tensor,
        sigmas: float,
    ) -> Self:
        top = summit(target, start)
        root, loose = spread(target, top, roots=sharpened(target, top))
        place = torch.arange(len(start) * len(rows) * 2)
        owner, which, side = place // (2 * len(rows)), place // 2 % len(rows), place % 2 * 2 - 1.0
        row, stops_at_zero = rows[which], folded[which] & (side < 0)
        held = torch.arange(target.dim) == row.unsqueeze(1)
        column = (root @ root.mT)[owner, row]
        origin, variance = top.u[owner, row], column[place, row]
        # With no curvature to go by, a tenth of the value is as good a first step as any.
        distance = torch.where(variance > 0, sigmas * variance.sqrt(), origin.abs() / 10)
        distance = distance.masked_fill(distance == 0, 1.0)
        saturates = target.priors.nonlinear[row]
        distance = torch.where(saturates, distance.clamp(max=NONLINEAR_STEP), distance)
        end = SATURATED + 2 * FAR_OUT * (origin.abs() > FAR_OUT)
        reach = torch.where(saturates, (end - side * origin).clamp(min=1.0), torch.inf)
        half_cycle = cycle[owner, which] / 2
        reach = torch.where(stops_at_zero, origin.abs(), reach).minimum(half_cycle)
        return cls(
            place=place,
            owner=owner,
            held=held,
            side=side,
            origin=origin,
            peak=top.value[owner],
            reach=reach,
            limit=(origin + side * half_cycle).masked_fill(stops_at_zero, 0.0),
            lean=(column / variance.unsqueeze(1)).nan_to_num(0.0, 0.0, 0.0),
            loose=(loose[owner] & ~held).any(1),
            home=home[owner],
            anchor=top.u[owner],
            resolution=JUMP**1.5 * distance,
            distance=distance.minimum(reach),
            inner=torch.zeros_like(origin),
            outer=torch.full_like(origin, torch.inf),
            inner_excess=torch.full_like(origin, -sigmas),
            outer_excess=torch.full_like(origin, torch.inf),
        ).take(top.converged[owner])

    def take(self, chosen: Tensor) -> Self:
        return type(self)(*(getattr(self, each.name)[chosen] for each in fields(self)))

    @property
    def position(self) -> Tensor:
        return self.origin + self.side * self.distance

    def tried(self, target: Target, sigmas: float) -> Tensor:
        """Climb at each `distance`, narrow the brackets, and return the excess found there."""
        problems = _Holding(target.select(self.owner), self.held)
        found = _climbed(problems, self._start(problems))
        self._try_from_home(problems, found, sigmas)
        excess = (2 * (self.peak - found.value)).clamp(min=0).sqrt() - sigmas
        within = excess < 0
        self.anchor = torch.where(within.unsqueeze(1), found.u, self.anchor)
        self.inner = torch.where(within, self.distance, self.inner)
        self.outer = torch.where(within, self.outer, self.distance)
        self.inner_excess = torch.where(within, excess, self.inner_excess)
        self.outer_excess = torch.where(within, self.outer_excess, excess)
        return excess

    def _try_from_home(self, target: Target, found: Optimum, sigmas: float) -> None:
        """A number that has run away stays on its plateau, even once a better value appears."""
        outside = self.peak - found.value > (sigmas - PRECISION) ** 2 / 2
        if len(rows := (self.loose & outside).nonzero()[:, 0]):
            again = _climbed(target.select(rows), found.u.where(self.held, self.home)[rows])
            better = again.value > found.value[rows]
            found.store(rows[better], again.take(better))

    def _start(self, target: Target) -> Tensor:
        """The better start: with the other numbers moved as predicted, or left where they were."""
        moved = self.anchor + self.lean * (self.side * (self.distance - self.inner)).unsqueeze(1)
        position = self.position.unsqueeze(1)
        leaning, still = (torch.where(self.held, position, u) for u in (moved, self.anchor))
        values = target.log_density(torch.stack([leaning, still], 2), jacobian=False)
        return torch.where(values[:, :1] >= values[:, 1:], leaning, still)

    def ended(self, excess: Tensor, attempt: int) -> tuple[Tensor, Tensor]:
        """The bounds, and which of them are final."""
        narrow = self.outer - self.inner < JUMP * self.inner + self.resolution
        done = (excess.abs() < PRECISION) | narrow
        endless = self.outer.isinf() & ((self.distance >= self.reach) | (attempt >= EXPANSIONS))
        return torch.where(endless, self.limit, self.position), done | endless

    def next_distance(self, sigmas: float, attempt: int) -> Tensor:
        """Extrapolate until the bound is bracketed, then interpolate, bisecting now and then."""
        growth = OVERSHOOT * sigmas / (self.inner_excess + sigmas)
        grown = self.inner * growth.clamp(1.0 if attempt < 2 else 2.0, LONGEST_GROWTH)
        share = self.inner_excess / (self.inner_excess - self.outer_excess)
        if attempt % 3 == 2:
            # Interpolation creeps if one end is far past the bound, or the profile bends sharply.
            share = torch.where((share < 0.02) | (attempt > 4), 0.5, share)
        # Where the model is undefined, there is nothing to interpolate.
        share = share.masked_fill(self.outer_excess.square() > -IMPOSSIBLE / 2, 0.5)
        between = self.inner + (self.outer - self.inner) * share.clamp(min=1e-6)
        return torch.where(self.outer.isinf(), grown, between)


def _climbed(target: Target, start: Tensor) -> Optimum:
    return summit(target, start, tolerance=1e-8, iterations=50)


class _Holding(Target):
    """A target on which each start keeps its own `held` number where it is."""

    def __init__(self, target: Target, held: Tensor) -> None:
        self.target, self.held = target, held
        self.priors, self.objects, self.size = target.priors, target.objects, target.size
        self.may_have_kinks = target.may_have_kinks

    def select(self, objects: Tensor) -> Self:
        return type(self)(self.target.select(objects), self.held[objects])

    def log_density(self, u: Tensor, jacobian: bool = True) -> Tensor:
        return self.target.log_density(u, jacobian)

    def hessian(self, u: Tensor, jacobian: bool) -> tuple[Tensor, Tensor]:
        return holding(self.held, *self.target.hessian(u, jacobian))
