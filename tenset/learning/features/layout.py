"""Where the main statement's data lies, for caches' sets, pages and cores. See `names.py`."""

import math
from typing import Any

from tenset.learning.features.loops import PARALLEL, State
from tenset.learning.features.statement import (
    LINE_BYTES,
    OUTPUT,
    A,
    B,
    Context,
    Footprints,
    stride_of,
)
from tenset.learning.features.tables import Tables

PAGE_BYTES = 4096  # addresses this far apart also share a set of L1


def _itemsize(tables: Tables, stage: int, slot: int) -> float:
    row = tables.stages[stage]
    access = tables.accesses[row.first_access + min(slot, row.accesses - 1)]
    return tables.stages[access.tensor].itemsize


def _crowding(
    tables: Tables,
    state: State,
    stage: int,
    first: int,
    slot: int,
    context: Context,
    seen: Footprints,
) -> tuple[float, float, float]:
    """Of the loops from `first` inwards: lines in one set, pages, and the longest stride."""
    lines = sets = pages = 1.0
    longest, itemsize = 0.0, _itemsize(tables, stage, slot)
    for level in range(first, state.plans[stage].depth):
        extent = state.loops[stage, level].extent
        stride = stride_of(tables, state, stage, level, slot, context, seen) * itemsize
        longest = max(longest, stride / LINE_BYTES)
        pages *= max(min(stride / PAGE_BYTES, 1.0) * extent, 1.0)
        if stride >= LINE_BYTES:
            period = PAGE_BYTES / max(math.gcd(int(stride % PAGE_BYTES), PAGE_BYTES), LINE_BYTES)
            lines *= extent
            sets = max(sets, min(sets * extent, period))
    return lines / sets, pages, longest


def describe_layout(
    tables: Tables, state: State, stage: int, context: Context, seen: Footprints, out: Any
) -> None:
    """`seen` is this statement's."""
    plan = state.plans[stage]
    tile, job, jobs = max(plan.depth - 1, 0), 0, 1.0
    for level in range(plan.depth):
        loop = state.loops[stage, level]
        if loop.reduces and level >= plan.outer_depth:
            tile = level + 1
        if loop.annotation >= PARALLEL:
            job, jobs = level + 1, jobs * loop.extent
    out.set_lines_a, out.pages_a, out.tile_stride_a = _crowding(
        tables, state, stage, tile, A, context, seen
    )
    out.set_lines_b, out.pages_b, _ = _crowding(tables, state, stage, tile, B, context, seen)
    out.set_lines_output = _crowding(tables, state, stage, tile, OUTPUT, context, seen)[0]
    out.job_cycles = context.peak_cycles * context.cores / jobs / 1000
    out.job_bytes_a = seen.bytes[job, A] / context.l1_bytes
    out.job_bytes_b = seen.bytes[job, B] / context.l1_bytes
    out.job_run_a = seen.runs[job, A] * _itemsize(tables, stage, A) / LINE_BYTES

    # A core takes a block of consecutive jobs: whole inner loops, and part of the next one.
    share, level = math.ceil(jobs / context.cores) * 1.0, job
    while level > 0 and state.loops[stage, level - 1].annotation >= PARALLEL:
        if share < state.loops[stage, level - 1].extent:
            break
        share /= state.loops[stage, level - 1].extent
        level -= 1
    outer = max(level - 1, 0)
    part = (share - 1) / max(state.loops[stage, outer].extent - 1, 1)
    out.core_bytes_a = _between(seen, outer, level, A, part) / context.l2_bytes
    out.core_bytes_b = _between(seen, outer, level, B, part) / context.l2_bytes
    out.core_bytes_output = _between(seen, outer, level, OUTPUT, part) / context.l2_bytes
    out.core_spread = (
        min(jobs, context.cores) * _between(seen, outer, level, A, part) / max(seen.bytes[0, A], 1)
    )


def _between(seen: Footprints, outer: int, inner: int, slot: int, part: float) -> float:
    return seen.bytes[inner, slot] + part * (seen.bytes[outer, slot] - seen.bytes[inner, slot])
