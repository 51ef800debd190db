"""The busiest core's share of each statement. program/sharing.py is the rule that this follows."""

import math

from tenset.learning.features.estimate.sheet import Cpu, Sheet
from tenset.learning.features.loops import INNER, PARALLEL, State
from tenset.learning.features.tables import Tables
from tenset.program.sharing import LEAST_ITERATIONS, PLENTY_OF_JOBS

_MESSAGE_CYCLES = 400  # for a line to go from one core to another
_LAUNCH_MESSAGES = 5  # the notice, the closure, a range, and the count of what is done, and back
_START_CYCLES = 300.0  # of a parallel loop on one thread: its bounds, and prefetching its code
_UNEVEN_SPEED = 0.02  # by which one of two cores is usually behind


def launch_cycles(is_parallel: bool, threads: float, cpu: Cpu) -> float:
    """tenset's pool gathers its threads in groups. TVM's hands each one its task in turn."""
    if threads < 2:
        return _START_CYCLES * is_parallel
    return _MESSAGE_CYCLES * (
        _LAUNCH_MESSAGES + (threads if cpu.has_even_shares else math.sqrt(threads))
    )


def busiest(jobs: float, cpu: Cpu) -> float:
    """The jobs of the last core to finish. Others take over from a slow one, by whole jobs."""
    even = math.ceil(jobs / cpu.cores - 1e-6)
    return even + min(_UNEVEN_SPEED * even, 0.5) * (jobs > 1 and cpu.cores > 1)


def _filled(state: State, stage: int) -> float:
    """7 tiles in blocks of 4 are 8, but a test skips the last."""
    filled = 1.0
    for number in range(state.plans[stage].iterators):
        inner = state.iterators[stage, number]
        if inner.kind == INNER and not inner.shifts:
            pieces = inner.extent * state.iterators[stage, number - 1].extent
            filled *= state.iterators[stage, inner.source].extent / pieces
    return filled


def _find_jobs(tables: Tables, state: State, stage: int, cpu: Cpu, sheet: Sheet) -> float:
    plan, own = state.plans[stage], sheet.statements[stage]
    level, jobs, hosting, inside = 0, 1.0, plan.depth + 1, 1.0
    while level < plan.depth and state.loops[stage, level].annotation != PARALLEL:
        level += 1
    own.first_job = level
    while level < plan.depth and state.loops[stage, level].annotation == PARALLEL:
        jobs *= state.loops[stage, level].extent
        level += 1
    if level == own.first_job:  # its own extent may be 1
        for position in range(plan.loops):
            leaf = state.iterators[stage, state.leaves[stage, position]]
            if leaf.annotation == PARALLEL and level == plan.depth and not cpu.has_even_shares:
                own.first_job = level = leaf.depth
    for other in range(stage):
        if tables.stages[other].computed and state.plans[other].parent == stage:
            hosting = min(hosting, state.plans[other].outer_depth)
    for inner in range(level, plan.depth):
        inside *= state.loops[stage, inner].extent
    while level < min(hosting, plan.depth) and jobs < PLENTY_OF_JOBS and not cpu.has_even_shares:
        loop = state.loops[stage, level]
        is_small = hosting > plan.depth and (inside < LEAST_ITERATIONS or level == plan.depth - 1)
        if loop.annotation or loop.reduces or is_small:
            break
        jobs *= loop.extent
        inside /= loop.extent
        level += 1
    own.end_job = level
    return jobs


def share_out(tables: Tables, state: State, stage: int, cpu: Cpu, sheet: Sheet) -> None:
    """After the stage that it is computed in."""
    plan, own = state.plans[stage], sheet.statements[stage]
    for level in range(plan.depth):
        sheet.taken[stage, level] = state.loops[stage, level].extent
    own.filled = _filled(state, stage)
    if plan.parent >= 0:
        parent = sheet.statements[plan.parent]
        own.root, own.share, own.filled = parent.root, parent.share, own.filled * parent.filled
        for level in range(plan.outer_depth):
            sheet.taken[stage, level] = sheet.taken[plan.parent, level]
        return
    count = _find_jobs(tables, state, stage, cpu, sheet)
    jobs = max(count * own.filled, 1.0)
    taken = min(busiest(count, cpu), jobs) if cpu.has_even_shares else busiest(jobs, cpu)
    own.root, own.share, own.threads = stage, taken / jobs, min(count, cpu.cores)
    own.launches, own.is_parallel, left = 1, count > 1, own.share
    for level in range(own.end_job):  # of 4 rows of 8 tiles, a quarter is one row
        extent = state.loops[stage, level].extent
        if level < own.first_job:
            own.launches *= extent
        else:
            sheet.taken[stage, level] = min(max(extent * left, 1.0), extent)
            left *= extent / sheet.taken[stage, level]
