"""Open sizes as TIR. Each is worked out once, from a kernel's parameters, before any loop."""

from functools import reduce
from typing import Any

from tvm import tirx

from tenset.program.size import Atom, Size, Symbol


def integer(value: int) -> Any:
    return tirx.IntImm("int64", value)


class Parameters:
    def __init__(self) -> None:
        self.array: Any = None  # the buffer that has them
        self.bindings: list[Any] = []  # that must run first
        self._bound: dict[Atom | Size, Any] = {}

    def size(self, size: int) -> Any:
        if not isinstance(size, Size):
            return integer(size)
        if size not in self._bound:
            terms = (
                reduce(tirx.Mul, map(self._atom, atoms), integer(f)) for atoms, f in size.terms
            )
            self._bind(size, reduce(tirx.Add, terms))
        return self._bound[size]

    def _bind(self, key: Atom | Size, value: Any) -> None:
        self._bound[key] = tirx.Var("size", "int64")
        self.bindings.append(tirx.Bind(self._bound[key], value))

    def _atom(self, atom: Atom) -> Any:
        if atom not in self._bound:
            self._bind(atom, self._value(atom))
        return self._bound[atom]

    def _value(self, atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return tirx.BufferLoad(self.array, [integer(atom.number)])
        first, *others = map(self.size, atom.operands)
        match atom.kind:
            case "//":
                return tirx.FloorDiv(first, tirx.Max(others[0], integer(1)))
            case "min" | "max":
                return reduce(tirx.Min if atom.kind == "min" else tirx.Max, others, first)
            case "negative" | "zero":
                test = tirx.LT if atom.kind == "negative" else tirx.EQ
                return tirx.Cast("int64", test(first, integer(0)))
        return reduce(lambda a, b: tirx.Select(tirx.EQ(a, integer(1)), b, a), others, first)
