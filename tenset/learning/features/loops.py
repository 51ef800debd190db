"""Replay encoded steps, compiled: the fast twin of `program/replay.py`.

Code comes from users' logs and nothing here is bounds-checked for us, so every position is tested.
"""

from typing import NamedTuple

import numpy as np

from tenset.learning.features.encode import (
    ANNOTATE,
    ATTACH,
    FETCH,
    FUSE,
    INSERT,
    JOB_COUNT,
    KEYS,
    QUERIES,
    REORDER,
    ROOT,
    SHIFT,
    SPLIT,
    UNROLL_LIMIT,
)
from tenset.learning.features.tables import GLOBAL, Tables, record_of
from tenset.program.steps import MAX_ITERATORS, Annotation

# Plain integers for the compiler. Blocks and threads alternate from BLOCK_X to THREAD_Z.
UNROLL, VECTORIZE, PARALLEL, VTHREAD, BLOCK_X, THREAD_X, _, _, _, THREAD_Z, TENSORIZE = map(
    int, list(Annotation)[1:]
)
MAX_DEPTH = 48  # loops of extent over 1 around one statement

# An iterator is an axis, a piece of a split (`source` is the whole; the inner piece follows the
# outer one), a fuse of `source` and `other`, or a fuse of nothing.
AXIS, OUTER, INNER, FUSED, SINGLE = range(5)
ITERATOR = record_of(
    "kind source other length reduces annotation shifts extent axis step depth cover is_bound scope"
)
PLAN = record_of(
    "iterators loops parent parent_iterator restarts is_bound scope kernel unroll_limit prefetches "
    "outer_depth depth tail_tests tail_shifts running_keys query_tile jobs"
)
LOOP = record_of("extent annotation reduces axis step iterator")


class State(NamedTuple):
    """Working memory, reused from program to program. The first index is the stage."""

    plans: np.ndarray
    iterators: np.ndarray
    leaves: np.ndarray  # the iterators that are loops now
    loops: np.ndarray  # all that surround the statement, with fused ones taken apart
    covers: np.ndarray  # [stage, level, axis]: values that the axis takes from that level inwards
    # A second half of `covers` has the same, when all threads of a block count as inner loops.
    positions: np.ndarray  # the stage that each number in a step means
    spare: np.ndarray


def new_state(tables: Tables) -> State:
    count, axes = len(tables.stages), int(tables.stages["axes"].max())
    return State(
        np.zeros(count, PLAN),
        np.zeros((count, MAX_ITERATORS + axes), ITERATOR),
        np.zeros((count, MAX_ITERATORS + axes), np.int64),
        np.zeros((count, MAX_DEPTH), LOOP),
        np.zeros((2 * count, MAX_DEPTH + 1, axes + 1), np.int64),
        np.zeros(count, np.int64),
        np.zeros(MAX_ITERATORS + axes, np.int64),
    )


def is_block(annotation: int) -> bool:
    return BLOCK_X <= annotation < THREAD_Z and annotation % 2 == BLOCK_X % 2


def is_thread(annotation: int) -> bool:
    """Virtual ones too."""
    return VTHREAD <= annotation <= THREAD_Z and annotation % 2 == THREAD_X % 2


def _add(state: State, stage: int, kind: int, source: int, other: int, length: int) -> int:
    number = state.plans[stage].iterators
    state.plans[stage].iterators += 1
    new = state.iterators[stage, number]
    new.kind, new.source, new.other, new.length = kind, source, other, length
    new.annotation, new.shifts = 0, 0
    new.reduces = state.iterators[stage, source].reduces | state.iterators[stage, other].reduces
    for plan in state.plans:
        moves = kind != OUTER and plan.parent == stage
        if moves and (plan.parent_iterator == source or plan.parent_iterator == other):
            plan.parent_iterator = number
    return number


def _split(state: State, stage: int, code: np.ndarray, at: int, count: int) -> bool:
    plan, loop, from_inner, pieces = state.plans[stage], code[at], code[at + 1], count - 2
    if pieces < 1 or plan.iterators + 2 * pieces > MAX_ITERATORS:
        return False
    rest = state.leaves[stage, loop]
    for position in range(plan.loops - 1, loop, -1):
        state.leaves[stage, position + pieces] = state.leaves[stage, position]
    plan.loops += pieces
    for piece in range(pieces):
        length = code[at + count - 1 - piece] if from_inner else code[at + 2 + piece]
        if length < 1:
            return False
        outer = _add(state, stage, OUTER, rest, rest, 0 if from_inner else length)
        inner = _add(state, stage, INNER, rest, rest, length if from_inner else 0)
        if from_inner:
            state.leaves[stage, loop + pieces - piece], rest = inner, outer
        else:
            state.leaves[stage, loop + piece], rest = outer, inner
    state.leaves[stage, loop if from_inner else loop + pieces] = rest
    return True


