"""Branches and loops, on tensors. What differs between the paths into a point becomes a symbol."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tenset.frontend.blocks import closed
from tenset.frontend.builder import Builder, Scope
from tenset.frontend.facts import Fork, current, require
from tenset.frontend.network import Append, Block, Branch, Loop, Room
from tenset.frontend.tensor import Shape, Tensor, put
from tenset.program.size import (
    Symbol,
    either,
    equal,
    is_at_most,
    replacing,
    size_of,
    symbols_of,
)


class Unmergeable(Fork):
    """The two sides give tensors of other ranks or types, so they cannot join yet."""


class Side(NamedTuple):
    scope: Scope  # that has ended
    results: Sequence[Tensor]


def branch(
    builder: Builder, condition: int, sides: Sequence[Side], first_symbol: int
) -> list[Tensor]:
    """The results of the first side where the condition holds, and else of the second. Symbols from
    the number `first_symbol` on are the sides' own."""
    pairs = list(zip(sides[0].results, sides[1].results, strict=True))
    if any((a.rank, a.declared) != (b.rank, b.declared) for a, b in pairs):
        raise Unmergeable(condition)
    symbols: dict[tuple[int, int], Symbol] = {}

    def joined(*sizes: int) -> int:
        a, b = (side.scope.facts.current(size) for side, size in zip(sides, sizes, strict=True))
        for form in (_outside(builder, size, first_symbol) for size in (a, b)):
            if form is not None and [s.scope.facts.current(form) for s in sides] == [a, b]:
                return form
        if (a, b) not in symbols:
            symbols[a, b] = builder.symbol("size")
        return size_of(symbols[a, b])

    results, buffers = [], ([], [])  # type: ignore[var-annotated]
    for a, b in pairs:
        rooms = {x.room.axis for x in (a, b) if x.room}
        axis = rooms.pop() if len(rooms) == 1 else None
        order = a.order if axis is None and a.order == b.order else range(a.rank)
        lengths = []
        for side, x, own in zip(sides, (a, b), buffers, strict=True):
            with builder.inside(side.scope):
                is_roomy = x.room and axis is not None
                own.append(x.window.buffer if is_roomy else builder.stored(x, order))
            if axis is not None:
                lengths.append(x.room.length if x.room else x.shape[axis])
        shape = tuple(map(joined, a.shape, b.shape))
        room = None if axis is None else Room(axis, joined(*lengths))
        results.append(_written(builder, "branch", shape, a, order, room))
    blocks = [
        closed(builder, side.scope, buffers[at], [sizes[at] for sizes in symbols])
        for at, side in enumerate(sides)
    ]
    names = tuple(buffer for buffer, _ in results)
    builder.act(Branch(condition, blocks[0], blocks[1], names, tuple(symbols.values())))
    return [tensor for _, tensor in results]


def _outside(builder: Builder, size: int, first_symbol: int) -> int | None:
    """A size of an inner block without the bounds that it learnt; None if it has no such form."""
    if any(symbol.number >= first_symbol for symbol in symbols_of(size)):
        return None
    plain = replacing(
        lambda atom: size_of(builder.symbols[atom.number]) if isinstance(atom, Symbol) else None
    )
    form = current(plain(size))
    return form if is_at_most(0, form) else None


def _written(
    builder: Builder,
    name: str,
    shape: Shape,
    like: Tensor,
    order: Sequence[int],
    room: Room | None = None,
) -> tuple[str, Tensor]:
    """A new buffer that an action writes, and its tensor."""
    buffer = builder.new_buffer(name)
    if room:
        tensor = Tensor.with_room(buffer, shape, like.dtype, room)
    else:
        stored = Tensor.of(buffer, [shape[axis] for axis in order], like.dtype)
        tensor = stored.transpose([order.index(axis) for axis in range(len(shape))])
    return buffer, replace(tensor, declared=like.declared)


class Turn(NamedTuple):
    """What one turn of a loop gives."""

    carried: Sequence[Tensor]
    stacked: Sequence[Tensor] = ()  # each must have the same shape in every turn
    goes_on: int = 1  # a condition


