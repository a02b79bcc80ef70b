"""A user's model on a waterfall: spectra times known gains, or a function of time as well."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from steadfit import models
from steadfit.data import Data
from steadfit.errors import InputError
from steadfit.problem.build import curve_names, setup
from steadfit.problem.curves import Curve, FunctionCurve
from steadfit.problem.function import ModelFunction
from steadfit.problem.priors import Prior
from steadfit.problem.probing import probe
from steadfit.problem.signature import model_name, parameter_names, shared_constants
from steadfit.waterfall.blocks import Block


def takes_time(model: Any) -> bool:
    return callable(model) and "time" in list(inspect.signature(model).parameters)[1:]


def signal_names(model: Any, x: Tensor, mentioned: Any) -> tuple[str, ...]:
    if takes_time(model):
        return parameter_names(model, mentioned, ("time",))[0]
    return curve_names(model, x.unsqueeze(0), mentioned)


def _in_channels(values: Tensor, channels: slice | Tensor) -> Tensor:
    """`values[..., channels]`, which for a tensor of channels is several times slower."""
    if isinstance(channels, slice):
        return values[..., channels]
    return values.gather(-1, channels.expand(*values.shape[:-1], -1))


def combined(block: Block, spectra: Tensor) -> Tensor:
    """Σ gain × spectrum, (draws, rows or 1, channels), for spectra (draws, terms, channels)."""
    terms = _in_channels(spectra, block.channels).unsqueeze(2).unbind(1)
    if block.gain is None:
        return terms[0]
    total = terms[0] * block.gain[0]
    for term, gain in zip(terms[1:], block.gain[1:], strict=True):
        total = torch.addcmul(total, term, gain)
    return total


@dataclass
class Signal:
    """Parameters `theta` are (parameters, draws), in the coordinates of `curve`."""

    curve: Curve
    x: Tensor
    time: Tensor | None
    """None if the model factorises."""
    terms: int
    used: Tensor
    """The channels with a valid cell. In the others the model may be anything, even NaN."""

    def __post_init__(self) -> None:
        self.inputs = self.curve.inputs(self.x.unsqueeze(0))
        self.function = self.curve.function if isinstance(self.curve, FunctionCurve) else None
        self.complete = bool(self.used.all())

    @classmethod
    def of(
        cls,
        model: Any,
        x: Tensor,
        time: Tensor,
        sample: Block,
        used: Tensor,
        given: Mapping[str, Prior],
    ) -> tuple["Signal", dict[str, Prior]]:
        """The signal, and the priors of its parameters with a built-in model's defaults."""
        names = signal_names(model, x, given)
        own = {name: given[name] for name in names if name in given}
        terms = 1 if sample.gain is None else len(sample.gain)
        if models.built_in_name(model) is None:
            inputs = ("time",) if takes_time(model) else ()
            function = ModelFunction(model, names, shared_constants(own, names), inputs)
            curve = FunctionCurve(names=names, function=function)
            return cls(curve, x, time if inputs else None, terms, used), own
        if terms > 1:
            raise InputError(f"gain has {terms} terms, but {model_name(model)} gives one spectrum.")
        gain = 1.0 if sample.gain is None else sample.gain[0]
        level = sample.shown(sample.data / gain).nan_to_num(*[torch.nan] * 3).nanmedian(0).values
        whole = setup(model, Data(x, level), own)
        return cls(whole.curve, x, None, 1, used), {name: whole.priors[name] for name in names}

    @property
    def differentiable(self) -> bool:
        return self.function is None or self.function.differentiable

    @property
    def work(self) -> float:
        return 1.0 if self.function is None else self.function.work

    def spectra(self, theta: Tensor) -> Tensor:
        """(draws, terms, channels), for a model that factorises."""
        if self.function is None:
            values = self.curve.evaluate(self.inputs, theta.unsqueeze(0))[:, 0].T
        else:
            values = self.function((self.x,), theta)
        values = values.reshape(theta.shape[1], self.terms, -1)
        return values if self.complete else values.where(self.used, 0.0)

    def at(self, channels: Tensor, trial: Tensor) -> "Signal | None":
        """The signal in some channels alone, if for `trial` parameters it is the same there."""
        part = replace(self, x=self.x[channels], used=self.used[channels])
        try:
            same = part.spectra(trial).allclose(
                self.spectra(trial)[..., channels], 1e-10, 0.0, True
            )
        except (RuntimeError, ValueError, IndexError):
            return None  # It may hold an array as long as the whole band.
        return part if same else None

    def mean(self, block: Block, theta: Tensor) -> Tensor:
        """The model in each cell, (draws, rows or 1, channels)."""
        if self.function is None or self.time is None:
            return combined(block, self.spectra(theta))
        values = self.function((self.x, self.time[block.rows].unsqueeze(1)), theta)
        values = values.expand(-1, -1, len(self.x))[..., block.channels]
        return values if block.gain is None else values * block.gain[0]

    def probe(self, trial: Tensor) -> None:
        """Find out how a user's function can be run, and that it returns the right shape."""
        if self.function is None:
            return
        if self.time is not None:
            self._probe_in_time(self.function, self.time, trial)
            return
        try:
            probe(self.function, (self.x,), trial, (self.terms, len(self.x))[self.terms == 1 :])
        except InputError as error:
            if "returns shape" not in str(error):
                raise
            raise InputError(
                f"{error} gain has {self.terms} term(s). For a sum of terms, return "
                "torch.stack([f1, f2]) and pass gain=[G1, G2]."
            ) from None

    def _probe_in_time(self, function: ModelFunction, time: Tensor, trial: Tensor) -> None:
        if self.terms > 1:
            raise InputError(
                "A model that takes `time` gives one value a cell, so gain has one term."
            )
        times = time[:: -(-len(time) // 8)].unsqueeze(1)
        probe(function, (self.x, times), trial, (len(times), len(self.x)))
        whole, part = (function((self.x, t), trial) for t in (times, times[len(times) // 2 :]))
        if not torch.allclose(whole[:, len(times) // 2 :], part, 1e-10, 0.0, equal_nan=True):
            raise InputError(
                f"model {model_name(function.function)} is run on a few rows at a time, but "
                "its value in one row depends on the other times. Work out time.mean(), time[0] "
                "and the like outside it."
            )
