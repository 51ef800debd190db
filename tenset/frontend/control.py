"""Branches, on tensors, and what they share with `loops`. What differs between the paths into a
point becomes a symbol."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tenset.frontend.blocks import closed
from tenset.frontend.builder import Builder
from tenset.frontend.ledger import Scope
from tenset.frontend.network import Append, Branch, Room
from tenset.frontend.tensor import Shape, Tensor, put
from tenset.program.size import (
    LARGEST,
    Symbol,
    as_size,
    bounds,
    chosen,
    is_at_most,
    is_open,
    replacing,
    size_of,
    symbols_of,
)

_MOST_INTEGERS = 8  # of a tensor that crosses a border as sizes


class Border:
    """Between the block in hand, and those that are about to begin inside it, or that began
    at `first_symbol`."""

    def __init__(self, builder: Builder, first_symbol: int | None = None) -> None:
        self._symbols, self._facts = builder.symbols, builder.scope.facts
        self.first_symbol = len(builder.symbols) if first_symbol is None else first_symbol

    def form(self, size: int) -> int | None:
        """An inner size without the bounds that its block learnt; None if it has no outer form."""
        if any(symbol.number >= self.first_symbol for symbol in symbols_of(size)):
            return None
        plain = replacing(
            lambda atom: size_of(self._symbols[atom.number]) if isinstance(atom, Symbol) else None
        )
        return self._facts.current(plain(size))

    def extent(self, size: int) -> int | None:
        """The same, if it is not negative even where the block does not run."""
        form = self.form(size)
        return form if form is not None and is_at_most(0, form) else None


def integers_of(builder: Builder, x: Tensor) -> list[int] | None:
    """The elements of a small tensor of integers or bools, if they can be sizes."""
    if x.dtype.is_float or is_open(x.size) or not 0 < x.size <= _MOST_INTEGERS:
        return None
    values = [*map(as_size, builder.known(x) or ())]
    return values if values and all(is_open(v) or abs(v) <= LARGEST for v in values) else None


def written(
    builder: Builder,
    buffer: str,
    shape: Shape,
    like: Tensor,
    order: Sequence[int] = (),
    room: Room | None = None,
) -> Tensor:
    """The tensor in a buffer that an action writes."""
    if 0 in shape:
        tensor = builder.empty(shape, like.dtype)
    elif room:
        tensor = Tensor.with_room(buffer, shape, like.dtype, room)
    else:
        order = order or range(len(shape))
        stored = Tensor.of(buffer, [shape[axis] for axis in order], like.dtype)
        tensor = stored.transpose([order.index(axis) for axis in range(len(shape))])
    return replace(tensor, declared=like.declared)


def with_room_along(builder: Builder, x: Tensor, axis: int) -> tuple[str, int]:
    """A buffer that has `x`, and how long its `axis` is there."""
    if x.size and x.room and x.room.axis == axis:
        return x.window.buffer, x.room.length
    return builder.stored(x, range(x.rank)), x.shape[axis]


class Side(NamedTuple):
    scope: Scope  # that has ended
    results: Sequence[Tensor]


def branch(
    builder: Builder, condition: int, sides: Sequence[Side], first_symbol: int
) -> list[Tensor]:
    """The results of the first side where the condition holds, and else of the second. They must
    agree in rank and type. Symbols from the number `first_symbol` on are the sides' own."""
    join = _Join(builder, condition, [side.scope for side in sides], Border(builder, first_symbol))
    results = [*map(join.tensor, sides[0].results, sides[1].results)]
    then, otherwise = (
        closed(
            builder,
            side.scope,
            [pair[at] for pair in join.buffers],
            [pair[at] for pair in join.symbols],
        )
        for at, side in enumerate(sides)
    )
    names, symbols = tuple(join.buffers.values()), tuple(join.symbols.values())
    # Before the tensors of sizes, as those read its symbols.
    builder.scope.items, later = (
        builder.scope.items[: join.start],
        builder.scope.items[join.start :],
    )
    builder.act(Branch(condition, then, otherwise, names, symbols))
    builder.scope.items += later
    return results


class _Join:
    """The name after a branch of each pair of buffers, and of each pair of sizes."""

    def __init__(
        self, builder: Builder, condition: int, scopes: Sequence[Scope], border: Border
    ) -> None:
        self._builder, self._condition = builder, condition
        self._scopes, self._border = scopes, border
        self.start = len(builder.scope.items)
        self.buffers: dict[tuple[str, ...], str] = {}
        self.symbols: dict[tuple[int, ...], Symbol] = {}

    def _size(self, *sizes: int, is_extent: bool = True) -> int:
        pair = tuple(s.facts.current(size) for s, size in zip(self._scopes, sizes, strict=True))
        for form in map(self._border.extent if is_extent else self._border.form, pair):
            if form is not None and tuple(s.facts.current(form) for s in self._scopes) == pair:
                return form
        if not (is_extent or is_open(*pair)):
            return chosen(self._condition, *pair)
        if pair not in self.symbols:
            lows, highs = zip(*map(bounds, pair), strict=True)
            low, high = min(lows), max(highs)
            if is_extent:
                low, high = max(low, 0), min(high, LARGEST)
            self.symbols[pair] = self._builder.symbol("size", low, high)
        return size_of(self.symbols[pair])

    def tensor(self, a: Tensor, b: Tensor) -> Tensor:
        builder, shape = self._builder, tuple(map(self._size, a.shape, b.shape))
        first, second = integers_of(builder, a), integers_of(builder, b)
        if first and second and a.shape == b.shape:
            values = [self._size(*x, is_extent=False) for x in zip(first, second, strict=True)]
            return builder.sizes(values, a.shape, a.dtype)
        axes = {x.room.axis for x in (a, b) if x.room}
        axis = axes.pop() if len(axes) == 1 else None
        order = a.order if axis is None and a.order == b.order else range(a.rank)
        found = []
        for scope, x in zip(self._scopes, (a, b), strict=True):
            with builder.inside(scope):
                found.append(
                    (builder.stored(x, order), 0)
                    if axis is None
                    else with_room_along(builder, x, axis)
                )
        pair, lengths = zip(*found, strict=True)
        buffer = self.buffers.setdefault(pair, builder.new_buffer("branch"))
        room = None if axis is None else Room(axis, self._size(*lengths))
        return written(builder, buffer, shape, a, order, room)


def appended(builder: Builder, x: Tensor, addition: Tensor, reserve: int = 0) -> Tensor:
    """Along the axis on which `x` has room, or else the first. Unless it is empty along that, their
    other sizes must be the same. A copy gets room for `reserve`."""
    axis, new_room = x.room.axis if x.room else 0, builder.symbol("room")
    shape = put(addition.shape, axis, x.shape[axis] + addition.shape[axis])
    (source, room), buffer = with_room_along(builder, x, axis), builder.new_buffer("grown")
    builder.act(
        Append(
            source,
            builder.stored(addition, range(x.rank)),
            buffer,
            math.prod(shape[:axis]),
            x.shape[axis],
            room,
            addition.shape[axis],
            math.prod(shape[axis + 1 :]) * x.dtype.itemsize,
            reserve,
            new_room,
        )
    )
    return written(builder, buffer, shape, x, room=Room(axis, size_of(new_room)))
