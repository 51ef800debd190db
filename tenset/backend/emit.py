"""A loop nest to a flat TIR function. Unrolling and vectorizing happen here, on our own indices."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import tirx

from tenset.backend.prefetch import prefetches
from tenset.backend.storage import (
    Buffer,
    assign_scratch,
    fill_name,
    flat_value,
    plan_buffers,
    store_offset,
)
from tenset.backend.values import NeedsScalars, Values, as_address, flat_buffer, integer, view
from tenset.errors import ProgramError
from tenset.program.expression import (
    Constant,
    Expression,
    Load,
    Operation,
    all_of,
    apply,
    rewrite,
    walk,
)
from tenset.program.graph import REDUCERS
from tenset.program.index import Index, Variable, flatten, unflatten
from tenset.program.nest import Loop, LoopNest, Statement
from tenset.program.replay import identity_of
from tenset.program.steps import PREFETCH, Annotation
from tenset.runtime.executable import ALIGNMENT

_MAX_STORES = 8192
_MAX_UNROLLED_VECTORS = 8  # a longer vectorized loop stays a loop, over vectors
_SMALL_BYTES = 1024  # LLVM can keep such a buffer in registers only while its address is not taken

Fixed = Mapping[Variable, Index]  # the values of unrolled loops


@dataclass(frozen=True)
class _Work:
    """One store and the loops around it: a statement, or the start of its reduction."""

    statement: Statement
    positions: tuple[int, ...]  # of the statement's loops that it runs
    offset: Index
    value: Expression
    guards: tuple[tuple[Index, int], ...]
    start: "_Work | None" = None  # runs just outside the first reduction loop
    is_start: bool = False


class Emitter:
    def __init__(self, nest: LoopNest, lanes: int) -> None:
        self._nest, self._lanes = nest, lanes
        self.buffers: dict[str, Buffer] = plan_buffers(nest)
        self._work = {
            each.stage.name: self._work_of(each, each.value)
            for each in nest.statements
            if each.value
        }
        self.scratch_bytes = assign_scratch(self.buffers)
        self._values = Values(self.buffers)
        self._is_parallel = False
        self._stores = 0

    def function(self, symbol: str) -> Any:
        """`int32 symbol(void *argument, ..., void *scratch)`"""
        names = [*self._nest.graph.arguments, "scratch"]
        pointers = {name: tirx.Var(f"pointer{n}", "handle") for n, name in enumerate(names)}
        body: list[Any] = []
        for number, (name, buffer) in enumerate(self.buffers.items()):
            if buffer.home != "stack":
                pointer = pointers[name if buffer.home == "argument" else "scratch"]
                address = as_address(pointer) + tirx.const(buffer.scratch_offset, "uint64")
                self._values.tensors[name] = view(
                    f"tensor{number}", buffer.dtype, buffer.size, address, body
                )
        body += self._fills()
        for statement in self._nest.inside(None):
            body += self._statement(statement, {})
        attributes = {"global_symbol": symbol, "tirx.noalias": True}
        return tirx.PrimFunc(
            list(pointers.values()),
            _sequence(body),
            tvm.ir.PrimType("int32"),
            tvm.ir.make_node("ir.DictAttrs", **attributes),
        )

    def _work_of(self, statement: Statement, value: Expression) -> _Work:
        stage, loops = statement.stage, statement.loops
        offset, value = store_offset(statement, self.buffers), flat_value(value, self.buffers)
        work = _Work(statement, tuple(range(len(loops))), offset, value, statement.guards)
        if not stage.reduce_axes:
            return work
        reduced = {part for loop in loops if loop.reduces for part in loop.parts}
        if not offset.variables.isdisjoint(reduced):
            raise ProgramError(f"{statement.name} fuses a reduction's loop with another kind")
        first = next(position for position, loop in enumerate(loops) if loop.reduces)
        start = _Work(
            statement,
            tuple(p for p in range(first, len(loops)) if not loops[p].reduces),
            offset,
            identity_of(stage),
            (),
            is_start=True,
        )
        total = Load(stage.name, (offset,), stage.dtype)
        return replace(work, value=apply(REDUCERS[stage.reducer], total, value), start=start)

    def _fills(self) -> Iterator[Any]:
        fills = {
            node.indices[3]
            for work in self._work.values()
            for node in walk(work.value)
            if isinstance(node, Load) and len(node.indices) == 4
        }
        for fill in sorted((f for f in fills if isinstance(f, Constant)), key=fill_name):
            column = Variable("column", self.buffers[fill_name(fill)].size)
            yield from self._serial(
                [column],
                lambda fill=fill, column=column: [  # type: ignore[misc]
                    self._values.store(fill_name(fill), Index.of(column), fill, None)
                ],
            )

    def _statement(self, statement: Statement, fixed: Fixed) -> list[Any]:
        name, body = statement.stage.name, []
        buffer = self.buffers[name]
        if buffer.home == "stack":
            is_small = buffer.nbytes <= _SMALL_BYTES
            tensor = flat_buffer(
                "local", buffer.dtype, buffer.size + (0 if is_small else ALIGNMENT)
            )
            body.append(tirx.AllocBuffer(tensor))
            if not is_small:  # TVM aligns the stack to 16 bytes only
                mask = tirx.const(ALIGNMENT - 1, "uint64")
                address = (as_address(tensor.data) + mask) & ~mask
                tensor = view("aligned", buffer.dtype, buffer.size, address, body)
            self._values.tensors[name] = tensor
        return body + self._loops(self._work[name], 0, fixed)

    def _loops(self, work: _Work, depth: int, fixed: Fixed) -> list[Any]:
        """Everything from the loop at `depth` inwards, under the guards that are decided by then."""
        loops = [work.statement.loops[position] for position in work.positions[depth:]]
        inner = {part for loop in loops for part in loop.parts}
        ready = [guard for guard in work.guards if guard[0].variables.isdisjoint(inner)]
        work = replace(work, guards=tuple(guard for guard in work.guards if guard not in ready))
        return self._guarded(ready, fixed, lambda: self._level(work, depth, fixed))

    def _guarded(
        self,
        guards: Sequence[tuple[Index, int]],
        fixed: Fixed,
        body: Callable[[], list[Any]],
        otherwise: Callable[[], list[Any]] = list,
    ) -> list[Any]:
        conditions = [apply("lt", index.substitute(fixed), limit) for index, limit in guards]
        if any(isinstance(each, Constant) and not each.value for each in conditions):
            return otherwise()
        tests = [self._values.value(each) for each in conditions if not isinstance(each, Constant)]
        if not tests:
            return body()
        then, other = body(), otherwise()
        return [
            tirx.IfThenElse(tirx.all(*tests), _sequence(then), _sequence(other) if other else None)
        ]

    def _level(self, work: _Work, depth: int, fixed: Fixed) -> list[Any]:
        body = []
        if depth and not work.is_start:
            body += self._attached(work.statement, work.positions[depth - 1], fixed)
        if depth == len(work.positions):
            return body + self._store(work, fixed, None)
        loop = work.statement.loops[work.positions[depth]]
        if work.start and loop.reduces:
            summed = {part for each in work.statement.loops if each.reduces for part in each.parts}
            guards = tuple(guard for guard in work.guards if guard[0].variables.isdisjoint(summed))
            body += self._loops(replace(work.start, guards=guards), 0, fixed)
            work = replace(work, start=None)
        parts = [part for part in loop.parts if part.extent > 1]
        if not parts:
            return body + self._loops(work, depth + 1, fixed)
        if self._is_vector(work, depth):
            return body + self._vectorized(work, loop, fixed)
        if self._unrolled_size(work, depth):
            for count in range(loop.extent):
                values = unflatten(Index(count), (part.extent for part in parts))
                body += self._loops(
                    work, depth + 1, {**fixed, **dict(zip(parts, values, strict=True))}
                )
            return body
        if loop.annotation == Annotation.PARALLEL and not loop.reduces and not self._is_parallel:
            return body + self._parallel(parts, lambda: self._loops(work, depth + 1, fixed))
        return body + self._serial(parts, lambda: self._loops(work, depth + 1, fixed))

    def _attached(self, statement: Statement, position: int, fixed: Fixed) -> list[Any]:
        body = []
        if PREFETCH in statement.loops[position].pragmas:
            for tensor, offset in prefetches(statement, position, self.buffers):
                element = tirx.BufferLoad(
                    self._values.tensors[tensor], [self._values.index(offset.substitute(fixed))]
                )
                body.append(
                    tirx.Evaluate(  # to read, into L2, data
                        tirx.call_intrin("void", "tirx.prefetch", tirx.address_of(element), 0, 2, 1)
                    )
                )
        for inner in self._nest.inside((statement.stage.name, position)):
            body += self._statement(inner, fixed)
        return body

    def _hosts(self, work: _Work, depth: int) -> list[Statement]:
        name = work.statement.stage.name
        return [] if work.is_start else self._nest.inside((name, work.positions[depth]))

    def _is_vector(self, work: _Work, depth: int) -> bool:
        loop, *inner = (work.statement.loops[position] for position in work.positions[depth:])
        return (
            loop.annotation == Annotation.VECTORIZE
            and not loop.reduces
            and not work.start
            and all(each.extent == 1 for each in inner)
            and not any(self._hosts(work, d) for d in range(depth, len(work.positions)))
        )

    def _unrolled_size(self, work: _Work, depth: int) -> int:
        """The stores that the loop at `depth` unrolls to; 0 if it stays a loop."""
        if depth == len(work.positions) or self._is_vector(work, depth):
            return 1
        loop = work.statement.loops[work.positions[depth]]
        if loop.annotation == Annotation.UNROLL:
            return loop.extent * max(self._unrolled_size(work, depth + 1), 1)
        limit = self._unroll_limit(work.statement)
        if loop.extent > 1 and (loop.annotation == Annotation.PARALLEL or loop.extent > limit):
            return 0
        sizes = [
            self._unrolled_size(self._work[inner.stage.name], 0)
            for inner in self._hosts(work, depth)
        ] + [self._unrolled_size(work, depth + 1)]
        size = loop.extent * sum(sizes) if all(sizes) else 0
        return size if loop.extent == 1 or size <= limit else 0

    def _unroll_limit(self, statement: Statement) -> int:
        inherited = (
            self._unroll_limit(self._work[statement.host[0]].statement) if statement.host else 0
        )
        return max(statement.auto_unroll, inherited)

    def _serial(self, parts: Sequence[Variable], body: Callable[[], list[Any]]) -> list[Any]:
        if not parts:
            return body()
        counter = tirx.Var(parts[0].name, "int64")
        self._values.bind(parts[0], counter)
        return [
            tirx.For(
                counter,
                integer(0),
                integer(parts[0].extent),
                tirx.ForKind.SERIAL,
                _sequence(self._serial(parts[1:], body)),
            )
        ]

    def _parallel(self, parts: Sequence[Variable], body: Callable[[], list[Any]]) -> list[Any]:
        job = Variable("job", math.prod(part.extent for part in parts))
        counter, bindings = tirx.Var("job", "int64"), []
        self._values.bind(job, counter)
        positions = unflatten(Index.of(job), (part.extent for part in parts))
        for part, position in zip(parts, positions, strict=True):
            variable = tirx.Var(part.name, "int64")
            bindings.append(tirx.Bind(variable, self._values.index(position)))
            self._values.bind(part, variable)
        self._is_parallel = True
        inside = _sequence(bindings + body())
        self._is_parallel = False
        return [tirx.For(counter, integer(0), integer(job.extent), tirx.ForKind.PARALLEL, inside)]

    def _vectorized(self, work: _Work, loop: Loop, fixed: Fixed) -> list[Any]:
        """Whole registers first, then halves, quarters and so on for the rest."""
        body, done = [], 0
        if loop.extent > _MAX_UNROLLED_VECTORS * self._lanes:
            vector = Variable("vector", loop.extent // self._lanes)
            start, done = Index.of(vector) * self._lanes, vector.extent * self._lanes
            body += self._serial(
                [vector], lambda: self._vector(work, loop, fixed, start, self._lanes)
            )
        while done < loop.extent:
            width = min(self._lanes, 1 << (loop.extent - done).bit_length() - 1)
            body += self._vector(work, loop, fixed, Index(done), width)
            done += width
        return body

    def _vector(self, work: _Work, loop: Loop, fixed: Fixed, start: Index, width: int) -> list[Any]:
        lane = Variable("lane", width)
        positions = unflatten(start + Index.of(lane), (part.extent for part in loop.parts))
        fixed = {**fixed, **dict(zip(loop.parts, positions, strict=True))}

        def one_by_one() -> list[Any]:
            return self._serial(
                [lane],
                lambda: self._guarded(work.guards, fixed, lambda: self._store(work, fixed, None)),
            )

        def at_once() -> list[Any]:
            try:
                return self._store(work, fixed, lane if width > 1 else None)
            except NeedsScalars:
                self._values.take_declarations()
            # Only vectors that straddle a bound, such as the edge of a padding, need scalars.
            value, agreements = _as_first_lane(rewrite(work.value, fixed), lane)
            try:
                vector = self._store(replace(work, value=value), fixed, lane)
            except NeedsScalars:
                self._values.take_declarations()
                return one_by_one()
            agree = self._values.value(all_of(*agreements))
            return [tirx.IfThenElse(agree, _sequence(vector), _sequence(one_by_one()))]

        guards = [(index.substitute(fixed), limit) for index, limit in work.guards]
        if any(index.stride(lane) is None for index, _ in guards):
            return one_by_one()
        return self._guarded(guards, {lane: Index(width - 1)}, at_once, one_by_one)

    def _store(self, work: _Work, fixed: Fixed, lane: Variable | None) -> list[Any]:
        self._stores += 1
        if self._stores > _MAX_STORES:
            raise ProgramError(f"it unrolls to more than {_MAX_STORES} statements")
        value = rewrite(work.value, fixed, _rejoined)
        offset = flatten([work.offset.substitute(fixed)], [1])
        store = self._values.store(work.statement.stage.name, offset, value, lane)
        return [*self._values.take_declarations(), store]


def _as_first_lane(value: Expression, lane: Variable) -> tuple[Expression, list[Expression]]:
    """The value with each bound tested for the first lane only, and when the last lane agrees."""
    agreements = []

    def visit(expression: Expression) -> Expression:
        match expression:
            case Operation("lt" | "le", (Index() as a, Index() as b)) if (a - b).stride(lane):
                first, last = (rewrite(expression, {lane: Index(n)}) for n in (0, lane.extent - 1))
                agreements.append(apply("eq", first, last))
                return first
            case Operation(name, operands) if name != "cast":
                return apply(name, *map(visit, operands))
        return expression

    return visit(value), agreements


def _rejoined(load: Load) -> Load:
    """A fused loop's parts come back as quotients and remainders, which may add up again."""
    offset, *rest = load.indices
    return (
        replace(load, indices=(flatten([offset], [1]), *rest))
        if isinstance(offset, Index)
        else load
    )


def _sequence(statements: list[Any]) -> Any:
    if len(statements) == 1:
        return statements[0]
    return tirx.SeqStmt(statements) if statements else tirx.Evaluate(0)
