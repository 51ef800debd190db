"""A number that is quantized, and dequantized in the same kernel, need not become an integer.

That is so before a residual sum, where it saves three of about twenty instructions.
"""

from dataclasses import replace

from tenset.program.dtype import FLOAT32
from tenset.program.expression import Expression, Operation, apply, cast


def without_round_trips(value: Expression, is_term: bool = False) -> Expression:
    """Only in the terms of a sum that is rounded again, where a zero may have either sign."""
    if not isinstance(value, Operation):
        return value
    if is_term and (rounded := _in_floats(value)):
        return rounded
    is_term = value.name == "nearest" or (is_term and value.name in ("add", "mul"))
    return replace(value, operands=tuple(without_round_trips(x, is_term) for x in value.operands))


def _in_floats(value: Operation) -> Expression | None:
    """For `float(byte(clamp(nearest(x) + zero, low, high)) - zero)`."""
    match value:
        case Operation("cast", (Operation("sub", (Operation("cast", (byte,)), zero)),)):
            pass
        case _:
            return None
    match byte:
        case Operation("cast", (Operation("min", (Operation("max", (code, low)), high)),)):
            pass
        case _:
            return None
    match code:
        case Operation("add", (Operation("nearest", (x,)), added)) if added == zero:
            low, high = (cast(apply("sub", bound, zero), FLOAT32) for bound in (low, high))
            x = apply("round", x)  # never a NaN, so `max` would test for one in vain
            x = apply("select", apply("lt", low, x), x, low)
            return apply("select", apply("lt", x, high), x, high)
    return None
