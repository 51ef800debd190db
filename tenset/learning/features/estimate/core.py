"""A statement's cycles on one core, if all its data were in L1."""

import math
from typing import Any

from tenset.learning.features.estimate.sheet import Cpu, Sheet, overlapped
from tenset.learning.features.loops import State
from tenset.learning.features.statement import (
    LINE_BYTES,
    OUTPUT,
    Context,
    Footprints,
    region_elements,
    stride_of,
)
from tenset.learning.features.tables import Tables

_DIVISION_CYCLES = 5  # for as much of a vector as a pipe is wide
_CALL_CYCLES = 20  # of a function of the C library
_FORWARDING_CYCLES = 7  # from a vector's store to its load
_LOOKAHEAD_CYCLES = 16  # a core overlaps the instructions that it issues in so many
_LOOP_INSTRUCTIONS, _ENTRY_INSTRUCTIONS = 3, 4  # for each iteration, and for starting a loop
_MISPREDICTION_CYCLES, _PREDICTED_TURNS = 15, 64  # the end of a longer loop is a surprise
_MOST_PARTIALS, _HALVING_CYCLES = 128, 8
_DECODED_PER_CYCLE = 2.5  # vector instructions of about 7 bytes


def _repeats(sheet: Sheet, stage: int, first: int, end: int) -> float:
    count = 1.0
    for level in range(first, end):
        count *= sheet.turns[stage, level]
    return count


def _moves(state: State, stage: int, level: int, axes: int) -> bool:
    """A loop of another stage moves this one's whole region."""
    axis = state.loops[stage, level].axis
    return axis < 0 or axes >> axis & 1


def _count_formula(
    tables: Tables, state: State, stage: int, cpu: Cpu, sheet: Sheet, own: Any
) -> float:
    """Fills in the arithmetic. Returns the addresses that the body needs at once."""
    row, plan, addresses = tables.stages[stage], state.plans[stage], 0.0
    turns = max(
        min(own.vector / own.pieces / cpu.lanes, 1.0) * cpu.vector_bytes / cpu.width_bytes, 1.0
    )
    for number in range(row.first_part, row.first_part + row.parts):
        part, copies, rows = tables.parts[number], 1.0, 1.0
        for level in range(own.rolled + 1, plan.depth):
            if _moves(state, stage, level, part.axes):
                is_lane = own.first_lane <= level < own.end_lane
                copies *= sheet.turns[stage, level]
                rows *= (
                    1 if is_lane or state.loops[stage, level].reduces else sheet.turns[stage, level]
                )
        level = own.rolled
        while level >= 0 and not _moves(state, stage, level, part.axes):
            level -= 1
        count = copies * _repeats(sheet, stage, 0, level + 1)
        vectors = part.multiplies + part.others
        own.multiplying += count * turns * part.multiplies / cpu.multiply_adds
        own.computing += count * turns * vectors / cpu.vector_operations
        own.waiting += count * part.divisions * _DIVISION_CYCLES * turns
        own.waiting += count * part.calls * _CALL_CYCLES * own.vector / own.pieces
        own.issuing += count * (vectors + part.divisions + (part.scalars if level >= 0 else 0))
        own.code += copies * (vectors + part.divisions + part.scalars)
        if part.scalars and level >= 0:
            addresses = max(addresses, rows)
    if not cpu.fuses:
        additions = row.fused * _repeats(sheet, stage, 0, plan.depth)
        own.computing += additions / cpu.vector_operations
        own.issuing += 2 * additions  # with a copy, since a product overwrites its operand
    return addresses


def _along_lanes(sheet: Sheet, stage: int, slot: int) -> float:
    own = sheet.statements[stage]
    return sheet.elements[stage, own.first_lane, slot] / sheet.elements[stage, own.end_lane, slot]


def _vectors(sheet: Sheet, stage: int, level: int, slot: int) -> float:
    """The distinct registers' worth that an access touches from this level inwards."""
    own, elements = sheet.statements[stage], sheet.elements[stage, level, slot]
    along = _along_lanes(sheet, stage, slot)
    return elements / along * own.pieces if along > 1 and level <= own.first_lane else elements


