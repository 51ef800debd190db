"""A product of matrices, as Ansor tiles one for a GPU.

blockIdx.x: batches, parts of the sum, and tiles of rows and of columns
  for each stretch of the sum:
    all threads fetch both operands' tiles into shared memory, a vector each
    threadIdx.y takes a slice of the stretch, and threadIdx.x a tile in registers
  join the slices, and apply the epilogue

A thread's rows lie a block's threads apart, and so do its vectors of columns. Neighbouring threads
then read other banks of shared memory, and write whole lines.
"""

import math
from collections.abc import Sequence
from itertools import product

from tenset.backend.cuda.launch import VECTOR
from tenset.program.expression import Load, loads
from tenset.program.graph import LONG_SUM, ComputeGraph, Stage, inline
from tenset.program.index import Index, Variable, flatten
from tenset.program.machine import Machine
from tenset.program.operators.matrix import is_matrix
from tenset.program.steps import PREFETCH, Annotation
from tenset.search.gpu.sketch import (
    Feeders,
    GpuSketch,
    Knobs,
    Values,
    divisor_near,
    lanes_for,
    part_counts,
    terms_of,
    write_elements,
)
from tenset.search.writer import Loop, Writer

_MOST_SIDE, _MOST_WASTE = 128, 1.15  # of a block's tile; by tiles that overlap at the edge
_MOST_SLICES, _LEAST_STEP = 16, 4
_STAGED_FLOATS, _MOST_FETCHED = 8192, 32  # by a block, and by one of its threads
_SUM_THREADS = 128

Side = tuple[int, ...]  # a thread's vectors, the threads, and the lanes


def tiles_rule(graph: ComputeGraph, machine: Machine) -> GpuSketch | None:
    main, output = graph.main_stage, graph.output
    if not is_matrix(graph):
        return None
    tiles = Tiles(main, [_fetched_lanes(graph, name) for name in main.producers])
    feeders = Feeders(graph)
    parts = [each for each in part_counts(main, machine, _MOST_SLICES) if tiles.depth % each == 0]

    def write(writer: Writer, values: Values) -> None:
        if values["parts"] == 1:
            tiles.write(writer, values, output.name, main.name)
        else:
            depth, rank = tiles.depth // values["parts"], len(main.axes)
            part, _ = writer.split(main.name, writer.loops(main.name)[-1], tiles.depth, depth)
            partial = writer.rfactor(main.name, part, rank, axis=0)
            tiles.write(writer, values, partial, writer.cache_write(partial, rank + 1), depth)
            thread = write_elements(writer, output.name, output.shape, _SUM_THREADS)
            writer.compute_at(main.name, output.name, thread)
            *spatial, part = writer.loops(main.name)
            writer.reorder(main.name, [part, *spatial])
            writer.unroll(main.name, *[part] * (values["parts"] <= _MOST_FETCHED))
            writer.vectorize(main.name, spatial[-1])
        feeders.write(writer, values)

    return GpuSketch({**tiles.knobs, "parts": parts or [1], **feeders.knobs}, write)


