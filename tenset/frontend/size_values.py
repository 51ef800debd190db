"""Work out a small stage's elements as sizes, so that arithmetic on shapes needs no kernel."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from tenset.frontend.tensor import Window
from tenset.program.dtype import BOOL
from tenset.program.expression import Constant, Expression, Load, Operation, rewrite
from tenset.program.graph import REDUCERS, Stage
from tenset.program.index import Index, flatten
from tenset.program.size import (
    at_most,
    below,
    bounds,
    chosen,
    either,
    equal,
    greatest,
    is_at_most,
    is_open,
    least,
    terms_of,
)

MOST_ELEMENTS = 64
_WRAPS = 2**24  # a factor this large is a hash's, say, which must wrap or round in its own type
_FINEST = 1024  # denominator, so that float32 holds the numbers of usual sizes exactly


class Ratio(NamedTuple):
    """A float on its way from one size to another, as in floor(height * 0.5)."""

    numerator: int
    denominator: int = 1  # never open


class _NotASize(Exception):
    pass


Contents = Callable[[str], Sequence | None]  # of a buffer, flat: numbers, or Ratios

_ON_INTEGERS: Mapping[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": least,
    "max": greatest,
    "lt": below,
    "le": at_most,
    "eq": equal,
    "ne": lambda a, b: 1 - equal(a, b),
    "and": operator.mul,
    "or": either,
    "not": lambda a: 1 - a,
    "select": chosen,
}


def size_values(stage: Stage, contents: Contents) -> tuple[Ratio, ...] | None:
    """None unless they all follow from sizes and constants."""
    assert stage.body
    axes = stage.axes + stage.reduce_axes
    if is_open(*(a.extent for a in axes)) or stage.iterations > MOST_ELEMENTS or stage.routine:
        return None
    try:
        terms = [
            _value(rewrite(stage.body, dict(zip(axes, map(Index, at), strict=True))), contents)
            for at in itertools.product(*(range(axis.extent) for axis in axes))
        ]
        count = stage.iterations // stage.size
        return tuple(
            reduce(lambda *pair: _apply(REDUCERS[stage.reducer], pair), terms[at : at + count])
            for at in range(0, len(terms), count)
        )
    except _NotASize:
        return None


def _exact(number: float) -> Ratio:
    if not math.isfinite(number) or (ratio := Ratio(*number.as_integer_ratio()))[1] > _FINEST:
        raise _NotASize
    return ratio


def _value(expression: Expression, contents: Contents) -> Ratio:
    match expression:
        case Index(constant):
            return Ratio(constant)
        case Constant(number, dtype):
            return _exact(number) if dtype.is_float else Ratio(int(number))
        case Load():
            window = Window.of(expression)
            at = [Index(_value(each, contents).numerator) for each in expression.indices]
            offset, values = flatten(at, window.shape).constant, contents(window.buffer)
            if values is None or is_open(offset) or expression.dtype.is_half:
                raise _NotASize
            found = values[offset]
            if isinstance(found, Ratio):
                return found
            return _value(Constant(found.item(), expression.dtype), contents)
        case Operation("if" | "select", (test, *sides)):
            if not is_open(condition := _value(test, contents).numerator):
                return _value(sides[not condition], contents)
    values = [_value(operand, contents) for operand in expression.operands]
    if expression.name != "cast":
        result = _apply(expression.name, values, expression.dtype.is_float)
        if any(atoms and abs(f) >= _WRAPS for atoms, f in terms_of(result.numerator)):
            raise _NotASize
        return result
    ((numerator, denominator),), dtype = values, expression.dtype
    if dtype == BOOL:
        return Ratio(1 - equal(numerator, 0))
    if dtype.is_half or (dtype.bits < 32 and not 0 <= min(bounds(numerator)) <= 1):
        raise _NotASize
    if dtype.bits < 32 and max(bounds(numerator)) > 1:
        raise _NotASize  # it may wrap around
    return values[0] if dtype.is_float else _apply("div", [Ratio(numerator), Ratio(denominator)])


def _apply(name: str, values: Sequence[Ratio], is_float: bool = False) -> Ratio:
    """A quotient that a float would round is good only for `floor`, `ceil` and a cast."""
    (a, a_parts), (b, b_parts) = values[0], values[-1]
    if name in ("floor", "ceil"):
        return Ratio((a + (a_parts - 1) * (name == "ceil")) // a_parts)
    if name == "mul" and values[1] == Ratio(-1):
        return Ratio(-a, a_parts)
    if any(_FINEST % parts for _, parts in values):
        raise _NotASize
    if is_float and name == "mul":
        return Ratio(a * b, a_parts * b_parts)
    if is_float and name == "div" and not is_open(b) and b > 0:
        return Ratio(a * b_parts, a_parts * b)
    if name in ("add", "sub"):
        parts = max(a_parts, b_parts)
        return Ratio(_ON_INTEGERS[name](a * (parts // a_parts), b * (parts // b_parts)), parts)
    if any(parts != 1 for _, parts in values):
        raise _NotASize
    if name in _ON_INTEGERS:
        return Ratio(_ON_INTEGERS[name](*(numerator for numerator, _ in values)))
    if (
        is_float
        or name not in ("div", "mod", "floordiv", "floormod")
        or not is_at_most(0, b)
        or not b
    ):
        raise _NotASize
    quotient = a // b if name.startswith("floor") else chosen(below(a, 0), -(-a // b), a // b)
    return Ratio(quotient if name.endswith("div") else a - quotient * b)
