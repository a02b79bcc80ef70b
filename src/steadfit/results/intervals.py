"""Central intervals, from draws or from a standard error."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadfit.errors import InputError

ONE_SIGMA = math.erf(1 / math.sqrt(2))
SORTED_DRAWS = 2000
"""With fewer draws, a whole sort is quicker than selecting a few of them."""


class Interval(NamedTuple):
    lower: Tensor
    upper: Tensor


def tails(level: float) -> tuple[float, float]:
    """The two probabilities that bound a central interval."""
    if not 0 < level < 1:
        raise InputError(f"level must be between 0 and 1, such as 0.68 or 0.95, not {level!r}.")
    return (1 - level) / 2, (1 + level) / 2


def critical(level: float, dof: Tensor | None = None) -> Tensor | float:
    """The half width of an interval, in standard errors: normal, or Student's t with `dof`."""
    if dof is None:
        return -NormalDist().inv_cdf(tails(level)[0])
    from scipy.special import stdtrit

    return torch.as_tensor(stdtrit(dof.cpu().numpy(), tails(level)[1]), device=dof.device)


def quantiles(draws: Tensor, probabilities: Sequence[float], overwrite: bool = False) -> Tensor:
    """Quantiles along the last axis, as (probabilities, ...); NaN where any draw is NaN.

    With `overwrite`, the draws are spoilt.

    >>> quantiles(torch.tensor([4.0, 1.0, 2.0]), (0.25, 0.5)).tolist()
    [1.5, 2.0]
    """
    last = draws.shape[-1] - 1
    places = [probability * last for probability in probabilities]
    ranks = [min(int(place) + 1, last) for place in places]
    if draws.is_cpu:
        # NumPy's vectorised sort and selection are some twenty times faster than torch's.
        array = draws.numpy() if overwrite else np.array(draws.numpy(), order="C")
        _put_in_place(array, sorted(set(ranks)))
        ordered = torch.from_numpy(array)
    else:
        ordered = draws.sort().values
    index = torch.tensor([*ranks, *(rank - 1 for rank in ranks), last], device=draws.device)
    high, low, top = ordered[..., index].split([len(ranks), len(ranks), 1], -1)
    shares = draws.new_tensor([rank - place for rank, place in zip(ranks, places, strict=True)])
    return torch.lerp(high, low, shares).masked_fill_(top.isnan(), torch.nan).movedim(-1, 0)


def _put_in_place(array: np.ndarray, ranks: list[int]) -> None:
    """Put what a sort would at each of the rising `ranks`, just before each, and at the end."""
    if array.shape[-1] < SORTED_DRAWS:
        array.sort()
        return
    _partition(array, ranks)
    for start, stop in pairwise([0, *ranks, array.shape[-1]]):
        if stop > start:
            array[..., stop - 1] = array[..., start:stop].max(-1)


def _partition(array: np.ndarray, ranks: list[int]) -> None:
    """One rank at a time, since NumPy does not vectorise a partition at several."""
    if ranks:
        middle = len(ranks) // 2
        rank = ranks[middle]
        array.partition(rank)
        _partition(array[..., :rank], ranks[:middle])
        _partition(array[..., rank + 1 :], [later - rank - 1 for later in ranks[middle + 1 :]])
