"""Keep a parallel loop's jobs even at sizes that its program was not tuned for.

A program that cuts 22 tiles into blocks of 11 gives two threads one block each. At 24 tiles that
would be 11, 11 and 2, and one thread would do nearly all. So along an open axis the block's length
is only a limit: the blocks are as many as the threads can share evenly, and differ by one at most.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tenset.program.plan import Fuse, Iterator, Plan, Split
from tenset.program.size import ceil_divide, is_open, least
from tenset.program.steps import Annotation

_LEAST_ROWS = 128  # in a block, over which reading a weight again costs little


class Usage(NamedTuple):
    """How a kernel with open sizes is expected to run."""

    cores: int
    typical: Callable[[int], int]  # a size's value where the program was tuned


def even_blocks(plan: Plan, extents: Mapping[Iterator, int], usage: Usage) -> dict[Split, int]:
    """The number of blocks, for each split of an open extent whose outer loop is shared out."""
    fused = {each.fused: each.parts for each in plan.relations if isinstance(each, Fuse)}
    jobs = [loop for loop in plan.loops if loop.annotation == Annotation.PARALLEL][:1]
    while any(loop in fused for loop in jobs):
        jobs = [part for loop in jobs for part in fused.get(loop, [loop])]
    counts = {
        split: extents[split.outer]
        for split in plan.relations
        if isinstance(split, Split)
        and is_open(extents[split.whole])
        and split.outer in jobs
        and split.inner in plan.loops
        and split.inner.annotation == Annotation.NONE
        and split.length_is_inner
        and split.length > 1
    }
    tiles = {each.outer: each.length for each in plan.relations if isinstance(each, Split)}
    for split in counts:
        if usage.typical(counts[split]) == 1 and split.whole in tiles:  # it was not cut at all
            length = max(split.length, _LEAST_ROWS // tiles[split.whole])
            counts[split] = ceil_divide(extents[split.whole], length)
    fixed = math.prod(extents[loop] for loop in jobs if not is_open(extents[loop]))
    others = [extents[loop] for loop in jobs if all(loop is not each.outer for each in counts)]
    multiple = usage.cores // math.gcd(usage.cores, fixed)
    if counts and math.prod(map(usage.typical, others)) < 8 * usage.cores:
        split = max(
            counts, key=lambda x: (usage.typical(counts[x]), usage.typical(extents[x.whole]))
        )
        counts[split] = least(ceil_divide(counts[split], multiple) * multiple, extents[split.whole])
    return counts
