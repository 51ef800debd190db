"""The lines that each cache misses, and how long a core waits for them.

A loop's iterations share a line if all that one of them touches fits in the cache. Weights were
last read a whole network ago, so they come from memory. Inputs were just written.
"""

import math

from tenset.learning.features.bounds import span
from tenset.learning.features.estimate.sheet import Cpu, Sheet
from tenset.learning.features.layout import PAGE_BYTES
from tenset.learning.features.loops import State
from tenset.learning.features.statement import LINE_BYTES, OUTPUT
from tenset.learning.features.tables import Tables

_ALL_HITS, _NO_HITS = 0.4, 1.5  # footprints over a cache's size; its sets fill unevenly
_FULL_SET = 1.4  # lines over ways, at which none hits; all do at 0.9
_L2_SHARE = 0.6  # the rest holds code, page tables, what is prefetched, and what L1 has
_AHEAD_BYTES = 2048  # that a CPU's prefetchers and store buffer run ahead of a stream
_START_BYTES = 96  # that a prefetcher misses before it sees a stream
_LARGEST_L1_BYTES = 128 << 10  # larger caches hash their sets, or spread them over pages
_PREFETCHED_LINES = 8  # by one body, at most; see backend/prefetch.py


def behind(working: float, fetching: float) -> float:
    """The cycles that a core stalls while it works on what it is fetching, with nothing ahead."""
    return math.sqrt(working * working + fetching * fetching) - working


def hits(fill: float) -> float:
    return min(max((_NO_HITS - fill) / (_NO_HITS - _ALL_HITS), 0.0), 1.0)


def _owner(state: State, stage: int, level: int) -> int:
    """The stage whose own loop this is."""
    while state.plans[stage].outer_depth > level:
        stage = state.plans[stage].parent
    return stage


def _growth(state: State, stage: int, level: int, slot: int, sheet: Sheet) -> float:
    """The lines of the busiest core's iterations of a loop, over those of one."""
    whole = max(sheet.bytes[stage, level, slot] / sheet.bytes[stage, level + 1, slot], 1.0)
    extent = state.loops[stage, level].extent
    return 1 + (min(whole, extent) - 1) * (sheet.taken[stage, level] - 1) / (extent - 1)


def _core_bytes(state: State, stage: int, slot: int, sheet: Sheet) -> float:
    nbytes = sheet.bytes[stage, state.plans[stage].depth, slot]
    for level in range(state.plans[stage].depth):
        nbytes *= _growth(state, stage, level, slot, sheet)
    return nbytes


def _cut(tables: Tables, state: State, stage: int, slot: int, sheet: Sheet) -> tuple[int, int]:
    """The access's dimension that the cores divide, or -1; and the loop at which they do."""
    access = tables.accesses[tables.stages[stage].first_access + slot]
    for level in range(state.plans[stage].depth):
        if sheet.taken[stage, level] < state.loops[stage, level].extent:
            for at in range(access.dimensions):
                outer = span(tables, state, stage, level, access.first_dimension + at)[0]
                if outer > span(tables, state, stage, level + 1, access.first_dimension + at)[0]:
                    return at, level
            return -1, level
    return -1, -1


def _foreign_bytes(tables: Tables, state: State, stage: int, slot: int, sheet: Sheet) -> float:
    """Those that the busiest core takes from other cores' caches, or that they take from it."""
    tensor = tables.accesses[tables.stages[stage].first_access + slot].tensor
    if not tables.stages[tensor].computed or state.plans[tensor].parent >= 0:
        return 0.0
    writer, threads = (
        sheet.statements[tensor],
        sheet.statements[sheet.statements[stage].root].threads,
    )
    cut, level = _cut(tables, state, stage, slot, sheet)
    nbytes = _core_bytes(state, stage, slot, sheet) * sheet.statements[stage].filled
    if slot == OUTPUT:  # where their parts are interleaved, prefetchers snatch each other's lines
        writer.cut = cut
        if cut < 0:
            return 0.0
        run_bytes = sheet.run_bytes[stage, level, slot] * sheet.taken[stage, level]
        return nbytes * min(_START_BYTES * state.loops[stage, level].extent / run_bytes, 1.0)
    if cut == writer.cut and (cut >= 0 or threads * writer.threads == 1):
        return max(nbytes - sheet.bytes[stage, 0, slot] / writer.threads, 0.0)
    return nbytes * (1 - 1 / max(writer.threads, threads))


