"""Branches and loops on any of ONNX's values. Where paths meet, their sequences and optionals are
put in one form, whose tensors `control` and `loops` then join."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tenset.frontend.builder import Builder
from tenset.frontend.control import Border, Side, branch
from tenset.frontend.ledger import Scope
from tenset.frontend.loops import ChangesRank, Turn, loop
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.containers import (
    Absent,
    Elements,
    Maybe,
    Ragged,
    Stacked,
    is_even,
    kinds_of,
    ragged,
    rebuilt,
    shapes_of,
    shared,
    stacked,
    tensors_of,
    zeros,
)
from tenset.frontend.translate.site import Value
from tenset.program.dtype import BOOL


def content_of(value: Value) -> Value:
    return value.content if isinstance(value, Maybe) else value


def can_join(a: Value, b: Value) -> bool:
    a, b = content_of(a), content_of(b)
    if isinstance(a, Absent) or isinstance(b, Absent):
        return all(isinstance(x, Tensor) or len(kinds_of(x)) <= 1 for x in (a, b))
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return type(a) is type(b) and len(kinds_of((*tensors_of([a, b]),))) == 1
    return _pair_up(a, b) or len(kinds_of(a) | kinds_of(b)) == 1


def _pair_up(a: Elements, b: Elements) -> bool:
    return type(a) is type(b) is tuple and len(a) == len(b) and all(map(can_join, a, b))


def _fitted(builder: Builder, value: Value, other: Value, border: Border) -> Value:
    """In the form that it can share with `other`, which is of another block."""
    if isinstance(value, Absent) and isinstance(other, Absent):
        return value
    if isinstance(value, Absent | Maybe) or isinstance(other, Absent | Maybe):
        own, theirs = content_of(value), content_of(other)
        flag = value[0] if isinstance(value, Maybe) else None
        is_there = flag or builder.constant(not isinstance(own, Absent), BOOL)
        if isinstance(own, Absent):
            own = zeros(builder, (0,) * theirs.rank, theirs) if isinstance(theirs, Tensor) else ()
        elif isinstance(theirs, Absent):
            theirs = ()
        return Maybe(is_there, _fitted(builder, own, theirs, border))
    if isinstance(value, Tensor) or isinstance(other, Tensor) or _pair_up(value, other):
        return value
    shapes = shapes_of(value) | shapes_of(other)
    shape = shared(tuple(border.extent(size) or 0 for size in each) for each in shapes)
    like = (*value, *other)[0]
    if not (is_even(value) and is_even(other)):
        return ragged(builder, value, shape, like)
    return stacked(builder, value) if value else Stacked(zeros(builder, (0, *shape), like))


def _form_of(value: Value) -> object:
    if isinstance(value, Maybe):
        return Maybe, _form_of(value.content)
    return value.like.shape if isinstance(value, Ragged) else type(value)


def branch_of_values(
    builder: Builder,
    condition: int,
    scopes: Sequence[Scope],
    results: Sequence[Sequence[Value]],
    border: Border,
) -> list[Value]:
    """`control.branch`, for results of which each pair `can_join`."""
    sides = []
    for scope, own, others in zip(scopes, results, results[::-1], strict=True):
        with builder.inside(scope):
            values = [_fitted(builder, *pair, border) for pair in zip(own, others, strict=True)]
        sides.append(Side(scope, tensors_of(values)))
    tensors = iter(branch(builder, condition, sides, border.first_symbol))
    return [rebuilt(value, tensors) for value in values]


class ValuesTurn(NamedTuple):
    """As `loops.Turn`."""

    carried: Sequence[Value]
    stacked: Sequence[Tensor] = ()
    goes_on: int = 1


class _Outgrown(Exception):
    """A turn has given values that the forms of the first ones cannot hold."""

    def __init__(self, values: Sequence[Value]) -> None:
        self.values = values


def loop_of_values(
    builder: Builder,
    count: int,
    initial: Sequence[Value],
    body: Callable[[int, list[Value]], ValuesTurn],
    starts: int = 1,
) -> tuple[list[Value], list[Tensor]]:
    """`loops.loop`."""
    border, first = Border(builder), list(initial)

    def values_in(tensors: Sequence[Tensor]) -> list[Value]:
        remaining = iter(tensors)
        return [rebuilt(value, remaining) for value in first]

    def fitted(values: Sequence[Value], others: Sequence[Value]) -> list[Value]:
        return [_fitted(builder, *pair, border) for pair in zip(values, others, strict=True)]

    def turn(number: int, tensors: list[Tensor]) -> Turn:
        gives = body(number, values_in(tensors))
        if not all(map(can_join, first, gives.carried)):
            raise ChangesRank
        following = fitted(gives.carried, first)
        if [*map(_form_of, following)] != [*map(_form_of, first)]:
            raise _Outgrown(following)
        return Turn(tensors_of(following), gives.stacked, gives.goes_on)

    while True:
        tensors = tensors_of(first)
        lists = tensors_of(x for x in map(content_of, first) if isinstance(x, Stacked | Ragged))
        growing = [at for at, x in enumerate(tensors) if x in lists]
        try:
            last, stacks = loop(builder, count, tensors, turn, starts, growing)
        except _Outgrown as outgrown:
            first = fitted(first, outgrown.values)
        else:
            return values_in(last), stacks
