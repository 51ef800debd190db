"""Variables, memory, expressions and calls as LLVM's IR."""

import ast
import builtins
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

from llvmlite import ir

from tenset.learning.features.compiler.values import (
    BOOL,
    BYTE,
    COMPARISONS,
    FLOAT,
    INT,
    POINTER,
    STORED,
    Arithmetic,
    Array,
    Fields,
    Number,
    Place,
    Scalar,
    common_type,
    constant,
)

ANNOTATED = {bool: BOOL, int: INT, float: FLOAT}

Value = Any  # a Number, an Array, Fields, a record's Place, a list of those, or a Python object
Callee = Callable[[Any, tuple], ir.Function]  # a function, compiled for those kinds of arguments


def _gcd(a: int, b: int) -> int:
    while b:
        a, b = b, a % b
    return max(a, -a)


class Expressions:
    """Those of one function, as it is being written."""

    def __init__(self, callee: Callee, function: ir.Function, names: Mapping[str, Any]) -> None:
        self._callee, self._function, self._globals = callee, function, names
        self._frame = function.args[0]
        self._frame.add_attribute("noalias")  # no store changes it, so its words stay in registers
        function.attributes.add("nounwind")
        self._slots = ir.IRBuilder(function.append_basic_block())
        self.code = Arithmetic(function.append_basic_block())
        self._slots.position_before(self._slots.branch(self.code.block))
        self._variables: dict[str, Any] = {}  # a part of the frame, or a slot, its type and dtype

    def _word(self, number: int, kind: ir.Type = INT) -> Number:
        address = self.code.gep(self._frame, [constant(number)], True, source_etype=INT)
        return self.code.load(address, typ=kind)

    def from_frame(self, part: Array | Scalar | Fields) -> Value:
        if isinstance(part, Scalar):
            return self._word(part.word, FLOAT if part.is_float else INT)
        return part

    def _length(self, array: Array) -> Number:
        return self._word(array.word + 1)

    def _offset(self, address: Any, nbytes: Number) -> Any:
        return self.code.gep(address, [nbytes], True, source_etype=BYTE)

    def _element(self, array: Array, indices: Sequence[Number]) -> Place:
        code, flat = self.code, constant(0)
        for axis, index in zip(range(array.rank), indices, strict=True):
            index, length = code.converted(index, INT), self._word(array.word + 1 + axis)
            is_negative = code.compared("<", index, constant(0))
            index = code.select(is_negative, code.add(index, length), index)
            flat = code.add(code.mul(flat, length), index) if axis else index
        nbytes = code.mul(flat, constant(array.dtype.itemsize))
        return Place(self._offset(self._word(array.word, POINTER), nbytes), array.dtype)

    def _place(self, node: ast.Attribute | ast.Subscript, owner: Value) -> Place:
        if isinstance(node, ast.Attribute):
            dtype, offset = owner.dtype.fields[node.attr]
            return Place(self._offset(owner.address, constant(offset)), dtype)
        indices = self.value(node.slice)
        return self._element(owner, indices if isinstance(indices, list) else [indices])

    def _read(self, place: Place) -> Value:
        if place.dtype.fields:
            return place
        number = self.code.load(place.address, typ=STORED[place.dtype.name])
        return self.code.truth(number) if number.type == BYTE else number

    def _write(self, place: Place, value: Value) -> None:
        if not place.dtype.fields:
            self.code.store(self.code.converted(value, STORED[place.dtype.name]), place.address)
            return
        for dtype, offset, *_ in place.dtype.fields.values():
            to, of = (
                Place(self._offset(x.address, constant(offset)), dtype) for x in (place, value)
            )
            self._write(to, self._read(of))

    def bind(self, name: str, value: Value) -> None:
        if isinstance(value, Array | Fields):
            if self._variables.setdefault(name, value) != value:
                raise TypeError(f"{name} stands for two arrays")
            return
        number, dtype = value if isinstance(value, Place) else (value, None)
        if name not in self._variables:
            self._variables[name] = self._slot(number.type), number.type, dtype
        slot, kind, first_dtype = self._variables[name]
        if repr(dtype) != repr(first_dtype) or (kind != FLOAT and kind != number.type):
            raise TypeError(f"{name} changes its type")
        self.code.store(number if dtype else self.code.converted(number, kind), slot)

    def _slot(self, kind: ir.Type) -> Any:
        slot = self._slots.alloca(kind)
        slot.type = POINTER
        return slot

    def value(self, node: ast.expr) -> Value:
        code = self.code
        match node:
            case ast.Constant(int() | float() as number):
                return constant(number)
            case ast.Name(name):
                return self._named(name)
            case ast.Tuple(parts):
                return [*map(self.value, parts)]
            case ast.Subscript(ast.Call() as call, ast.Constant(int(position))):
                return self.value(call)[position]
            case ast.Attribute() | ast.Subscript():
                owner, name = self.value(node.value), getattr(node, "attr", "")
                if isinstance(owner, Fields):
                    return self.from_frame(owner.parts[owner.names.index(name)])
                if isinstance(owner, ModuleType):
                    return getattr(owner, name)
                return self._read(self._place(node, owner))
            case ast.BinOp(left, operator, right):
                return code.combined(operator, self.value(left), self.value(right))
            case ast.UnaryOp(ast.USub(), operand):
                return code.combined(ast.Mult(), self.value(operand), constant(-1))
            case ast.UnaryOp(ast.Not(), operand):
                return code.not_(self._test(operand))
            case ast.Compare(left, [sign], [right]):
                return code.compared(COMPARISONS[type(sign)], self.value(left), self.value(right))
            case ast.Compare(left, [sign, *signs], [middle, *rest]):
                halves = ast.Compare(left, [sign], [middle]), ast.Compare(middle, signs, rest)
                return self.value(ast.BoolOp(ast.And(), [*halves]))
            case ast.BoolOp(operator, [first, *rest]):
                later = ast.BoolOp(operator, rest) if rest[1:] else rest[0]
                ways = [lambda: self._test(later), lambda: constant(isinstance(operator, ast.Or))]
                return self._either(first, *ways[:: -1 if isinstance(operator, ast.Or) else 1])
            case ast.IfExp(test, then, otherwise):
                return self._either(test, lambda: self.value(then), lambda: self.value(otherwise))
            case ast.Call(function, arguments, []):
                return self.call(self.value(function), [*map(self.value, arguments)])
        raise TypeError(f"{ast.unparse(node)} is beyond the compiler")

    def _test(self, node: ast.expr) -> Number:
        return self.code.truth(self.value(node))

    def _named(self, name: str) -> Value:
        if name not in self._variables:
            found = self._globals[name] if name in self._globals else getattr(builtins, name)
            return constant(found) if isinstance(found, int | float) else found
        if isinstance(variable := self._variables[name], Array | Fields):
            return variable
        slot, kind, dtype = variable
        number = self.code.load(slot, typ=kind)
        return Place(number, dtype) if dtype else number

    def _either(self, test: ast.expr, *ways: Callable[[], Value]) -> Value:
        code, ends = self.code, []
        *starts, joined = (code.append_basic_block() for _ in range(3))
        code.cbranch(self._test(test), *starts)
        for start, way in zip(starts, ways, strict=True):
            code.position_at_end(start)
            ends.append((way(), code.block))
        dtype = getattr(ends[0][0], "dtype", None)
        code.position_at_end(joined)
        merged = code.phi(POINTER if dtype else common_type(*(value for value, _ in ends)))
        for value, end in ends:
            code.position_at_end(end)
            merged.add_incoming(value.address if dtype else code.converted(value, merged.type), end)
            code.branch(joined)
        code.position_at_end(joined)
        return Place(merged, dtype) if dtype else merged

    def call(self, function: Any, arguments: list[Value]) -> Value:
        code, function = self.code, _gcd if function is math.gcd else function
        built_in: dict[Any, Callable[..., Value]] = {
            min: partial(code.extreme, "<"),
            max: partial(code.extreme, ">"),
            len: self._length,
            int: code.whole,
            float: partial(code.converted, wanted=FLOAT),
            math.ceil: code.ceiling,
            math.sqrt: partial(code.rounded, "sqrt"),
        }
        if function in built_in:
            return built_in[function](*arguments)
        kinds: list[Any] = []
        passed = [self._frame]
        for note, value in zip(function.__annotations__.values(), arguments, strict=False):
            if isinstance(value, Place):
                passed.append(value.address)
                kinds.append(value.dtype)
            elif isinstance(value, Array | Fields):
                kinds.append(value)
            else:
                passed.append(code.converted(value, ANNOTATED[note]))
                kinds.append(passed[-1].type)
        result = code.call(self._callee(function, tuple(kinds)), passed)
        count = len(getattr(result.type, "elements", ()))
        return [code.extract_value(result, at) for at in range(count)] or result