def loop(
    builder: Builder,
    count: int,
    initial: Sequence[Tensor],
    body: Callable[[int, list[Tensor]], Turn],
    starts: int = 1,
) -> tuple[list[Tensor], list[Tensor]]:
    """At most `count` turns, and none unless the condition `starts` holds. `body` gets the turn's
    number as a size, and the carried tensors. It is called again for each round of dimensions that
    turn out to change. Returns the last carried tensors, and the stacks, whose axis 0 is new."""
    changing: set[tuple[int, int]] = set()
    while True:
        first_symbol = len(builder.symbols)
        going, counter = builder.symbol("going", high=1), builder.symbol("turn")
        dimensions = {place: builder.symbol("size") for place in sorted(changing)}
        carried = [
            _written(builder, "carried", _shape_of(x, at, dimensions), x, range(x.rank))
            for at, x in enumerate(initial)
        ]
        with builder.inside(scope := builder.new_scope()):
            turn = body(size_of(counter), [tensor for _, tensor in carried])
            pairs = list(zip((x for _, x in carried), turn.carried, strict=True))
            if any((old.rank, old.declared) != (new.rank, new.declared) for old, new in pairs):
                raise NotImplementedError("a value changes its rank or type from turn to turn")
            changed = {
                (at, axis)
                for at, (old, new) in enumerate(pairs)
                for axis in range(old.rank)
                if current(old.shape[axis]) != current(new.shape[axis])
            }
        if changed <= changing:
            break
        changing |= changed
    state = _State([buffer for buffer, _ in carried], [going, *dimensions.values()])
    state.first_buffers = [builder.stored(x, range(x.rank)) for x in initial]
    state.first_sizes = [starts, *(initial[at].shape[axis] for at, axis in dimensions)]
    is_counted = starts == 1 and turn.goes_on == 1 and is_at_most(0, count)
    turns = count if is_counted else size_of(counter)
    with builder.inside(scope):
        state.next_buffers = [builder.stored(x, range(x.rank)) for x in turn.carried]
    state.next_sizes = [turn.goes_on, *(turn.carried[at].shape[axis] for at, axis in dimensions)]
    stacks = [
        state.stack(builder, scope, x, size_of(counter), turns, first_symbol) for x in turn.stacked
    ]
    builder.act(
        Loop(
            count,
            counter,
            Block((), tuple(state.first_buffers), tuple(state.first_sizes)),
            closed(builder, scope, state.next_buffers, state.next_sizes),
            tuple(state.buffers),
            tuple(state.symbols),
        )
    )
    return [tensor for _, tensor in carried], stacks


def _shape_of(x: Tensor, at: int, dimensions: dict[tuple[int, int], Symbol]) -> Shape:
    return tuple(
        size_of(dimensions[at, axis]) if (at, axis) in dimensions else size
        for axis, size in enumerate(x.shape)
    )


class _State:
    """All that a loop carries: its names, and what they are at first and after each turn."""

    def __init__(self, buffers: list[str], symbols: list[Symbol]) -> None:
        self.buffers, self.symbols = buffers, symbols
        self.first_buffers: list[str] = []
        self.next_buffers: list[str] = []
        self.first_sizes: list[int] = []
        self.next_sizes: list[int] = []

    def _carry(self, symbol: Symbol, following: int) -> int:
        self.symbols.append(symbol)
        self.first_sizes.append(0)
        self.next_sizes.append(following)
        return size_of(symbol)

    def stack(
        self, builder: Builder, scope: Scope, x: Tensor, turn: int, turns: int, first_symbol: int
    ) -> Tensor:
        """A buffer that grows by `x` in each turn."""
        shape = []
        for size in map(scope.facts.current, x.shape):
            if (form := _outside(builder, size, first_symbol)) is None:
                form = self._carry(builder.symbol("size"), size)
                with builder.inside(scope):
                    same = either(equal(turn, 0), equal(form, size))
                    require(same, "an output changes its shape from turn to turn")
            shape.append(form)
        buffer, stack = _written(builder, "stack", (turns, *shape), x, range(x.rank + 1))
        grown, new_room = builder.new_buffer("stack"), builder.symbol("room")
        room = self._carry(builder.symbol("room"), size_of(new_room))
        self.buffers.append(buffer)
        self.first_buffers.append(builder.stored(builder.empty((0,), x.dtype), [0]))
        self.next_buffers.append(grown)
        with builder.inside(scope):
            addition, item_bytes = builder.stored(x, range(x.rank)), x.size * x.dtype.itemsize
            reserve = 2 * turn + 2 if turns == turn else turns
            builder.act(
                Append(buffer, addition, grown, 1, turn, room, 1, item_bytes, reserve, new_room)
            )
        return stack


def appended(builder: Builder, x: Tensor, addition: Tensor) -> Tensor:
    """Along the axis on which `x` has room. Unless it is empty along that, their other sizes must
    be the same."""
    assert x.room
    axis, new_room = x.room.axis, builder.symbol("room")
    shape = put(addition.shape, axis, x.shape[axis] + addition.shape[axis])
    buffer, result = _written(builder, "grown", shape, x, (), Room(axis, size_of(new_room)))
    builder.act(
        Append(
            x.window.buffer,
            builder.stored(addition, range(x.rank)),
            buffer,
            math.prod(shape[:axis]),
            x.shape[axis],
            x.room.length,
            addition.shape[axis],
            math.prod(shape[axis + 1 :]) * x.dtype.itemsize,
            0,
            new_room,
        )
    )
    return result
