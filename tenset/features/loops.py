"""Replay encoded steps, compiled: the fast twin of `program/replay.py` and `program/nest.py`.

It finds each statement's loops, and how much of each axis they cover from every level inwards.
Code comes from users' logs and nothing here is bounds-checked for us, so every position is tested.
"""

from typing import NamedTuple

import numba
import numpy as np

from tenset.features.tables import (
    ANNOTATE,
    ATTACH,
    FETCH,
    FUSE,
    INSERT,
    REORDER,
    ROOT,
    SHIFT,
    SPLIT,
    UNROLL_LIMIT,
    Tables,
)

MAX_ITERATORS = 192  # of one stage
MAX_DEPTH = 48  # loops of extent over 1 around one statement

# An iterator is an axis, a piece of a split (`source` is the whole; the inner piece follows the
# outer one), or a fuse of `source` and `other`.
AXIS, OUTER, INNER, FUSED = range(4)
ITERATOR = np.dtype(
    [
        (name, np.int64)
        for name in (
            "kind",
            "source",
            "other",
            "length",
            "reduces",
            "annotation",
            "shifts",
            "extent",
            "axis",
            "step",
            "depth",
            "cover",
        )
    ]
)
PLAN = np.dtype(
    [
        (name, np.int64)
        for name in (
            "iterators",
            "loops",
            "host",
            "host_iterator",
            "is_waiting",
            "unroll_limit",
            "prefetches",
            "outer_depth",
            "depth",
            "tail_tests",
            "tail_shifts",
        )
    ]
)
LOOP = np.dtype(
    [(name, np.int64) for name in ("extent", "annotation", "reduces", "axis", "step", "iterator")]
)

compiled = numba.njit(
    cache=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
)


class State(NamedTuple):
    """Working memory, reused from program to program. The first index is the stage."""

    plans: np.ndarray
    iterators: np.ndarray
    leaves: np.ndarray  # the iterators that are loops now
    loops: np.ndarray  # all that surround the statement, with fused ones taken apart
    covers: np.ndarray  # [stage, level, axis]: values that the axis takes from that level inwards
    positions: np.ndarray  # the stage that each number in a step means
    spare: np.ndarray


def new_state(tables: Tables) -> State:
    count, axes = len(tables.stages), int(tables.stages["axes"].max())
    return State(
        np.zeros(count, PLAN),
        np.zeros((count, MAX_ITERATORS + axes), ITERATOR),
        np.zeros((count, MAX_ITERATORS + axes), np.int64),
        np.zeros((count, MAX_DEPTH), LOOP),
        np.zeros((count, MAX_DEPTH + 1, axes + 1), np.int64),
        np.zeros(count, np.int64),
        np.zeros(MAX_ITERATORS + axes, np.int64),
    )


@compiled
def _add(state: State, stage: int, kind: int, source: int, other: int, length: int) -> int:
    number = state.plans[stage].iterators
    state.plans[stage].iterators += 1
    new = state.iterators[stage, number]
    new.kind, new.source, new.other, new.length = kind, source, other, length
    new.annotation, new.shifts = 0, 0
    new.reduces = state.iterators[stage, source].reduces | state.iterators[stage, other].reduces
    for plan in state.plans:
        moves = kind != OUTER and plan.host == stage
        if moves and (plan.host_iterator == source or plan.host_iterator == other):
            plan.host_iterator = number
    return number


@compiled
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


@compiled
def _fuse(state: State, stage: int, code: np.ndarray, at: int, count: int) -> bool:
    plan, first = state.plans[stage], code[at]
    if first + count > plan.loops or plan.iterators + count > MAX_ITERATORS:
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


@compiled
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


@compiled
def replay(tables: Tables, state: State, code: np.ndarray, at: int, end: int) -> bool:
    for stage in range(len(tables.stages)):
        plan, row = state.plans[stage], tables.stages[stage]
        plan.iterators = plan.loops = row.axes
        plan.host, plan.is_waiting, plan.unroll_limit, plan.prefetches = -1, row.is_refactored, 0, 0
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
            plan.is_waiting = 0
        elif plan.is_waiting or (kind == FUSE and count == 0):
            continue  # the tables already hold the outcome of an rfactor's fuse and split
        elif not tables.stages[stage].computed:
            return False
        elif kind == ROOT:
            plan.host = -1
        elif kind == UNROLL_LIMIT:
            plan.unroll_limit = max(code[first + 1], 0)
        elif kind == REORDER:
            if not _reorder(state, stage, code, first, count):
                return False
        elif kind == ATTACH:
            if code[first] <= position or code[first] >= present:
                return False
            plan.host, loop = state.positions[code[first]], code[first + 1]
            if loop < 0 or loop >= state.plans[plan.host].loops:
                return False
            plan.host_iterator = state.leaves[plan.host, loop]
        elif code[first] < 0 or code[first] >= plan.loops:
            return False
        elif kind == ANNOTATE:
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


@compiled
def span(tables: Tables, state: State, stage: int, level: int, dimension: int) -> tuple[int, int]:
    """The width, and the distinct values, of one index of a load from `level` inwards."""
    row = tables.dimensions[dimension]
    width = distinct = row.spread + 1
    for number in range(row.first_term, row.first_term + row.terms):
        term = tables.terms[number]
        values = state.covers[stage, level, term.axis]
        if term.divisor > 1:
            values = (values - 1) // term.divisor + 1
        values = min(values, term.modulus)
        width += term.factor * (values - 1)
        distinct *= values
    width = min(width, row.size)
    return width, min(width, distinct)