def add_footprints(tables: Tables, state: State, stage: int, sheet: Sheet) -> None:
    """To those of the loops around it. A stage inside a loop counts there for its readers too."""
    row, own = tables.stages[stage], sheet.statements[stage]
    root, cycles = sheet.statements[own.root], own.cycles * own.filled * own.share
    root.nest_cycles += cycles
    for level in range(state.plans[stage].depth):
        owner = _owner(state, stage, level)
        sheet.cycles_inside[owner, level] += cycles
        for slot in range(row.accesses):
            tensor = tables.accesses[row.first_access + slot].tensor
            is_counted = (
                slot and tables.stages[tensor].computed and state.plans[tensor].outer_depth > level
            )
            if not (is_counted or sheet.statements[tensor].is_in_registers):
                sheet.footprint_bytes[owner, level] += sheet.bytes[stage, level + 1, slot]
    for slot in range(row.accesses):
        touched = sheet.statements[tables.accesses[row.first_access + slot].tensor]
        touched.core_bytes = max(touched.core_bytes, _core_bytes(state, stage, slot, sheet))


def _hits_in_sets(
    stage: int, level: int, slot: int, period: int, capacity: float, sheet: Sheet
) -> float:
    """Short runs that lie a power of two apart crowd into a few sets. Rows of 4 KiB all share one,
    so a tile of more rows than it has ways misses at every load."""
    sets = max(sheet.run_bytes[stage, level + 1, slot], LINE_BYTES) / period
    fill = sheet.bytes[stage, level + 1, slot] / sets / capacity
    return min(max((_FULL_SET - fill) * 2, 0.0), 1.0) if sets < 1 else 1.0


def _stays_in_registers(state: State, stage: int, level: int, slot: int, sheet: Sheet) -> bool:
    """Whether a loop's iterations are one vector's, or are unrolled and use the same elements."""
    own, fresh = (
        sheet.statements[stage],
        sheet.elements[stage, level + 1, slot] * state.loops[stage, level].extent,
    )
    return level > own.rolled and (
        own.first_lane <= level < own.end_lane or sheet.elements[stage, level, slot] < fresh
    )


def _missed_bytes(
    tables: Tables,
    state: State,
    stage: int,
    slot: int,
    capacity: float,
    since_bytes: float,
    sheet: Sheet,
) -> float:
    """Of the busiest core. `since_bytes` were touched since a whole tensor last was."""
    plan, access = state.plans[stage], tables.accesses[tables.stages[stage].first_access + slot]
    is_private = tables.stages[access.tensor].computed and state.plans[access.tensor].parent >= 0
    made_at = state.plans[access.tensor].outer_depth if is_private else 0
    last = access.first_dimension + access.dimensions - 1
    pitch = tables.dimensions[last].size if access.dimensions else 1
    pitch = (
        state.covers[access.tensor, made_at, max(access.dimensions - 1, 0)] if is_private else pitch
    )
    period = math.gcd(int(pitch * tables.stages[access.tensor].itemsize), PAGE_BYTES)
    missed = distinct = sheet.bytes[stage, plan.depth, slot]
    for level in range(plan.depth - 1, made_at - 1, -1):
        kept = hits(sheet.footprint_bytes[_owner(state, stage, level), level] / capacity)
        if capacity <= _LARGEST_L1_BYTES:
            kept = min(kept, _hits_in_sets(stage, level, slot, period, capacity, sheet))
        kept = 1.0 if _stays_in_registers(state, stage, level, slot, sheet) else kept
        growth = _growth(state, stage, level, slot, sheet)
        missed *= growth + (1 - kept) * (sheet.taken[stage, level] - growth)
        distinct *= growth
    if made_at:
        since_bytes = sheet.footprint_bytes[_owner(state, stage, made_at - 1), made_at - 1]
    missed -= distinct * hits(since_bytes / capacity)
    for level in range(made_at):
        missed *= sheet.taken[stage, level]
    return missed * sheet.statements[stage].filled


