"""The result of a Bayesian fit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from steadfit.errors import InputError
from steadfit.problem.pointwise import pointwise_terms
from steadfit.results import formatting
from steadfit.results.base import Result
from steadfit.results.intervals import ONE_SIGMA, Interval, quantiles, tails
from steadfit.runtime import scoped

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLOCK_ELEMENTS = 2**17
"""So many draws stay in the cache while they are sorted or centred."""
SHORTEST_BLOCK = 1024
"""A matrix product over fewer draws leaves the CPU idle."""
TIGHTER = 0.9
"""A phase's draws are brought together only if that shrinks their spread to below this share."""


@dataclass(kw_only=True, repr=False, eq=False)
class Posterior(Result):
    """`values` are medians, and `errors` are half the central 68% interval.

    A mixture's far tails make means and variances unstable, and `cov` shares that weakness.
    """

    samples: dict[str, Tensor]
    """Equally weighted draws of each parameter, along the last axis."""
    map: dict[str, Tensor]
    """The parameters at which the posterior density is highest."""
    ess: Tensor
    """The effective sample size of the worst parameter's mean."""
    log_evidence: Tensor
    log_evidence_error: Tensor
    support: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """The "lower" and "upper" ends of each given prior that has one."""

    _COLUMNS: ClassVar = ("log_evidence", "log_evidence_error", "ess")

    def interval(self, level: float = ONE_SIGMA) -> dict[str, Interval]:
        """Each parameter's central credible interval, as (lower, upper).

        That of a phase may cross an end of its range.
        """
        chains = self.unwrapped_samples().items()
        return {name: Interval(*quantiles(draws, tails(level))) for name, draws in chains}

    def unwrapped_samples(self) -> dict[str, Tensor]:
        """`samples`, with those of a phase joined up across the ends of its range."""
        chains = dict(self.samples)
        for name, turn in self.diagnostics.get("turns", {}).items():
            chains[name] = unwrapped(chains[name], turn, self.support[name]["lower"])
        return chains

    def corner(
        self,
        names: Sequence[str] | None = None,
        *,
        truths: Mapping[str, float] | None = None,
        figure: "Figure | None" = None,
    ) -> "Figure":
        """Each parameter's distribution, and each pair's, with any `truths` marked."""
        from steadfit.plots.corner import plot_corner

        return plot_corner(self, names=names, truths=truths, figure=figure)

    def to_arviz(self) -> Any:
        """The draws for ArviZ, with each point's log likelihood so that LOO works."""
        from steadfit.io.arviz import to_arviz

        return to_arviz(self)

    def pointwise_log_likelihood(self, draws: Tensor | slice) -> Tensor:
        """The log likelihood (draws, valid points) of each point, for some of the `samples`.

        With a full covariance, it is that of each point given all the others, as LOO needs.
        """
        if self.data is None or self.predictor is None or self.is_catalogue:
            raise InputError("Pointwise likelihoods need one table's fit; index a catalogue first.")
        assert self.predictor.draws is not None
        values = {name: chain[draws] for name, chain in self.samples.items()} | self.fixed
        with scoped(self.data.device):
            theta = self.predictor.draws[..., draws]
            return pointwise_terms(self.predictor.curve, self.data, self.noise, theta, values)

    def _figures(self) -> list[str]:
        evidence = formatting.evidence(float(self.log_evidence), float(self.log_evidence_error))
        return [f"ln evidence {evidence}; {float(self.ess):,.0f} effective draws by {self.method}"]


def summarise(names: Sequence[str], draws: Tensor) -> dict[str, Any]:
    """The `samples`, `values`, `errors` and `cov` of draws (..., parameters, draws)."""
    blocks = draws.split(max(BLOCK_ELEMENTS // draws[0].numel(), 1)) if draws.ndim == 3 else [draws]
    marks = (tails(ONE_SIGMA)[0], 0.5, tails(ONE_SIGMA)[1])
    figures = zip(*((*quantiles(block, marks), covariance(block)) for block in blocks), strict=True)
    low, middle, high, cov = map(torch.cat, figures)
    return {
        "samples": dict(zip(names, draws.unbind(-2), strict=True)),
        "values": by_name(names, middle),
        "errors": by_name(names, (high - low) / 2),
        "cov": cov,
    }


def unwrapped(draws: Tensor, turn: float, low: Tensor | float) -> Tensor:
    """Draws (..., draws) of a phase, with those at both ends of its range brought together.

    Their median stays in the range. Draws that fill the whole turn are left as they are.
    """
    angles = draws * (2 * math.pi / turn)
    mean = torch.complex(angles.cos().mean(-1, True), angles.sin().mean(-1, True))
    centre = mean.angle() * (turn / (2 * math.pi))
    joined = draws - turn * ((draws - centre) / turn).round()
    joined -= turn * ((joined.median(-1, True).values - low) / turn).floor()
    return joined.where(joined.std(-1, keepdim=True) < TIGHTER * draws.std(-1, keepdim=True), draws)


def covariance(draws: Tensor) -> Tensor:
    """Of draws (..., parameters, draws), a block at a time so that no centred copy is held."""
    mean = draws.mean(-1, keepdim=True)
    total = draws.new_zeros(*mean.shape[:-1], mean.shape[-2])
    for block in draws.split(max(BLOCK_ELEMENTS // mean.numel(), SHORTEST_BLOCK), -1):
        centred = block - mean
        total += centred @ centred.mT
    return total / (draws.shape[-1] - 1)


def by_name(names: Sequence[str], values: Tensor) -> dict[str, Tensor]:
    """The last axis of a tensor as a dict."""
    return dict(zip(names, torch.unbind(values, -1), strict=True))
