"""Any graph, a row at a time: elementwise work, softmax, norms and other reductions.

The rows are the output's axes on which every stage depends. Each thread takes whole rows through
all the stages. Or else each stage runs over everything, in parallel, before the next one starts.
"""

import math

from tenset.program.expression import variables
from tenset.program.graph import ComputeGraph, Stage
from tenset.program.index import Variable
from tenset.program.machine import Machine
from tenset.search.rules.register_tile import register_tile_rule
from tenset.search.sketch import (
    Choose,
    Sketch,
    always_inlined,
    is_contiguous,
    is_winograd,
    loads_after_inlining,
    parallel_options,
    spread,
)
from tenset.search.writer import Loop, Writer

_SMALL = 1 << 16  # iterations; so little work needs no rows to share out


def rows_rule(graph: ComputeGraph, machine: Machine) -> Sketch | None:
    main = graph.main_stage
    is_narrow = main.shape[-1:] < (machine.lanes,)  # then its dot products vectorize better
    if main.routine or is_winograd(graph) or (not is_narrow and register_tile_rule(graph, machine)):
        return None
    return _sketch(graph, machine, needs_rows=main.iterations > _SMALL)


def generic_sketch(graph: ComputeGraph, machine: Machine) -> Sketch:
    """For a graph that no rule fits. It is at least parallel and vectorized."""
    sketch = _sketch(graph, machine, needs_rows=False)
    assert sketch
    return sketch


def _sketch(graph: ComputeGraph, machine: Machine, needs_rows: bool) -> Sketch | None:
    inlined, output = always_inlined(graph), graph.output
    stored = [stage for stage in graph.stages if stage.body and stage.name not in inlined]
    reads = {stage.name: loads_after_inlining(stage, inlined) for stage in stored}
    shared = _shared_axes(graph, stored, inlined)
    row_count = math.prod(output.shape[axis] for axis in shared)
    can_fuse = len(stored) > 1 and row_count > 1 and not output.reduce_axes
    if needs_rows and len(stored) > 1 and not can_fuse:
        return None
    is_across = {
        stage.name: bool(stage.axes) and is_contiguous(graph, reads[stage.name], stage.axes[-1])
        for stage in stored
    }
    work = sum(stage.iterations for stage in stored)
    widths = tuple(machine.lanes * vectors for vectors in (1, 2, 4))

    def write_rows(writer: Writer, choose: Choose) -> Loop:
        loops = writer.loops(output.name)
        rows = [loops[axis] for axis in shared]
        rest = [loop for loop in loops if loop not in rows]
        if loops[-1] in rows and all(is_across[stage.name] for stage in stored):
            rows[-1], last = writer.tile(
                output.name, rows[-1], output.shape[-1], choose("width", widths)
            )
            rest.append(last)
        writer.reorder(output.name, rows + rest)
        row = writer.fuse(output.name, rows)
        if choose("parallel", parallel_options(work)):
            writer.parallel(output.name, row)
        if rest:
            writer.vectorize(output.name, rest[-1])
        return row

    def write_reduction(writer: Writer, choose: Choose, stage: Stage, row: Loop | None) -> None:
        name, count = stage.name, len(stage.axes)
        loops, depth = writer.loops(name), stage.reduce_axes[-1].extent
        width = choose(f"{name}.width", widths)
        inner = name
        if is_across[name] and (stage.shape[-1] >= machine.lanes or depth < machine.lanes):
            outer, last = loops[: count - 1], loops[count - 1]
            if row is None:
                chunks, last = writer.split(name, last, stage.shape[-1], width)
                outer.append(chunks)
            writer.reorder(name, [*outer, *loops[count:], last])
            writer.vectorize(name, last)
        elif depth >= machine.lanes:  # partial results in the lanes, and then one across them
            width = min(width, depth // machine.lanes * machine.lanes)
            inner = writer.rfactor(name, writer.split(name, loops[-1], depth, width)[1], count)
            partial = writer.loops(inner)
            writer.reorder(inner, [*partial[:count], *partial[count + 1 :], partial[count]])
            writer.vectorize(inner, partial[count])
            outer = writer.loops(name)[:count]
        else:
            outer = loops[:count]
        if row is not None:
            writer.compute_at(name, output.name, row)
        if outer:
            loop = outer[-1] if row is not None else writer.fuse(name, outer)
            if row is None and choose(f"{name}.parallel", parallel_options(stage.iterations)):
                writer.parallel(name, loop)
            if inner != name:
                writer.compute_at(inner, name, loop)

    def sketch(writer: Writer, choose: Choose) -> None:
        for name in inlined:
            writer.inline(name)
        row = (
            write_rows(writer, choose) if can_fuse and choose("fuse", (True, True, False)) else None
        )
        for stage in reversed(stored[:-1] if row is not None else stored):
            if stage.reduce_axes:
                write_reduction(writer, choose, stage, row)
            elif row is not None:
                writer.compute_at(stage.name, output.name, row)
                writer.vectorize(stage.name, writer.loops(stage.name)[-1])
            elif stage.axes:
                spread(writer, stage, machine, choose)

    return sketch


def _shared_axes(graph: ComputeGraph, stored: list[Stage], inlined: dict[str, Stage]) -> list[int]:
    """The output's axes along which no stage would be computed twice."""
    output = graph.output
    sources: dict[str, dict[Variable, set[Variable]]] = {
        output.name: {axis: {axis} for axis in output.axes}
    }
    shared = set(output.axes)
    for stage in reversed(stored):
        own = sources.get(stage.name, {})
        for load in loads_after_inlining(stage, inlined):
            producer = graph.by_name[load.tensor]
            if producer.body:
                reached = [
                    set().union(*(own.get(each, set()) for each in variables(index)))
                    for index in load.indices
                ]
                known = sources.setdefault(
                    producer.name, dict(zip(producer.axes, reached, strict=True))
                )
                shared &= set().union(
                    *(each & known[axis] for axis, each in zip(producer.axes, reached, strict=True))
                )
    return [position for position, axis in enumerate(output.axes) if axis in shared]
