"""Integer arithmetic on loop variables, kept in one simplified form.

An index is a constant plus multiples of atoms. A variable knows its extent, so `(4*i + j) // 4`
becomes `i` wherever j's extent is at most 4, with no context to pass around.

Any int here may be an open `Size`, and an index is then simplified as far as can be proved.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from tenset.program.dtype import INT32, DType
from tenset.program.size import (
    Size,
    as_size,
    common_divisor,
    content,
    divided,
    exact_quotient,
    greatest,
    is_at_most,
    is_below,
    is_open,
    least,
    magnitude,
)


class Variable(NamedTuple):
    """Runs from 0 to extent - 1."""

    name: str
    extent: int


class Nonlinear(NamedTuple):
    kind: Literal["//", "%", "min", "max"]
    operand: Index
    constant: int


Atom = Variable | Nonlinear


@dataclass(frozen=True)
class Index:
    constant: int = 0
    terms: tuple[tuple[Atom, int], ...] = ()
    dtype: ClassVar[DType] = INT32

    @staticmethod
    def of(value: Index | Atom | int) -> Index:
        if isinstance(value, Index):
            return value
        if isinstance(value, Variable):
            return Index(0, ((value, 1),)) if value.extent not in (0, 1) else Index()
        return Index(0, ((value, 1),)) if isinstance(value, Nonlinear) else Index(as_size(value))

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, Index):
            return linear_sum([(self, 1), (other, 1)])
        return Index(self.constant + as_size(other), self.terms)

    __radd__ = __add__

    def __mul__(self, factor: int) -> Index:
        return linear_sum([(self, as_size(factor))])

    __rmul__ = __mul__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __floordiv__(self, divisor: int) -> Index:
        return _divide(self, as_size(divisor))[0]

    def __mod__(self, divisor: int) -> Index:
        return _divide(self, as_size(divisor))[1]

    def at_most(self, limit: int) -> Index:
        """An open limit must not be negative wherever this is evaluated."""
        low, high = self.range
        if is_at_most(high, limit):
            return self
        if is_at_most(limit, low) or not self.terms:
            return Index(least(limit, low))
        return Index.of(Nonlinear("min", self, limit))

    def at_least(self, limit: int) -> Index:
        low, high = self.range
        if is_at_most(limit, low):
            return self
        if is_at_most(high, limit) or not self.terms:
            return Index(greatest(limit, high))
        return Index.of(Nonlinear("max", self, limit))

    @cached_property
    def range(self) -> tuple[int, int]:
        """Bounds of the value, both inclusive."""
        low = high = self.constant
        for atom, factor in self.terms:
            first, last = _range_of(atom)
            first, last = first * factor, last * factor
            if is_at_most(0, factor):
                low, high = low + first, high + last
            elif is_at_most(factor, 0):
                low, high = low + last, high + first
            else:
                low, high = low + least(first, last), high + greatest(first, last)
        return low, high

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return frozenset().union(
            *(
                (atom,) if isinstance(atom, Variable) else atom.operand.variables
                for atom, _ in self.terms
            )
        )

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The open ones among its numbers and extents."""
        sizes = [self.constant]
        for atom, factor in self.terms:
            own = (
                [atom.extent]
                if isinstance(atom, Variable)
                else [atom.constant, *atom.operand.sizes]
            )
            sizes += [factor, *own]
        return tuple(filter(is_open, sizes))

    def stride(self, variable: Variable) -> int | None:
        """The change for one step of `variable`; None if that is not constant."""
        if any(
            isinstance(atom, Nonlinear) and variable in atom.operand.variables
            for atom, _ in self.terms
        ):
            return None
        return dict(self.terms).get(variable, 0)

    def substitute(self, values: Mapping[Variable, Index]) -> Index:
        if self.variables.isdisjoint(values):
            return self
        parts = [(Index(self.constant), 1)]
        for atom, factor in self.terms:
            if isinstance(atom, Variable):
                parts.append((values.get(atom) or Index.of(atom), factor))
            else:
                parts.append((apply_atom(atom, atom.operand.substitute(values)), factor))
        return linear_sum(parts)

    def with_sizes(self, new: Callable[[int], int]) -> Index:
        """With `new` of each of its sizes, and simplified again."""
        if all(new(size) == size for size in self.sizes):
            return self
        parts = [(Index(new(self.constant)), 1)]
        for atom, factor in self.terms:
            if isinstance(atom, Variable):
                part = Index.of(Variable(atom.name, new(atom.extent)))
            else:
                constant = new(atom.constant)
                if atom.kind in ("//", "%") and not is_open(constant):
                    constant = max(constant, 1)  # of an empty tensor, which nothing reads
                part = apply_atom(atom._replace(constant=constant), atom.operand.with_sizes(new))
            parts.append((part, new(factor)))
        return linear_sum(parts)

    def evaluate(self, values: Mapping[Variable, Any]) -> Any:
        """The value for integers, or for arrays of them that broadcast."""
        total = self.constant
        for atom, factor in self.terms:
            if isinstance(atom, Variable):
                value = values[atom]
            else:
                value = _NUMPY[atom.kind](atom.operand.evaluate(values), atom.constant)
            total = total + value * factor
        return total

    @cached_property
    def _text(self) -> str:
        parts = [
            _text_of(atom) + (f"*{_grouped(factor)}" if factor != 1 else "")
            for atom, factor in self.terms
        ]
        return " + ".join(parts + [str(self.constant)] * bool(self.constant or not parts))

    def __str__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)


_NUMPY = {"//": np.floor_divide, "%": np.mod, "min": np.minimum, "max": np.maximum}


