"""The algorithms of program/routines.py as TIR."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import tirx

from tenset.backend.launch import launch, loop_over, stores_in
from tenset.backend.values import Values, flat_buffer, integer, sequence
from tenset.program.graph import Stage
from tenset.program.routines import RANKINGS

Statements = list[Any]


def routine(stage: Stage, source: Stage, values: Values, is_parallel: bool) -> Any:
    outer, length, inner = map(values.size, source.shape)

    def lines(o: Any) -> Statements:
        def line(tensor: Stage, i: Any) -> _Line:
            return _Line(
                values.tensors[tensor.name], o * values.size(tensor.shape[1]) * inner + i, inner
            )

        if stage.routine in RANKINGS:
            return _loop(
                0, inner, lambda i: _ranked(stage, source, line(source, i), line(stage, i), values)
            )
        combine = tirx.Add if stage.routine == "running_sum" else tirx.Mul

        def step(k: Any, i: Any) -> Statements:
            x, y = line(source, i), line(stage, i)
            return [y.store(k, combine(y[k - 1], x[k]))]

        first = _loop(0, inner, lambda i: [line(stage, i).store(0, line(source, i)[0])])
        return first + _loop(1, length, lambda k: _loop(0, inner, lambda i: step(k, i)))

    if not is_parallel:
        return sequence(_loop(0, outer, lines))
    body = sequence(lines(job := tirx.Var("job", "int64")))
    return sequence(launch(outer, stores_in(body, values), partial(loop_over, job, body=body)))


class _Line:
    def __init__(self, buffer: Any, start: Any, stride: Any) -> None:
        self._buffer, self._start, self._stride = buffer, start, stride

    def __getitem__(self, at: Any) -> Any:
        return tirx.BufferLoad(self._buffer, self._offset(at))

    def store(self, at: Any, value: Any) -> Any:
        stored = tirx.Cast(str(self._buffer.dtype), value)
        return tirx.BufferStore(self._buffer, stored, self._offset(at))

    def _offset(self, at: Any) -> list[Any]:
        return [self._start + self._stride * at]


def _loop(start: Any, end: Any, body: Callable[[Any], Statements]) -> Statements:
    counter = tirx.Var("n", "int64")
    inside = sequence(body(counter + start))
    return [tirx.For(counter, integer(0), end - start, tirx.ForKind.SERIAL, inside)]


def _when(condition: Any, then: Statements, otherwise: Statements | None = None) -> Any:
    return tirx.IfThenElse(condition, sequence(then), sequence(otherwise) if otherwise else None)


def _ranked(stage: Stage, source: Stage, x: _Line, heap: _Line, values: Values) -> Statements:
    """The best k of n in n log k steps. The result is a heap of positions with the worst on top,
    until a heap sort puts them in order."""
    count, variables = values.size(stage.shape[1]), flat_buffer("variables", "int64", 3)
    state = _Line(variables, integer(0), integer(1))
    hole, child, held = range(3)

    def is_above(a: Any, b: Any) -> Any:
        if source.dtype.is_float:  # a NaN is above all numbers, and level with another
            return tirx.And(tirx.Not(tirx.LE(a, b)), tirx.EQ(b, b))
        return tirx.LT(b, a)

    def beats(p: Any, q: Any) -> Any:
        a, b = (x[tirx.Cast("int64", each)] for each in (p, q))
        return is_above(a, b) if stage.routine == "largest" else is_above(b, a)

    def is_better(p: Any, q: Any) -> Any:
        return tirx.Or(beats(p, q), tirx.And(tirx.Not(beats(q, p)), p < q))

    def sink(start: Any, size: Any) -> Statements:
        """Puts `held` in the hole at `start`, or as far below it as it belongs."""
        left = state[hole] * 2 + 1
        right = tirx.Min(left + 1, size - 1)
        step = [
            state.store(child, tirx.Select(is_better(heap[left], heap[right]), right, left)),
            _when(
                is_better(state[held], heap[state[child]]),
                [heap.store(state[hole], heap[state[child]]), state.store(hole, state[child])],
                [state.store(child, integer(-1))],
            ),
        ]
        return [
            state.store(hole, start),
            state.store(child, integer(0)),
            tirx.While(tirx.And(left < size, state[child] >= 0), sequence(step)),
            heap.store(state[hole], state[held]),
        ]

    def add_first(n: Any) -> Statements:
        return [state.store(held, count - 1 - n), *sink(count - 1 - n, count)]

    def challenge(p: Any) -> Statements:
        return [_when(beats(p, heap[0]), [state.store(held, p), *sink(integer(0), count)])]

    def take_worst(n: Any) -> Statements:
        last = count - n
        return [state.store(held, heap[last]), heap.store(last, heap[0]), *sink(integer(0), last)]

    return [
        tirx.AllocBuffer(variables),
        *_loop(0, count, add_first),
        *_loop(count, values.size(source.shape[1]), challenge),
        *_loop(1, count, take_worst),
    ]