def _burst(state: State, stage: int, slot: int, sheet: Sheet) -> tuple[float, float, float]:
    """The loops that read about as much as a CPU fetches ahead: all that they read on one core, if
    nothing is kept between them; the cycles of all in them; and their contiguous bytes."""
    plan, own = state.plans[stage], sheet.statements[stage]
    level = min(max(own.rolled, 0), plan.depth)
    while level and (
        sheet.bytes[stage, level, slot] < _AHEAD_BYTES
        or (level > plan.outer_depth and state.loops[stage, level - 1].reduces)
    ):
        level -= 1
    nbytes = sheet.bytes[stage, min(level + 1, plan.depth), slot] * own.filled
    if level == plan.depth:
        return nbytes, own.cycles * own.filled * own.share, sheet.run_bytes[stage, level, slot]
    nbytes *= _growth(state, stage, level, slot, sheet)
    for outer in range(level):
        nbytes *= sheet.taken[stage, outer]
    return (
        nbytes,
        sheet.cycles_inside[_owner(state, stage, level), level],
        sheet.run_bytes[stage, level, slot],
    )


def _burst_stalls(working: float, share: float, fetching: float) -> float:
    """What it adds that all the fetching falls in this share of the work. A panel of weights is
    fetched by the first of the tiles that use it, and the others wait for nothing."""
    return behind(working * min(share, 1.0), fetching) - behind(working, fetching)


def _unprefetched(
    state: State, stage: int, slot: int, missed: float, read: float, sheet: Sheet
) -> float:
    """The share of a weight's missed bytes that no prefetch asks for; see backend/prefetch.py."""
    level = sheet.statements[stage].rolled
    if level < 0 or not state.plans[stage].prefetches:
        return 1.0
    wanted = sheet.bytes[stage, level + 1, slot] * min(missed / read, 1.0)
    while level and sheet.bytes[stage, level - 1, slot] > sheet.bytes[stage, level, slot]:
        level -= 1
    first_block = min(sheet.bytes[stage, level, slot] / max(missed, 1.0), 1.0)
    return 1 - (1 - first_block) * min(_PREFETCHED_LINES * LINE_BYTES / max(wanted, 1.0), 1.0)


def add_traffic(
    tables: Tables, state: State, stage: int, kernel_bytes: float, cpu: Cpu, sheet: Sheet
) -> None:
    """To its root's. `kernel_bytes` are all that one core touches."""
    row, root = tables.stages[stage], sheet.statements[sheet.statements[stage].root]
    l2_bytes, l3_bytes = cpu.l2_bytes * _L2_SHARE, cpu.l3_bytes / cpu.cores + cpu.l2_bytes
    for slot in range(row.accesses):
        tensor = tables.accesses[row.first_access + slot].tensor
        if sheet.statements[tensor].is_in_registers:
            continue
        is_weight = tables.stages[tensor].is_weight
        since = kernel_bytes + cpu.network_weight_bytes / cpu.cores * is_weight
        l1 = _missed_bytes(tables, state, stage, slot, cpu.l1_bytes, since, sheet)
        l2 = min(_missed_bytes(tables, state, stage, slot, l2_bytes, since, sheet), l1)
        l3 = min(_missed_bytes(tables, state, stage, slot, l3_bytes, since, sheet), l2)
        read, working, run_bytes = _burst(state, stage, slot, sheet)
        moves = 2.0 if slot == OUTPUT else 1.0  # a store reads its line, and later writes it back
        scattered = moves * (1 + _START_BYTES / max(run_bytes, LINE_BYTES))
        near, far = scattered * l1 / cpu.l2_rate, scattered * (l2 - l3) / cpu.l3_rate
        cold = scattered * l3 / cpu.memory_rate
        root.near += near
        root.far += far
        root.cold += cold
        root.cold_bytes += moves * min(l3 * root.threads, sheet.bytes[stage, 0, slot])
        root.foreign += _foreign_bytes(tables, state, stage, slot, sheet) / cpu.neighbour_rate
        unasked = _unprefetched(state, stage, slot, l2, read, sheet) if is_weight else 1.0
        root.stalls += _burst_stalls(working, l2 / read, far + cold) * unasked
