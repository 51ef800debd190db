"""Loops, on tensors.

The body is written until its guesses hold. A carried dimension, or small integer, is first taken to
stay as it is, then to grow by the same step in each turn, and only then to be anything. So a
counter costs no kernel, and two lengths that grow together are known to be equal.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tenset.frontend.blocks import closed
from tenset.frontend.builder import Builder
from tenset.frontend.control import Border, integers_of, with_room_along, written
from tenset.frontend.facts import current, require
from tenset.frontend.ledger import Scope
from tenset.frontend.network import Append, Block, Loop, Room
from tenset.frontend.tensor import Tensor
from tenset.program.size import (
    LARGEST,
    Function,
    Symbol,
    atom_of,
    below,
    either,
    equal,
    greatest,
    is_open,
    least,
    size_of,
)

_LONGEST_STEP = 256  # of a counter, so that it stays a size for millions of turns
_FIRST_ROOM = 4096  # turns, as a count may be only a limit that no run reaches


class ChangesRank(NotImplementedError):
    def __init__(self) -> None:
        super().__init__("a value changes its rank or type from turn to turn")


class Turn(NamedTuple):
    """What one turn of a loop gives."""

    carried: Sequence[Tensor]  # each of the same rank and type as before
    stacked: Sequence[Tensor] = ()  # each must have the same shape in every turn
    goes_on: int = 1  # a condition


def loop(
    builder: Builder,
    count: int,
    initial: Sequence[Tensor],
    body: Callable[[int, list[Tensor]], Turn],
    starts: int = 1,
    growing: Collection[int] = (),
) -> tuple[list[Tensor], list[Tensor]]:
    """At most `count` turns, and none unless the condition `starts` holds. `body` gets the turn's
    number as a size, and the carried tensors, of which those at `growing` keep their room along
    axis 0. Returns the last carried tensors, and the stacks, whose axis 0 is new."""
    count, border = least(greatest(count, 0), LARGEST), Border(builder)
    carried = [_Carried(builder, x, at in growing) for at, x in enumerate(initial)]
    held = [False]
    while not all(held):
        turn = size_of(counter := builder.symbol("turn"))
        for each in carried:
            each.rename()
        with builder.inside(scope := builder.new_scope()):
            if is_open(is_within := below(turn, count)):
                scope.facts.assume(is_within)
            gives = body(current(turn), [builder.current(each.after(turn)) for each in carried])
            pairs = list(zip(carried, gives.carried, strict=True))
            held = [each.expected(x, turn, border) for each, x in pairs]
    goes_on = scope.facts.current(gives.goes_on)
    if (exact := _turns_of(count, starts, goes_on, scope.facts.current(turn), border)) is not None:
        count, starts, goes_on = exact, 1, 1
    if 0 in (count, starts):
        shapes = ([border.extent(size) or 0 for size in x.shape] for x in gives.stacked)
        stacks = zip(shapes, gives.stacked, strict=True)
        return list(initial), [written(builder, "", (0, *shape), x) for shape, x in stacks]
    state = _State(builder, scope)
    state.carry_size(builder.symbol("going", high=1), starts, goes_on)
    for each, x in pairs:
        each.add_to(state, x)
    turns = turn if exact is None else exact
    reserve = 2 * turn + 2 if exact is None else least(exact, 2 * turn + _FIRST_ROOM)
    stacked = [state.stack(x, turn, turns, reserve, border) for x in gives.stacked]
    builder.act(state.action(count, counter))
    return [each.after(turns) for each in carried], stacked


def _turns_of(count: int, starts: int, goes_on: int, turn: int, border: Border) -> int | None:
    """How many there will be, if that is known before the first."""
    if not is_open(goes_on):
        return (count if goes_on else least(count, 1)) * starts
    for flag, is_negated in ((atom_of(goes_on), False), (atom_of(1 - goes_on), True)):
        if isinstance(flag, Function) and flag.kind == "negative":
            gap = -1 - flag.operands[0] if is_negated else flag.operands[0]
            if (limit := border.form(turn + 1 - gap)) is not None:  # of `turn + 1 < limit`
                if starts == below(0, limit):
                    return least(count, greatest(limit, 0))
                return least(count, greatest(limit, 1)) * starts
    return None


class _State:
    """All that a loop carries: by its name, what each is at first and after a turn."""

    def __init__(self, builder: Builder, scope: Scope) -> None:
        self.builder, self.scope = builder, scope
        self.buffers: dict[str, tuple[str, str]] = {}
        self._sizes: dict[Symbol, tuple[int, int]] = {}

    def carry_size(self, symbol: Symbol, first: int, following: int) -> int:
        self._sizes[symbol] = first, following
        return size_of(symbol)

    def stack(self, x: Tensor, turn: int, turns: int, reserve: int, border: Border) -> Tensor:
        """A buffer that grows by `x` in each turn."""
        builder, shape = self.builder, []
        buffer, grown = builder.new_buffer("stack"), builder.new_buffer("stack")
        with builder.inside(self.scope):
            for size in map(current, x.shape):
                if (form := border.extent(size)) is None:
                    form = self.carry_size(builder.symbol("size"), 0, size)
                    same = either(equal(turn, 0), equal(form, size))
                    require(same, "an output changes its shape from turn to turn")
                shape.append(form)
            if x.size:
                new_room, item_bytes = builder.symbol("room"), x.size * x.dtype.itemsize
                room = self.carry_size(builder.symbol("room"), 0, size_of(new_room))
                item = builder.stored(x, range(x.rank))
                builder.act(
                    Append(buffer, item, grown, 1, turn, room, 1, item_bytes, reserve, new_room)
                )
                self.buffers[buffer] = builder.stored(builder.empty((0,), x.dtype), [0]), grown
        return written(builder, buffer, (turns, *shape), x)

    def action(self, count: int, counter: Symbol) -> Loop:
        buffers, sizes = (
            [tuple(pair[at] for pair in named.values()) for at in (0, 1)]
            for named in (self.buffers, self._sizes)
        )
        start = Block((), buffers[0], sizes[0])  # type: ignore[arg-type]
        body = closed(self.builder, self.scope, buffers[1], sizes[1])  # type: ignore[arg-type]
        return Loop(count, counter, start, body, tuple(self.buffers), tuple(self._sizes))


class _Carried:
    """One tensor, and the guesses of how it changes. A step of None is no rule."""

    def __init__(self, builder: Builder, first: Tensor, is_growing: bool) -> None:
        self._builder, self._first, self._is_growing = builder, first, is_growing
        self._steps: list[int | None] = [0] * first.rank  # by axis
        self._values = integers_of(builder, first) or []  # while they are followed as sizes
        self._value_steps = [0] * len(self._values)

    def rename(self) -> None:
        """For each writing of the body, since the builder remembers what it knew of a name."""
        builder = self._builder
        self._buffer = builder.new_buffer("carried")
        self._symbols = {a: builder.symbol("size") for a, s in enumerate(self._steps) if s is None}
        self._room = builder.symbol("room") if self._is_growing else None

    def after(self, turns: int) -> Tensor:
        first = self._first
        if self._values:
            pairs = zip(self._values, self._value_steps, strict=True)
            values = [value + turns * step for value, step in pairs]
            return self._builder.sizes(values, first.shape, first.dtype)
        shape = tuple(
            size_of(self._symbols[axis]) if step is None else size + turns * step
            for axis, (size, step) in enumerate(zip(first.shape, self._steps, strict=True))
        )
        room = Room(0, size_of(self._room)) if self._room else None
        return written(self._builder, self._buffer, shape, first, room=room)

    def expected(self, x: Tensor, turn: int, border: Border) -> bool:
        """Whether the guesses hold, given what a turn has made of it. If not, they get weaker."""
        if (x.rank, x.declared) != (self._first.rank, self._first.declared):
            raise ChangesRank

        def following(first: int, step: int | None, size: int) -> int | None:
            if step is None or current(first + (turn + 1) * step) == current(size):
                return step
            return None if step else border.form(current(size - first)) or None

        before = self._steps, self._values, self._value_steps
        steps = map(following, self._first.shape, self._steps, x.shape)
        self._steps = [step and border.extent(step) for step in steps]
        values = x.shape == self._first.shape and integers_of(self._builder, x)
        found = [*map(following, self._values, self._value_steps, values or ())]
        longest = _LONGEST_STEP if x.dtype.bits >= 32 else 0  # a narrow one would wrap around
        kept = [s for s in found if s is not None and not is_open(s) and abs(s) <= longest]
        is_followed = len(kept) == len(self._values)
        self._values, self._value_steps = (self._values, kept) if is_followed else ([], [])
        return before == (self._steps, self._values, self._value_steps)

    def add_to(self, state: _State, following: Tensor) -> None:
        if self._values:
            return

        def stored(x: Tensor) -> tuple[str, int]:
            if self._room:
                return with_room_along(self._builder, x, 0)
            return self._builder.stored(x, range(x.rank)), 0

        first_buffer, first_room = stored(self._first)
        with self._builder.inside(state.scope):
            buffer, room = stored(following)
        state.buffers[self._buffer] = first_buffer, buffer
        if self._room:
            state.carry_size(self._room, first_room, room)
        for axis, symbol in self._symbols.items():
            state.carry_size(symbol, self._first.shape[axis], following.shape[axis])
