"""The operators of sequences and optionals. `containers` has their forms."""

import math
from itertools import accumulate

from tenset.frontend.builder import Builder
from tenset.frontend.facts import current, decided, require, require_at_least, require_equal
from tenset.frontend.loops import Turn, loop
from tenset.frontend.size_values import MOST_ELEMENTS
from tenset.frontend.tensor import Tensor, put
from tenset.frontend.translate.containers import (
    Absent,
    Elements,
    Maybe,
    Ragged,
    Stacked,
    element_of,
    erased,
    extended,
    inserted,
    kinds_of,
    length_of,
    opened,
    row_of,
    zeros,
)
from tenset.frontend.translate.joins import ValuesTurn, loop_of_values
from tenset.frontend.translate.movement import concatenate
from tenset.frontend.translate.site import Site, Translator, Value
from tenset.program.dtype import BOOL, INT32
from tenset.program.expression import apply, cast
from tenset.program.index import flatten
from tenset.program.size import LARGEST, at_most, below, ceil_divide, is_open, least

LOOPS = ("Loop", "Scan", "SequenceMap")


def as_sequence(value: Value | None) -> Elements:
    if not isinstance(value, tuple) or isinstance(value, Absent | Maybe):
        raise ValueError("its input is not a sequence")
    return value if length_of(value) else ()


def _position(site: Site, number: int, length: int, last: int) -> int:
    """From the front. It is `last` unless it is given."""
    (at,) = site.builder.read(x.reshape(())) if (x := site.optional(number)) else [last]
    why = f"a sequence of {length} has no position {at}"
    require(at_most(-length if x else 0, at), why)
    require(at_most(at, last), why)
    return current(at + length * below(at, 0)) if x else at


def element_at(builder: Builder, sequence: Elements, at: int) -> Tensor:
    if type(sequence) is tuple and (not is_open(at) or len(kinds_of(sequence)) > 1):
        return sequence[
            decided(at, range(len(sequence)), "there is no such element") if is_open(at) else at
        ]
    return element_of(builder, opened(builder, sequence)[0], at)


def _at(site: Site) -> Tensor:
    length = length_of(sequence := as_sequence(site.inputs[0]))
    return element_at(site.builder, sequence, _position(site, 1, length, length - 1))


def _insert(site: Site) -> list[Value]:
    length = length_of(sequence := as_sequence(site.inputs[0]))
    return [inserted(site.builder, sequence, _position(site, 2, length, length), site[1])]


def _erase(site: Site) -> list[Value]:
    length = length_of(sequence := as_sequence(site.inputs[0]))
    return [erased(site.builder, sequence, _position(site, 1, length, length - 1))]


def _split(site: Site) -> list[Value]:
    builder, x, axis, given = site.builder, site[0], site.axis(0), site.optional(1)
    length, keeps_axis = x.shape[axis], given or site.attribute("keepdims", 1)
    if given and given.rank:
        if not given.is_constant and (is_open(given.size) or given.size > MOST_ELEMENTS):
            return [_split_by_list(builder, x, axis, given)]
        sizes = builder.read(given)
    else:
        (each,) = builder.read(given) if given else [1]
        require_at_least(each, 1, f"it splits into parts of {each}")
        count = ceil_divide(length, each)
        is_indexed = is_open(count) or any(node.op_type in LOOPS for node in site.readers)
        if is_indexed and count * each == length:
            shape = put(x.shape, axis, each) if keeps_axis else put(x.shape, axis)
            return [
                Stacked(
                    _first(x.reshape(put(x.shape, axis, count, each)), axis).reshape(
                        (count, *shape)
                    )
                )
            ]
        if is_open(count):

            def turn(at: int, carried: list[Value]) -> ValuesTurn:
                part = x.part(axis, at * each, least(each, length - at * each))
                return ValuesTurn([pushed(builder, carried[0], part)])

            return loop_of_values(builder, count, [()], turn)[0]
        sizes = [least(each, length - at * each) for at in range(count)]
    why = f"a length of {length} does not split into {list(sizes)}"
    for size in sizes:
        require_at_least(size, 0, why)
    require_equal(sum(sizes), length, why)
    parts = (x.part(axis, *part) for part in zip(accumulate(sizes, initial=0), sizes, strict=False))
    return [tuple(part if keeps_axis else part.reshape(put(part.shape, axis)) for part in parts)]


