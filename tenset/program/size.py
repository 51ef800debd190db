"""Sizes that are known only when a network runs, kept in one simplified form.

A `Size` is a polynomial in *atoms*: symbols, and the few functions that no polynomial expresses.
It stands in for an int wherever one counts elements, and arithmetic gives an int again as soon as
no symbol is left. A condition is a size of 0 or 1.

`==` compares forms, so True is a proof and False is not. `<` and its kin answer only what they can
prove, and else raise `Undecided`. `is_at_most` and `is_below` say False instead.
"""

from __future__ import annotations

import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NoReturn

LARGEST = 2**31 - 1  # of any extent, and of a tensor's elements: kernels index with int32
_PROOF_DEPTH = 4
_USUAL = 64  # what `magnitude` takes an atom for
_LONGEST_KEY = 96

if TYPE_CHECKING:  # so that the code which only ever meets ints need not know of sizes
    _Int = int
else:
    _Int = object


class Undecided(TypeError):
    """The answer depends on an open size."""


class _Keyed:
    """Equal where the keys are. A key is unique to a form, and of bounded length."""

    key: str

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.key == other.key  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return str(self)


def _key(text: str) -> str:
    return text if len(text) <= _LONGEST_KEY else "&" + hashlib.sha256(text.encode()).hexdigest()


def key_of(size: int) -> str:
    return size.key if isinstance(size, Size) else str(size)


@dataclass(frozen=True, eq=False, repr=False)
class Symbol(_Keyed):
    """Its number alone says which value it has in a run. The bounds are what is known of that."""

    number: int
    label: str  # for people
    low: int = 0
    high: int = LARGEST

    @cached_property
    def key(self) -> str:  # type: ignore[override]
        return _key(f"#{self.number}[{self.low},{self.high}]{self.label!r}")

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset([self])

    @cached_property
    def probes(self) -> tuple[int, ...]:
        """Values to try a claim on, before the work of proving it."""
        base, mixed = max(self.low, min(self.high, 0)), (self.number + 1) * 2654435761 >> 7
        tried = (self.low, base + 1, base + mixed % 3, base + mixed % 97, base + mixed % 9973)
        return (*(min(each, self.high) for each in tried), self.high)

    def __str__(self) -> str:
        return self.label


Kind = Literal["//", "min", "max", "negative", "zero", "broadcast"]
_VALUES: dict[str, Callable[..., int]] = {
    "//": lambda a, b: a // max(b, 1),
    "min": min,
    "max": max,
    "negative": lambda a: int(a < 0),
    "zero": lambda a: int(a == 0),
    "broadcast": lambda *sizes: next((size for size in sizes if size != 1), 1),
}


@dataclass(frozen=True, eq=False, repr=False)
class Function(_Keyed):
    """`_VALUES` says what each kind means. Only the functions of this module make one."""

    kind: Kind
    operands: tuple[int, ...]
    low: int
    high: int

    @cached_property
    def key(self) -> str:  # type: ignore[override]
        return _key(f"{self.kind}({','.join(map(key_of, self.operands))})")

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of(*self.operands)

    @cached_property
    def probes(self) -> tuple[int, ...]:
        return tuple(map(_VALUES[self.kind], *map(_probes, self.operands)))

    @cached_property
    def _text(self) -> str:
        texts = list(dict.fromkeys(map(str, self.operands)))
        if self.kind == "//":
            text = " // ".join(f"({x})" if " " in str(x) else str(x) for x in self.operands)
            text = f"({text})"
        elif self.kind == "broadcast" and len(texts) == 1:
            text = texts[0]
        else:
            text = f"{self.kind}({', '.join(texts)})"
        return text if len(text) <= _LONGEST_KEY else f"{self.kind}(...)"

    def __str__(self) -> str:
        return self._text


Atom = Symbol | Function
Monomial = tuple[Atom, ...]  # sorted by key; the constant's is empty


