"""What each operation of an expression takes and gives.

program/evaluate.py, backend/operations.py and backend/cuda/text.py each have a table with these
keys. Every operation rounds its result, but for the products that backend/work.py names, and
integers wrap around. Only the conversions take a half-precision float, or give one.
"""

from typing import NamedTuple

from tenset.program.dots import DOTS
from tenset.program.dtype import BOOL, INT32, DType, Kind


class Signature(NamedTuple):
    operands: int | None  # all of one type, apart from the selector; None is two or more
    accepts: Kind
    result: DType | None = None  # where it is not the operands' type
    selector: DType | None = None  # of a first operand that chooses among the others


MATH = tuple(
    """exp erf tanh sigmoid log sqrt abs floor ceil round sin cos tan asin acos atan sinh cosh asinh
    acosh atanh expm1 log1p normal_cdf""".split()
)
COMPARISONS = ("lt", "le", "eq", "ne")
CONVERSIONS = ("cast", "bitcast")  # their result's type is asked for

OPERATIONS: dict[str, Signature] = {
    **dict.fromkeys(("add", "sub", "mul", "floordiv", "floormod"), Signature(2, Kind.NUMBER)),
    **dict.fromkeys(("div", "mod"), Signature(2, Kind.NUMBER)),  # on integers they truncate
    **dict.fromkeys(("min", "max"), Signature(2, Kind.ANY)),  # NaN if either operand is
    "pow": Signature(2, Kind.FLOAT),
    **dict.fromkeys(MATH, Signature(1, Kind.FLOAT)),  # `round` goes to even
    "nearest": Signature(1, Kind.FLOAT, INT32),  # `round`, of a number that an int32 holds
    **dict.fromkeys(DOTS, Signature(2, Kind.UNSIGNED, INT32)),
    **dict.fromkeys(COMPARISONS, Signature(2, Kind.ANY, BOOL)),
    **dict.fromkeys(("and", "or"), Signature(2, Kind.BOOL)),
    "not": Signature(1, Kind.BOOL),
    **dict.fromkeys(("bit_and", "bit_or", "bit_xor"), Signature(2, Kind.INTEGER)),
    "bit_not": Signature(1, Kind.INTEGER),
    # A count below 0 or past the width shifts every bit out. A signed number keeps its sign.
    **dict.fromkeys(("shift_left", "shift_right"), Signature(2, Kind.INTEGER)),
    # `expression.cast` and `bitcast` make these, and say which there are.
    **dict.fromkeys(CONVERSIONS, Signature(1, Kind.ANY)),
    "select": Signature(3, Kind.ANY, selector=BOOL),  # may evaluate both sides
    "if": Signature(3, Kind.ANY, selector=BOOL),  # evaluates one, so it can guard a load
    # `pick(i, a, b, ...)` is the i-th of the rest, and costs nothing once i's loop is unrolled.
    "pick": Signature(None, Kind.ANY, selector=INT32),
}
