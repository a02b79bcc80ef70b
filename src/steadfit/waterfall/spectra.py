"""Flagging with no model and next to no history: each row is searched for lines on its own."""

import torch
from torch import Tensor

from steadfit.waterfall.blocks import Block
from steadfit.waterfall.lines import FEWEST_CHANNELS, Lines, find_lines
from steadfit.waterfall.skewness import count_step

__all__ = ["FEWEST_CHANNELS", "background", "expected_lines", "probability", "roughness"]


def _lines(block: Block) -> Lines:
    data = block.shown(block.data)
    # Sparse counts are mostly equal, and would show no noise at all.
    errors = count_step(data) if block.yerr is None else block.yerr
    rows = map(find_lines, data, errors.expand_as(data))
    return Lines(*map(torch.stack, zip(*rows, strict=True)))


def probability(block: Block) -> Tensor:
    return block.shown(_lines(block).probability)


def expected_lines(block: Block) -> Tensor:
    return probability(block).nansum()


def background(block: Block) -> Tensor:
    return _lines(block).background


def roughness(block: Block) -> Tensor:
    return block.shown(_lines(block).roughness)
