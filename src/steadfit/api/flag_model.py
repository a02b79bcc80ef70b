"""`flag` with a model."""

from functools import partial
from typing import Any

from torch import Tensor

from steadfit.api.flag_request import Request
from steadfit.data.chunked import is_dask
from steadfit.distributions import LogUniform
from steadfit.errors import InputError
from steadfit.problem.priors import Prior, PriorSet, require_priors
from steadfit.problem.signature import model_name
from steadfit.results.flagged import Flagged
from steadfit.results.posterior import by_name, summarise
from steadfit.results.prediction import Predictor
from steadfit.waterfall import approach
from steadfit.waterfall.blocks import Block
from steadfit.waterfall.inference import Inferred, infer
from steadfit.waterfall.likelihood import NOISE_NAMES, Flagging, Point, WaterfallTarget
from steadfit.waterfall.probability import averaged_probability
from steadfit.waterfall.signal import Signal, signal_names, takes_time

SAMPLE_ROWS = 32
"""From which the default priors take their scales."""
RATES = (1e-8, 0.5)
"""The default prior's range. It reaches down to a hundredth of a cell, however many there are."""
NOISE_BELOW, NOISE_ABOVE = 1e-14, 10.0
"""The default prior on the noise runs from rounding errors to well past the data's range."""


def flag_with_model(model: Any, request: Request) -> Flagged:
    _require_supported(model, request)
    signal, own, noise = _signal_and_priors(model, request)
    priors = PriorSet(own | noise)
    signal.probe(priors.constrain(priors.sample(1, 8))[0, : len(own)])
    if signal.function is not None:
        signal.function.warn_if_slow()
    general = None if signal.time is None else signal
    flagging = Flagging(request.anomaly_range, request.form, request.correlated, general)
    full = WaterfallTarget(request.cells, signal, flagging, priors)
    model_priors = PriorSet(own) if priors.free[0] in own else None
    inferred = infer(full, model_priors, request.method, request.draws)
    fixed = {name: v.clone() for name, v in (own | noise).items() if isinstance(v, Tensor)}
    return _result(model, request, full, inferred, fixed)


def _signal_and_priors(
    model: Any, request: Request
) -> tuple[Signal, dict[str, Prior], dict[str, Prior]]:
    """The model, the priors of its parameters, and those of the noise's."""
    sample, used = request.cells.sample(SAMPLE_ROWS), request.cells.counts > 0
    noise = _default_noise(request, sample)
    names = signal_names(model, request.x, request.priors)
    for name in set(names) & set(NOISE_NAMES):
        raise InputError(f"model {model_name(model)} has a parameter {name!r}, which is taken.")
    given = request.checked_priors((*names, *noise))
    signal, own = Signal.of(model, request.x, request.time, sample, used, given)
    require_priors(names, own)
    return signal, {n: own[n] for n in names}, {n: given.get(n, noise[n]) for n in noise}


def _require_supported(model: Any, request: Request) -> None:
    if request.method == "averaged" and takes_time(model):
        raise InputError(
            'method="averaged" needs a model that is a spectrum times a known gain. For one that '
            'takes `time`, use "auto".'
        )
    folds = request.method == "auto" and not request.correlated and not takes_time(model)
    if any(map(is_dask, request.cells.arrays)) and not folds:
        raise InputError(
            "On a Dask array, flag folds the sum over time. That needs a model without `time`, "
            'independent flags and method="auto". Otherwise pass a memory-mapped array.'
        )


def _default_noise(request: Request, sample: Block) -> dict[str, Prior]:
    """The noise's parameters in this fit, each with a prior that no change of units affects."""
    cells = request.cells
    rate = LogUniform(min(RATES[0], 0.01 / cells.used), RATES[1])
    values, widest = sample.shown(sample.data), cells.range or request.anomaly_range
    # Not from the range, which one wild cell can stretch by many decades.
    spread = float((values - values.nanmedian()).abs().nanmedian().nan_to_num()) or widest
    scatter = LogUniform(NOISE_BELOW * spread, NOISE_ABOVE * widest)
    priors = dict(zip(NOISE_NAMES, (scatter, rate, rate), strict=True))
    absent = {"scatter": cells.arrays.yerr is not None, "extended_fraction": not request.correlated}
    return {name: prior for name, prior in priors.items() if not absent.get(name)}


def _result(
    model: Any,
    request: Request,
    full: WaterfallTarget,
    inferred: Inferred,
    fixed: dict[str, Tensor],
) -> Flagged:
    draws, names = inferred.draws, full.priors.free
    peak = approach.peak(draws.emulator or inferred.target, draws)
    at_peak: dict[str, Any] = {"flagging": full.flagging, "point": full.point(peak)}
    cell_fields = request.described(
        averaged_probability(full, draws.u), partial(_fitted, **at_peak), partial(_sigma, **at_peak)
    )
    figures = draws.diagnostics | inferred.diagnostics | {"ess": draws.ess, "seed": request.seed}
    figures |= {"sampler": draws.diagnostics["method"], "method": inferred.method}
    return Flagged(
        model=model,
        model_name=model_name(model),
        method=inferred.method,
        fixed=fixed,
        **summarise(names, full.reported(draws.u)[0]),
        **cell_fields,
        map=by_name(names, full.reported(peak)[0, :, 0]),
        ess=draws.ess[0],
        log_evidence=draws.log_evidence[0],
        log_evidence_error=draws.log_evidence_error[0],
        diagnostics={k: v[0] if isinstance(v, Tensor) else v for k, v in figures.items()},
        predictor=_predictor(full, peak, draws.u),
    )


def _predictor(full: WaterfallTarget, peak: Tensor, u: Tensor) -> Predictor | None:
    signal = full.signal
    if signal.time is not None or signal.terms > 1:
        return None
    theta, draws = (full.priors.constrain(v)[:, : len(signal.curve.names)] for v in (peak, u))
    return Predictor(curve=signal.curve, theta=theta, draws=draws, median=True)


def _fitted(block: Block, flagging: Flagging, point: Point) -> Tensor:
    return flagging.mean(block, point)[0]


def _sigma(block: Block, flagging: Flagging, point: Point) -> Tensor:
    return block.shown(flagging.sigma(block, point)[0])
