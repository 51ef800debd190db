"""Rewrite a program's steps for another graph with the same reductions.

Two compilers, or two networks, give one convolution different padding stages and epilogues, and so
number its stages differently. The loops of the stages that matter are the same.
"""

from collections.abc import Hashable

from tenset.errors import ProgramError
from tenset.machine.hardware import Machine
from tenset.program.graph import ComputeGraph, Stage
from tenset.program.nest import loop_nest
from tenset.program.replay import replay
from tenset.program.steps import Step, Steps, frozen_step
from tenset.search.sketch import spread
from tenset.search.writer import Writer


def transplant(
    steps: Steps, source: ComputeGraph, target: ComputeGraph, machine: Machine
) -> Steps | None:
    """None if they do not fit. A stage that only `target` has is inlined."""
    try:
        replay(source, steps)  # so that the steps are well formed
        if source.digest != target.digest:
            steps = _rewritten(steps, source, target, machine)
        loop_nest(target, steps)
    except ProgramError:
        return None
    return tuple(map(frozen_step, steps))


def _outline(graph: ComputeGraph, stage: Stage) -> Hashable:
    """Equal for stages that can stand for each other."""
    earlier = graph.stages[: graph.stages.index(stage)]
    reduced = tuple(axis.extent for axis in stage.reduce_axes)
    is_last = stage is graph.output and not reduced
    return stage.shape, reduced, sum(bool(each.reduce_axes) for each in earlier), is_last


def _partners(source: ComputeGraph, target: ComputeGraph) -> dict[str, str]:
    """By stage of `source`. Each pair is sought from the output back."""
    free = {stage.name: _outline(target, stage) for stage in target.stages[::-1] if stage.body}
    partners = {}
    for stage in source.stages[::-1]:
        outline = _outline(source, stage)
        if stage.body and (name := next((n for n in free if free[n] == outline), None)):
            partners[stage.name] = name
            del free[name]
    for graph, paired in ((source, set(partners)), (target, set(partners.values()))):
        if any(stage.reduce_axes and stage.name not in paired for stage in graph.stages):
            raise ProgramError("the graphs' reductions differ")
    if not partners:
        raise ProgramError("the graphs share no stage")
    return partners


def _rewritten(steps: Steps, source: ComputeGraph, target: ComputeGraph, machine: Machine) -> Steps:
    partners, writer = _partners(source, target), Writer(target)
    for stage in target.stages:
        if stage.body and stage.name not in partners.values():
            if stage is not target.output:
                writer.inline(stage.name)
            elif stage.axes:
                spread(writer, stage, machine, lambda name, options: options[0])
    places, last = list(target.by_name), target.output
    if (
        source.output.name not in partners
        and source.output.shape == last.shape
        and last.reduce_axes
    ):
        # A copy stands for the epilogue, in whose loops the reduction is computed.
        local = writer.cache_write(last.name, len(last.axes))
        partners = {name: local if to == last.name else to for name, to in partners.items()}
        partners[source.output.name] = last.name
        places.insert(places.index(last.name), local)

    stands_for = [partners.get(stage.name) for stage in source.stages]
    new_steps: list[Step] = writer.steps
    new_numbers: dict[int, int] = {}
    for number, (kind, position, *rest) in enumerate(steps):
        name = stands_for[position]
        if kind in ("CHR", "FFSP") or (name is None and kind in ("CHW", "RF")):
            raise ProgramError(f"step {number} cannot be rewritten")
        if name is None:
            continue
        if kind == "CA":
            if (host := stands_for[rest[0]]) is None:
                raise ProgramError(f"step {number} computes inside a stage that is missing")
            rest[0] = places.index(host)
        elif kind == "FSP":
            if rest[1] not in new_numbers:
                raise ProgramError(f"step {number} follows a stage that is missing")
            rest[1] = new_numbers[rest[1]]
        new_numbers[number] = len(new_steps)
        new_steps.append((kind, places.index(name), *rest))
        if kind in ("CHW", "RF"):
            stands_for.insert(position, f"{name} {number}")
            places.insert(places.index(name), f"{name} {number}")
    return new_steps
