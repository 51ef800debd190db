"""A table that a product also reads, as a decoder's embedding is its last layer's weight. It is
stored once, in the product's panels, and the few rows that a gather takes are read from there."""

from dataclasses import replace
from typing import NamedTuple

from tenset.backend.compiled import CompiledKernel
from tenset.backend.storage import Packing, layout_in
from tenset.program.expression import Expression, Load, apply, rewrite
from tenset.program.graph import ComputeGraph, Stage, placeholder
from tenset.program.index import Index
from tenset.program.size import ceil_divide


class Tie(NamedTuple):
    position: int  # of the table among a graph's inputs
    width: int  # the rows of it in each panel


def tie_of(graph: ComputeGraph, position: int, product: CompiledKernel, at: int) -> Tie | None:
    """If the product's input `at`, which is the same weight, lies in panels of the table's rows."""
    table, packing = graph.inputs[position], product.packings[at]
    if len(table.shape) != 2 or not packing or not packing.axes:
        return None
    width = packing.axes[-1].extent
    fits = width <= table.shape[0] and layout_in(table, _packing(table, width)) == product.layout(
        at
    )
    return Tie(position, width) if fits else None


def _packing(table: Stage, width: int) -> Packing:
    """The last panel moves back to end at the last row."""
    rows, columns = table.shape
    axes = placeholder("", (ceil_divide(rows, width), columns, width)).axes
    panel, column, lane = map(Index.of, axes)
    return Packing(axes, table((panel * width).at_most(rows - width) + lane, column))


def reading_panels(graph: ComputeGraph, tie: Tie) -> ComputeGraph:
    """The same stages, so that the same steps fit."""
    table, width = graph.inputs[tie.position], tie.width

    def on_load(load: Load) -> Expression:
        if load.tensor != table.name:
            return load
        row, column = load.indices
        panel = apply("floordiv", row, width)
        first = apply("min", apply("mul", panel, width), table.shape[0] - width)
        return replace(load, indices=(panel, column, apply("sub", row, first)))

    stages = (
        replace(stage, axes=_packing(table, width).axes, is_weight=False)
        if stage is table
        else replace(stage, body=stage.body and rewrite(stage.body, {}, on_load))
        for stage in graph.stages
    )
    return replace(graph, stages=tuple(stages))


def wanting_panels(compiled: CompiledKernel, graph: ComputeGraph, tie: Tie) -> CompiledKernel:
    """A kernel of `reading_panels(graph, tie)`, as one of `graph` that wants its table packed."""
    packings = list(compiled.packings)
    packings[tie.position] = _packing(graph.inputs[tie.position], tie.width)
    return replace(compiled, graph=graph, packings=tuple(packings))
