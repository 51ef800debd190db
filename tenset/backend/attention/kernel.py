"""Attention that never stores its scores. All that a job needs is on its stack, at any length.

parallel heads, and shares of their queries:
  copy the queries
  for blocks of keys:
    copy the keys, transposed, and the values
    for tiles of queries: block.py
  output = epilogue(results / totals)

A job takes every n-th tile, so that the jobs of a causal head are even.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tvm import tirx

from tenset.backend.attention.block import LOWEST, Block, Copies, Meeting, Memory, Place, key_at
from tenset.backend.attention.code import Array, Code
from tenset.backend.flow import Flow
from tenset.backend.storage import Buffer
from tenset.backend.values import integer
from tenset.backend.vector_math import reinterpret
from tenset.errors import ProgramError
from tenset.program.expression import Expression, apply, rewrite, variables
from tenset.program.graph import ComputeGraph, uses
from tenset.program.index import Index, Variable, unflatten
from tenset.program.machine import Machine
from tenset.program.operators.attention import (
    PEAK,
    POWER,
    RESULT,
    TOTAL,
    Attention,
    attention_of,
    is_rising,
    replaced,
)
from tenset.program.size import ceil_divide, greatest, is_open, least
from tenset.program.steps import JOBS, QUERY_TILE, RUNNING_SOFTMAX

_JOB_BYTES = 192 << 10  # of queries and their sums, which each block of keys passes over
_MOST_BLOCK_BYTES = 1 << 20
_MOST_VECTORS = 4  # across a register tile
_FEW_ROWS = 3  # for which copying the keys and values costs more than it saves
_ROUNDING = 1.01  # by which a computed product may pass its bound


def running_softmax(
    graph: ComputeGraph,
    pragmas: Mapping[str, int],
    flow: Flow,
    machine: Machine,
    buffers: dict[str, Buffer],
) -> list[Any]:
    if not (attention := attention_of(graph)):
        raise ProgramError(f"{RUNNING_SOFTMAX} is for attention alone")
    keys, rows = pragmas[RUNNING_SOFTMAX], pragmas.get(QUERY_TILE, 1)
    widths = attention.depth_axis.extent + attention.axes[-1].extent
    if not (0 < keys * widths * 4 <= _MOST_BLOCK_BYTES and 0 < rows <= machine.registers - 2):
        raise ProgramError(f"a block of {keys} keys by {rows} queries does not fit")
    buffers |= {stage.name: replace(buffers[stage.name], packing=None) for stage in graph.inputs}
    kernel = _Kernel(attention, Code(flow, machine.lanes, buffers), machine, keys, rows)
    output = Array(graph.output.name, graph.output.shape)
    share = Variable("the share", kernel.shares(pragmas.get(JOBS, 1)))
    parts = [axis for axis in (*attention.batch_axes, share) if axis.extent != 1]
    job = partial(kernel.job, share, output)
    return flow.parallel(parts, job) if parts else job()


class _Kernel:
    def __init__(
        self, attention: Attention, code: Code, machine: Machine, keys: int, rows: int
    ) -> None:
        self._attention, self._code, self._rows, lanes = attention, code, rows, code.lanes
        self._vectors = max(min((machine.registers - 1) // (rows + 1), _MOST_VECTORS), 1)
        self._depth, self._channels = (
            ceil_divide(axis.extent, lanes) * lanes
            for axis in (attention.depth_axis, attention.axes[-1])
        )
        length = attention.key_axis.extent
        self._keys = ceil_divide(keys if is_open(length) else min(keys, length), lanes) * lanes
        self._queries = math.prod(axis.extent for axis in attention.row_axes)
        self._tiles = ceil_divide(self._queries, rows)
        row_bytes = 4 * (self._depth + self._channels + 2 * lanes)
        self._most_tiles = max(_JOB_BYTES // row_bytes // rows, 1)
        is_whole = (self._depth, self._channels) == (
            attention.depth_axis.extent,
            attention.axes[-1].extent,
        )
        self._copies = rows > _FEW_ROWS or not is_whole
        is_masked = attention.key_axis in variables(attention.score)
        self._may_skip = self._copies and is_masked and is_rising(attention.score)
        self._may_skip &= is_open(length) or length > lanes

    def shares(self, jobs: int) -> int:
        """Of one head. Each copies all the keys, so they are no more than it takes."""
        heads = math.prod(axis.extent for axis in self._attention.batch_axes)
        wanted = greatest(jobs // greatest(heads, 1), 1)
        needed = ceil_divide(self._tiles, self._most_tiles)
        return least(self._tiles, wanted * greatest(ceil_divide(needed, wanted), 1))

    def job(self, share: Variable, output: Array) -> list[Any]:
        code, attention, rows, lanes = self._code, self._attention, self._rows, self._code.lanes
        tiles = self._most_tiles
        if not is_open(self._tiles, share.extent):
            tiles = ceil_divide(self._tiles, share.extent)
        memory = Memory(
            code.array("queries", tiles, rows, self._depth),
            code.array("results", tiles, rows, self._channels),
            code.array("peaks", tiles, rows, lanes),
            code.array("totals", tiles, rows, lanes),
            code.array("scores", rows, self._keys + lanes),
        )
        size, own, shares = code.values.size, code.values.index(Index.of(share)), share.extent
        count = code.register(tirx.Div(size(self._tiles) - own + size(shares) - 1, size(shares)))()

        def number_of(tile: Index, row: Index | int) -> Any:
            return (code.values.index(tile) * size(shares) + own) * rows + code.values.index(
                Index.of(row)
            )

        def place_of(tile: Index, row: Index | int) -> Place:
            """The rows of a last tile that are past the end repeat the last query."""
            number = tirx.Min(number_of(tile, row), size(self._queries) - 1)
            extents = (axis.extent for axis in attention.row_axes)
            place = unflatten(code.named(number, self._queries), extents)
            return dict(zip(attention.row_axes, place, strict=True))

        largest_query = code.register(code.constant(0, "int32"))
        with code.loop(tiles, count) as tile, code.loop(rows) as row:
            query = rewrite(attention.query, place_of(tile, row))
            self._copy(memory.queries, (tile, row), query, attention.depth_axis, largest_query)
            self._clear(memory.results, tile, row)
            self._clear(memory.totals, tile, row)
            code.put(memory.peaks, (tile, row, code.lane), code.constant(-math.inf))
        length = attention.key_axis.extent
        with code.loop(ceil_divide(length, self._keys)) as number:
            first = number * self._keys
            keys = tirx.Min(size(length) - code.values.index(first), integer(self._keys))
            block = Block(first, code.register(keys)(), self._keys, None)
            if self._copies:
                block = block._replace(copies=self._copied(block, largest_query()))
            with code.loop(tiles, count) as tile:
                places = partial(place_of, tile)
                if self._copies:
                    self._prefetch(block, tile, count, places, output)
                Meeting(code, attention, memory, block, tile, places, self._vectors).write()
        with (
            code.loop(tiles, count) as tile,
            code.loop(rows) as row,
            code.when(number_of(tile, row) < size(self._queries)),
        ):
            self._finish(memory, (tile, row), place_of(tile, row), output)
        code.add()
        return code.body

    def _prefetch(
        self,
        block: Block,
        tile: Index,
        tiles: Any,
        place_of: Callable[[Index], Place],
        output: Array,
    ) -> None:
        """A tile's part of what is copied next. Those rows lie far apart, so the CPU would not
        guess them. After a last block comes the output, and most likely the next head."""
        code, attention = self._code, self._attention
        size, key_axis, channel = code.values.size, attention.key_axis, attention.axes[-1]
        following = code.values.index(block.first) + self._keys
        is_last = following >= size(key_axis.extent)
        ahead = {
            axis: code.named(
                code.values.index(Index.of(axis)) + tirx.Cast("int64", is_last), axis.extent
            )
            for axis in [each for each in attention.batch_axes if each.extent != 1][-1:]
        }
        first = tirx.Select(is_last, integer(0), following)
        count = tirx.Min(size(key_axis.extent) - first, integer(self._keys))
        part = code.register(
            tirx.Min(tirx.Div(count + tiles - 1, tiles), integer(4 * self._rows))
        )()
        with code.loop(self._keys, part) as row:
            number = first + code.values.index(tile) * part + code.values.index(row)
            place = ahead | {key_axis: code.named(number, key_axis.extent)}
            code.prefetch(rewrite(attention.key, place), attention.depth_axis)
            code.prefetch(rewrite(attention.value, place), channel)
        with code.when(is_last), code.loop(self._rows) as row:
            place = dict(place_of(row))
            code.prefetch(rewrite(attention.query, place | ahead), attention.depth_axis)
            code.prefetch(output(*(place.get(x, Index.of(x)) for x in attention.axes)), channel)

    def _clear(self, array: Array, *at: Index) -> None:
        code = self._code
        for first in range(0, array.shape[-1], code.lanes):
            code.put(array, (*at, code.lane + first), code.constant(0))

    def _along(self, extent: int, write: Callable[..., None]) -> None:
        """`write` takes each vector's index, and the edge if the vector passes it."""
        code = self._code
        if extent >= code.lanes:
            with code.loop(extent // code.lanes) as vector:
                write(vector * code.lanes + code.lane)
        if extent % code.lanes:
            column = code.lane + extent // code.lanes * code.lanes
            write(column, (column, extent))

    def _copy(
        self,
        array: Array,
        at: tuple[Index, ...],
        value: Expression,
        axis: Variable,
        largest: Callable[..., Any],
    ) -> None:
        """One row. As integers, sizes keep their order, and a NaN is the largest."""
        code = self._code

        def write(column: Index, *edges: tuple[Index, int]) -> None:
            if edges:  # where lanes are stored one by one, the rest must hold numbers too
                code.put(array, (*at, column), code.constant(0))
            code.store(array, (*at, column), rewrite(value, {axis: column}), *edges)
            if self._may_skip:
                bits = reinterpret(code.vector(array(*at, column)), "int32")
                largest(tirx.Max(largest(), bits & code.constant(2**31 - 1, "int32")))

        self._along(axis.extent, write)

    def _copied(self, block: Block, largest_query: Any) -> Copies:
        code, attention, lanes = self._code, self._attention, self._code.lanes
        key_axis, square = attention.key_axis, code.array("rows of keys", lanes, self._depth)
        keys = code.array("keys", self._keys // lanes, self._depth, lanes)
        values = code.array("values", self._keys, self._channels)
        largest_key, largest_value = (code.register(code.constant(0, "int32")) for _ in range(2))
        vectors = tirx.Div(block.count + lanes - 1, integer(lanes))
        with code.loop(self._keys // lanes, vectors) as vector:
            with code.loop(lanes) as row:
                key = key_at(code, attention, block.first + vector * lanes + row)
                self._copy(square, (row,), key, attention.depth_axis, largest_key)
            with code.loop(self._depth // lanes) as part:
                rows = [code.vector(square(at, part * lanes + code.lane)) for at in range(lanes)]
                for at, column in enumerate(code.transposed(rows)):
                    code.put(keys, (vector, part * lanes + at, code.lane), column)
        with code.loop(self._keys, block.count) as row:
            at_key = code.named(code.values.index(block.first + row), key_axis.extent)
            value = rewrite(attention.value, {key_axis: at_key})
            self._copy(values, (row,), value, attention.axes[-1], largest_value)
        bounds = code.array("bounds", 2) if self._may_skip else None
        if bounds:
            query, key, value = (
                reinterpret(code.first_lane(code.across(tirx.Max, each)), "float32")
                for each in (largest_query, largest_key(), largest_value())
            )
            # A value that is not finite must meet its weight, even if that is 0.
            bound = query * key * (_ROUNDING * attention.depth_axis.extent)
            bound = code.values.keep(tirx.Select(value < math.inf, bound, value))
            code.put(bounds, (0,), bound)
            code.put(bounds, (1,), bound * -1)
        return Copies(keys, values, bounds)

    def _finish(
        self,
        memory: Memory,
        at: tuple[Index, Index],
        place: Place,
        output: Array,
    ) -> None:
        """The sums were shifted by the row's peak. The graph's own shift may differ from that."""
        code, attention, channel = self._code, self._attention, self._attention.axes[-1]
        peak, power, total, weight = memory.peaks(*at, 0), *map(partial(memory.scores, 0), range(3))
        shift = replaced(rewrite(attention.shift, place), {PEAK: peak})
        code.put(
            memory.scores,
            (0, 0),
            code.scalar(apply("exp", apply("sub", apply("max", peak, LOWEST), shift))),
        )
        summed = code.across(tirx.Add, code.vector(memory.totals(*at, code.lane)))
        code.put(memory.scores, (0, 1), code.first_lane(summed) * code.scalar(power))
        scale = replaced(rewrite(attention.weight, place), {PEAK: peak, POWER: power, TOTAL: total})
        if is_open(length := attention.key_axis.extent):
            scale = apply("select", apply("lt", 0, length), scale, 0)
        code.put(memory.scores, (0, 2), code.scalar(scale))

        def add_nothing(key: Index, column: Index, *edges: tuple[Index, int]) -> None:
            value = rewrite(attention.value, {attention.key_axis: key, channel: column})
            total = memory.results(*at, column) + apply("mul", value, 0)
            code.store(memory.results, (*at, column), total, *edges)

        if uses(attention.weight, "select"):  # the row's weights may have been replaced by 0
            with code.when(tirx.EQ(code.scalar(weight), 0.0)):
                self._clear(memory.results, *at)
                with code.loop(length) as key:
                    self._along(channel.extent, partial(add_nothing, key))

        def write(column: Index, *edges: tuple[Index, int]) -> None:
            result = memory.results(*at, column) * weight
            here = {**place, channel: column}
            value = replaced(rewrite(attention.output, here), {RESULT: result})
            code.store(output, [here.get(x, Index.of(x)) for x in attention.axes], value, *edges)

        self._along(channel.extent, write)
