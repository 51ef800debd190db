"""A stage with no tile: elementwise work, or a reduction such as a softmax's sum along a row."""

from collections.abc import Mapping

from tenset.program.graph import ComputeGraph, Stage
from tenset.program.machine import Machine
from tenset.search.sketch import Choose, is_contiguous, lanes_for, parallel_options, spread
from tenset.search.writer import Loop, Writer


class RowLoops:
    def __init__(
        self, graph: ComputeGraph, stage: Stage, inlined: Mapping[str, Stage], machine: Machine
    ) -> None:
        self._stage, self._output, self._machine = stage, graph.output.name, machine
        self._lanes = lanes_for(stage, machine)
        self.is_across = is_contiguous(graph, stage, inlined)  # so each lane can have its own row

    def write(self, writer: Writer, choose: Choose, is_root: bool, row: Loop | None = None) -> None:
        """A stage at the root shares itself out. `row` is a loop of the output to compute it in."""
        stage, name = self._stage, self._stage.name
        inner, outer = self._reduce(writer, choose, is_root) if stage.reduce_axes else (name, [])
        if row is not None:
            writer.compute_at(name, self._output, row)
        if outer:
            loop = writer.fuse(name, outer) if is_root else outer[-1]
            if is_root and choose(f"{name}.parallel", parallel_options(stage.iterations)):
                writer.parallel(name, loop)
            if inner != name:
                writer.compute_at(inner, name, loop)
        elif is_root and not stage.reduce_axes:
            spread(writer, stage, self._machine, choose)
        elif not stage.reduce_axes:
            writer.vectorize(name, writer.loops(name)[-1])

    def _reduce(self, writer: Writer, choose: Choose, is_root: bool) -> tuple[str, list[Loop]]:
        """Returns the stage that does the work, and the loops outside the reduction."""
        stage, lanes = self._stage, self._lanes
        name, count, depth = stage.name, len(stage.axes), stage.reduce_axes[-1].extent
        loops, width = writer.loops(name), choose(f"{name}.width", (lanes, 2 * lanes, 4 * lanes))
        if self.is_across and (stage.shape[-1] >= lanes or depth < lanes):
            *outer, last = loops[:count]
            if is_root:
                chunks, last = writer.split(name, last, stage.shape[-1], width)
                outer.append(chunks)
            writer.reorder(name, [*outer, *loops[count:], last])
            writer.vectorize(name, last)
            return name, outer
        if depth < lanes:
            return name, loops[:count]
        # Partial results in the lanes, and then one across them. A row of 20 on 8 lanes has at
        # most 16, since a part of a vector would be scalars.
        width = min(width, depth // lanes * lanes)
        partial = writer.rfactor(name, writer.split(name, loops[-1], depth, width)[1], count)
        loops = writer.loops(partial)
        writer.reorder(partial, [*loops[:count], *loops[count + 1 :], loops[count]])
        writer.vectorize(partial, loops[count])
        return partial, writer.loops(name)[:count]
