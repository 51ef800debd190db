"""Fold steps into each stage's final plan: its loops, how they derive from its axes, its place.

Extents wait for `nest.py`, because a stage's size depends on where its consumers end up.

learning/features/loops.py is its fast twin.
"""

from __future__ import annotations

import math
from dataclasses import replace
from operator import index

from tenset.errors import ProgramError
from tenset.program.expression import Constant, Load, apply, rewrite
from tenset.program.graph import ComputeGraph, Stage, label, unique_name
from tenset.program.index import Index, Variable, unflatten
from tenset.program.plan import Fuse, Iterator, Plan, Split
from tenset.program.steps import (
    AUTO_UNROLL,
    MAX_ITERATORS,
    MAX_NEW_STAGES,
    MAX_STEPS,
    Annotation,
    Placement,
    Scope,
    Step,
    Steps,
)

_MAX_REFOLDS = 4  # each multiplies the size of the loop's indices
_SCOPES = {"shared": Scope.SHARED, "shared.dyn": Scope.SHARED, "local": Scope.LOCAL}


def replay(graph: ComputeGraph, steps: Steps, so_far: list[Plan] | None = None) -> list[Plan]:
    """`so_far` has the plans of all steps but the last, which changes them even if refused."""
    if len(steps) > MAX_STEPS:
        raise ProgramError(f"a program has at most {MAX_STEPS} steps, and this has {len(steps)}")
    plans = so_far or [Plan(stage) for stage in graph.stages]
    first = len(steps) - 1 if so_far else 0
    for number, step in enumerate(steps[first:], first):
        try:
            _apply(plans, step, steps[:number])
            if len(plans) > len(graph.stages) + MAX_NEW_STAGES:
                raise ValueError(f"steps add at most {MAX_NEW_STAGES} stages")
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise ProgramError(f"step {number}, {step!s:.200}, does not fit: {error}") from error
    return plans


def _at(items: list, position: int) -> int:
    if not 0 <= position < len(items):
        raise IndexError(f"there is no position {position} among {len(items)}")
    return position


def _apply(plans: list[Plan], step: Step, earlier: Steps) -> None:
    position = _at(plans, step[1])
    plan = plans[position]
    if not plan.stage.body and step[0] != "CHR":
        raise ValueError("the stage is a placeholder")
    match step:
        case ["SP", _, loop, _, lengths, inner_to_outer]:
            _split(plans, plan, loop, lengths, inner_to_outer)
        case ["FSP", _, loop, source, parts]:
            lengths = _lengths(earlier, source)
            if not 1 <= parts <= len(lengths) + 1:
                raise ValueError("it asks for more parts than the split that it follows has")
            _split(
                plans, plan, loop, [*lengths[: parts - 1], math.prod(lengths[parts - 1 :])], True
            )
        case ["FFSP", _, loop, sources, level, inner_to_outer]:
            if len(sources) > MAX_ITERATORS:
                raise ValueError("it follows too many splits")
            followed = [_lengths(earlier, source) for source in sources]
            length = math.prod(lengths[_at(lengths, level)] for lengths in followed)
            _split(plans, plan, loop, [length], inner_to_outer)
        case ["RE", _, order]:
            if sorted(order) != list(range(len(plan.loops))):
                raise ValueError("the order must name each loop once")
            plan.loops = [plan.loops[loop] for loop in order]
        case ["FU", _, loops]:
            _fuse(plans, plan, loops)
        case ["AN", _, loop, annotation]:
            plan.loops[_at(plan.loops, loop)].annotation = Annotation(index(annotation))
        case ["PR", _, loop, str(text)]:
            name, _, number = text.partition("$")
            if name == AUTO_UNROLL:
                plan.auto_unroll = int(number)
            else:
                plan.loops[_at(plan.loops, loop)].pragmas[name] = int(number or 1)
        case ["SA", _, _, _, _]:
            pass  # the backend aligns every buffer's rows itself
        case ["CA", _, consumer, loop]:
            if _at(plans, consumer) <= position:
                raise ValueError("a stage can be computed only inside a later one")
            plan.placement = Placement.ATTACHED
            plan.attached_to = plans[consumer].loops[_at(plans[consumer].loops, loop)]
        case ["CR", _]:
            plan.placement, plan.attached_to = Placement.ROOT, None
        case ["CI", _]:
            if plan.stage.reduce_axes:
                raise ValueError("a reduction cannot be inlined")
            plan.placement, plan.attached_to = Placement.INLINED, None
        case ["CHR", _, str(scope), readers]:
            _cache_read(plans, position, scope, [plans[_at(plans, reader)] for reader in readers])
        case ["CHW", _, str(scope)]:
            _cache_write(plans, position, scope)
        case ["RF", _, loop, axis]:
            _rfactor(plans, position, plan.loops[_at(plan.loops, loop)], axis)
        case _:
            raise ValueError("there is no such step")


