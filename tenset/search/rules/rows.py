"""Any graph, a row at a time: elementwise work, softmax, norms and other reductions.

The rows are the output's axes on which every stage depends. Each thread takes whole rows through
all the stages. Or else each stage runs over everything, in parallel, before the next one starts.
"""

import math

from tenset.program.expression import variables
from tenset.program.graph import ComputeGraph, Stage
from tenset.program.index import Variable
from tenset.program.machine import Machine
from tenset.search.chain import Chain, chain_of
from tenset.search.links.rows import RowLoops
from tenset.search.sketch import (
    Choose,
    Sketch,
    always_inlined,
    lanes_for,
    loads_after_inlining,
    parallel_options,
)
from tenset.search.writer import Loop, Writer

_SMALL = 1 << 16  # iterations; so little work needs no rows to share out


def rows_rule(graph: ComputeGraph, machine: Machine) -> Sketch | None:
    main, chain = graph.main_stage, chain_of(graph)
    if main.routine or (chain and not _is_narrow(chain, machine)):
        return None
    return _sketch(graph, machine, needs_rows=main.iterations > _SMALL)


def _is_narrow(chain: Chain, machine: Machine) -> bool:
    """Under a vector of columns, dot products may beat tiles. But a transform needs its tiles."""
    main, kinds = chain.graph.main_stage, {link.kind for link in chain.links}
    return main.shape[-1:] < (lanes_for(main, machine),) and "transform" not in kinds


def generic_sketch(graph: ComputeGraph, machine: Machine) -> Sketch:
    """For a graph that no rule fits. It is at least parallel and vectorized."""
    sketch = _sketch(graph, machine, needs_rows=False)
    assert sketch
    return sketch


def _sketch(graph: ComputeGraph, machine: Machine, needs_rows: bool) -> Sketch | None:
    inlined, output = always_inlined(graph), graph.output
    stored = [stage for stage in graph.stages if stage.body and stage.name not in inlined]
    shared = _shared_axes(graph, stored, inlined)
    row_count = math.prod(output.shape[axis] for axis in shared)
    can_fuse = len(stored) > 1 and row_count > 1 and not output.reduce_axes
    if needs_rows and len(stored) > 1 and not can_fuse:
        return None
    stages = [RowLoops(graph, stage, inlined, machine) for stage in stored]
    work = sum(stage.iterations for stage in stored)
    widths = tuple(lanes_for(graph.main_stage, machine) * vectors for vectors in (1, 2, 4))

    def write_rows(writer: Writer, choose: Choose) -> Loop:
        loops = writer.loops(output.name)
        rows = [loops[axis] for axis in shared]
        rest = [loop for loop in loops if loop not in rows]
        if loops[-1] in rows and all(each.is_across for each in stages):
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

    def sketch(writer: Writer, choose: Choose) -> None:
        for name in inlined:
            writer.inline(name)
        row = (
            write_rows(writer, choose) if can_fuse and choose("fuse", (True, True, False)) else None
        )
        for each in reversed(stages if row is None else stages[:-1]):
            each.write(writer, choose, row is None, row)

    return sketch


def _shared_axes(graph: ComputeGraph, stored: list[Stage], inlined: dict[str, Stage]) -> list[int]:
    """The output's axes along which no stage would be computed twice.

    In a softmax, `y[i, j]` reads `sum[i]`. So i is shared, and j is not: each j would sum again.
    """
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
