"""Cut a reduction into stretches, where its outputs are too few to keep the cores busy.

    parallel stretch:  partial[stretch] = the sum of its terms
    total = the sum of the partials, in order

A stretch's length is part of the program, so the result's bits do not depend on the threads. Along
an open axis the length stays, and the stretches become more or fewer.
"""

import math
from functools import cache
from typing import NamedTuple

from tenset.program.graph import Stage
from tenset.search.writer import Writer

LEAST_ITERATIONS = 1 << 15  # of a reduction that is worth cutting
_JOBS_PER_CORE = 1, 2, 4, 8


class Stretch(NamedTuple):
    axis: int  # among those that are reduced
    length: int

    def inside(self, stage: Stage) -> tuple[int, ...]:
        """The extents of one stretch's loops."""
        return tuple(
            self.length if at == self.axis else axis.extent
            for at, axis in enumerate(stage.reduce_axes)
        )

    def write(self, writer: Writer, name: str, stage: Stage, position: int) -> str:
        """Returns the stage of the partials, which has the stretches as its axis at `position`.
        `name` is the stage's own, or that of its cache."""
        count, extent = len(stage.axes), stage.reduce_axes[self.axis].extent
        outer, _ = writer.split(name, writer.loops(name)[count + self.axis], extent, self.length)
        return writer.rfactor(name, outer, count, position)


WHOLE = Stretch(0, 0)  # no cut


@cache
def stretches_of(
    extents: tuple[int, ...], jobs: int, cores: int, least_terms: int, unit: int = 1
) -> tuple[Stretch, ...]:
    """For reduced axes of these extents, and outputs that make `jobs`. A stretch has `least_terms`
    or more, and along the last axis its length is a multiple of `unit`.

    3 rows of 100,000 on 18 cores are cut into 6, 12, 24 or 48 stretches each.
    """
    options = []
    for share in _JOBS_PER_CORE:
        count = min(share * cores // jobs, math.prod(extents) // least_terms)
        if count > 1:
            # Stretches of an outer axis lie in one piece, so it need only be cut fairly evenly.
            ample = (at for at, each in enumerate(extents) if each >= 8 * count or not each % count)
            axis = next(ample, extents.index(max(extents)))
            step = unit if axis == len(extents) - 1 else 1
            length = -(-extents[axis] // (count * step)) * step
            options += [Stretch(axis, length)] * (length < extents[axis])
    return tuple(dict.fromkeys(options))