@dataclass(frozen=True, eq=False, repr=False)
class Size(_Keyed, _Int):
    terms: tuple[tuple[Monomial, int], ...]  # the highest degree first
    __array_ufunc__ = None  # NumPy's integers then leave the arithmetic to us

    @cached_property
    def key(self) -> str:  # type: ignore[override]
        parts = ("*".join([str(factor), *(a.key for a in atoms)]) for atoms, factor in self.terms)
        return _key("+".join(parts))

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(atom for atoms, _ in self.terms for atom in atoms))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(atom.symbols for atom in self.atoms))

    @cached_property
    def probes(self) -> tuple[int, ...]:
        return tuple(
            sum(f * math.prod(atom.probes[at] for atom in atoms) for atoms, f in self.terms)
            for at in range(len(self.atoms[0].probes))
        )

    def __str__(self) -> str:
        parts = (
            "*".join([str(abs(factor))] * (abs(factor) != 1 or not atoms) + [*map(str, atoms)])
            for atoms, factor in self.terms
        )
        signs = (" - " if factor < 0 else " + " for _, factor in self.terms)
        return "".join(map(operator.add, signs, parts)).removeprefix(" + ").strip()

    def __add__(self, other: Any) -> int:
        if type(other) is int and not other:
            return self
        if not isinstance(other, Size | Integral):
            return NotImplemented
        return _sum([*self.terms, *terms_of(other)])

    def __mul__(self, other: Any) -> int:
        if type(other) is int:  # the usual case, in which the terms keep their order
            if other in (0, 1):
                return self if other else 0
            return Size(tuple((atoms, factor * other) for atoms, factor in self.terms))
        if not isinstance(other, Size | Integral):
            return NotImplemented
        return _sum((_times(a, b), f * g) for a, f in self.terms for b, g in terms_of(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: Any) -> int:
        return self + other * -1 if isinstance(other, Size | Integral) else NotImplemented

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> int:
        return _floor_divide(other, self)

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other - other // self * self

    def __lt__(self, other: int) -> bool:
        return _decided(self, other)

    def __gt__(self, other: int) -> bool:
        return _decided(other, self)

    def __le__(self, other: int) -> bool:
        return not _decided(other, self)

    def __ge__(self, other: int) -> bool:
        return not _decided(self, other)

    def __index__(self) -> NoReturn:
        raise Undecided(f"it needs a fixed size in place of {self}")


def _decided(a: int, b: int) -> bool:
    if isinstance(answer := below(a, b), Size):
        raise Undecided(f"it needs to know whether {a} is below {b}")
    return bool(answer)


def size_of(atom: Atom) -> int:
    return atom.low if atom.low == atom.high else Size((((atom,), 1),))


def atom_of(size: int) -> Atom | None:
    """If the size is one atom and no more."""
    match terms_of(size):
        case [((atom,), 1)]:
            return atom
    return None


def terms_of(size: Any) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Size) else (((), int(size)),) if size else ()


def as_size(value: Any) -> int:
    """`int(value)`, which a size passes as it is."""
    return value if isinstance(value, Size) else int(value)


def is_open(*sizes: object) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def symbols_of(*sizes: int) -> frozenset[Symbol]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, Size)))


def magnitude(size: int) -> int:
    """To rank strides and amounts of work by, where a wrong guess costs only speed."""
    if not isinstance(size, Size):
        return abs(size)
    return sum(
        abs(factor) * _USUAL ** sum(not _is_flag(atom) for atom in atoms)
        for atoms, factor in size.terms
    )


def _is_flag(atom: Atom) -> bool:
    return (atom.low, atom.high) == (0, 1)


def _times(a: Monomial, b: Monomial) -> Monomial:
    if not (a and b):
        return a or b
    new = (atom for atom in b if not (_is_flag(atom) and atom in a))
    return tuple(sorted((*a, *new), key=lambda atom: atom.key))


def _sum(terms: Iterable[tuple[Monomial, int]]) -> int:
    factors: dict[Monomial, int] = {}
    for atoms, factor in terms:
        factors[atoms] = factors.get(atoms, 0) + factor
    kept = [term for term in factors.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), [atom.key for atom in term[0]]))
    return Size(tuple(kept)) if kept and kept[0][0] else factors.get((), 0)


def _probes(size: int) -> Iterable[int]:
    return size.probes if isinstance(size, Size) else (size,) * 6


# Division


