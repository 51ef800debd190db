"""What one kernel asks of a device: its grid, its blocks and its memory, and their limits."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tenset.backend.storage import Buffer
from tenset.errors import InstantiationError
from tenset.program.dtype import FLOAT32
from tenset.program.index import Index, Variable
from tenset.program.nest import Loop, LoopNest, Statement
from tenset.program.steps import BINDINGS, Annotation, Scope

GRID = Annotation.BLOCK_X, Annotation.BLOCK_Y, Annotation.BLOCK_Z
BLOCK = Annotation.THREAD_X, Annotation.THREAD_Y, Annotation.THREAD_Z
# The same on every device since 2012. More shared memory than this has to be dynamic.
_MOST_ALONG = dict(zip((*GRID, *BLOCK), (2**31 - 1, 65535, 65535, 1024, 1024, 64), strict=True))
_MOST_THREADS, _MOST_SHARED_BYTES, _MOST_LOCAL_BYTES = 1024, 48 << 10, 512 << 10
_MOST_ELEMENTS = 2**31 - 1  # indices are ints
_ALIGNING_BYTES = 256  # more than the gaps between a kernel's arrays
VECTOR = 4  # floats, the most that one instruction moves
_JOINED_AT_ONCE = 8  # of a thread's partial results


@dataclass(frozen=True)
class Launch:
    """A statement at the root, with all that is computed inside its loops."""

    statements: Mapping[str, Statement]  # by stage; the root comes first
    sizes: Mapping[int, int]  # by each annotation of GRID and BLOCK

    @property
    def threads(self) -> int:
        return math.prod(self.sizes[axis] for axis in BLOCK)

    @property
    def blocks(self) -> int:
        return math.prod(self.sizes[axis] for axis in GRID)

    def scope(self, statement: Statement) -> Scope:
        """Inside a kernel nothing is global: each block or thread makes its own copy."""
        if not statement.parent:
            return Scope.GLOBAL
        if statement.scope == Scope.SHARED or self._shares_work(statement):
            return Scope.SHARED
        return Scope.LOCAL

    def _shares_work(self, statement: Statement) -> bool:
        outside = (loop.annotation for loop in statement.outer_loops)
        return {*BLOCK, Annotation.VTHREAD}.isdisjoint(outside)

    def own_loops(self, statement: Statement) -> tuple[Loop, ...]:
        """Its loops, and the outer ones whose threads each have a copy of it."""
        if self.scope(statement) != Scope.LOCAL:
            return statement.loops
        assert statement.parent
        name, position = statement.parent
        parent = self.statements[name]
        further_in = len(parent.loops) - position - 1
        outer = self.own_loops(parent)
        return outer[: len(outer) - further_in] + statement.loops

    def copies(self, statement: Statement) -> list[Variable]:
        """The virtual threads around a local stage. It has a copy for each."""
        loops = self.own_loops(statement)
        return virtual_threads(loops[: len(loops) - len(statement.loops)])

    def elements(self, statement: Statement, buffer: Buffer) -> int:
        """Of all its copies."""
        return buffer.size * math.prod(part.extent for part in self.copies(statement))

    def partials(self, statement: Statement) -> list[Variable]:
        """Of a reduction across threads: a thread has a partial result for each of their values."""
        loops = statement.loops
        inner = loops[next(at for at, loop in enumerate(loops) if loop.reduces) :]
        tile = (part for loop in inner if not loop.reduces for part in loop.parts)
        virtual = virtual_threads(self.own_loops(statement))
        return [*dict.fromkeys([*virtual, *(part for part in tile if part.extent > 1)])]

    def joined_at_once(self, statement: Statement) -> int:
        """Of those partial results, through shared memory."""
        count = math.prod(part.extent for part in self.partials(statement))
        return max(n for n in range(1, _JOINED_AT_ONCE + 1) if count % n == 0)

    def used_bytes(self, buffers: Mapping[str, Buffer]) -> dict[Scope, int]:
        used = dict.fromkeys(Scope, 0)
        for name, each in self.statements.items():
            item_bytes = each.stage.dtype.itemsize
            used[self.scope(each)] += self.elements(each, buffers[name]) * item_bytes
            if reduction_threads(each):
                used[Scope.SHARED] += self.threads * self.joined_at_once(each) * item_bytes
        return used

    def check(self, buffers: Mapping[str, Buffer]) -> None:
        """Raises InstantiationError, naming the limit."""
        for each in self.statements.values():
            self._check_bindings(each)
        used = self.used_bytes(buffers)
        needs = [
            ("threads per block", self.threads, _MOST_THREADS),
            *((f"along {BINDINGS[a]}", self.sizes[a], most) for a, most in _MOST_ALONG.items()),
            ("bytes of shared memory per block", used[Scope.SHARED], _MOST_SHARED_BYTES),
            ("bytes of local memory per thread", used[Scope.LOCAL], _MOST_LOCAL_BYTES),
            ("elements in a tensor", max(each.size for each in buffers.values()), _MOST_ELEMENTS),
        ]
        for what, needed, most in needs:
            if needed > most:
                raise InstantiationError(
                    f"the kernel of {next(iter(self.statements))} needs {needed:,} {what}, and "
                    f"the limit is {most:,}; use smaller tiles"
                )

    def _check_bindings(self, statement: Statement) -> None:
        axes = [each.annotation for each in self.own_loops(statement)]
        problem = ""
        for loop in statement.loops:
            name = BINDINGS.get(loop.annotation)
            if loop.annotation in self.sizes and axes.count(loop.annotation) > 1:
                problem = f"binds {name} twice"
            elif name and loop.reduces and loop.annotation not in BLOCK:
                problem = f"binds a reduction's loop to {name}"
            elif loop.annotation in GRID and statement.parent:
                problem = f"binds {name} inside another stage"
            elif loop.annotation in BLOCK and self.scope(statement) == Scope.LOCAL:
                problem = problem if loop.reduces else f"is local to a thread, yet binds {name}"
        first = next((at for at, loop in enumerate(statement.loops) if loop.reduces), 0)
        if across := reduction_threads(statement):
            if any(x.annotation in self.sizes and not x.reduces for x in statement.loops[first:]):
                problem = "binds other loops inside a reduction across threads"
            elif len(across) > 1:
                problem = "reduces across two axes of threads"
        if problem:
            raise InstantiationError(f"{statement.name} {problem}; change the steps that bind it")


def virtual_threads(loops: tuple[Loop, ...]) -> list[Variable]:
    virtual = (loop for loop in loops if loop.annotation == Annotation.VTHREAD)
    return [part for loop in virtual for part in loop.parts if part.extent > 1]


def reduction_threads(statement: Statement) -> list[int]:
    return [
        loop.annotation for loop in statement.loops if loop.reduces and loop.annotation in BLOCK
    ]


def launches_of(nest: LoopNest) -> list[Launch]:
    def within(statement: Statement) -> Iterator[Statement]:
        yield statement
        for position in range(len(statement.loops)):
            for inner in nest.inside((statement.stage.name, position)):
                yield from within(inner)

    launches = []
    for root in nest.inside(None):
        statements = {each.stage.name: each for each in within(root)}
        loops = [loop for each in statements.values() for loop in each.loops]
        sizes = {
            int(axis): max((loop.extent for loop in loops if loop.annotation == axis), default=1)
            for axis in (*GRID, *BLOCK)
        }
        launches.append(Launch(statements, sizes))
    return launches


def buffers_of(nest: LoopNest, launches: list[Launch]) -> dict[str, Buffer]:
    """Where there is room, rows in shared memory are a vector longer, and so start in other banks.
    An image's padding is a test."""
    buffers = {}
    for each in nest.statements:
        if each.stage.name in nest.graph.arguments:
            origin = tuple(Index() for _ in each.stage.shape)
            buffers[each.stage.name] = Buffer("gpu", each.stage.dtype, each.stage.shape, origin)
        elif each.value:
            buffers[each.stage.name] = Buffer("gpu", each.stage.dtype, each.shape, each.origin)
    for launch in launches:
        padded = buffers | {
            name: _with_longer_rows(buffers[name])
            for name, each in launch.statements.items()
            if launch.scope(each) == Scope.SHARED
        }
        if launch.used_bytes(padded)[Scope.SHARED] <= _MOST_SHARED_BYTES - _ALIGNING_BYTES:
            buffers = padded
    return buffers


def _with_longer_rows(buffer: Buffer) -> Buffer:
    *rows, length = buffer.shape or (1,)
    is_crowded = buffer.dtype == FLOAT32 and math.prod(rows) > 1 and length % (2 * VECTOR) == 0
    return replace(buffer, shape=(*rows, length + VECTOR)) if is_crowded else buffer
