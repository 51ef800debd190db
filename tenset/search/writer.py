"""Write steps by naming stages and loops, instead of counting their shifting positions."""

import math
from collections.abc import Sequence

from tenset.program.graph import ComputeGraph
from tenset.program.steps import SHIFT_TAIL, Annotation, Step

Loop = int  # a ticket, unique in one stage; an axis starts with its position


class Writer:
    def __init__(self, graph: ComputeGraph) -> None:
        self.steps: list[Step] = []
        self._stages = list(graph.by_name)
        self._loops = {
            stage.name: list(range(len(stage.axes) + len(stage.reduce_axes)))
            for stage in graph.stages
            if stage.body
        }
        self._tickets = 1000

    def loops(self, stage: str) -> list[Loop]:
        return self._loops[stage].copy()

    def _new_loops(self, count: int) -> list[Loop]:
        self._tickets += count
        return list(range(self._tickets - count, self._tickets))

    def split(self, stage: str, loop: Loop, extent: int, *lengths: int) -> list[Loop]:
        """The pieces, outermost first; `lengths` are of all but the outermost."""
        position, pieces = self._loops[stage].index(loop), self._new_loops(len(lengths) + 1)
        self.steps.append(("SP", self._stages.index(stage), position, extent, lengths, 1))
        self._loops[stage][position : position + 1] = pieces
        return pieces

    def tile(self, stage: str, loop: Loop, extent: int, *lengths: int) -> list[Loop]:
        """A split whose last tile shifts back to end at the edge: 10 by 4 starts at 0, 4 and 6."""
        pieces = self.split(stage, loop, extent, *lengths)
        if extent % math.prod(lengths):
            self.pragma(stage, pieces[-1], SHIFT_TAIL)
        return pieces

    def reorder(self, stage: str, order: Sequence[Loop]) -> None:
        if self._loops[stage] != order:
            positions = tuple(map(self._loops[stage].index, order))
            self.steps.append(("RE", self._stages.index(stage), positions))
            self._loops[stage] = list(order)

    def fuse(self, stage: str, loops: Sequence[Loop]) -> Loop:
        """Of no loops, it makes an outermost one of one turn."""
        if len(loops) == 1:
            return loops[0]
        first, fused = self._loops[stage].index(loops[0]) if loops else 0, self._new_loops(1)
        self.steps.append(
            ("FU", self._stages.index(stage), tuple(range(first, first + len(loops))))
        )
        self._loops[stage][first : first + len(loops)] = fused
        return fused[0]

    def _annotate(self, stage: str, loop: Loop, annotation: Annotation) -> None:
        position = self._loops[stage].index(loop)
        self.steps.append(("AN", self._stages.index(stage), position, int(annotation)))

    def unroll(self, stage: str, *loops: Loop) -> None:
        for loop in loops:
            self._annotate(stage, loop, Annotation.UNROLL)

    def vectorize(self, stage: str, loop: Loop) -> None:
        self._annotate(stage, loop, Annotation.VECTORIZE)

    def parallel(self, stage: str, loop: Loop) -> None:
        self._annotate(stage, loop, Annotation.PARALLEL)

    def bind(self, stage: str, loop: Loop, axis: Annotation) -> None:
        self._annotate(stage, loop, axis)

    def pragma(self, stage: str, loop: Loop, text: str) -> None:
        self.steps.append(("PR", self._stages.index(stage), self._loops[stage].index(loop), text))

    def compute_at(self, stage: str, consumer: str, loop: Loop) -> None:
        position = self._loops[consumer].index(loop)
        self.steps.append(("CA", self._stages.index(stage), self._stages.index(consumer), position))

    def inline(self, stage: str) -> None:
        self.steps.append(("CI", self._stages.index(stage)))

    def _insert_before(self, stage: str, suffix: str, loops: int, kept_loops: int) -> str:
        self._stages.insert(self._stages.index(stage), stage + suffix)
        self._loops[stage + suffix], self._loops[stage] = (
            list(range(loops)),
            list(range(kept_loops)),
        )
        return stage + suffix

    def share(self, stage: str, spatial_axes: int, reader: str) -> str:
        """The new stage, a copy in a GPU's shared memory, which `reader` reads in its place."""
        position, copy = self._stages.index(stage), f"{stage}.shared"
        self.steps.append(("CHR", position, "shared", (self._stages.index(reader),)))
        self._stages.insert(position + 1, copy)
        self._loops[copy] = list(range(spatial_axes))
        return copy

    def cache_write(self, stage: str, spatial_axes: int) -> str:
        """The new stage, which computes; the old one copies from it."""
        self.steps.append(("CHW", self._stages.index(stage), "local"))
        return self._insert_before(stage, ".local", len(self._loops[stage]), spatial_axes)

    def rfactor(self, stage: str, loop: Loop, spatial_axes: int, axis: int | None = None) -> str:
        """The new stage, which has `loop` as this axis, or its last; the old one reduces that."""
        position, axis = self._loops[stage].index(loop), spatial_axes if axis is None else axis
        self.steps.append(("RF", self._stages.index(stage), position, axis))
        return self._insert_before(stage, ".rf", len(self._loops[stage]), spatial_axes + 1)
