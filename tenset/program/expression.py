"""The value of one element of a tensor: indices, constants, loads and operations on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import methodcaller

from tenset.program.dots import DOTS
from tenset.program.dtype import BOOL, FLOAT32, INT32, INT64, DType, Kind
from tenset.program.index import Index, Variable
from tenset.program.operations import COMPARISONS, OPERATIONS
from tenset.program.size import Size, is_at_most, is_below, is_open


class _Arithmetic:
    dtype: DType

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
    dtype: DType = FLOAT32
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
    dtype: DType = FLOAT32

    def __str__(self) -> str:
        return f"{self.tensor}[{', '.join(map(str, self.indices))}]"


@dataclass(frozen=True)
class Operation(_Arithmetic):
    name: str
    operands: tuple[Expression, ...]
    dtype: DType = FLOAT32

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
TRUE, FALSE = Constant(1, BOOL), Constant(0, BOOL)
_CHOICES = {name for name, signature in OPERATIONS.items() if signature.selector}
_RESULTS = {name: signature.result for name, signature in OPERATIONS.items() if signature.result}


def apply(name: str, *operands: Operand) -> Expression:
    """The operation, folded where indices decide it. A number or an index takes its neighbours'
    type. Raises TypeError for operands that the table of operations does not allow."""
    count, accepts, _, selector = OPERATIONS[name]
    dtype, values = _typed(name, operands)
    if len(values) != (count or max(len(values), 2)):
        raise TypeError(f"{name} cannot take {len(values)} operands")
    if selector and values[0].dtype != selector:
        raise TypeError(f"{name} chooses by {selector}, not by {values[0].dtype}")
    for value in values[1:] if selector else values:
        if value.dtype != dtype:
            raise TypeError(f"it mixes {' and '.join(sorted((dtype, value.dtype)))}")
    if dtype.is_half or dtype.kind not in accepts:
        raise TypeError(f"{name} does not take {dtype}")
    return _operation(name, dtype, values)


def unchecked(name: str, *operands: Operand) -> Expression:
    """`apply`, for operations that exist already. Those in other programs' files may mix types."""
    return _operation(name, *_typed(name, operands))


def _operation(name: str, dtype: DType, values: list[Expression]) -> Expression:
    return _fold(name, values) or Operation(name, tuple(values), _RESULTS.get(name, dtype))


def cast(value: Expression, dtype: DType) -> Expression:
    """The same number in another type, in steps of the few kinds that CPUs have.

    A half is converted only to and from float32. A float becomes an int32 or an int64, that type's
    lowest if it does not fit, and from there any other integer, which wraps around.
    """
    source = value.dtype
    if source == dtype:
        return value
    if source.is_half or dtype.is_half:
        if FLOAT32 not in (source, dtype):
            return cast(cast(value, FLOAT32), dtype)
        if dtype.is_half and (narrow := unwidened(value)).dtype == dtype:
            return narrow
    elif source.is_float and dtype.is_integer and (dtype.bits < 32 or dtype.kind is Kind.UNSIGNED):
        wrapped = cast(cast(value, INT32 if dtype.bits < 32 else INT64), dtype)
        if dtype.bits < 64:
            return wrapped
        upper = apply("add", cast(cast(apply("sub", value, 2**63), INT64), dtype), 2**63)
        return apply("select", apply("lt", value, 2**63), wrapped, upper)
    elif isinstance(value, Index) and not (value.terms or is_open(value.constant)):
        number = bool(value.constant) if dtype == BOOL else value.constant
        if dtype.range[0] <= number <= dtype.range[1]:
            return Constant(number, dtype)
    return Operation("cast", (value,), dtype)


def bitcast(value: Expression, dtype: DType) -> Expression:
    """The same bits as another type. A bool is still 0 or 1."""
    if value.dtype.bits != dtype.bits:
        raise TypeError(f"{value.dtype} and {dtype} differ in width")
    if value.dtype == dtype or BOOL in (value.dtype, dtype):
        return cast(value, dtype)
    return Operation("bitcast", (value,), dtype)


def widened(value: Expression) -> Expression:
    """In the type that it is computed with."""
    return cast(value, FLOAT32) if value.dtype.is_half else value


def unwidened(value: Expression) -> Expression:
    """Without its cast, if that is from a narrower type of its kind: float or integer."""
    if isinstance(value, Operation) and value.name == "cast":
        source, dtype = value.operands[0].dtype, value.dtype
        if source.bits < dtype.bits and source.is_float == dtype.is_float:
            return value.operands[0]
    return value


