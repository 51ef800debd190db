"""Sequences and optionals, each as a tuple of tensors, so that branches and loops carry them.

A sequence of known length is a plain tuple of its elements. Any other is `Stacked` or `Ragged`. An
optional that surely has a value is that value, and any other is `Absent` or `Maybe`.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from tenset.frontend.builder import Builder
from tenset.frontend.control import appended
from tenset.frontend.tensor import Shape, Tensor
from tenset.frontend.translate.elementwise import add, mul
from tenset.frontend.translate.movement import concatenate
from tenset.frontend.translate.site import Value
from tenset.program.dtype import INT64
from tenset.program.expression import cast
from tenset.program.index import Index, flatten
from tenset.program.size import LARGEST, is_open

Elements = tuple[Tensor, ...]  # a sequence in any of its forms


class Stacked(NamedTuple):
    """Elements of one shape."""

    items: Tensor  # along its first axis


class Ragged(NamedTuple):
    """Elements of one rank."""

    data: Tensor  # flat, one after another
    table: Tensor  # a row for each: its start in `data`, and its shape
    like: Tensor  # empty: a 0, and then the sizes that all of them have, with 0 for the others


class Absent(tuple[Tensor, ...]):
    pass


class Maybe(tuple[Tensor, ...]):
    """A bool that says whether the content is there, and then the content's tensors."""

    content: Value

    def __new__(cls, is_there: Tensor, content: Value) -> "Maybe":
        self = super().__new__(cls, (is_there, *tensors_of([content])))
        self.content = content
        return self


def is_plain(value: Value | None) -> bool:
    """Whether its tensors are ONNX's own."""
    return isinstance(value, Tensor) or type(value) is tuple


def tensors_of(values: Iterable[Value | None]) -> list[Tensor]:
    return [x for each in values for x in ([each] if isinstance(each, Tensor) else each or ())]


def rebuilt(value: Value, tensors: Iterator[Tensor]) -> Value:
    """In the same form, from the next few of `tensors`."""
    if isinstance(value, Tensor):
        return next(tensors)
    if isinstance(value, Maybe):
        return Maybe(next(tensors), rebuilt(value.content, tensors))
    parts = [next(tensors) for _ in value]
    return type(value)(*parts) if isinstance(value, Stacked | Ragged) else type(value)(parts)


def length_of(sequence: Elements) -> int:
    if isinstance(sequence, Stacked):
        return sequence.items.shape[0]
    return sequence.table.shape[0] if isinstance(sequence, Ragged) else len(sequence)


def shapes_of(sequence: Elements) -> set[Shape]:
    """Of its elements. A ragged one has one, with 0 for the sizes that vary."""
    if isinstance(sequence, Stacked | Ragged):
        return {sequence[-1].shape[1:]}
    return {x.shape for x in sequence}


def kinds_of(sequence: Elements) -> set[tuple[int, str]]:
    """Its elements' ranks and types."""
    if isinstance(sequence, Stacked | Ragged):
        return {(sequence[-1].rank - 1, sequence[0].declared)}
    return {(x.rank, x.declared) for x in sequence}


def is_even(sequence: Elements) -> bool:
    return not isinstance(sequence, Ragged) and len(shapes_of(sequence)) <= 1


def shared(shapes: Iterable[Shape]) -> Shape:
    return tuple(sizes[0] if len(set(sizes)) == 1 else 0 for sizes in zip(*shapes, strict=True))


def zeros(builder: Builder, shape: Shape, like: Tensor) -> Tensor:
    return replace(builder.constant(0, like.dtype), declared=like.declared).broadcast(shape)


def joined(builder: Builder, parts: Iterable[Tensor]) -> Tensor:
    """Along the first axis."""
    first, *others = parts
    if not any(x.size for x in (first, *others)):
        shape = sum(x.shape[0] for x in (first, *others)), *first.shape[1:]
        return zeros(builder, shape, first)
    return replace(concatenate(builder, [first, *others], 0), declared=first.declared)


def stacked(builder: Builder, sequence: Elements) -> Stacked:
    """Of one that is even, and has a shape."""
    if isinstance(sequence, Stacked):
        return sequence
    return Stacked(joined(builder, (x.reshape((1, *x.shape)) for x in sequence)))


