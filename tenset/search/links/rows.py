"""A stage with no tile: elementwise work, or a reduction such as a softmax's sum along a row."""

from collections.abc import Mapping

from tenset.program.graph import ComputeGraph, Stage
from tenset.program.machine import Machine
from tenset.search.sketch import (
    Choose,
    busy_share,
    is_contiguous,
    lanes_for,
    parallel_options,
    spread,
)
from tenset.search.stretches import LEAST_ITERATIONS, WHOLE, Stretch, stretches_of
from tenset.search.writer import Loop, Writer

_LEAST_VECTORS = 128  # in a stretch of a reduction that is cut


class RowLoops:
    def __init__(
        self, graph: ComputeGraph, stage: Stage, inlined: Mapping[str, Stage], machine: Machine
    ) -> None:
        self._stage, self._output, self._machine = stage, graph.output.name, machine
        self._lanes = lanes_for(stage, machine)
        self.is_across = is_contiguous(graph, stage, inlined)  # so each lane can have its own row
        self._extents = tuple(axis.extent for axis in stage.reduce_axes)
        self._has_lanes_of_rows = self.is_across and (
            stage.shape[-1] >= self._lanes or self._extents[-1:] < (self._lanes,)
        )
        self._stretches = self._stretches_for(machine.cores) if stage.reduce_axes else (WHOLE,)

    def _stretches_for(self, cores: int) -> tuple[Stretch, ...]:
        """Where whole rows would leave cores idle."""
        stage, lanes = self._stage, self._lanes
        jobs, least, unit = stage.size, _LEAST_VECTORS * lanes, 4 * lanes
        if self._has_lanes_of_rows:
            jobs, least, unit = -(-stage.size // lanes), _LEAST_VECTORS, 1
        if stage.iterations < LEAST_ITERATIONS or (busy := busy_share(jobs, cores)) > 0.85:
            return (WHOLE,)
        options = stretches_of(self._extents, jobs, cores, least, unit)
        is_due = options and busy <= 0.5 and False not in parallel_options(stage.iterations)
        return options if is_due else (WHOLE, *options)

    def write(self, writer: Writer, choose: Choose, is_root: bool, row: Loop | None = None) -> None:
        """A stage at the root shares itself out. `row` is a loop of the output to compute it in."""
        stage, name = self._stage, self._stage.name
        count, extents = len(stage.axes), self._extents
        stretch = choose(f"{name}.stretch", self._stretches) if is_root else WHOLE
        if is_cut := stretch != WHOLE:
            name = self._write_stretches(writer, stretch)
            count, extents = count + 1, stretch.inside(stage)
        inner, outer = name, list[Loop]()
        if extents:
            inner, outer = self._reduce(writer, choose, is_root, name, count, extents[-1])
        if row is not None:
            writer.compute_at(name, self._output, row)
        if outer:
            loop = writer.fuse(name, outer) if is_root else outer[-1]
            threads = (True,) if is_cut else parallel_options(stage.iterations)
            if is_root and choose(f"{name}.parallel", threads):
                writer.parallel(name, loop)
            if inner != name:
                writer.compute_at(inner, name, loop)
        elif is_root and not extents:
            spread(writer, stage, self._machine, choose)
        elif not extents:
            writer.vectorize(name, writer.loops(name)[-1])

    def _write_stretches(self, writer: Writer, stretch: Stretch) -> str:
        """Returns the stage of the partial results, which are few enough for one thread to join."""
        stage, name = self._stage, self._stage.name
        partial = stretch.write(writer, name, stage, len(stage.axes) - self._has_lanes_of_rows)
        if self._has_lanes_of_rows:
            *outer, last, partials = writer.loops(name)
            writer.reorder(name, [*outer, partials, last])
            writer.vectorize(name, last)
        return partial

    def _reduce(
        self, writer: Writer, choose: Choose, is_root: bool, name: str, count: int, depth: int
    ) -> tuple[str, list[Loop]]:
        """Of a stage with `count` axes, whose last reduced one is `depth` long. Returns the stage
        that does the work, and the loops outside the reduction."""
        stage, lanes, loops = self._stage, self._lanes, writer.loops(name)
        width = choose(f"{stage.name}.width", (lanes, 2 * lanes, 4 * lanes))
        if self._has_lanes_of_rows:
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
