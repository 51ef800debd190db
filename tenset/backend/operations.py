"""Each operation of program/operations.py as TIR, on operands that are all scalars or vectors."""

import math
import operator
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from tvm import tirx

from tenset.backend.dots import added_dots
from tenset.backend.halves import Conversion
from tenset.backend.vector_math import VECTOR_MATH, Keep, convert, like, reinterpret
from tenset.program.dots import DOTS
from tenset.program.dtype import BOOL, FLOAT32, HALVES, INT32, INT64, DType, Kind
from tenset.program.expression import Constant, Expression
from tenset.program.operations import MATH


class NeedsScalars(Exception):
    """The expression has no vector form, so its lanes must run one by one."""


class Use(NamedTuple):
    """One use of an operation."""

    dtype: DType  # of its result
    operands: tuple[Expression, ...]
    keep: Keep
    halves: Mapping[str, tuple[Conversion, Conversion]]
    features: Collection[str] = ()  # the target's instruction sets


def held_as(dtype: str) -> str:
    """The TIR type of values of that type."""
    return "uint16" if dtype in HALVES else str(dtype)


def is_hidden(dtype: DType) -> bool:
    """Whether its constants are kept from TVM, which folds those in a condition, and raises where
    one wraps around. Indices need no such care, and LLVM folds them all in the end."""
    return dtype.is_integer and dtype not in (INT32, INT64)


def is_vector(value: Any) -> bool:
    return bool(value.ty.dtype.lanes > 1)


def _rounded(value: Any) -> Any:
    """TVM has LLVM fuse any product with the sum that reads it, unless this stands between them."""
    return tirx.call_llvm_pure_intrin(value.ty, "llvm.arithmetic.fence", value)


def _unequal(a: Any, b: Any) -> Any:
    return tirx.Not(tirx.EQ(a, b))  # TVM's own is false for a NaN


def _arithmetic(node: Any, use: Use, a: Any, b: Any) -> Any:
    """TVM tells LLVM that integers never overflow, and they must wrap. LLVM narrows them again."""
    if not use.dtype.is_integer:
        return node(a, b)
    if use.dtype.kind is Kind.UNSIGNED:  # the same bits, and products that fit the wide type
        a, b = (convert(part, f"int{use.dtype.bits}") for part in (a, b))
    wide = f"int{2 * use.dtype.bits}"
    return convert(node(convert(a, wide), convert(b, wide)), use.dtype)


def _multiply(use: Use, a: Any, b: Any) -> Any:
    product = _arithmetic(tirx.Mul, use, a, b)
    return _rounded(product) if use.dtype.is_float else product


def _divide(node: Any, use: Use, a: Any, b: Any) -> Any:
    """In a condition, TVM refuses a divisor that it can simplify to 0, such as x - x."""
    divisor = use.operands[1]
    if use.dtype.kind is Kind.UNSIGNED:  # TVM floors only signed numbers
        node = {tirx.FloorDiv: tirx.Div, tirx.FloorMod: tirx.Mod}.get(node, node)
    return node(a, b if isinstance(divisor, Constant) and divisor.value else use.keep(b))


def _compare(node: Any, use: Use, *parts: Any) -> Any:
    if use.operands[0].dtype == BOOL:  # TVM compares those as floats
        return node(*(convert(part, "int32") for part in parts))
    return node(*parts)


def _extreme(node: Any, logical: Any, use: Use, a: Any, b: Any) -> Any:
    """TVM's is `b` where either is a NaN, so only `a` needs a test, and a number needs none."""
    first = use.operands[0]
    if not use.dtype.is_float or (isinstance(first, Constant) and not math.isnan(first.value)):
        return (logical if use.dtype == BOOL else node)(a, b)
    a = use.keep(a)
    return tirx.Select(tirx.EQ(a, a), node(a, b), a)


def _cast(use: Use, value: Any) -> Any:
    source, target = use.operands[0].dtype, use.dtype
    if source.is_half:
        return use.halves[source][0](use.keep, value)
    if target.is_half:
        return use.halves[target][1](use.keep, value)
    if is_hidden(target):
        value = use.keep(value)
    if not source.is_float or target.is_float:
        return convert(value, target)
    if target == BOOL:
        return _unequal(value, like(value, 0))
    value, (lowest, _) = use.keep(value), target.range
    fits = tirx.LT(tirx.abs(value), like(value, -float(lowest)))  # LLVM leaves the rest open
    return tirx.Select(fits, convert(value, target), like(value, lowest, target))


