"""How a GPU's kernels want their weights: as the stage that reads one has its axes, with that
stage's sums before its last. It follows from the graph alone, so all programs share one copy."""

import math
from dataclasses import replace

from tenset.backend.storage import Packing
from tenset.program.expression import Expression, Load, rewrite, variables
from tenset.program.graph import ComputeGraph, Stage
from tenset.program.index import Index, flatten


def packings_of(graph: ComputeGraph) -> tuple[Packing | None, ...]:
    """One for each input."""
    return tuple(_packing(graph, each) if each.is_weight else None for each in graph.inputs)


def _packing(graph: ComputeGraph, weight: Stage) -> Packing | None:
    reads = [(s, load) for s in graph.stages for load in s.loads if load.tensor == weight.name]
    if len(reads) != 1 or reads[0][0].routine:
        return None
    ((stage, load),) = reads
    indices = [index for index in load.indices if isinstance(index, Index)]
    order = (*stage.axes[:-1], *stage.reduce_axes, *stage.axes[-1:])
    packing = Packing(tuple(axis for axis in order if axis in variables(load)), load)
    is_inside = len(indices) == len(load.indices) and all(
        0 <= index.range[0] <= index.range[1] < size
        for index, size in zip(indices, weight.shape, strict=True)
    )
    if not is_inside or math.prod(axis.extent for axis in packing.axes) > weight.size:
        return None
    return None if flatten(indices, weight.shape) == packing.offset else packing


def with_packed_weights(graph: ComputeGraph) -> ComputeGraph:
    """Its stages keep their order, and so take the same steps."""
    pairs = zip(graph.inputs, packings_of(graph), strict=True)
    packings = {weight.name: packing for weight, packing in pairs if packing}

    def on_load(load: Load) -> Expression:
        packing = packings.get(load.tensor)
        return replace(load, indices=tuple(map(Index.of, packing.axes))) if packing else load

    def changed(stage: Stage) -> Stage:
        if stage.name in packings:
            return replace(stage, axes=packings[stage.name].axes)
        if stage.body and not packings.keys().isdisjoint(stage.producers):
            return replace(stage, body=rewrite(stage.body, {}, on_load))
        return stage

    return replace(graph, stages=tuple(map(changed, graph.stages)))
