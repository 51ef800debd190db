"""Pointwise, depthwise and grouped convolutions, with a rough count of a tile's cycles.

In the last two, each vector of filters reads channels of its own. So a tile's vectors cannot share
what they read, but its neighbouring pixels can. The window's taps along a row then come last, and
one load, with any shuffle of it, serves them all:

for other taps, and a group's channels:
  unroll vectors: unroll pixels: unroll taps along the row: vectorize lanes: accumulators += ...
"""

import math
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

from tenset.program.graph import ComputeGraph
from tenset.program.machine import Machine
from tenset.program.operators.contraction import contraction_of
from tenset.search.chain import Link
from tenset.search.links.product import MAX_UNROLLED, ProductLoops
from tenset.search.sketch import Choose, block_sizes
from tenset.search.writer import Writer

Shape = tuple[int, ...]
Tile = tuple[int, int]  # pixels of a row, and filters

_MOST_TAPS = 7  # whose weights stay in registers
_MOST_VECTORS = 7
_MOST_PIXELS = 14  # each has a pointer, to its data or to the padding
_LEAST_SUMS = 8  # that hide the latency of adding
_BLOCK_PIXELS = 96  # over which reading a weight again costs little


class ConvolutionLoops(ProductLoops):
    """As any product's, but it can presume its choices."""

    def __init__(self, graph: ComputeGraph, link: Link, machine: Machine) -> None:
        super().__init__(graph, link, machine)
        product = contraction_of(link.stages[0])
        assert product
        self._product = product
        # Only a pointwise one's tile reads so many weights that they must come from L1.
        self._cache_bytes = machine.l1_bytes if product.is_pointwise else machine.l2_bytes
        self.weight_bytes = graph.by_name[product.second.tensor].nbytes

    def cycles(self, shape: Shape) -> float:
        """For a part of its head that has this shape, from data in the nearest cache."""
        return self._cycles(shape, self._likeliest_tile(shape)) * math.prod(self._extents)

    def presumed(self, shape: Shape) -> dict[str, Hashable]:
        """Pixel after pixel, if all the weights stay in the cache. Else those of a tile
        meet a block of pixels while they are there."""
        tile, by_columns = self._likeliest_tile(shape), 2 * self.weight_bytes > self._cache_bytes
        tiles = -(-self._height(shape) // tile[0])
        choices: dict[str, Hashable] = {
            "tile": tile,
            "column_block": -(-shape[-1] // tile[1]),
            "columns_first": False,
            "by_columns": by_columns,
            "prefetch": by_columns,
        }
        wanted = _BLOCK_PIXELS // tile[0] if by_columns else 1
        for axis in self._rows[::-1]:
            is_last = axis == self._rows[-1]
            count = tiles if is_last else shape[axis]
            block = next(x for x in block_sizes(count) if x >= min(wanted, count) and not count % x)
            choices["row_block" if is_last else f"block{axis}"] = block
            wanted = -(-wanted // block)
        choices |= self._presumed_reduction(tile)
        return {self._prefix + name: choice for name, choice in choices.items()}

    def _presumed_reduction(self, tile: Tile) -> dict[str, Hashable]:
        depth = self._extents[-1]
        is_short = 1 < depth <= 8
        return {"unroll": (1, 1) if is_short else (0, 2 if depth > 2 and depth % 2 == 0 else 1)}

    def _height(self, shape: Shape) -> int:
        return shape[self._rows[-1]] if self._rows else 1

    def _likeliest_tile(self, shape: Shape) -> Tile:
        def cheapest(name: str, options: Sequence[Any]) -> Any:
            return min(dict.fromkeys(options), key=lambda tile: self._cycles(shape, tile))

        return self._choose_tile(cheapest, self._height(shape), shape[-1])

    def _cycles(self, shape: Shape, tile: Tile) -> float:
        """For one term of each sum. A cycle does two multiply-adds and two loads."""
        (rows, columns), height = tile, self._height(shape)
        vectors = _pieces(columns, self._lanes)
        loads, spare = self._operands(rows, vectors)
        spilled = max(rows * vectors + spare - self._registers, 0)
        each = max(rows * vectors, loads, _LEAST_SUMS) + loads / 4 + 4 * spilled
        return (
            math.prod(shape[:-1])
            / height
            * -(-height // rows)
            * -(-shape[-1] // columns)
            * each
            / 2
        )

    def _operands(self, rows: int, vectors: int) -> tuple[float, int]:
        """The loads for one term, and the registers beside those of the sums."""
        return rows + vectors, max(vectors + 1, self._registers // 4)


class WindowLoops(ConvolutionLoops):
    """A depthwise or grouped one."""

    def __init__(self, graph: ComputeGraph, link: Link, machine: Machine) -> None:
        super().__init__(graph, link, machine)
        stage = self._product.stage
        taps = self._product.taps_along(stage.axes[self._rows[-1]]) if self._rows else None
        self._sliding = (
            stage.reduce_axes.index(taps) if taps and taps.extent <= _MOST_TAPS else None
        )
        self._taps = 1 if self._sliding is None else self._extents[self._sliding]
        # Two wide groups in a vector are two broadcasts and a blend. Narrow ones are one shuffle,
        # but only where the loop over channels is unrolled.
        group = self._product.group
        self._shuffles = 0 < group < self._lanes and (group <= 4 or 2 * group < self._lanes)

    def _choose_tile(self, choose: Choose, height: int, width: int) -> Tile:
        tiles = _tiles(self._lanes, self._registers, height, width, self._product.group or 1)
        return choose(f"{self._prefix}tile", tiles)

    def _operands(self, rows: int, vectors: int) -> tuple[float, int]:
        pixels = (rows + self._taps - 1) / self._taps
        # Shuffles take what was loaded for the first channel, so that stays in registers.
        spare = max(2 * self._taps, self._shuffles * self._registers // 2)
        return (pixels + 1) * vectors + pixels, spare

    def _presumed_reduction(self, tile: Tile) -> dict[str, Hashable]:
        if self._sliding is None:
            return super()._presumed_reduction(tile)
        options, others = self._rolled_options(tile), len(self._extents) - 1
        wanted = 0 if self._product.is_depthwise else max(others - self._shuffles, 0)
        return {"slides": True, "rolled": max(wanted, options[0])}

    def _rolled_options(self, tile: Tile) -> tuple[int, ...]:
        """How many of the other reduction loops stay loops."""
        others = [extent for at, extent in enumerate(self._extents) if at != self._sliding]
        most = MAX_UNROLLED // (tile[0] * _pieces(tile[1], self._lanes) * self._taps)
        fewer = (count for count in range(len(others)) if math.prod(others[count:]) <= most)
        return (*fewer, len(others))

    def _write_reduction(
        self, writer: Writer, choose: Choose, stage: str, tile: Tile, extents: Shape
    ) -> None:
        if self._sliding is None or not choose(f"{self._prefix}slides", (True, True, False)):
            return super()._write_reduction(writer, choose, stage, tile, extents)
        loops, count = writer.loops(stage), len(self._shape)
        (*leading, column), reducing, vectors = loops[:count], loops[count:], []
        pixel, tap = leading.pop(self._rows[-1]), reducing.pop(self._sliding)
        if tile[1] > self._lanes and tile[1] % self._lanes == 0:
            *vectors, column = writer.split(stage, column, tile[1], self._lanes)
        rolled = choose(f"{self._prefix}rolled", self._rolled_options(tile))
        outer, inner = reducing[: max(rolled, 1)], reducing[max(rolled, 1) :]
        writer.reorder(stage, [*outer, *leading, *vectors, *inner, pixel, tap, column])
        writer.unroll(stage, *reducing[rolled:], *vectors, pixel, tap)
        writer.vectorize(stage, column)


def convolution_loops(graph: ComputeGraph, link: Link, machine: Machine) -> ConvolutionLoops:
    product = contraction_of(link.stages[0])
    kind = ConvolutionLoops if product and product.is_pointwise else WindowLoops
    return kind(graph, link, machine)


def _pieces(columns: int, lanes: int) -> int:
    """The registers that hold them: whole vectors, and then a half, a quarter and so on."""
    return columns // lanes + (columns % lanes).bit_count()


@cache
def _tiles(lanes: int, registers: int, height: int, width: int, group: int) -> tuple[Tile, ...]:
    """A tile holds whole groups, or lies in one. So each lane's group is a fixed one of the tile's.

    With 16 lanes, four groups of 12 fill 3 vectors. No few groups of 11 fill theirs, but three come
    near: 33 filters are 2 vectors and a scalar.
    """

    def fullness(columns: int) -> float:
        return width / (-(-width // columns) * _pieces(columns, lanes) * lanes)

    most = min(_MOST_VECTORS, registers // 3)
    widths = [
        columns
        for columns in range(1, min(width, most * lanes) + 1)
        if (columns % group == 0 or group % columns == 0) and _pieces(columns, lanes) <= most
    ]
    fullest = max(map(fullness, widths))
    widths = [each for each in widths if fullness(each) >= 0.88 * fullest]
    widths = [each for each in widths if each % lanes == 0] or widths
    return tuple(
        (rows, columns)
        for columns in widths[:4]
        for rows in range(
            1, min(height, _MOST_PIXELS, (registers - 2) // _pieces(columns, lanes)) + 1
        )
        if -(-height // rows) * rows < 1.35 * height
    )
