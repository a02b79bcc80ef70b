"""Flagging with no model and next to no history: each row is searched for lines on its own."""

from functools import partial

import torch
from torch import Tensor

from steadfit.waterfall.blocks import Block
from steadfit.waterfall.lines import Lines, find_lines
from steadfit.waterfall.skewness import count_step


class Spectra:
    """What is mapped over the blocks. So few rows are nearly always one block, searched once."""

    def __init__(self, bands: list[int]) -> None:
        self.bands = bands
        self.latest: tuple[Block, Lines] | None = None

    def _lines(self, block: Block) -> Lines:
        latest = self.latest
        if latest is None or latest[0] is not block:
            data = block.shown(block.data)
            # Sparse counts are mostly equal, and would show no noise at all.
            errors = count_step(data) if block.yerr is None else block.yerr
            rows = map(partial(find_lines, sizes=self.bands), data, errors.expand_as(data))
            self.latest = latest = block, Lines(*map(torch.stack, zip(*rows, strict=True)))
        return latest[1]

    def probability(self, block: Block) -> Tensor:
        return block.shown(self._lines(block).probability)

    def expected_lines(self, block: Block) -> Tensor:
        return self.probability(block).nansum()

    def background(self, block: Block) -> Tensor:
        return self._lines(block).background

    def roughness(self, block: Block) -> Tensor:
        return block.shown(self._lines(block).roughness)
