"""`bootstrap` and `jackknife`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from steadfit.api.least_squares import closed_form_obstacle, linear_estimate, linear_form
from steadfit.api.optimization import optimized
from steadfit.data import Data
from steadfit.engines import linear
from steadfit.engines.linear_refits import LinearRefits
from steadfit.engines.refits import Refits
from steadfit.errors import ConvergenceError, InputError
from steadfit.problem.build import Setup, require_data, setup
from steadfit.problem.centring import with_open_phases
from steadfit.problem.curves import jacobian
from steadfit.problem.target import CHUNK_ELEMENTS
from steadfit.results.estimate import Estimate
from steadfit.results.posterior import by_name, covariance
from steadfit.results.prediction import Predictor
from steadfit.runtime import resolve_seed, scoped, whole_number

MAX_RESAMPLES = 10**7
MAX_JACKKNIFE_POINTS = 20_000
"""Where each point needs an optimisation of its own, the work grows as the square of the points."""
WELL_CONDITIONED = 1e-3
"""With pivots above this fraction of each error, a covariance has lost at most six digits."""


def bootstrap(
    model: Any,
    data: Data,
    *,
    resamples: int = 2000,
    seed: int | None = None,
    start: Mapping[str, Any] | None = None,
    priors: Mapping[str, Any] | None = None,
    scatter: bool = False,
    outliers: bool | str = False,
    x_population: str = "gaussian",
) -> Estimate:
    """The fit to all the data, with errors from refitting the points drawn with replacement.

    `interval` gives percentiles, or BCa intervals with `method="bca"`. Resamples that do not
    determine the curve are left out, and counted in `diagnostics["degenerate"]`. Correlated points
    cannot be drawn one by one, so with `cov` new data are simulated from the fit and `cov`.

    The other arguments are those of `optimize`. The errors say how far the estimate moves with the
    data, so under a tight prior they are smaller than the posterior's.

    >>> import steadfit as sf
    >>> line = sf.bootstrap(sf.models.line, sf.datasets.hogg2010(), resamples=20_000, seed=0)
    >>> f"{line.errors['slope']:.1f}"
    '0.6'
    """
    resamples, seed = whole_number("resamples", resamples, 2, MAX_RESAMPLES), resolve_seed(seed)
    with scoped(require_data(data).device, seed):
        best, refits = _fitted(model, data, start, priors, scatter, outliers, x_population)
        if data.cov is not None:
            drawn, acceleration = refits.simulated(resamples), torch.zeros(len(best.values))
        else:
            drawn = refits.resampled(resamples)
            acceleration = _acceleration(_public(best, _sound(refits.influenced())))
        result, theta = _summarised(best, "bootstrap", drawn, 1.0)
        result.predictor = replace(_predictor(best), root=None, draws=theta[None], dof=None)
        result.diagnostics |= {"seed": seed, "acceleration": by_name([*best.values], acceleration)}
        return result


def jackknife(
    model: Any,
    data: Data,
    *,
    start: Mapping[str, Any] | None = None,
    priors: Mapping[str, Any] | None = None,
    scatter: bool = False,
    outliers: bool | str = False,
    x_population: str = "gaussian",
) -> Estimate:
    """The fit to all the data, with errors from leaving out each point in turn.

    The variance is (N - 1)/N · Σ (θ_i - mean θ)². If the fit fails without some point, the errors
    are infinite. The other arguments are those of `optimize`.

    >>> import steadfit as sf
    >>> f"{sf.jackknife(sf.models.line, sf.datasets.hogg2010()).errors['slope']:.3f}"
    '0.874'
    """
    if require_data(data).cov is not None:
        raise InputError(
            "The jackknife needs independent points, and cov correlates them. sf.bootstrap "
            "simulates from cov instead."
        )
    with scoped(data.device, seed=0):
        best, refits = _fitted(model, data, start, priors, scatter, outliers, x_population)
        points = refits.points
        if isinstance(refits, Refits) and points > MAX_JACKKNIFE_POINTS:
            raise InputError(
                f"The jackknife of a nonlinear fit takes up to {MAX_JACKKNIFE_POINTS:,} points, "
                f"and data has {points:,}. Use sf.bootstrap."
            )
        inflation = (points - 1) ** 2 / points
        result, theta = _summarised(best, "jackknife", refits.leaving_one_out(), inflation)
        if isinstance(refits, Refits) and refits.problem.periodic:
            theta = _straightened(_predictor(best), refits.problem.inputs[0], theta)
        root, dof = inflation**0.5 * _covariance_root(theta), torch.tensor([points - 1.0])
        if result.diagnostics["degenerate"]:
            # The fit rests on one point alone, so the spread of the other refits is no error bar.
            result.cov, result.status = torch.full_like(result.cov, torch.inf), "unconstrained"
            result.errors = by_name([*best.values], result.cov[0])
            root = torch.full_like(root, torch.nan)
        result.predictor = replace(_predictor(best), root=root[None], dof=dof)
        return result


def _fitted(
    model: Any,
    data: Data,
    start: Mapping[str, Any] | None,
    priors: Mapping[str, Any] | None,
    scatter: bool,
    outliers: bool | str,
    x_population: str,
) -> tuple[Estimate, LinearRefits | Refits]:
    """The fit to all the data, and the quickest way to repeat it."""
    if data.is_catalogue:
        raise InputError("Resampling takes one object. Pass data[k] for object k of a catalogue.")
    noise, points = (scatter, outliers, x_population), int(data.valid.count_nonzero())
    if start is None and not priors:
        whole = setup(model, data, priors, *noise, orthonormal=False)
        system = linear_form(whole) if _is_least_squares(whole) else None
        if system is not None and (fit := linear.solve(system)) is not None:
            refits = LinearRefits(system, fit, points, whole.noise.scatter)
            return linear_estimate(whole, fit), refits
    named = start if isinstance(start, Mapping) else ()
    best, problem, u = optimized(setup(model, data, priors, *noise, mentioned=named), start)
    if lost := [name for name in best.unconstrained if name in problem.curve.names]:
        raise InputError(
            f"The data do not constrain {', '.join(lost)}, so resampling cannot either."
        )
    return best, Refits(*with_open_phases(problem, u), points, ~best.cov.diagonal().isfinite())


def _is_least_squares(whole: Setup) -> bool:
    """Whether the noise is Gaussian, and either given in full or one σ for all the points."""
    estimated = ("scatter",) if whole.rows.variance is None else ()
    return whole.noise.names == estimated and not closed_form_obstacle(whole)


def _summarised(
    best: Estimate, method: str, refits: Tensor, inflation: float
) -> tuple[Estimate, Tensor]:
    """`best` with its errors from the refits, and the curve's parameters in the sound ones."""
    kept = _sound(refits)
    total, used = refits.shape[1], kept.shape[1]
    if used < max(total / 2, 2):
        raise ConvergenceError(
            f"{total - used:,} of {total:,} resamples do not determine the parameters, so the "
            "rest would understate the errors. Use sf.fit for so few points."
        )
    samples, names = _public(best, kept), [*best.values]
    cov = inflation * covariance(samples)
    unconstrained = {name: best.errors[name] for name in best.unconstrained}
    result = replace(
        best,
        method=method,
        errors=by_name(names, cov.diagonal().sqrt()) | unconstrained,
        cov=cov,
        samples=by_name(names, samples.T),
        diagnostics={"resamples": total, "degenerate": total - used},
    )
    return result, kept[: len(_predictor(best).curve.names)]


