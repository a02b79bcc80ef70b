"""What every sampler returns."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from steadfit.problem.target import Target


@dataclass
class Draws:
    """Equally weighted draws (objects, dim, draws), and one of each figure for each object."""

    u: Tensor
    best: Tensor
    """(objects, dim): a draw of high density, from which to look for the MAP."""
    ess: Tensor
    """The effective sample size of the worst parameter's mean."""
    log_evidence: Tensor
    log_evidence_error: Tensor
    trusted: Tensor
    diagnostics: dict[str, Any]
    emulator: Target | None = None
    """A cheap copy of the target that is known to hold across the draws, if one was used."""
