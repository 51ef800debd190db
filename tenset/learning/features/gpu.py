"""The features of a program that binds GPU threads, compiled. `names.py` explains each of them."""

from typing import Any

from tenset.learning.features.loops import VECTORIZE, VTHREAD, State, is_block, is_thread
from tenset.learning.features.statement import Context, Footprints, region_elements, stride_of
from tenset.learning.features.tables import GLOBAL, LOCAL, SHARED, Tables

SECTOR_BYTES = 32  # global memory moves so many at a time
# What one multiprocessor holds, and the registers that a thread needs besides its local stages.
RESIDENT_THREADS, RESIDENT_BLOCKS, REGISTERS, SPARE_REGISTERS = 2048, 16, 65536, 24


def add_global_traffic(
    tables: Tables, state: State, stage: int, context: Context, seen: Footprints, out: Any
) -> None:
    """`seen` is this statement's. `scatter` sums the used bytes until `describe_kernel`."""
    row, depth = tables.stages[stage], state.plans[stage].depth
    warp, vector, reduction = -1, 1.0, 1.0  # `warp` is the loop that tells neighbours apart
    for level in range(depth):
        loop = state.loops[stage, level]
        if is_thread(loop.annotation) and loop.annotation != VTHREAD:
            warp = level
        vector *= loop.extent if loop.annotation == VECTORIZE else 1
        reduction *= loop.extent if loop.reduces and loop.axis >= 0 else 1
    for slot in range(row.accesses):
        access = tables.accesses[row.first_access + slot]
        if state.plans[access.tensor].scope != GLOBAL:
            continue
        elements = seen.repeats[depth] * (access.count if slot else 1 / reduction)
        stride = stride_of(tables, state, stage, warp, slot, context, seen)
        if warp >= 0 and stride == 0:  # one load serves all neighbours
            elements /= min(state.loops[stage, warp].extent, context.lanes)
        itemsize = tables.stages[access.tensor].itemsize
        gap = min(stride, SECTOR_BYTES / itemsize) if stride else SECTOR_BYTES / itemsize
        used = elements * itemsize / context.task_flops
        out.global_traffic += used * max(gap / vector, 1.0)
        out.scatter += used


def describe_kernel(tables: Tables, state: State, main: int, context: Context, out: Any) -> None:
    out.scatter = out.global_traffic / out.scatter
    for stage in range(len(tables.stages)):
        plan = state.plans[stage]
        if not tables.stages[stage].computed or plan.kernel != state.plans[main].kernel:
            continue
        blocks = threads = vthreads = reduction_threads = fills = 1.0
        for level in range(plan.depth):
            loop = state.loops[stage, level]
            if loop.annotation == VTHREAD:
                vthreads *= loop.extent
            elif is_thread(loop.annotation):
                threads *= loop.extent
                reduction_threads *= loop.extent if loop.reduces else 1
            elif is_block(loop.annotation):
                blocks *= loop.extent
            elif level < plan.outer_depth:
                fills *= loop.extent
        out.blocks = max(out.blocks, blocks / context.cores)
        out.threads, out.vthreads = max(out.threads, threads), max(out.vthreads, vthreads)
        out.reduction_threads = max(out.reduction_threads, reduction_threads)
        stored = region_elements(tables, state, stage)
        if plan.scope == SHARED:
            out.shared_memory += stored * tables.stages[stage].itemsize / context.l1_bytes
            out.barriers = max(out.barriers, fills)
        elif plan.scope == LOCAL:
            out.local_memory += stored * vthreads
    registers = out.threads * min(out.local_memory + SPARE_REGISTERS, context.registers)
    fitting = 1 // max(
        out.shared_memory,
        registers / REGISTERS,
        out.threads / RESIDENT_THREADS,
        1 / RESIDENT_BLOCKS,
    )
    out.occupancy = min(fitting, out.blocks) * out.threads / RESIDENT_THREADS
