"""Any graph, straight from global memory: elementwise work, pools, depthwise and thin products.

Each reduction is a kernel, and the last one has the epilogue too:

blockIdx.x, threadIdx.x: a few rows of a vector of outputs, in registers
  threadIdx.y takes some of the terms, and the threads join theirs
"""

import math
from collections.abc import Hashable, Sequence

from tenset.program.graph import LONG_SUM, ComputeGraph, Stage
from tenset.program.machine import Machine
from tenset.program.operators.contraction import epilogue_of
from tenset.program.steps import Annotation
from tenset.search.gpu.sketch import (
    Feeders,
    GpuSketch,
    Values,
    part_counts,
    terms_of,
    write_elements,
)
from tenset.search.sketch import is_gathered
from tenset.search.writer import Loop, Writer

_SLICES = (1, 2, 4, 8, 16, 32, 64)
_LEAST_THREADS, _LEAST_TERMS = 2, 2  # along x, and of each slice
_MOST_UNROLLED = 50  # terms, which a window of 7 x 7 has
_LOADS_AHEAD = 8  # terms, where they are more


def direct_rule(graph: ComputeGraph, machine: Machine) -> GpuSketch | None:
    output, feeders = graph.output, Feeders(graph)
    if output.routine:  # whose threads are its own
        return GpuSketch({}, lambda writer, values: None)
    if graph.task_flops:  # another variant, which is there to be tiled
        return None
    reductions = [stage for stage in graph.stages if stage.reduce_axes]
    knobs: dict[str, Sequence[Hashable]] = {"threads": (64, 128, 256), "vectors": (True, False)}
    for stage in reductions:
        prefix = f"{stage.name}." * (len(reductions) > 1)
        slices = [n for n in _SLICES if n == 1 or n * _LEAST_TERMS <= terms_of(stage)]
        rows = [n for n in (1, 2, 4, 7) if n <= (1, 1, *stage.shape)[-2]]
        parts = part_counts(stage, machine, _SLICES[-1])
        knobs |= {f"{prefix}slices": slices, f"{prefix}rows": rows, f"{prefix}parts": parts}
    last = reductions[-1] if reductions else None
    epilogue = epilogue_of(graph, last) if last and not is_gathered(graph, last) else None

    def write(writer: Writer, values: Values) -> None:
        stored = feeders.stored(values)
        is_fused = bool(epilogue) and not any(stage.name in stored for stage in epilogue or ())
        for stage in reductions:
            prefix = f"{stage.name}." * (len(reductions) > 1)
            own = {name.removeprefix(prefix): value for name, value in values.items()}
            _write_reduction(writer, stage, output if is_fused and stage is last else stage, own)
        if not (is_fused or output.reduce_axes):
            write_elements(writer, output.name, output.shape, values["threads"], values["vectors"])
        feeders.write(writer, values)

    return GpuSketch({**knobs, **feeders.knobs}, write)


def _write_reduction(writer: Writer, stage: Stage, head: Stage, values: Values) -> None:
    name, rank, extents = stage.name, len(stage.axes), [x.extent for x in stage.reduce_axes]
    rows, slices, terms = values["rows"], values["slices"], terms_of(stage)
    if values["parts"] > 1:
        length = -(-terms // values["parts"])
        fused = writer.fuse(name, writer.loops(name)[rank:])
        part, _ = writer.split(name, fused, terms, length)
        partial, extents = writer.rfactor(name, part, rank, axis=0), [-(-terms // length)]
        sums, shape = writer.cache_write(partial, rank + 1), (*extents, *stage.shape)
        _write_kernel(writer, partial, sums, shape, [length], values, rows, slices)
        rows, slices = 1, max(extents[0] // _LOADS_AHEAD, 1)
    sums = writer.cache_write(name, rank) if head is stage else name
    _write_kernel(writer, head.name, sums, stage.shape, extents, values, rows, slices)


def _write_kernel(
    writer: Writer,
    head: str,
    sums: str,
    shape: Sequence[int],
    extents: list[int],
    values: Values,
    rows: int,
    slices: int,
) -> None:
    terms = math.prod(extents)
    slices = min(max(slices, -(-terms // LONG_SUM)), _SLICES[-1], terms)
    threads = max(values["threads"] // slices, _LEAST_THREADS)
    thread = write_elements(writer, head, shape, threads, values["vectors"], rows)
    writer.compute_at(sums, head, thread)
    loops = writer.loops(sums)
    spatial, summed = loops[: len(shape)], loops[len(shape) :]
    shared: list[Loop] = []
    if slices > 1:
        if extents[-1] % slices:
            summed, extents = [writer.fuse(sums, summed)], [terms]
        summed[-1], *shared = writer.split(sums, summed[-1], extents[-1], slices)
        extents = [*extents[:-1], -(-extents[-1] // slices)]
        writer.bind(sums, shared[0], Annotation.THREAD_Y)
    if extents[-1] > _MOST_UNROLLED:
        summed[-1:] = writer.split(sums, summed[-1], extents[-1], _LOADS_AHEAD)
        extents = [*extents[:-1], -(-extents[-1] // _LOADS_AHEAD), _LOADS_AHEAD]
    unrolled = [x for at, x in enumerate(summed) if math.prod(extents[at:]) <= _MOST_UNROLLED]
    writer.reorder(sums, [*shared, *summed, *spatial])
    writer.unroll(sums, *unrolled, *spatial[-2:-1])
    if spatial:
        writer.vectorize(sums, spatial[-1])
