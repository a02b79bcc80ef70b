"""Where the optimiser starts."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from steadfit.data import as_tensor
from steadfit.data.units import require_unambiguous
from steadfit.engines.curvature import inverse_root
from steadfit.engines.optimizer import Optimum
from steadfit.errors import InputError
from steadfit.problem.build import Setup
from steadfit.problem.coordinates import standard_normal
from steadfit.problem.curves import FunctionCurve, LinearCurve
from steadfit.problem.objects import pick
from steadfit.problem.plain import PlainProblem
from steadfit.problem.priors import PriorSet, require_known
from steadfit.problem.problem import Problem
from steadfit.problem.signature import parameter_names

CANDIDATES = 256
TYPICAL_FRACTION, FRACTIONS = 0.2, (0.03, 0.48)
MOST_SHRINKAGE = 3.5
"""Scatter starts at up to this many e-folds below the residuals, which outliers inflate."""


class Starts:
    """A guess at each parameter, from the user, the priors or the data, and clouds about it."""

    def __init__(self, setup: Setup, start: Mapping[str, Any] | None) -> None:
        start = {} if start is None else start
        require_known("start", start, setup.names)
        self.setup = setup
        self.start = {name: self._checked(name, value) for name, value in start.items()}
        guesses = [self._guess(name).expand(setup.objects) for name in setup.curve.names]
        self.theta = torch.stack(guesses, 1).unsqueeze(-1)
        """(objects, curve parameters, 1), in the curve's own coordinates."""
        if not isinstance(setup.curve, FunctionCurve) and (self.start or setup.given):
            public = setup.curve.public(self.theta).clone()
            for row, name in enumerate(setup.curve.names):
                if name in self.start:
                    public[:, row, 0] = self.start[name]
            self.theta = setup.curve.internal(public)

    def select(self, only: Tensor) -> "Starts":
        """For one object of a catalogue, without any start that is missing or outside its prior."""
        setup = self.setup.select(only)

        def usable(name: str, value: Tensor) -> bool:
            prior = setup.given.get(name)
            u = value if prior is None else PriorSet({name: prior}).unconstrain(value.view(1, 1, 1))
            return bool(u.isfinite())

        start = {name: pick(value, only) for name, value in self.start.items()}
        return Starts(setup, {name: value for name, value in start.items() if usable(name, value)})

    def _checked(self, name: str, value: Any) -> Tensor:
        data = self.setup.data
        require_unambiguous(value, f"start[{name!r}]", data.x_unit, data.y_unit)
        value = as_tensor(value, f"start[{name!r}]", data.device)
        if value.shape not in {(), (1,), (self.setup.objects,)} or not value.isfinite().any():
            raise InputError(f"start[{name!r}] must be a finite number, or one for each object.")
        if isinstance(self.setup.given.get(name), Tensor):
            raise InputError(f"{name!r} is fixed by priors, so it cannot also have a start.")
        return value.reshape(-1)

    def _guess(self, name: str) -> Tensor:
        setup, curve = self.setup, self.setup.curve
        prior = setup.given.get(name)
        if isinstance(prior, Tensor):
            return prior.reshape(-1)
        if name in self.start and isinstance(curve, FunctionCurve):
            return self.start[name]
        if prior is not None:
            return self._from_prior(name, setup.objects, 63).median(1).values
        if isinstance(curve, FunctionCurve):
            return torch.tensor([parameter_names(setup.model, curve.names)[1].get(name, 1.0)])
        if isinstance(curve, LinearCurve):
            if name != curve.names[0]:
                return torch.zeros(1)
            return setup.rows.total(setup.rows.y)[:, 0] / setup.rows.count.clamp(min=1)
        centre, spread = setup.scales[:2]
        typical = {"temperature": 25.0, "beta": 1.8}.get(name, 0.0)
        return torch.hypot(centre, spread) if name == "amplitude" else torch.tensor([typical])

    def _from_prior(
        self, name: str, objects: int, count: int, block: Tensor | None = None
    ) -> Tensor:
        priors = PriorSet({name: self.setup.priors[name]})
        priors = priors if block is None else priors.select(block)
        return priors.constrain(priors.sample(objects, count))[:, 0]

    def trial(self) -> Tensor:
        """Parameters on which to try the model."""
        return self.theta * torch.tensor([1.0, 1.1, 0.7, 2.0]) + torch.tensor([0.0, 0.0, 0.1, 0.3])

    def first(self, problem: Problem) -> Tensor:
        """The first start (objects, dim) for the plain problem."""
        u = problem.priors.unconstrain(self.theta[:, problem.priors.free_rows])[..., 0]
        for name, column in zip(problem.priors.free, u.T, strict=True):
            if name in self.start and not column.isfinite().any():
                raise InputError(
                    f"start[{name!r}] lies outside the range of its prior, or on its edge."
                )
        return u

    def cloud(self, problem: Problem, block: Tensor, count: int = CANDIDATES) -> Tensor:
        """Other starts (objects, dim, count) for some objects of the plain problem."""
        rows = []
        for row, name in zip(problem.priors.free_rows, problem.priors.free, strict=True):
            if name in self.setup.priors and (name in self.setup.given or name != "amplitude"):
                rows.append(self._from_prior(name, len(block), count, block))
                continue
            reach = (torch.rand(1, count) * math.log(30)).exp() / 10
            guess = self.theta[block, row] * (reach * standard_normal(len(block), count)).exp()
            kept = torch.rand(len(block), count) < (0.9 if name in self.start else 0.25)
            rows.append(torch.where(kept, guess, self._plausible(problem, block, count)))
        return problem.priors.unconstrain(torch.stack(rows, 1))

    def _plausible(self, problem: Problem, block: Tensor, count: int) -> Tensor:
        """Values that a parameter could have: a position, a level, a width, a rate or a height."""
        x = self.setup.x if len(self.setup.x) == 1 else self.setup.x[block]
        x = x.reshape(len(x), problem.points, -1)[..., 0].expand(len(block), -1)
        y = problem.rows.y[..., 0].T.expand(len(block), -1)
        anywhere = torch.randint(problem.points, (count,))
        excess = y - y.median(1, keepdim=True).values
        # Half the positions are where y stands out, as it does at a line, a flare or a transit.
        striking = excess.abs().topk(min(16, problem.points)).indices
        striking = striking[:, torch.randint(striking.shape[1], (count,))]
        span = x.amax(1, keepdim=True) - x.amin(1, keepdim=True)
        width = span * problem.points ** -torch.rand(count)
        height, sign = excess.gather(1, striking), torch.where(torch.rand(count) < 0.3, -1.0, 1.0)
        options = torch.broadcast_tensors(
            x[:, anywhere], x.gather(1, striking), y[:, anywhere], width, sign * 3 / width,
            sign * height, height / span, sign * standard_normal(count).exp(),
        )  # fmt: skip
        choice = torch.randint(len(options), (1, len(block), count))
        return torch.stack(options).gather(0, choice)[0].nan_to_num(1.0, 1.0, 1.0)

    def with_noise(
        self,
        problem: Problem,
        simple: PlainProblem | None,
        found: Optimum,
        block: Tensor,
        count: int,
    ) -> Tensor:
        """Starts (objects, dim, count) for the whole problem, about the plain problem's optimum.

        The first is that optimum. The others are spread as widely as outliers could have moved it.
        """
        later = (torch.arange(count) > 0).double()
        rms = self._rms(problem, simple, found, block)
        u = found.u.unsqueeze(-1).expand(-1, -1, count)
        if simple is not None and count > 1:
            u = u + _displacements(simple, found, count) * later
        names = problem.priors.free[problem.curve_dim :]
        if not names:
            return u
        guesses = self._noise_guesses(problem, block, rms, later)
        for name in set(self.start) & set(guesses):
            chosen = self.start[name].expand(self.setup.objects)[block, None]
            guesses[name] = torch.where(later > 0, guesses[name], chosen)
        noise = torch.stack([guesses[name].expand(len(block), count) for name in names], 1)
        opened = problem.priors.unconstrain(torch.cat([torch.zeros_like(u), noise], 1))
        # A guess outside the range of a prior gives way to the middle of that range.
        return torch.cat([u, opened[:, problem.curve_dim :].nan_to_num(0.0, 0.0, 0.0)], 1)

    def _rms(
        self, problem: Problem, simple: PlainProblem | None, found: Optimum, block: Tensor
    ) -> Tensor:
        """Of the residuals from the plain fit, (objects, 1). It is never zero."""
        rows, u = problem.rows, found.u.unsqueeze(-1)
        theta = self.theta[block] if simple is None else simple.priors.constrain(u)
        squares = sum(
            part.rows.total((part.rows.y - part.curve_at(theta)[0]).square())
            for part in problem.split_up()
        )
        least = 1e-3 * rows.total_variance(None).amin(0) if rows.floor is None else rows.floor[0]
        return (squares / rows.count[:, None] + least).sqrt()

    def _noise_guesses(
        self, problem: Problem, block: Tensor, rms: Tensor, later: Tensor
    ) -> dict[str, Tensor]:
        """From the residuals' `rms`: central guesses where `later` is 0, varied ones where 1."""
        shrink = (-MOST_SHRINKAGE * torch.rand(2, len(later)) * later).exp()
        guesses = {"scatter": rms * shrink[0]}
        if problem.noise.outliers:
            centre, spread = (scale[block, None] for scale in self.setup.scales[2:])
            if problem.noise.outliers == "offset":
                centre, spread = 0 * centre, rms
            fraction = torch.empty_like(later).uniform_(*FRACTIONS)
            guesses |= {
                "outlier_fraction": torch.where(later > 0, fraction, TYPICAL_FRACTION),
                "outlier_mean": centre + spread * later * torch.randn_like(later),
                "outlier_scale": 1.5 * spread * shrink[1].sqrt(),
            }
        if problem.rows.x is not None:
            mean, width = problem.rows.moments(problem.rows.x, None)
            guesses |= {"x_mean": mean[:, None], "x_scale": width[:, None]}
        return guesses


def _displacements(simple: PlainProblem, found: Optimum, count: int) -> Tensor:
    """Steps of one standard error up to as far as the residuals reach, (objects, dim, count)."""
    points, u = simple.rows.count[:, None], found.u.unsqueeze(-1)
    misfit = 1.0 if simple.rows.variance is None else (simple.chi2(u) / points).clamp(min=1)
    reach = misfit**0.5 * (4 * points) ** (torch.rand(1, count) / 2)
    steps = inverse_root(found.curvature)[0] @ standard_normal(*found.u.shape, count)
    return steps.nan_to_num() * reach.unsqueeze(1)
