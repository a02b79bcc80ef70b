"""Least squares repeated on resampled data, in closed form."""

from collections.abc import Iterator

import torch
from torch import Tensor

from steadfit.engines.linear import LinearFit, LinearSystem
from steadfit.engines.resampling import BLOCK_ELEMENTS, bootstrap_counts, factored, weighted_grams
from steadfit.problem.triangular import whitened

DEGENERATE = 1e-12
"""A resample that keeps less of the information on some direction does not determine it."""


class LinearRefits:
    """Refits are (parameters, resamples), and NaN where the resample does not determine them.

    With `scatter`, the last row is the σ that each refit estimates.
    """

    def __init__(self, system: LinearSystem, fit: LinearFit, points: int, scatter: bool) -> None:
        self.system, self.points, self.scatter = system, points, scatter
        self.theta, self.root, self.chi2 = fit.theta[0], fit.root[0], fit.chi2[0]

    def resampled(self, resamples: int) -> Tensor:
        """From the points drawn with replacement."""
        columns = torch.cat(list(self._columns()), 1)
        size = len(columns)
        # With many columns, a block must be long enough to repay forming their products.
        block = max(BLOCK_ELEMENTS // max(self.points, size**2), size)
        refits, waiting = [], []
        for counts in bootstrap_counts(self.points, resamples, block):
            waiting.append(weighted_grams(columns, counts))
            if len(waiting) * waiting[0].numel() >= BLOCK_ELEMENTS:
                refits.append(self._solved(waiting))
                waiting = []
        return torch.cat([*refits, self._solved(waiting)] if waiting else refits, 1)

    def simulated(self, resamples: int) -> Tensor:
        """From new data drawn about the fit, which move a linear fit by normal deviates."""
        return self.theta + self.root @ torch.randn(len(self.root), resamples)

    def leaving_one_out(self) -> Tensor:
        """Without each point in turn, from its leverage and its residual."""
        refits, done = torch.empty(len(self.root) + self.scatter, self.points), 0
        for columns in self._columns():
            basis, residual = columns[:-1], columns[-1]
            rest = 1 - basis.square().sum(0)
            pull = residual / torch.threshold(rest, DEGENERATE, torch.nan)
            chi2 = self.chi2 - pull * residual if self.scatter else None
            refits[:, done : done + len(pull)] = self._moved(basis * -pull, chi2, self.points - 1)
            done += len(pull)
        return refits

    influenced = leaving_one_out

    def _columns(self) -> Iterator[Tensor]:
        """An orthonormal basis and then the residuals, for blocks of the points in use.

        In that basis and about the full fit, the normal equations lose nothing to rounding.
        """
        rows, size = self.system.rows, len(self.root)
        change = torch.eye(size + 1)
        change[:size, :size], change[size:, :size] = self.root.T, -self.theta.T
        step = max(BLOCK_ELEMENTS // (size + 1), 1)
        for start in range(0, len(rows.y), step):
            block = slice(start, start + step)
            some = rows.subset(block)
            columns = change @ whitened(some, self.system.design(block))[0]
            yield columns if some.weight is None else columns[:, some.weight.flatten() > 0]

    def _solved(self, blocks: list[Tensor]) -> Tensor:
        grams = blocks[0] if len(blocks) == 1 else torch.cat(blocks)
        factor, sound = factored(grams[:, :-1, :-1], DEGENERATE)
        half = torch.linalg.solve_triangular(factor, grams[:, :-1, -1:], upper=False)
        shift = torch.linalg.solve_triangular(factor.mT, half, upper=True)[..., 0].T
        chi2 = grams[:, -1, -1] - half.square().sum((1, 2)) if self.scatter else None
        return self._moved(shift.masked_fill(~sound, torch.nan), chi2, self.points)

    def _moved(self, shift: Tensor, chi2: Tensor | None, points: int) -> Tensor:
        theta = torch.addmm(self.theta, self.root, shift)
        if chi2 is None:
            return theta
        return torch.cat([theta, (chi2.clamp(min=0) / (points - len(theta))).sqrt()[None]])
