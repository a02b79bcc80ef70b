"""`reweight`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from steadfit.api.batches import Batched, LogLikelihood
from steadfit.data import as_tensor
from steadfit.engines import weights
from steadfit.engines.importance import weighted_pool
from steadfit.engines.pool import Pool
from steadfit.engines.tempering import Path, Population, temper
from steadfit.errors import ConvergenceError, InputError
from steadfit.estimation.profiles import LARGEST_LOGARITHM
from steadfit.problem.priors import PriorSet, checked_priors, require_priors
from steadfit.problem.target import IMPOSSIBLE, FunctionTarget
from steadfit.results.reweighted import Reweighted
from steadfit.runtime import scoped

LEAST_SHARE = 0.05
"""Weights have collapsed if less than this fraction of the draws is effective..."""
AMPLE = 1000
"""...unless that is still this many."""
EVEN_SHARE = 0.95
"""Weights so nearly equal can have any Pareto k, and do no harm."""
FINITE_VARIANCE = 0.5
"""Past this Pareto k the ESS and the errors are too hopeful, so draws that can be moved are."""
FEWEST_PARTICLES, MOST_PARTICLES = 1024, 4096
"""Enough to fit a proposal to; more would only cost calls of the likelihood."""
FEWEST_EFFECTIVE = 2000
"""Moved draws are worth at least so many, and else half as many again as were given."""


def reweight(
    samples: Mapping[str, Any],
    log_fast: LogLikelihood,
    log_full: LogLikelihood,
    *,
    priors: Mapping[str, Any] | None = None,
    check: bool = True,
    seed: int | None = None,
) -> Reweighted:
    """Move draws from the posterior of a cheap likelihood to that of a costly one.

    Args:
        samples: Equally weighted draws under `log_fast`, by name, along the first axis.
        log_fast: From such a dict to the log *likelihood* of each draw, without the prior. It is
            called on batches of draws: up to 1,024, or 16,384 if it is small and in torch.
        log_full: The same for the costly likelihood.
        priors: The prior that both share. With it, draws whose weights collapse are moved by
            tempering; each parameter must then be one number.
        check: Without `priors`, False returns collapsed weights instead of raising an error.
        seed: For the moves.

    >>> import torch
    >>> draws = {"mean": torch.special.ndtri(torch.linspace(0.0005, 0.9995, 1000))}
    >>> fast, full = (lambda s: -s["mean"] ** 2 / 2), (lambda s: -((s["mean"] - 0.5) ** 2))
    >>> round(float(reweight(draws, fast, full).mean()["mean"]), 2)
    0.5
    """
    draws = _checked_samples(samples)
    first = next(iter(draws.values()))
    fast, full = Batched(log_fast, "log_fast"), Batched(log_full, "log_full")
    with scoped(first.device, seed):
        prior_set = None if priors is None else _prior_set(priors, draws)
        log_weights = _log_ratio(draws, fast, full)
        result, count = _result(draws, log_weights), len(first)
        ess, k = result.ess, result.pareto_k
        result.diagnostics = {"one_step_ess": ess, "one_step_pareto_k": k}
        enough = ess >= min(LEAST_SHARE * count, AMPLE)
        most = min(weights.k_threshold(count), 1.0 if prior_set is None else FINITE_VARIANCE)
        sound = enough and (k < most or ess > EVEN_SHARE * count)
        if sound or (prior_set is None and not check):
            if not result.log_evidence_ratio > -torch.inf:
                raise InputError("log_full is -inf for every draw, so none has any weight.")
            return result
        if prior_set is None:
            raise ConvergenceError(
                f"The weights have collapsed: {float(ess):.1f} of {len(first):,} draws are "
                f"effective, and the Pareto k is {float(k):.2f}. Pass priors= so that the draws "
                "can be moved, or check=False to see the weights as they are."
            )
        return replace(_moved(draws, prior_set, fast, full), diagnostics=result.diagnostics)


def _checked_samples(samples: Mapping[str, Any]) -> dict[str, Tensor]:
    if not isinstance(samples, Mapping) or not samples:
        raise InputError("samples must be a dict of draws, such as a Posterior's .samples.")
    device = next((v.device for v in samples.values() if isinstance(v, Tensor)), None)
    draws = {
        k: as_tensor(v, f"samples[{k!r}]", device, copy=True).detach() for k, v in samples.items()
    }
    lengths = {name: len(value) if value.ndim else 0 for name, value in draws.items()}
    if len(set(lengths.values())) > 1 or min(lengths.values()) < 2:
        raise InputError(f"samples must hold equally many draws of each parameter, not {lengths}.")
    for name, value in draws.items():
        if not value.sum().isfinite() and (bad := ~value.isfinite()).any():
            row = int(bad.nonzero()[0, 0])
            raise InputError(f"samples[{name!r}] is not finite at index {row}.")
    return draws


def _log_ratio(draws: dict[str, Tensor], fast: Batched, full: Batched) -> Tensor:
    cheap, costly = fast(draws), full(draws)
    ratio = costly - cheap
    if not ratio.sum().isfinite():
        for name, bad in (("log_fast", ~cheap.isfinite()), ("log_full", ~(costly < torch.inf))):
            if bad.any():
                row = int(bad.nonzero()[0])
                raise InputError(f"{name} is NaN or infinite for the draw at index {row}.")
    return ratio


def _prior_set(priors: Mapping[str, Any], draws: dict[str, Tensor]) -> PriorSet:
    if isinstance(priors, Mapping):
        # A parameter that the fit had fixed has no draws.
        priors = {k: v for k, v in priors.items() if k in draws or isinstance(v, Distribution)}
    checked = checked_priors(priors, draws, next(iter(draws.values())).device)
    require_priors(draws, checked)
    for name, value in draws.items():
        if value.ndim > 1:
            raise InputError(f"To be moved, samples[{name!r}] must hold one number for each draw.")
    return PriorSet({name: checked[name] for name in draws})


def _moved(draws: dict[str, Tensor], priors: PriorSet, fast: Batched, full: Batched) -> Reweighted:
    """Temper from one posterior to the other, then weight fresh draws from a fitted proposal."""
    start, end = FunctionTarget(priors, fast), FunctionTarget(priors, full)
    u = priors.unconstrain(torch.stack([draws[name] for name in priors.free]).unsqueeze(0))
    for name, inside in zip(priors.free, (~u[0].isnan()).all(1), strict=True):
        if not inside:
            raise InputError(f"samples[{name!r}] has draws outside the range of its prior.")
    count = u.shape[2]
    u = torch.where(priors.nonlinear[:, None], u.clamp(-LARGEST_LOGARITHM, LARGEST_LOGARITHM), u)
    u = u[..., torch.randperm(max(count, FEWEST_PARTICLES))[:MOST_PARTICLES] % count]
    given, tempered = Population.of(u), temper(Path(end, start), Population.of(u))
    # Both evidences come from reweighting, since the error of tempering's own is hard to know.
    given.log_evidence = torch.tensor([IMPOSSIBLE])
    first = _trusted_pool(start, given, count)
    tempered.log_evidence += weights.log_mean(first.log_weights)
    last = _trusted_pool(end, tempered, count)
    moved = {name: value[0] for name, value in priors.named(last.u).items()}
    result, before = _result(moved, last.log_weights[0]), first.log_weights[0]
    return replace(
        result,
        moved=True,
        log_evidence_ratio=result.log_evidence_ratio - weights.log_mean(before),
        log_evidence_ratio_error=result.log_evidence_ratio_error.hypot(
            weights.log_mean_error(before)
        ),
    )


def _trusted_pool(target: FunctionTarget, population: Population, count: int) -> Pool:
    pool, _, trusted = weighted_pool(target, population, max(3 * count // 2, FEWEST_EFFECTIVE))
    if not trusted:
        raise ConvergenceError(
            "The weights collapsed, and moving the draws did not mend them. Check that samples "
            "follow log_fast under these priors, or sample log_full directly."
        )
    return pool


def _result(draws: dict[str, Tensor], log_weights: Tensor) -> Reweighted:
    ess, count = weights.effective_size(log_weights), len(log_weights)
    return Reweighted(
        samples=draws,
        log_weights=log_weights.log_softmax(0),
        ess=ess,
        pareto_k=weights.pareto_k(log_weights),
        log_evidence_ratio=weights.log_mean(log_weights),
        log_evidence_ratio_error=weights.error_of_log_mean(ess, count),
    )
