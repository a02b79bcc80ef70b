"""The result of least squares, an optimisation or resampling."""

import math
from dataclasses import dataclass, field
from itertools import compress
from typing import ClassVar

import torch
from torch import Tensor

from steadfit.errors import InputError, require_choice
from steadfit.estimation.profiles import profile_intervals
from steadfit.problem.build import setup
from steadfit.problem.priors import Prior
from steadfit.results.base import Result
from steadfit.results.intervals import ONE_SIGMA, Interval, critical, quantiles, tails
from steadfit.runtime import scoped

_INTERVALS = {
    "least_squares": ("curvature",),
    "optimize": ("profile", "curvature"),
    "bootstrap": ("percentile", "bca", "curvature"),
    "jackknife": ("curvature",),
}


@dataclass(kw_only=True, repr=False, eq=False)
class Estimate(Result):
    """A best fit with standard errors.

    A parameter that the data do not constrain has value NaN and error inf. One that sits on the
    edge of its range has error NaN. `interval` still gives the one-sided bound of either.
    """

    chi2: Tensor
    """Σ (residual / σ)², with -2 ln Φ for each limit. σ includes any fitted scatter."""
    dof: Tensor
    """The points used, less the parameters fitted. An estimated σ is not counted."""
    log_likelihood: Tensor
    aic: Tensor
    bic: Tensor
    samples: dict[str, Tensor] | None = None
    """The fit to each resample that was not degenerate."""
    priors: dict[str, Prior] = field(default_factory=dict)
    """As they were given, for profiling."""
    solution: Tensor | None = None
    """All parameters where the optimiser stopped, with the curve's in its own coordinates."""

    _COLUMNS: ClassVar = ("chi2", "dof", "p_value", "log_likelihood", "aic", "bic")

    @property
    def p_value(self) -> Tensor:
        """The chance of a larger χ². NaN with limits, outliers or fitted noise, which spoil it."""
        chance = torch.special.gammaincc(self.dof.double() / 2, self.chi2 / 2)
        spoilt = (self.dof <= 0) | ("scatter" in self.values or self.noise.outliers is not None)
        if self.data is None:
            limits = self.diagnostics["has_limits"]
        else:
            limits = self.data.has_limits and (self.data.upper | self.data.lower).any(-1)
        return chance.masked_fill(spoilt | limits, torch.nan)

    @property
    def unconstrained(self) -> tuple[str, ...]:
        """The parameters that the data do not constrain, for any object."""
        errors = torch.stack([error.flatten() for error in self.errors.values()])
        return tuple(compress(self.errors, errors.isinf().any(1).tolist()))

    def interval(self, level: float = ONE_SIGMA, method: str | None = None) -> dict[str, Interval]:
        """Each parameter's confidence interval, as (lower, upper).

        `method` is "curvature" (value ± a multiple of the error; Student's t where σ was
        estimated), "profile" (the default for `optimize`), or "percentile" (the default for
        `bootstrap`) and "bca".
        """
        method = _INTERVALS[self.method][0] if method is None else method
        require_choice(f"method, for {self.method},", method, _INTERVALS[self.method])
        tails(level)
        if method == "profile":
            return self._profiled(level)
        if method == "curvature":
            return self._symmetric(level)
        assert self.samples is not None
        ends = {
            name: self._bca(name, level) if method == "bca" else tails(level)
            for name in self.samples
        }
        return {name: Interval(*quantiles(self.samples[name], ends[name])) for name in ends}

    def _symmetric(self, level: float) -> dict[str, Interval]:
        assert self.predictor is not None
        dof = self.predictor.dof
        factor = critical(level, None if dof is None else dof.view(self.chi2.shape))
        values, errors = (torch.stack([*named.values()]) for named in (self.values, self.errors))
        ends = map(Interval, values - factor * errors, values + factor * errors)
        intervals = dict(zip(self.values, ends, strict=True))
        if self.method == "least_squares" and self.noise.scatter:
            from scipy.special import chdtri

            counts = self.dof.cpu().numpy()
            ratios = (torch.as_tensor(counts / chdtri(counts, tail)) for tail in tails(level))
            sigma = self.values["scatter"]
            intervals["scatter"] = Interval(*(sigma * ratio.to(sigma).sqrt() for ratio in ratios))
        return intervals

    def _bca(self, name: str, level: float) -> list[float]:
        """The percentiles that correct for bias and skew (Efron 1987)."""
        assert self.samples is not None
        draws, value = self.samples[name], self.values[name]
        below = ((draws < value).double() + (draws <= value)).mean() / 2
        bias = torch.special.ndtri(below.clamp(0.5 / len(draws), 1 - 0.5 / len(draws)))
        shifted = bias + draws.new_tensor([-1.0, 1.0]) * critical(level)
        stretch = (1 - self.diagnostics["acceleration"][name] * shifted).clamp(min=1e-9)
        return torch.special.ndtr(bias + shifted / stretch).tolist()

    def _profiled(self, level: float) -> dict[str, Interval]:
        assert self.predictor is not None and self.solution is not None
        if self.data is None:
            raise InputError(
                'Profiling needs the data, which stayed on the cluster. Use method="curvature", '
                "or fit the objects of interest, data[a:b], again."
            )
        if self.model is None:
            raise InputError("Profiling needs the model: pass it as sf.load(path, model=...).")
        curve, sigmas = self.predictor.curve, float(critical(level))
        with scoped(self.data.device, seed=0):
            options = self.noise.options
            whole = setup(self.model, self.data, self.priors, **options, mentioned=curve.names)
            theta = torch.atleast_2d(self.solution).unsqueeze(-1)
            bounds = profile_intervals(whole, curve, theta, sigmas)
        shape = (*self.chi2.shape, 2)
        return {name: Interval(*bounds[name].view(shape).unbind(-1)) for name in self.values}

    def _cell(self, name: str) -> str:
        value, error = float(self.values[name]), float(self.errors[name])
        if math.isinf(error):
            return "not constrained by the data"
        if math.isnan(error) and not math.isnan(value):
            return f"{round(value, 8) if name == 'outlier_fraction' else value:.4g} (at its bound)"
        return super()._cell(name)

    def _figures(self) -> list[str]:
        figures = []
        if not self.p_value.isnan():
            chi2, dof, chance = float(self.chi2), int(self.dof), float(self.p_value)
            figures.append(f"χ² {chi2:.2f} for {dof} degrees of freedom (p = {chance:.2g})")
        peak, aic, bic = map(float, (self.log_likelihood, self.aic, self.bic))
        figures.append(f"ln L {peak:.2f}, AIC {aic:.2f}, BIC {bic:.2f}; by {self.method}")
        if self.samples is not None:
            total, lost = self.diagnostics["resamples"], self.diagnostics["degenerate"]
            figures.append(f"{total:,} resamples, of which {lost:,} were degenerate and left out")
        if self.status != "ok":
            figures.append(f"Status: {self.status}. interval() gives what bounds there are.")
        if self.unconstrained and set(self.unconstrained) - set(self.noise.names):
            figures.append("If the fit has missed a feature of the data, pass start= near it.")
        return figures


def criteria(log_likelihood: Tensor, parameters: int, points: Tensor) -> dict[str, Tensor]:
    """The `log_likelihood`, `aic` and `bic` of a fit."""
    return {
        "log_likelihood": log_likelihood,
        "aic": 2 * parameters - 2 * log_likelihood,
        "bic": parameters * points.log() - 2 * log_likelihood,
    }
