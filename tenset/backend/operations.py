"""Each operation of program/operations.py as TIR, on operands that are all scalars or vectors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tvm import tirx

from tenset.backend.vector_math import VECTOR_MATH, Keep, like
from tenset.program.dtype import BOOL, FLOAT32, DType
from tenset.program.expression import Constant, Expression
from tenset.program.operations import MATH


class NeedsScalars(Exception):
    """The expression has no vector form, so its lanes must run one by one."""


class Use(NamedTuple):
    """One use of an operation."""

    dtype: DType  # of its result
    operands: tuple[Expression, ...]
    keep: Keep


def is_vector(value: Any) -> bool:
    return bool(value.ty.dtype.lanes > 1)


def convert(value: Any, dtype: str) -> Any:
    lanes = value.ty.dtype.lanes
    return tirx.Cast(f"{dtype}x{lanes}" if lanes > 1 else str(dtype), value)


def _rounded(value: Any) -> Any:
    """TVM has LLVM fuse any product with the sum that reads it, unless this stands between them."""
    return tirx.call_llvm_pure_intrin(value.ty, "llvm.arithmetic.fence", value)


def _unequal(a: Any, b: Any) -> Any:
    return tirx.Not(tirx.EQ(a, b))  # TVM's own is false for a NaN


def _arithmetic(node: Any, use: Use, a: Any, b: Any) -> Any:
    """TVM tells LLVM that integers never overflow, and they must wrap. LLVM narrows them again."""
    if not use.dtype.is_integer:
        return node(a, b)
    wide = f"int{2 * use.dtype.bits}"
    return convert(node(convert(a, wide), convert(b, wide)), use.dtype)


def _multiply(use: Use, a: Any, b: Any) -> Any:
    product = _arithmetic(tirx.Mul, use, a, b)
    return _rounded(product) if use.dtype.is_float else product


def _divide(node: Any, use: Use, a: Any, b: Any) -> Any:
    """In a condition, TVM refuses a divisor that it can simplify to 0, such as x - x."""
    divisor = use.operands[1]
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
    if not source.is_float or target.is_float:
        return convert(value, target)
    if target == BOOL:
        return _unequal(value, like(value, 0))
    value, (lowest, _) = use.keep(value), target.range
    fits = tirx.LT(tirx.abs(value), like(value, -float(lowest)))  # LLVM leaves the rest open
    return tirx.Select(fits, convert(value, target), like(value, lowest, target))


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
    return tirx.call_pure_extern(str(use.dtype), name + "f" * (use.dtype == FLOAT32), x)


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
    "lt": partial(_compare, tirx.LT),
    "le": partial(_compare, tirx.LE),
    "eq": partial(_compare, tirx.EQ),
    "ne": partial(_compare, _unequal),
    "and": _plain(tirx.And),
    "or": _plain(tirx.Or),
    "not": _plain(tirx.Not),
    "cast": _cast,
    "select": _plain(tirx.Select),
}
