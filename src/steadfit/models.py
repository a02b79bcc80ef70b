"""Built-in models. Each is called like any model function, and has default priors in `fit`.

>>> line([0.0, 1.0, 2.0], intercept=1.0, slope=2.0)
tensor([1., 3., 5.], dtype=torch.float64)
>>> polynomial(2)([0.0, 1.0, 2.0], 1.0, 0.0, 1.0)
tensor([1., 2., 5.], dtype=torch.float64)
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from steadfit.errors import InputError
from steadfit.likelihoods import Value, floating
from steadfit.runtime import whole_number

__all__ = ["line", "linear", "modified_blackbody", "polynomial", "power_law"]

MAX_DEGREE = 30
SECOND_RADIATION_CONSTANT = 14387.768775039337  # hc/k in µm K
REFERENCE_WAVELENGTH = 250.0  # µm


@dataclass(frozen=True, repr=False)
class LinearModel:
    """A polynomial of `degree` in x or, with no degree, a plane in the columns of x."""

    name: str
    degree: int | None

    def __repr__(self) -> str:
        return self.name

    def names(self, columns: int) -> tuple[str, ...]:
        """The parameters, for an x with so many columns."""
        if self.degree is None:
            return ("intercept", *(f"c{k + 1}" for k in range(columns)))
        if self.name == "line":
            return ("intercept", "slope")
        return tuple(f"c{k}" for k in range(self.degree + 1))

    def basis(self, x: Tensor) -> Tensor:
        """The basis functions (..., parameters, points) at x (..., columns, points)."""
        rows = [torch.ones_like(x[..., :1, :])]
        if self.degree is None:
            rows.append(x)
        for _ in range(self.degree or 0):
            rows.append(rows[-1] * x)
        return torch.cat(rows, -2)

    def __call__(self, x: Any, *coefficients: Value, **named: Value) -> Tensor:
        x, *values = floating(x, *coefficients, *named.values())
        columns = x.unbind(-1) if self.degree is None and x.ndim > 1 else (x,)
        names = self.names(len(columns))
        given = dict(zip((*names[: len(coefficients)], *named), values, strict=False))
        if len(values) != len(names) or set(given) != set(names):
            raise InputError(f"{self.name} takes x and the parameters {', '.join(names)}.")
        functions = self.basis(torch.stack(columns, -1).unsqueeze(-1)).squeeze(-1).unbind(-1)
        terms = (given[name] * function for name, function in zip(names, functions, strict=True))
        return sum(terms, x.new_zeros(()))


line = LinearModel("line", 1)
"""`intercept + slope * x`."""

linear = LinearModel("linear", None)
"""An intercept, then coefficients c1, c2, ... for the columns of an x (points, columns)."""


def polynomial(degree: int) -> LinearModel:
    """`c0 + c1 * x + ...`, up to the power `degree`."""
    degree = whole_number("degree", degree, 0, MAX_DEGREE)
    return LinearModel(f"polynomial({degree})", degree)


def power_law(x: Value, amplitude: Value, index: Value) -> Tensor:
    """`amplitude * x**index`, for positive x."""
    x, amplitude, index = floating(x, amplitude, index)
    return amplitude * torch.exp(index * x.log())


def modified_blackbody(
    wavelength: Value, amplitude: Value, temperature: Value, beta: Value, *, redshift: Value = 0.0
) -> Tensor:
    r"""The flux density of optically thin dust, :math:`F_\nu \propto \nu^\beta B_\nu(T)`.

    `wavelength` is observed, in µm; a fit converts an x that has another unit.
    `amplitude` is the flux density at an observed 250 µm, and
    `temperature` is in K in the rest frame. `redshift` stays 0 unless `priors` names it.

    >>> float(modified_blackbody(250.0, 3.0, 20.0, 1.8))
    3.0
    """
    wavelength, amplitude, temperature, beta, redshift = floating(
        wavelength, amplitude, temperature, beta, redshift
    )
    frequency = REFERENCE_WAVELENGTH / wavelength
    energy = (1 + redshift) * (SECOND_RADIATION_CONSTANT / REFERENCE_WAVELENGTH) / temperature
    # Written with decaying exponentials, so that cold dust underflows instead of giving inf/inf.
    wien = torch.exp((3 + beta) * frequency.log() + energy * (1 - frequency))
    return amplitude * wien * (torch.expm1(-energy) / torch.expm1(-energy * frequency))


def built_in_name(model: object) -> str | None:
    """The name under which `by_name` finds a built-in model; None for a user's function."""
    if isinstance(model, LinearModel):
        return model.name
    return next((f.__name__ for f in (power_law, modified_blackbody) if f is model), None)


def by_name(name: str) -> Any:
    """The built-in model called `name`, such as "line" or "polynomial(3)"."""
    known = (line, linear, power_law, modified_blackbody, *map(polynomial, range(MAX_DEGREE + 1)))
    for model in known:
        if built_in_name(model) == name:
            return model
    raise InputError(
        f"There is no built-in model {name!r}. They are line, polynomial(DEGREE), linear, "
        "power_law and modified_blackbody."
    )
