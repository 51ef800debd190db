"""Expressions as C++. No name that a user chose reaches the source."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from tenset.errors import ProgramError
from tenset.program.dots import DOTS, EACH_BYTE, Dot
from tenset.program.dtype import FLOAT32, INT32, INT64, DType
from tenset.program.expression import Constant, Expression, Load, Operation
from tenset.program.index import Atom, Index, Variable
from tenset.program.operations import MATH

TYPES: dict[str, str] = {
    **{dtype: f"{dtype}_t" for dtype in DType if dtype.is_integer},
    "float32": "float",
    "float64": "double",
    "int32": "int",
    "int64": "long long",
    "bool": "bool",
}
HALVES = "CUDA kernels have no half-precision types; use float32"
HELPERS = """\
#ifdef __CUDACC__  // and not the stand-in, which runs them on a CPU
#define ASSUME __builtin_assume
#define ENTRY(kernel, threads, meets)
#endif
template <class T> __device__ inline T least(T a, T b) { return a < b || a != a ? a : b; }
template <class T> __device__ inline T most(T a, T b) { return a > b || a != a ? a : b; }
template <class T> __device__ inline T floordiv(T a, T b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
template <class T> __device__ inline T floormod(T a, T b) { return a - floordiv(a, b) * b; }
template <> __device__ inline float floordiv(float a, float b) { return floorf(a / b); }
template <> __device__ inline double floordiv(double a, double b) { return floor(a / b); }
template <class T> __device__ inline T left(T a, T n) {
  return (uint64_t)n < 8 * sizeof a ? (uint64_t)a << n : 0;
}
template <class T> __device__ inline T right(T a, T n) {
  return (uint64_t)n < 8 * sizeof a ? a >> n : -(a < 0);
}
template <class A, class B> __device__ inline int dot(uint32_t a, uint32_t b, bool is_folded) {
  int sum = 0;
  for (int n = 0; n < 32; n += 8) {
    int x = (A)(a >> n), w = (B)(b >> n);
    sum += (is_folded ? x - 128 + (w < 0) : x) * w;
  }
  return sum;
}
template <class T, class S> __device__ inline T whole(S a) {
  const S lowest = -(S)(1ULL << (8 * sizeof(T) - 1));
  return a >= lowest && a < -lowest ? (T)a : (T)lowest;
}
template <int N> struct alignas(4 * N) Floats { float at[N]; };
template <int N> __device__ inline Floats<N> filled(float value) {
  Floats<N> all;
  for (int n = 0; n < N; n++) all.at[n] = value;
  return all;
}
template <class T, class S> __device__ inline T bitcast(S a) {
  union { S from; T to; } both = {a};
  return both.to;
}
"""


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
            case Constant(value, dtype) if dtype.is_float:
                number = np.array(value, dtype).item()
                if math.isfinite(number):
                    return repr(number) + "f" * (dtype == FLOAT32)
                return "NAN" if math.isnan(number) else "-" * (number < 0) + "INFINITY"
            case Constant(value, dtype):
                return (
                    f"({TYPES[dtype]})({int(value) + 1}LL - 1)"
                    if value < 0
                    else f"({TYPES[dtype]}){int(value)}" + "ULL" * (value >= 1 << 63)
                )
            case Load(tensor, (offset, *_)):
                return self._element(tensor, self(offset))
        assert isinstance(expression, Operation)
        if expression.dtype.is_half:
            raise ProgramError(HALVES)
        name, operands, dtype = expression.name, expression.operands, expression.dtype
        if name == "add" and dtype.is_float:  # nothing else is fused; see work.py
            for term, rest in (operands[::-1], operands):
                if isinstance(term, Operation) and term.name == "product":
                    return _function("fma", dtype, *map(self, (*term.operands, rest)))
        if name == "cast" and operands[0].dtype.is_float and dtype in (INT32, INT64):
            return f"whole<{TYPES[dtype]}>({self(operands[0])})"  # a GPU's own saturates
        return WRITERS[name](dtype, *map(self, operands))

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Variable):
            return self.name(atom)
        operand = self(atom.operand)
        if atom.kind in ("//", "%") and atom.operand.range[0] >= 0:
            return f"({operand} {atom.kind[0]} {atom.constant})"
        helper = {"//": "floordiv", "%": "floormod", "min": "least", "max": "most"}[atom.kind]
        return f"{helper}<int>({operand}, {atom.constant})"


def _template(text: str) -> Callable[..., str]:
    """{T} is the result's type, and {f} the suffix of its functions and numbers."""
    return lambda dtype, *parts: text.format(*parts, T=TYPES[dtype], f="f" * (dtype == FLOAT32))


def _function(name: str, dtype: DType, *parts: str) -> str:
    if dtype == FLOAT32:
        return f"{name}f({', '.join(parts)})"
    return f"({TYPES[dtype]}){name}({', '.join(f'(double)({part})' for part in parts)})"


def _infix(symbol: str, dtype: DType, a: str, b: str) -> str:
    if symbol == "%" and dtype.is_float:
        return _function("fmod", dtype, a, b)
    if dtype.is_integer and dtype.bits < 32:  # C computes those as int, and they must wrap
        return f"({TYPES[dtype]})((long long)({a}) {symbol} {b})"
    return f"({a} {symbol} {b})"


def _dot(dot: Dot, dtype: DType, a: str, b: str) -> str:
    types, mask = f"{TYPES[dot.first]}, {TYPES[dot.second]}", dot.first_mask * EACH_BYTE
    return f"dot<{types}>({a} & {mask}u, {b}, {int(dot.is_folded)})"


def _pick(dtype: DType, position: str, *choices: str) -> str:
    tests = (f"{position} <= {number} ? {each} : " for number, each in enumerate(choices[:-1]))
    return f"({''.join(tests)}{choices[-1]})"


_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "lt": "<", "le": "<=", "eq": "==",
    "product": "*", "ne": "!=", "and": "&&", "or": "||",
    "bit_and": "&", "bit_or": "|", "bit_xor": "^",
}  # fmt: skip
WRITERS: dict[str, Callable[..., str]] = {
    **{name: partial(_infix, symbol) for name, symbol in _INFIX.items()},
    **{name: partial(_function, name) for name in (*MATH, "pow")},
    "abs": partial(_function, "fabs"),
    "round": partial(_function, "nearbyint"),
    "nearest": _template("(int)nearbyint({0})"),
    **{name: partial(_dot, dot) for name, dot in DOTS.items()},
    "normal_cdf": _template("(0.5{f} * erfc{f}(-0.7071067811865476{f} * ({0})))"),
    "sigmoid": _template("(1.0{f} / (1.0{f} + exp{f}(-({0}))))"),
    "min": _template("least<{T}>({0}, {1})"),
    "max": _template("most<{T}>({0}, {1})"),
    "floordiv": _template("floordiv<{T}>({0}, {1})"),
    "floormod": _template("floormod<{T}>({0}, {1})"),
    "not": _template("(!{0})"),
    "bit_not": _template("({T})~({0})"),
    "shift_left": _template("left<{T}>({0}, {1})"),
    "shift_right": _template("right<{T}>({0}, {1})"),
    "cast": _template("({T})({0})"),
    "bitcast": _template("bitcast<{T}>({0})"),
    **dict.fromkeys(("select", "if"), _template("({0} ? {1} : {2})")),
    "pick": _pick,
}