def _lengths(earlier: Steps, source: int) -> list[int]:
    step = earlier[_at(list(earlier), source)]
    if step[0] != "SP":
        raise ValueError("the step that it follows is not a split")
    return list(step[4])


def _move_attached(plans: list[Plan], source: Iterator, target: Iterator) -> None:
    for plan in plans:
        if plan.attached_to is source:
            plan.attached_to = target


def _split(plans: list[Plan], plan: Plan, loop: int, lengths: list[int], from_inner: bool) -> None:
    """`for i` becomes `for i.0: for i.1: ...`; what was attached moves to the innermost."""
    whole = rest = plan.loops[_at(plan.loops, loop)]
    plan.add_iterators(2 * len(lengths))
    if not lengths or not all(0 < index(length) < 1 << 31 for length in lengths):
        raise ValueError("lengths must be positive, and under 2**31")
    refolds = whole.refolds + any(
        isinstance(relation, Fuse) and relation.fused is whole for relation in plan.relations
    )
    if refolds > _MAX_REFOLDS:
        raise ValueError(f"a loop is fused and split again at most {_MAX_REFOLDS} times")
    from_inner = bool(index(from_inner))
    pieces = []
    for length in reversed(lengths) if from_inner else lengths:
        outer, inner = (
            Iterator("", f"{rest.axis_name}_{side}", whole.reduces, refolds) for side in "oi"
        )
        plan.relations.append(Split(rest, outer, inner, length, from_inner))
        pieces.append(inner if from_inner else outer)
        rest = outer if from_inner else inner
    pieces = [rest, *reversed(pieces)] if from_inner else [*pieces, rest]
    for number, piece in enumerate(pieces):
        piece.name = f"{whole.name}.{number}"
    plan.loops[loop : loop + 1] = pieces
    _move_attached(plans, whole, pieces[-1])


def _fuse(plans: list[Plan], plan: Plan, loops: list[int]) -> None:
    """`for i: for j` becomes `for i@j@`."""
    plan.add_iterators(abs(len(loops) - 1))
    if len(loops) == 0:  # how Ansor gives a scalar stage a loop
        plan.loops.insert(0, Iterator("", "singleton", False))
        plan.relations.append(Fuse((), plan.loops[0]))
        return
    if list(loops) != list(range(loops[0], loops[0] + len(loops))):
        raise ValueError("only neighbouring loops can be fused")
    parts = tuple(plan.loops[_at(plan.loops, loop)] for loop in loops)
    axis_name = parts[0].axis_name + "".join(f"_{part.axis_name}_fused" for part in parts[1:])
    fused = Iterator(
        "".join(f"{part.name}@" for part in parts),
        axis_name,
        any(part.reduces for part in parts),
        max(part.refolds for part in parts),
    )
    plan.relations.append(Fuse(parts, fused))
    plan.loops[loops[0] : loops[-1] + 1] = [fused]
    for part in parts:
        _move_attached(plans, part, fused)


def _new_name(plans: list[Plan], stage: Stage, suffix: str) -> str:
    return unique_name(f"{label(stage.name)}.{suffix}", (plan.stage.name for plan in plans))


def _copy_of(stage: Stage, name: str, source: str) -> Stage:
    return Stage(
        name, stage.axes, stage.dtype, Load(source, tuple(map(Index.of, stage.axes)), stage.dtype)
    )


