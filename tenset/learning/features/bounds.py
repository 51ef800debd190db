"""Bounds, compiled: the fast twin of `program/nest.py`.

It finds each statement's loops, and how much of each axis they cover from every level inwards. It
takes a region that is read through a division to start on a row's edge, so such a stage may get
fewer iterations than it has. Released models have learnt that.
"""

from tenset.learning.features.loops import (
    AXIS,
    FUSED,
    INNER,
    MAX_DEPTH,
    OUTER,
    SINGLE,
    State,
    is_block,
    is_thread,
)
from tenset.learning.features.tables import GLOBAL, LOCAL, SHARED, Tables
from tenset.program.steps import MAX_EXTENT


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


def _take_outer_loops(tables: Tables, state: State, stage: int) -> bool:
    plan, row = state.plans[stage], tables.stages[stage]
    plan.outer_depth, plan.scope, plan.kernel = 0, GLOBAL, stage
    if plan.parent < 0:
        return True
    if row.is_argument or not tables.stages[plan.parent].computed or plan.parent_iterator < 0:
        return False
    parent, attached_to = (
        state.plans[plan.parent],
        state.iterators[plan.parent, plan.parent_iterator],
    )
    plan.outer_depth, plan.kernel = attached_to.depth, parent.kernel
    plan.unroll_limit = max(plan.unroll_limit, parent.unroll_limit)
    plan.scope = row.scope if row.scope and attached_to.scope else attached_to.scope
    for level in range(plan.outer_depth):
        state.loops[stage, level] = state.loops[plan.parent, level]
        loop = state.loops[stage, level]
        loop.axis = -1
        if plan.scope == SHARED and is_thread(loop.annotation):
            loop.extent, loop.annotation = 1, 0  # the threads fill it once between them
    return True


def _cover_outside(tables: Tables, state: State, stage: int, half: int) -> bool:
    """At each of the parent's levels the stage covers what is read of it."""
    plan, row = state.plans[stage], tables.stages[stage]
    own, read = stage + half, len(tables.stages) if plan.scope == SHARED else half
    for level in range(plan.outer_depth + 1):
        for axis in range(row.axes):
            whole = tables.extents[row.first_axis + axis]
            state.covers[own, level, axis] = whole if row.is_argument or axis >= row.spatial else 1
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
                    width = span(tables, state, consumer + read, level, dimension)[0]
                    state.covers[own, level, axis] = max(state.covers[own, level, axis], width)
    return True


def _mark_bound(state: State, stage: int) -> None:
    """The loops that are bound on a GPU, and all that they derive from."""
    plan = state.plans[stage]
    for number in range(plan.iterators):
        state.iterators[stage, number].is_bound = 0
    for position in range(plan.loops):
        leaf = state.iterators[stage, state.leaves[stage, position]]
        leaf.is_bound = is_block(leaf.annotation) or is_thread(leaf.annotation)
    for number in range(plan.iterators - 1, -1, -1):
        this = state.iterators[stage, number]
        if this.is_bound and this.kind != AXIS and this.kind != SINGLE:
            state.iterators[stage, this.source].is_bound = 1
            state.iterators[stage, this.other].is_bound = 1


def _size_iterators(state: State, stage: int) -> bool:
    plan = state.plans[stage]
    if plan.is_bound:
        _mark_bound(state, stage)
    plan.tail_tests = plan.tail_shifts = 0
    for number in range(plan.iterators):
        this = state.iterators[stage, number]
        if this.kind == AXIS:
            this.extent = state.covers[stage, plan.outer_depth, number]
            this.axis, this.step = number, 1
        elif this.kind == SINGLE:
            this.extent, this.axis, this.step = 1, -1, 1
        elif this.kind == FUSED:
            outer, inner = state.iterators[stage, this.source], state.iterators[stage, this.other]
            if float(outer.extent) * inner.extent > MAX_EXTENT:
                return False
            moving = inner if inner.extent > 1 else outer
            this.extent, this.axis, this.step = (
                outer.extent * inner.extent,
                moving.axis,
                moving.step,
            )
        elif this.kind == INNER:
            whole, outer = state.iterators[stage, this.source], state.iterators[stage, number - 1]
            given = this.length + outer.length
            if not (plan.is_bound and (this.is_bound if this.length else outer.is_bound)):
                given = min(given, whole.extent)
            other = (whole.extent + given - 1) // given
            outer.extent = other if this.length else given
            this.extent = given if this.length else other
            outer.axis, outer.step = whole.axis, whole.step * this.extent
            this.axis, this.step = whole.axis, whole.step
            if given * other != whole.extent:
                plan.tail_shifts += this.shifts
                plan.tail_tests += 1 - this.shifts
    return True


def _list_loops(state: State, stage: int) -> bool:
    plan = state.plans[stage]
    depth = plan.outer_depth
    scope = state.iterators[plan.parent, plan.parent_iterator].scope if plan.parent >= 0 else GLOBAL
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
        if is_thread(leaf.annotation) or is_block(leaf.annotation):
            scope = max(scope, LOCAL if is_thread(leaf.annotation) else SHARED)
        leaf.depth, leaf.scope = depth, scope  # of the stages that are attached here
    plan.depth = depth
    return True


def _cover_inside(state: State, stage: int, half: int) -> None:
    """In the second half, a cover is the width from the first value to the last."""
    plan = state.plans[stage]
    for level in range(plan.outer_depth + 1, plan.depth + 1):
        for number in range(plan.iterators):
            state.iterators[stage, number].cover = 1
        for inner in range(plan.outer_depth if half else level, plan.depth):
            loop = state.loops[stage, inner]
            if inner >= level or is_thread(loop.annotation):
                state.iterators[stage, loop.iterator].cover = loop.extent
        for number in range(plan.iterators - 1, -1, -1):
            this = state.iterators[stage, number]
            if this.kind == AXIS:
                # The second term is how far the threads outside move the stage's region.
                state.covers[stage + half, level, number] = this.cover + (
                    state.covers[stage + half, plan.outer_depth, number] - this.extent
                )
            elif this.cover > 1 and this.kind == FUSED:
                last = state.iterators[stage, this.other]
                last.cover = min(this.cover, last.extent)
                state.iterators[stage, this.source].cover = (this.cover - 1) // last.extent + 1
            elif this.cover > 1 and this.kind != SINGLE:
                whole = state.iterators[stage, this.source]
                if half:
                    step = state.iterators[stage, number + 1].extent if this.kind == OUTER else 1
                    whole.cover = min(whole.cover + (this.cover - 1) * step, whole.extent)
                else:
                    whole.cover = min(whole.cover * this.cover, whole.extent)


def is_for_gpu(state: State) -> bool:
    bound = 0
    for plan in state.plans:
        bound |= plan.is_bound
    return bound != 0


def infer_bounds(tables: Tables, state: State) -> bool:
    count = len(tables.stages)
    end = 2 * count if is_for_gpu(state) else count
    for stage in range(count - 1, -1, -1):
        if not tables.stages[stage].computed:
            continue
        if not _take_outer_loops(tables, state, stage):
            return False
        for half in range(0, end, count):
            if not _cover_outside(tables, state, stage, half):
                return False
        if not (_size_iterators(state, stage) and _list_loops(state, stage)):
            return False
        for half in range(0, end, count):
            _cover_inside(state, stage, half)
    return True
