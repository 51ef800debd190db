"""Expressions as C++. No name that a user chose reaches the source."""

import math
from collections.abc import Callable

import numpy as np

from tenset.program.expression import Constant, Expression, Load, Operation
from tenset.program.index import Atom, Index, Variable

TYPES = {
    "float32": "float",
    "float64": "double",
    "int32": "int",
    "int64": "long long",
    "bool": "bool",
}
HELPERS = """\
template <class T> __device__ inline T least(T a, T b) { return a < b || a != a ? a : b; }
template <class T> __device__ inline T most(T a, T b) { return a > b || a != a ? a : b; }
template <class T> __device__ inline T floordiv(T a, T b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
template <class T> __device__ inline T floormod(T a, T b) { return a - floordiv(a, b) * b; }
template <> __device__ inline float floordiv(float a, float b) { return floorf(a / b); }
"""
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "lt": "<", "le": "<=", "eq": "==",
    "product": "*", "ne": "!=", "and": "&&", "or": "||",
}  # fmt: skip
_HELPER_OF = {"min": "least", "max": "most", "floordiv": "floordiv", "floormod": "floormod"}
_FLOAT_FUNCTIONS = {"abs": "fabs", "round": "nearbyint", "mod": "fmod"}


class Printer:
    def __init__(self, element: Callable[[str, str], str]) -> None:
        """`element` names a tensor's element at an offset."""
        self._element = element
        self._names: dict[Variable, str] = {}

    def name(self, variable: Variable) -> str:
        return self._names.setdefault(variable, f"i{len(self._names)}")

    def __call__(self, expression: Expression) -> str:
        match expression:
            case Index(constant, terms):
                parts = [
                    self._atom(atom) + f" * {factor}" * (factor != 1) for atom, factor in terms
                ]
                parts += [str(constant)] * bool(constant or not terms)
                return f"({' + '.join(parts)})" if len(parts) > 1 or " " in parts[0] else parts[0]
            case Constant(value, "float32" | "float64" as dtype):
                number = np.array(value, dtype).item()
                if math.isfinite(number):
                    return repr(number) + "f" * (dtype == "float32")
                return "NAN" if math.isnan(number) else "-" * (number < 0) + "INFINITY"
            case Constant(value, dtype):
                return (
                    f"({TYPES[dtype]})({int(value) + 1}LL - 1)"
                    if value < 0
                    else f"({TYPES[dtype]}){int(value)}"
                )
            case Load(tensor, (offset, *_)):
                return self._element(tensor, self(offset))
        assert isinstance(expression, Operation)
        return _operation(expression, [*map(self, expression.operands)])

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Variable):
            return self.name(atom)
        operand = self(atom.operand)
        if atom.kind in ("//", "%") and atom.operand.range[0] >= 0:
            return f"({operand} {atom.kind[0]} {atom.constant})"
        helper = _HELPER_OF[{"//": "floordiv", "%": "floormod"}.get(atom.kind, atom.kind)]
        return f"{helper}<int>({operand}, {atom.constant})"


def _operation(operation: Operation, parts: list[str]) -> str:
    name, kind, is_float = operation.name, TYPES[operation.dtype], operation.dtype == "float32"
    if name in _INFIX and not (is_float and name == "mod"):
        return f"({parts[0]} {_INFIX[name]} {parts[1]})"
    if name in _HELPER_OF:
        return f"{_HELPER_OF[name]}<{kind}>({parts[0]}, {parts[1]})"
    match name:
        case "select" | "if":
            return f"({parts[0]} ? {parts[1]} : {parts[2]})"
        case "pick":
            tests = (
                f"{parts[0]} <= {number} ? {each} : " for number, each in enumerate(parts[1:-1])
            )
            return f"({''.join(tests)}{parts[-1]})"
        case "not":
            return f"(!{parts[0]})"
        case "cast":
            return f"({kind})({parts[0]})"
        case "normal_cdf":
            return f"(0.5f * erfcf(-0.70710678f * ({parts[0]})))"
        case "sigmoid":
            return f"(1.0f / (1.0f + expf(-({parts[0]}))))"
    function = _FLOAT_FUNCTIONS.get(name, name)
    if is_float:
        return f"{function}f({', '.join(parts)})"
    return f"({kind}){function}({', '.join(f'(double)({part})' for part in parts)})"
