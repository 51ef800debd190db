"""Functions of float32 as plain arithmetic, because LLVM would call libm for each lane.

The coefficients are minimax fits of the relative error, which is under 3e-8 before rounding.
docs/onnx.md states each function's error in ulps, and benchmarks/ulps.py measures it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

# Computes a value once, and returns a cheap expression for it.
Keep = Callable[[Any], Any]

# (exp(r) - 1 - r) / r**2, for |r| < ln(2) / 2
_EXP = (0.49999998, 0.166665387, 0.041667221, 0.00836717337, 0.00138823974)
# Where the function rounds to 1; then f(x) / x as a ratio of polynomials in x**2.
_ERF = (
    3.92,
    (1.12837915, 0.19040707, 0.0527488074, 0.00376564407, 0.000284883543, 2.05008532e-06),
    (1, 0.502076613, 0.114109365, 0.0149692707, 0.00116254248, 3.80917376e-05),
)
_TANH = (
    9.02,
    (1, 0.133826871, 0.00349745744, 2.06358184e-05, 1.3384285e-08),
    (1, 0.467160083, 0.0258843601, 0.000328851696, 7.7902468e-07),
)
# Where the normal distribution's tail rounds to 0; then that tail over exp(-t**2 / 2), in t.
_NORMAL_TAIL = (
    15,
    (0.5, 0.437595001, 0.182690157, 0.0404418166, 0.00408560198),
    (1, 1.67307485, 1.20029698, 0.468025005, 0.101379179, 0.0102409629),
)
_LOG2_E, _LN2_HIGH, _LN2_LOW = 1.44269504, 0.693359375, -2.12194440e-4
_ROUNDER = 1.5 * 2**23 + 127  # added to a float, it leaves the rounded value + 127 in the low bits
_SUBNORMAL_SHIFT = 32
# There the power is exactly 0, so a masked row costs no underflow, which is slow on Intel's CPUs.
_EXP_IS_ZERO = -(127 + _SUBNORMAL_SHIFT) * math.log(2)
EXP_IS_FLUSHED = -127 * math.log(2)


def like(x: Any, value: float, dtype: str = "") -> Any:
    """A constant with the lanes of `x`, and by default its type."""
    scalar = tirx.const(value, str(dtype or x.ty.dtype).partition("x")[0])
    return tirx.Broadcast(scalar, x.ty.dtype.lanes) if x.ty.dtype.lanes > 1 else scalar


def convert(x: Any, dtype: str) -> Any:
    return tirx.Cast(_with_lanes(x, dtype), x)


def reinterpret(x: Any, dtype: str) -> Any:
    return tirx.reinterpret(_with_lanes(x, dtype), x)


def _with_lanes(x: Any, dtype: str) -> str:
    lanes = x.ty.dtype.lanes
    return f"{dtype}x{lanes}" if lanes > 1 else str(dtype)


def _clamp(x: Any, low: float, high: float) -> Any:
    """With the operands in this order, a NaN stays one."""
    return tirx.Min(like(x, high), tirx.Max(like(x, low), x))


def _is_negative(x: Any) -> Any:
    return tirx.LT(x, like(x, 0))


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    result = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + like(x, coefficient)
    return result


def _odd_rational(
    keep: Keep, x: Any, limit: float, above: Sequence[float], below: Sequence[float]
) -> Any:
    """Exactly 1 or -1 past the limit, so that 1 + erf(x) is 0 there."""
    square = keep(x * x)
    ratio = x * _polynomial(square, above) / _polynomial(square, below)
    return _clamp(tirx.Select(tirx.LT(like(x, limit**2), square), x, ratio), -1, 1)


def _reduced(keep: Keep, x: Any, rounder: Any, small: Any = None) -> tuple[Any, Any]:
    """(power, rest) with exp(x + small) = 2**n * (1 + rest). The power is 2**(n + shift), where
    `rounder` is _ROUNDER + shift; it is 0 where n + shift is -127."""
    whole = x if small is None else x + small
    rounded = keep(whole * like(x, _LOG2_E) + rounder)
    n = keep(rounded - rounder)
    r = n * like(x, -_LN2_LOW) + (n * like(x, -_LN2_HIGH) + x)
    r = keep(r if small is None else r + small)
    power = tirx.reinterpret(x.ty, reinterpret(rounded, "int32") << like(x, 23, "int32"))
    return power, r * r * _polynomial(r, _EXP) + r


def _exp(keep: Keep, value: Any, small: Any = None) -> Any:
    """2**n is two factors, as no one float reaches from the subnormals to the largest number."""
    x = keep(_clamp(value, _EXP_IS_ZERO, 89))
    rounders = (like(x, _ROUNDER + shift) for shift in (_SUBNORMAL_SHIFT, -1))
    power, rest = _reduced(keep, x, keep(tirx.Select(_is_negative(x), *rounders)), small)
    factor = tirx.Select(_is_negative(x), like(x, 2.0**-_SUBNORMAL_SHIFT), like(x, 2))
    return (rest + like(x, 1)) * power * factor


def exp_of_negative(keep: Keep, value: Any) -> Any:
    """For a softmax, in two thirds of the instructions. What would be subnormal may be 0."""
    x = keep(tirx.Max(like(value := keep(value), EXP_IS_FLUSHED), value))
    rounded = keep(x * like(x, _LOG2_E) + like(x, _ROUNDER))
    rest = keep((rounded - like(x, _ROUNDER)) * like(x, -math.log(2)) + x)
    power = tirx.reinterpret(x.ty, reinterpret(rounded, "int32") << like(x, 23, "int32"))
    return _polynomial(rest, (1, 1, *_EXP)) * power


def _expm1(keep: Keep, value: Any) -> Any:
    """Half of it first, or 2**128 would overflow. Near 0 it is x itself, with its sign."""
    x = keep(_clamp(value, -20, 89))
    power, rest = _reduced(keep, x, like(x, _ROUNDER - 1))
    half = keep(power)
    result = (half * rest + (half - like(x, 0.5))) * like(x, 2)
    return tirx.Select(tirx.LT(tirx.abs(x), like(x, 2.0**-25)), x, result)


def _log1p(keep: Keep, x: Any) -> Any:
    """The logarithm of the rounded sum, and the first-order term of what the rounding lost."""
    one = like(x, 1)
    total = keep(x + one)
    is_finite = tirx.And(tirx.LT(like(x, 0), total), tirx.LT(total, like(x, math.inf)))
    lost = tirx.Select(is_finite, (x - (total - one)) / total, like(x, 0))
    return tirx.Select(tirx.EQ(total, one), x, tirx.log(total) + lost)


def _sigmoid(keep: Keep, x: Any) -> Any:
    falling = keep(_exp(keep, tirx.abs(x) * like(x, -1)))
    return tirx.Select(_is_negative(x), falling, like(x, 1)) / (falling + like(x, 1))


def _normal_cdf(keep: Keep, x: Any) -> Any:
    """t**2 is split into the exact square of t's first 12 bits and a small rest, because exp would
    magnify its rounding a hundred times."""
    limit, above, below = _NORMAL_TAIL
    t = keep(tirx.Min(like(x, limit), tirx.abs(x)))
    head = keep(tirx.reinterpret(x.ty, reinterpret(t, "int32") & like(x, -(1 << 12), "int32")))
    small = keep((head - t) * (head + t) * like(x, 0.5))
    ratio = _polynomial(t, above) / _polynomial(t, below)
    tail = keep(_exp(keep, head * head * like(x, -0.5), small) * ratio)
    return tirx.Select(_is_negative(x), tail, like(x, 1) - tail)


# Each may use its argument many times, so that must be kept already.
VECTOR_MATH: dict[str, Callable[[Keep, Any], Any]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log1p": _log1p,
    "erf": lambda keep, x: _odd_rational(keep, x, *_ERF),
    "tanh": lambda keep, x: _odd_rational(keep, x, *_TANH),
    "sigmoid": _sigmoid,
    "normal_cdf": _normal_cdf,
}