def _fuse(state: State, stage: int, code: np.ndarray, at: int, count: int) -> bool:
    plan, first = state.plans[stage], code[at]
    if first + count > plan.loops or plan.iterators + count - 1 > MAX_ITERATORS:
        return False
    for part in range(1, count):
        if code[at + part] != first + part:
            return False
        state.leaves[stage, first] = _add(
            state, stage, FUSED, state.leaves[stage, first], state.leaves[stage, first + part], 0
        )
    plan.loops -= count - 1
    for position in range(first + 1, plan.loops):
        state.leaves[stage, position] = state.leaves[stage, position + count - 1]
    return True


def _add_single(state: State, stage: int) -> bool:
    plan = state.plans[stage]
    if plan.iterators >= MAX_ITERATORS:
        return False
    for position in range(plan.loops, 0, -1):
        state.leaves[stage, position] = state.leaves[stage, position - 1]
    state.leaves[stage, 0] = plan.iterators
    new = state.iterators[stage, plan.iterators]
    new.kind, new.reduces, new.annotation, new.shifts = SINGLE, 0, 0, 0
    plan.iterators += 1
    plan.loops += 1
    return True


def _reorder(state: State, stage: int, code: np.ndarray, at: int, count: int) -> bool:
    if count != state.plans[stage].loops:
        return False
    for position in range(count):
        state.spare[position] = state.leaves[stage, position]
    for position in range(count):
        old = code[at + position]
        if old < 0 or old >= count or state.spare[old] < 0:
            return False
        state.leaves[stage, position], state.spare[old] = state.spare[old], -1
    return True


def replay(tables: Tables, state: State, code: np.ndarray, at: int, end: int) -> bool:
    for stage in range(len(tables.stages)):
        plan, row = state.plans[stage], tables.stages[stage]
        plan.iterators = plan.loops = row.axes
        plan.parent, plan.restarts, plan.unroll_limit, plan.prefetches = -1, row.restarts, 0, 0
        plan.is_bound, plan.scope = 0, GLOBAL
        plan.running_keys = plan.query_tile = plan.jobs = 0
        for axis in range(row.axes):
            root = state.iterators[stage, axis]
            root.kind, root.reduces, root.annotation, root.shifts = AXIS, axis >= row.spatial, 0, 0
            state.leaves[stage, axis] = axis
        state.positions[stage] = tables.order[stage]
    present = tables.initial_stages
    while at < end:
        kind, position, count = code[at], code[at + 1], code[at + 2]
        first, at = at + 3, at + 3 + count
        if position < 0 or position >= present:
            return False
        stage = state.positions[position]
        plan = state.plans[stage]
        if kind == INSERT:
            for later in range(present, position + code[first], -1):
                state.positions[later] = state.positions[later - 1]
            state.positions[position + code[first]] = tables.order[present]
            present += 1
            plan.restarts -= 1 - code[first]
        elif plan.restarts:
            continue  # a CHW or RF will replace these loops, and the tables hold the outcome
        elif tables.stages[stage].is_input:
            return False
        elif kind == FUSE and count == 0:
            if not _add_single(state, stage):
                return False
        elif kind == ROOT:
            plan.parent = -1
        elif kind == UNROLL_LIMIT:
            plan.unroll_limit = max(code[first + 1], 0)
        elif kind == KEYS:
            plan.running_keys = code[first + 1]
        elif kind == QUERIES:
            plan.query_tile = code[first + 1]
        elif kind == JOB_COUNT:
            plan.jobs = code[first + 1]
        elif kind == REORDER:
            if not _reorder(state, stage, code, first, count):
                return False
        elif kind == ATTACH:
            if code[first] <= position or code[first] >= present:
                return False
            plan.parent, loop = state.positions[code[first]], code[first + 1]
            if state.plans[plan.parent].restarts:
                plan.parent_iterator = -1  # a loop that will not last
            elif loop < 0 or loop >= state.plans[plan.parent].loops:
                return False
            else:
                plan.parent_iterator = state.leaves[plan.parent, loop]
        elif code[first] < 0 or code[first] >= plan.loops:
            return False
        elif kind == ANNOTATE:
            if code[first + 1] < 0 or code[first + 1] > TENSORIZE:
                return False
            plan.is_bound |= VTHREAD <= code[first + 1] <= THREAD_Z
            state.iterators[stage, state.leaves[stage, code[first]]].annotation = code[first + 1]
        elif kind == SHIFT:
            state.iterators[stage, state.leaves[stage, code[first]]].shifts = 1
        elif kind == FETCH:
            plan.prefetches = 1
        elif not (
            _split(state, stage, code, first, count)
            if kind == SPLIT
            else _fuse(state, stage, code, first, count)
        ):
            return False
    return True
