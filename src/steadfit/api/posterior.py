"""`fit` and `pyro_model`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from steadfit.api.assembly import Statuses, described
from steadfit.api.catalogue import sample_catalogue, sample_one
from steadfit.api.cluster import on_cluster
from steadfit.data import Data
from steadfit.data.chunked import ChunkedCatalogue
from steadfit.engines import sampling
from steadfit.engines.draws import Draws
from steadfit.errors import InputError, require_choice
from steadfit.problem.build import Setup, require_data, setup
from steadfit.problem.curves import FunctionCurve
from steadfit.problem.cycles import Phase
from steadfit.problem.pointwise import CURVED, too_curved
from steadfit.problem.problem import Problem
from steadfit.problem.supports import bounds, true_support
from steadfit.results.posterior import Posterior, by_name, summarise, unwrapped
from steadfit.results.prediction import Predictor
from steadfit.runtime import resolve_device, resolve_seed, scoped, whole_number

METHODS = ("auto", "reweight", "hmc", "nuts")
MAX_STORED = 10**9
"""The most numbers that a result's samples may hold: 8 GB."""


def fit(
    model: Any,
    data: Data | ChunkedCatalogue,
    *,
    priors: Mapping[str, Any] | None = None,
    scatter: bool = False,
    outliers: bool | str = False,
    x_population: str = "gaussian",
    method: str = "auto",
    draws: int | None = None,
    seed: int | None = None,
    device: str | torch.device | None = None,
) -> Posterior:
    """The posterior, the evidence and each point's probability of being an outlier.

    Args:
        model: One of `sf.models`, or a torch function `f(x, a, b, ...)` of one set of parameters.
        data: One table, or a catalogue of independent objects.
        priors: A torch or Pyro distribution for each parameter, or a number that fixes it. Built-in
            models and the noise's parameters have weak defaults, scaled to the data.
        scatter: Fit noise beyond the error bars. It is always fitted when there are none.
        outliers: True for Hogg's Gaussian background, "uniform" for a flat one over the range of y,
            or "offset" for one that follows the curve with a shift and a wider spread (and is one
            tenth uniform, for stray points).
        x_population: With x errors, whether the true x are "gaussian" or "flat". Flat biases a
            slope low when scatter is fitted.
        method: "reweight" needs no gradient. "hmc" runs many chains at once. "nuts" is Pyro's own
            sampler, and slow. "auto" reweights, and turns to HMC if the diagnostics fail.
        draws: How many samples to return. By default from 2,000 to 100,000, the more the cheaper
            each is; 1,000 for a catalogue's objects and for "nuts".
        seed: Makes the result repeatable on one machine. `diagnostics` has the one used.
        device: Where to compute and leave the result; by default, where the data are.

    Raises:
        InputError: The arguments cannot be used.
        ConvergenceError: No method's diagnostics passed. In a catalogue, that object's `status`
            says so instead.

    >>> import steadfit as sf
    >>> post = sf.fit(sf.models.line, sf.datasets.hogg2010(), outliers=True, seed=0)
    >>> f"{post.values['slope']:.1f} ± {post.errors['slope']:.1f}"
    '2.3 ± 0.1'
    >>> (post.flags.nonzero().flatten() + 1).tolist()
    [2, 3, 4]
    """
    require_choice("method", method, METHODS)
    if isinstance(data, ChunkedCatalogue):
        noise = {"scatter": scatter, "outliers": outliers, "x_population": x_population}
        return on_cluster(
            fit,
            model,
            data,
            priors=priors,
            method=method,
            draws=draws,
            seed=seed,
            device=device,
            **noise,
        )
    data = require_data(data) if device is None else require_data(data).to(resolve_device(device))
    seed = resolve_seed(seed)
    with scoped(data.device, seed):
        whole = setup(model, data, priors, scatter, outliers, x_population)
        problem = whole.bayesian()
        if isinstance(problem.curve, FunctionCurve):
            if method in ("hmc", "nuts"):
                problem.curve.function.require_gradient(f"method={method!r}")
            problem.curve.function.warn_if_slow()
        if draws is not None:
            draws = whole_number("draws", draws, 10, MAX_STORED // (problem.objects * problem.dim))
        statuses, centring = Statuses(data), whole.centring(phases_too=True)
        if data.is_catalogue:
            result = sample_catalogue(problem, whole.priors, centring, method, draws, statuses)
        else:
            result = sample_one(problem, whole.priors, centring, method, draws)
        return _posterior(whole, problem, result, statuses, seed)


def _posterior(
    whole: Setup, problem: Problem, result: Draws, statuses: Statuses, seed: int
) -> Posterior:
    objects, _, draws = result.u.shape
    _require_resolved(problem, result.u)
    names, count = problem.priors.free, len(problem.curve.names)
    peak, probability = torch.zeros(objects, problem.dim, 1), torch.zeros(objects, problem.points)
    theta = torch.empty(objects, count + problem.noise.scatter, draws)
    every = -(-draws // _flagging_draws(problem, narrow=result.emulator is not None))
    # A block at a time, and in place, since a catalogue's draws may fill much of the memory.
    samples = result.u
    for block, some in problem.blocks(torch.arange(objects), 16):
        rows = slice(int(block[0]), int(block[-1]) + 1)
        u = result.u[rows]
        peak[rows] = sampling.peak(result.emulator or some, u, result.best[rows]).unsqueeze(-1)
        if problem.noise.outliers:
            probability[rows] = some.outlier_probability(u[..., ::every])
        theta[rows] = some.priors.constrain(u)[:, : theta.shape[1]]
        samples[rows] = some.reported(u)
    statuses.refuse(too_curved(problem, whole.x, peak), "too curved", InputError(CURVED))
    theta[statuses.failed] = samples[statuses.failed] = torch.nan
    flagged = whole.per_point(statuses.blanked(probability)) if problem.noise.outliers else None
    predictor = Predictor(
        curve=problem.curve,
        theta=statuses.blanked(problem.priors.constrain(peak)[:, :count]),
        draws=theta[:, :count],
        scatter=theta[:, count] if problem.noise.scatter else None,
        median=True,
    )
    diagnostics = {
        k: statuses.shaped(v) if isinstance(v, Tensor) else v for k, v in result.diagnostics.items()
    }
    circular = {whole.names[row]: phase for row, phase in whole.phases.items() if phase.is_one_turn}
    if circular:
        diagnostics["turns"] = {name: abs(phase.step) for name, phase in circular.items()}
    return Posterior(
        **described(whole, statuses),
        **_summary(names, samples if statuses.catalogue else samples[0], circular),
        method=result.diagnostics["method"],
        map=by_name(names, statuses.shaped(problem.reported(peak)[..., 0])),
        ess=statuses.shaped(result.ess),
        log_evidence=statuses.shaped(result.log_evidence),
        log_evidence_error=statuses.shaped(result.log_evidence_error),
        outlier_probability=flagged,
        diagnostics=diagnostics | {"seed": seed},
        predictor=predictor,
        support=_support(whole),
    )


def _summary(names: tuple[str, ...], draws: Tensor, circular: dict[str, Phase]) -> dict[str, Any]:
    """The samples stay within their priors, but a phase is summarised on the circle."""
    if not circular:
        return summarise(names, draws)
    joined = draws.clone()
    for name, phase in circular.items():
        row = names.index(name)
        joined[..., row, :] = unwrapped(draws[..., row, :], abs(phase.step), phase.low)
    return summarise(names, joined) | {"samples": by_name(names, draws.mT)}


def _flagging_draws(problem: Problem, narrow: bool) -> int:
    """How many draws to average the outlier probabilities over.

    Across a posterior narrow enough to emulate they hardly vary, and the less the more points.
    """
    budget, fewest = (1e7, 64) if narrow else (2e8, 400)
    each = min(budget / problem.objects, 1e7)
    return int(min(max(each / problem.cost, fewest), 8192))


def _support(whole: Setup) -> dict[str, dict[str, Tensor]]:
    priors = {name: prior for name, prior in whole.given.items() if not isinstance(prior, Tensor)}
    ends = {name: [end.squeeze() for end in bounds(true_support(p))] for name, p in priors.items()}
    return {
        name: {"lower": low, "upper": high}
        for name, (low, high) in ends.items()
        if low.isfinite().any() or high.isfinite().any()
    }


def _require_resolved(problem: Problem, u: Tensor) -> None:
    """A range some 1e13 times wider than the posterior leaves float64 no digits for it."""
    coarse = problem.priors.nonlinear & (u[..., :1000].std(2) < 1e-13).any(0)
    for row in coarse.nonzero().flatten().tolist():
        raise InputError(
            f"The prior on {problem.priors.free[row]!r} is too wide for float64. Narrow it."
        )


def pyro_model(
    model: Any,
    data: Data,
    *,
    priors: Mapping[str, Any] | None = None,
    scatter: bool = False,
    outliers: bool | str = False,
    x_population: str = "gaussian",
) -> Callable[[], None]:
    """The problem that `fit` solves, as a Pyro model that takes no arguments.

    It has a site for each free parameter and, with `outliers`, a site `q` that Pyro enumerates: one
    flag for each valid point, 1 for a good one.

    >>> import pyro, steadfit as sf
    >>> model = sf.pyro_model(sf.models.line, sf.datasets.hogg2010(), outliers="uniform")
    >>> pyro.poutine.trace(model).get_trace().stochastic_nodes
    ['slope', 'intercept', 'outlier_fraction', 'points', 'q']
    """
    from steadfit.problem.pyro_model import as_pyro_model

    if require_data(data).is_catalogue:
        raise InputError("pyro_model takes one object. Pass data[k] for object k of a catalogue.")
    with scoped(data.device, seed=0):
        whole = setup(model, data, priors, scatter, outliers, x_population)
        problem = whole.bayesian()
        if isinstance(problem.curve, FunctionCurve):
            function = problem.curve.function
            function.require_gradient("pyro_model")
            # A sampler may run the model under vmap, which allows no look at its values.
            function.guard = "never" if function.guard == "never" else "always"
        defaulted = tuple(name for name in problem.curve.names if name not in whole.given)
        return as_pyro_model(problem, whole.priors, defaulted)
