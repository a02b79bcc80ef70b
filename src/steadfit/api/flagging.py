"""`flag`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from steadfit.api.flag_baseline import flag_without_model
from steadfit.api.flag_model import flag_with_model
from steadfit.api.flag_request import Request
from steadfit.data import as_tensor
from steadfit.data.chunked import is_dask
from steadfit.data.units import error_in_unit, unit_of
from steadfit.errors import InputError, require_choice
from steadfit.io.arrays import decoded
from steadfit.likelihoods import FORMS
from steadfit.results.flagged import Flagged
from steadfit.runtime import resolve_device, resolve_seed, scoped, whole_number
from steadfit.waterfall.blocks import Arrays
from steadfit.waterfall.cells import Cells, aligned

METHODS = ("auto", "averaged", "full")
MOST_DRAWS = 10**7


def flag(
    model: Any,
    x: Any,
    waterfall: Any,
    *,
    time: Any = None,
    gain: Any = None,
    yerr: Any = None,
    mask: Any = None,
    priors: Mapping[str, Any] | None = None,
    anomaly_range: float | None = None,
    form: str = "mixture",
    correlated: bool | str | None = None,
    method: str = "auto",
    draws: int | None = None,
    seed: int | None = None,
    device: str | torch.device | None = None,
) -> Flagged:
    """Fit a spectrum or a (time, channel) array, and find its interference and transients.

    Args:
        model: One of `sf.models`, or a torch function `f(x, a, b, ...)` that gives a spectrum, or a
            stack of spectra (terms, channels). With an argument `time`, which is a column, it gives
            each cell's value. None fits a flexible baseline.
        x: The channels' frequencies. With no model, None numbers them.
        waterfall: (times, channels) or (channels,). A memory map, an HDF5 data set or a Dask array
            is read a block at a time. NaN, infinite and masked cells are left out.
        time: One value for each row; by default its number.
        gain: The known factor on the model in each cell, or one such array for each term.
        yerr: The noise: one value, one a channel or one a cell. Without it, it is fitted.
        mask: True where a cell is to be left out.
        priors: As in `fit`, for the model's parameters, `scatter` and `outlier_fraction`. The last
            two are log-uniform by default. A number fixes a parameter.
        anomaly_range: Δ, over which an anomaly's value is uniform; by default the data's range.
        form: "mixture" sums over each flag. "threshold" takes the likelier value, as published.
        correlated: "frequency" (or True) or "time" links the flags along that axis, which finds
            faint, extended interference. The default is False with a model, and True without.
        method: "auto" folds the sum over time, and checks the fold. "averaged" reweights from the
            time-averaged data. "full" sums over every cell. All give one posterior.
        draws: How many samples to return; by default 10,000, or down to 3,000 if they are costly.
        seed: Makes the result repeatable on one machine.
        device: Where to compute; by default, where the waterfall is.

    >>> import steadfit as sf
    >>> toy = sf.datasets.toy_waterfall(times=100, anomalies=3)
    >>> post = sf.flag(toy.model, toy.x, toy.waterfall, gain=toy.gain, priors=toy.priors, seed=0)
    >>> f"{post.values['theta']:.3f}", len(post.events), bool((post.flags == toy.anomalies).all())
    ('2.550', 3, True)
    """
    require_choice("method", method, METHODS)
    require_choice("form", form, FORMS)
    axis = _chain_axis(correlated, model, form)
    if device is None:
        device = waterfall.device if isinstance(waterfall, Tensor) else "cpu"
    device, seed = resolve_device(device), resolve_seed(seed)
    draws = None if draws is None else whole_number("draws", draws, 10, MOST_DRAWS)
    waterfall, gain, yerr, mask = map(decoded, (waterfall, gain, yerr, mask))
    with scoped(device, seed):
        yerr, width = (
            _in_unit_of(waterfall, value, name)
            for name, value in (("yerr", yerr), ("anomaly_range", anomaly_range))
        )
        if isinstance(yerr, tuple):
            raise InputError("flag takes symmetric errors. Pass yerr as one array, not a tuple.")
        x_unit, x = unit_of(x), _frequencies(x, waterfall, model, device)
        arrays, shape = aligned(waterfall, gain, yerr, mask)
        cells = _cells(arrays, device, axis, model)
        request = Request(
            cells=cells,
            shape=shape,
            x=torch.arange(float(cells.channels)) if x is None else x,
            time=_times(time, cells.times, device),
            priors={} if priors is None else priors,
            anomaly_range=_anomaly_range(width, cells),
            form=form,
            correlated=axis,
            method=method,
            draws=draws,
            seed=seed,
        )
        result = flag_without_model(request) if model is None else flag_with_model(model, request)
    if x_unit is not None:
        result.diagnostics["x_unit"] = str(x_unit)
    return result


def _chain_axis(correlated: Any, model: Any, form: str) -> str | None:
    if correlated is None:
        correlated = model is None and form == "mixture"
    if correlated not in (True, False):
        require_choice("correlated", correlated, ("frequency", "time"))
    if correlated and form != "mixture":
        raise InputError('Correlated flags are summed exactly, so they need form="mixture".')
    return correlated if isinstance(correlated, str) else "frequency" if correlated else None


def _in_unit_of(waterfall: Any, value: Any, name: str) -> Any:
    if not hasattr(getattr(value, "unit", None), "is_equivalent"):
        return value
    return error_in_unit(value, name, getattr(waterfall, "unit", None), "waterfall", None)


def _cells(arrays: Arrays, device: torch.device, axis: str | None, model: Any) -> Cells:
    kind = Cells
    if any(map(is_dask, arrays)):
        from steadfit.waterfall.cluster import ClusterCells

        kind = ClusterCells
    # A chain steps through its block one column at a time, so it wants many rows in each.
    return kind(arrays, device, by_channel=axis == "time", scale=4 if axis or model is None else 1)


def _frequencies(x: Any, waterfall: Any, model: Any, device: torch.device) -> Tensor | None:
    if x is None and model is None:
        return None
    x = _axis(x, "x", device)
    shape = aligned(waterfall, None, None, None)[1]
    if len(x) != shape[-1]:
        hint = " Its axes seem to be swapped: pass waterfall.T." * (len(x) == shape[0])
        raise InputError(
            f"x has {len(x)} channels, but waterfall has shape {shape}, and channels must be its "
            f"last axis.{hint}"
        )
    return x


def _times(time: Any, rows: int, device: torch.device) -> Tensor:
    time = torch.arange(float(rows)) if time is None else _axis(time, "time", device)
    if len(time) != rows:
        raise InputError(f"time has {len(time)} values, but waterfall has {rows} rows.")
    return time


def _axis(values: Any, name: str, device: torch.device) -> Tensor:
    axis = torch.atleast_1d(as_tensor(values, name, device, copy=True).detach().squeeze())
    if axis.ndim != 1:
        raise InputError(f"{name} must have one dimension, not shape {tuple(axis.shape)}.")
    if not axis.isfinite().all():
        raise InputError(f"{name}[{int((~axis.isfinite()).nonzero()[0])}] is missing or infinite.")
    return axis


def _anomaly_range(given: Any, cells: Cells) -> float:
    if given is None:
        if not 0 < cells.range < torch.inf:
            raise InputError(
                f"The valid cells of waterfall span a range of {cells.range:g}, which gives no "
                "scale for an anomaly. Check the data, or pass anomaly_range."
            )
        return cells.range
    width = as_tensor(given, "anomaly_range")
    if width.numel() != 1 or not 0 < width < torch.inf:
        raise InputError(f"anomaly_range must be one positive width, high − low, not {given!r}.")
    return float(width)
