"""The features of one statement, compiled. `names.py` explains each of them."""

import math
from typing import Any, NamedTuple

import numpy as np

from tenset.learning.features.bounds import span
from tenset.learning.features.loops import PARALLEL, UNROLL, VECTORIZE, State
from tenset.learning.features.tables import Tables

LINE_BYTES = 64  # of a cache
OUTPUT, A, B = 0, 1, 2


class Context(NamedTuple):
    lanes: float
    registers: float
    cores: float
    l1_bytes: float
    l2_bytes: float
    task_flops: float
    peak_cycles: float  # of the task's arithmetic, with two FMA units in each core
    packs_weights: bool


class Footprints(NamedTuple):
    """[level, access]: what the statement touches from that level inwards."""

    elements: np.ndarray
    runs: np.ndarray  # contiguous elements
    bytes: np.ndarray  # in whole cache lines
    total_bytes: np.ndarray  # [level]
    repeats: np.ndarray  # [level]: iterations of the loops outside it


def region_elements(tables: Tables, state: State, stage: int) -> float:
    elements = 1.0
    for axis in range(tables.stages[stage].spatial):
        elements *= state.covers[stage, state.plans[stage].outer_depth, axis]
    return elements


def _measure(tables: Tables, state: State, stage: int, context: Context, seen: Footprints) -> None:
    row, depth = tables.stages[stage], state.plans[stage].depth
    seen.repeats[0] = 1
    for level in range(depth + 1):
        seen.total_bytes[level] = 0
        if level:
            seen.repeats[level] = seen.repeats[level - 1] * state.loops[stage, level - 1].extent
        for slot in range(row.accesses, B + 1):
            seen.elements[level, slot] = seen.runs[level, slot] = seen.bytes[level, slot] = 0
    for slot in range(row.accesses):
        access = tables.accesses[row.first_access + slot]
        tensor, owner = tables.stages[access.tensor], state.plans[access.tensor]
        is_private = owner.parent >= 0
        stored = region_elements(tables, state, access.tensor) if is_private else tensor.size
        for level in range(depth + 1):
            elements = run = 1.0
            is_dense = True
            for axis in range(access.dimensions - 1, -1, -1):
                width, distinct = span(tables, state, stage, level, access.first_dimension + axis)
                elements *= distinct
                if is_dense:
                    run *= distinct if width == distinct else 1
                    size = tables.dimensions[access.first_dimension + axis].size
                    is_dense = distinct >= (
                        state.covers[access.tensor, owner.outer_depth, axis] if is_private else size
                    )
            elements = min(elements, stored)
            run = elements if tensor.is_weight and context.packs_weights else min(run, elements)
            lines = elements / run * math.ceil(run * tensor.itemsize / LINE_BYTES)
            seen.elements[level, slot], seen.runs[level, slot] = elements, run
            seen.bytes[level, slot] = lines * LINE_BYTES
            seen.total_bytes[level] += lines * LINE_BYTES


