"""What the importer knows of open sizes, and how a translator asks for more.

    require(condition, why)   the node is invalid unless it holds; the library checks it at each run
    decide(condition)         the node is translated once for each answer, and a run picks one

A requirement often teaches something, such as that two sizes are one. The node is then translated
again with its inputs in those terms, so the code after `require` can go by the forms of its sizes.
Never require what ONNX Runtime does not: a guard may refuse only what it refuses too.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from tenset.frontend.network import Guard
from tenset.program.size import (
    Atom,
    Function,
    Size,
    Symbol,
    at_most,
    atom_of,
    divided,
    equal,
    exact_quotient,
    is_at_most,
    replacing,
    size_of,
    symbols_of,
    terms_of,
    value_of,
)


class Learnt(Exception):
    """Sizes have new forms, so the node must be translated again."""


class Fork(Exception):
    """The node must be translated with the condition, and without it."""

    def __init__(self, condition: int) -> None:
        self.condition = condition


class Facts:
    """Those of one block of actions. They hold all through it, as each guard runs as soon as its
    symbols are defined. For the same reason a fact only ever rewrites its newest symbol."""

    def __init__(self, outer: Facts | None = None) -> None:
        self.guards: list[Guard] = []
        self.is_retried = False  # whether anything catches `Learnt`
        self.where: str = outer.where if outer else ""  # the node in hand
        self.input_symbols: int = outer.input_symbols if outer else 0  # all as old as each other
        self._forms: dict[Atom, int] = dict(outer._forms) if outer else {}
        self._naturals: list[int] = list(outer._naturals) if outer else []  # none is negative
        self._true: set[int] = set(outer._true) if outer else set()
        self._step = replacing(self._form_of)

    def current(self, size: int) -> int:
        """In its simplest known form."""
        while (simpler := self._step(size)) != size:
            size = simpler
        return size

    def truth(self, condition: int) -> int:
        condition = self.current(condition)
        return 1 if condition in self._true else 0 if 1 - condition in self._true else condition

    def guard(self, condition: int, error: str) -> None:
        match terms_of(condition):
            case [(flags, 1)]:  # all of them, and each may be checked at another time
                parts = [*map(size_of, flags)]
            case _:
                parts = [condition]
        for part in parts:
            self.guards.append(Guard(part, error))
            self.assume(part)

    def assume(self, condition: int) -> None:
        self._true.add(condition)
        for holds, flag in ((1, atom_of(condition)), (0, atom_of(1 - condition))):
            if flag:
                self._forms[flag] = holds
                if isinstance(flag, Function):
                    self._learn(flag, bool(holds))
        self._step = replacing(self._form_of)

    def _learn(self, flag: Function, holds: bool) -> None:
        gap = flag.operands[0]
        if flag.kind == "negative":
            self._bound(-gap - 1 if holds else gap)
        elif flag.kind == "zero" and holds:
            if not (_trend(gap) and len(symbols_of(gap)) == 1) and self._solve(gap):
                return
            self._bound(gap)
            self._bound(self.current(-gap))
        elif flag.kind == "zero":
            for side in (gap, -gap):
                if is_at_most(0, side):
                    self._bound(side - 1)

    def _bound(self, natural: int) -> None:
        """With one symbol, such as (length - 256) // 128, it becomes that symbol's own bound."""
        symbols, trend = symbols_of(natural), _trend(natural)
        if len(symbols) == 1 and trend:
            (symbol,) = symbols
            values = range(symbol.low, symbol.high + 1)[::trend]
            first = bisect_left(values, 0, key=lambda at: value_of(natural, {symbol.number: at}))
            if 0 < first < len(values):
                low, high = sorted((values[first], values[-1]))
                self._forms[symbol] = size_of(replace(symbol, low=low, high=high))
        elif symbols:
            self._naturals.append(natural)
        self._step = replacing(self._form_of)

    def _solve(self, zero: int) -> bool:
        """For one atom: a function if there is one, as symbols are simpler; else the last."""
        assert isinstance(zero, Size)
        for atom in sorted(
            zero.atoms, key=lambda each: -each.number if isinstance(each, Symbol) else -(2**62)
        ):
            slope, rest = divided(zero, size_of(atom))
            form = None if isinstance(slope, Size) else exact_quotient(-rest, slope)
            if (
                form is not None
                and not _contains(form, atom)
                and self._age(form) <= self._age(size_of(atom))
                and (atom.low < 0 or is_at_most(0, form))
            ):
                self._forms[atom] = form
                return True
        return False

    def _age(self, size: int) -> int:
        return max([self.input_symbols - 1, *(symbol.number for symbol in symbols_of(size))])

    def _form_of(self, atom: Atom) -> int | None:
        if atom in self._forms or isinstance(atom, Symbol) or not self._naturals:
            return self._forms.get(atom)
        age = self._age(size_of(atom))

        def holds(natural: int) -> bool:
            return any(
                is_at_most(each, natural) and self._age(each) <= age
                for each in self._naturals
                if not atom.symbols.isdisjoint(symbols_of(each))
            )

        match atom.kind, atom.operands:
            case "negative", (gap,):
                return 0 if holds(gap) else 1 if holds(-gap - 1) else None
            case "min" | "max", (a, b):
                pair = (a, b) if holds(b - a) else (b, a) if holds(a - b) else (None, None)
                return pair[atom.kind == "max"]
        return None