def divided(size: int, divisor: int) -> tuple[int, int]:
    """(quotient, rest) by long division, which takes only the terms that divide exactly."""
    (leading, scale), *_ = terms_of(divisor)
    quotient = rest = 0
    while terms := terms_of(size):
        atoms, factor = terms[0]
        others = list(atoms)
        for atom in leading:
            if atom in others:
                others.remove(atom)
        if factor % scale or len(others) + len(leading) != len(atoms):
            rest, size = rest + _sum(terms[:1]), _sum(terms[1:])
        else:
            part = _sum([(tuple(others), factor // scale)])
            quotient, size = quotient + part, size - part * divisor
    return quotient, rest


def exact_quotient(size: int, divisor: int) -> int | None:
    if not is_open(size, divisor):
        return None if size % divisor else size // divisor
    quotient, rest = divided(size, divisor)
    return None if rest else quotient


def content(*sizes: int) -> int:
    """The largest number that surely divides them all."""
    return math.gcd(*(factor for size in sizes for _, factor in terms_of(size)))


def common_divisor(a: int, b: int) -> int:
    if is_open(a, b):
        for small, large in ((a, b), (b, a)):
            if is_at_most(0, small) and exact_quotient(large, small) is not None:
                return small
    return content(a, b)


def _floor_divide(size: int, divisor: int) -> int:
    """For a divisor above 0. An open one that is not counts as 1."""
    if isinstance(divisor, Size):
        if (quotient := exact_quotient(size, divisor)) is not None:
            return quotient
        if is_at_most(0, size) and is_below(size, divisor):
            return 0
        low, high = bounds(size)
        return size_of(Function("//", (size, divisor), min(low, 0), max(high, 0)))
    if divisor < 1:
        raise ValueError(f"a size cannot be divided by {divisor}")
    whole, rest = divided(size, divisor := int(divisor))
    constant = dict(terms_of(rest)).get((), 0)
    whole, varying, constant = whole + constant // divisor, rest - constant, constant % divisor
    if not varying:
        return whole
    common = content(varying, divisor)
    varying, constant, divisor = divided(varying, common)[0], constant // common, divisor // common
    if isinstance(inner := atom_of(varying), Function) and inner.kind == "//":
        numerator, earlier = inner.operands
        if not is_open(earlier):
            return whole + (numerator + constant * earlier) // (earlier * divisor)
    low, high = bounds(rest := varying + constant)
    return whole + size_of(Function("//", (rest, divisor), low // divisor, high // divisor))


def ceil_divide(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


# Proofs


def bounds(size: int) -> tuple[int, int]:
    """Both inclusive, and not always tight."""
    low = high = 0
    for atoms, factor in terms_of(size):
        ends = [factor]
        for atom in atoms:
            ends = [end * each for end in (min(ends), max(ends)) for each in (atom.low, atom.high)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def is_at_most(a: int, b: int) -> bool:
    return _is_natural(gap, _PROOF_DEPTH) if isinstance(gap := b - a, Size) else gap >= 0


def is_below(a: int, b: int) -> bool:
    return is_at_most(a + 1, b)


@lru_cache(maxsize=1 << 16)
def _is_natural(size: int, depth: int) -> bool:
    """Whether it is surely not negative. Each level gets rid of one atom, by its own bounds."""
    if not isinstance(size, Size) or bounds(size)[0] >= 0:
        return bounds(size)[0] >= 0
    if not depth or min(size.probes) < 0:
        return False
    for atom in sorted(size.atoms, key=lambda each: isinstance(each, Symbol)):
        slope, rest = divided(size, size_of(atom))
        if atom in getattr(slope, "atoms", ()):
            continue
        for sign in (1, -1):
            if _is_natural(slope * sign, depth - 1):
                for needs, cases in _weakened(atom, slope, rest, sign > 0):
                    if needs(_is_natural(case, depth - 1) for case in cases):
                        return True
    return False


def _weakened(
    atom: Atom, slope: int, rest: int, rises: bool
) -> Iterable[tuple[Callable[[Iterable[bool]], bool], list[int]]]:
    """Ways to show that `slope * atom + rest` is not negative: all or any of some sizes are not."""
    if isinstance(atom, Function) and atom.kind == "//" and is_below(0, atom.operands[1]):
        numerator, divisor = atom.operands
        yield all, [slope * (numerator - (divisor - 1) * rises) + (rest + 1) * divisor - 1]
    elif isinstance(atom, Function) and atom.kind in ("min", "max", "broadcast"):
        is_bound = atom.kind == ("max" if rises else "min")
        yield any if is_bound else all, [slope * each + rest for each in atom.operands]
    yield all, [slope * (atom.low if rises else atom.high) + rest]


# Choices and conditions


def _extreme(kind: Literal["min", "max"], sizes: Iterable[int]) -> int:
    def beats(a: int, b: int) -> bool:
        return is_at_most(a, b) if kind == "min" else is_at_most(b, a)

    kept: list[int] = []
    for size in sizes:
        inner = atom_of(size)
        for each in (
            inner.operands if isinstance(inner, Function) and inner.kind == kind else [size]
        ):
            if not any(beats(other, each) for other in kept):
                kept = [*(other for other in kept if not beats(each, other)), each]
    if len(kept) == 1:
        return kept[0]
    low, high = map(_VALUES[kind], zip(*map(bounds, kept), strict=True))
    return size_of(Function(kind, tuple(sorted(kept, key=key_of)), low, high))


def least(*sizes: int) -> int:
    return _extreme("min", sizes) if is_open(*sizes) else min(sizes)


def greatest(*sizes: int) -> int:
    return _extreme("max", sizes) if is_open(*sizes) else max(sizes)


def below(a: int, b: int) -> int:
    if is_below(a, b) or is_at_most(b, a):
        return int(is_below(a, b))
    return size_of(Function("negative", (a - b,), 0, 1))


def at_most(a: int, b: int) -> int:
    return 1 - below(b, a)


def equal(a: int, b: int) -> int:
    if not isinstance(gap := a - b, Size):
        return int(gap == 0)
    constant = dict(gap.terms).get((), 0)
    if constant % content(gap - constant) or is_below(gap, 0) or is_below(0, gap):
        return 0
    gap = divided(gap, content(gap) * (1 if gap.terms[0][1] > 0 else -1))[0]
    if bounds(gap) in ((0, 1), (-1, 0)):
        return 1 - gap if bounds(gap)[1] else 1 + gap
    return size_of(Function("zero", (gap,), 0, 1))


def either(*conditions: int) -> int:
    total = sum(conditions)
    return total if bounds(total) == (0, 1) else below(0, total)


def chosen(condition: int, then: int, otherwise: int) -> int:
    return otherwise + condition * (then - otherwise)


def broadcast_parts(size: int) -> tuple[int, ...]:
    atom = atom_of(size)
    return atom.operands if isinstance(atom, Function) and atom.kind == "broadcast" else (size,)


def broadcast(*sizes: int) -> int:
    """Of sizes that are each the same or 1, which the caller must see to."""
    parts = {part for size in sizes for part in broadcast_parts(size)} - {1}
    ordered = sorted(parts, key=lambda part: (is_open(part), key_of(part)))
    if sure := [part for part in ordered if not equal(part, 1)] or ordered[: len(ordered) == 1]:
        return sure[0]
    if not ordered:
        return 1
    lows, highs = zip(*map(bounds, ordered), strict=True)
    return size_of(Function("broadcast", tuple(ordered), min(lows), max(highs)))


_MAKERS: dict[str, Callable[..., int]] = {
    "//": lambda a, b: a // (b if isinstance(b, Size) else max(b, 1)),
    "min": least,
    "max": greatest,
    "negative": lambda a: below(a, 0),
    "zero": lambda a: equal(a, 0),
    "broadcast": broadcast,
}


# Substitution


def replacing(replacement: Callable[[Atom], int | None]) -> Callable[[int], int]:
    """A function of a size. Where an atom has no replacement, its operands are looked at."""
    done: dict[Atom, int] = {}

    def of_atom(atom: Atom) -> int:
        if atom not in done:
            new = replacement(atom)
            if new is None and isinstance(atom, Function):
                operands = tuple(map(of_size, atom.operands))
                new = _MAKERS[atom.kind](*operands) if operands != atom.operands else None
            done[atom] = size_of(atom) if new is None else new
        return done[atom]

    def of_size(size: int) -> int:
        if not isinstance(size, Size) or all(atom_of(of_atom(a)) == a for a in size.atoms):
            return size
        return sum(reduce(operator.mul, map(of_atom, atoms), f) for atoms, f in size.terms)

    return of_size


def value_of(size: int, values: Mapping[int, int]) -> int:
    """`values` are by each symbol's number. Raises KeyError for one that is missing."""
    done: dict[Atom, int] = {}

    def of_atom(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return values[atom.number]
        if atom not in done:
            done[atom] = _VALUES[atom.kind](*map(of_size, atom.operands))
        return done[atom]

    def of_size(size: int) -> int:
        return sum(f * math.prod(map(of_atom, atoms)) for atoms, f in terms_of(size))

    return of_size(size)
