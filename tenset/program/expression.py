"""The value of one element of a tensor: indices, constants, loads and operations on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from tenset.program.index import Index, Variable

DTYPES = ("float32", "int32", "int64", "bool")  # of a network's or a user's tensors
STAGE_DTYPES = (*DTYPES, "float64")  # means and integer powers pass through the last
COMPARISONS = ("lt", "le", "eq", "ne")
MATH = (
    "exp",
    "erf",
    "tanh",
    "sigmoid",
    "log",
    "sqrt",
    "abs",
    "floor",
    "ceil",
    "round",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "asinh",
    "acosh",
    "atanh",
    "expm1",
    "log1p",
    "normal_cdf",
)
# Operands of each operation. `div` and `mod` truncate on integers, and `round` goes to even.
# Each rounds its result, but for the products that backend/work.py names. `min` and `max` are NaN
# if either operand is. A float that an integer type cannot hold is cast to that type's lowest.
# `select` may evaluate both sides. `if` evaluates one, so it can guard a load. `pick(i, a, b, ...)`
# is the i-th of the rest, and costs nothing once the loop of i is unrolled.
ARITY: dict[str, int | None] = {
    **dict.fromkeys(
        (
            "add",
            "sub",
            "mul",
            "div",
            "mod",
            "floordiv",
            "floormod",
            "min",
            "max",
            "pow",
            "and",
            "or",
            *COMPARISONS,
        ),
        2,
    ),
    **dict.fromkeys(("not", "cast", *MATH), 1),
    "select": 3,
    "if": 3,
    "pick": None,
}


class _Arithmetic:
    def __add__(self, other: Operand) -> Expression:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Expression:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Expression:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Expression:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expression:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Expression:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expression:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Expression:
        return apply("div", other, self)


@dataclass(frozen=True)
class Constant(_Arithmetic):
    value: float
    dtype: str = "float32"
    _sign: float = field(init=False, repr=False)  # keeps -0.0 unequal to 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "_sign", math.copysign(1, self.value))

    def __str__(self) -> str:
        return f"{self.value:g}"


@dataclass(frozen=True)
class Load(_Arithmetic):
    """An index that is not an `Index` depends on data, as in a gather."""

    tensor: str
    indices: tuple[Expression, ...]
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.tensor}[{', '.join(map(str, self.indices))}]"


@dataclass(frozen=True)
class Operation(_Arithmetic):
    name: str
    operands: tuple[Expression, ...]
    dtype: str = "float32"

    def __str__(self) -> str:
        if symbol := {
            "add": "+",
            "sub": "-",
            "mul": "*",
            "div": "/",
            "lt": "<",
            "le": "<=",
            "eq": "==",
            "and": "and",
            "or": "or",
        }.get(self.name):
            return f"({self.operands[0]} {symbol} {self.operands[1]})"
        name = self.dtype if self.name == "cast" else self.name
        return f"{name}({', '.join(map(str, self.operands))})"


Expression = Index | Constant | Load | Operation
Operand = Expression | _Arithmetic | float
TRUE, FALSE = Constant(1, "bool"), Constant(0, "bool")


def is_float(dtype: str) -> bool:
    """Constants are folded in any type that NumPy has."""
    return "float" in dtype


def range_of(dtype: str) -> tuple[float, float]:
    if is_float(dtype):
        return -math.inf, math.inf
    return (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def apply(name: str, *operands: Operand) -> Expression:
    """The operation, folded where indices decide it. A number takes its neighbours' type."""
    first_value = int(name in ("select", "if", "pick"))
    typed = [operand for operand in operands[first_value:] if isinstance(operand, Expression)]
    dtype = next(
        (value.dtype for value in typed if not isinstance(value, Index)),
        "int32" if typed else "float32",
    )
    values = [_typed(operand, dtype) for operand in operands[first_value:]]
    values[:0] = [_typed(operand, "int32") for operand in operands[:first_value]]
    return _fold(name, values) or Operation(
        name, tuple(values), "bool" if name in COMPARISONS else dtype
    )


