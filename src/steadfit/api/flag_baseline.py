"""`flag` with no model."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Gamma

from steadfit.api.flag_request import Request
from steadfit.errors import InputError
from steadfit.results.flagged import Flagged
from steadfit.results.posterior import summarise
from steadfit.waterfall import chain
from steadfit.waterfall.approach import USUAL_DRAWS
from steadfit.waterfall.estimation import fit_baseline
from steadfit.waterfall.lines import FEWEST_CHANNELS, bands
from steadfit.waterfall.spectra import Spectra

FEWEST_CELLS = 30
FEWEST_ROWS = 3
"""With fewer, a channel's own history cannot say which of its cells is the odd one."""


def flag_without_model(request: Request) -> Flagged:
    fraction = _checked(request)
    cells = request.cells
    if cells.counts[cells.counts > 0].median() < FEWEST_ROWS:
        return _by_spectrum(request)
    if cells.used < FEWEST_CELLS:
        raise InputError(
            f"waterfall has {cells.used} valid cells. With no model, at least {FEWEST_CELLS} are "
            "needed to measure a baseline and the noise."
        )
    hard = request.form == "threshold"
    fit = fit_baseline(
        cells, request.x, request.time, request.correlated, hard, request.anomaly_range, fraction
    )
    state, samples = fit.baseline, {}
    if cells.arrays.yerr is None:
        typical = state.noise[cells.counts > 0].nanmedian()
        samples["scatter"] = typical * _relative(torch.tensor(cells.used / 2), request).rsqrt()
    if fraction is None:
        samples["outlier_fraction"] = state.fraction * _relative(fit.lone, request)
    if request.correlated:
        share = 1 - chain.stationary(state.matrix)[0, 0]
        samples["extended_fraction"] = share * _relative(fit.runs, request)
    return _result(
        request,
        samples,
        request.described(state.probability, state.fitted, state.sigma),
        {"passes": fit.passes, "converged": fit.converged, "excess_variance": state.excess},
        line_probability=state.line.where(cells.counts > 0, math.nan),
        fixed={} if fraction is None else {"outlier_fraction": fraction},
    )


def _checked(request: Request) -> Tensor | None:
    """Refuse what only a model can use, and return the fixed rate of lone anomalies, if any."""
    if request.cells.arrays.gain is not None:
        raise InputError("gain multiplies a model. With no model, divide the waterfall by it.")
    if request.method != "auto":
        raise InputError(f"method={request.method!r} needs a model.")
    fraction = request.checked_priors(("outlier_fraction",)).get("outlier_fraction")
    if not (fraction is None or isinstance(fraction, Tensor)):
        raise InputError("With no model, priors can only fix outlier_fraction at a number.")
    return None if fraction is None else fraction.reshape(())


def _relative(count: Tensor, request: Request) -> Tensor:
    """The posterior of a rate that was estimated from `count` events, over that estimate."""
    return Gamma(count + 0.5, count + 0.5).sample((request.draws or USUAL_DRAWS,))


def _by_spectrum(request: Request) -> Flagged:
    if request.priors:
        raise InputError(f"With no model, priors needs at least {FEWEST_ROWS} rows.")
    if request.cells.by_channel or int((request.cells.counts > 0).sum()) < FEWEST_CHANNELS:
        raise InputError(
            f"With no model and fewer than {FEWEST_ROWS} times, cells are compared by channel. "
            f"That needs {FEWEST_CHANNELS} channels or more, and no chain along time."
        )
    spectra = Spectra(bands(request.x))
    fields = request.described(spectra.probability, spectra.background, spectra.roughness)
    count = request.cells.reduce(spectra.expected_lines)
    rate = (count + 0.5) / (request.cells.used + 1) * _relative(count, request)
    return _result(request, {"outlier_fraction": rate}, fields, {}, None, {})


def _result(
    request: Request,
    samples: dict[str, Tensor],
    fields: dict[str, Any],
    diagnostics: dict[str, Any],
    line_probability: Tensor | None,
    fixed: dict[str, Tensor],
) -> Flagged:
    """The baseline is a best fit, so the samples are conditional on it and there is no evidence."""
    count = request.draws or USUAL_DRAWS
    draws = torch.stack(list(samples.values())) if samples else torch.zeros(0, count)
    summary = summarise(list(samples), draws)
    return Flagged(
        model_name="a flexible baseline",
        method="baseline",
        **summary,
        **fields,
        map=dict(summary["values"]),
        ess=torch.tensor(float(count)),
        log_evidence=torch.tensor(math.nan),
        log_evidence_error=torch.tensor(math.nan),
        diagnostics=diagnostics | {"method": "baseline", "seed": request.seed},
        line_probability=line_probability,
        fixed=fixed,
    )
