"""A compiled kernel, and the form in which it wants its weights. Using one needs no compiler."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from tenset.backend.executable import Kernel
from tenset.backend.storage import Packing, layout_in
from tenset.program.evaluate import tabulate
from tenset.program.graph import ComputeGraph, Stage
from tenset.program.operators.blocked import from_blocks, layout_of, to_blocks
from tenset.program.operators.winograd import transform_weights


@dataclass(frozen=True)
class CompiledKernel:
    kernel: Kernel
    graph: ComputeGraph  # the variant that it computes
    packings: tuple[Packing | None, ...]  # one for each input

    def prepare(self, position: int, values: np.ndarray, original: Stage) -> np.ndarray:
        """An input of the task's own graph, there called `original`, as this kernel reads it."""
        values, packing = self.derived(position, values, original), self.packings[position]
        if packing is None:
            return values
        packed = tabulate(packing.load, packing.axes, {packing.load.tensor: values})
        return np.ascontiguousarray(np.broadcast_to(packed, [a.extent for a in packing.axes]))

    def prepared_bytes(self, position: int) -> int:
        packing, stage = self.packings[position], self.graph.inputs[position]
        return math.prod(axis.extent for axis in (packing or stage).axes) * stage.dtype.itemsize

    def layout(self, position: int) -> Hashable:
        """Equal where two kernels can read one copy of a weight: the one with more bytes."""
        return layout_in(self.graph.inputs[position], self.packings[position])

    def derived(self, position: int, values: np.ndarray, original: Stage) -> np.ndarray:
        """The same as the variant has it, before any packing."""
        stage = self.graph.inputs[position]
        if layout := layout_of(stage):
            values = to_blocks(values, layout)
        elif stage.recipe:
            numbers = original.dtype.from_storage(values).reshape(original.shape)
            values = stage.dtype.to_storage(transform_weights(stage.recipe, numbers))
        elif stage.dtype != original.dtype:
            values = original.dtype.from_storage(values)
        return np.ascontiguousarray(values).reshape(stage.shape)

    def restore(self, output: np.ndarray) -> None:
        """Puts what this kernel wrote into the layout of the task's own graph."""
        if layout := layout_of(self.graph.output):
            output[...] = from_blocks(output, layout).reshape(output.shape)
