"""Expressions to TIR, as scalars or as vectors."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from tenset.backend.storage import Buffer, fill_name
from tenset.backend.vector_math import VECTOR_MATH, like
from tenset.program.expression import (
    COMPARISONS,
    Constant,
    Expression,
    Load,
    Operation,
    apply,
    is_float,
    ordered_operands,
    range_of,
    variables,
)
from tenset.program.index import Atom, Index, Variable

_NODES = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "product": tirx.Mul,  # which may skip its rounding; see work.py
    "div": tirx.Div,
    "mod": tirx.Mod,
    "floordiv": tirx.FloorDiv,
    "floormod": tirx.FloorMod,
    "min": tirx.Min,
    "max": tirx.Max,
    "lt": tirx.LT,
    "le": tirx.LE,
    "eq": tirx.EQ,
    "ne": lambda a, b: tirx.Not(tirx.EQ(a, b)),  # TVM's own is false for a NaN
    "and": tirx.And,
    "or": tirx.Or,
    "not": tirx.Not,
    "select": tirx.Select,
}
_DIVISIONS = ("div", "mod", "floordiv", "floormod")
_VECTOR_INTRINSICS = {
    "sqrt": tirx.sqrt,
    "abs": tirx.abs,
    "floor": tirx.floor,
    "ceil": tirx.ceil,
    "round": tirx.nearbyint,
    "log": tirx.log,
    "sin": tirx.sin,
    "cos": tirx.cos,
    "pow": lambda x, y: tirx.call_llvm_pure_intrin(x.ty, "llvm.pow", x, y),  # TVM's own warns
}


class NeedsScalars(Exception):
    """The expression has no vector form, so its lanes must run one by one."""


def integer(value: int) -> Any:
    return tirx.IntImm("int64", value)


def sequence(statements: list[Any]) -> Any:
    if len(statements) == 1:
        return statements[0]
    return tirx.SeqStmt(statements) if statements else tirx.Evaluate(0)


def flat_buffer(name: str, dtype: str, size: int) -> Any:
    stored = "int8" if dtype == "bool" else dtype
    return tirx.decl_buffer((integer(size),), stored, name, layout=None)


def as_address(pointer: Any) -> Any:
    return tirx.reinterpret("uint64", pointer)


def view(name: str, dtype: str, size: int, address: Any, declarations: list[Any]) -> Any:
    """A buffer at a computed address."""
    buffer = flat_buffer(name, dtype, size)
    pointer = tirx.reinterpret(tirx.buffer_data_pointer_type(buffer), address)
    declarations.append(tirx.DeclBuffer(buffer, data=pointer))
    return buffer


class Values:
    """Holds what is in scope while statements are emitted."""

    def __init__(self, buffers: Mapping[str, Buffer]) -> None:
        self.buffers = buffers
        self.tensors: dict[str, Any] = {}
        self.counters: dict[Variable, Any] = {}  # from the outermost loop inwards
        self.declarations: list[Any] = []  # what the statement in hand needs before it
        self._sums: dict[tuple, Any] = {}
        self._rows: dict[tuple, Any] = {}

    def bind(self, variable: Variable, counter: Any) -> None:
        self.counters.pop(variable, None)
        self.counters[variable] = counter
        self._sums.clear()

    def take_declarations(self) -> list[Any]:
        taken, self.declarations = self.declarations, []
        self._rows.clear()
        return taken

    def keep(self, value: Any) -> Any:
        """In a register, in the end. TVM takes exponential time over nested `Let`s."""
        temporary = self._temporary(value)
        self.declarations.append(temporary(value))
        return temporary()

    def _temporary(self, like_this: Any) -> Callable[..., Any]:
        """A function that stores its argument, or with none loads."""
        dtype, lanes = str(like_this.ty.dtype).partition("x")[0], like_this.ty.dtype.lanes
        buffer = flat_buffer("kept", dtype, lanes)
        self.declarations.append(tirx.AllocBuffer(buffer))
        at = [tirx.Ramp(integer(0), integer(1), lanes) if lanes > 1 else integer(0)]

        def access(value: Any = None) -> Any:
            if value is None:
                loaded = tirx.BufferLoad(buffer, at)
                return _convert(loaded, "bool") if dtype == "bool" else loaded
            return tirx.BufferStore(
                buffer, _convert(value, "int8") if dtype == "bool" else value, at
            )

        return access

    def index(self, index: Index, lane: Variable | None = None) -> Any:
        """An int64; a vector of them if it depends on `lane`."""
        if lane is None or lane not in index.variables:
            if not index.terms:
                return integer(index.constant)
            if index.terms not in self._sums:
                self._sums[index.terms] = self._sum(index)
            total = self._sums[index.terms]
            return tirx.Add(total, integer(index.constant)) if index.constant else total
        if (stride := index.stride(lane)) is not None:
            start = self.index(index.substitute({lane: Index()}))
            return tirx.Ramp(start, integer(stride), lane.extent)
        total = _spread(integer(index.constant), lane)
        for atom, factor in index.terms:
            total += _spread(self._atom(atom, lane), lane) * _spread(integer(factor), lane)
        return total

    def _sum(self, index: Index) -> Any:
        """Outer loops' terms first, so that LLVM can hoist the partial sums."""
        depth = {variable: number for number, variable in enumerate(self.counters)}
        total = None
        for atom, factor in sorted(
            index.terms,
            key=lambda term: max(depth[variable] for variable in Index.of(term[0]).variables),
        ):
            term = self._atom(atom, None)
            term = term if factor == 1 else tirx.Mul(term, integer(factor))
            total = term if total is None else tirx.Add(total, term)
        return total

    def _atom(self, atom: Atom, lane: Variable | None) -> Any:
        if isinstance(atom, Variable):
            return self.index(Index.of(atom), lane) if atom == lane else self.counters[atom]
        operand, constant = self.index(atom.operand, lane), integer(atom.constant)
        if lane and lane in atom.operand.variables:
            constant = _spread(constant, lane)
        if atom.kind in ("min", "max"):
            return _NODES[atom.kind](operand, constant)
        if atom.operand.range[0] < 0:
            return _NODES["floordiv" if atom.kind == "//" else "floormod"](operand, constant)
        unsigned = _NODES["div" if atom.kind == "//" else "mod"](
            _convert(operand, "uint64"), _convert(constant, "uint64")
        )
        return _convert(unsigned, "int64")

    def value(self, expression: Expression, lane: Variable | None = None) -> Any:
        """A vector if it depends on `lane`, else a scalar."""
        match expression:
            case Index():
                return _convert(self.index(expression, lane), "int32")
            case Constant(number, dtype):
                return tirx.const(np.array(number, dtype).item(), dtype)
            case Load():
                return self._load(expression, lane)
        return self._operation(expression, lane)

    def _offset(self, offset: Expression, lane: Variable | None) -> Any:
        match offset:
            case Index():
                return self.index(offset, lane)
            case Operation("add", (gathered, Operation("cast", (Index() as rest,)))) if (
                lane and lane not in variables(gathered) and rest.stride(lane) == 1
            ):
                start = self.value(gathered) + self.index(rest.substitute({lane: Index()}))
                return tirx.Ramp(start, integer(1), lane.extent)
        return self.value(offset, lane)

    def _load(self, load: Load, lane: Variable | None) -> Any:
        tensor = self.tensors[load.tensor]
        match load.indices:
            case (_, _, Constant(0), fill):
                return self.value(fill)
            case (row, column, Constant(), _):
                return tirx.BufferLoad(tensor, [self._offset(apply("add", row, column), lane)])
            case (row, column, inside, Constant() as fill):
                if lane and lane in variables(row) | variables(inside):
                    raise NeedsScalars
                key = load.tensor, row, inside, fill
                if key not in self._rows:
                    start = as_address(tensor.data) + _convert(
                        self._offset(row, None) * 4, "uint64"
                    )
                    filled = as_address(self.tensors[fill_name(fill)].data)
                    self._rows[key] = view(
                        "row",
                        load.dtype,
                        self.buffers[load.tensor].shape[-1],
                        tirx.Select(self.value(inside), start, filled),
                        self.declarations,
                    )
                return tirx.BufferLoad(self._rows[key], [self._offset(column, lane)])
        loaded = tirx.BufferLoad(tensor, [self._offset(load.indices[0], lane)])
        return _convert(loaded, "bool") if load.dtype == "bool" else loaded

    def _operation(self, operation: Operation, lane: Variable | None) -> Any:
        name, operands = operation.name, operation.operands
        match name, operands:
            case "pick", (position, *choices):
                chain = choices[-1]
                for number in reversed(range(len(choices) - 1)):
                    chain = apply("select", apply("le", position, number), choices[number], chain)
                return self.value(chain, lane)
            case "lt" | "le", (Index() as a, Index() as b) if lane:
                # All lanes agree where the bound is a multiple of their number.
                coarse = (a - b - (name == "le")) // lane.extent
                if lane not in coarse.variables:
                    return tirx.LT(self.index(coarse), integer(0))
            case "if", (condition, *sides):
                return self._one_side(self.value(condition, lane), sides, lane)
        operands = ordered_operands(operation)
        parts = [self.value(operand, lane) for operand in operands]
        is_vector = any(map(_is_vector, parts))
        if name == "cast":
            return self._cast(parts[0], operands[0].dtype, operation.dtype)
        if lane and is_vector:
            parts = [_spread(part, lane) for part in parts]
        if name in COMPARISONS and operands[0].dtype == "bool":  # TVM compares those as floats
            parts = [_convert(part, "int32") for part in parts]
        if name in ("min", "max") and operation.dtype == "bool":
            name = "and" if name == "min" else "or"
        if name in ("min", "max") and is_float(operation.dtype):
            return self._extreme(_NODES[name], operands[0], *parts)
        if name in ("add", "sub", "mul", "product") and operation.dtype.startswith("int"):
            # TVM tells LLVM that these never overflow, and they must wrap. LLVM narrows them again.
            wide = f"int{2 * np.iinfo(operation.dtype).bits}"
            return _convert(
                _NODES[name](*(_convert(part, wide) for part in parts)), operation.dtype
            )
        if name in _DIVISIONS and not (isinstance(operands[1], Constant) and operands[1].value):
            # In a condition, TVM refuses a divisor that it can simplify to 0, such as x - x.
            parts[1] = self.keep(parts[1])
        if name == "mul" and is_float(operation.dtype):
            return _rounded(tirx.Mul(*parts))
        if name in _NODES:
            return _NODES[name](*parts)
        if name in VECTOR_MATH and operation.dtype == "float32":
            return _rounded(VECTOR_MATH[name](self.keep, self.keep(parts[0])))
        if not is_float(operation.dtype):
            return _integer_math(name, parts, operation.dtype)
        if is_vector and name not in _VECTOR_INTRINSICS:
            raise NeedsScalars
        if name in _VECTOR_INTRINSICS:
            return _VECTOR_INTRINSICS[name](*parts)
        suffix = "f" * (operation.dtype == "float32")
        return tirx.call_pure_extern(operation.dtype, name + suffix, *parts)

    def _extreme(self, node: Any, first: Expression, a: Any, b: Any) -> Any:
        """TVM's is `b` where either is a NaN, so only `a` needs a test, and a number needs none."""
        if isinstance(first, Constant) and not math.isnan(first.value):
            return node(a, b)
        a = self.keep(a)
        return tirx.Select(tirx.EQ(a, a), node(a, b), a)

    def _cast(self, value: Any, source: str, target: str) -> Any:
        if not is_float(source) or is_float(target):
            return _convert(value, target)
        if target == "bool":
            return _NODES["ne"](value, like(value, 0))
        value, (lowest, _) = self.keep(value), range_of(target)
        fits = tirx.LT(tirx.abs(value), like(value, -float(lowest)))  # LLVM leaves the rest open
        return tirx.Select(fits, _convert(value, target), like(value, lowest, target))

    def _one_side(self, condition: Any, sides: Sequence[Expression], lane: Variable | None) -> Any:
        """What a side declares runs only with it, as it may read past the end of a tensor."""
        if _is_vector(condition):
            raise NeedsScalars
        outer, rows, values, blocks = self.declarations, self._rows, [], []
        for side in sides:
            self.declarations, self._rows = [], dict(rows)
            values.append(self.value(side, lane))
            blocks.append(self.declarations)
        self.declarations, self._rows = outer, rows
        if lane and any(map(_is_vector, values)):
            values = [_spread(value, lane) for value in values]
        if not any(blocks):
            return tirx.if_then_else(condition, *values)
        result = self._temporary(values[0])
        branches = ([*block, result(value)] for block, value in zip(blocks, values, strict=True))
        outer.append(tirx.IfThenElse(condition, *map(sequence, branches)))
        return result()

    def store(self, tensor: str, offset: Index, value: Expression, lane: Variable | None) -> Any:
        stored = self.value(value, lane)
        if self.buffers[tensor].dtype == "bool":
            stored = _convert(stored, "int8")
        return tirx.BufferStore(
            self.tensors[tensor],
            _spread(stored, lane) if lane else stored,
            [self.index(offset, lane)],
        )


def _integer_math(name: str, parts: list[Any], dtype: str) -> Any:
    if name == "abs":
        return tirx.Max(parts[0], parts[0] * -1)
    if name != "pow":
        return parts[0]  # floor, ceil and round
    doubles = [_convert(part, "float64") for part in parts]
    return _convert(_VECTOR_INTRINSICS["pow"](*doubles), dtype)


def _rounded(value: Any) -> Any:
    """TVM has LLVM fuse any product with the sum that reads it, unless this stands between them."""
    return tirx.call_llvm_pure_intrin(value.ty, "llvm.arithmetic.fence", value)


def _is_vector(value: Any) -> bool:
    return bool(value.ty.dtype.lanes > 1)


def _spread(value: Any, lane: Variable) -> Any:
    return value if _is_vector(value) else tirx.Broadcast(value, lane.extent)


def _convert(value: Any, dtype: str) -> Any:
    lanes = value.ty.dtype.lanes
    return tirx.Cast(f"{dtype}x{lanes}" if lanes > 1 else dtype, value)
