"""The body of one kernel.

Every thread runs every loop, so that all meet at each barrier, and a store alone is guarded.
Virtual threads move innermost: they share each fetch into shared memory.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tenset.backend.cuda.launch import BLOCK, GRID, Launch, reduction_threads, virtual_threads
from tenset.backend.cuda.text import TYPES, Printer
from tenset.backend.storage import Buffer
from tenset.backend.work import Work
from tenset.program.expression import Expression, Load, Operation, apply, loads
from tenset.program.graph import REDUCERS
from tenset.program.index import Index, Variable, flatten, unflatten
from tenset.program.nest import Loop
from tenset.program.steps import BINDINGS, Annotation, Scope

_BARRIER = "__syncthreads();"
_PARTIAL, _MINE, _OTHER = "\0partial", "\0mine", "\0other"  # no stage has such a name

Lines = list[str]


def _block(head: str, body: Sequence[str]) -> Lines:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in body), "}"]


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
        for name, each in self._launch.statements.items():
            kind, scope = TYPES[each.stage.dtype], self._launch.scope(each)
            if scope != Scope.GLOBAL:
                size = self._launch.elements(each, self._buffers[name])
                yield (
                    "__shared__ " * (scope == Scope.SHARED) + f"{kind} {self._names[name]}[{size}];"
                )
            if reduction_threads(each):
                yield f"__shared__ {kind} {self._names[name]}_parts[{self._launch.threads}];"

    def _element(self, tensor: str, offset: str) -> str:
        if tensor in (_PARTIAL, _MINE, _OTHER):
            return {_PARTIAL: "partial", _MINE: "mine[0]", _OTHER: "mine[apart]"}[tensor]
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
                lines.append(_BARRIER)
                unseen.clear()
            lines += _block("", self._loops(work, 0))
            unseen |= {work.tensor} if is_shared else set()
        return lines + [_BARRIER] * bool(unseen)

    def _loops(self, work: Work, depth: int) -> Lines:
        if depth == len(work.loops):
            return self._store(work)
        loop, lines = work.loops[depth], []
        if work.start and loop.reduces:
            summed = {part for each in work.loops if each.reduces for part in each.parts}
            guards = tuple(guard for guard in work.guards if guard[0].variables.isdisjoint(summed))
            start, work = replace(work.start, guards=guards), replace(work, start=None)
            if reduction_threads(work.statement):
                return self._across_threads(work, depth, start)
            lines = _block("", self._loops(start, 0))
        body = self._inside(work.inside[depth]) + self._loops(work, depth + 1)
        if loop.annotation in (*GRID, *BLOCK):
            return lines + _block("", [*self._bound(loop), *body])
        if loop.annotation == Annotation.VTHREAD:
            return lines + body
        unrolls = loop.annotation == Annotation.VECTORIZE or bool(work.unrolled_size(depth))
        return lines + self._serial(loop.parts, body, unrolls)

    def _serial(self, parts: Sequence[Variable], body: Lines, unrolls: bool) -> Lines:
        for part in reversed([each for each in parts if each.extent > 1]):
            name = self._print.name(part)
            head = f"for (int {name} = 0; {name} < {part.extent}; {name}++)"
            body = ["#pragma unroll"] * unrolls + _block(head, body)
        return body

    def _bound(self, loop: Loop) -> Iterator[str]:
        """A thread past the loop's end repeats the last iteration, and stores nothing shared."""
        position, thread = (
            f"(int){BINDINGS[loop.annotation]}",
            Variable(str(loop.parts), loop.extent),
        )
        if loop.extent < self._launch.sizes[loop.annotation]:
            position = f"least({position}, {loop.extent - 1})"
        if loop.extent > 1:
            yield f"const int {self._print.name(thread)} = {position};"
        values = unflatten(Index.of(thread), (part.extent for part in loop.parts))
        for part, value in zip(loop.parts, values, strict=True):
            if part.extent > 1:
                yield f"const int {self._print.name(part)} = {self._print(value)};"

    def _writers(self, work: Work, is_partial: bool) -> Iterator[str]:
        """Tests that leave one thread for each element that threads share."""
        statement = work.statement
        is_local = self._launch.scope(statement) == Scope.LOCAL
        loops = {loop.annotation: loop for loop in statement.loops}
        for axis in BLOCK:
            loop = loops.get(axis)
            reduces = bool(loop and loop.reduces)
            count = loop.extent if loop and (is_partial or not reduces) else 1
            is_open = (is_local or is_partial) and not (is_partial and reduces)
            if count < self._launch.sizes[axis] and not is_open:
                yield f"{BINDINGS[axis]} < {count}"

    def _store(self, work: Work) -> Lines:
        self._virtual = virtual_threads(self._launch.own_loops(work.statement))
        tests = [f"{self._print(index)} < {limit}" for index, limit in work.guards]
        tests += self._writers(work, is_partial=work.tensor == _PARTIAL)
        line = (
            f"{self._element(work.tensor, self._print(work.offset))} = {self._print(work.value)};"
        )
        line = f"if ({' && '.join(tests)}) {line}" if tests else line
        return self._serial(self._virtual, [line], unrolls=True)

    def _across_threads(self, work: Work, depth: int, start: Work) -> Lines:
        """Each thread reduces its share, and a tree in shared memory joins the shares."""
        stage, sizes = work.statement.stage, self._launch.sizes
        (axis,) = reduction_threads(work.statement)
        kind, stride = TYPES[stage.dtype], math.prod(sizes[each] for each in BLOCK if each < axis)
        assert isinstance(work.value, Operation)

        def joined(tensor: str, term: Expression) -> Expression:
            return apply(REDUCERS[stage.reducer], Load(tensor, (Index(),), stage.dtype), term)

        share = replace(work, tensor=_PARTIAL, value=joined(_PARTIAL, work.value.operands[1]))
        pair = joined(_MINE, Load(_OTHER, (Index(),), stage.dtype))
        total = replace(start, value=Load(_PARTIAL, (Index(),), stage.dtype))
        position, (x, y, z) = BINDINGS[axis], (BINDINGS[each] for each in BLOCK)
        thread = f"{x} + {sizes[BLOCK[0]]} * ({y} + {sizes[BLOCK[1]]} * {z})"
        lines = [
            f"{kind} partial = {self._print(start.value)};",
            *self._loops(share, depth),
            f"{kind} *mine = {self._names[work.tensor]}_parts + {thread};",
            "mine[0] = partial;",
            _BARRIER,
            *_block(
                f"for (int half = {(1 << (sizes[axis] - 1).bit_length()) // 2}; half; half /= 2)",
                [
                    f"const int apart = half * {stride};",
                    f"if ({position} < half && {position} + half < {sizes[axis]})",
                    f"  mine[0] = {self._print(pair)};",
                    _BARRIER,
                ],
            ),
            f"partial = mine[-(int){position} * {stride}];",
            _BARRIER,
            *self._store(total),
        ]
        return _block("", lines)