def ragged(builder: Builder, sequence: Elements, shape: Shape, like: Tensor) -> Ragged:
    """`shape` has the sizes that it will be known to share, and `like` its type."""
    width = 1 + len(shape)
    if isinstance(sequence, Ragged):
        data, table, _ = sequence
    elif isinstance(sequence, Stacked):
        count, *own = sequence.items.shape
        first, step = builder.sizes([0, *own]), builder.sizes([math.prod(own), *[0] * len(own)])
        data = sequence.items.reshape((sequence.items.size,))
        table = builder.compute(
            "table", (count, width), lambda i, j: add(first(j), mul(cast(i, INT64), step(j)))
        )
    else:
        flat = [x.reshape((x.size,)) for x in sequence]
        data = joined(builder, flat or [zeros(builder, (0,), like)])
        starts = accumulate((x.size for x in sequence), initial=0)
        rows = [size for x in sequence for size in (next(starts), *x.shape)]
        table = builder.sizes(rows, (len(sequence), width))
    return Ragged(data, table, zeros(builder, (0, *shape), like))


def opened(builder: Builder, *sequences: Elements) -> list[Stacked] | list[Ragged]:
    """All in one form that any position can index. None of them is an empty tuple."""
    if len({kind for each in sequences for kind in kinds_of(each)}) > 1:
        raise NotImplementedError("a sequence of open length has elements of several ranks")
    shapes = {shape for each in sequences for shape in shapes_of(each)}
    if len(shapes) == 1 and all(map(is_even, sequences)):
        return [stacked(builder, each) for each in sequences]
    return [ragged(builder, each, shared(shapes), each[0]) for each in sequences]


def row_of(x: Tensor, at: int) -> Tensor:
    return x.view(x.shape[1:], lambda *rest: (Index(at), *rest))


def _place_of(builder: Builder, sequence: Ragged, at: int) -> tuple[int, Shape]:
    """An element's start and shape."""
    start, *sizes = builder.read(row_of(sequence.table, at), 0, LARGEST)
    return start, tuple(a or b for a, b in zip(sequence.like.shape[1:], sizes, strict=True))


def element_of(builder: Builder, sequence: Stacked | Ragged, at: int) -> Tensor:
    if isinstance(sequence, Stacked):
        return row_of(sequence.items, at)
    start, shape = _place_of(builder, sequence, at)
    if not sequence.data.size:
        return zeros(builder, shape, sequence.data)
    return sequence.data.view(shape, lambda *place: [flatten(place, shape) + start])


def extended(builder: Builder, x: Tensor, addition: Tensor) -> Tensor:
    """Along the first axis. Its room doubles, so that n additions cost O(n)."""
    if not (x.size and addition.size):
        return joined(builder, [x, addition])
    return appended(builder, x, addition, 2 * (x.shape[0] + addition.shape[0]))


def _spliced(builder: Builder, x: Tensor, start: int, end: int, new: list[Tensor]) -> Tensor:
    if new and start == x.shape[0]:
        return extended(builder, x, *new)
    return joined(builder, [x.part(0, 0, start), *new, x.part(0, end, x.shape[0] - end)])


def _moved(builder: Builder, table: Tensor, first: int, distance: int) -> Tensor:
    """The rows from `first` on, for data that has moved."""
    rows = table.part(0, first, table.shape[0] - first)
    return builder.map("table", add, rows, builder.sizes([distance, *[0] * (table.shape[1] - 1)]))


def inserted(builder: Builder, sequence: Elements, at: int, x: Tensor) -> Elements:
    if type(sequence) is tuple and not is_open(at):
        return (*sequence[:at], x, *sequence[at:])
    if not length_of(sequence):
        return (x,)
    old, new = opened(builder, sequence, (x,))
    if isinstance(old, Stacked):
        return Stacked(_spliced(builder, old.items, at, at, [new[0]]))
    is_last = at == length_of(old)
    start = old.data.size
    if not is_last:  # the table gets a row for the end, which `at` may be
        end = builder.sizes([start], (1,))
        starts = joined(builder, [row_of(old.table.transpose((1, 0)), 0), end])
        (start,) = builder.read(row_of(starts, at), 0, LARGEST)
    row = builder.sizes([start, *x.shape], (1, 1 + x.rank))
    if is_last:
        table = extended(builder, old.table, row)
    else:
        table = joined(
            builder, [old.table.part(0, 0, at), row, _moved(builder, old.table, at, x.size)]
        )
    return Ragged(_spliced(builder, old.data, start, start, [new[0]]), table, old.like)


def erased(builder: Builder, sequence: Elements, at: int) -> Elements:
    if type(sequence) is tuple and not is_open(at):
        return (*sequence[:at], *sequence[at + 1 :])
    (old,) = opened(builder, sequence)
    if isinstance(old, Stacked):
        return Stacked(_spliced(builder, old.items, at, at + 1, []))
    start, shape = _place_of(builder, old, at)
    size = math.prod(shape)
    table = joined(builder, [old.table.part(0, 0, at), _moved(builder, old.table, at + 1, -size)])
    return Ragged(_spliced(builder, old.data, start, start + size, []), table, old.like)