def _sides(extent: int, *options: Sequence[int]) -> list[Side]:
    """Those that waste little. On a long axis, none is tiny."""
    sides = [each for each in product(*options) if math.prod(each) <= min(extent, _MOST_SIDE)]
    longest = max(map(math.prod, sides))
    waste = {
        side: -(-extent // length) * length / extent
        for side in sides
        if (length := math.prod(side)) * 8 >= longest
        and (side[0] > 1 or side[2] > 1 or length < 16)
    }
    return [side for side in waste if waste[side] <= max(_MOST_WASTE, min(waste.values()))]


class Tiles:
    def __init__(self, stage: Stage, lanes: Sequence[int]) -> None:
        """Each operand's last two axes are the sum's and its own. `lanes` is what a thread can
        fetch of each at once."""
        self._stage, self._operands, self._lanes = stage, stage.loads, lanes
        self.depth, term = terms_of(stage), Index.of(stage.reduce_axes[0])
        own = stage.loads[0].indices[-2:]
        (self._row,) = (at for at, axis in enumerate(stage.axes) if Index.of(axis) in own)
        self._is_by_terms = [load.indices[-1] == term for load in stage.loads]
        rows, columns = stage.shape[self._row], stage.shape[-1]
        across = (1, 2, 4, 6, 8, 16, 32)
        if self._is_by_terms[1] or columns < VECTOR:
            tile_x = _sides(columns, (1, 2, 4, 8), across, (1,))
        else:
            tile_x = _sides(columns, (1, 2), across, (VECTOR,))
        self.knobs: Knobs = {
            "tile_y": _sides(rows, (1, 2, 4, 7, 8), (1, 2, 4, 7, 8, 16), (1,)),
            "tile_x": tile_x,
            "threads": (64, 128, 256, 512),
            "step": (8, 16, 32),
        }

    def write(self, writer: Writer, values: Values, head: str, sums: str, depth: int = 0) -> None:
        """`head` stores what `sums` computes. With a `depth`, both have an axis of parts first."""
        sides = values["tile_y"], values["tile_x"]
        threads = math.prod(side[1] for side in sides)
        writer.compute_at(sums, head, self._write_head(writer, head, sides, bool(depth)))
        depth = depth or self.depth
        slices, step = _stretch(depth, threads, sum(map(math.prod, sides)), values)
        *spatial, terms = writer.loops(sums)
        stretch, part, term = writer.split(sums, terms, depth, slices, step)
        writer.reorder(sums, [stretch, part, term, *spatial])
        writer.unroll(sums, term, *([part] if slices == 1 else []), spatial[-1])
        if slices > 1:
            writer.bind(sums, part, Annotation.THREAD_Y)
        writer.pragma(sums, stretch, PREFETCH)
        for number, load in enumerate(self._operands):
            lengths = math.prod(sides[number]), min(slices * step, depth)
            length = lengths[self._is_by_terms[number]]
            copy = writer.share(load.tensor, len(load.indices), sums)
            writer.compute_at(copy, sums, stretch)
            lanes = math.gcd(self._lanes[number], length)
            _write_fetch(writer, copy, math.prod(lengths), length, lanes, slices, threads)

    def _write_head(self, writer: Writer, head: str, sides: Sequence[Side], is_cut: bool) -> Loop:
        *batch, column = writer.loops(head)
        row, shape = batch.pop(self._row + is_cut), self._stage.shape
        (rows, columns), row_count = map(math.prod, sides), shape[self._row]
        y_block, row = writer.tile(head, row, row_count, rows)
        x_block, column = writer.tile(head, column, shape[-1], columns)
        y_own, y_thread = writer.split(head, row, rows, sides[0][1])
        x_own, x_thread, lane = writer.split(head, column, columns, *sides[1][1:])
        blocks = [*batch, y_block, x_block]
        writer.reorder(head, [*blocks, y_own, x_own, y_thread, x_thread, lane])
        writer.bind(head, writer.fuse(head, blocks), Annotation.BLOCK_X)
        writer.bind(head, writer.fuse(head, [y_own, x_own]), Annotation.VTHREAD)
        writer.bind(head, thread := writer.fuse(head, [y_thread, x_thread]), Annotation.THREAD_X)
        writer.vectorize(head, lane)
        return thread


def _stretch(depth: int, threads: int, side_sum: int, values: Values) -> tuple[int, int]:
    """The slices, and each one's terms in a stretch. They divide the sum if that is cheap."""
    room = max(_STAGED_FLOATS // side_sum, 1)
    wanted = max(values["threads"] // threads, -(-depth // LONG_SUM))
    most = max(min(wanted, _MOST_SLICES, depth // _LEAST_STEP, room // _LEAST_STEP), 1)
    slices = divisor_near(depth // lanes_for(depth), most)
    slices = slices if 2 * slices > most else most
    most = max(min(values["step"], room // slices, _MOST_FETCHED * threads // side_sum), 1)
    each = -(-depth // slices)
    lanes = lanes_for(each) if most >= VECTOR else 1
    step = divisor_near(each // lanes, most // lanes) * lanes
    return slices, step if 3 * step > min(most, each) else min(most, each)


def _write_fetch(
    writer: Writer, copy: str, count: int, length: int, lanes: int, slices: int, threads: int
) -> None:
    *outer, last = writer.loops(copy)
    vectors, lane = writer.split(copy, last, length, lanes)
    fused = writer.fuse(copy, [*outer, vectors])
    turn, y, x = writer.split(copy, fused, count // lanes, slices, threads)
    writer.unroll(copy, turn)
    writer.bind(copy, y, Annotation.THREAD_Y)
    writer.bind(copy, x, Annotation.THREAD_X)
    writer.vectorize(copy, lane)


def _fetched_lanes(graph: ComputeGraph, name: str) -> int:
    """The elements of an operand's rows that are neighbours in memory. A weight's all are."""
    operand = graph.by_name[name]
    sources = {stage.name: stage for stage in graph.stages if stage.body and not stage.reduce_axes}
    *outer, last = operand.axes
    lanes = lanes_for(last.extent)
    lane, vector = Variable("#lane", lanes), Variable("#vector", last.extent // lanes)
    element = operand(*map(Index.of, outer), Index.of(vector) * lanes + Index.of(lane))

    def is_in_order(load: Load) -> bool:
        tensor = graph.by_name[load.tensor]
        indices = [index if isinstance(index, Index) else Index() for index in load.indices]
        return tensor.is_weight or flatten(indices, tensor.shape).stride(lane) in (0, 1)

    return lanes if all(map(is_in_order, loads(inline(element, sources)))) else 1
