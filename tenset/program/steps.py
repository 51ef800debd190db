"""Steps: auto_scheduler's schedule language, and ours. A step is the list that a log holds.

    SP    stage, loop, extent, lengths, inner_to_outer    split a loop
    FSP   stage, loop, step, parts                        split it as an earlier SP did
    FFSP  stage, loop, steps, level, inner_to_outer       split it by a product of earlier lengths
    RE    stage, order                                    reorder all loops
    FU    stage, loops                                    fuse neighbouring loops
    AN    stage, loop, annotation                         unroll, vectorize, bind, ...
    PR    stage, loop, text                               a pragma, "name" or "name$number"
    SA    stage, loop, factor, offset                     align storage
    CA    stage, consumer, loop                           compute inside a consumer's loop
    CR    stage                                           compute at the root
    CI    stage                                           inline into consumers
    CHR   stage, scope, readers                           add a copy to read from, after the stage
    CHW   stage, scope                                    add a stage to write to, before the stage
    RF    stage, loop, axis                               add a partial reduction, before the stage

Stages and loops are positions at the time of the step. Placeholders count as stages.
"""

from collections.abc import Sequence
from enum import IntEnum, StrEnum
from typing import Any

Step = Sequence[Any]
Steps = Sequence[Step]

# Limits of one program, far above what a search writes.
MAX_STEPS = 4096
MAX_NEW_STAGES = 64  # that CHR, CHW and RF add
MAX_ITERATORS = 192  # of one stage: its axes, two for each split length, one for each fused pair
MAX_EXTENT = 1 << 48  # of a loop, and of all iterations of an unscheduled stage


def frozen_step(step: Step) -> tuple:
    return tuple(tuple(part) if isinstance(part, list) else part for part in step)


class Annotation(IntEnum):
    NONE = 0
    UNROLL = 1
    VECTORIZE = 2
    PARALLEL = 3
    VTHREAD = 4  # a thread's own loop, which a GPU compiler moves innermost and unrolls
    BLOCK_X = 5
    THREAD_X = 6
    BLOCK_Y = 7
    THREAD_Y = 8
    BLOCK_Z = 9
    THREAD_Z = 10
    TENSORIZE = 11


# The annotations that bind a loop on a GPU, by CUDA's names.
BLOCKS: dict[int, str] = {
    Annotation.BLOCK_X: "blockIdx.x",
    Annotation.BLOCK_Y: "blockIdx.y",
    Annotation.BLOCK_Z: "blockIdx.z",
}
THREADS: dict[int, str] = {
    Annotation.VTHREAD: "vthread",
    Annotation.THREAD_X: "threadIdx.x",
    Annotation.THREAD_Y: "threadIdx.y",
    Annotation.THREAD_Z: "threadIdx.z",
}
BINDINGS = BLOCKS | THREADS


def binds_threads(steps: Steps) -> bool:
    return any(step[0] == "AN" and step[3] in BINDINGS for step in steps)


class Scope(StrEnum):
    """Where a GPU keeps a stage: one copy for the device, for each block or for each thread."""

    GLOBAL = "global"
    SHARED = "shared"
    LOCAL = "local"


class Placement(IntEnum):
    ROOT = 0
    INLINED = 1
    ATTACHED = 2


# Ansor's pragma: unroll inner loops while they hold at most this many statements.
AUTO_UNROLL = "auto_unroll_max_step"
# Ours. On the inner loop of a split that does not divide: the last tile moves back to end at the
# edge and computes some elements again, so that no element needs a test.
SHIFT_TAIL = "shift_tail"
# Ours. On a reduction's loop: each iteration prefetches a share of the weights that come next.
# On a GPU it fetches the next iteration's shared stages into registers.
PREFETCH = "prefetch"
PREFETCH_WITHIN = 2  # as its number: and of those that are in use
# Ours. On the parallel loop of an attention: it takes this many keys at a time, and stores no more
# scores than that. Its register tiles have QUERY_TILE rows, and it makes about JOBS jobs.
RUNNING_SOFTMAX, QUERY_TILE, JOBS = "running_softmax", "query_tile", "jobs"
