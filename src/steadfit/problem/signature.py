"""What a user's model is called, and which of its arguments are parameters."""

import inspect
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from steadfit.errors import InputError


def model_name(model: Any) -> str:
    return getattr(model, "__name__", None) or getattr(model, "name", type(model).__name__)


def parameter_names(
    model: Any, mentioned: Iterable[str] = (), inputs: Iterable[str] = ()
) -> tuple[tuple[str, ...], dict[str, float]]:
    """A function's parameters after x and `inputs`, and the numeric defaults among them.

    An argument keeps its default, unless it is `mentioned`, if it is keyword-only or if that
    default is not a number.
    """
    if not callable(model):
        raise InputError(
            "model must be a function such as `def f(x, a, b)` or one of sf.models, and comes "
            f"before the data; got {type(model).__name__}."
        )
    names, defaults, mentioned = [], {}, set(mentioned)
    function = model.forward if isinstance(model, torch.nn.Module) else model
    for argument in list(inspect.signature(function).parameters.values())[1:]:
        if argument.kind in (argument.VAR_POSITIONAL, argument.POSITIONAL_ONLY):
            raise InputError(
                f"model {model_name(model)} must name each parameter, as in `def f(x, a, b)`; "
                f"`{argument}` cannot be passed by name."
            )
        if argument.kind is argument.VAR_KEYWORD or argument.name in inputs:
            continue
        numeric = isinstance(argument.default, Real) and not isinstance(argument.default, bool)
        setting = argument.kind is argument.KEYWORD_ONLY or not numeric
        if argument.default is argument.empty or not setting or argument.name in mentioned:
            names.append(argument.name)
            if numeric:
                defaults[argument.name] = float(argument.default)
    if not names:
        raise InputError(f"model {model_name(model)} has no parameters after its first, x.")
    return tuple(names), defaults


def shared_constants(priors: Mapping[str, Any], names: Iterable[str]) -> dict[str, Tensor]:
    """The parameters fixed at one value for all objects, which need not be batched."""
    fixed = {name: priors[name] for name in names if isinstance(priors.get(name), Tensor)}
    return {name: value.reshape(()) for name, value in fixed.items() if value.numel() == 1}