def stride_of(
    tables: Tables,
    state: State,
    stage: int,
    level: int,
    slot: int,
    context: Context,
    seen: Footprints,
) -> float:
    row = tables.stages[stage]
    if level < 0 or slot >= row.accesses:
        return 0.0
    loop, access = state.loops[stage, level], tables.accesses[row.first_access + slot]
    owner = state.plans[access.tensor]
    if loop.axis < 0 or (tables.stages[access.tensor].is_weight and context.packs_weights):
        inside = seen.elements[level + 1, slot]
        return inside if seen.elements[level, slot] > inside else 0.0
    stride, pitch = 0.0, 1.0
    for axis in range(access.dimensions - 1, -1, -1):
        dimension = tables.dimensions[access.first_dimension + axis]
        for number in range(dimension.first_term, dimension.first_term + dimension.terms):
            term = tables.terms[number]
            if term.axis == loop.axis:
                stride += pitch * term.factor * (loop.step // term.divisor % term.modulus)
        pitch *= (
            state.covers[access.tensor, owner.outer_depth, axis]
            if owner.parent >= 0
            else dimension.size
        )
    return stride


def _fitting_level(seen: Footprints, depth: int, capacity: float) -> int:
    """The loop whose single iterations fit the cache, so that it loads each line once."""
    level = 0
    while level < depth and seen.total_bytes[level + 1] > capacity:
        level += 1
    return level


def _describe_memory(
    state: State, stage: int, rolled: int, context: Context, seen: Footprints, out: Any
) -> None:
    depth = state.plans[stage].depth
    level = _fitting_level(seen, depth, context.l1_bytes)
    scale = seen.repeats[level] / seen.repeats[depth] * context.lanes
    out.l1_traffic = seen.total_bytes[level] * scale
    out.l1_traffic_a, out.l1_traffic_b = seen.bytes[level, A] * scale, seen.bytes[level, B] * scale
    level = _fitting_level(seen, depth, context.l2_bytes)
    scale = seen.repeats[level] / seen.repeats[depth] * context.lanes
    out.l2_traffic = seen.total_bytes[level] * scale
    out.l2_traffic_a, out.l2_traffic_b = seen.bytes[level, A] * scale, seen.bytes[level, B] * scale
    out.l2_fill = seen.total_bytes[min(level + 1, depth)] / context.l2_bytes
    for level in range(rolled + 1):
        distance = seen.total_bytes[level + 1] / context.l1_bytes
        if seen.elements[level, A] == seen.elements[level + 1, A] > 0:
            out.reuse_distance_a, out.reuse_a = distance, state.loops[stage, level].extent
        if seen.elements[level, B] == seen.elements[level + 1, B] > 0:
            out.reuse_distance_b, out.reuse_b = distance, state.loops[stage, level].extent


def _describe_threads(
    state: State, stage: int, context: Context, seen: Footprints, out: Any
) -> None:
    jobs = 1.0
    out.core_traffic = 1
    for level in range(state.plans[stage].depth):
        loop = state.loops[stage, level]
        if loop.annotation >= PARALLEL:
            if jobs == 1:
                out.parallel_launches = seen.repeats[level]
            if jobs < context.cores:
                # The cores share this loop in blocks; what it does not move, each of them loads.
                sharers = min(context.cores / jobs, loop.extent)
                inside, whole = seen.total_bytes[level + 1], seen.total_bytes[level]
                repeated = max(inside * loop.extent - whole, 0.0) / (loop.extent - 1)
                out.core_traffic = jobs * (whole + repeated * (sharers - 1)) / seen.total_bytes[0]
            jobs *= loop.extent
    out.parallel_jobs = jobs / context.cores
    out.parallel_balance = out.parallel_jobs / math.ceil(out.parallel_jobs)


def _describe_tile(
    tables: Tables,
    state: State,
    stage: int,
    rolled: int,
    width: float,
    context: Context,
    seen: Footprints,
    out: Any,
) -> None:
    """The accumulators inside the innermost reduction loop. `width` is the lanes in use."""
    plan = state.plans[stage]
    innermost = -1
    for level in range(plan.outer_depth, plan.depth):
        if state.loops[stage, level].reduces:
            if innermost < 0:
                out.reduction_outputs = seen.bytes[level, OUTPUT] / context.l1_bytes
            innermost = level
    if innermost < 0:
        return
    tile = innermost + 1
    accumulators = seen.elements[tile, OUTPUT] / width
    loads_a, loads_b = seen.elements[tile, A], seen.elements[tile, B]
    loads_a /= width if out.inner_stride_a == 1 else 1
    loads_b /= width if out.inner_stride_b == 1 else 1
    out.tile = accumulators / context.registers
    out.tile_run = seen.runs[tile, OUTPUT] / context.lanes
    row = tables.stages[stage]
    operands = min(loads_a, loads_b * row.second_registers) + 1 + row.spare_registers
    out.tile_pressure = (accumulators + operands) / context.registers
    out.tile_loads = (loads_a + loads_b) / accumulators
    out.tile_is_unrolled = rolled < tile
    out.reduction_inner = state.loops[stage, innermost].extent
    out.reduction_stride_a = stride_of(tables, state, stage, innermost, A, context, seen)
    out.reduction_stride_b = stride_of(tables, state, stage, innermost, B, context, seen)
    out.tile_lifetime = 1
    while innermost >= plan.outer_depth and state.loops[stage, innermost].reduces:
        out.tile_lifetime *= state.loops[stage, innermost].extent
        innermost -= 1


def _estimate_cycles(loads: float, context: Context, out: Any) -> float:
    """For one vector statement: two FMA units of latency 4, two loads and one store a cycle."""
    arithmetic = out.flops / 4 + out.math_calls * 6
    overhead = (1 + out.conditions + out.divisions) / out.unrolled / 2
    gathers = out.vector_gathers * min(out.vector_length, 1) * context.lanes / 2
    if not out.tile_lifetime:
        return max(arithmetic, loads / 2, 1.0) + overhead + gathers
    in_registers = out.tile_is_unrolled and out.tile_pressure <= 1
    memory = max(out.tile_loads / 2, 0.0 if in_registers else 1.0)
    latency = 4 / (out.tile * context.registers)
    return max(arithmetic, memory, latency) + overhead / 4 + gathers / 4 + 2 / out.tile_lifetime


def describe_statement(
    tables: Tables, state: State, stage: int, context: Context, seen: Footprints, out: Any
) -> None:
    """Fill in `out`, which starts as zeros."""
    row, plan = tables.stages[stage], state.plans[stage]
    depth = plan.depth
    _measure(tables, state, stage, context, seen)
    iterations, loads = seen.repeats[depth], 0.0
    out.reduction = 1
    for axis in range(row.spatial, row.axes):
        out.reduction *= tables.extents[row.first_axis + axis]
    out.iterations = iterations / context.task_flops
    out.redundancy = iterations / (row.size * out.reduction)
    out.flops, out.math_calls = row.flops, row.math_calls
    out.conditions, out.divisions = row.conditions, row.divisions
    out.depth, out.outer_depth, out.unroll_limit = depth, plan.outer_depth, plan.unroll_limit
    out.region = region_elements(tables, state, stage) * row.itemsize / context.l1_bytes
    out.tail_tests, out.tail_shifts = plan.tail_tests, plan.tail_shifts
    out.prefetches = plan.prefetches

    vector, rolled = 1.0, depth - 1
    while rolled >= plan.outer_depth and state.loops[stage, rolled].annotation == VECTORIZE:
        vector *= state.loops[stage, rolled].extent
        rolled -= 1
    registers = math.ceil(vector / context.lanes)
    width = vector / registers
    out.vector_length, out.vector_use = vector / context.lanes, width / context.lanes
    for slot in range(row.accesses):
        loads += tables.accesses[row.first_access + slot].count if slot else 0
        if vector > 1 and stride_of(tables, state, stage, depth - 1, slot, context, seen) > 1:
            out.vector_gathers += 1
    copies = 1.0
    while rolled >= plan.outer_depth:
        loop = state.loops[stage, rolled]
        is_automatic = loop.annotation == 0 and copies * loop.extent <= plan.unroll_limit
        if loop.annotation != UNROLL and not is_automatic:
            break
        copies *= loop.extent
        rolled -= 1
    out.unrolled = copies * registers
    body, capacity = rolled + 1, context.lanes * context.registers
    out.unrolled_outputs = seen.elements[body, OUTPUT] / capacity
    out.unrolled_a, out.unrolled_b = (
        seen.elements[body, A] / capacity,
        seen.elements[body, B] / capacity,
    )
    out.unrolled_reuse = (
        copies
        * vector
        / (seen.elements[body, OUTPUT] + seen.elements[body, A] + seen.elements[body, B])
    )
    out.unrolled_run = seen.runs[body, OUTPUT] / context.lanes
    if rolled >= 0:
        out.rolled_extent = state.loops[stage, rolled].extent
        out.rolled_reduces = state.loops[stage, rolled].reduces
    if depth > 0:
        out.inner_extent = state.loops[stage, depth - 1].extent / context.lanes
        out.inner_reduces = state.loops[stage, depth - 1].reduces
    if depth > 1:
        out.second_extent = state.loops[stage, depth - 2].extent
        out.second_reduces = state.loops[stage, depth - 2].reduces
    if depth > 2:
        out.third_extent = state.loops[stage, depth - 3].extent
    out.inner_stride_output = stride_of(tables, state, stage, depth - 1, OUTPUT, context, seen)
    out.inner_stride_a = stride_of(tables, state, stage, depth - 1, A, context, seen)
    out.inner_stride_b = stride_of(tables, state, stage, depth - 1, B, context, seen)
    out.second_stride_output = stride_of(tables, state, stage, depth - 2, OUTPUT, context, seen)
    out.second_stride_a = stride_of(tables, state, stage, depth - 2, A, context, seen)
    out.second_stride_b = stride_of(tables, state, stage, depth - 2, B, context, seen)

    _describe_tile(tables, state, stage, rolled, width, context, seen, out)
    _describe_threads(state, stage, context, seen, out)
    _describe_memory(state, stage, rolled, context, seen, out)
    out.instructions = _estimate_cycles(loads, context, out) / width * context.lanes
    # L2 and L3 deliver about 32 and 12 bytes a cycle, and partly while the core computes.
    waiting = out.l1_traffic / 32 + out.l2_traffic * out.core_traffic / 12
    cycles = max(out.instructions, waiting) + min(out.instructions, waiting) / 4
    scale = (
        iterations / context.lanes / (context.cores * out.parallel_balance) / context.peak_cycles
    )
    out.compute_time = out.instructions * scale
    out.time = cycles * scale
    if plan.parent < 0:
        out.time += out.parallel_launches * 3000 / context.peak_cycles
