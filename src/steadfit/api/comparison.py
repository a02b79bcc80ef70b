"""`compare`."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from steadfit.api.optimization import optimize
from steadfit.errors import ConvergenceError, InputError
from steadfit.results.base import Result
from steadfit.results.estimate import Estimate
from steadfit.results.posterior import Posterior

if TYPE_CHECKING:
    from astropy.table import Table

OPEN_RANGE = 1e4
"""A prior's range with one end is given another, so many errors from the posterior."""
NO_GAIN = 1e-3


def compare(results: Mapping[str, Result]) -> "Table":
    """Evidence, AIC and BIC side by side: an astropy table with a row for each result, in order.

    `log_bayes_factor` is against the highest evidence, and `delta_aic` and `delta_bic` against the
    lowest, so the best model has 0. An `Estimate` has no evidence. A `Posterior`'s AIC and BIC come
    from maximising its likelihood within the range of its priors, and are NaN if that fails.
    For catalogues, each cell holds one number for each object. Results for different y, errors or
    limits are refused.

    >>> import steadfit as sf
    >>> data = sf.datasets.hogg2010()[4:]
    >>> fits = {str(k): sf.least_squares(sf.models.polynomial(k), data) for k in (1, 2)}
    >>> compare(fits)["delta_aic"].round(2).tolist()
    [0.0, 0.72]
    """
    from astropy.table import Table

    if not isinstance(results, Mapping) or not results:
        raise InputError(
            'compare takes a dict of results, such as {"line": first, "curve": second}.'
        )
    _require_same_data(results)
    figures = torch.stack([_figures(result) for result in results.values()], 1)
    evidence, error, aic, bic = figures.numpy()
    table = Table(
        {
            "name": [str(name) for name in results],
            "parameters": [len(result.values) for result in results.values()],
            "log_evidence": evidence,
            "log_evidence_error": error,
            "log_bayes_factor": evidence - np.fmax.reduce(evidence),
            "aic": aic,
            "delta_aic": aic - np.fmin.reduce(aic),
            "bic": bic,
            "delta_bic": bic - np.fmin.reduce(bic),
        }
    )
    for name in table.colnames[2:]:
        table[name].format = ".3f" if name.endswith("error") else ".2f"
    return table


def _require_same_data(results: Mapping[str, Result]) -> None:
    for name, result in results.items():
        if not isinstance(result, Result):
            raise InputError(
                f"results[{name!r}] is a {type(result).__name__}, not the result of a fit."
            )
    (first_name, first), *others = results.items()
    wanted = first.observed()
    for name, result in others:
        observed = result.observed()
        for part in wanted | observed:
            if not _same(wanted.get(part), observed.get(part)):
                why = " A Gaussian population makes x part of the data." if part == "x" else ""
                raise InputError(
                    f"{first_name!r} and {name!r} were fitted to different data (their {part} "
                    f"differs), so their likelihoods cannot be compared.{why}"
                )


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first is second:
        return first is second
    first, second = first.cpu(), second.cpu()
    return torch.equal(first, second) or torch.equal(first.nan_to_num(), second.nan_to_num())


def _figures(result: Result) -> Tensor:
    """The evidence, its error, the AIC and the BIC, along a first axis."""
    unknown = torch.full(result.cov.shape[:-2], math.nan, dtype=torch.float64, device="cpu")
    evidence, criteria = (unknown, unknown), None
    if isinstance(result, Posterior):
        evidence = result.log_evidence, result.log_evidence_error
        criteria = _criteria_at_maximum(result)
    elif isinstance(result, Estimate):
        criteria = torch.stack([result.aic, result.bic])
    figures = (*evidence, *((unknown, unknown) if criteria is None else criteria))
    return torch.stack([figure.to(unknown) for figure in figures])


def _criteria_at_maximum(posterior: Posterior) -> Tensor | None:
    """Under a tight prior, the posterior's errors say little of where the likelihood peaks. So
    open ranges are widened while the maximum lies on an edge."""
    criteria = None
    for times in (OPEN_RANGE, OPEN_RANGE**2, OPEN_RANGE**3):
        if (best := _best_within(posterior, times)) is None:
            break
        found = torch.stack([best.aic, best.bic])
        if criteria is not None and not (found < criteria - NO_GAIN).any():
            break
        criteria = found if criteria is None else found.fmin(criteria)
        if np.all(best.status == "ok"):
            break
    return criteria


def _best_within(posterior: Posterior, times: float) -> Estimate | None:
    """The maximum likelihood, with open ranges closed so many `times` the errors away."""
    if posterior.model is None or posterior.data is None:
        return None
    priors: dict[str, Any] = dict(posterior.fixed)
    for name, ends in posterior.support.items():
        value = posterior.values[name].nan_to_num()
        reach = times * posterior.errors[name].nan_to_num(1.0)
        low = torch.where(ends["lower"].isfinite(), ends["lower"], value - reach)
        high = torch.where(ends["upper"].isfinite(), ends["upper"], value + reach)
        priors[name] = torch.distributions.Uniform(low, high, validate_args=False)
    try:
        options = posterior.noise.options
        return optimize(
            posterior.model, posterior.data, start=posterior.values, priors=priors, **options
        )
    except (ConvergenceError, InputError):
        return None