def _grouped(part: Index | int) -> str:
    return f"({part})" if " " in str(part) or "*" in str(part) else str(part)


def _text_of(atom: Atom) -> str:
    if isinstance(atom, Variable):
        return atom.name
    if atom.kind in ("min", "max"):
        return f"{atom.kind}({atom.operand}, {atom.constant})"
    operand = str(atom.operand)
    operand = operand if operand.isidentifier() else f"({operand})"
    return f"({operand}{atom.kind}{_grouped(atom.constant)})"


def _range_of(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Variable):
        return 0, atom.extent - 1
    (low, high), constant = atom.operand.range, atom.constant
    match atom.kind:
        case "//":
            if is_open(constant) and (whole := exact_quotient(high + 1, constant)) is not None:
                return low // constant, whole - 1
            return low // constant, high // constant
        case "%":
            return 0, largest_remainder(atom.operand, constant)
        case "min":
            return least(low, 0 if is_open(constant) else constant), constant
        case "max":
            return constant, greatest(high, constant)


def largest_remainder(index: Index, divisor: int) -> int:
    if is_open(index.constant):
        return divisor - 1
    step = content(divisor, *(factor for _, factor in index.terms))
    return divisor - step + index.constant % step


def apply_atom(atom: Nonlinear, operand: Index) -> Index:
    """`atom`'s operation on another operand."""
    match atom.kind:
        case "//":
            return operand // atom.constant
        case "%":
            return operand % atom.constant
        case "min":
            return operand.at_most(atom.constant)
        case "max":
            return operand.at_least(atom.constant)


def linear_sum(parts: Iterable[tuple[Index, int]]) -> Index:
    constant = 0
    factors: dict[Atom, int] = {}
    for index, multiple in parts:
        constant += index.constant * multiple
        for atom, factor in index.terms:
            factors[atom] = factors.get(atom, 0) + factor * multiple
    terms = [term for term in factors.items() if term[1]]
    if len(terms) > 1:
        terms.sort(key=lambda term: (-magnitude(term[1]), _text_of(term[0])))
    return Index(constant, tuple(terms))


def _separate(index: Index, divisor: int) -> tuple[Index, Index]:
    """(whole, rest) with index == whole * divisor + rest. Without open sizes, rest's minimum is in
    [0, divisor)."""
    parts = [(atom, f, exact_quotient(f, divisor)) for atom, f in index.terms]
    whole = tuple((atom, quotient) for atom, _, quotient in parts if quotient is not None)
    rest = Index(
        index.constant, tuple((atom, f) for atom, f, quotient in parts if quotient is None)
    )
    low = rest.range[0]
    carry = divided(low, divisor)[0] if is_open(low, divisor) else low // divisor
    return Index(carry, whole), rest - carry * divisor


def is_within(index: Index, size: int) -> bool:
    """Whether it is surely from 0 to size - 1."""
    return is_below(index.range[1], size) and is_at_most(0, index.range[0])


def _divide(index: Index, divisor: int) -> tuple[Index, Index]:
    if not isinstance(divisor, Size) and divisor < 1:
        raise ValueError(f"an index cannot be divided by {divisor}")
    whole, rest = _separate(index, divisor)
    if is_within(rest, divisor):
        return whole, rest
    if not rest.terms:
        return whole + rest.constant // divisor, Index(rest.constant % divisor)
    commons = dict.fromkeys(common_divisor(divisor, f) for _, f in rest.terms)
    for common in sorted((each for each in commons if each != 1), key=magnitude, reverse=True):
        coarse, fine = _separate(rest, common)
        if is_within(fine, common):
            quotient, remainder = _divide(coarse, divisor // common)
            return whole + quotient, remainder * common + fine
    match rest:
        case Index(0, ((Nonlinear("//", operand, inner), 1),)):
            return whole + operand // (inner * divisor), Index.of(Nonlinear("%", rest, divisor))
        case Index(0, ((Nonlinear("%", operand, inner), 1),)) if exact_quotient(inner, divisor):
            return whole + operand // divisor % (inner // divisor), operand % divisor
    return whole + Index.of(Nonlinear("//", rest, divisor)), Index.of(Nonlinear("%", rest, divisor))


def flatten(indices: Iterable[Index], shape: Iterable[int]) -> Index:
    """The row-major offset, with `i // n * n + i % n` put back together as `i`."""
    parts, stride = [], 1
    for index, size in reversed([*zip(indices, shape, strict=True)]):
        parts.append((Index.of(index), stride))
        stride = stride * as_size(size)
    offset = linear_sum(reversed(parts))
    while True:
        for atom, factor in reversed(offset.terms):
            if isinstance(atom, Nonlinear) and atom.kind == "%":
                expanded = atom.operand - atom.operand // atom.constant * atom.constant
                candidate = offset + (expanded - Index.of(atom)) * factor
                if nonlinear_count(candidate) < nonlinear_count(offset):
                    offset = candidate
                    break
        else:
            return offset


def nonlinear_count(index: Index) -> int:
    return sum(
        1 + nonlinear_count(atom.operand) for atom, _ in index.terms if isinstance(atom, Nonlinear)
    )


def unflatten(offset: Index, shape: Iterable[int]) -> tuple[Index, ...]:
    """The inverse of `flatten`, for an offset inside the shape."""
    indices = []
    sizes = list(shape)
    for size in reversed(sizes[1:]):
        offset, remainder = _divide(offset, size)
        indices.append(remainder)
    return (offset, *reversed(indices)) if sizes else ()
