"""A statement's *body*: the straight code inside its last loop that stays a loop."""

import math

from tenset.learning.features.estimate.sheet import Cpu, Sheet
from tenset.learning.features.loops import UNROLL, VECTORIZE, State
from tenset.learning.features.statement import OUTPUT, Context, Footprints, stride_of
from tenset.learning.features.tables import Tables

_MOST_UNROLLED_VECTORS = 8  # of one vectorized loop; backend/vectors.py leaves more as a loop
_LLVM_UNROLLS = 8  # statements: its threshold is 150 instructions, with all their addresses


def copy_footprints(
    tables: Tables, state: State, stage: int, seen: Footprints, sheet: Sheet
) -> None:
    """A gather may read anywhere in its table, but no more of it than it has iterations."""
    row, depth = tables.stages[stage], state.plans[stage].depth
    for slot in range(row.accesses):
        access = tables.accesses[row.first_access + slot]
        itemsize, most = tables.stages[access.tensor].itemsize, max(access.count, 1.0)
        for level in range(depth, -1, -1):
            elements = seen.elements[level, slot]
            kept = min(most / elements, 1.0)
            sheet.elements[stage, level, slot] = elements * kept
            sheet.bytes[stage, level, slot] = seen.bytes[level, slot] * kept
            sheet.run_bytes[stage, level, slot] = seen.runs[level, slot] * itemsize
            most *= state.loops[stage, max(level - 1, 0)].extent


def _pieces(extent: int, lanes: int, cpu: Cpu) -> float:
    """Whole registers, and then a half, a quarter and so on. TVM's own code widens the rest."""
    count, rest = extent // lanes, extent % lanes
    while rest:
        count += 1
        rest = 0 if cpu.is_stock_tvm else rest & (rest - 1)
    return count


def _lanes_found_by_llvm(
    tables: Tables, state: State, stage: int, rolled: int, context: Context, seen: Footprints
) -> int:
    """The loop that stores neighbours: an unrolled one, or else the last. -1 if there is none."""
    plan = state.plans[stage]
    for level in range(plan.depth - 1, max(rolled, plan.outer_depth) - 1, -1):
        if stride_of(tables, state, stage, level, OUTPUT, context, seen) == 1:
            for slot in range(1, tables.stages[stage].accesses):
                if stride_of(tables, state, stage, level, slot, context, seen) > 1:
                    return -1
            return level
    return -1


def _needs_scalars(tables: Tables, state: State, stage: int) -> bool:
    """Whether it divides or tests the lanes' axis, where a shifted tile hides which lanes agree."""
    row, plan, is_shifted = tables.stages[stage], state.plans[stage], False
    axis, tiled = (
        state.loops[stage, plan.depth - 1].axis,
        plan.parent if plan.parent >= 0 else stage,
    )
    whole = tables.extents[row.first_axis + max(axis, 0)]
    if axis >= 0 and tiled != stage and state.covers[stage, plan.outer_depth, axis] >= whole:
        return False  # no shift of its parent's moves them
    for number in range(state.plans[tiled].iterators):
        inner = state.iterators[tiled, number]
        is_shifted = is_shifted or (inner.shifts and inner.axis == axis)
    for number in range(row.first_part, row.first_part + row.parts * is_shifted):
        if tables.parts[number].scalars and tables.parts[number].axes >> axis & 1:
            return True
    return False


def find_body(
    tables: Tables,
    state: State,
    stage: int,
    context: Context,
    seen: Footprints,
    cpu: Cpu,
    sheet: Sheet,
) -> None:
    plan, own = state.plans[stage], sheet.statements[stage]
    lanes, vector, rolled = int(cpu.lanes * tables.stages[stage].narrowness), 1, plan.depth - 1
    for level in range(plan.depth):
        sheet.turns[stage, level] = state.loops[stage, level].extent
    while rolled >= plan.outer_depth:
        loop = state.loops[stage, rolled]
        if loop.annotation != VECTORIZE or loop.reduces:
            break
        vector *= loop.extent
        sheet.turns[stage, rolled] = 1
        rolled -= 1
    own.first_lane, own.end_lane, own.pieces = rolled + 1, plan.depth, _pieces(vector, lanes, cpu)
    if vector > _MOST_UNROLLED_VECTORS * lanes and not cpu.is_stock_tvm:
        rolled += 1
    else:
        copies = 1.0
        while rolled >= plan.outer_depth:
            loop = state.loops[stage, rolled]
            copies *= loop.extent
            is_small = copies <= plan.unroll_limit or copies * own.pieces <= _LLVM_UNROLLS
            if loop.annotation != UNROLL and not (is_small and loop.annotation <= VECTORIZE):
                break
            rolled -= 1
    if vector > 1 and _needs_scalars(tables, state, stage):
        own.pieces, rolled = vector, own.first_lane
    if vector == 1:
        level = _lanes_found_by_llvm(tables, state, stage, rolled, context, seen)
        if level >= 0:
            vector = state.loops[stage, level].extent
            own.first_lane, own.end_lane = level, level + 1
            own.pieces = vector // lanes + min(vector % lanes, math.ceil(vector % lanes / 4 + 0.5))
    if vector > 1:
        sheet.turns[stage, own.first_lane] = own.pieces
    own.rolled, own.vector = rolled, vector
