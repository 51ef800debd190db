"""exp, erf, tanh and sigmoid as plain arithmetic, because LLVM would call libm for each lane.

The coefficients are minimax fits, with a relative error under 5e-7 before rounding.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

_EXP = (1.0, 1.00000001, 0.499993715, 0.166665051, 0.0418757406, 0.00836916242)  # |x| < ln(2) / 2
_ERF = (
    3.9,
    (1.12837946, 0.382207404, 0.0748824325, 0.0110005332, 0.000277848778, -1.57343456e-06),
    (1.0, 0.672050915, 0.190420435, 0.0297328275, 0.00259153853),
)
_TANH = (
    8.5,
    (0.999999988, 0.134132445, 0.00353402403, 2.12509999e-05, 1.42691706e-08),
    (1.0, 0.467465672, 0.0260227405, 0.000334886027, 8.14509905e-07),
)
_LOG2_E, _LN2_HIGH, _LN2_LOW = 1.44269504, 0.693359375, -2.12194440e-4
_ROUNDER = 1.5 * 2**23 + 127  # added to a float, it leaves the rounded value + 127 in the low bits


def _like(x: Any, value: float, dtype: str = "float32") -> Any:
    scalar, lanes = tirx.const(value, dtype), x.ty.dtype.lanes
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def _let(value: Any, body: Callable[[Any], Any]) -> Any:
    variable = tirx.Var("x", value.ty)
    return tirx.Let(variable, value, body(variable))


def _clamp(x: Any, low: float, high: float) -> Any:
    """With the operands in this order, a NaN stays one."""
    return tirx.Min(_like(x, high), tirx.Max(_like(x, low), x))


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    result = _like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + _like(x, coefficient)
    return result


def _odd_rational(value: Any, limit: float, above: Sequence[float], below: Sequence[float]) -> Any:
    return _let(
        _clamp(value, -limit, limit),
        lambda x: _let(
            x * x,
            lambda square: _clamp(
                x * _polynomial(square, above) / _polynomial(square, below), -1, 1
            ),
        ),
    )


def _exp(value: Any) -> Any:
    """2**n * exp(x - n * ln(2)). Below -87.7 the power is zero, and above 88.4 it is infinite."""

    def scaled(x: Any, rounded: Any) -> Any:
        n = rounded - _like(x, _ROUNDER)
        rest = n * _like(x, -_LN2_LOW) + (n * _like(x, -_LN2_HIGH) + x)
        bits = tirx.reinterpret(_like(x, 0, "int32").ty, rounded) << _like(x, 23, "int32")
        return _let(rest, lambda r: _polynomial(r, _EXP)) * tirx.reinterpret(x.ty, bits)

    return _let(
        _clamp(value, -88, 89),
        lambda x: _let(
            x * _like(x, _LOG2_E) + _like(x, _ROUNDER), lambda rounded: scaled(x, rounded)
        ),
    )


VECTOR_MATH: dict[str, Callable[[Any], Any]] = {
    "exp": _exp,
    "erf": lambda x: _odd_rational(x, *_ERF),
    "tanh": lambda x: _odd_rational(x, *_TANH),
    "sigmoid": lambda x: _like(x, 1) / (_like(x, 1) + _exp(x * _like(x, -1))),
}
