"""Expressions to TIR, as scalars or as vectors."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from tvm import tirx

from tenset.backend.halves import conversions
from tenset.backend.operations import EMITTERS, NeedsScalars, Use, held_as, is_hidden, is_vector
from tenset.backend.parameters import Parameters, integer
from tenset.backend.shuffles import pattern_of, shuffled
from tenset.backend.storage import Buffer, fill_name
from tenset.backend.vector_math import convert, like
from tenset.program.dtype import BOOL, INT64
from tenset.program.expression import (
    Constant,
    Expression,
    Load,
    Operation,
    dots_added,
    ordered_operands,
    unchecked,
    variables,
)
from tenset.program.index import Atom, Index, Variable, is_within
from tenset.program.size import LARGEST, greatest, is_at_most, is_open

_READ_INTO_L2 = (0, 2, 1)  # LLVM's arguments: for reading, of middling locality, data


def sequence(statements: list[Any]) -> Any:
    if len(statements) == 1:
        return statements[0]
    return tirx.SeqStmt(statements) if statements else tirx.Evaluate(0)


def flat_buffer(name: str, dtype: str, size: int) -> Any:
    stored = "int8" if dtype == BOOL else held_as(dtype)
    return tirx.decl_buffer(
        (integer(LARGEST if is_open(size) else size),), stored, name, layout=None
    )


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

    def __init__(
        self, buffers: Mapping[str, Buffer], has_float16: bool, features: Collection[str]
    ) -> None:
        self._features = features
        self.buffers, self._halves = buffers, conversions(has_float16)
        self.tensors: dict[str, Any] = {}
        self.counters: dict[Variable, Any] = {}  # from the outermost loop inwards
        self.declarations: list[Any] = []  # what the statement in hand needs before it
        self.parameters = Parameters()
        self.size = self.parameters.size
        self._mask: Any = None  # the lanes that are inside their tensors, if some may not be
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
                return convert(loaded, "bool") if dtype == "bool" else loaded
            return tirx.BufferStore(
                buffer, convert(value, "int8") if dtype == "bool" else value, at
            )

        return access

    def index(self, index: Index, lane: Variable | None = None) -> Any:
        """An int64; a vector of them if it depends on `lane`.

        With 4 lanes, `64*i + 2*lane + 1` is the ramp 64*i + 1, +2, +4, +6, and one address serves
        it. `lane // 2` has no stride, so it is computed in each lane: 0, 0, 1, 1.
        """
        if lane is None or lane not in index.variables:
            if not index.terms:
                return self.size(index.constant)
            if index.terms not in self._sums:
                self._sums[index.terms] = self._sum(index)
            total = self._sums[index.terms]
            return tirx.Add(total, self.size(index.constant)) if index.constant else total
        if (stride := index.stride(lane)) is not None:
            start = self.index(index.substitute({lane: Index()}))
            return tirx.Ramp(start, self.size(stride), lane.extent)
        total = _spread(self.size(index.constant), lane)
        for atom, factor in index.terms:
            total += _spread(self._atom(atom, lane), lane) * _spread(self.size(factor), lane)
        return total

    def _sum(self, index: Index) -> Any:
        """Outer loops' terms first, so that LLVM can hoist the partial sums.

        In loops i, j, k, the index `k + 64*i + 8*j` is `(64*i + 8*j) + k`: one addition inside k.
        """
        depth = {variable: number for number, variable in enumerate(self.counters)}
        total = None
        for atom, factor in sorted(
            index.terms,
            key=lambda term: max(depth[variable] for variable in Index.of(term[0]).variables),
        ):
            term = self._atom(atom, None)
            term = term if factor == 1 else tirx.Mul(term, self.size(factor))
            total = term if total is None else tirx.Add(total, term)
        return total

    def _atom(self, atom: Atom, lane: Variable | None) -> Any:
        if isinstance(atom, Variable):
            return self.index(Index.of(atom), lane) if atom == lane else self.counters[atom]
        is_extreme = atom.kind in ("min", "max")
        operand = self.index(atom.operand, lane)
        constant = self.size(atom.constant if is_extreme else greatest(atom.constant, 1))
        if lane and lane in atom.operand.variables:
            constant = _spread(constant, lane)
        if is_extreme:
            return (tirx.Min if atom.kind == "min" else tirx.Max)(operand, constant)
        if not is_at_most(0, atom.operand.range[0]):
            return (tirx.FloorDiv if atom.kind == "//" else tirx.FloorMod)(operand, constant)
        unsigned = (tirx.Div if atom.kind == "//" else tirx.Mod)(
            convert(operand, "uint64"), convert(constant, "uint64")
        )
        return convert(unsigned, "int64")

    def value(self, expression: Expression, lane: Variable | None = None) -> Any:
        """A vector if it depends on `lane`, else a scalar."""
        match expression:
            case Index():
                return convert(self.index(expression, lane), "int32")
            case Constant(number, dtype):
                constant = tirx.const(np.array(number, dtype).item(), str(dtype))
                return self.keep(constant) if is_hidden(dtype) else constant
            case Load():
                return self._load(expression, lane)
        return self._operation(expression, lane)

    def _offset(self, offset: Expression, lane: Variable | None) -> Any:
        """A gathered row is contiguous: `table[ids[i], lane]` is a ramp from `ids[i] * width`."""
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
        """A load has one index, its offset, or the four of a padded row (see `flat_value`).

        `if(0 <= h - 1, x[h - 1, c], 0)` on rows of 16 is `x[16*h - 16, c, 0 <= h - 1, 0]`. Its row
        starts at `x + 16*h - 16` if the test holds, and else at 16 zeros; `c` indexes either.
        """
        tensor, buffer = self.tensors[load.tensor], self.buffers[load.tensor]
        match load.indices:
            case (_, _, Constant(0), fill):
                return self.value(fill)
            case (row, column, Constant(), _):
                return self._read(tensor, buffer.size, unchecked("add", row, column), lane)
            case (row, column, inside, Constant() as fill):
                if lane and lane in variables(row) | variables(inside):
                    raise NeedsScalars
                key = load.tensor, row, inside, fill
                if key not in self._rows:
                    start = as_address(tensor.data) + convert(
                        self._offset(row, None) * load.dtype.itemsize, "uint64"
                    )
                    filled = as_address(self.tensors[fill_name(fill)].data)
                    self._rows[key] = view(
                        "row",
                        load.dtype,
                        buffer.shape[-1],
                        tirx.Select(self.value(inside), start, filled),
                        self.declarations,
                    )
                return self._read(self._rows[key], buffer.shape[-1], column, lane)
        offset = load.indices[0]
        loaded = self._read(tensor, buffer.size, offset, lane, self.holds(load.tensor, offset))
        return convert(loaded, "bool") if load.dtype == BOOL else loaded

    def holds(self, name: str, offset: Expression) -> bool:
        """Whether all lanes are inside the tensor's memory, whatever the mask says."""
        buffer = self.buffers[name]
        return bool(buffer.packing) or (
            buffer.is_fixed and isinstance(offset, Index) and is_within(offset, buffer.size)
        )

    def _read(
        self, tensor: Any, size: int, at: Expression, lane: Variable | None, is_safe: bool = False
    ) -> Any:
        """Lanes outside the mask get 0, or else the tensor's first element."""

        def stretch(first: Index, count: int) -> Any:
            start = self.index(first)
            ramp = tirx.Ramp(start, integer(1), count) if count > 1 else start
            return tirx.BufferLoad(tensor, [ramp])

        is_whole = self._mask is None or is_safe
        if is_whole and lane and (pattern := pattern_of(at, lane)):
            return shuffled(pattern, size, stretch)
        offset = self._offset(at, lane)
        if is_whole or not is_vector(offset):
            return tirx.BufferLoad(tensor, [offset])
        if not _is_contiguous(offset):
            return tirx.BufferLoad(tensor, [tirx.Select(self._mask, offset, like(offset, 0))])
        zeros = like(offset, 0, str(tensor.dtype))
        start = tirx.address_of(tirx.BufferLoad(tensor, [offset.base]))
        return tirx.call_llvm_intrin(zeros.ty, "llvm.masked.load", start, self._mask, zeros)

    def _operation(self, operation: Operation, lane: Variable | None) -> Any:
        name, operands = operation.name, operation.operands
        match name, operands:
            case "pick", (position, *choices):
                chain = choices[-1]
                for number in reversed(range(len(choices) - 1)):
                    chain = unchecked(
                        "select", unchecked("le", position, number), choices[number], chain
                    )
                return self.value(chain, lane)
            case "lt" | "le", (Index() as a, Index() as b) if lane:
                # All lanes agree where the bound is a multiple of their number: with 8 of them,
                # `8*i + lane < 24` is `(8*i + lane - 24) // 8 < 0`, which is `i - 3 < 0`.
                coarse = (a - b - (name == "le")) // lane.extent
                if lane not in coarse.variables:
                    return tirx.LT(self.index(coarse), integer(0))
            case "cast", (Index() as index,) if index.sizes and operation.dtype == INT64:
                return self.index(index, lane)  # a size may be past an int32
            case "if", (condition, *sides):
                return self._one_side(self.value(condition, lane), sides, lane)
        total, dots = dots_added(operation)
        if dots:  # their instructions add as well
            words = (word for dot in dots for word in dot.operands)
            operation, operands = dots[0], (*([total] if total else []), *words)
        else:
            operands = ordered_operands(operation)
        parts = [self.value(operand, lane) for operand in operands]
        if lane and any(map(is_vector, parts)):
            parts = [_spread(part, lane) for part in parts]
        return self.emitted(operation, parts)

    def emitted(self, operation: Operation, parts: Sequence[Any]) -> Any:
        """The operation on TIR values, which stand for its operands."""
        operands = ordered_operands(operation)
        use = Use(operation.dtype, operands, self.keep, self._halves, self._features)
        return EMITTERS[operation.name](use, *parts)

    def _one_side(self, condition: Any, sides: Sequence[Expression], lane: Variable | None) -> Any:
        """What a side declares runs only with it, as it may read past the end of a tensor."""
        if is_vector(condition):
            raise NeedsScalars
        outer, rows, values, blocks = self.declarations, self._rows, [], []
        for side in sides:
            self.declarations, self._rows = [], dict(rows)
            values.append(self.value(side, lane))
            blocks.append(self.declarations)
        self.declarations, self._rows = outer, rows
        if lane and any(map(is_vector, values)):
            values = [_spread(value, lane) for value in values]
        if not any(blocks):
            return tirx.if_then_else(condition, *values)
        result = self._temporary(values[0])
        branches = ([*block, result(value)] for block, value in zip(blocks, values, strict=True))
        outer.append(tirx.IfThenElse(condition, *map(sequence, branches)))
        return result()

    def prefetch(self, tensor: str, offset: Index) -> Any:
        address = tirx.address_of(tirx.BufferLoad(self.tensors[tensor], [self.index(offset)]))
        return tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, *_READ_INTO_L2))

    def store(self, tensor: str, offset: Index, value: Expression, lane: Variable | None) -> Any:
        stored = self.value(value, lane)
        if self.buffers[tensor].dtype == BOOL:
            stored = convert(stored, "int8")
        return tirx.BufferStore(
            self.tensors[tensor],
            _spread(stored, lane) if lane else stored,
            [self.index(offset, lane)],
        )

    def store_some(
        self,
        tensor: str,
        offset: Index,
        value: Expression,
        lane: Variable,
        guards: Sequence[tuple[Index, int]],
        is_term: bool,
    ) -> Any:
        """Only the lanes in which the guards hold; their indices must rise by 1 from lane to lane.

        A tile of a fixed size stays in registers by taking all lanes, and those past the edge are
        never used. But where the lanes are terms of one sum, they keep what they had.
        """
        if offset.stride(lane) != 1:
            raise NeedsScalars
        room = (self.index(limit - index.substitute({lane: Index()})) for index, limit in guards)
        lanes = tirx.Ramp(tirx.IntImm("int32", 0), tirx.IntImm("int32", 1), lane.extent)
        self._mask = mask = tirx.LT(lanes, _spread(convert(reduce(tirx.Min, room), "int32"), lane))
        try:
            whole = self.store(tensor, offset, value, lane)
        finally:
            self._mask = None
        target, stored, (ramp,) = self.tensors[tensor], whole.value, whole.indices
        if self.buffers[tensor].home == "stack" and self.holds(tensor, offset):
            kept = tirx.Select(mask, stored, tirx.BufferLoad(target, [ramp]))
            return tirx.BufferStore(target, kept, [ramp]) if is_term else whole
        start = tirx.address_of(tirx.BufferLoad(target, [ramp.base]))
        return tirx.Evaluate(
            tirx.call_llvm_intrin("void", "llvm.masked.store", stored, start, mask)
        )


def _is_contiguous(offset: Any) -> bool:
    return isinstance(offset, tirx.Ramp) and getattr(offset.stride, "value", None) == 1


def _spread(value: Any, lane: Variable) -> Any:
    return value if is_vector(value) else tirx.Broadcast(value, lane.extent)