def _shift(is_left: bool, use: Use, x: Any, count: Any) -> Any:
    """LLVM leaves the result open for a count that is not below the width."""
    if isinstance(known := use.operands[1], Constant) and 0 <= known.value < use.dtype.bits:
        return x << like(x, int(known.value)) if is_left else x >> like(x, int(known.value))
    count = use.keep(convert(count, f"uint{use.dtype.bits}"))
    most = like(count, use.dtype.bits - 1)
    safe = convert(tirx.Min(count, most), use.dtype)
    if is_left or use.dtype.kind is Kind.UNSIGNED:
        return tirx.Select(tirx.LE(count, most), x << safe if is_left else x >> safe, like(x, 0))
    return x >> safe


def _power(use: Use, *parts: Any) -> Any:
    """Integers come here only from files. TVM's own function warns."""
    if not use.dtype.is_float:
        doubles = (convert(part, "float64") for part in parts)
        return convert(_power(use._replace(dtype=FLOAT32), *doubles), use.dtype)
    return tirx.call_llvm_pure_intrin(parts[0].ty, "llvm.pow", *parts)


_INTRINSICS = {
    "sqrt": tirx.sqrt,
    "abs": tirx.abs,
    "floor": tirx.floor,
    "ceil": tirx.ceil,
    "round": tirx.nearbyint,
    "log": tirx.log,
    "sin": tirx.sin,
    "cos": tirx.cos,
}


def _function(name: str, use: Use, x: Any) -> Any:
    if not use.dtype.is_float:  # only in files: abs, floor, ceil or round
        return tirx.Max(x, x * -1) if name == "abs" else x
    if name in VECTOR_MATH and use.dtype == FLOAT32:
        return _rounded(VECTOR_MATH[name](use.keep, use.keep(x)))
    if name in _INTRINSICS:
        return _INTRINSICS[name](x)
    if is_vector(x):
        raise NeedsScalars
    if name == "sigmoid":
        falling = use.keep(_function("exp", use, tirx.abs(x := use.keep(x)) * like(x, -1)))
        return tirx.Select(x < 0, falling, like(x, 1)) / (falling + 1)
    if name == "normal_cdf":
        return _rounded(_function("erfc", use, x * like(x, -math.sqrt(0.5))) * like(x, 0.5))
    return tirx.call_pure_extern(str(use.dtype), name + "f" * (use.dtype == FLOAT32), x)


def _nearest(use: Use, x: Any) -> Any:
    return tirx.call_llvm_pure_intrin(like(x, 0, INT32).ty, "llvm.lrint", x)


def _dot(name: str, use: Use, *parts: Any) -> Any:
    """Takes a total first if it is to add to one, and any number of pairs."""
    total, *words = parts if len(parts) % 2 else (like(parts[0], 0, INT32), *parts)
    pairs = list(zip(words[::2], words[1::2], strict=True))
    return added_dots(name, use.features, use.keep, total, pairs)


def _plain(node: Any) -> Callable[..., Any]:
    return lambda use, *parts: node(*parts)


# `if` and `pick` decide which operands are computed at all, so values.py has them.
EMITTERS: dict[str, Callable[..., Any]] = {
    "add": partial(_arithmetic, tirx.Add),
    "sub": partial(_arithmetic, tirx.Sub),
    "mul": _multiply,
    "product": partial(_arithmetic, tirx.Mul),  # a `mul` that may skip its rounding; see work.py
    "div": partial(_divide, tirx.Div),
    "mod": partial(_divide, tirx.Mod),
    "floordiv": partial(_divide, tirx.FloorDiv),
    "floormod": partial(_divide, tirx.FloorMod),
    "min": partial(_extreme, tirx.Min, tirx.And),
    "max": partial(_extreme, tirx.Max, tirx.Or),
    "pow": _power,
    **{name: partial(_function, name) for name in MATH},
    "nearest": _nearest,
    **{name: partial(_dot, name) for name in DOTS},
    "lt": partial(_compare, tirx.LT),
    "le": partial(_compare, tirx.LE),
    "eq": partial(_compare, tirx.EQ),
    "ne": partial(_compare, _unequal),
    "and": _plain(tirx.And),
    "or": _plain(tirx.Or),
    "not": _plain(tirx.Not),
    "bit_and": _plain(operator.and_),
    "bit_or": _plain(operator.or_),
    "bit_xor": _plain(operator.xor),
    "bit_not": _plain(operator.invert),
    "shift_left": partial(_shift, True),
    "shift_right": partial(_shift, False),
    "cast": _cast,
    "bitcast": lambda use, x: reinterpret(x, held_as(use.dtype)),
    "select": _plain(tirx.Select),
}
