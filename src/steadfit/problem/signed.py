"""The default prior on the amplitudes of a catalogue in which only some sources are negative."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from steadfit import likelihoods

FLOOR = -6.0
"""In widths. A negative source's prior is cut off there, which takes away 1e-9 of it."""


class PartlySigned(Distribution):
    """A normal about zero for the `signed` objects, and its positive half for the others."""

    def __init__(self, scale: Tensor, signed: Tensor) -> None:
        self.scale, self.low = scale, FLOOR * scale * signed
        super().__init__(self.low.shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.greater_than(self.low)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        draws = self.scale * torch.randn(self._extended_shape(sample_shape), dtype=self.low.dtype)
        return draws.where(draws > self.low, -draws)

    def log_prob(self, value: Tensor) -> Tensor:
        return likelihoods.gaussian(value, 0.0, self.scale) + math.log(2) * (self.low == 0).double()
