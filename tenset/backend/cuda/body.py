"""The body of one kernel.

Every thread runs every loop, so that all meet at each barrier, and a store alone is guarded.
Virtual threads move innermost: they share each fetch into shared memory.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tenset.backend.cuda.joins import join_lines
from tenset.backend.cuda.launch import BLOCK, GRID, Launch, reduction_threads, virtual_threads
from tenset.backend.cuda.lines import BARRIER, Lines, block, loop
from tenset.backend.cuda.text import TYPES, Printer
from tenset.backend.cuda.vectors import first_lane, is_vector, lane_of, vector_loads, with_lanes
from tenset.backend.storage import Buffer
from tenset.backend.work import Work
from tenset.program.dtype import FLOAT32
from tenset.program.expression import TRUE, Load, Operation, apply, loads
from tenset.program.graph import REDUCERS
from tenset.program.index import Index, Variable, flatten, unflatten
from tenset.program.nest import Loop
from tenset.program.steps import BINDINGS, PREFETCH, Annotation, Scope

_OWN = "\0"  # starts the name of an array of a thread's that is no stage
_TEXT = "\1"  # and here the rest of the name is the whole element
_PARTIAL = f"{_OWN}partial"


def is_unrolled(work: Work, depth: int) -> bool:
    return work.loops[depth].annotation == Annotation.VECTORIZE or bool(work.unrolled_size(depth))


def is_fetched_ahead(launch: Launch, work: Work, depth: int) -> bool:
    """Whether that loop's stages pass through registers, a turn before they are needed."""
    each, fetches = work.loops[depth], work.inside[depth]
    is_plain = each.annotation == Annotation.NONE and len(each.parts) == 1 and each.extent > 1
    return (
        PREFETCH in each.pragmas
        and is_plain
        and bool(fetches)
        and all(
            launch.scope(fetch.statement) == Scope.SHARED
            and not (fetch.start or any(fetch.inside))
            and launch.statements.keys().isdisjoint(load.tensor for load in loads(fetch.value))
            for fetch in fetches
        )
    )


def read_ahead(launch: Launch, work: Work) -> Iterator[str]:
    """The tensors that are fetched so."""
    for depth, inside in enumerate(work.inside):
        for each in inside:
            if is_fetched_ahead(launch, work, depth):
                yield from (load.tensor for load in loads(each.value))
            yield from read_ahead(launch, each)


def own_parts(work: Work) -> list[Variable]:
    """Those that one thread goes through."""
    serial = (each for each in work.loops if each.annotation not in (*GRID, *BLOCK))
    return [part for each in serial for part in each.parts if part.extent > 1]


def _place(parts: Sequence[Variable]) -> Index:
    return flatten(map(Index.of, parts), (part.extent for part in parts))