def _held(state: State, stage: int, slot: int, sheet: Sheet) -> float:
    """The registers that an access takes in the body: what its outermost reuse needs again."""
    own = sheet.statements[stage]
    for level in range(own.rolled + 1, state.plans[stage].depth):
        turns, inside = sheet.turns[stage, level], _vectors(sheet, stage, level + 1, slot)
        again = (turns * inside - _vectors(sheet, stage, level, slot)) / max(turns - 1, 1.0)
        if again > 0.01 and not own.first_lane < level < own.end_lane:
            return again
    return 0.0


def _line_splits(
    tables: Tables, stage: int, slot: int, context: Context, cpu: Cpu, own: Any
) -> float:
    """The share of its vectors that straddle two lines, because its rows are of an odd length."""
    access = tables.accesses[tables.stages[stage].first_access + slot]
    tensor = tables.stages[access.tensor]
    if not access.dimensions or (tensor.is_weight and context.packs_weights):
        return 0.0
    size = tables.dimensions[access.first_dimension + access.dimensions - 1].size
    lanes = min(own.vector, cpu.lanes)
    return 0.0 if size % int(cpu.lanes) == 0 else (lanes - 1) * tensor.itemsize / LINE_BYTES / 2


def _count_accesses(
    tables: Tables,
    state: State,
    stage: int,
    context: Context,
    seen: Footprints,
    cpu: Cpu,
    sheet: Sheet,
    free_registers: float,
) -> None:
    row, own = tables.stages[stage], sheet.statements[stage]
    turns = max(
        min(own.vector / own.pieces / cpu.lanes, 1.0) * cpu.vector_bytes / cpu.width_bytes, 1.0
    )
    body = own.rolled + 1
    for slot in range(row.accesses):
        if sheet.statements[tables.accesses[row.first_access + slot].tensor].is_in_registers:
            continue
        vectors, level = _vectors(sheet, stage, body, slot), own.rolled
        if slot == OUTPUT or vectors <= free_registers:  # it stays there while it does not change
            while (
                level >= state.plans[stage].outer_depth
                and sheet.elements[stage, level, slot] == sheet.elements[stage, level + 1, slot]
            ):
                level -= 1
            free_registers -= vectors if slot and level < own.rolled else 0
        count, along = (
            vectors * _repeats(sheet, stage, 0, level + 1),
            _along_lanes(sheet, stage, slot),
        )
        moves, shuffles = 1.0, 0.0
        if along > 1:
            stride = stride_of(tables, state, stage, own.end_lane - 1, slot, context, seen)
            if stride > 1 or along < own.vector:
                moves = max(min(stride, along / own.pieces), 1.0)
                shuffles = 2 * moves  # only half of the pipes shuffle
            if moves == 1:
                moves += _line_splits(tables, stage, slot, context, cpu, own)
        elif own.vector > 1 and not cpu.fuses:
            shuffles = 1  # it has no broadcast either
        is_folded = slot and vectors >= _repeats(sheet, stage, body, state.plans[stage].depth)
        own.computing += count * shuffles * turns / cpu.vector_operations
        own.issuing += count * (max(shuffles, 0.0 if is_folded else 1.0) + shuffles)
        own.code += vectors * (1 + 2 * shuffles)
        if slot == OUTPUT:
            own.storing += count * moves * turns / cpu.stores
        if slot != OUTPUT or row.axes > row.spatial:
            own.loading += count * moves * (turns if along > 1 else 1) / cpu.loads


def _chain_cycles(tables: Tables, state: State, stage: int, cpu: Cpu, sheet: Sheet) -> float:
    """Each sum waits for its last term. A tile's sums wait at once, as do a few short ones."""
    plan, own, level = state.plans[stage], sheet.statements[stage], state.plans[stage].depth - 1
    while level >= plan.outer_depth and not state.loops[stage, level].reduces:
        level -= 1
    sums, terms = _repeats(sheet, stage, level + 1, plan.depth), 1.0
    latency = cpu.latency_cycles * tables.stages[stage].chain
    latency += _FORWARDING_CYCLES if own.spilled or level < own.rolled else 0
    while level >= plan.outer_depth and state.loops[stage, level].reduces:
        terms *= sheet.turns[stage, level]
        level -= 1
    iterations = _repeats(sheet, stage, 0, plan.depth)
    at_once = _LOOKAHEAD_CYCLES * cpu.instructions * iterations / max(own.issuing, 1.0) / terms
    return iterations * latency / max(sums, at_once) if terms > 1 else 0.0