def _split_by_list(builder: Builder, x: Tensor, axis: int, sizes: Tensor) -> Value:
    why = f"its parts do not add up to the length, {x.shape[axis]}"

    def turn(at: int, carried: list[Value]) -> ValuesTurn:
        assert isinstance(carried[1], Tensor)
        (start,), (size,) = builder.read(carried[1], 0), builder.read(row_of(sizes, at))
        require_at_least(size, 0, why)
        require(at_most(start + size, x.shape[axis]), why)
        part = x.part(axis, start, current(size))
        return ValuesTurn([pushed(builder, carried[0], part), builder.sizes([start + size])])

    (total,) = builder.read(builder.reduce("sum", sizes, [0]))
    require_equal(total, x.shape[axis], why)
    return loop_of_values(builder, sizes.size, [(), builder.sizes([0])], turn)[0][0]


def pushed(builder: Builder, value: Value, x: Tensor) -> Elements:
    sequence = as_sequence(value)
    return inserted(builder, sequence, length_of(sequence), x)


def _first(x: Tensor, axis: int) -> Tensor:
    return x.transpose([axis, *put(range(x.rank), axis)])


def first_to(x: Tensor, axis: int) -> Tensor:
    return x.transpose([*range(1, axis + 1), 0, *range(axis + 1, x.rank)])


def _concat(site: Site) -> Tensor:
    builder, sequence = site.builder, as_sequence(site.inputs[0])
    require_at_least(count := length_of(sequence), 1, "its sequence is empty")
    stacks = site.attribute("new_axis", 0)
    axis = site.axis(rank=max(rank for rank, _ in kinds_of(sequence)) + stacks)
    if isinstance(sequence, Ragged):
        sequence = _evened(builder, sequence, None if stacks else axis)
        shape = sequence.like.shape[1:]
        if not (stacks or shape[axis]):
            return _concat_uneven(builder, sequence, axis)
        whole = (count, *shape)
        sequence = Stacked(sequence.data.view(whole, lambda *at: [flatten(at, whole)]))
    if isinstance(sequence, Stacked):
        x, shape = first_to(sequence.items, axis), sequence.items.shape[1:]
        return x if stacks else x.reshape(put(shape, axis, count * shape[axis]))
    if stacks:
        sequence = tuple(x.reshape((*x.shape[:axis], 1, *x.shape[axis:])) for x in sequence)
    return concatenate(builder, sequence, axis)


def _evened(builder: Builder, sequence: Ragged, but: int | None) -> Ragged:
    """Its elements must have the first one's sizes, but along one axis."""
    shape, columns = list(sequence.like.shape[1:]), sequence.table.transpose((1, 0))
    for axis, size in enumerate(shape):
        if not size and axis != but:
            first = row_of(column := row_of(columns, 1 + axis), 0)
            differs = builder.map("differs", lambda *x: cast(apply("ne", *x), INT32), column, first)
            where = builder.scope.facts.where
            builder.require_zero(differs, f"{where}: its elements differ along axis {axis}")
            (shape[axis],) = builder.read(first, 0, LARGEST)
    return sequence._replace(like=zeros(builder, (0, *shape), sequence.data))


def _concat_uneven(builder: Builder, sequence: Ragged, axis: int) -> Tensor:
    shape, data = sequence.like.shape[1:], sequence.data
    if math.prod(shape[:axis]) == 1 or 0 in put(shape, axis):  # it lies so already
        lengths = row_of(sequence.table.transpose((1, 0)), 1 + axis)
        whole = put(shape, axis, *builder.read(builder.reduce("sum", lengths, [0]), 0, LARGEST))
        return data.view(whole, lambda *at: [flatten(at, whole)])

    def turn(at: int, carried: list[Tensor]) -> Turn:
        return Turn(
            [extended(builder, carried[0], _first(element_of(builder, sequence, at), axis))]
        )

    empty = zeros(builder, (0, *put(shape, axis)), data)
    (result,), _ = loop(builder, length_of(sequence), [empty], turn, growing=[0])
    return first_to(result, axis)


def _has_element(site: Site) -> Tensor:
    value = site.inputs[0] if site.inputs else None
    if isinstance(value, Maybe):
        return value[0]
    return site.builder.constant(value is not None and not isinstance(value, Absent), BOOL)


def _get_element(site: Site) -> list[Value]:
    value, why = site.inputs[0], "its optional has no value"
    if value is None or isinstance(value, Absent):
        raise ValueError(why)
    if isinstance(value, Maybe):
        require(site.builder.read(value[0])[0], why)
        return [value.content]
    return [value]


TRANSLATORS: dict[str, Translator] = {
    "ConcatFromSequence": _concat,
    "Optional": lambda site: [x for x in site.inputs if x is not None] or [Absent()],
    "OptionalGetElement": _get_element,
    "OptionalHasElement": _has_element,
    "SequenceAt": _at,
    "SequenceConstruct": lambda site: [tuple(site.tensors)],
    "SequenceEmpty": lambda site: [()],
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda site: site.builder.sizes([length_of(as_sequence(site.inputs[0]))], ()),
    "SplitToSequence": _split,
}