def cast(value: Expression, dtype: str) -> Expression:
    if value.dtype == dtype:
        return value
    if isinstance(value, Index) and not value.terms:
        return Constant(bool(value.constant) if dtype == "bool" else value.constant, dtype)
    return Operation("cast", (value,), dtype)


def _typed(operand: Operand, dtype: str) -> Expression:
    if isinstance(operand, Index):
        return cast(operand, dtype)
    if isinstance(operand, Expression):
        return operand
    assert not isinstance(operand, _Arithmetic)
    if dtype == "int32":
        return Index(int(operand))
    return Constant(float(operand) if is_float(dtype) else int(operand), dtype)


def _fold(name: str, operands: list[Expression]) -> Expression | None:
    match name, operands:
        case "select" | "if", [Constant(condition), then, otherwise]:
            return then if condition else otherwise
        case "pick", [Index(position, ()), *choices]:
            return choices[min(max(position, 0), len(choices) - 1)]
        case "not", [Constant(value)]:
            return FALSE if value else TRUE
        case ("and" | "or", [Constant(value), other]) | ("and" | "or", [other, Constant(value)]):
            return other if bool(value) == (name == "and") else TRUE if value else FALSE
        case _, [Index() as a, Index() as b]:
            return _fold_indices(name, a, b)
    return None


def _fold_indices(name: str, a: Index, b: Index) -> Expression | None:
    if name in COMPARISONS:
        low, high = (a - b).range
        always, never = {
            "lt": (high < 0, low >= 0),
            "le": (high <= 0, low > 0),
            "eq": (low == high == 0, low > 0 or high < 0),
            "ne": (low > 0 or high < 0, low == high == 0),
        }[name]
        return TRUE if always else FALSE if never else None
    if name in ("add", "sub"):
        return a + b if name == "add" else a - b
    if name in ("mul", "min", "max") and not a.terms:
        a, b = b, a
    if b.terms:
        return None
    if name in ("mul", "min", "max"):
        return {"mul": a.__mul__, "min": a.at_most, "max": a.at_least}[name](b.constant)
    if b.constant > 0 and (name.startswith("floor") or a.range[0] >= 0):
        if name in ("floordiv", "div"):
            return a // b.constant
        if name in ("floormod", "mod"):
            return a % b.constant
    return None


def ordered_operands(operation: Operation) -> tuple[Expression, ...]:
    """A constant goes first in `min` and `max`. A CPU then returns the other operand for a NaN, and
    for zeros of either sign."""
    if operation.name in ("min", "max") and isinstance(operation.operands[1], Constant):
        return operation.operands[::-1]
    return operation.operands


def all_of(*conditions: Expression) -> Expression:
    result: Expression = TRUE
    for condition in conditions:
        result = apply("and", result, condition)
    return result


def rewrite(
    expression: Expression,
    values: Mapping[Variable, Index],
    on_load: Callable[[Load], Expression] = lambda load: load,
) -> Expression:
    """Substitute `values` for variables, then pass each load through `on_load`, and fold."""
    match expression:
        case Index():
            return expression.substitute(values)
        case Load(tensor, indices, dtype):
            return on_load(Load(tensor, tuple(rewrite(i, values, on_load) for i in indices), dtype))
        case Operation("cast", (operand,), dtype):
            return cast(rewrite(operand, values, on_load), dtype)
        case Operation(name, (head, *rest)):
            head = rewrite(head, values, on_load)
            if name in ("pick", "select", "if") and (chosen := _fold(name, [head, *rest])):
                return rewrite(chosen, values, on_load)
            return apply(name, head, *(rewrite(operand, values, on_load) for operand in rest))
    return expression


def walk(expression: Expression) -> Iterator[Expression]:
    """Every node, operands first and from left to right."""
    if isinstance(expression, Load | Operation):
        for child in expression.indices if isinstance(expression, Load) else expression.operands:
            yield from walk(child)
    yield expression


def loads(expression: Expression) -> list[Load]:
    """The distinct loads, in the order in which they are met."""
    return list(dict.fromkeys(node for node in walk(expression) if isinstance(node, Load)))


def variables(expression: Expression) -> frozenset[Variable]:
    return frozenset().union(*(n.variables for n in walk(expression) if isinstance(n, Index)))
