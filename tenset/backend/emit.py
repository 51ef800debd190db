"""A loop nest to a flat TIR function. Unrolling and vectorizing happen here, on our own indices."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tvm
from tvm import tirx

from tenset.backend.allocation import allocated, freed
from tenset.backend.edges import edges_of, is_open_guard
from tenset.backend.long_sums import LongSum, long_sum_of
from tenset.backend.operations import NeedsScalars
from tenset.backend.prefetch import prefetches
from tenset.backend.routines import routine
from tenset.backend.storage import Buffer, assign_scratch, plan_buffers
from tenset.backend.targets import converts_float16
from tenset.backend.values import Values, as_address, integer, sequence, view
from tenset.backend.work import Guard, Work, work_inside
from tenset.errors import ProgramError
from tenset.program.dtype import FLOAT32
from tenset.program.expression import (
    Constant,
    Expression,
    Load,
    Operation,
    all_of,
    apply,
    rewrite,
    unchecked,
    walk,
)
from tenset.program.graph import LONG_SUM
from tenset.program.index import Index, Variable, flatten, unflatten
from tenset.program.machine import machine_of
from tenset.program.nest import Loop, LoopNest
from tenset.program.operations import CONVERSIONS
from tenset.program.size import LARGEST, at_most, is_at_most, is_open, magnitude
from tenset.program.steps import PREFETCH, Annotation
from tenset.program.target import Target

_MAX_STORES = 8192
_MAX_UNROLLED_VECTORS = 8  # a longer vectorized loop stays a loop, over vectors
_READ_INTO_L2 = (0, 2, 1)  # LLVM's arguments: for reading, of middling locality, data

Fixed = Mapping[Variable, Index]  # the values of unrolled loops


class Emitter:
    def __init__(
        self, nest: LoopNest, target: Target, typical: Callable[[int], int] | None = None
    ) -> None:
        """`typical` gives an open size's likely value. Sums that are then short are written as
        such, and `condition` says where that holds."""
        self._typical, self.condition = typical, 1
        self._is_open = any(stage.symbols for stage in nest.graph.stages)
        self._settled: dict[Guard, bool] = {}  # inside a tile's test: whether it shows them to hold
        self._nest, self._machine = nest, machine_of(target, 1)
        self.buffers: dict[str, Buffer] = plan_buffers(nest)
        self._roots = work_inside(nest, None, self.buffers)
        self.scratch_bytes = assign_scratch(self.buffers)
        self._values = Values(self.buffers, converts_float16(target))
        self._is_parallel = False
        self._stores = 0
        self._long_sums: dict[str, LongSum] = {}  # by tensor

    def function(self, symbol: str) -> Any:
        """`int32 symbol(void *argument, ..., void *scratch)`, and last any `int64 *parameters`"""
        names = [*self._nest.graph.arguments, "scratch", *["the parameters"] * self._is_open]
        pointers = {name: tirx.Var(f"pointer{n}", "handle") for n, name in enumerate(names)}
        first, body, parameters = list[Any](), list[Any](), self._values.parameters
        if self._is_open:
            address = as_address(pointers["the parameters"])
            parameters.array = view("parameters", "int64", LARGEST, address, first)
        for number, (name, buffer) in enumerate(self.buffers.items()):
            if buffer.home in ("argument", "scratch"):
                pointer = pointers[name if buffer.home == "argument" else "scratch"]
                address = as_address(pointer) + tirx.Cast(
                    "uint64", parameters.size(buffer.scratch_offset)
                )
                self._values.tensors[name] = view(
                    f"tensor{number}", buffer.dtype, buffer.size, address, body
                )
        fills = [self._fill(name, each.fill) for name, each in self.buffers.items() if each.fill]
        for part in (*fills, *(self._statement(work, {}) for work in self._roots)):
            # LLVM takes a padded row for a tensor of its own, and could read it before it is
            # written. It moves nothing between functions.
            outlined = tirx.AttrStmt(0, "compute_scope", f"{symbol}_{len(body)}", sequence(part))
            body += [outlined] if fills else part
        attributes = {"global_symbol": symbol, "tirx.noalias": True}
        return tirx.PrimFunc(
            list(pointers.values()),
            sequence(first + parameters.bindings + body),
            tvm.ir.PrimType("int32"),
            tvm.ir.make_node("ir.DictAttrs", **attributes),
        )

    def _fill(self, name: str, value: Constant) -> list[Any]:
        column = Variable("column", self.buffers[name].size)
        return self._serial(
            [column], lambda: [self._values.store(name, Index.of(column), value, None)]
        )

    def _statement(self, work: Work, fixed: Fixed) -> list[Any]:
        stage = work.statement.stage
        if stage.routine:
            source = self._nest.graph.inputs[0]
            if stage.producers != (source.name,) or stage is not self._nest.graph.output:
                raise ProgramError(f"{stage.name} is a fixed algorithm, and takes no caches")
            is_parallel = any(loop.annotation == Annotation.PARALLEL for loop in work.loops)
            return [routine(stage, source, self._values, is_parallel)]
        return allocated(work.tensor, self._values) + self._loops(work, 0, fixed)

    def _loops(self, work: Work, depth: int, fixed: Fixed) -> list[Any]:
        """Everything from the loop at `depth` inwards, under the guards known by then."""
        inner = {part for loop in work.loops[depth:] for part in loop.parts}
        ready = [guard for guard in work.guards if guard[0].variables.isdisjoint(inner)]
        work = replace(work, guards=tuple(guard for guard in work.guards if guard not in ready))
        return self._guarded(self._needed(ready), fixed, lambda: self._tile(work, depth, fixed))

    def _needed(self, guards: Sequence[Guard]) -> list[Guard]:
        return [guard for guard in guards if not self._settled.get(guard)]

    def _tile(self, work: Work, depth: int, fixed: Fixed) -> list[Any]:
        """Once whole and once at the edge, if a tile starts here; see edges.py."""
        edges = edges_of(work, depth, self._settled.keys()) if self._is_open else {}

        def written(is_whole: bool) -> list[Any]:
            outer, self._settled = self._settled, self._settled | dict.fromkeys(edges, is_whole)
            body = self._level(work, depth, fixed)
            self._settled = outer
            return body

        tests = list(dict.fromkeys(edges.values()))
        return self._guarded(tests, fixed, partial(written, True), partial(written, False))

    def _is_short(self, terms: int) -> bool:
        if self._typical and is_open(terms) and self._typical(terms) <= LONG_SUM:
            self.condition *= at_most(terms, LONG_SUM)
            return True
        return is_at_most(terms, LONG_SUM)

    def _guarded(
        self,
        guards: Sequence[Guard],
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
            tirx.IfThenElse(tirx.all(*tests), sequence(then), sequence(other) if other else None)
        ]

    def _level(self, work: Work, depth: int, fixed: Fixed) -> list[Any]:
        body: list[Any] = []
        if depth and PREFETCH in work.loops[depth - 1].pragmas:
            body += self._prefetches(work, work.loops[depth - 1], fixed)
        inside = work.inside[depth - 1] if depth else ()
        for inner in inside:
            body += self._statement(inner, fixed)
        long_sum = self._long_sums.get(work.tensor)
        if long_sum and depth and work.loops[depth - 1] is long_sum.loop:
            transfer = partial(self._beside, work, fixed, *long_sum.transfer)
            body += self._guarded([long_sum.is_due], fixed, transfer)
        if work.start and work.loops[depth].reduces:
            body += self._reduction(work, work.start, depth, fixed)
        else:
            body += self._loop(work, depth, fixed)
        return body + [each for inner in inside for each in freed(inner.tensor, self._values)]

    def _reduction(self, work: Work, start: Work, depth: int, fixed: Fixed) -> list[Any]:
        """From its first reduction loop inwards."""
        body, rest = self._beside(work, fixed, start), replace(work, start=None)
        if not (long_sum := long_sum_of(work, self._is_short)):
            return body + self._loop(rest, depth, fixed)
        totals = long_sum.start.tensor
        self.buffers[totals], self._long_sums[work.tensor] = long_sum.totals, long_sum
        body += allocated(totals, self._values) + self._beside(work, fixed, long_sum.start)
        body += self._loop(rest, depth, fixed) + self._beside(work, fixed, long_sum.finish)
        return body + freed(totals, self._values)

    def _beside(self, work: Work, fixed: Fixed, *others: Work) -> list[Any]:
        """Other stores to the elements that a reduction is working on."""
        summed = {part for each in work.loops if each.reduces for part in each.parts}
        guards = tuple(guard for guard in work.guards if guard[0].variables.isdisjoint(summed))
        return [
            statement
            for other in others
            for statement in self._loops(replace(other, guards=guards), 0, fixed)
        ]

    def _loop(self, work: Work, depth: int, fixed: Fixed) -> list[Any]:
        if depth == len(work.loops):
            return self._store(work, fixed, None)
        loop = work.loops[depth]
        parts = [part for part in loop.parts if part.extent != 1]
        if not parts:
            return self._loops(work, depth + 1, fixed)
        if work.is_vector(depth):
            return self._vectorized(work, loop, fixed)
        is_edge = not all(self._settled.values())  # rare enough to be kept small
        if work.unrolled_size(depth) and not (is_edge and loop.reduces):
            body = []
            for count in range(loop.extent):
                values = unflatten(Index(count), (part.extent for part in parts))
                body += self._loops(
                    work, depth + 1, {**fixed, **dict(zip(parts, values, strict=True))}
                )
            return body
        if loop.annotation == Annotation.PARALLEL and not loop.reduces and not self._is_parallel:
            return self._parallel(parts, lambda: self._loops(work, depth + 1, fixed))
        return self._serial(parts, lambda: self._loops(work, depth + 1, fixed))

    def _prefetches(self, work: Work, loop: Loop, fixed: Fixed) -> Iterator[Any]:
        for tensor, offset in prefetches(
            work.statement, loop, self.buffers, self._typical or magnitude
        ):
            position = self._values.index(offset.substitute(fixed))
            address = tirx.address_of(tirx.BufferLoad(self._values.tensors[tensor], [position]))
            yield tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, *_READ_INTO_L2))

    def _serial(self, parts: Sequence[Variable], body: Callable[[], list[Any]]) -> list[Any]:
        if not parts:
            return body()
        counter = tirx.Var(parts[0].name, "int64")
        self._values.bind(parts[0], counter)
        return [
            tirx.For(
                counter,
                integer(0),
                self._values.size(parts[0].extent),
                tirx.ForKind.SERIAL,
                sequence(self._serial(parts[1:], body)),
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
        inside = sequence(bindings + body())
        self._is_parallel = False
        extent = self._values.size(job.extent)
        return [tirx.For(counter, integer(0), extent, tirx.ForKind.PARALLEL, inside)]

    def _vectorized(self, work: Work, loop: Loop, fixed: Fixed) -> list[Any]:
        """Whole registers first, then halves, quarters and so on for the rest.

        LLVM spreads a vector of a wider type over several registers.
        """
        body, done, dtype = [], 0, work.value.dtype
        is_short = dtype.is_integer and dtype.bits < 32
        lanes = self._machine.lanes_of(dtype) if is_short else self._machine.lanes
        work = replace(work, guards=tuple(self._needed(work.guards)))
        if is_open(loop.extent) or loop.extent > _MAX_UNROLLED_VECTORS * lanes:
            vector = Variable("vector", loop.extent // lanes)
            start, done = Index.of(vector) * lanes, vector.extent * lanes
            body += self._serial([vector], lambda: self._vector(work, loop, fixed, start, lanes))
        if is_open(loop.extent):
            return body + self._vector(work, loop, fixed, Index(done), lanes, loop.extent)
        while done < loop.extent:
            width = min(lanes, 1 << (loop.extent - done).bit_length() - 1)
            body += self._vector(work, loop, fixed, Index(done), width)
            done += width
        return body

    def _vector(
        self, work: Work, loop: Loop, fixed: Fixed, start: Index, width: int, end: int | None = None
    ) -> list[Any]:
        """`end` is that of an open loop, if the vector may reach past it."""
        lane = Variable("lane", width)
        if end is not None:
            work = replace(work, guards=(*work.guards, (start + Index.of(lane), end)))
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
            return [tirx.IfThenElse(agree, sequence(vector), sequence(one_by_one()))]

        guards = [(index.substitute(fixed), limit) for index, limit in work.guards]
        if any(index.stride(lane) is None for index, _ in guards):
            return one_by_one()
        edges = [guard for guard in guards if lane in guard[0].variables]
        if edges and all(is_open_guard(each) and each[0].stride(lane) == 1 for each in edges):
            try:
                return self._masked(work, loop, fixed, lane, guards)
            except NeedsScalars:
                self._values.take_declarations()
        if any(not is_at_most(0, index.stride(lane) or 0) for index, _ in guards):
            return one_by_one()
        return self._guarded(guards, {lane: Index(width - 1)}, at_once, one_by_one)

    def _masked(
        self, work: Work, loop: Loop, fixed: Fixed, lane: Variable, guards: Sequence[Guard]
    ) -> list[Any]:
        """A vector at an open edge. It is skipped if none of it is inside, except in a register
        tile, where that test would cost more than the work."""
        edges = [guard for guard in guards if lane in guard[0].variables]
        summed = {part for each in work.loops if each.reduces for part in each.parts}
        is_term = any(
            index.variables & summed and index.variables & set(loop.parts)
            for index, _ in work.guards
        )
        offset = flatten([work.offset.substitute(fixed)], [1])
        is_tile = self.buffers[work.tensor].home == "stack" and self._values.holds(
            work.tensor, offset
        )

        def store() -> list[Any]:
            value = rewrite(work.value, fixed, _rejoined)
            stored = self._values.store_some(work.tensor, offset, value, lane, edges, is_term)
            return [*self._values.take_declarations(), stored]

        def clear() -> list[Any]:  # what is left on the stack may be slow to compute with
            is_read = is_tile and not summed and work.value.dtype == FLOAT32
            return [self._values.store(work.tensor, offset, Constant(0), lane)] if is_read else []

        if (
            is_tile
            and work.statement.stage.reduce_axes
            and not is_term
            and _is_steady(work.value, loop)
        ):
            return self._guarded([each for each in guards if each not in edges], {}, store)
        return self._guarded(guards, {lane: Index()}, store, clear)

    def _store(self, work: Work, fixed: Fixed, lane: Variable | None) -> list[Any]:
        self._stores += 1
        if self._stores > _MAX_STORES:
            raise ProgramError(f"it unrolls to more than {_MAX_STORES} statements")
        value = rewrite(work.value, fixed, _rejoined)
        offset = flatten([work.offset.substitute(fixed)], [1])
        store = self._values.store(work.tensor, offset, value, lane)
        return [*self._values.take_declarations(), store]


def _is_steady(value: Expression, loop: Loop) -> bool:
    """Whether each load that moves along the loop does so in every vector, and so is masked."""
    indices = (node for node in walk(value) if isinstance(node, Index))
    return all(index.stride(part) is not None for index in indices for part in loop.parts)


def _as_first_lane(value: Expression, lane: Variable) -> tuple[Expression, list[Expression]]:
    """The value with each bound tested for the first lane only, and when the last lane agrees."""
    agreements = []

    def visit(expression: Expression) -> Expression:
        match expression:
            case Operation("lt" | "le", (Index() as a, Index() as b)) if (a - b).stride(lane):
                first, last = (rewrite(expression, {lane: Index(n)}) for n in (0, lane.extent - 1))
                agreements.append(apply("eq", first, last))
                return first
            case Operation(name, operands) if name not in CONVERSIONS:
                return unchecked(name, *map(visit, operands))
        return expression

    return visit(value), agreements


def _rejoined(load: Load) -> Load:
    """A fused loop's parts come back as quotients and remainders, which may add up again."""
    offset, *rest = load.indices
    if not isinstance(offset, Index):
        return load
    return replace(load, indices=(flatten([offset], [1]), *rest))
