"""Reductions along the rows of the output, in one kernel: softmax, norms and plain sums.

blockIdx.x, threadIdx.y: rows
  for each reduction: threadIdx.x takes some of its terms, and the threads join theirs
  threadIdx.x writes some of the row

All other stages are computed again where they are read, so the row comes from L1 after the first.
"""

import math

from tenset.program.expression import loads
from tenset.program.gpus import WARP
from tenset.program.graph import LONG_SUM, ComputeGraph, Stage, inline
from tenset.program.index import Index, Variable
from tenset.program.machine import Machine
from tenset.program.operators.contraction import contraction_of
from tenset.program.steps import Annotation
from tenset.search.gpu.sketch import Feeders, GpuSketch, Values, lanes_for, terms_of
from tenset.search.sketch import is_gathered
from tenset.search.writer import Loop, Writer

_ACROSS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_MOST_UNROLLED = 8
_MOST_REREAD = 8  # times, of a product's weights; more is for the other rules


def rows_rule(graph: ComputeGraph, machine: Machine) -> GpuSketch | None:
    reductions, output = [stage for stage in graph.stages if stage.reduce_axes], graph.output
    product = contraction_of(graph.main_stage)
    if product and math.prod(axis.extent for axis in product.row_axes) > _MOST_REREAD:
        return None
    if graph.task_flops or not reductions or (rows := _row_axes(graph)) is None:
        return None
    terms, feeders = max(map(terms_of, reductions)), Feeders(graph, may_store=False)
    row_count = math.prod(axis.extent for axis in rows)
    along = [axis.extent for axis in output.axes if axis not in rows]
    if terms > LONG_SUM * _ACROSS[-1]:
        return None

    def write(writer: Writer, values: Values) -> None:
        across, head = values["across"], output.name
        names = {stage.name: stage for stage in reductions if stage is not output}
        if output.reduce_axes:
            names[writer.cache_write(head, len(output.axes))] = output
        loops = dict(zip(output.axes, writer.loops(head), strict=True))
        others = [loops[axis] for axis in output.axes if axis not in rows]
        writer.reorder(head, [*(loops[axis] for axis in rows), *others])
        together = min(max(values["threads"] // across, 1), row_count)
        fused = writer.fuse(head, [loops[axis] for axis in rows])
        blocks, row = writer.tile(head, fused, row_count, together)
        writer.bind(head, blocks, Annotation.BLOCK_X)
        writer.bind(head, row, Annotation.THREAD_Y)
        if math.prod(along) > 1:
            _share(writer, head, others, along, across, values["vectors"])
        for name, stage in names.items():
            writer.compute_at(name, head, row)
            extents = [axis.extent for axis in stage.reduce_axes]
            own = writer.loops(name)[len(stage.axes) :]
            _share(writer, name, own, extents, across, values["vectors"])
        feeders.write(writer, values)

    fitting = [n for n in _ACROSS if terms <= n * LONG_SUM and n < 2 * terms]
    across = [n for n in fitting if n >= min(WARP, fitting[-1]) // 8]
    return GpuSketch({"across": across, "threads": (32, 128, 256), "vectors": (True, False)}, write)


def _share(
    writer: Writer, stage: str, loops: list[Loop], extents: list[int], threads: int, vectors: bool
) -> None:
    """Neighbouring threads take neighbouring vectors."""
    lanes, count = lanes_for(extents[-1]) if vectors else 1, math.prod(extents)
    last, lane = writer.split(stage, loops[-1], extents[-1], lanes)
    turns = min(-(-count // (lanes * threads)), _MOST_UNROLLED)
    fused = writer.fuse(stage, [*loops[:-1], last])
    rest, thread = writer.split(stage, fused, count // lanes, threads)
    writer.unroll(stage, writer.split(stage, rest, -(-count // (lanes * threads)), turns)[1])
    writer.bind(stage, thread, Annotation.THREAD_X)
    writer.vectorize(stage, lane)


def _row_axes(graph: ComputeGraph) -> list[Variable] | None:
    """The output's axes that say which element of each reduction is needed. None if a row needs
    several elements of one."""
    output = graph.output
    computed = [stage for stage in graph.stages if stage.body and stage is not output]
    if any(is_gathered(graph, stage) for stage in computed):
        return None
    inlined = {stage.name: stage for stage in computed if not stage.reduce_axes}
    needed: dict[str, tuple[Index, ...]] = {output.name: tuple(map(Index.of, output.axes))}

    def follows(stage: Stage) -> bool:
        assert stage.body
        values = dict(zip(stage.axes, needed[stage.name], strict=True))
        for load in loads(inline(stage.body, inlined)):
            if graph.by_name[load.tensor].reduce_axes:
                indices = [index for index in load.indices if isinstance(index, Index)]
                at = tuple(index.substitute(values) for index in indices)
                is_one = all(index.variables.isdisjoint(stage.reduce_axes) for index in indices)
                if not is_one or needed.setdefault(load.tensor, at) != at:
                    return False
        return True

    heads = [output, *(stage for stage in reversed(computed) if stage.reduce_axes)]
    if not all(stage.name in needed and follows(stage) for stage in heads):
        return None
    sums = [needed[stage.name] for stage in heads if stage.reduce_axes]
    used = {axis for indices in sums for index in indices for axis in index.variables}
    return [axis for axis in output.axes if axis in used]