def _numbered_axes(stage: Stage) -> tuple[Variable, ...]:
    return tuple(Variable(f"ax{number}", size) for number, size in enumerate(stage.shape))


def _cache_read(plans: list[Plan], position: int, scope: str, readers: list[Plan]) -> None:
    stage = plans[position].stage
    name = _new_name(plans, stage, scope)
    for reader in readers:
        if not reader.stage.body or stage.name not in reader.stage.producers:
            raise ValueError("a reader does not read the stage")
        reader.stage = replace(
            reader.stage,
            body=rewrite(
                reader.stage.body,
                {},
                lambda load: replace(load, tensor=name) if load.tensor == stage.name else load,
            ),
        )
    copy = _copy_of(replace(stage, axes=_numbered_axes(stage)), name, stage.name)
    plans.insert(position + 1, Plan(copy, _SCOPES.get(scope)))


def _cache_write(plans: list[Plan], position: int, scope: str) -> None:
    stage = plans[position].stage
    assert stage.body
    axes = tuple(
        Variable(f"{label(axis.name)}_c#{number}", axis.extent)
        for number, axis in enumerate(stage.axes)
    )
    body = rewrite(stage.body, dict(zip(stage.axes, map(Index.of, axes), strict=True)))
    cache = replace(stage, name=_new_name(plans, stage, scope), axes=axes, body=body)
    copy = Plan(_copy_of(stage, stage.name, cache.name), plans[position].scope)
    plans[position : position + 1] = Plan(cache, _SCOPES.get(scope)), copy


def identity_of(stage: Stage) -> Constant:
    """Where a reduction starts."""
    lowest, highest = stage.dtype.range
    return Constant(
        {"sum": 0, "prod": 1, "max": lowest, "min": highest}[stage.reducer], stage.dtype
    )


def _rfactor(plans: list[Plan], position: int, factored: Iterator, axis: int) -> None:
    """One reduction loop becomes an axis of a new stage, which a second reduction then folds."""
    plan, stage = plans[position], plans[position].stage
    assert stage.body
    if not factored.reduces or not 0 <= axis <= len(stage.axes):
        raise ValueError("rfactor takes a reduction's loop, and a position among the axes")
    for loop in plan.loops:  # these loops end here, and their bindings with them
        loop.annotation = Annotation.NONE
    extents = plan.extents(stage.shape)
    loops = {
        loop: Variable(f"{loop.axis_name}#r{number}", extents[loop])
        for number, loop in enumerate(plan.loops)
        if loop.reduces
    }
    values = {loop: Index.of(variable) for loop, variable in loops.items()}
    inside = []
    for relation in reversed(plan.relations):
        if isinstance(relation, Split) and relation.whole.reduces:
            value = values[relation.outer] * extents[relation.inner] + values[relation.inner]
            inside.append(apply("lt", value, extents[relation.whole]))
            values[relation.whole] = value
        elif isinstance(relation, Fuse) and relation.fused.reduces:
            if not all(part.reduces for part in relation.parts):
                raise ValueError("a reduction's loop was fused with another kind")
            parts = unflatten(values[relation.fused], [extents[part] for part in relation.parts])
            values.update(zip(relation.parts, parts, strict=True))
    roots = (values[root] for root in plan.roots if root.reduces)
    body = rewrite(stage.body, dict(zip(stage.reduce_axes, roots, strict=True)))
    for condition in inside:
        body = apply("if", condition, body, identity_of(stage))
    new_axis = loops.pop(factored)
    partial = replace(
        stage,
        name=_new_name(plans, stage, "rf"),
        body=body,
        axes=(*stage.axes[:axis], new_axis, *stage.axes[axis:]),
        reduce_axes=tuple(loops.values()),
    )
    axes, across = _numbered_axes(stage), Variable(f"{factored.axis_name}_v", new_axis.extent)
    final = Plan(
        replace(
            stage,
            axes=axes,
            reduce_axes=(across,),
            body=partial(*map(Index.of, (*axes[:axis], across, *axes[axis:]))),
        ),
        plan.scope,
    )
    final.name = f"{label(stage.name)}.repl"
    plans[position : position + 1] = Plan(partial), final
