"""One tile of queries meets one block of keys: their scores, the softmax so far, and the values."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from tvm import tirx

from tenset.backend.attention.code import Array, Code
from tenset.backend.values import integer
from tenset.backend.vector_math import EXP_IS_FLUSHED, exp_of_negative
from tenset.program.dtype import FLOAT32
from tenset.program.expression import Constant, Expression, Operation, apply, rewrite, walk
from tenset.program.index import Index, Variable
from tenset.program.operators.attention import PRODUCT, Attention, replaced
from tenset.program.size import ceil_divide, is_open

LOWEST = -FLOAT32.largest
_UNROLLED_TERMS = 2

Place = Mapping[Variable, Index]  # of one query, along the result's axes


class Memory(NamedTuple):
    """A job's. What belongs to a query has the axes [tile, row, ...]."""

    queries: Array  # [..., depth]
    results: Array  # [..., channel], to be divided by the total
    peaks: Array  # [..., lane], all equal
    totals: Array  # [..., lane], to be added up
    scores: Array  # [row, key]


class Copies(NamedTuple):
    """Of a block."""

    keys: Array  # [vector, depth, lane]
    values: Array  # [key, channel]
    bounds: Array | None  # the most and the least of any product; not finite if none may be skipped


class Block(NamedTuple):
    first: Index  # key
    count: Any  # of its keys
    most: int  # of any block's
    copies: Copies | None  # a few queries read the keys and values where they lie


