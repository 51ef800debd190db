"""Rewrite a program's steps for another graph with the same reductions.

Two compilers, or two networks, give one convolution different padding stages and epilogues, and so
number its stages differently. The loops of the stages that matter are the same.
"""

from collections.abc import Hashable

from tenset.errors import ProgramError
from tenset.program.graph import ComputeGraph, Stage, count_flops, label
from tenset.program.machine import Machine
from tenset.program.nest import loop_nest
from tenset.program.replay import replay
from tenset.program.steps import Step, Steps, frozen_step
from tenset.search.sketch import always_inlined, spread
from tenset.search.writer import Writer

_COPY = "the copy of the output"


def transplant(
    steps: Steps, source: ComputeGraph, target: ComputeGraph, machine: Machine
) -> Steps | None:
    """None if they do not fit. A stage that only `target` has is inlined, unless that would repeat
    its arithmetic."""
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
    partners: dict[str, str] = {}
    labels = {stage.name: label(stage.name) for stage in target.stages}
    for by_name in (True, False):
        for stage in source.stages[::-1]:
            outline = _outline(source, stage)
            fitting = [name for name in free if free[name] == outline]
            fitting = [name for name in fitting if not by_name or labels[name] == label(stage.name)]
            if stage.body and stage.name not in partners and fitting:
                del free[partners.setdefault(stage.name, fitting[0])]
    for graph, paired in ((source, set(partners)), (target, set(partners.values()))):
        if any(stage.reduce_axes and stage.name not in paired for stage in graph.stages):
            raise ProgramError("the graphs' reductions differ")
    if not partners:
        raise ProgramError("the graphs share no stage")
    return partners


def _rewritten(steps: Steps, source: ComputeGraph, target: ComputeGraph, machine: Machine) -> Steps:
    partners, writer = _partners(source, target), Writer(target)
    cheap, on_output = always_inlined(target), ("CHW", len(source.stages) - 1)
    caching = next((step for step in steps if tuple(step[:2]) == on_output), None)
    if (
        caching
        and source.output.reduce_axes
        and target.output.name not in partners.values()
        and source.output.shape == target.output.shape
    ):
        # The epilogue stands for the copy, in whose loops the reduction is computed.
        partners[_COPY] = target.output.name
    for stage in target.stages:
        if stage.body and stage.name not in partners.values():
            is_repeated = stage.name not in cheap and count_flops(stage.body)
            is_first = all(not target.by_name[name].body for name in stage.producers)
            if stage is not target.output and not (is_repeated and is_first):
                writer.inline(stage.name)
            else:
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
        if steps[number] is caching and _COPY in partners:
            stands_for.insert(position + 1, partners[_COPY])
            continue
        if kind == "CA":
            if (consumer := stands_for[rest[0]]) is None:
                raise ProgramError(f"step {number} computes inside a stage that is missing")
            rest[0] = places.index(consumer)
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
