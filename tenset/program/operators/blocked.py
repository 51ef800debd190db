"""Blocked layouts: NHWC stored as NCHWc, which is [batch, channels / block, pixels..., block].

They are the only variants that change how a task's inputs and output lie in memory.
"""

from typing import NamedTuple

import numpy as np

from tenset.program.graph import ComputeGraph, Stage

BLOCKS_RECIPE = "blocks"


class Layout(NamedTuple):
    """Of a buffer that is blocked. None stands for the plain layout, with the channels last."""

    batch: int
    channels: int
    block: int

    def plain_shape(self, size: int) -> tuple[int, int, int, int]:
        """[batch, pixels, channels / block, block]. Swapping the middle two gives the blocks."""
        pixels = size // self.batch // self.channels
        return self.batch, pixels, self.channels // self.block, self.block


def layout_of(stage: Stage) -> Layout | None:
    if not stage.recipe.startswith(BLOCKS_RECIPE):
        return None
    batch, channels = map(int, stage.recipe.split()[1:])
    return Layout(batch, channels, stage.shape[-1])


def is_relaid(graph: ComputeGraph) -> bool:
    return any(map(layout_of, graph.stages))


def to_blocks(values: np.ndarray, layout: Layout) -> np.ndarray:
    return np.ascontiguousarray(values.reshape(layout.plain_shape(values.size)).swapaxes(1, 2))


def from_blocks(values: np.ndarray, layout: Layout) -> np.ndarray:
    batch, pixels, blocks, block = layout.plain_shape(values.size)
    return values.reshape(batch, blocks, pixels, block).swapaxes(1, 2).copy()