class Meeting:
    def __init__(
        self,
        code: Code,
        attention: Attention,
        memory: Memory,
        block: Block,
        tile: Index,
        place_of: Callable[[Index | int], Place],
        vectors: int,
    ) -> None:
        """`place_of` takes a row of the tile. A register tile is `vectors` wide."""
        self._code, self._attention, self._memory, self._block = code, attention, memory, block
        self._tile, self._place_of, self._vectors = tile, place_of, vectors
        self._places = [place_of(row) for row in range(memory.scores.shape[0])]
        self._rows, self._most_vectors = range(len(self._places)), block.most // code.lanes
        self._lanes = integer(code.lanes)

    def write(self) -> None:
        code, count, copies = self._code, self._block.count, self._block.copies
        vectors = code.register(tirx.Div(count + self._lanes - 1, self._lanes))
        if copies and copies.bounds:
            self._drop_hidden(vectors, copies.bounds)
        count = code.register(tirx.Min(count, vectors() * self._lanes))()
        with code.when(count > 0):
            if copies:
                self._products(vectors(), copies.keys)
            else:
                self._dot_products(vectors())
            self._values(count, self._softmax(self._scores(count), vectors()))

    def _score(self, place: Place, key: Index, product: Expression) -> Expression:
        score = rewrite(self._attention.score, {**place, self._attention.key_axis: key})
        return replaced(score, _without_division(score, product) | {PRODUCT: product})

    def _drop_hidden(self, vectors: Callable[..., Any], bounds: Array) -> None:
        """From the end of the block, the vectors of keys whose powers are 0 whatever their products
        are. So causal and padding masks cost no work, however they were made."""
        code, memory, keys = self._code, self._memory, self._attention.key_axis.extent
        most, least = bounds(0), bounds(1)
        is_going = tirx.And(code.scalar(most) < math.inf, code.values.size(keys) >= self._lanes)
        going = code.register(tirx.Cast("int32", is_going))
        floors = []  # under each row's final peak
        for row, place in enumerate(self._places):
            peak = tirx.Max(
                code.vector(memory.peaks(self._tile, row, code.lane)), code.constant(LOWEST)
            )
            first = code.vector(self._score(place, self._block.first, least))
            floors.append(code.register(tirx.Max(first, peak))())
        with code.inside(lambda body: tirx.While(going() > 0, body)):
            start = code.values.index(self._block.first) + (vectors() - 1) * self._lanes
            start = tirx.Min(start, code.values.size(keys) - self._lanes)  # a last one shifts back
            key = code.named(start, keys) + code.lane
            are_zero = [
                tirx.LT(
                    code.vector(self._score(place, key, most)) - floor,
                    code.constant(EXP_IS_FLUSHED),
                )
                for place, floor in zip(self._places, floors, strict=True)
            ]
            is_zero = reduce(tirx.And, are_zero)
            going(
                tirx.Cast(
                    "int32", tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.and", is_zero)
                )
            )
            vectors(vectors() - tirx.Cast("int64", going()))
            going(tirx.Select(vectors() > 0, going(), 0))

    def _summed(
        self,
        width: int,
        most: int,
        count: Any,
        left: Callable[[int, Index], Expression],
        right: Callable[[Index, int], Expression],
    ) -> list[list[Any]]:
        """A register tile of rows by `width` vectors, over `count` terms."""
        code = self._code
        sums = [[code.register(code.constant(0)) for _ in range(width)] for _ in self._rows]
        unrolled = _UNROLLED_TERMS if count is None and not most % _UNROLLED_TERMS else 1
        with code.loop(most // unrolled, count) as step:
            for term in (step * unrolled + each for each in range(unrolled)):
                columns = [code.values.keep(code.vector(right(term, at))) for at in range(width)]
                for row, own in enumerate(sums):
                    factor = code.values.keep(code.vector(left(row, term)))
                    for total, column in zip(own, columns, strict=True):
                        total(total() + factor * column)
        return [[total() for total in own] for own in sums]

    def _products(self, vectors: Any, keys: Array) -> None:
        code, width = self._code, min(self._vectors, self._most_vectors)
        with code.loop(self._most_vectors // width, tirx.Div(vectors, integer(width))) as panel:
            self._panel(keys, panel * width, width)
        if width > 1:
            left = tirx.Mod(vectors, integer(width))
            with code.loop(width, left) as extra:
                vector = vectors - left + code.values.index(extra)
                self._panel(keys, code.named(vector, self._most_vectors), 1)

    def _panel(self, keys: Array, first: Index, width: int) -> None:
        code, memory = self._code, self._memory
        sums = self._summed(
            width,
            self._attention.depth_axis.extent,
            None,
            lambda row, term: memory.queries(self._tile, row, term),
            lambda term, at: keys(first + at, term, code.lane),
        )
        for row, own in enumerate(sums):
            for at, total in enumerate(own):
                code.put(memory.scores, (row, (first + at) * code.lanes + code.lane), total)

    def _dot_products(self, vectors: Any) -> None:
        code, memory, attention = self._code, self._memory, self._attention
        with code.loop(self._most_vectors, vectors) as vector:
            first = self._block.first + vector * code.lanes
            keys = [key_at(code, attention, first + each) for each in range(code.lanes)]
            with code.loop(len(self._rows)) as row:
                sums = [code.register(code.constant(0)) for _ in keys]
                for key, total in zip(keys, sums, strict=True):
                    for start in range(0, attention.depth_axis.extent, code.lanes):
                        at = code.lane + start
                        term = code.vector(rewrite(key, {attention.depth_axis: at}))
                        total(total() + code.vector(memory.queries(self._tile, row, at)) * term)
                products = code.sums_of([total() for total in sums])
                code.put(memory.scores, (row, vector * code.lanes + code.lane), products)

    def _scores(self, count: Any) -> list[Any]:
        """In place of the products. Returns each row's greatest in each lane."""
        code, scores, keys = self._code, self._memory.scores, self._attention.key_axis.extent
        peaks = [code.register(code.constant(-math.inf)) for _ in self._rows]

        def compare(column: Index) -> None:
            for row, peak in enumerate(peaks):
                peak(tirx.Max(code.vector(scores(row, column)), peak()))

        whole = tirx.Div(count, self._lanes)
        with code.loop(self._most_vectors, whole) as vector:
            column = vector * code.lanes + code.lane
            for row, place in enumerate(self._places):
                score = self._score(place, self._block.first + column, scores(row, column))
                code.store(scores, (row, column), score)
            compare(column)
        if is_open(keys) or keys % code.lanes:
            with code.when(whole * self._lanes < count):
                column = code.named(whole, self._most_vectors) * code.lanes + code.lane
                key = self._block.first + column
                with code.loop(len(self._rows)) as at:
                    score = self._score(self._place_of(at), key, scores(at, column))
                    code.store(scores, (at, column), score, (key, keys))
                    is_key = tirx.LT(
                        tirx.Ramp(tirx.const(0, "int32"), tirx.const(1, "int32"), code.lanes),
                        tirx.Broadcast(tirx.Cast("int32", count - whole * self._lanes), code.lanes),
                    )
                    kept = code.vector(scores(at, column))
                    code.put(
                        scores, (at, column), tirx.Select(is_key, kept, code.constant(-math.inf))
                    )
                compare(column)
        return [peak() for peak in peaks]

    def _softmax(self, greatest: Sequence[Any], vectors: Any) -> list[Any]:
        """Powers in place of the scores. Returns what each row's earlier sums must shrink by.

        A row that is all minus infinity so far is shifted by the lowest number, and so stays 0.
        """
        code, memory, keep = self._code, self._memory, self._code.values.keep
        shifts, shrinks, totals, lowest = [], [], [], code.constant(LOWEST)
        for row, own in enumerate(greatest):
            at = self._tile, row, code.lane
            before = keep(code.vector(memory.peaks(*at)))
            peak = keep(tirx.Max(code.across(tirx.Max, own), before))
            code.put(memory.peaks, at, peak)
            shifts.append(keep(tirx.Max(peak, lowest)))
            shrinks.append(keep(exp_of_negative(keep, before - shifts[-1])))
            totals.append(code.register(code.constant(0)))
        with code.loop(self._most_vectors, vectors) as vector:
            for row, (shift, total) in enumerate(zip(shifts, totals, strict=True)):
                place = row, vector * code.lanes + code.lane
                power = keep(exp_of_negative(keep, code.vector(memory.scores(*place)) - shift))
                code.put(memory.scores, place, power)
                total(total() + power)
        for row, (shrink, total) in enumerate(zip(shrinks, totals, strict=True)):
            at = self._tile, row, code.lane
            code.put(memory.totals, at, code.vector(memory.totals(*at)) * shrink + total())
        return shrinks

    def _values(self, count: Any, shrinks: Sequence[Any]) -> None:
        code, memory = self._code, self._memory
        vectors = memory.results.shape[-1] // code.lanes
        width = ceil_divide(vectors, ceil_divide(vectors, self._vectors))

        def value(key: Index, vector: Index) -> Expression:
            attention, column = self._attention, vector * code.lanes + code.lane
            if self._block.copies:
                return self._block.copies.values(key, column)
            place = {attention.key_axis: self._block.first + key, attention.axes[-1]: column}
            return rewrite(attention.value, place)

        def add(first: Index, width: int) -> None:
            sums = self._summed(
                width,
                self._block.most,
                count,
                memory.scores,
                lambda key, at: value(key, first + at),
            )
            for row, (own, shrink) in enumerate(zip(sums, shrinks, strict=True)):
                for at, total in enumerate(own):
                    place = self._tile, row, (first + at) * code.lanes + code.lane
                    code.put(
                        memory.results, place, code.vector(memory.results(*place)) * shrink + total
                    )

        with code.loop(vectors // width) as panel:
            add(panel * width, width)
        if vectors % width:
            add(Index(vectors // width * width), vectors % width)


def key_at(code: Code, attention: Attention, number: Index) -> Expression:
    """Those of a last vector that are past the end repeat the last key."""
    length = attention.key_axis.extent
    inside = tirx.Min(code.values.index(number), code.values.size(length) - 1)
    return rewrite(attention.key, {attention.key_axis: code.named(inside, length)})


def _without_division(score: Expression, product: Expression) -> dict[Expression, Expression]:
    """Dividing by a constant would take longer than the rest of the softmax. The product's last
    bit is open anyway, as is the order of its terms."""
    return {
        node: apply("mul", product, 1 / divisor.value)
        for node in walk(score)
        if isinstance(node, Operation) and node.name == "div" and node.operands[0] == PRODUCT
        if isinstance(divisor := node.operands[1], Constant) and 1e-30 < abs(divisor.value) < 1e30
    }
