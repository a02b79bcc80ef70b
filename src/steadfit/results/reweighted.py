"""The result of `sf.reweight`."""

from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from steadfit.engines import weights
from steadfit.results import formatting
from steadfit.runtime import scoped, whole_number

MAX_DRAWS = 10**8


@dataclass(kw_only=True, repr=False, eq=False)
class Reweighted:
    """Draws that follow the costly likelihood's posterior *when paired with their weights*."""

    samples: dict[str, Tensor]
    log_weights: Tensor
    """One for each draw, normalised so that the weights sum to one."""
    ess: Tensor
    pareto_k: Tensor
    log_evidence_ratio: Tensor
    """ln (Z_full / Z_fast)."""
    log_evidence_ratio_error: Tensor
    moved: bool = False
    """Whether the first weights collapsed, so that `samples` are new draws."""
    diagnostics: dict[str, Any] = field(default_factory=dict)
    """`one_step_ess` and `one_step_pareto_k` describe the weights of the draws that were given."""

    @property
    def weights(self) -> Tensor:
        return self.log_weights.exp()

    def mean(self) -> dict[str, Tensor]:
        """Each parameter's weighted mean."""
        return {
            name: torch.tensordot(self.weights, draws, 1) for name, draws in self.samples.items()
        }

    def std(self) -> dict[str, Tensor]:
        """Each parameter's weighted standard deviation."""
        squares = {name: (self.samples[name] - mean).square() for name, mean in self.mean().items()}
        return {name: torch.tensordot(self.weights, s, 1).sqrt() for name, s in squares.items()}

    def resample(self, draws: int | None = None, seed: int | None = None) -> dict[str, Tensor]:
        """Equally weighted draws; by default as many as there are weighted ones."""
        count = (
            len(self.log_weights) if draws is None else whole_number("draws", draws, 1, MAX_DRAWS)
        )
        with scoped(self.log_weights.device, seed):
            index = weights.resample(self.log_weights.unsqueeze(0), count)[0]
        return {name: values[index] for name, values in self.samples.items()}

    def save(self, path: str | PathLike[str]) -> None:
        """Write the result to a file that `sf.load` reads."""
        from steadfit.io.storage import save

        save(self, path)

    def _summary(self) -> tuple[str, list[tuple[str, str]], list[str]]:
        spreads = self.std()
        rows = [
            (name, formatting.with_error(float(mean), float(spreads[name])))
            for name, mean in self.mean().items()
            if mean.numel() == 1
        ]
        error = float(self.log_evidence_ratio_error)
        ratio = formatting.evidence(float(self.log_evidence_ratio), error)
        how = "moved by tempering" if self.moved else "in one step"
        ess, k = float(self.ess), float(self.pareto_k)
        note = f"ESS {ess:,.0f}, Pareto k {k:.2f}, ln evidence ratio {ratio}"
        return f"Reweighted {how}: {len(self.log_weights):,} draws", rows, [note]

    def __repr__(self) -> str:
        return formatting.as_text(*self._summary())

    def _repr_html_(self) -> str:
        return formatting.as_html(*self._summary())
