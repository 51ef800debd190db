"""The open axes of some inputs: which go together, and the nearest sizes that guards allow."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tenset.program.size import (
    LARGEST,
    Function,
    Size,
    Symbol,
    at_most,
    atom_of,
    broadcast_parts,
    size_of,
    symbols_of,
    terms_of,
    value_of,
)
from tenset.runtime.ports import Port

Sizes = dict[int, int]  # by symbol's number: of each leader, and of any axis that has left its own
_NEAR = 130  # sizes tried on each side, which finds a multiple of up to twice as many
_FARTHEST = 1 << 24


class Axis(NamedTuple):
    symbol: Symbol
    port: Port
    position: int


class OpenAxes:
    """An axis follows others where guards, or else its label, say so. The rest are `leaders`."""

    def __init__(
        self, ports: Sequence[Port], accepted: Sequence[Port], conditions: Iterable[int]
    ) -> None:
        """`conditions` need not all hold. Two axes that one compares are taken to go together."""
        self.ports = ports
        self.axes = {
            symbol.number: Axis(symbol, port, position)
            for port in ports
            for position, size in enumerate(port.shape)
            if isinstance(symbol := atom_of(size), Symbol)
        }
        self._forms: dict[int, int] = {}
        for number, axis in self.axes.items() if accepted else ():
            self._follow(number, accepted[ports.index(axis.port)].shape[axis.position])
        labelled: dict[str, int] = {}
        for number, (symbol, *_) in self.axes.items():
            self._follow(number, labelled.setdefault(symbol.label, size_of(symbol)))
        for number, (symbol, *_) in self.axes.items():
            if (form := _sum_in(symbol.label, labelled)) is not None:
                self._follow(number, form)
        for first, second in (pair for each in conditions for pair in _compared(each)):
            if {first.number, second.number} <= self.axes.keys():
                self._follow(second.number, size_of(first))
        self.leaders = [number for number in self.axes if number not in self._forms]
        self._ranges = [each for axis in self.axes.values() for each in _range_of(axis.symbol)]

    def _follow(self, number: int, form: int) -> None:
        if number not in self._forms and number not in self._behind(form):
            self._forms[number] = form

    def _behind(self, *sizes: int) -> set[int]:
        numbers = {symbol.number for symbol in symbols_of(*sizes)}
        return numbers.union(*(self._behind(self._forms[n]) for n in numbers if n in self._forms))

    def leaders_of(self, *sizes: int) -> list[int]:
        behind = self._behind(*sizes)
        return [number for number in self.leaders if number in behind]

    def group_of(self, leader: int) -> list[Axis]:
        """The axes that depend on it alone."""
        return [x for x in self.axes.values() if self.leaders_of(size_of(x.symbol)) == [leader]]

    def bounds_of(self, leader: int) -> tuple[int, int]:
        """The user's range."""
        symbols = [axis.symbol for axis in self.group_of(leader)]
        return max(each.low for each in symbols), min(each.high for each in symbols)

    def values(self, sizes: Mapping[int, int]) -> Mapping[int, int]:
        """Of any axis."""
        return _Values(sizes, self._forms)

    def shapes(self, sizes: Mapping[int, int]) -> list[tuple[int, ...]]:
        values = self.values(sizes)
        return [tuple(value_of(size, values) for size in port.shape) for port in self.ports]

    def sizes_in(self, shapes: Sequence[Sequence[int]]) -> Sizes:
        """The inverse of `shapes`."""
        given = {n: shapes[self.ports.index(x.port)][x.position] for n, x in self.axes.items()}
        return {
            number: size
            for number, size in given.items()
            if number not in self._forms or value_of(self._forms[number], given) != size
        }

    def nearest(
        self,
        wanted: Sizes,
        conditions: Sequence[int],
        kept: Sequence[int] = (),
        is_exact: bool = False,
    ) -> Sizes | None:
        """Sizes within the ranges at which the conditions hold. Axes in `kept` move last.

        Unless `is_exact`, it prefers round sizes, and to grow: a tiny size often passes only
        because it broadcasts.
        """
        sizes, conditions = dict(wanted), [*self._ranges, *conditions]
        for at, condition in enumerate(conditions):
            if not value_of(condition, self.values(sizes)):
                moves = self._moves(sizes, conditions[at::-1], kept, is_exact)
                if (moved := next(moves, None)) is None:
                    return None
                sizes = moved
        return sizes

    def _moves(
        self, sizes: Sizes, conditions: Sequence[int], kept: Sequence[int], is_exact: bool
    ) -> Iterator[Sizes]:
        """That mend the first condition and keep the others: of a leader, of all, of a follower."""
        leaders = sorted(self.leaders_of(conditions[0]), key=lambda n: (n in kept, -n))
        free = [number for number in leaders if number not in kept]
        followers = sorted(self._behind(conditions[0]).difference(leaders), reverse=True)
        groups = [*([n] for n in free), free, *([n] for n in [*leaders, *followers]), leaders]
        for least in (0,) if is_exact else (2, 1, 0):
            for group in filter(None, groups):

                def holds(size: int, group: list[int] = group) -> bool:
                    values = self.values(sizes | dict.fromkeys(group, size))
                    return all(value_of(condition, values) for condition in conditions)

                now = self.values(sizes)[group[0]]
                tried = {*range(now - _NEAR, now + _NEAR), *range(_NEAR)}
                tried.update(self._turning_points(conditions[0], sizes, group))
                floor = min(least, 1) if group[0] in kept else least
                order = sorted(
                    (size for size in tried if size >= floor),
                    key=lambda size: (not is_exact and 2 * size < now, abs(size - now)),
                )
                if (found := next(filter(holds, order), None)) is not None:
                    if not is_exact:
                        near = range(found - found // 8, found + found // 8 + 1)
                        near = near[max(len(near) // 2 - _NEAR, 0) :][: 2 * _NEAR]
                        found = next(filter(holds, sorted(near, key=lambda n: -(n & -n))))
                    yield sizes | dict.fromkeys(group, found)

    def _turning_points(self, condition: int, sizes: Sizes, group: list[int]) -> Iterator[int]:
        """Around where each difference that the condition tests changes its sign."""
        for gap in (flag.operands[0] for flag in flags_in(condition)):

            def at(size: int, gap: int = gap) -> int:
                return value_of(gap, self.values(sizes | dict.fromkeys(group, size)))

            sign = int(math.copysign(1, at(_FARTHEST) - at(0)))
            for level in (0, 1):
                point = bisect_left(range(_FARTHEST), level, key=lambda size: sign * at(size))
                yield from (point - 1, point) if point < _FARTHEST else ()


class _Values(dict[int, int]):
    def __init__(self, sizes: Mapping[int, int], forms: Mapping[int, int]) -> None:
        super().__init__(sizes)
        self._forms = forms

    def __missing__(self, number: int) -> int:
        return self.setdefault(number, value_of(self._forms[number], self))


def flags_in(size: int) -> Iterator[Function]:
    """Its comparisons, each of one difference with 0."""
    for atom in getattr(size, "atoms", ()):
        if isinstance(atom, Function):
            if atom.kind in ("zero", "negative"):
                yield atom
            for operand in atom.operands:
                yield from flags_in(operand)


def _compared(condition: int) -> Iterator[list[Symbol]]:
    """Pairs that it tests for equality, directly or by a broadcast; the earlier one first."""
    for flag in flags_in(condition):
        match flag.kind, terms_of(flag.operands[0]):
            case "zero", [((a,), 1), ((b,), -1)]:
                atoms = {atom_of(x) for atom in (a, b) for x in broadcast_parts(size_of(atom))}
                symbols = sorted(
                    (x for x in atoms if isinstance(x, Symbol)), key=lambda x: x.number
                )
                yield from ([symbols[0], other] for other in symbols[1:])


def _range_of(symbol: Symbol) -> list[int]:
    """As conditions, which the symbol's own bounds would make trivial."""
    size = size_of(replace(symbol, low=-LARGEST, high=2 * LARGEST))
    return [at_most(symbol.low, size), *[at_most(size, symbol.high)] * (symbol.high < LARGEST)]


def _sum_in(label: str, labelled: Mapping[str, int]) -> int | None:
    """Of a label such as "past + sequence", "past + 1" or "total_sequence"."""
    if "total" in label:
        names = [label.replace("total", "past"), re.sub("total_?", "", label)]
    elif len(names := [name.strip() for name in label.split("+")]) == 1:
        return None
    if names[1:] == ["1"] and (new := names[0].replace("past_", "")) != names[0]:
        names[1] = (
            new if new in labelled else "1"
        )  # Optimum's label is of one step, not of a prompt
    parts = [int(x) if re.fullmatch(r"[0-9]{1,9}", x) else labelled.get(x) for x in names]
    return None if None in parts else sum(filter(None, parts))


def describe_shapes(ports: Sequence[Port], shapes: Sequence[tuple[object, ...]]) -> str:
    """The open ones, such as "ids=1,128". Any that only repeats an earlier one is left out."""
    shown: dict[tuple[object, ...], str] = {}
    for port, shape in zip(ports, shapes, strict=True):
        if any(isinstance(size, str | Size) for size in port.shape):
            shown.setdefault(shape, port.name)
    return " ".join(f"{name}={','.join(map(str, shape))}" for shape, name in shown.items())


def describe_ranges(ports: Sequence[Port]) -> str:
    """Such as "ids=batch,1..512": a range where the user gave one, and else the file's label."""

    def word(size: int) -> str:
        if not isinstance(symbol := atom_of(size), Symbol):
            return str(size)
        if symbol.low or symbol.high < LARGEST:
            return f"{symbol.low}..{symbol.high}"
        return "?" if symbol.label.endswith("]") else symbol.label

    return describe_shapes(ports, [tuple(map(word, port.shape)) for port in ports])
