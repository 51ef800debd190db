"""What sketch rules share: a way to choose, and a reading of the graph.

A sketch is a function that writes steps, and asks `choose` wherever it has a choice. Sampling
answers at random. Mutation answers as a parent did, but for a choice or two.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Protocol, TypeVar

from tenset.program.expression import MATH, Load, loads, variables
from tenset.program.graph import ComputeGraph, Stage, inline, uses
from tenset.program.index import Index, Variable, flatten
from tenset.program.machine import Machine
from tenset.search.writer import Writer

Option = TypeVar("Option", bound=Hashable)


class Choose(Protocol):
    def __call__(self, name: str, options: Sequence[Option]) -> Option:
        """One of the options. Repeat an option to make it likelier."""


Sketch = Callable[[Writer, Choose], None]
Rule = Callable[[ComputeGraph, Machine], Sketch | None]


@cache
def block_sizes(count: int) -> tuple[int, ...]:
    """Ways to group `count` tiles that leave little idle: small blocks, and a few large ones."""
    sizes = {
        *(-(-count // blocks) for blocks in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)),
        1,
        2,
        3,
        4,
        6,
        8,
        12,
        16,
    }
    return tuple(
        size for size in sorted(sizes) if size <= count and -(-count // size) * size <= count * 1.12
    )


def always_inlined(graph: ComputeGraph) -> dict[str, Stage]:
    """Stages whose elements are each read about once, so that storing them gains nothing."""
    inlined = {}
    readers: dict[str, set[str]] = {}  # the stored stages that each one ends up in
    for stage in reversed(graph.stages):
        consumers = graph.consumers(stage.name)
        readers[stage.name] = set().union(
            *(readers[each.name] if each.name in inlined else {each.name} for each in consumers)
        )
        if not stage.body or stage.reduce_axes or stage.name in graph.arguments:
            continue
        is_reread = any(graph.by_name[name].iterations > stage.size for name in readers[stage.name])
        is_costly = uses(stage.body, *MATH, "pow", "div") and len(readers[stage.name]) > 1
        if not (is_reread or is_costly or is_gathered(graph, stage) or uses(stage.body, "pick")):
            inlined[stage.name] = stage
    return inlined


def is_winograd(graph: ComputeGraph) -> bool:
    return any(stage.recipe and stage.is_weight for stage in graph.stages)


def is_gathered(graph: ComputeGraph, stage: Stage) -> bool:
    return any(
        load.tensor == stage.name and not all(isinstance(i, Index) for i in load.indices)
        for consumer in graph.consumers(stage.name)
        for load in consumer.loads
    )


def loads_after_inlining(stage: Stage, inlined: dict[str, Stage]) -> list[Load]:
    return loads(inline(stage.body, inlined)) if stage.body else []


def is_contiguous(graph: ComputeGraph, reads: Sequence[Load], axis: Variable) -> bool:
    """Whether a vector along `axis` loads in one piece. Weights do: they are packed to fit."""
    for load in reads:
        tensor = graph.by_name[load.tensor]
        indices = [index if isinstance(index, Index) else Index() for index in load.indices]
        if any(axis in variables(index) for index in load.indices if not isinstance(index, Index)):
            return False
        if not tensor.is_weight and (flatten(indices, tensor.shape).stride(axis) or 0) > 1:
            return False
    return axis.extent > 1


def spread(writer: Writer, stage: Stage, machine: Machine, choose: Choose) -> None:
    """A stage at the root with no reduction: vectorize its last axis, and share out the rest."""
    *outer, last = writer.loops(stage.name)
    if stage.size // stage.shape[-1] < 4 * machine.cores and stage.shape[-1] >= 16 * machine.lanes:
        chunks, last = writer.tile(stage.name, last, stage.shape[-1], 4 * machine.lanes)
        outer.append(chunks)
    elif len(outer) > 1 and stage.size // stage.shape[-1] // stage.shape[-2] >= 8 * machine.cores:
        outer.pop()  # a short last axis would leave each job too little to do
    if outer and choose(f"{stage.name}.parallel", parallel_options(stage.size)):
        writer.parallel(stage.name, writer.fuse(stage.name, outer))
    writer.vectorize(stage.name, last)


def parallel_options(iterations: int) -> tuple[bool, ...]:
    """Waking the other threads takes about as long as this many iterations."""
    return (True,) if iterations > 1 << 16 else (True, False)
