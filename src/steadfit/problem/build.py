"""From what a user passes to a checked `Problem`."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Normal

from steadfit import models
from steadfit.data import Data, anywhere
from steadfit.data.chunked import ChunkedCatalogue
from steadfit.data.units import require_unambiguous
from steadfit.errors import InputError, NoDataError
from steadfit.problem.centring import Centring
from steadfit.problem.coordinates import Block, Flat, Folded, Fraction, Positive
from steadfit.problem.curves import PRIOR_WIDTH, Curve, FunctionCurve, LinearCurve, ScaledCurve
from steadfit.problem.cycles import Phase, phases, uniform_ranges
from steadfit.problem.function import ModelFunction
from steadfit.problem.noise import Noise
from steadfit.problem.objects import first_finite, pick, pick_prior
from steadfit.problem.observations import Observations, filled, observe
from steadfit.problem.priors import Prior, PriorSet, checked_priors, require_priors
from steadfit.problem.probing import examine
from steadfit.problem.problem import Problem, curve_inputs
from steadfit.problem.quadrature import Quadrature, distances, quadratures
from steadfit.problem.scales import Scales, central_x, scales
from steadfit.problem.signature import model_name, parameter_names, shared_constants
from steadfit.problem.signed import PartlySigned
from steadfit.problem.spectral import to_microns
from steadfit.problem.supports import bounds, true_support

MAX_PARAMETERS = 1000
RAGGED_OBJECTS = 64


def require_data(data: Any) -> Data:
    if not isinstance(data, Data):
        chunked = isinstance(data, ChunkedCatalogue)
        hint = " This call takes one object: pass data[k]." * chunked
        raise InputError(f"data must be sf.Data(x, y, yerr), not {type(data).__name__}.{hint}")
    if not anywhere(data.valid):
        raise NoDataError("data has no valid point: every row has a missing value.")
    return data


@dataclass
class Setup:
    """A model and data with checked options. Make it inside `runtime.scoped`."""

    model: Any
    data: Data
    noise: Noise
    given: dict[str, Prior]
    """The user's own priors and fixed values."""
    rows: Observations
    x: Tensor
    kept: Tensor | None
    curve: Curve = None  # type: ignore[assignment]
    phases: dict[int, Phase] = field(default_factory=dict)
    pairs: tuple[Quadrature, ...] = ()
    """Both are known once the model has been probed."""

    @property
    def objects(self) -> int:
        return self.rows.y.shape[1]

    @property
    def names(self) -> tuple[str, ...]:
        return self.curve.names + self.noise.names

    @property
    def present(self) -> Tensor | None:
        """Which of the kept points (points, objects, 1) are valid; None for all."""
        if self.rows.weight is None:
            return None
        return torch.atleast_2d(self.data.valid)[:, self.kept].T.unsqueeze(-1)

    @cached_property
    def scales(self) -> Scales:
        return scales(self.rows, self.present, bool(self.noise.outliers))

    @cached_property
    def priors(self) -> dict[str, Prior]:
        """The given priors, completed by the defaults. A user's own parameters have none."""
        centre, spread = self.scales[:2]
        defaults = self.curve.default_priors(centre, spread)
        if self.model is models.power_law and (negative := self._negative()).any():
            width = PRIOR_WIDTH * torch.hypot(centre, spread)
            signed = Normal(0 * centre, width)
            defaults["amplitude"] = signed if negative.all() else PartlySigned(width, negative)
        defaults |= self.noise.default_priors(self.rows, self.scales)
        priors = defaults | self.given
        return {name: priors[name] for name in self.names if name in priors}

    def _negative(self) -> Tensor:
        """For each object, whether y is below zero by more than its errors allow."""
        rows = self.rows
        sigma = self.scales.spread[:, None] if rows.variance is None else rows.variance.sqrt()
        present = rows.y if self.present is None else rows.y.where(self.present, -math.inf)
        highest = present.amax(0).nan_to_num(neginf=0.0)
        score = rows.total(rows.y / sigma.clamp(min=1e-140))[:, 0]
        return (score < -5 * rows.count.sqrt()) | (highest[:, 0] < 0)

    def bayesian(self) -> Problem:
        """The problem with a proper prior on every parameter."""
        require_priors(self.names, self.priors)
        priors = PriorSet(self.priors)
        trial = priors.constrain(priors.sample(self.objects, 8))
        return self._problem(priors, self.probe(trial))

    def flat(self, trial: Tensor) -> Problem:
        """The problem with only the given priors. `trial` holds parameters to try the model on."""
        pointwise = self.probe(trial)
        return self._problem(PriorSet(self.flat_priors), pointwise)

    @cached_property
    def flat_priors(self) -> dict[str, Prior | Block]:
        """A phase whose prior is a whole turn has none, since the ends of that are no walls."""
        priors = {name: self.given.get(name, self._flat_block(name)) for name in self.names}
        return priors | {self.names[row]: Flat() for row in self.phases}

    def _flat_block(self, name: str) -> Block:
        if name in self.curve.names:
            positive = name == "temperature" and isinstance(self.curve, ScaledCurve)
            return Positive() if positive else Flat()
        if name == "outlier_fraction":
            return Fraction()
        if name.endswith("_mean"):
            return Flat()
        variance = self.rows.variance
        has_noise = name == "x_scale" or (variance is not None and bool(variance.all()))
        return Folded() if has_noise else Positive()

    def _problem(self, priors: PriorSet, pointwise: bool) -> Problem:
        rows, x = self.rows, self.x
        if rows.x is not None and not pointwise:
            raise InputError(
                f"xerr needs the slope of model {model_name(self.model)} at each point, but its "
                "value at one x depends on the other x."
            )
        inputs = curve_inputs(self.curve, x, rows)
        problem = Problem(self.curve, self.noise, priors, rows, inputs, self.objects, pointwise)
        # A linear model with normal priors is log-concave, limits or not.
        normal = all(isinstance(prior, Tensor | Normal) for prior in self.given.values())
        rivalry = self.noise.outliers or rows.x is not None or (self.noise.scatter and self.given)
        problem.unimodal = isinstance(self.curve, LinearCurve) and normal and not rivalry
        return problem

    def probe(self, trial: Tensor) -> bool:
        """Try a user's function on `trial` parameters, and say whether it is pointwise."""
        if not isinstance(self.curve, FunctionCurve):
            return True
        function, x = self.curve.function, self.x[0]
        values = trial[:, : len(self.curve.names)]
        values = values[int(first_finite(values))]
        examine(function, x, values)
        if function.pointwise and self.present is not None:
            # The model may be NaN where y is missing, and need not be run there.
            self.rows, self.x, self.kept = _observed(self.data, self.noise, every_x=False)
        if self.rows.x is not None and function.pointwise and self.objects == 1:
            self._require_slopes(values)
        if not function.pointwise and self.data.x_per_object and self.present is not None:
            self._require_no_padding(values)
        if function.periodic:
            self._find_phases(values[None, :, :1])
        return function.pointwise

    def _find_phases(self, theta: Tensor) -> None:
        """On the object whose x lie furthest from zero, and so most need them centred."""
        arguments = self.curve, self.x[distances(self.x).argmax().view(1)], theta
        self.phases = phases(*arguments, uniform_ranges(self.curve, self.given))
        self.pairs = quadratures(*arguments, self.given)

    def centring(self, phases_too: bool) -> Centring:
        """A climb follows a winding phase well enough, but a sampler does not."""
        chosen = {row: p for row, p in self.phases.items() if phases_too and p.needs_centring}
        return Centring(chosen, self.pairs)

    def _require_no_padding(self, values: Tensor) -> None:
        """Refuse a model that would take in what stands for an object's missing x."""
        given = self.data.x[:, self.kept]
        gaps = ~given.isfinite().reshape(*given.shape[:2], -1).all(2)
        ragged = (gaps.any(1) & ~gaps.all(1)).nonzero()[:, 0]
        some = ragged[:: len(ragged) // RAGGED_OBJECTS + 1]
        if not len(some):
            return
        other = filled(given[some].flip(1), ~gaps[some].flip(1)).flip(1)
        theta = values[None, :, -1:].expand(len(some), -1, -1)
        one, two = (self.curve.evaluate(x, theta)[..., 0].T for x in (self.x[some], other))
        for row in (~one.isclose(two, 1e-9, 0.0, True) & ~gaps[some]).nonzero()[:1, 0]:
            raise InputError(
                f"model {model_name(self.model)} takes something from all of x, such as its mean, "
                f"and object {int(some[row])} lacks some x. Make that number a parameter and fix "
                "it for each object in priors, or fit each data[k] alone."
            )

    def _require_slopes(self, values: Tensor) -> None:
        """Refuse an x with an error at the very end of where the model is defined."""
        for end in (self.x.argmin(1), self.x.argmax(1)):
            x = self.x[:, end]
            near = torch.cat([x, *curve_inputs(self.curve, x, self.rows.subset(end))[:2]], 1)
            finite = self.curve.evaluate(near, values.unsqueeze(0)).isfinite()
            if (finite[0] & ~finite.all(0)).double().mean() >= 0.5:
                raise InputError(
                    f"xerr needs the slope of model {model_name(self.model)} at x = "
                    f"{float(x):g}, but the model is undefined just beside it. Leave "
                    "that point out, or give it no xerr."
                )

    def select(self, objects: Tensor) -> "Setup":
        """The same fit for some objects of a catalogue."""
        return replace(
            self,
            data=self.data[objects],
            given={name: pick_prior(prior, objects) for name, prior in self.given.items()},
            rows=self.rows.select(objects),
            x=pick(self.x, objects),
            curve=self.curve.select(objects),
        )

    def exposing(self, name: str) -> "Setup":
        """The same fit, in coordinates of which one is the parameter `name` itself."""
        if isinstance(self.curve, FunctionCurve):
            return self
        return replace(self, curve=self.fitted_curve(self.curve.names, {*self.given, name}))

    def fitted_curve(self, names: tuple[str, ...], given: Collection[str] | None) -> Curve:
        """The model in coordinates for these data; merely centred if `given` is None."""
        model, x = self.model, self.x
        if isinstance(model, models.LinearModel):
            if given is None:
                return LinearCurve.centred(model, x, self.present)
            central = central_x(x, self.present)
            return LinearCurve.centred(model, x, central).orthonormal(x, central, given)
        if not models.built_in_name(model):
            function = ModelFunction(model, names, shared_constants(self.given, names))
            return FunctionCurve(names=names, function=function)
        curve = ScaledCurve(names=names, model=model, pivot=None)
        if model is models.modified_blackbody:
            curve.x_factor, curve.x_power = to_microns(self.data)
        if "amplitude" not in (given or ()):
            rows = self.rows.weighted(None if self.present is None else self.present.double())
            logs = curve.inputs(x).log().T.unsqueeze(-1)
            curve.pivot = rows.moments(logs, None)[0].exp().unsqueeze(1)
        return curve

    def per_point(self, values: Tensor) -> Tensor:
        """Values (objects, kept points) in the shape of the input, with NaN for missing points."""
        valid = torch.atleast_2d(self.data.valid)
        if self.kept is not None:
            values = torch.zeros(valid.shape).index_copy(1, self.kept, values)
        return values.masked_fill(~valid, torch.nan).view(self.data.y.shape)


def setup(
    model: Any,
    data: Data,
    priors: Mapping[str, Any] | None = None,
    scatter: bool = False,
    outliers: bool | str = False,
    x_population: str = "gaussian",
    mentioned: Any = (),
    orthonormal: bool = True,
) -> Setup:
    """Check a call's arguments. Parameters `mentioned` are fitted even if they have a default.

    Without priors, a linear model need not be made `orthonormal`, which takes a pass over the data.
    """
    noise = Noise.checked(data, scatter, outliers, x_population)
    rows, x, kept = _observed(data, noise, every_x=not models.built_in_name(model))
    named = [*(priors if isinstance(priors, Mapping) else ()), *mentioned]
    names = curve_names(model, x, named)
    for name in set(names) & set(noise.names):
        raise InputError(f"model {model_name(model)} has a parameter {name!r}, which is taken.")
    given = checked_priors(priors, names + noise.names, data.device, rows.y.shape[1])
    for name in given:
        require_unambiguous((priors or {})[name], f"priors[{name!r}]", data.x_unit, data.y_unit)
    _require_ranges(given, noise)
    whole = Setup(model, data, noise, given, rows, x, kept)
    whole.curve = whole.fitted_curve(names, given if orthonormal else None)
    return whole


def _observed(
    data: Data, noise: Noise, every_x: bool
) -> tuple[Observations, Tensor, Tensor | None]:
    rows, x, kept = observe(data, noise.scatter, every_x)
    noise.prepare(rows)
    return rows, x, kept


def curve_names(model: Any, x: Tensor, mentioned: Any = ()) -> tuple[str, ...]:
    if model is models.polynomial:
        raise InputError("sf.models.polynomial needs its degree, as in polynomial(2).")
    if isinstance(model, models.LinearModel):
        names = model.names(1 if x.ndim == 2 else x.shape[2])
    else:
        names = parameter_names(model, mentioned)[0]
    if len(names) > MAX_PARAMETERS:
        raise InputError(
            f"The model has {len(names):,} parameters; the limit is {MAX_PARAMETERS:,}."
        )
    return names


def _require_ranges(given: dict[str, Prior], noise: Noise) -> None:
    """A width's prior must be positive, and a fraction's must lie between 0 and 1."""
    for name in set(given) & set(noise.names) - {"outlier_mean", "x_mean"}:
        prior, top = given[name], 1.0 if name == "outlier_fraction" else math.inf
        low, high = (prior, prior) if isinstance(prior, Tensor) else bounds(true_support(prior))
        if (low < 0).any() or (high > top).any():
            allowed = "between 0 and 1, as Beta is" if top == 1 else "positive, as HalfNormal is"
            raise InputError(f"priors[{name!r}] must be {allowed}.")