class Body:
    def __init__(
        self, launch: Launch, buffers: Mapping[str, Buffer], names: Mapping[str, str]
    ) -> None:
        """`names` are those of all tensors in the source."""
        self._launch, self._buffers, self._names = launch, buffers, names
        self._print = Printer(self._element)
        self._virtual: Sequence[Variable] = ()  # the threads of the store in hand

    def lines(self, root: Work) -> Lines:
        return [*self._declarations(), *self._loops(root, 0)]

    def _declarations(self) -> Iterator[str]:
        launch = self._launch
        for name, each in launch.statements.items():
            kind, scope = TYPES[each.stage.dtype], launch.scope(each)
            if scope != Scope.GLOBAL:
                array = f"{kind} {self._names[name]}[{launch.elements(each, self._buffers[name])}];"
                yield "__shared__ __align__(16) " * (scope == Scope.SHARED) + array
            if reduction_threads(each):
                size = launch.threads * launch.joined_at_once(each)
                yield f"__shared__ {kind} {self._names[name]}_parts[{size}];"

    def _element(self, tensor: str, offset: str) -> str:
        if tensor.startswith((_OWN, _TEXT)):
            return tensor[1:] + f"[{offset}]" * tensor.startswith(_OWN)
        statement = self._launch.statements.get(tensor)
        if statement and (copies := self._launch.copies(statement)):
            # A shared stage is outside all virtual threads, and reads what is the same for each.
            at = [Index.of(part) if part in self._virtual else Index() for part in copies]
            copy = flatten(at, (part.extent for part in copies)) * self._buffers[tensor].size
            offset = f"{self._print(copy)} + {offset}"
        return f"{self._names[tensor]}[{offset}]"

    def _inside(self, works: Sequence[Work]) -> Lines:
        """A barrier goes before a shared stage, for its last readers, and after it."""
        lines: Lines = []
        unseen: set[str] = set()  # written since the last barrier
        for work in works:
            is_shared = self._launch.scope(work.statement) == Scope.SHARED
            is_apart = not any(work.inside) and unseen.isdisjoint(
                each.tensor for each in loads(work.value)
            )
            if (is_shared or unseen) and not (is_shared and unseen and is_apart):
                lines.append(BARRIER)
                unseen.clear()
            lines += block("", self._loops(work, 0))
            unseen |= {work.tensor} if is_shared else set()
        return lines + [BARRIER] * bool(unseen)

    def _loops(self, work: Work, depth: int) -> Lines:
        if depth == len(work.loops):
            return self._store(work)
        own, lines = work.loops[depth], []
        if work.start and own.reduces:
            summed = {part for each in work.loops if each.reduces for part in each.parts}
            guards = tuple(guard for guard in work.guards if guard[0].variables.isdisjoint(summed))
            start, work = replace(work.start, guards=guards), replace(work, start=None)
            if reduction_threads(work.statement):
                return self._across_threads(work, depth, start)
            lines = block("", self._loops(start, 0))
        if (lane := lane_of(work)) in own.parts:
            return lines + self._store(work, lane)
        if is_fetched_ahead(self._launch, work, depth):
            return lines + self._fetching_ahead(work, depth)
        body = self._inside(work.inside[depth]) + self._loops(work, depth + 1)
        if own.annotation in (*GRID, *BLOCK):
            return lines + block("", [*self._bound(own), *body])
        if own.annotation == Annotation.VTHREAD:
            return lines + body
        return lines + self._serial(own.parts, body, is_unrolled(work, depth))

    def _serial(self, parts: Sequence[Variable], body: Lines, unrolls: bool) -> Lines:
        for part in reversed([each for each in parts if each.extent > 1]):
            body = loop(self._print.name(part), part.extent, body, unrolls)
        return body

    def _fetching_ahead(self, work: Work, depth: int) -> Lines:
        """The next turn's loads are on their way while this turn computes. They come before the
        barrier, or nvcc would move them below the arithmetic."""
        (part,), arrays, fetches, stores = work.loops[depth].parts, [], [], []
        for each in work.inside[depth]:
            name, parts = f"{self._names[each.tensor]}_ahead", own_parts(each)
            dtype = each.statement.stage.dtype
            arrays.append(f"{TYPES[dtype]} {name}[{math.prod(x.extent for x in parts)}];")
            fetches += block(
                "", self._loops(replace(each, tensor=_OWN + name, offset=_place(parts)), 0)
            )
            stores.append(replace(each, value=Load(_OWN + name, (_place(parts),), dtype)))

        def at(turn: str, body: Lines, head: str = "") -> Lines:
            return block(head, [f"const int {self._print.name(part)} = {turn};", *body])

        *staging, barrier = self._inside(stores)
        turn = [
            *at("turn", staging),
            *at("turn + 1", fetches, f"if (turn + 1 < {part.extent})"),
            barrier,
            *at("turn", self._loops(work, depth + 1)),
        ]
        turns = ["#pragma unroll 1", *loop("turn", part.extent, turn, unrolls=False)]
        return block("", [*arrays, *at("0", fetches), *turns])

    def _bound(self, own: Loop) -> Iterator[str]:
        """A thread past the loop's end repeats the last iteration, and stores nothing shared."""
        position, thread = f"(int){BINDINGS[own.annotation]}", Variable(str(own.parts), own.extent)
        if own.extent < self._launch.sizes[own.annotation]:
            position = f"least({position}, {own.extent - 1})"
        if own.extent > 1:
            yield f"const int {self._print.name(thread)} = {position};"
            yield f"ASSUME({self._print.name(thread)} < {own.extent});"
        values = unflatten(Index.of(thread), (part.extent for part in own.parts))
        for part, value in zip(own.parts, values, strict=True):
            if part.extent > 1:
                yield f"const int {self._print.name(part)} = {self._print(value)};"

    def _writers(self, work: Work) -> Iterator[str]:
        """Tests that leave one thread for each element that threads share."""
        statement, is_partial = work.statement, work.tensor == _PARTIAL
        is_local = self._launch.scope(statement) == Scope.LOCAL
        loops = {each.annotation: each for each in statement.loops}
        for axis in BLOCK:
            own = loops.get(axis)
            reduces = bool(own and own.reduces)
            count = own.extent if own and (is_partial or not reduces) else 1
            is_open = (is_local or is_partial) and not (is_partial and reduces)
            if count < self._launch.sizes[axis] and not is_open:
                yield f"{BINDINGS[axis]} < {count}"

    def _store(self, work: Work, lane: Variable | None = None) -> Lines:
        self._virtual = virtual_threads(self._launch.own_loops(work.statement))
        guards = [(first_lane(x, lane) if lane else x, limit) for x, limit in work.guards]
        tests = [*(f"{self._print(x)} < {limit}" for x, limit in guards), *self._writers(work)]
        lines = self._vector(work, lane) if lane else [self._assignment(work)]
        if tests or lane:
            lines = block(f"if ({' && '.join(tests)})" * bool(tests), lines)
        return self._serial(self._virtual, lines, unrolls=True)

    def _assignment(self, work: Work) -> str:
        return (
            f"{self._element(work.tensor, self._print(work.offset))} = {self._print(work.value)};"
        )

    def _is_in_memory(self, tensor: str) -> bool:
        statement = self._launch.statements.get(tensor)
        is_local = statement and self._launch.scope(statement) == Scope.LOCAL
        return not (is_local or tensor.startswith(_OWN))

    def _vector(self, work: Work, lane: Variable) -> Lines:
        kind, lanes = f"Floats<{lane.extent}>", {}
        lines: Lines = []

        def whole(tensor: str, offset: Index) -> str:
            return f"*({kind} *)&{self._element(tensor, self._print(first_lane(offset, lane)))}"

        for each in dict.fromkeys(vector_loads(work.value, lane)):
            if self._is_in_memory(each.load.tensor) and isinstance(
                at := each.load.indices[0], Index
            ):
                value, name = whole(each.load.tensor, at), f"v{len(lines)}"
                if each.condition != TRUE:
                    fill = f"filled<{lane.extent}>({self._print(each.otherwise)})"
                    value = f"{self._print(each.condition)} ? {value} : {fill}"
                lines.append(f"const {kind} {name} = {value};")
                lanes[each] = Load(f"{_OWN}{name}.at", (Index.of(lane),))
        store = replace(work, value=with_lanes(work.value, lane, lanes))
        is_whole = work.statement.stage.dtype == FLOAT32 and is_vector(work.offset, lane)
        if not (is_whole and self._is_in_memory(work.tensor)):
            return lines + self._serial([lane], [self._assignment(store)], unrolls=True)
        store = replace(store, tensor=f"{_OWN}result.at", offset=Index.of(lane))
        return [
            *lines,
            f"{kind} result;",
            *self._serial([lane], [self._assignment(store)], unrolls=True),
            f"{whole(work.tensor, work.offset)} = result;",
        ]

    def _across_threads(self, work: Work, depth: int, start: Work) -> Lines:
        """Each thread reduces its share, and the shares are joined."""
        stage, parts = work.statement.stage, self._launch.partials(work.statement)
        count, reducer = math.prod(part.extent for part in parts), REDUCERS[stage.reducer]
        partial = Load(_PARTIAL, (offset := _place(parts),), stage.dtype)
        assert isinstance(work.value, Operation)
        term = work.value.operands[stage.reducer not in ("min", "max")]
        share = replace(work, tensor=_PARTIAL, offset=offset, value=apply(reducer, partial, term))

        def joined(total: str, other: str) -> str:
            pair = (Load(_TEXT + each, (Index(),), stage.dtype) for each in (total, other))
            return f"{total} = {self._print(apply(reducer, *pair))};"

        lines = [
            f"{TYPES[stage.dtype]} partial[{count}];",
            *loop("e", count, [f"partial[e] = {self._print(start.value)};"]),
            *self._loops(share, depth),
            *join_lines(self._launch, work.statement, f"{self._names[work.tensor]}_parts", joined),
            *self._loops(replace(start, value=partial), 0),
        ]
        return block("", lines)
