"""One reduction whose last axis vectorizes: a matmul, a convolution of any kind, or a pool.

parallel blocks of rows and columns:
  for tiles in the block, by rows or by columns:
    for reduction:
      unroll rows: vectorize columns: accumulators += ...
    unroll rows: vectorize columns: output = epilogue(accumulators)
"""

import math
from functools import cache

from tenset.program.graph import ComputeGraph, Stage
from tenset.program.index import Index, Nonlinear
from tenset.program.machine import Machine
from tenset.program.operators.contraction import contraction_of
from tenset.program.steps import PREFETCH
from tenset.search.frame import frame_of
from tenset.search.sketch import Choose, Sketch, block_sizes, is_winograd, parallel_options
from tenset.search.writer import Loop, Writer

MAX_UNROLLED = 320  # vector statements; more overflow the decoded-instruction cache


def register_tile_rule(graph: ComputeGraph, machine: Machine) -> Sketch | None:
    frame = None if is_winograd(graph) else frame_of(graph)
    if not frame or not frame.vectorizes:
        return None
    reduction = frame.reduction
    tiling = Tiling(graph, reduction, machine)

    def sketch(writer: Writer, choose: Choose) -> None:
        places = {name: choose(f"{name}.place", each) for name, each in frame.places.items()}
        host, inner = frame.open(writer, places)
        is_parallel = choose("parallel", parallel_options(reduction.iterations // 8))
        loops = tiling.write(writer, choose, host, inner, reduction.shape, is_parallel)
        frame.close(writer, places, loops, machine, choose)

    return sketch


class Tiling:
    """Tiles a stage that reads a reduction element by element, and puts the reduction inside."""

    def __init__(self, graph: ComputeGraph, reduction: Stage, machine: Machine) -> None:
        self._machine, self._reduction = machine, reduction
        contraction = contraction_of(reduction)
        rows = contraction.row_axes if contraction else reduction.axes[:-1]
        self._rows = [reduction.axes.index(axis) for axis in rows if axis.extent > 1]
        self._streams = contraction is None or contraction.is_depthwise
        self._has_weights = any(graph.by_name[name].is_weight for name in reduction.producers)
        # A grouped convolution's tile stays in one group, so that its columns share their data.
        self._group = math.gcd(
            *(
                atom.constant
                for load in reduction.loads
                for index in load.indices
                if isinstance(index, Index)
                for atom, _ in index.terms
                if isinstance(atom, Nonlinear) and reduction.axes[-1] in atom.operand.variables
            )
        )

    def write(
        self,
        writer: Writer,
        choose: Choose,
        host: str,
        inner: str,
        shape: tuple[int, ...],
        is_parallel: bool,
    ) -> tuple[Loop, Loop]:
        """Returns the host's loop over blocks, and the one over lines of tiles in a block."""
        *leading, column = writer.loops(host)
        row_axis = self._rows[-1] if self._rows else None
        height = 1 if row_axis is None else shape[row_axis]
        rows, columns = choose(
            "tile", _tiles(self._machine, height, shape[-1], self._group, self._streams)
        )
        block = choose("column_block", block_sizes(-(-shape[-1] // columns)))
        column_blocks, column_tiles, column = writer.tile(host, column, shape[-1], block, columns)
        row_blocks, row_tiles, tile = [], [], []
        for axis in self._rows:
            if axis == row_axis:
                block = choose("row_block", block_sizes(-(-height // rows)))
                *pieces, row = writer.tile(host, leading[axis], height, block, rows)
                tile.append(row)
            else:
                block = choose(f"block{axis}", (1, *block_sizes(shape[axis])))
                pieces = writer.split(host, leading[axis], shape[axis], block)
            row_blocks.append(pieces[0])
            row_tiles.append(pieces[1])
        batch = [loop for axis, loop in enumerate(leading) if axis not in self._rows]
        blocks = batch + _either_way(
            choose("columns_first", (False, True)), row_blocks, column_blocks
        )
        tiles = _either_way(choose("by_columns", (False, True)), row_tiles, column_tiles)
        writer.reorder(host, [*blocks, *tiles, *tile, column])
        block_loop = writer.fuse(host, blocks)
        if is_parallel:
            writer.parallel(host, block_loop)
        writer.unroll(host, *tile)
        writer.vectorize(host, column)
        writer.compute_at(inner, host, tiles[-1])
        self._write_reduction(writer, choose, inner, rows * -(-columns // self._machine.lanes))
        return block_loop, tiles[0]

    def _write_reduction(self, writer: Writer, choose: Choose, stage: str, vectors: int) -> None:
        loops, count = writer.loops(stage), len(self._reduction.axes)
        spatial, reducing = loops[:count], loops[count:]
        extents = tuple(axis.extent for axis in self._reduction.reduce_axes)
        whole, factor = choose("unroll", _unrollings(extents, MAX_UNROLLED // vectors))
        rolled = len(extents) - whole
        if factor > 1:
            reducing[rolled - 1 : rolled] = writer.split(
                stage, reducing[rolled - 1], extents[rolled - 1], factor
            )
        writer.reorder(stage, reducing + spatial)
        writer.unroll(stage, *reducing[rolled:], *(spatial[axis] for axis in self._rows[-1:]))
        writer.vectorize(stage, spatial[-1])
        if self._has_weights and rolled and not self._streams and choose("prefetch", (False, True)):
            writer.pragma(stage, reducing[rolled - 1], PREFETCH)


def _either_way(column_first: bool, rows: list[Loop], column: Loop) -> list[Loop]:
    return [column, *rows] if column_first else [*rows, column]


@cache
def _unrollings(extents: tuple[int, ...], limit: int) -> tuple[tuple[int, int], ...]:
    """(reduction loops unrolled whole, factor of the next one)"""
    options = [(0, 1)]
    for whole in range(len(extents) + 1):
        inside = math.prod(extents[len(extents) - whole :])
        following = extents[-whole - 1] if whole < len(extents) else 1
        if whole and (extents[-whole] == 1 or extents[-whole] > 8):
            if extents[-whole] > 8:
                break
            continue
        options += [
            (whole, factor)
            for factor in (1, 2, 3, 4, 8)
            if inside * factor <= limit
            and (factor == 1 or (following % factor == 0 and factor < following))
        ]
    return tuple(dict.fromkeys(options))


@cache
def _tiles(
    machine: Machine, height: int, width: int, group: int, streams: bool
) -> tuple[tuple[int, int], ...]:
    """(rows, columns). Those that fill the registers without spilling are the likeliest."""
    widths = {min(vectors * machine.lanes, width) for vectors in (1, 2, 3, 4, 6, 8)}
    if group > 1:
        widths = {each for each in (*widths, group) if group % each == 0 and each <= max(widths)}
    tiles = []
    for columns in sorted(widths or {machine.lanes // 2}):
        vectors = -(-columns // machine.lanes)
        for rows in range(1, min(height, machine.registers // vectors) + 1):
            waste = (-(-height // rows) * rows / height) * (-(-width // columns) * columns / width)
            fits = rows * vectors + (1 if streams else min(rows, vectors) + 1) <= machine.registers
            is_full = rows * vectors * 2 >= min(machine.registers, height * vectors)
            if waste < 1.35 or rows == 1:
                tiles += [(rows, columns)] * (4 if fits and is_full and waste < 1.15 else 1)
    return tuple(tiles)