def _is_across_lanes(tables: Tables, state: State, stage: int, cpu: Cpu) -> bool:
    """Whether it only combines a row's partial results, which backend/across.py does by halves."""
    row, plan = tables.stages[stage], state.plans[stage]
    if cpu.is_stock_tvm or row.accesses != 2 or row.axes != row.spatial + 1 or not plan.depth:
        return False
    last, source = state.loops[stage, plan.depth - 1], tables.accesses[row.first_access + 1].tensor
    is_short = last.extent <= _MOST_PARTIALS and last.extent % 4 == 0
    return last.axis == row.spatial and is_short and tables.stages[source].computed


def count_cycles(
    tables: Tables,
    state: State,
    stage: int,
    context: Context,
    seen: Footprints,
    cpu: Cpu,
    sheet: Sheet,
) -> None:
    row, plan, own = tables.stages[stage], state.plans[stage], sheet.statements[stage]
    own.multiplying = own.computing = own.loading = own.storing = own.issuing = own.waiting = 0
    own.code = 0
    body, bodies = own.rolled + 1, _repeats(sheet, stage, 0, own.rolled + 1)
    statements = _repeats(sheet, stage, body, plan.depth)
    addresses = _count_formula(tables, state, stage, cpu, sheet, own)

    is_summing = own.rolled >= plan.outer_depth and state.loops[stage, own.rolled].reduces
    sums = _vectors(sheet, stage, body, OUTPUT) if is_summing else _held(state, stage, 0, sheet)
    operands = 0.0
    for slot in range(1, row.accesses):
        operands += _held(state, stage, slot, sheet) * (row.second_registers if slot == 2 else 1)
    if sums and operands <= own.pieces * row.second_registers + 1:
        operands = min(operands, sums / own.pieces + 1)  # LLVM may go by columns instead
    if row.second_registers > 2:  # a block's dot products take their operands in turns
        operands = 2 * own.pieces + 1
    needed = sums + operands + row.spare_registers
    # A few values too many already send much of a tile through the stack.
    own.spilled = min(2 * math.sqrt(max(needed - cpu.registers, 0.0) / max(needed, 1.0)), 1.0)
    level = own.rolled
    while level >= plan.outer_depth and state.loops[stage, level].reduces:
        level -= 1
    own.is_in_registers = (
        plan.parent >= 0
        and level < plan.outer_depth
        and region_elements(tables, state, stage) / own.vector * own.pieces <= cpu.registers
    )
    _count_accesses(tables, state, stage, context, seen, cpu, sheet, cpu.registers - needed)

    turns = max(cpu.vector_bytes / cpu.width_bytes, 1.0)
    spills = own.spilled * statements * bodies
    reloads = (max(addresses - cpu.pointers, 0.0) + plan.prefetches) * bodies
    own.loading += (spills * turns + reloads / 2) / cpu.loads
    own.storing += spills * turns / cpu.stores
    own.issuing += 2 * spills + reloads
    repeats, surprises = 1.0, 0.0
    for level in range(body):
        extent = sheet.turns[stage, level]
        if level >= plan.outer_depth:
            own.issuing += repeats * (_ENTRY_INSTRUCTIONS + extent * _LOOP_INSTRUCTIONS)
            surprises += repeats * (extent > _PREDICTED_TURNS)
        repeats *= extent
    is_decoded = own.code <= cpu.decoded_instructions
    own.issuing /= cpu.instructions if is_decoded else _DECODED_PER_CYCLE
    own.waiting = max(own.waiting, _chain_cycles(tables, state, stage, cpu, sheet))
    arithmetic = max(own.multiplying, own.computing, own.waiting)
    own.cycles = overlapped(overlapped(arithmetic, own.issuing), max(own.loading, own.storing))
    own.cycles += surprises * _MISPREDICTION_CYCLES
    if _is_across_lanes(tables, state, stage, cpu):
        vectors = state.loops[stage, plan.depth - 1].extent / cpu.lanes
        own.cycles = _repeats(sheet, stage, 0, plan.depth - 1) * (vectors + _HALVING_CYCLES)
        own.waiting, own.computing, own.loading, own.issuing = own.cycles, 0, 0, 0