@compiled
def _cover_outside(tables: Tables, state: State, stage: int) -> bool:
    """Take over the host's loops. At each of their levels the stage covers what is read of it."""
    plan, row = state.plans[stage], tables.stages[stage]
    plan.outer_depth = 0
    if plan.host >= 0:
        if row.is_argument or not tables.stages[plan.host].computed:
            return False
        plan.outer_depth = state.iterators[plan.host, plan.host_iterator].depth
        plan.unroll_limit = max(plan.unroll_limit, state.plans[plan.host].unroll_limit)
    for level in range(plan.outer_depth + 1):
        if level < plan.outer_depth:
            state.loops[stage, level] = state.loops[plan.host, level]
            state.loops[stage, level].axis = -1
        for axis in range(row.axes):
            whole = tables.extents[row.first_axis + axis]
            state.covers[stage, level, axis] = (
                whole if row.is_argument or axis >= row.spatial else 1
            )
    for consumer in range(stage + 1, len(tables.stages)):
        reader = tables.stages[consumer]
        for number in range(reader.first_access + 1, reader.first_access + reader.accesses):
            if tables.accesses[number].tensor != stage:
                continue
            if state.plans[consumer].depth < plan.outer_depth:
                return False
            for level in range(plan.outer_depth + 1):
                for axis in range(row.spatial):
                    dimension = tables.accesses[number].first_dimension + axis
                    width = span(tables, state, consumer, level, dimension)[0]
                    state.covers[stage, level, axis] = max(state.covers[stage, level, axis], width)
    return True


@compiled
def _size_iterators(state: State, stage: int) -> None:
    plan = state.plans[stage]
    plan.tail_tests = plan.tail_shifts = 0
    for number in range(plan.iterators):
        this = state.iterators[stage, number]
        if this.kind == AXIS:
            this.extent = state.covers[stage, plan.outer_depth, number]
            this.axis, this.step = number, 1
        elif this.kind == FUSED:
            outer, inner = state.iterators[stage, this.source], state.iterators[stage, this.other]
            moving = inner if inner.extent > 1 else outer
            this.extent, this.axis, this.step = (
                outer.extent * inner.extent,
                moving.axis,
                moving.step,
            )
        elif this.kind == INNER:
            whole, outer = state.iterators[stage, this.source], state.iterators[stage, number - 1]
            given = min(this.length + outer.length, whole.extent)
            other = (whole.extent + given - 1) // given
            outer.extent, this.extent = (other, given) if this.length else (given, other)
            outer.axis, outer.step = whole.axis, whole.step * this.extent
            this.axis, this.step = whole.axis, whole.step
            if given * other != whole.extent:
                plan.tail_shifts += this.shifts
                plan.tail_tests += 1 - this.shifts


@compiled
def _list_loops(state: State, stage: int) -> bool:
    plan = state.plans[stage]
    depth = plan.outer_depth
    for position in range(plan.loops):
        leaf = state.iterators[stage, state.leaves[stage, position]]
        state.spare[0], waiting = state.leaves[stage, position], 1
        while waiting:
            waiting -= 1
            number = state.spare[waiting]
            part = state.iterators[stage, number]
            if part.kind == FUSED:
                state.spare[waiting], state.spare[waiting + 1] = part.other, part.source
                waiting += 2
            elif part.extent > 1:
                if depth == MAX_DEPTH:
                    return False
                loop = state.loops[stage, depth]
                loop.extent, loop.annotation, loop.reduces = (
                    part.extent,
                    leaf.annotation,
                    part.reduces,
                )
                loop.axis, loop.step, loop.iterator = part.axis, part.step, number
                depth += 1
        leaf.depth = depth
    plan.depth = depth
    return True


@compiled
def _cover_inside(state: State, stage: int) -> None:
    plan = state.plans[stage]
    for level in range(plan.outer_depth + 1, plan.depth + 1):
        for number in range(plan.iterators):
            state.iterators[stage, number].cover = 1
        for inner in range(level, plan.depth):
            loop = state.loops[stage, inner]
            state.iterators[stage, loop.iterator].cover = loop.extent
        for number in range(plan.iterators - 1, -1, -1):
            this = state.iterators[stage, number]
            if this.kind == AXIS:
                state.covers[stage, level, number] = this.cover
            elif this.cover > 1 and this.kind == FUSED:
                last = state.iterators[stage, this.other]
                last.cover = min(this.cover, last.extent)
                state.iterators[stage, this.source].cover = (this.cover - 1) // last.extent + 1
            elif this.cover > 1:
                whole = state.iterators[stage, this.source]
                whole.cover = min(whole.cover * this.cover, whole.extent)


@compiled
def infer_bounds(tables: Tables, state: State) -> bool:
    for stage in range(len(tables.stages) - 1, -1, -1):
        if tables.stages[stage].computed:
            if not _cover_outside(tables, state, stage):
                return False
            _size_iterators(state, stage)
            if not _list_loops(state, stage):
                return False
            _cover_inside(state, stage)
    return True
