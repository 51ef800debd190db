"""A vectorized loop as stores of whole vectors, of masked ones, or else of single lanes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from tvm import tirx

from tenset.backend.edges import is_open_guard
from tenset.backend.flow import Fixed, Flow, in_turns, rejoined
from tenset.backend.operations import NeedsScalars
from tenset.backend.values import sequence
from tenset.backend.work import Guard, Work
from tenset.program.dtype import FLOAT32
from tenset.program.expression import (
    Constant,
    Expression,
    Operation,
    all_of,
    apply,
    rewrite,
    unchecked,
    walk,
)
from tenset.program.index import Index, Variable, flatten, unflatten
from tenset.program.machine import Machine
from tenset.program.nest import Loop
from tenset.program.operations import CONVERSIONS
from tenset.program.size import is_at_most, is_open

_MAX_UNROLLED_VECTORS = 8  # a longer vectorized loop stays a loop, over vectors


def vectorized(flow: Flow, machine: Machine, work: Work, loop: Loop, fixed: Fixed) -> list[Any]:
    """Whole registers first, then halves, quarters and so on for the rest.

    LLVM spreads a vector of a wider type over several registers.
    """
    body, done, dtype = [], 0, work.value.dtype
    # Bytes that are computed from wider numbers go a register of those at a time.
    wide = (x for x in walk(work.value) if isinstance(x, Operation) and x.dtype.is_float)
    is_short = dtype.is_integer and dtype.bits < 32 and not any(wide)
    lanes = machine.lanes_of(dtype) if is_short else machine.lanes
    if is_open(loop.extent) or loop.extent > _MAX_UNROLLED_VECTORS * lanes:
        vector = Variable("vector", loop.extent // lanes)
        start, done = Index.of(vector) * lanes, vector.extent * lanes
        body += flow.serial([vector], lambda: _vector(flow, work, loop, fixed, start, lanes))
    if is_open(loop.extent):
        return body + _vector(flow, work, loop, fixed, Index(done), lanes, loop.extent)
    vectors = []
    while done < loop.extent:
        width = min(lanes, 1 << (loop.extent - done).bit_length() - 1)
        vectors.append(_vector(flow, work, loop, fixed, Index(done), width))
        done += width
    return body + (in_turns(vectors) if work.is_chained else [*chain(*vectors)])


def _vector(
    flow: Flow,
    work: Work,
    loop: Loop,
    fixed: Fixed,
    start: Index,
    width: int,
    end: int | None = None,
) -> list[Any]:
    """`end` is that of an open loop, if the vector may reach past it."""
    lane = Variable("lane", width)
    if end is not None:
        work = replace(work, guards=(*work.guards, (start + Index.of(lane), end)))
    positions = unflatten(start + Index.of(lane), (part.extent for part in loop.parts))
    fixed = {**fixed, **dict(zip(loop.parts, positions, strict=True))}

    def one_by_one() -> list[Any]:
        return flow.serial(
            [lane],
            lambda: flow.guarded(work.guards, fixed, lambda: flow.store(work, fixed, None)),
        )

    def at_once() -> list[Any]:
        try:
            return flow.store(work, fixed, lane if width > 1 else None)
        except NeedsScalars:
            flow.values.take_declarations()
        # Only vectors that straddle a bound, such as the edge of a padding, need scalars.
        value, agreements = _as_first_lane(rewrite(work.value, fixed), lane)
        try:
            vector = flow.store(replace(work, value=value), fixed, lane)
        except NeedsScalars:
            flow.values.take_declarations()
            return one_by_one()
        agree = flow.values.value(all_of(*agreements))
        return [tirx.IfThenElse(agree, sequence(vector), sequence(one_by_one()))]

    guards = [(index.substitute(fixed), limit) for index, limit in work.guards]
    if any(index.stride(lane) is None for index, _ in guards):
        return one_by_one()
    edges = [guard for guard in guards if lane in guard[0].variables]
    if edges and all(is_open_guard(each) and each[0].stride(lane) == 1 for each in edges):
        try:
            return _masked(flow, work, loop, fixed, lane, guards)
        except NeedsScalars:
            flow.values.take_declarations()
    if any(not is_at_most(0, index.stride(lane) or 0) for index, _ in guards):
        return one_by_one()
    return flow.guarded(guards, {lane: Index(width - 1)}, at_once, one_by_one)


def _masked(
    flow: Flow, work: Work, loop: Loop, fixed: Fixed, lane: Variable, guards: Sequence[Guard]
) -> list[Any]:
    """A vector at an open edge. It is skipped if none of it is inside, except in a register
    tile, where that test would cost more than the work."""
    edges = [guard for guard in guards if lane in guard[0].variables]
    summed = {part for each in work.loops if each.reduces for part in each.parts}
    is_term = any(
        index.variables & summed and index.variables & set(loop.parts) for index, _ in work.guards
    )
    offset = flatten([work.offset.substitute(fixed)], [1])
    is_tile = flow.values.buffers[work.tensor].home == "stack" and flow.values.holds(
        work.tensor, offset
    )

    def store() -> list[Any]:
        value = rewrite(work.value, fixed, rejoined)
        stored = flow.values.store_some(work.tensor, offset, value, lane, edges, is_term)
        return [*flow.values.take_declarations(), stored]

    def clear() -> list[Any]:  # what is left on the stack may be slow to compute with
        is_read = is_tile and not summed and work.value.dtype == FLOAT32
        return [flow.values.store(work.tensor, offset, Constant(0), lane)] if is_read else []

    if (
        is_tile
        and work.statement.stage.reduce_axes
        and not is_term
        and _is_steady(work.value, loop)
    ):
        return flow.guarded([each for each in guards if each not in edges], {}, store)
    return flow.guarded(guards, {lane: Index()}, store, clear)


def _is_steady(value: Expression, loop: Loop) -> bool:
    """Whether each load that moves along the loop does so in every vector, and so is masked."""
    indices = (node for node in walk(value) if isinstance(node, Index))
    return all(index.stride(part) is not None for index in indices for part in loop.parts)


def _as_first_lane(value: Expression, lane: Variable) -> tuple[Expression, list[Expression]]:
    """The value with each bound tested for the first lane only, and when the last lane agrees."""
    agreements = []

    def visit(expression: Expression) -> Expression:
        match expression:
            case Operation("lt" | "le", (Index() as a, Index() as b)) if (a - b).stride(lane):
                first, last = (rewrite(expression, {lane: Index(n)}) for n in (0, lane.extent - 1))
                agreements.append(apply("eq", first, last))
                return first
            case Operation(name, operands) if name not in CONVERSIONS:
                return unchecked(name, *map(visit, operands))
        return expression

    return visit(value), agreements
