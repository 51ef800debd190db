"""The loop nest that steps make of a compute graph. It prints as loops; the backend emits it.

learning/features/bounds.py is its fast twin.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from collections.abc import Iterator as Iteration
from dataclasses import dataclass, replace

from tenset.errors import ProgramError
from tenset.program.expression import Expression, loads, rewrite
from tenset.program.graph import ComputeGraph, Stage, inline
from tenset.program.index import Index, Variable, flatten, unflatten
from tenset.program.plan import Fuse, Iterator, Plan, Split
from tenset.program.region import window
from tenset.program.replay import replay
from tenset.program.sharing import Usage, even_blocks, job_loops
from tenset.program.size import ceil_divide, is_at_most, is_below, is_open
from tenset.program.steps import (
    BINDINGS,
    BLOCKS,
    SHIFT_TAIL,
    THREADS,
    Annotation,
    Placement,
    Scope,
    Steps,
)

_LOOP_WORDS = {each: each.name.lower() for each in Annotation} | {Annotation.NONE: "for"} | BINDINGS


@dataclass(frozen=True)
class Loop:
    name: str
    parts: tuple[Variable, ...]  # several if it is fused
    annotation: int
    reduces: bool
    pragmas: Mapping[str, int]
    is_shared: bool = False  # among threads: a parallel loop, or one that divides its jobs further

    @property
    def extent(self) -> int:
        return math.prod(part.extent for part in self.parts)


@dataclass(frozen=True)
class Statement:
    """A stage with its loops: `stage[indices] = value`, or a reduction of `value` into it."""

    name: str
    stage: Stage
    placement: Placement
    loops: tuple[Loop, ...] = ()
    parent: tuple[str, int] | None = None  # the stage and the loop that it is computed inside
    outer_loops: tuple[Loop, ...] = ()  # those of other stages that enclose it
    origin: tuple[Index, ...] = ()  # of the region that one execution computes
    shape: tuple[int, ...] = ()
    indices: tuple[Index, ...] = ()  # from the origin
    value: Expression | None = None  # in loop variables, with inlined stages expanded
    guards: tuple[tuple[Index, int], ...] = ()  # runs where each index is below its limit
    auto_unroll: int = 0
    # A block's threads fill a shared stage together: its region spans the thread loops among its
    # outer loops, and a thread loop of its own runs on those same threads.
    scope: Scope = Scope.GLOBAL


@dataclass(frozen=True)
class LoopNest:
    graph: ComputeGraph
    statements: tuple[Statement, ...]  # one for each stage, placeholders and inlined ones too

    def inside(self, parent: tuple[str, int] | None) -> list[Statement]:
        """The statements that run directly inside a loop, or at the root, in order."""
        return [each for each in self.statements if each.value and each.parent == parent]

    def __str__(self) -> str:
        return "\n".join(line for root in self.inside(None) for line in self._lines(root, 0))

    def _lines(self, statement: Statement, depth: int) -> Iteration[str]:
        if statement.auto_unroll:
            yield f"{'  ' * depth}# {statement.name}: unroll up to {statement.auto_unroll}"
        for position, loop in enumerate(statement.loops):
            if loop.extent != 1 or loop.annotation in BINDINGS:
                word = _LOOP_WORDS[loop.annotation]
                remark = f"  # {', '.join(loop.pragmas)}" if loop.pragmas else ""
                yield f"{'  ' * depth}{word} {loop.name} in {loop.extent}:{remark}"
                depth += 1
            for inner in self.inside((statement.stage.name, position)):
                yield from self._lines(inner, depth)
        sign = {"": "=", "sum": "+=", "prod": "*="}.get(statement.stage.reducer)
        yield f"{'  ' * depth}{statement.name} {sign or statement.stage.reducer + '='} ..."


def loop_nest(graph: ComputeGraph, steps: Steps, usage: Usage | None = None) -> LoopNest:
    plans = replay(graph, steps)
    bodies = inlined_bodies(graph, plans)
    hosts = {plan.attached_to for plan in plans}
    statements: dict[str, Statement] = {}
    for number, plan in reversed(list(enumerate(plans))):
        stage = plan.stage
        if not stage.body:
            statement = Statement(plan.name, stage, plan.placement)
        elif plan.placement == Placement.INLINED:
            statement = replace(_statement(plan, number, stage.body, hosts), value=None)
        elif stage.name in graph.arguments:
            statement = _statement(plan, number, bodies[stage.name], hosts, usage)
        else:
            parent, outer_loops = _surroundings(plan, plans, statements)
            scope = _scope(plan, outer_loops)
            region = _region_read(plan, scope, outer_loops, statements)
            statement = replace(
                _statement(plan, number, bodies[stage.name], hosts, usage, region),
                parent=parent,
                outer_loops=outer_loops,
                scope=scope,
            )
        statements[stage.name] = statement
    return LoopNest(graph, tuple(reversed(statements.values())))


def inlined_bodies(graph: ComputeGraph, plans: list[Plan]) -> dict[str, Expression]:
    """The body of each stage that is computed, with the inlined stages expanded into it."""
    inlined = {p.stage.name: p.stage for p in plans if p.placement == Placement.INLINED}
    for plan in plans:
        if plan.stage.name in graph.arguments and plan.placement != Placement.ROOT:
            raise ProgramError(f"{plan.name} is an output, and must be computed at the root")
        for load in plan.stage.loads:
            if load.tensor in inlined and not all(isinstance(i, Index) for i in load.indices):
                raise ProgramError(f"{load.tensor} is gathered from, and cannot be inlined")
    return {
        plan.stage.name: inline(plan.stage.body, inlined)
        for plan in plans
        if plan.stage.body and plan.stage.name not in inlined
    }


def _surroundings(
    plan: Plan, plans: list[Plan], later: Mapping[str, Statement]
) -> tuple[tuple[str, int] | None, tuple[Loop, ...]]:
    if plan.attached_to is None:
        return None, ()
    owner = next((other for other in plans if plan.attached_to in other.loops), None)
    if owner is None or owner.placement == Placement.INLINED:
        raise ProgramError(f"{plan.name} is attached to a loop that no longer exists")
    parent, position = later[owner.stage.name], owner.loops.index(plan.attached_to)
    return (owner.stage.name, position), parent.outer_loops + parent.loops[: position + 1]


def _scope(plan: Plan, outer_loops: tuple[Loop, ...]) -> Scope:
    """Outside any block a stage is global, whatever a step says."""
    annotations = {loop.annotation for loop in outer_loops}
    if not annotations.isdisjoint(THREADS):
        return plan.scope or Scope.LOCAL
    return Scope.GLOBAL if annotations.isdisjoint(BLOCKS) else plan.scope or Scope.SHARED


def _region_read(
    plan: Plan, scope: Scope, outer_loops: tuple[Loop, ...], later: Mapping[str, Statement]
) -> list[tuple[Index, int]]:
    """What the consumers read of a stage in one iteration of the loops around it."""
    reads = []
    for consumer in later.values():
        for load in loads(consumer.value) if consumer.value else ():
            if load.tensor == plan.stage.name:
                if outer_loops and outer_loops[-1] not in consumer.outer_loops + consumer.loops:
                    raise ProgramError(f"{consumer.name} reads {plan.name} outside its loop")
                reads.append(load.indices)
    spanned = THREADS if scope == Scope.SHARED else {}
    fixed = {part for loop in outer_loops if loop.annotation not in spanned for part in loop.parts}
    return [
        window([indices[axis] for indices in reads], size, fixed)
        for axis, size in enumerate(plan.stage.shape)
    ]


def _statement(
    plan: Plan,
    number: int,
    body: Expression,
    hosts: Container[Iterator | None],
    usage: Usage | None = None,
    region: list[tuple[Index, int]] | None = None,
) -> Statement:
    stage = plan.stage
    region = [(Index(), size) for size in stage.shape] if region is None else region
    origin, shape = tuple(start for start, _ in region), tuple(size for _, size in region)
    extents = plan.extents(shape)
    shared = job_loops(plan, extents, hosts)
    blocks = even_blocks(plan, extents, shared, usage) if usage else {}
    for split, count in blocks.items():
        extents[split.outer], extents[split.inner] = count, ceil_divide(extents[split.whole], count)
    fused = {each.fused: each.parts for each in plan.relations if isinstance(each, Fuse)}
    values: dict[Iterator, Index] = {}

    def variables_of(iterator: Iterator) -> tuple[Variable, ...]:
        """A fused loop keeps its parts apart, so that indices stay free of divisions."""
        if fused.get(iterator):
            parts = tuple(each for part in fused[iterator] for each in variables_of(part))
        else:
            parts = (Variable(f"s{number}_{len(values)}", extents[iterator]),)
        values[iterator] = flatten(map(Index.of, parts), (part.extent for part in parts))
        return parts

    loops = tuple(
        Loop(x.name, variables_of(x), x.annotation, x.reduces, x.pragmas, x in shared)
        for x in plan.loops
    )
    guards = []
    for relation in reversed(plan.relations):
        if isinstance(relation, Split):
            whole, tile = extents[relation.whole], extents[relation.inner]
            start = values[relation.outer] * tile
            if relation in blocks:
                start, end = (
                    (values[relation.outer] + n) * whole // blocks[relation] for n in (0, 1)
                )
                guards.append((start + values[relation.inner] - end, 0))
            elif SHIFT_TAIL in relation.inner.pragmas and not is_open(whole):
                if stage.reduce_axes:
                    raise ProgramError(f"{plan.name} would add some terms twice with {SHIFT_TAIL}")
                start = start.at_most(whole - tile)
            elif not is_at_most(extents[relation.outer] * tile, whole):
                guards.append((start + values[relation.inner], whole))
            values[relation.whole] = start + values[relation.inner]
        elif relation.parts and relation.parts[0] not in values:
            sizes = [extents[part] for part in relation.parts]
            values.update(
                zip(relation.parts, unflatten(values[relation.fused], sizes), strict=True)
            )
    roots = [values[root] for root in plan.roots]
    indices = tuple(roots[: len(shape)])
    roots[: len(shape)] = [start + index for start, index in zip(origin, indices, strict=True)]
    for root, extent, size in zip(roots, shape, stage.shape, strict=False):
        if is_open(extent, size) and extent != size and not is_below(root.range[1], size):
            guards.append((root, size))
    value = rewrite(body, dict(zip(stage.axes + stage.reduce_axes, roots, strict=True)))
    return Statement(
        plan.name,
        stage,
        plan.placement,
        loops,
        None,
        (),
        origin,
        shape,
        indices,
        value,
        tuple(guards),
        plan.auto_unroll,
    )
