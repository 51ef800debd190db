"""How a GPU's kernels want their weights: as the stage that reads one has its axes, with that
stage's sums before its last. So all of a variant's sketched programs want them alike."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tenset.backend.storage import Packing
from tenset.program.expression import Expression, Load, rewrite, variables
from tenset.program.graph import ComputeGraph, Stage
from tenset.program.index import Index, flatten
from tenset.program.replay import replay
from tenset.program.steps import Steps


class Packed(NamedTuple):
    graph: ComputeGraph  # whose stages keep their order, and so take the same steps
    packings: tuple[Packing | None, ...]  # one for each input


def packed_for(graph: ComputeGraph, steps: Steps) -> Packed:
    """A weight that a step copies stays as it is, since later steps name its axes."""
    added = (plan.stage for plan in replay(graph, steps) if plan.stage.name not in graph.by_name)
    copies = (stage for stage in added if isinstance(stage.body, Load) and not stage.reduce_axes)
    return _packed(graph, frozenset(stage.producers[0] for stage in copies))


@lru_cache(maxsize=16)
def _packed(graph: ComputeGraph, copied: frozenset[str]) -> Packed:
    packings = {
        each.name: packing
        for each in graph.inputs
        if each.is_weight and each.name not in copied and (packing := _packing(graph, each))
    }
    return Packed(_with(graph, packings), tuple(packings.get(each.name) for each in graph.inputs))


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


def _with(graph: ComputeGraph, packings: dict[str, Packing]) -> ComputeGraph:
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
