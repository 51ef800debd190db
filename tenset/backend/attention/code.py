"""Write TIR one statement after another, for loops that no list of steps can describe."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tenset.backend.allocation import allocated
from tenset.backend.flow import Flow
from tenset.backend.operations import NeedsScalars
from tenset.backend.prefetch import LINE_BYTES
from tenset.backend.storage import Buffer, flat_value
from tenset.backend.values import flat_buffer, integer, sequence
from tenset.backend.work import Guard
from tenset.program.dtype import FLOAT32
from tenset.program.expression import Expression, Load, loads
from tenset.program.index import Index, Variable, flatten

_ALIGNED_SIZE = 1025  # allocation.py aligns only what is over 4 KiB


@dataclass(frozen=True)
class Array:
    name: str
    shape: tuple[int, ...]

    def __call__(self, *at: Index | int) -> Load:
        return Load(self.name, tuple(map(Index.of, at)))

    def offset(self, at: Sequence[Index | int]) -> Index:
        return flatten(map(Index.of, at), self.shape)


class Code:
    def __init__(self, flow: Flow, lanes: int, buffers: dict[str, Buffer]) -> None:
        self.values, self.lanes, self._flow, self._buffers = flow.values, lanes, flow, buffers
        self._lane = Variable("lane", lanes)
        self.lane = Index.of(self._lane)  # an index that has it is that of a whole vector
        self.body: list[Any] = []
        self._names = 0

    def add(self, *statements: Any) -> None:
        self.body += [*self.values.take_declarations(), *statements]

    @contextmanager
    def inside(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        self.add()
        outer, self.body = self.body, []
        yield
        self.add()
        self.body = [*outer, wrap(sequence(self.body))]

    def when(self, condition: Any) -> Any:
        return self.inside(lambda body: tirx.IfThenElse(condition, body, None))

    def _variable(self, limit: int) -> tuple[Index, Any]:
        self._names += 1
        variable, counter = Variable(f"index {self._names}", limit), tirx.Var("index", "int64")
        self.values.bind(variable, counter)
        return Index.of(variable), counter

    @contextmanager
    def loop(self, most: int, count: Any = None) -> Iterator[Index]:
        """Of `count` iterations, if that is known only as the kernel runs."""
        index, counter = self._variable(most)
        count = self.values.size(most) if count is None else count
        with self.inside(lambda x: tirx.For(counter, integer(0), count, tirx.ForKind.SERIAL, x)):
            yield index

    def named(self, value: Any, limit: int) -> Index:
        """An int64 that is below the limit wherever it is used, as an index."""
        index, counter = self._variable(limit)
        self.add(tirx.Bind(counter, value))
        return index

    def array(self, name: str, *shape: int) -> Array:
        """Of float32, on the stack."""
        array, inner = Array(f"the array of {name}", shape), shape[1:]
        shape = (max(shape[0], math.ceil(_ALIGNED_SIZE / math.prod(inner))), *inner)
        self._buffers[array.name] = Buffer("stack", FLOAT32, shape, (Index(),) * len(shape))
        self.add(*allocated(array.name, self.values))
        return array

    def register(self, first: Any) -> Callable[..., Any]:
        """A function that stores its argument, or with none loads."""
        dtype, lanes = str(first.ty.dtype).partition("x")[0], first.ty.dtype.lanes
        buffer = flat_buffer("register", dtype, lanes)
        at = [tirx.Ramp(integer(0), integer(1), lanes) if lanes > 1 else integer(0)]
        self.add(tirx.AllocBuffer(buffer), tirx.BufferStore(buffer, first, at))

        def access(value: Any = None) -> Any:
            if value is not None:
                self.add(tirx.BufferStore(buffer, value, at))
            return tirx.BufferLoad(buffer, at)

        return access

    def constant(self, value: float, dtype: str = "float32") -> Any:
        return tirx.Broadcast(tirx.const(value, dtype), self.lanes)

    def scalar(self, expression: Expression) -> Any:
        return self.values.value(flat_value(expression, self._buffers))

    def vector(self, expression: Expression) -> Any:
        self.add()
        try:
            value = self.values.value(flat_value(expression, self._buffers), self._lane)
        except NeedsScalars:
            self.values.take_declarations()
            self.store(
                lanes := self.array(f"lanes {self._names}", self.lanes), (self.lane,), expression
            )
            value = self.values.keep(self.vector(lanes(self.lane)))
        return value if value.ty.dtype.lanes > 1 else tirx.Broadcast(value, self.lanes)

    def put(self, array: Array, at: Sequence[Index | int], value: Any) -> None:
        offset = self.values.index(array.offset(at), self._lane)
        self.add(tirx.BufferStore(self.values.tensors[array.name], value, [offset]))

    def store(
        self, array: Array, at: Sequence[Index | int], value: Expression, *edges: Guard
    ) -> None:
        """A vector of a graph's own expression. Only the lanes inside the edges load anything."""
        self.add()
        name, offset, value = array.name, array.offset(at), flat_value(value, self._buffers)
        try:
            if edges:
                self.add(self.values.store_some(name, offset, value, self._lane, edges, False))
            else:
                self.add(self.values.store(name, offset, value, self._lane))
        except NeedsScalars:
            self.values.take_declarations()

            def one() -> list[Any]:
                stored = self.values.store(name, offset, value, None)
                return [*self.values.take_declarations(), stored]

            self.add(*self._flow.serial([self._lane], lambda: self._flow.guarded(edges, {}, one)))

    def prefetch(self, value: Expression, axis: Variable) -> None:
        """Into L2, what it loads along the axis. An address outside a tensor does no harm."""
        for load in loads(flat_value(value, self._buffers)):
            match load.indices:
                case (Index() as offset,) if offset.stride(axis) == 1:
                    for first in range(0, axis.extent, LINE_BYTES // load.dtype.itemsize):
                        line = offset.substitute({axis: Index(first)})
                        self.add(self.values.prefetch(load.tensor, line))

    def across(self, combine: Callable[[Any, Any], Any], vector: Any) -> Any:
        """Each lane gets all of them combined."""
        step = self.lanes
        while step := step // 2:
            vector = self.values.keep(vector)
            vector = combine(vector, tirx.Shuffle([vector], [x ^ step for x in range(self.lanes)]))
        return self.values.keep(vector)

    def first_lane(self, vector: Any) -> Any:
        return tirx.Shuffle([vector], [0])

    def _swapped(self, first: Any, second: Any, bit: int) -> list[Any]:
        """That bit of the lane's number changes places with the vector's."""
        pair = [*map(self.values.keep, (first, second))]
        low = [x + self.lanes - bit if x & bit else x for x in range(self.lanes)]
        return [tirx.Shuffle(pair, low), tirx.Shuffle(pair, [x + bit for x in low])]

    def transposed(self, rows: Sequence[Any]) -> list[Any]:
        """A square of vectors."""
        rows, bit = list(rows), self.lanes
        while bit := bit // 2:
            for row in (each for each in range(self.lanes) if not each & bit):
                rows[row], rows[row + bit] = self._swapped(rows[row], rows[row + bit], bit)
        return rows

    def sums_of(self, rows: Sequence[Any]) -> Any:
        """Of a square of vectors: lane i has the sum of row i."""
        while bit := len(rows) // 2:
            rows = [tirx.Add(*self._swapped(rows[x], rows[x + bit], bit)) for x in range(bit)]
        return rows[0]