def _typed(name: str, operands: tuple[Operand, ...]) -> tuple[DType, list[Expression]]:
    """The type of the first operand that has its own, and all operands as expressions."""
    first, dtype = int(name in _CHOICES), FLOAT32
    for operand in operands[first:]:
        if isinstance(operand, _Arithmetic):
            dtype = operand.dtype
            break
        if isinstance(operand, Index | Size):
            dtype = INT32
    return dtype, [_as(each, INT32 if at < first else dtype) for at, each in enumerate(operands)]


def _as(operand: Operand, dtype: DType) -> Expression:
    if isinstance(operand, Index | Size):
        return cast(Index.of(operand), dtype)
    if isinstance(operand, _Arithmetic):
        return operand  # type: ignore[return-value]
    if dtype == INT32:
        return Index(int(operand))
    if dtype.is_integer and not dtype.range[0] <= int(operand) <= dtype.range[1]:
        raise TypeError(f"{dtype} cannot hold {operand}")
    return Constant(float(operand) if dtype.is_float else int(operand), dtype)


def _fold(name: str, operands: list[Expression]) -> Expression | None:
    match name, operands:
        case "select" | "if", [Constant(condition), then, otherwise]:
            return then if condition else otherwise
        case "pick", [Index(int(position), ()), *choices]:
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
        is_less, is_more = is_below(high, 0), is_below(0, low)
        always, never = {
            "lt": (is_less, is_at_most(0, low)),
            "le": (is_at_most(high, 0), is_more),
            "eq": (low == high == 0, is_less or is_more),
            "ne": (is_less or is_more, low == high == 0),
        }[name]
        return TRUE if always else FALSE if never else None
    if name in ("add", "sub"):
        return a + b if name == "add" else a - b
    if name in ("mul", "min", "max") and not a.terms:
        a, b = b, a
    if b.terms or (is_open(b.constant) and name != "mul"):
        return None
    if name in ("mul", "min", "max"):
        return {"mul": a.__mul__, "min": a.at_most, "max": a.at_least}[name](b.constant)
    if b.constant > 0 and (name.startswith("floor") or is_at_most(0, a.range[0])):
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


def dots_added(expression: Expression) -> tuple[Expression | None, list[Operation]]:
    """`x + dot(a, b) + dot(c, d)` as x, which may be missing, and the dot products of one kind."""
    dots: list[Operation] = []
    rest: Expression | None = expression
    while isinstance(rest, Operation):
        before, last = rest.operands if rest.name == "add" else (None, rest)
        if not (isinstance(last, Operation) and last.name in ({dots[0].name} if dots else DOTS)):
            break
        rest, dots = before, [last, *dots]
    return rest, dots


def all_of(*conditions: Expression) -> Expression:
    result: Expression = TRUE
    for condition in conditions:
        result = apply("and", result, condition)
    return result


def within(indices: Sequence[Index], shape: Sequence[int]) -> Expression:
    """Whether they name an element of a tensor of that shape."""
    pairs = zip(indices, shape, strict=True)
    return all_of(*(t for at, size in pairs for t in (apply("le", 0, at), apply("lt", at, size))))


def rewrite(
    expression: Expression,
    values: Mapping[Variable, Index],
    on_load: Callable[[Load], Expression] = lambda load: load,
) -> Expression:
    """Substitute `values` for variables, then pass each load through `on_load`, and fold."""
    return mapped(expression, methodcaller("substitute", values), on_load)


def mapped(
    expression: Expression,
    on_index: Callable[[Index], Index],
    on_load: Callable[[Load], Expression] = lambda load: load,
) -> Expression:
    match expression:
        case Index():
            return on_index(expression)
        case Load(tensor, indices, dtype):
            return on_load(
                Load(tensor, tuple(mapped(i, on_index, on_load) for i in indices), dtype)
            )
        case Operation("cast", (operand,), dtype):
            return cast(mapped(operand, on_index, on_load), dtype)
        case Operation("bitcast", (operand,), dtype):
            return bitcast(mapped(operand, on_index, on_load), dtype)
        case Operation(name, (head, *rest)):
            head = mapped(head, on_index, on_load)
            if name in _CHOICES and (chosen := _fold(name, [head, *rest])):
                return mapped(chosen, on_index, on_load)
            return unchecked(name, head, *(mapped(each, on_index, on_load) for each in rest))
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
