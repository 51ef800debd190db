"""Loops, tests and stores as TIR statements."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvm import tirx

from tenset.backend.launch import Stores, launch, stores_in
from tenset.backend.share import Share
from tenset.backend.values import Values, integer, sequence
from tenset.backend.work import Guard, Work
from tenset.errors import ProgramError
from tenset.program.expression import (
    Constant,
    Load,
    apply,
    rewrite,
)
from tenset.program.index import Index, Variable, flatten

_MAX_STORES = 8192

Fixed = Mapping[Variable, Index]  # the values of unrolled loops


class Flow:
    def __init__(self, values: Values) -> None:
        self.values = values
        self._stores = 0
        self._share: Share | None = None
        self._job_stores: Stores = 0.0

    @property
    def is_parallel(self) -> bool:
        """Whether it is inside such a loop."""
        return self._share is not None

    def guarded(
        self,
        guards: Sequence[Guard],
        fixed: Fixed,
        body: Callable[[], list[Any]],
        otherwise: Callable[[], list[Any]] = list,
    ) -> list[Any]:
        conditions = [apply("lt", index.substitute(fixed), limit) for index, limit in guards]
        if any(isinstance(each, Constant) and not each.value for each in conditions):
            return otherwise()
        tests = [self.values.value(each) for each in conditions if not isinstance(each, Constant)]
        if not tests:
            return body()
        then, other = body(), otherwise()
        return [
            tirx.IfThenElse(tirx.all(*tests), sequence(then), sequence(other) if other else None)
        ]

    def serial(self, parts: Sequence[Variable], body: Callable[[], list[Any]]) -> list[Any]:
        if not parts:
            return body()
        part, share = parts[0], self._share
        counter = tirx.Var(part.name, "int64")
        extent = self.values.size(part.extent)
        self.values.bind(part, counter)
        inside = sequence(self.serial(parts[1:], body))
        if not (share and part in share.parts):
            return [tirx.For(counter, integer(0), extent, tirx.ForKind.SERIAL, inside)]
        if part == share.parts[-1]:
            self._job_stores = stores_in(inside, self.values)
        return [share.loop(part, counter, inside)]

    def parallel(self, parts: Sequence[Variable], body: Callable[[], list[Any]]) -> list[Any]:
        return self.shared(parts, lambda: self.serial(parts, body))

    def shared(self, parts: Sequence[Variable], loops: Callable[[], list[Any]]) -> list[Any]:
        """`loops` nests a `serial` loop for each part, in order. A thread runs its share."""
        if not parts:
            return loops()
        share = self._share = Share(self.values, parts)
        self._job_stores = 0.0
        inside = loops()
        self._share = None
        jobs = self.values.size(math.prod(part.extent for part in parts))
        return launch(jobs, self._job_stores, lambda *run: share.bindings(*run) + inside)

    def store(self, work: Work, fixed: Fixed, lane: Variable | None) -> list[Any]:
        self._stores += 1
        if self._stores > _MAX_STORES:
            raise ProgramError(f"it unrolls to more than {_MAX_STORES} statements")
        value = rewrite(work.value, fixed, rejoined)
        offset = flatten([work.offset.substitute(fixed)], [1])
        store = self.values.store(work.tensor, offset, value, lane)
        return [*self.values.take_declarations(), store]


def in_turns(stores: Sequence[list[Any]], count: int = 1) -> list[Any]:
    """The statements of independent stores, `count` of each at a time. LLVM keeps to that order,
    and a CPU looks too few instructions ahead to overlap long chains by itself."""
    firsts = range(0, max(map(len, stores), default=0), count)
    return [each for first in firsts for own in stores for each in own[first : first + count]]


def rejoined(load: Load) -> Load:
    """A fused loop's parts come back as quotients and remainders, which may add up again."""
    offset, *rest = load.indices
    if not isinstance(offset, Index):
        return load
    return replace(load, indices=(flatten([offset], [1]), *rest))
