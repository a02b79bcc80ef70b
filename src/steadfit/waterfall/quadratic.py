"""Weighted sums of squared residuals, kept in a form that holds for any spectrum.

With r the residual from a reference spectrum and δ the change of the spectrum,
Σ w (r − G·δ)² = Σ w r² − 2 δ·Σ w r G + δ·(Σ w G Gᵀ) δ. The three sums are taken over time once.
They are of residuals, since sums of the raw data's squares would lose every digit.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.waterfall.blocks import Block


class Quadratic(NamedTuple):
    """The three sums, for each channel."""

    squares: Tensor
    """(channels,)"""
    cross: Tensor
    """(terms, channels)"""
    gram: Tensor
    """(terms, terms, channels)"""

    @classmethod
    def of(cls, weight: Tensor, residual: Tensor, gain: Tensor) -> "Quadratic":
        """From weights and residuals (rows, channels), and gains (terms, rows, channels)."""
        pulled, weighted = weight * residual, weight * gain
        gram = torch.stack([(weighted * term).sum(1) for term in gain])
        return cls((pulled * residual).sum(0), (pulled * gain).sum(1), gram)

    def widened(self, block: Block, channels: int) -> "Quadratic":
        return Quadratic(*(block.widened(sums, channels) for sums in self))

    def per_channel(self, change: Tensor) -> Tensor:
        """The sums (draws, channels) for changes (draws, terms, channels) of the spectra."""
        terms = self.applied(change).sub_(self.cross, alpha=2) * change
        return sum(terms.unbind(1), self.squares)

    def applied(self, change: Tensor) -> Tensor:
        """`gram` times changes (..., terms, channels), in each channel."""
        total = self.gram[0] * change[..., :1, :]
        for term in range(1, len(self.gram)):
            total.addcmul_(self.gram[term], change[..., term, None, :])
        return total

    def best_change(self) -> Tensor:
        """The change (terms, channels) that makes each channel's sum least."""
        if len(self.cross) == 1:
            return self.cross / self.gram[0].clamp(min=1e-300)
        gram = self.gram.permute(2, 0, 1)
        ridge = torch.diag_embed(1e-10 * gram.diagonal(dim1=1, dim2=2) + 1e-300)
        return torch.linalg.solve_ex(gram + ridge, self.cross.T).result.T.nan_to_num(0.0, 0.0, 0.0)


def whitened_gain(block: Block) -> Tensor:
    """(terms, rows or 1, channels or 1), in units of the given errors."""
    return block.whitened(block.data.new_ones(1, 1, 1) if block.gain is None else block.gain)
