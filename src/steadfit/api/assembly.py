"""What the calls share in turning batched tensors into a result."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from steadfit.data import Data
from steadfit.problem.build import Setup
from steadfit.problem.signature import model_name
from steadfit.results.estimate import Estimate
from steadfit.results.posterior import by_name

STATUSES = (
    "ok",
    "at bound",
    "unconstrained",
    "too curved",
    "not converged",
    "degenerate",
    "too few points",
    "no data",
)
"""In order of gravity. From "too curved" on, an object has no values."""
FAILED = STATUSES.index("too curved")


class Statuses:
    """The gravest thing that is wrong with each object."""

    def __init__(self, data: Data) -> None:
        self.catalogue = data.is_catalogue
        self.points = data.valid.count_nonzero(-1 if data.is_catalogue else None).reshape(-1)
        self.codes = torch.zeros_like(self.points)
        self.mark(self.points == 0, "no data")

    def mark(self, where: Tensor, status: str) -> None:
        self.codes = torch.maximum(self.codes, where * STATUSES.index(status))

    def refuse(self, where: Tensor, status: str, error: Exception) -> None:
        """Mark a catalogue's objects as failed, or raise `error` for a single table."""
        self.mark(where, status)
        if not self.catalogue and where:
            raise error

    @property
    def failed(self) -> Tensor:
        return self.codes >= FAILED

    def words(self) -> Any:
        return (
            np.array(STATUSES)[self.codes.cpu().numpy()]
            if self.catalogue
            else STATUSES[int(self.codes)]
        )

    def blanked(self, values: Tensor) -> Tensor:
        """Values (objects, ...) with NaN for the objects that failed."""
        if not self.catalogue or not self.failed.any():
            return values
        return values.masked_fill(self.failed.view(-1, *[1] * (values.ndim - 1)), torch.nan)

    def shaped(self, values: Tensor) -> Tensor:
        """`blanked`, and without the axis of objects if there is no catalogue."""
        return self.blanked(values) if self.catalogue else values[0]


def described(setup: Setup, statuses: Statuses) -> dict[str, Any]:
    """The fields of a result that say what was fitted."""
    return {
        "model": setup.model,
        "model_name": model_name(setup.model),
        "data": setup.data,
        "noise": setup.noise,
        "status": statuses.words(),
        "fixed": {
            name: value.clone()
            for name in setup.names
            if isinstance(value := setup.given.get(name), Tensor)
        },
    }


def too_few(points: int, names: tuple[str, ...]) -> str:
    return (
        f"data has {points} valid point{'s' * (points != 1)}, too few to fit {len(names)} "
        f"parameters ({', '.join(names)})."
    )


def estimate(
    whole: Setup,
    statuses: Statuses,
    names: tuple[str, ...],
    values: Tensor,
    cov: Tensor,
    figures: dict[str, Tensor],
    dof: Tensor,
    **fields: Any,
) -> Estimate:
    cov = statuses.shaped(cov)
    fields |= {name: statuses.shaped(figure) for name, figure in figures.items()}
    return Estimate(
        **described(whole, statuses),
        values=by_name(names, statuses.shaped(values)),
        errors=by_name(names, cov.diagonal(dim1=-2, dim2=-1).sqrt()),
        cov=cov,
        dof=dof.view(whole.data.y.shape[:-1]),
        **fields,
    )
