"""How measurements depart from the curve: error bars, scatter, x errors and outliers."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.distributions import Beta, Distribution, HalfCauchy, HalfNormal, LogNormal, Normal

from steadfit import likelihoods
from steadfit.data import Data, anywhere
from steadfit.errors import InputError, require_choice
from steadfit.problem.observations import Observations
from steadfit.problem.scales import Scales, scales

ROUNDING = 1e-13
"""Without error bars, noise below this fraction of y is taken for rounding."""

STRAYS = 0.1
"""The share of the "offset" background that is uniform. Without it, a single wild point would
stretch the background, which could then not describe a parallel sequence."""


class Components(NamedTuple):
    """The pieces of each point's log likelihood, all (points, objects, draws)."""

    good: Tensor
    bad: Tensor | None
    x: Tensor | None
    """The density of the measured x, under a Gaussian population."""
    residual: Tensor
    extra: Tensor | None
    """The variance of a good point beyond its error bar."""


@dataclass(frozen=True)
class Noise:
    """The options that choose the likelihood, checked against the data."""

    scatter: bool = False
    outliers: str | None = None
    """None, "hogg", "uniform" or "offset"."""
    x_population: str | None = None
    """None without x errors."""

    @classmethod
    def checked(cls, data: Data, scatter: bool, outliers: bool | str, x_population: str) -> Self:
        if scatter not in (True, False):
            raise InputError(
                f"scatter must be True or False, not {scatter!r}. To fix its value, pass "
                f"scatter=True and priors={{'scatter': {scatter!r}}}."
            )
        if outliers not in (True, False):
            require_choice("outliers", outliers, ("hogg", "uniform", "offset"))
        require_choice("x_population", x_population, ("gaussian", "flat"))
        if outliers and data.cov is not None:
            raise InputError(
                "outliers cannot be fitted with a full cov: correlated points have no separate "
                "likelihoods to flag. Pass yerr in its place."
            )
        scatter = bool(scatter) or (data.yerr is None and data.cov is None)
        if (
            not scatter
            and data.has_limits
            and data.yerr is not None
            and anywhere((data.yerr == 0) & data.valid)
        ):
            raise InputError("A limit with no noise needs scatter=True, or a yerr on its row.")
        background = outliers if isinstance(outliers, str) else "hogg" if outliers else None
        has_xerr = data.xerr is not None and anywhere((data.xerr != 0) & data.valid)
        return cls(scatter, background, x_population if has_xerr else None)

    @property
    def names(self) -> tuple[str, ...]:
        return (
            ("scatter",) * self.scatter
            + ("outlier_fraction",) * (self.outliers is not None)
            + ("outlier_mean", "outlier_scale") * (self.outliers in ("hogg", "offset"))
            + ("x_mean", "x_scale") * (self.x_population == "gaussian")
        )

    @property
    def options(self) -> dict[str, Any]:
        """The keywords with which a call asks for this noise."""
        return {
            "scatter": self.scatter,
            "outliers": self.outliers or False,
            "x_population": self.x_population or "gaussian",
        }

    def default_priors(self, rows: Observations, size: Scales) -> dict[str, Distribution]:
        """Weak priors, scaled to the data."""
        priors: dict[str, Distribution] = {}
        if self.scatter:
            # Heavy-tailed, so that a poor model's misfit shows however large it is.
            priors["scatter"] = HalfCauchy(size.spread, validate_args=False)
        centre, spread = size.full_centre, size.full_spread
        if self.outliers:
            priors["outlier_fraction"] = Beta(1.0, 9.0, validate_args=False)
        if "outlier_mean" in self.names:
            # Wider than the data, or it would compete with the curve for clean points.
            middle, typical, doubt = (centre, 3 * spread, 0.6)
            if self.outliers == "offset":
                # About a curve, outliers may be spread far less than y itself is.
                middle, typical, doubt = (0 * centre, spread / 3, 1.5)
            priors["outlier_mean"] = Normal(middle, 2 * spread, validate_args=False)
            priors["outlier_scale"] = LogNormal(typical.log(), doubt, validate_args=False)
        if "x_mean" in self.names and rows.x is not None:
            x_centre, x_spread = rows.moments(rows.x, rows.x_variance)
            priors["x_mean"] = Normal(x_centre, 3 * x_spread, validate_args=False)
            priors["x_scale"] = HalfNormal(3 * x_spread, validate_args=False)
        return priors

    def prepare(self, rows: Observations) -> None:
        """Add to `rows` what depends on the data as a whole, before they are split up."""
        if rows.variance is None:
            # Measured without wild points, whose own rounding would swamp the real noise.
            size = scales(
                rows, None if rows.weight is None else rows.weight > 0, bool(self.outliers)
            )
            rows.floor = (ROUNDING * (size.centre.abs() + 2 * size.spread)).square().view(1, -1, 1)
        if self.outliers in ("uniform", "offset"):
            rows.log_uniform = _uniform_background(rows)

    def components(
        self, rows: Observations, mean: Tensor, slope: Tensor | None, values: dict[str, Tensor]
    ) -> Components:
        """From the curve and its slope at each point, and the nuisance `values`."""
        residual, log_x = rows.rotated(rows.y - mean), None
        extra = values["scatter"].square() if self.scatter else None
        if extra is not None and rows.floor is not None:
            extra = extra + rows.floor
        if slope is not None:
            residual, from_x, log_x = self._with_x_errors(rows, residual, slope, values)
            extra = from_x if extra is None else extra + from_x
        parts = Components(rows.terms(residual, extra), rows.log_uniform, log_x, residual, extra)
        if self.outliers not in ("hogg", "offset"):
            return parts
        bad = rows.terms(*self.background(rows, parts, values))
        if self.outliers == "offset":
            bad = likelihoods.mixture(bad, rows.log_uniform, STRAYS)  # type: ignore[arg-type]
        return parts._replace(bad=bad)

    def background(
        self, rows: Observations, parts: Components, values: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """An outlier's residual and extra variance, under a Gaussian background."""
        residual, extra = rows.y, values["outlier_scale"].square()
        if self.outliers == "offset":
            residual, extra = parts.residual, extra if parts.extra is None else extra + parts.extra
        return residual - values["outlier_mean"], extra

    def _with_x_errors(
        self, rows: Observations, residual: Tensor, slope: Tensor, values: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The residual and extra variance of y given the measured x, and the density of that x."""
        assert rows.x is not None and rows.x_variance is not None and rows.xy_covariance is not None
        coupling = rows.xy_covariance - slope * rows.x_variance  # Cov(residual, error in x)
        extra = -slope * (coupling + rows.xy_covariance)
        if self.x_population == "flat":
            return residual, extra, None
        # An x far from the population's mean was probably pushed there by its error (Kelly 2007).
        offset = rows.x - values["x_mean"]
        variance = rows.x_variance + values["x_scale"].square()
        gain = coupling / variance
        log_x = likelihoods.gaussian_residual(offset, variance)
        return residual - gain * offset, extra - gain * coupling, log_x


def summed(parts: Components, values: dict[str, Tensor]) -> Tensor:
    """Each point's log likelihood, with its flag summed out."""
    terms = parts.good
    if parts.bad is not None:
        terms = likelihoods.mixture(terms, parts.bad, values["outlier_fraction"])
    return terms if parts.x is None else terms + parts.x


def summed_total(rows: Observations, parts: Components, values: dict[str, Tensor]) -> Tensor:
    """The sum of `summed` over the points."""
    if parts.bad is None or rows.weight is not None:
        return rows.total(summed(parts, values))
    of_y = likelihoods.mixture_total(parts.good, parts.bad, values["outlier_fraction"])
    return of_y if parts.x is None else of_y + rows.total(parts.x)


def annealed(
    parts: Components, values: dict[str, Tensor], beta: Tensor | None
) -> tuple[Components, dict[str, Tensor]]:
    """The components tempered separately, with outliers let in gradually; none without a `beta`.

    Tempering the whole mixture would first favour calling every point an outlier, and from there
    nothing leads a curve back to precise data. This way the curve closes in on the data, and
    releases the points that stay far from it.
    """
    if beta is None or parts.bad is None:
        return parts._replace(bad=None), values
    log_x = None if parts.x is None else beta * parts.x
    parts = parts._replace(good=beta * parts.good, bad=beta * parts.bad, x=log_x)
    return parts, values | {"outlier_fraction": values["outlier_fraction"] * beta.sqrt()}


def _uniform_background(rows: Observations) -> Tensor:
    """Density 1/Δ over the range of the data; for a limit, the share of that range beyond it."""
    absent = torch.zeros_like(rows.y, dtype=torch.bool) if rows.weight is None else rows.weight == 0
    low = rows.y.masked_fill(absent, math.inf).amin(0)
    high = rows.y.masked_fill(absent, -math.inf).amax(0)
    width = torch.where(high > low, high - low, rows.moments(rows.y, rows.variance)[1][:, None])
    density = width.reciprocal().expand_as(rows.y)
    if rows.sign is not None:
        share = torch.where(rows.sign > 0, rows.y - low, high - rows.y) / width
        density = torch.where(rows.sign == 0, density, share.clamp(min=1e-300))
    return density.log()
