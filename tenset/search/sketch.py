"""What sketch rules share: a way to choose, and a reading of the graph.

A sketch is a function that writes steps, and asks `choose` wherever it has a choice. Sampling
answers at random. Mutation answers as a parent did, but for a choice or two.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Protocol, TypeVar

from tenset.program.expression import Load, loads, variables
from tenset.program.graph import ComputeGraph, Stage, inline, uses
from tenset.program.index import Index, flatten
from tenset.program.machine import Machine
from tenset.program.operations import MATH
from tenset.search.writer import Writer

Option = TypeVar("Option", bound=Hashable)


class Choose(Protocol):
    def __call__(self, name: str, options: Sequence[Option]) -> Option:
        """One of the options. Repeat an option to make it likelier."""


Sketch = Callable[[Writer, Choose], None]
Rule = Callable[[ComputeGraph, Machine], Sketch | None]


@cache
def block_sizes(count: int) -> tuple[int, ...]:
    """Ways to group `count` tiles that leave little idle: small blocks, and a few large ones.

    14 tiles give 1, 2, 3, 5, 7 and 14. Blocks of 4 would cover 16, which is over 12% too many.
    """
    small = (1, 2, 3, 4, 6, 8, 12, 16)
    sizes = {*small, *(-(-count // blocks) for blocks in (*small, 24, 32, 48, 64))}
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


def is_gathered(graph: ComputeGraph, stage: Stage) -> bool:
    return any(
        load.tensor == stage.name and not all(isinstance(i, Index) for i in load.indices)
        for consumer in graph.consumers(stage.name)
        for load in consumer.loads
    )


def loads_after_inlining(stage: Stage, inlined: Mapping[str, Stage]) -> list[Load]:
    is_changed = any(name in inlined for name in stage.producers)
    return loads(inline(stage.body, inlined)) if stage.body and is_changed else stage.loads


def lanes_for(stage: Stage, machine: Machine) -> int:
    """Those of its own type. But a float64 sum of float32 values loads whole registers of them."""
    floats = (load.dtype for load in stage.loads if load.dtype.is_float and stage.reduce_axes)
    return max(map(machine.lanes_of, (stage.dtype, *floats)))


def is_contiguous(graph: ComputeGraph, stage: Stage, inlined: Mapping[str, Stage]) -> bool:
    """Whether a vector along the last axis loads in one piece. Weights do: they are packed to fit.

    In a 4 x 6 tensor `x[i, j]` is at `6*i + j`: it does along j, and not along i. Along an axis
    that it lacks it is one value for all lanes, which does too.
    """
    if not stage.axes:
        return False
    axis = stage.axes[-1]
    for load in loads_after_inlining(stage, inlined):
        tensor = graph.by_name[load.tensor]
        indices = [index if isinstance(index, Index) else Index() for index in load.indices]
        if any(axis in variables(index) for index in load.indices if not isinstance(index, Index)):
            return False
        if not tensor.is_weight and (flatten(indices, tensor.shape).stride(axis) or 0) > 1:
            return False
    return axis.extent > 1


def spread(writer: Writer, stage: Stage, machine: Machine, choose: Choose) -> None:
    """A stage at the root with no reduction: vectorize its last axis, and share out the rest.

    On 2 cores of 8 lanes, 3 x 640 has too few rows, so its jobs are 3 x 20 chunks of 32. And
    56 x 56 x 24 has plenty, so its jobs are 56 planes.
    """
    if not stage.axes:
        return
    *outer, last = writer.loops(stage.name)
    lanes, rows = machine.lanes_of(stage.dtype), stage.size // stage.shape[-1]
    is_short = rows < 4 * machine.cores or busy_share(rows, machine.cores) < 0.88
    if is_short and stage.shape[-1] >= 16 * lanes:
        chunks, last = writer.tile(stage.name, last, stage.shape[-1], 4 * lanes)
        outer.append(chunks)
    elif len(outer) > 1 and rows // stage.shape[-2] >= 8 * machine.cores:
        outer.pop()  # a short last axis would leave each job too little to do
    if outer and choose(f"{stage.name}.parallel", parallel_options(stage.size)):
        writer.parallel(stage.name, writer.fuse(stage.name, outer))
    writer.vectorize(stage.name, last)


def busy_share(jobs: int, cores: int) -> float:
    """Of the cores' time: 20 jobs on 18 cores take as long as 36 would."""
    return jobs / (-(-jobs // cores) * cores)


def parallel_options(iterations: int) -> tuple[bool, ...]:
    """Waking the other threads takes about as long as this many iterations."""
    return (True,) if iterations > 1 << 16 else (True, False)
