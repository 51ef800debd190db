"""Compute graphs with open sizes. Such a graph's symbols are its *parameters*, numbered from 0."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tenset.program.graph import ComputeGraph
from tenset.program.size import Atom, Symbol, replacing, size_of, value_of


def with_sizes(graph: ComputeGraph, new: Callable[[int], int]) -> ComputeGraph:
    """Every stage keeps its place, so that the same steps fit."""
    stages = tuple(stage.with_sizes(new) for stage in graph.stages)
    return replace(graph, stages=stages, task_flops=0)


def at_sizes(graph: ComputeGraph, values: Sequence[int]) -> ComputeGraph:
    return with_sizes(graph, partial(value_of, values=dict(enumerate(values))))


def parameterized(graph: ComputeGraph) -> tuple[ComputeGraph, tuple[int, ...]]:
    """The graph with a parameter for each atom of its sizes, and those atoms' sizes. So layers that
    differ only in which of a network's sizes they have are one graph."""
    if not any(stage.symbols for stage in graph.stages):
        return graph, ()
    parameters: dict[Atom, int] = {}

    def parameter(atom: Atom) -> int:
        number = len(parameters)
        return parameters.setdefault(
            atom, size_of(Symbol(number, f"n{number}", atom.low, atom.high))
        )

    abstract = with_sizes(graph, replacing(parameter))
    return abstract, tuple(map(size_of, parameters))
