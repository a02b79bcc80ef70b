"""Fitting a Dask catalogue: the same call on each chunk of objects, and the results joined."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from steadfit.data import Data, as_tensor
from steadfit.data.chunked import ChunkedCatalogue
from steadfit.errors import InputError, NoDataError
from steadfit.problem.objects import pick_distribution
from steadfit.results.base import Result
from steadfit.runtime import resolve_seed


def on_cluster[Fitted: Result](
    call: Callable[..., Fitted], model: Any, data: ChunkedCatalogue, **options: Any
) -> Fitted:
    """`call(model, data, **options)`, by whichever Dask scheduler the user has set up.

    A task depends only on its chunk and its seed, so Dask can repeat one whose worker dies.
    """
    import dask

    chunks, tasks = list(data.chunks()), []
    seed = resolve_seed(options.get("seed"))
    for chunk, own_seed in zip(
        chunks, np.random.SeedSequence(seed).generate_state(len(chunks)), strict=True
    ):
        own = options | {
            key: _cut(key, options[key], chunk, len(data))
            for key in ("priors", "start")
            if key in options
        }
        own |= {"seed": int(own_seed)} if "seed" in options else {}
        task = dask.delayed(partial(_fit_chunk, partial(call, model, **own)), traverse=False)
        tasks.append(task(**data.arguments_for(chunk)))
    parts = dask.compute(*tasks)
    if all(part is None for part in parts):
        raise NoDataError("No point of the catalogue is usable: every one has a missing value.")
    if len({part.noise.names for part in parts if part is not None}) > 1:
        raise InputError(
            "xerr is zero throughout some chunks and not in others, so their fits have different "
            "parameters. Fit the objects with x errors apart from those without."
        )
    result = _joined(parts, [chunk.stop - chunk.start for chunk in chunks])
    result.diagnostics |= {"seed": seed} if "seed" in options else {}
    result.diagnostics["object_labels"] = data.arguments["object_labels"]
    return replace(result, model=model)


def _cut(argument: str, values: Any, chunk: slice, objects: int) -> Any:
    """Priors or starts for one chunk. What is wrong with them, the call itself will say."""
    if not isinstance(values, Mapping):
        return values

    def cut(name: str, value: Any) -> Any:
        shape = value.batch_shape if isinstance(value, Distribution) else np.shape(value)
        if tuple(shape) in ((), (1,)) or (isinstance(value, tuple) and len(value) == 2):
            return value
        if tuple(shape) != (objects,):
            raise InputError(
                f"{argument}[{name!r}] has shape {tuple(shape)}, but y has {objects} objects."
            )
        if isinstance(value, Distribution):
            return pick_distribution(value, torch.arange(chunk.start, chunk.stop))
        return as_tensor(value[chunk], f"{argument}[{name!r}]", copy=True)

    return {name: cut(name, value) for name, value in values.items()}


def _fit_chunk[Fitted: Result](call: Callable[[Data], Fitted], **arguments: Any) -> Fitted | None:
    """The result without its data, which would otherwise all travel to the client."""
    try:
        data = Data(**arguments)
    except NoDataError:
        return None
    result = call(data)
    result.diagnostics["has_limits"] = (data.upper | data.lower).any(1)
    result.diagnostics["x_columns"] = data.x.shape[-1] if data.x_has_columns else 0
    profiling: dict[str, Any] = {"priors": {}} if hasattr(result, "priors") else {}
    return replace(result, data=None, **profiling)


def _joined(parts: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Like values of several chunks, along the axis of objects. `None` is a chunk with no data."""
    first = next((part for part in parts if part is not None), None)
    if is_dataclass(first) and not callable(first):
        names = [field.name for field in fields(first)]
        changes = {
            name: _joined([None if part is None else getattr(part, name) for part in parts], sizes)
            for name in names
        }
        return replace(first, **changes)
    if isinstance(first, dict):
        return {
            key: _joined([None if part is None else part[key] for part in parts], sizes)
            for key in first
        }
    pairs = list(zip(parts, sizes, strict=True))
    if isinstance(first, np.ndarray):
        return np.concatenate(
            [np.full(size, "no data") if part is None else part for part, size in pairs]
        )
    if not isinstance(first, Tensor) or not first.ndim:
        return first
    blank = first.new_full((), torch.nan if first.is_floating_point() else 0)
    return torch.cat(
        [(blank if part is None else part).expand(size, *first.shape[1:]) for part, size in pairs]
    )
