"""What the rules for GPUs share.

No knob's options depend on another's value, so a sketch is a template too. Where two values do not
go together, the sketch takes the nearest that do.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tenset.backend.cuda.launch import VECTOR
from tenset.program.graph import LONG_SUM, ComputeGraph, Stage, uses
from tenset.program.machine import Machine
from tenset.program.operations import MATH
from tenset.program.steps import Annotation
from tenset.search.sketch import Choose, always_inlined, is_gathered
from tenset.search.writer import Loop, Writer

Knobs = Mapping[str, Sequence[Hashable]]
Values = Mapping[str, Any]

_PARTS = (1, 2, 3, 4, 6, 8, 9, 12, 16, 32, 64, 128, 256)
_LEAST_PART = 64  # terms
_BUSY_OUTPUTS = 4096  # on each multiprocessor; then no sum needs cutting
_FEEDER_THREADS = 128


@dataclass(frozen=True)
class GpuSketch:
    knobs: Knobs
    write: Callable[[Writer, Values], None]

    def __call__(self, writer: Writer, choose: Choose) -> None:
        self.write(writer, {name: choose(name, options) for name, options in self.knobs.items()})


def divisor_near(count: int, most: int) -> int:
    """The largest that is no larger."""
    return next(n for n in range(max(min(most, count), 1), 0, -1) if count % n == 0)


def lanes_for(extent: int) -> int:
    return math.gcd(extent, VECTOR)


def terms_of(stage: Stage) -> int:
    return math.prod(axis.extent for axis in stage.reduce_axes)


def part_counts(stage: Stage, machine: Machine, most_slices: int) -> tuple[int, ...]:
    """For cutting a sum among blocks, whose parts a second kernel adds up. That gives a stage with
    few outputs more threads, and keeps a thread's terms few enough for float32."""
    terms = terms_of(stage)
    least = min(-(-terms // (LONG_SUM * most_slices)), _PARTS[-1])
    most = min(terms // _LEAST_PART, machine.cores * _BUSY_OUTPUTS // stage.size)
    return tuple(count for count in _PARTS if least <= count <= most) or (least,)


def bind_elements(
    writer: Writer, stage: str, loops: Sequence[Loop], count: int, threads: int
) -> Loop:
    """A thread for each of the `count` turns of the outermost loops. Returns the threads' loop."""
    fused = writer.fuse(stage, loops)
    blocks, thread = writer.tile(stage, fused, count, min(threads, count))
    writer.bind(stage, blocks, Annotation.BLOCK_X)
    writer.bind(stage, thread, Annotation.THREAD_X)
    return thread


def write_elements(
    writer: Writer,
    stage: str,
    shape: Sequence[int],
    threads: int,
    vectors: bool = True,
    rows: int = 1,
) -> Loop:
    """A thread for each vector of a stage with no sums, or for one in each of a few rows. Returns
    the threads' loop."""
    loops, counts, own = writer.loops(stage), list(shape), []
    if rows > 1:
        loops[-2], row = writer.tile(stage, loops[-2], shape[-2], rows)
        counts[-2] = -(-shape[-2] // rows)
        writer.unroll(stage, row)
        own.append(row)
    if vectors and shape and (lanes := lanes_for(shape[-1])) > 1:
        loops[-1], lane = writer.split(stage, loops[-1], shape[-1], lanes)
        counts[-1] //= lanes
        writer.vectorize(stage, lane)
        own.append(lane)
    writer.reorder(stage, [*loops, *own])
    return bind_elements(writer, stage, loops, math.prod(counts), threads)


class Feeders:
    """The stages with no sums, but for the output and those that a rule places. Each is inlined,
    unless it is gathered from; a costly one that is read again may have a kernel of its own."""

    def __init__(self, graph: ComputeGraph, placed: Sequence[str] = (), may_store: bool = True):
        self._graph, free = graph, always_inlined(graph)
        self._stages = [
            stage
            for stage in graph.stages
            if stage.body
            and not stage.reduce_axes
            and stage.name not in (*placed, *graph.arguments)
        ]
        self.knobs: Knobs = {
            f"{stage.name}.stored": (False, True)
            for stage in self._stages
            if may_store
            and stage.name not in free
            and stage.body
            and uses(stage.body, *MATH, "pow")
        }

    def stored(self, values: Values) -> list[str]:
        return [
            stage.name
            for stage in self._stages
            if values.get(f"{stage.name}.stored") or is_gathered(self._graph, stage)
        ]

    def write(self, writer: Writer, values: Values) -> None:
        stored = self.stored(values)
        for stage in self._stages:
            if stage.name in stored:
                write_elements(writer, stage.name, stage.shape, _FEEDER_THREADS)
            else:
                writer.inline(stage.name)