def _contains(size: int, atom: Atom) -> bool:
    return any(
        each == atom
        or (isinstance(each, Function) and any(_contains(part, atom) for part in each.operands))
        for each in getattr(size, "atoms", ())
        if atom.symbols <= each.symbols
    )


def _trend(size: int) -> int:
    """1 if it never falls as a symbol rises, -1 if it never rises, and 0 if that is not known."""
    trends = set()
    for atoms, factor in terms_of(size):
        for atom in atoms:
            own = {1}
            if isinstance(atom, Function):
                is_steady = atom.kind in ("min", "max") or (
                    atom.kind == "//" and not isinstance(atom.operands[1], Size)
                )
                own = {_trend(x) * is_steady for x in atom.operands if isinstance(x, Size)}
            is_plain = len(atoms) == 1 or atom.low >= 0
            trends |= {each * is_plain * (1 if factor > 0 else -1) for each in own}
    return trends.pop() if len(trends) == 1 else 0


_facts: ContextVar[Facts] = ContextVar("facts")


@contextmanager
def knowing(facts: Facts) -> Iterator[None]:
    """Views and translators reach the facts from here, as they have no builder at hand."""
    token = _facts.set(facts)
    try:
        yield
    finally:
        _facts.reset(token)


def current(size: int) -> int:
    return _facts.get().current(size) if isinstance(size, Size) else size


def require(condition: int, why: str) -> None:
    """Raises ValueError if it cannot hold."""
    if isinstance(condition, Size):
        facts = _facts.get()
        if isinstance(condition := facts.truth(condition), Size):
            facts.guard(condition, f"{facts.where}: {why}")
            if facts.is_retried:
                raise Learnt
    if not condition:
        raise ValueError(why)


def require_equal(a: int, b: int, why: str) -> None:
    require(equal(a, b), why)


def require_at_least(size: int, low: int, why: str) -> None:
    require(at_most(low, size), why)


def decide(condition: int) -> bool:
    """Each use may double the network's kernels, so use it only where forms cannot serve."""
    if isinstance(condition, Size) and isinstance(condition := _facts.get().truth(condition), Size):
        raise Fork(condition)
    return bool(condition)


def decided(size: int, options: range, why: str) -> int:
    """Which of a few values it has, such as an axis that is an input."""
    require(at_most(options[0], size), why)
    require(at_most(size, options[-1]), why)
    return next((each for each in options[:-1] if decide(at_most(size, each))), options[-1])
