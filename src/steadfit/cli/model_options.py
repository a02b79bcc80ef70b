"""Models and priors from the words of a command line."""

import ast
import inspect
import math
import runpy
import sys
import traceback
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.distributions import Distribution

from steadfit import models
from steadfit.errors import InputError, suggest


def assignments(words: Iterable[str] | None, option: str) -> dict[str, str]:
    """Words of the form NAME=VALUE, as a dict."""
    pairs: dict[str, str] = {}
    for word in words or ():
        name, equals, value = (part.strip() for part in word.partition("="))
        if not (name and equals):
            raise InputError(f"{option} takes NAME=VALUE, not {word!r}.")
        if name in pairs:
            raise InputError(f"{option} is given twice for {name!r}.")
        pairs[name] = value
    return pairs


def number(text: str, place: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"{place} must be a number, not {text!r}.")
    return value


def parse_priors(words: Iterable[str] | None) -> dict[str, Any]:
    """From words such as "slope=Normal(0, 5)" and "beta=1.8". They are parsed, never run."""
    texts = assignments(words, "--prior")
    return {name: _prior(text, f"--prior {name}") for name, text in texts.items()}


def _prior(text: str, place: str) -> Any:
    if "(" not in text:
        return number(text, place)
    try:
        call = ast.parse(text, mode="eval").body
    except SyntaxError:
        call = None
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise InputError(f"{place} must be a number, or like Normal(0, 5), not {text!r}.")
    kind = _distribution(call.func.id, place)

    def value(node: ast.expr) -> torch.Tensor:
        argument = number(ast.unparse(node), f"Each argument in {place}")
        return torch.tensor(argument, dtype=torch.float64)

    positional = [value(node) for node in call.args]
    named = {str(keyword.arg): value(keyword.value) for keyword in call.keywords}
    try:
        return kind(*positional, **named, validate_args=True)
    except (TypeError, ValueError) as error:
        takes = [name for name in inspect.signature(kind).parameters if name != "validate_args"]
        raise InputError(
            f"{place}: {text} is not a valid {kind.__name__}({', '.join(takes)}). {error}"
        ) from None


def _kinds() -> Iterator[tuple[str, type]]:
    """Torch's distributions first, since Pyro takes a while to import."""
    for module in ("torch.distributions", "steadfit.distributions", "pyro.distributions"):
        for name, kind in vars(import_module(module)).items():
            if isinstance(kind, type) and issubclass(kind, Distribution):
                yield name, kind


def _distribution(name: str, place: str) -> Any:
    for key, kind in _kinds():
        if key.lower() == name.lower():
            return kind
    raise InputError(
        f"{place}: there is no distribution {name!r}. Common ones are Normal, Uniform, LogUniform, "
        f"LogNormal, HalfNormal and Beta.{suggest(name, dict(_kinds()))}"
    )


def chosen_model(spec: str) -> tuple[Any, dict[str, Any]]:
    """A built-in model or FILE.py:FUNCTION, with the dict `priors` of that file if it has one."""
    file, _, name = (spec, "", "") if spec.endswith(".py") else spec.rpartition(":")
    if not file.endswith(".py"):
        return models.by_name(spec.replace("-", "_").replace(" ", "")), {}
    names = _run_file(Path(file).expanduser())
    own = [
        key
        for key, value in names.items()
        if inspect.isfunction(value) and value.__module__ == names["__name__"] and key[0] != "_"
    ]
    if not name and len(own) == 1:
        name = own[0]
    if not callable(names.get(name)):
        raise InputError(
            f"--model must name a function, as in {file}:FUNCTION. "
            f"The file has {', '.join(own) or 'none'}."
        )
    priors = names.get("priors", {})
    if not isinstance(priors, dict):
        raise InputError(f"priors in {file} must be a dict from names to distributions.")
    return names[name], priors


def _run_file(path: Path) -> dict[str, Any]:
    """Run a user's file as Python would import it, with its folder's modules in reach."""
    if not path.is_file():
        raise InputError(f"Cannot read the model: there is no file {path}.")
    folder, dtype = str(path.resolve().parent), torch.get_default_dtype()
    sys.path.insert(0, folder)
    torch.set_default_dtype(torch.float64)  # a prior on a Julian date needs it
    try:
        return runpy.run_path(str(path), run_name="steadfit_model")
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise InputError(f"{path}{line}: {type(error).__name__}: {error}") from error
    finally:
        torch.set_default_dtype(dtype)
        sys.path.remove(folder)
