"""`optimize`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from steadfit.api.assembly import Statuses, estimate, too_few
from steadfit.api.cluster import on_cluster
from steadfit.data import Data
from steadfit.data.chunked import ChunkedCatalogue
from steadfit.engines.sharpening import sharpened
from steadfit.errors import ConvergenceError, InputError
from steadfit.estimation.search import Found, search
from steadfit.estimation.starts import Starts
from steadfit.estimation.uncertainty import solution
from steadfit.problem.build import Setup, require_data, setup
from steadfit.problem.curves import FunctionCurve
from steadfit.problem.pointwise import CURVED, too_curved
from steadfit.problem.problem import Problem
from steadfit.problem.quadrature import phase_at_zero
from steadfit.results.estimate import Estimate, criteria
from steadfit.results.prediction import Predictor
from steadfit.runtime import scoped

NO_OPTIMUM = (
    "No start reached an optimum. Pass start={...} nearer the answer, bound a parameter that runs "
    "away with a prior, or use sf.fit, which needs no optimum."
)


def optimize(
    model: Any,
    data: Data | ChunkedCatalogue,
    *,
    start: Mapping[str, Any] | None = None,
    priors: Mapping[str, Any] | None = None,
    scatter: bool = False,
    outliers: bool | str = False,
    x_population: str = "gaussian",
) -> Estimate:
    """Maximum likelihood or, for the parameters that have `priors`, the MAP.

    Errors come from the curvature at the optimum, and `interval` profiles the likelihood. `start`
    gives first guesses by name. Unless they lead to a fit that leaves nothing but noise, other
    starts are tried too, and the best optimum is kept. The other arguments are those of `fit`, but
    no parameter needs a prior and none has one by default.

    Raises:
        ConvergenceError: No start reached an optimum. In a catalogue, `status` says so instead.

    >>> import steadfit as sf
    >>> best = sf.optimize(sf.models.line, sf.datasets.hogg2010(), outliers=True)
    >>> f"{best.values['slope']:.5f}, ln L {best.log_likelihood:.4f}"
    '2.25882, ln L -105.1744'
    """
    if isinstance(data, ChunkedCatalogue):
        noise = {"scatter": scatter, "outliers": outliers, "x_population": x_population}
        return on_cluster(optimize, model, data, start=start, priors=priors, **noise)
    with scoped(require_data(data).device, seed=0):
        named = start if isinstance(start, Mapping) else ()
        whole = setup(model, data, priors, scatter, outliers, x_population, mentioned=named)
        return optimized(whole, start)[0]


def optimized(whole: Setup, start: Mapping[str, Any] | None) -> tuple[Estimate, Problem, Tensor]:
    """The estimate, with the problem and the point (objects, dim) that it came from."""
    starts = Starts(whole, start)
    problem = whole.flat(starts.trial())
    if isinstance(problem.curve, FunctionCurve):
        problem.curve.function.require_gradient("optimize")
        problem.curve.function.warn_if_slow()
    statuses = Statuses(whole.data)
    needed = tuple(name for name in _fitted_to_y(problem) if name not in whole.given)
    shortage = InputError(too_few(int(statuses.points[0]), needed))
    statuses.refuse(statuses.points < len(needed), "too few points", shortage)
    centring = whole.centring(phases_too=False)
    problem = centring.applied(problem)
    found = search(problem, starts)
    found = found._replace(roots=sharpened(problem, found.optimum))
    u = found.optimum.u
    statuses.refuse(~found.optimum.converged, "not converged", ConvergenceError(NO_OPTIMUM))
    if centring.pairs:
        beyond = centring.out_of_reach(problem.priors.constrain(u.unsqueeze(-1)))
        error = phase_at_zero(*(whole.names[row] for row in centring.rows))
        statuses.refuse(beyond, "not converged", error)
    statuses.refuse(too_curved(problem, whole.x, u.unsqueeze(-1)), "too curved", InputError(CURVED))
    return _estimate_at(whole, problem, found, statuses), problem, u


def _fitted_to_y(problem: Problem) -> list[str]:
    population = {"x_mean", "x_scale"} & set(problem.noise.names)
    return [name for name in problem.priors.free if name not in population]


def _estimate_at(whole: Setup, problem: Problem, found: Found, statuses: Statuses) -> Estimate:
    best, u = solution(problem, found), found.optimum.u.unsqueeze(-1)
    count = len(problem.curve.names)
    statuses.mark(best.at_bound, "at bound")
    statuses.mark(best.unconstrained, "unconstrained")
    points, blocks = statuses.points.double(), torch.arange(problem.objects)
    log_likelihood = found.optimum.value - problem.log_prior(u, jacobian=False)[:, 0]
    figures = criteria(log_likelihood, problem.dim, points)
    figures["chi2"] = torch.cat([some.chi2(u[at])[:, 0] for at, some in problem.blocks(blocks)])
    fitted = _fitted_to_y(problem)
    dof = points - len(fitted) + ("scatter" in fitted and problem.noise.scatter)
    probability = None
    if problem.noise.outliers:
        pieces = [some.outlier_probability(u[at]) for at, some in problem.blocks(blocks)]
        probability = whole.per_point(statuses.blanked(torch.cat(pieces)))
    if problem.curve is not whole.curve:
        # A result holds the user's own function, in its own parameters.
        slopes = problem.curve.public_slopes(best.theta[:, :count])
        best = best._replace(theta=problem.public(best.theta), curve_root=slopes @ best.curve_root)
    predictor = Predictor(
        curve=whole.curve,
        theta=statuses.blanked(best.theta[:, :count]),
        root=best.curve_root,
        scatter=best.theta[:, count] if problem.noise.scatter else None,
    )
    return estimate(
        whole,
        statuses,
        problem.priors.free,
        best.values,
        best.cov,
        figures,
        dof,
        method="optimize",
        predictor=predictor,
        outlier_probability=probability,
        priors=whole.given,
        solution=statuses.shaped(best.theta[..., 0]),
    )
