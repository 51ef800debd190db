"""What an expression is while it is being compiled, and arithmetic on numbers."""

import ast
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

BOOL, BYTE, INT = ir.IntType(1), ir.IntType(8), ir.IntType(64)
FLOAT32, FLOAT = ir.FloatType(), ir.DoubleType()
POINTER = ir.PointerType()
STORED = {"bool": BYTE, "int64": INT, "float32": FLOAT32, "float64": FLOAT}
COMPARISONS = {
    ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!=",
}  # fmt: skip
_INSTRUCTIONS = {  # for integers, and for floats
    ast.Add: ("add", "fadd"),
    ast.Sub: ("sub", "fsub"),
    ast.Mult: ("mul", "fmul"),
    ast.Div: ("", "fdiv"),
    ast.BitOr: ("or_", ""),
    ast.BitAnd: ("and_", ""),
    ast.RShift: ("ashr", ""),
}

Number = Any  # a value of llvmlite's


class Array(NamedTuple):
    """The entry's arguments lie in one row of words, the *frame*. An array has its address there,
    and then its shape. So a function is compiled for the very arrays that it is given."""

    word: int
    dtype: np.dtype
    rank: int


class Scalar(NamedTuple):
    word: int
    is_float: bool


class Fields(NamedTuple):
    """A named tuple in the frame."""

    names: tuple[str, ...]
    parts: "tuple[Array | Scalar | Fields, ...]"


class Place(NamedTuple):
    """A number or a record in memory."""

    address: Any
    dtype: np.dtype


def constant(number: float) -> Number:
    if isinstance(number, float):
        return ir.Constant(FLOAT, number)
    return ir.Constant(BOOL if isinstance(number, bool) else INT, int(number))


def is_float(number: Number) -> bool:
    return number.type in (FLOAT32, FLOAT)


def common_type(*numbers: Number) -> ir.Type:
    if all(each.type == numbers[0].type for each in numbers):
        return numbers[0].type
    return FLOAT if any(map(is_float, numbers)) else INT


class Arithmetic(ir.IRBuilder):
    def truth(self, number: Number) -> Number:
        return number if number.type == BOOL else self.compared("!=", number, constant(0))

    def converted(self, number: Number, wanted: ir.Type) -> Number:
        if number.type == wanted:
            return number
        if wanted in (BOOL, BYTE):
            return self.zext(self.truth(number), wanted)
        if wanted == INT:
            if is_float(number):
                raise TypeError("a float stands where an int must")
            return self.zext(number, INT)
        if is_float(number):
            return (self.fpext if wanted == FLOAT else self.fptrunc)(number, wanted)
        return self.sitofp(self.converted(number, INT), wanted)

    def whole(self, number: Number) -> Number:
        return self.fptosi(number, INT) if is_float(number) else self.converted(number, INT)

    def _alike(self, left: Number, right: Number) -> tuple[Number, Number]:
        wanted = common_type(left, right)
        wanted = INT if wanted == BOOL else wanted
        return self.converted(left, wanted), self.converted(right, wanted)

    def compared(self, sign: str, left: Number, right: Number) -> Number:
        left, right = self._alike(left, right)
        if not is_float(left):
            return self.icmp_signed(sign, left, right)
        return (self.fcmp_unordered if sign == "!=" else self.fcmp_ordered)(sign, left, right)

    def extreme(self, sign: str, *numbers: Number) -> Number:
        """A later one wins only if it is beyond the earlier, which decides what a NaN does."""
        best, *others = numbers
        for other in others:
            best, other = self._alike(best, other)
            best = self.select(self.compared(sign, other, best), other, best)
        return best

    def rounded(self, way: str, number: Number) -> Number:
        function = self.module.declare_intrinsic(f"llvm.{way}", [FLOAT])
        return self.call(function, [self.converted(number, FLOAT)])

    def ceiling(self, number: Number) -> Number:
        return self.whole(self.rounded("ceil", number))

    def combined(self, operator: ast.operator, left: Number, right: Number) -> Number:
        left, right = self._alike(left, right)
        if isinstance(operator, ast.FloorDiv | ast.Mod):
            divide = self._divide_floats if is_float(left) else self._divide_integers
            return divide(left, right)[isinstance(operator, ast.Mod)]
        if isinstance(operator, ast.Div) and not is_float(left):
            left, right = self.converted(left, FLOAT), self.converted(right, FLOAT)
        return getattr(self, _INSTRUCTIONS[type(operator)][is_float(left)])(left, right)

    def _floored(self, quotient: Number, rest: Number, divisor: Number) -> tuple[Number, Number]:
        """From C's division, which rounds towards zero."""
        signs = (self.compared("<", each, constant(0)) for each in (rest, divisor))
        is_over = self.and_(self.truth(rest), self.xor(*signs))
        lower = self.combined(ast.Sub(), quotient, self.converted(is_over, quotient.type))
        return lower, self.select(is_over, self.combined(ast.Add(), rest, divisor), rest)

    def _divide_integers(self, left: Number, right: Number) -> tuple[Number, Number]:
        # The CPU would trap on 0, and on the least integer over -1.
        traps = self.icmp_unsigned("<=", self.add(right, constant(1)), constant(1))
        divisor = self.select(traps, constant(1), right)
        quotient = self.select(traps, self.mul(left, right), self.sdiv(left, divisor))
        return self._floored(quotient, self.srem(left, divisor), divisor)

    def _divide_floats(self, left: Number, right: Number) -> tuple[Number, Number]:
        rest = self.frem(left, right)
        quotient = self.rounded("rint", self.fdiv(self.fsub(left, rest), right))
        quotient, rest = self._floored(self.converted(quotient, left.type), rest, right)
        return self.select(self.truth(right), quotient, self.fdiv(left, right)), rest
