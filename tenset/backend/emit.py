"""A loop nest to a flat TIR function. We unroll and vectorize it ourselves, on our own indices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import tvm
from tvm import tirx

from tenset.backend.across import across_lanes
from tenset.backend.allocation import allocated, freed
from tenset.backend.attention.kernel import running_softmax
from tenset.backend.edges import edges_of, is_open_guard, row_ends
from tenset.backend.flow import Fixed, Flow, in_turns
from tenset.backend.long_sums import LongSum, long_sum_of
from tenset.backend.prefetch import prefetches
from tenset.backend.routines import routine
from tenset.backend.storage import Buffer, assign_scratch, plan_buffers
from tenset.backend.targets import converts_float16, required_features
from tenset.backend.values import Values, as_address, sequence, view
from tenset.backend.vectors import vectorized
from tenset.backend.work import Guard, Work, work_inside
from tenset.errors import ProgramError
from tenset.program.expression import (
    Constant,
)
from tenset.program.index import Index, Variable, unflatten
from tenset.program.machine import machine_of
from tenset.program.nest import Loop, LoopNest
from tenset.program.size import LARGEST, at_most, ceil_divide, is_at_most, is_open, magnitude
from tenset.program.steps import PREFETCH, RUNNING_SOFTMAX, Annotation
from tenset.program.target import Target


class Emitter:
    def __init__(
        self, nest: LoopNest, target: Target, typical: Callable[[int], int] | None = None
    ) -> None:
        """`typical` gives an open size's likely value. Sums that are then short are written as
        such, and `condition` says where that holds."""
        self._typical, self.condition = typical, 1
        self.is_open = any(stage.symbols for stage in nest.graph.stages)
        self._settled: dict[Guard, bool] = {}  # inside a tile's test: whether it shows them to hold
        self._nest, self._machine = nest, machine_of(target, 1)
        self.buffers: dict[str, Buffer] = plan_buffers(nest)
        self._roots = work_inside(nest, None, self.buffers)
        self.scratch_bytes = assign_scratch(self.buffers)
        self._values = Values(self.buffers, converts_float16(target), required_features(target))
        self._flow = Flow(self._values)
        self._long_sums: dict[str, LongSum] = {}  # by tensor

    def function(self, symbol: str) -> Any:
        """`int32 symbol(void *argument, ..., void *scratch)`, and last any `int64 *parameters`"""
        names = [*self._nest.graph.arguments, "scratch", *["the parameters"] * self.is_open]
        pointers = {name: tirx.Var(f"pointer{n}", "handle") for n, name in enumerate(names)}
        first, body, parameters = list[Any](), list[Any](), self._values.parameters
        if self.is_open:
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

        def store() -> list[Any]:
            stored = self._values.store(name, Index.of(column), value, None)
            return [*self._values.take_declarations(), stored]

        return self._flow.serial([column], store)

    def _statement(self, work: Work, fixed: Fixed) -> list[Any]:
        stage = work.statement.stage
        if work.loops and RUNNING_SOFTMAX in (pragmas := work.loops[0].pragmas):
            graph = self._nest.graph
            return running_softmax(graph, pragmas, self._flow, self._machine, self.buffers)
        if stage.routine:
            source = self._nest.graph.inputs[0]
            if stage.producers != (source.name,) or stage is not self._nest.graph.output:
                raise ProgramError(f"{stage.name} is a fixed algorithm, and takes no caches")
            is_parallel = any(loop.annotation == Annotation.PARALLEL for loop in work.loops)
            return [routine(stage, source, self._values, is_parallel)]
        is_partial = any(map(is_open_guard, self._needed(work.guards)))
        memory = allocated(work.tensor, self._values, is_partial)
        loops = self._loops(work, 0, fixed)
        if work.statement.parent and self.buffers[work.tensor].is_padded:
            # As in `function`: or LLVM could read its padded rows before they are written.
            loops = [tirx.AttrStmt(0, "compute_scope", "band", sequence(loops))]
        return memory + loops

    def _loops(self, work: Work, depth: int, fixed: Fixed) -> list[Any]:
        """Everything from the loop at `depth` inwards, under the guards known by then."""
        inner = {part for loop in work.loops[depth:] for part in loop.parts}
        ready = [guard for guard in work.guards if guard[0].variables.isdisjoint(inner)]
        work = replace(work, guards=tuple(guard for guard in work.guards if guard not in ready))
        return self._flow.guarded(
            self._needed(ready), fixed, lambda: self._tile(work, depth, fixed)
        )

    def _needed(self, guards: Sequence[Guard]) -> list[Guard]:
        return [guard for guard in guards if not self._settled.get(guard)]

    def _tile(self, work: Work, depth: int, fixed: Fixed) -> list[Any]:
        """Once whole and once at the edge, if a tile starts here; see edges.py."""
        edges = edges_of(work, depth, self._settled.keys()) if self.is_open else {}

        def written(is_whole: bool) -> list[Any]:
            outer, self._settled = self._settled, self._settled | dict.fromkeys(edges, is_whole)
            body = self._level(work, depth, fixed)
            self._settled = outer
            return body

        tests = list(dict.fromkeys(edges.values()))
        return self._flow.guarded(tests, fixed, partial(written, True), partial(written, False))

    def _stays_within(self, terms: int, limit: int) -> bool:
        if self._typical and is_open(terms) and self._typical(terms) <= limit:
            self.condition *= at_most(terms, limit)
            return True
        return is_at_most(terms, limit)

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
            body += self._flow.guarded([long_sum.is_due], fixed, transfer)
        if work.start and work.loops[depth].reduces:
            body += self._reduction(work, work.start, depth, fixed)
        else:
            body += self._loop(work, depth, fixed)
        return body + [each for inner in inside for each in freed(inner.tensor, self._values)]

    def _reduction(self, work: Work, start: Work, depth: int, fixed: Fixed) -> list[Any]:
        """From its first reduction loop inwards."""
        if whole := across_lanes(self._flow, work, depth, fixed, self._machine.lanes):
            return whole
        body, rest = self._beside(work, fixed, start), replace(work, start=None)
        if not (long_sum := long_sum_of(work, self._stays_within)):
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
            return self._flow.store(work, fixed, None)
        if not self._flow.is_parallel and (jobs := work.jobs(depth)):
            return self._flow.shared(jobs, partial(self._loop, work, depth, fixed))
        loop = work.loops[depth]
        parts = [part for part in loop.parts if part.extent != 1]
        if not parts:
            return self._loops(work, depth + 1, fixed)
        if work.is_vector(depth):
            work = replace(work, guards=tuple(self._needed(work.guards)))
            return vectorized(self._flow, self._machine, work, loop, fixed)
        is_edge = not all(self._settled.values())  # rare enough to be kept small
        if work.unrolled_size(depth) and not (is_edge and loop.reduces and not work.unpacks):
            return self._unrolled(work, depth, fixed, parts)
        return self._flow.serial(parts, lambda: self._loops(work, depth + 1, fixed))

    def _unrolled(
        self, work: Work, depth: int, fixed: Fixed, parts: Sequence[Variable]
    ) -> list[Any]:
        loop, extents = work.loops[depth], [part.extent for part in parts]
        places = [
            {**fixed, **dict(zip(parts, unflatten(Index(count), extents), strict=True))}
            for count in range(loop.extent)
        ]
        copies = [self._loops(work, depth + 1, place) for place in places]
        is_of_rows = not loop.reduces and depth == len(work.loops) - 2
        if is_of_rows and work.is_chained:
            return in_turns(copies, ceil_divide(work.loops[-1].extent, self._machine.lanes))
        if not (is_of_rows and work.unpacks):
            return [*chain(*copies)]
        ends = row_ends(self._needed(work.guards), loop, work.loops[-1])
        # Each row inside the test of the one before, so that it finds the weights unpacked.
        body: list[Any] = []
        for place, copy in zip(places[::-1], copies[::-1], strict=True):
            body = self._flow.guarded(ends, place, partial(list, copy + body))
        return body

    def _prefetches(self, work: Work, loop: Loop, fixed: Fixed) -> Iterator[Any]:
        for tensor, offset in prefetches(
            work.statement, loop, self.buffers, self._typical or magnitude
        ):
            yield self._values.prefetch(tensor, offset.substitute(fixed))
