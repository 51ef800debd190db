"""A reduction whose last axis vectorizes: a matmul, a convolution of any kind, or a pool.

parallel blocks of rows and columns:
  for tiles in the block, by rows or by columns:
    for reduction:
      unroll rows: vectorize columns: accumulators += ...
    unroll rows: vectorize columns: output = epilogue(accumulators)
"""

import math
from functools import cache

from tenset.program.expression import variables
from tenset.program.graph import ComputeGraph
from tenset.program.index import Index, Nonlinear
from tenset.program.machine import Machine
from tenset.program.operators.contraction import contraction_of
from tenset.program.steps import PREFETCH, PREFETCH_WITHIN
from tenset.search.bands import Band
from tenset.search.chain import Link
from tenset.search.sketch import Choose, block_sizes, lanes_for
from tenset.search.stretches import stretches_of
from tenset.search.writer import Loop, Writer

MAX_UNROLLED = 320  # vector statements; more overflow the decoded-instruction cache
_MANY_CORES = 8  # among which each has few panels of weights
LEAST_TERMS = 64  # in a stretch of a sum that is cut


class ProductLoops:
    """Tiles the link's head, and puts the reduction inside each tile."""

    def __init__(self, graph: ComputeGraph, link: Link, machine: Machine) -> None:
        self._reduction = reduction = link.stages[0]
        self._cores = machine.cores
        self._head, self._shape = link.head.name, link.head.shape
        self._extents = tuple(axis.extent for axis in reduction.reduce_axes)
        self._lanes, self._registers = lanes_for(reduction, machine), machine.registers
        # The evolution keeps its picks varied by the choice "tile", which is the largest product's.
        self._prefix = "" if reduction is graph.main_stage else f"{reduction.name}."
        contraction = contraction_of(reduction)
        rows = contraction.row_axes if contraction else reduction.axes[:-1]
        self._rows = [reduction.axes.index(axis) for axis in rows if axis.extent > 1]
        self._streams = contraction is None or contraction.is_depthwise
        dots = contraction.dots if contraction else []
        self._statements = len(dots) or 1  # of one accumulator in one iteration
        self._demand = contraction.registers if contraction else (0, 1)
        self._unpacks = bool(
            contraction
            and contraction.unpacks
            and reduction.reduce_axes[-1] not in variables(contraction.second)
        )
        self._has_weights = any(graph.by_name[name].is_weight for name in reduction.producers)
        # A grouped convolution's tile stays in one group, so that its columns share their data.
        # With 12 filters to a group it reads channel `f // 12 * 12 + c`, so this is 12; else 0.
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
        self, writer: Writer, choose: Choose, band: Band, accumulators: str, is_parallel: bool
    ) -> tuple[Loop, Loop]:
        """Returns the head's loop over blocks, and the one over lines of tiles in a block."""
        head, prefix = self._head, self._prefix
        shape, loops = band.shapes.get(head, self._shape), writer.loops(head)
        jobs, (*leading, column) = loops[: -len(shape)], loops[-len(shape) :]
        row_axis = self._rows[-1] if self._rows else None
        height, width = 1 if row_axis is None else shape[row_axis], shape[-1]
        rows, columns = self._choose_tile(choose, height, width)
        block = choose(f"{prefix}column_block", block_sizes(-(-width // columns)))
        column_blocks, column_tiles, column = writer.tile(head, column, width, block, columns)
        row_blocks, row_tiles, tile = [], [], []
        # A last block that overhangs a band would make the earlier links compute its overhang.
        split = writer.tile if head in band.shapes else writer.split
        for axis in self._rows:
            if axis == row_axis:
                block = choose(f"{prefix}row_block", block_sizes(-(-height // rows)))
                *pieces, row = writer.tile(head, leading[axis], height, block, rows)
                tile.append(row)
            else:
                block = choose(f"{prefix}block{axis}", (1, *block_sizes(shape[axis])))
                pieces = split(head, leading[axis], shape[axis], block)
            row_blocks.append(pieces[0])
            row_tiles.append(pieces[1])
        batch = [loop for axis, loop in enumerate(leading) if axis not in self._rows]
        blocks = batch + _either_way(choose, f"{prefix}columns_first", row_blocks, column_blocks)
        tiles = _either_way(choose, f"{prefix}by_columns", row_tiles, column_tiles)
        writer.reorder(head, [*jobs, *blocks, *tiles, *tile, column])
        block_loop = writer.fuse(head, blocks)
        if is_parallel and head not in band.shapes:
            writer.parallel(head, block_loop)
        writer.unroll(head, *tile)
        writer.vectorize(head, column)
        writer.compute_at(accumulators, head, tiles[-1])
        self._write_reduction(writer, choose, accumulators, (rows, columns), self._extents)
        return block_loop, tiles[0]

    def write_stretches(self, writer: Writer, choose: Choose, totals: str) -> None:
        """Tiles of partial sums, for the stage `totals` to add up; see stretches.py."""
        shape, row_axis = self._shape, self._rows[-1] if self._rows else None
        height, width = 1 if row_axis is None else shape[row_axis], shape[-1]
        rows, columns = self._choose_tile(choose, height, width)
        jobs = math.prod(shape[:-1]) // height * -(-height // rows) * -(-width // columns)
        options = stretches_of(self._extents, min(jobs, 4 * self._cores), self._cores, LEAST_TERMS)
        stretch = choose("stretch", options)
        head = stretch.write(writer, totals, self._reduction, 0)
        accumulators = writer.cache_write(head, len(shape) + 1)
        (partials, *leading, column), tile = writer.loops(head), []
        column_tiles, column = writer.tile(head, column, width, columns)
        if row_axis is not None:
            leading[row_axis], *tile = writer.tile(head, leading[row_axis], height, rows)
        # A core reads its own weights, in the order that an uncut sum would, or else its own rows.
        outer = [column_tiles, partials, *leading]
        outer = outer if self._has_weights else [*leading, partials, column_tiles]
        writer.reorder(head, [*outer, *tile, column])
        writer.parallel(head, job := writer.fuse(head, outer))
        writer.unroll(head, *tile)
        writer.vectorize(head, column)
        writer.compute_at(accumulators, head, job)
        extents = stretch.inside(self._reduction)
        self._write_reduction(writer, choose, accumulators, (rows, columns), extents)

    def _choose_tile(self, choose: Choose, height: int, width: int) -> tuple[int, int]:
        tiles = _tiles(
            self._lanes, self._registers, height, width, self._group, self._streams, self._demand
        )
        return choose(f"{self._prefix}tile", tiles)

    def _write_reduction(
        self,
        writer: Writer,
        choose: Choose,
        stage: str,
        tile: tuple[int, int],
        extents: tuple[int, ...],
    ) -> None:
        loops, vectors = writer.loops(stage), tile[0] * -(-tile[1] // self._lanes)
        spatial, reducing = loops[: -len(extents)], loops[-len(extents) :]
        rows = [spatial[axis - len(self._shape)] for axis in self._rows[-1:]]
        unrollings = _unrollings(extents, MAX_UNROLLED // (vectors * self._statements))
        if self._unpacks:  # its shifts are then constants, and each word is loaded once
            unrollings = tuple(each for each in unrollings if each[0]) or unrollings
        whole, factor = choose(f"{self._prefix}unroll", unrollings)
        rolled = len(extents) - whole
        if factor > 1:
            reducing[rolled - 1 : rolled] = writer.split(
                stage, reducing[rolled - 1], extents[rolled - 1], factor
            )
        writer.reorder(stage, reducing + spatial)
        writer.unroll(stage, *reducing[rolled:], *rows)
        writer.vectorize(stage, spatial[-1])
        can_prefetch = self._has_weights and rolled and not self._streams
        if can_prefetch and choose(f"{self._prefix}prefetch", (False, True)):
            text = f"{PREFETCH}${PREFETCH_WITHIN}" if self._cores >= _MANY_CORES else PREFETCH
            writer.pragma(stage, reducing[rolled - 1], text)


def _either_way(choose: Choose, name: str, rows: list[Loop], column: Loop) -> list[Loop]:
    return [column, *rows] if choose(name, (False, True)) else [*rows, column]


@cache
def _unrollings(extents: tuple[int, ...], limit: int) -> tuple[tuple[int, int], ...]:
    """(reduction loops unrolled whole, factor of the next one), for at most `limit` copies.

    Loops of 3, 3 and 4 under a limit of 26 give (0, 1), (0, 2), (1, 1) and (2, 1): 1, 2, 4 and
    12 copies. All three would be 36. A loop of more than 8 is never unrolled whole.
    """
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
    lanes: int,
    registers: int,
    height: int,
    width: int,
    group: int,
    streams: bool,
    demand: tuple[int, int],
) -> tuple[tuple[int, int], ...]:
    """(rows, columns). Those that fill the registers without spilling are the likeliest.

    With 16 registers of 8 lanes, (6, 16) takes 12 for its sums, 2 for a row of the second operand
    and 1 for a value of the first, so it fits. On 49 rows it computes 54, a waste of 1.10. Without
    reuse (`streams`), operands pass through one register. `demand` is `Contraction.registers`.
    """
    spare, of_each_vector = demand
    widths = {min(vectors * lanes, width) for vectors in (1, 2, 3, 4, 6, 8)}
    if group > 1:
        widths = {each for each in (*widths, group) if group % each == 0 and each <= max(widths)}
    tiles = []
    for columns in sorted(widths or {lanes // 2}):
        vectors = -(-columns // lanes)
        for rows in range(1, min(height, registers // vectors) + 1):
            waste = (-(-height // rows) * rows / height) * (-(-width // columns) * columns / width)
            operands = 1 if streams else min(rows, vectors * of_each_vector) + 1
            fits = rows * vectors + operands + spare <= registers
            is_full = rows * vectors * 2 >= min(registers, height * vectors)
            if waste < 1.35 or rows == 1:
                tiles += [(rows, columns)] * (4 if fits and is_full and waste < 1.15 else 1)
    return tuple(tiles)
