"""How threads share a stage: which of its loops make the jobs, and how those stay even.

A *job* is the least that a thread takes. Each takes a run of jobs, in the loops' order.
"""

import math
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from tenset.program.plan import Fuse, Iterator, Plan, Split
from tenset.program.size import ceil_divide, is_below, is_open, least
from tenset.program.steps import PREFETCH, Annotation

_LEAST_ROWS = 128  # in a block, over which reading a weight again costs little
PLENTY_OF_JOBS = 4096
LEAST_ITERATIONS = 256  # of a loop and those inside it, beside which its bounds cost little


class Usage(NamedTuple):
    """How a kernel with open sizes is expected to run."""

    cores: int
    typical: Callable[[int], int]  # a size's value where the program was tuned


def job_loops(
    plan: Plan, extents: Mapping[Iterator, int], hosts: Container[Iterator | None]
) -> list[Iterator]:
    """The parallel loop, and the plain ones directly inside it. Stages are computed in `hosts`.

    A product's 4 blocks of 14 tiles are 56 jobs, so the program suits 18 threads as well as 2. But
    if each block starts by padding its input, then the 4 blocks are the jobs.
    """
    loops = plan.loops
    shared = (at for at, x in enumerate(loops) if x.annotation == Annotation.PARALLEL)
    if (first := next((at for at in shared if not loops[at].reduces), None)) is None:
        return []
    end, jobs = first + 1, extents[loops[first]]
    while end < len(loops) and (is_open(jobs) or jobs < PLENTY_OF_JOBS):
        outer, loop, *inner = loops[end - 1 :]
        is_plain = not loop.reduces and loop.annotation in (Annotation.NONE, Annotation.PARALLEL)
        if not is_plain or outer in hosts or PREFETCH in outer.pragmas:
            break
        if not any(each in hosts for each in loops[end:]):
            inside = math.prod(extents[each] for each in inner)
            if inside == 1 or is_below(inside * extents[loop], LEAST_ITERATIONS):
                break  # LLVM may unroll or vectorize it
        end, jobs = end + 1, jobs * extents[loop]
    return loops[first:end]


def unfused(plan: Plan, loops: list[Iterator]) -> list[Iterator]:
    """With each fused loop's parts in its place."""
    fused = {each.fused: each.parts for each in plan.relations if isinstance(each, Fuse)}
    while any(loop in fused for loop in loops):
        loops = [part for loop in loops for part in fused.get(loop, [loop])]
    return loops


def even_blocks(
    plan: Plan, extents: Mapping[Iterator, int], shared: list[Iterator], usage: Usage
) -> dict[Split, int]:
    """The number of blocks, for each split of an open extent whose outer loop is shared out.

    A program that cuts 22 tiles into blocks of 11 gives two threads one block each. At 24 tiles
    that would be 11, 11 and 2, and one thread would do nearly all. So along an open axis a block's
    length is only a limit, and blocks differ by one at most. Where they are the jobs, they are as
    many as the threads can share evenly. `shared` are the `job_loops`.
    """
    jobs = unfused(plan, shared[:1])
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
        if split.inner not in shared:
            rounded = ceil_divide(counts[split], multiple) * multiple
            counts[split] = least(rounded, extents[split.whole])
    return counts