def _predictor(best: Estimate) -> Predictor:
    assert best.predictor is not None
    return best.predictor


def _sound(refits: Tensor) -> Tensor:
    return refits if refits.sum().isfinite() else refits[:, refits.isfinite().all(0)]


def _public(best: Estimate, refits: Tensor) -> Tensor:
    """The free parameters as the user knows them."""
    curve = _predictor(best).curve
    values = curve.public(refits[None, : len(curve.names)])[0]
    if best.noise.names:
        values = torch.cat([values, refits[len(curve.names) :]])
    names = curve.names + best.noise.names
    return values[[names.index(name) for name in best.values]] if best.fixed else values


def _acceleration(left_out: Tensor) -> Tensor:
    """A sixth of the skewness of the points' influence, for BCa intervals (Efron 1987)."""
    influence = left_out.mean(1, keepdim=True) - left_out
    influence /= influence.norm(dim=1, keepdim=True)
    return influence.pow_(3).sum(1).nan_to_num() / 6


def _straightened(best: Predictor, x: Tensor, theta: Tensor) -> Tensor:
    """The steps along the tangents at the best fit that come nearest to the refits' curves.

    A linearised band needs those, where a phase at x = 0 is far from linear in the period.
    """
    with torch.enable_grad():
        leaf = best.theta.clone().requires_grad_()
        mean = best.curve.evaluate(x, leaf)
    slopes = jacobian(mean, leaf)[:, 0] * (theta != theta[:, :1]).any(1)
    sizes = slopes.norm(dim=0).clamp(min=1e-300)
    inverse = torch.linalg.pinv(slopes / sizes, rtol=1e-13) / sizes.unsqueeze(1)
    step = max(CHUNK_ELEMENTS // (len(mean) * best.curve.size), 1)
    changes = (best.curve.evaluate(x, some[None]) - mean for some in theta.split(step, 1))
    return torch.cat([inverse @ change[:, 0] for change in changes], 1)


def _covariance_root(theta: Tensor) -> Tensor:
    """By Cholesky where that is accurate, and else by QR, which is several times slower."""
    cov = covariance(theta)
    root, failed = torch.linalg.cholesky_ex(cov)
    if not failed and (root.diagonal() > WELL_CONDITIONED * cov.diagonal().sqrt()).all():
        return root
    centred = theta - theta.mean(1, keepdim=True)
    return torch.linalg.qr(centred.T, mode="r").R.T / (theta.shape[1] - 1) ** 0.5
