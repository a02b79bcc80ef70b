"""Calling a user's likelihood on as many draws at a time as suits it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from steadfit.data import as_tensor
from steadfit.errors import InputError
from steadfit.problem.target import CACHE_ELEMENTS
from steadfit.problem.watch import Watch

LogLikelihood = Callable[[dict[str, Tensor]], Any]

FEWEST_DRAWS, MOST_DRAWS = 16, 1024
"""The most is for a likelihood whose size cannot be seen, as in NumPy."""
MOST_SEEN_DRAWS = 16_384
AMORTISED = 8
"""The work on the draws is kept this many times that which each call repeats."""


class Batched:
    """A log likelihood for any number of draws, whose temporaries stay in the cache if they can."""

    def __init__(self, function: LogLikelihood, name: str) -> None:
        self.function, self.name = function, name
        self.batch: int | None = None

    def __call__(self, draws: dict[str, Tensor]) -> Tensor:
        pieces = []
        count, done = len(next(iter(draws.values()))), 0
        if self.batch is None and count > 3 * FEWEST_DRAWS:
            pieces, done = self._watched(draws), 3 * FEWEST_DRAWS
        step = self.batch or MOST_DRAWS
        pieces += [self._once(draws, start, step) for start in range(done, count, step)]
        return torch.cat(pieces)

    def _watched(self, draws: dict[str, Tensor]) -> list[Tensor]:
        """The first two batches. One is twice the other, which shows what each draw adds."""
        with Watch() as small:
            first = self._once(draws, 0, FEWEST_DRAWS)
        with Watch() as large:
            second = self._once(draws, FEWEST_DRAWS, 2 * FEWEST_DRAWS)
        work = max(large.total - small.total, 1) / FEWEST_DRAWS
        # An array that every call shares may be the largest in both, and hide those that grow.
        hidden = large.largest < 2 * small.largest
        size = work if hidden else max(large.largest - small.largest, 1) / FEWEST_DRAWS
        repeated = 2 * small.total - large.total
        batch = max(2 * CACHE_ELEMENTS / size, AMORTISED * repeated / work, FEWEST_DRAWS)
        most = MOST_DRAWS if large.exported else MOST_SEEN_DRAWS
        self.batch = int(min(batch, most)) if first.is_cpu else MOST_DRAWS
        return [first, second]

    def _once(self, draws: dict[str, Tensor], start: int, most: int) -> Tensor:
        # Copies, because the function may change its argument.
        some = {name: value[start : start + most].clone() for name, value in draws.items()}
        first = next(iter(some.values()))
        count = len(first)
        values = as_tensor(self.function(some), f"the value of {self.name}", first.device)
        if values.shape != (count,):
            raise InputError(
                f"{self.name} must return one log likelihood for each of {count} draws, not shape "
                f"{tuple(values.shape)}. Sum over the points."
            )
        return values
