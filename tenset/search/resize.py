"""Carry a program over to the same computation at another size.

Its steps would not do: they count loops that a size of 1 may lack, and their blocks suit only their
own size. So the sketch's choices are recovered from them, and made again where they can be.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

from tenset.program.graph import ComputeGraph, label
from tenset.program.machine import Machine
from tenset.program.operators.contraction import contraction_of
from tenset.program.steps import Steps, frozen_step
from tenset.program.task import DIRECT, Program, Task
from tenset.search.candidate import Candidate
from tenset.search.space import Space

_PASSES = 3
_LEAST_MATCH = 0.8  # below it, no sketch of ours wrote the program


def kind_of(graph: ComputeGraph) -> Hashable:
    """What stays when a network's batch, length or image size changes."""
    product = contraction_of(graph.main_stage)
    if product and (weight := graph.by_name[product.second.tensor]).is_weight:
        return weight.size, product.stage.shape[-1], len(product.stage.reduce_axes)
    return tuple(sorted(label(stage.name) for stage in graph.stages if stage.body))


def resized(
    program: Program, graph: ComputeGraph, machine: Machine, space: Space
) -> Program | None:
    """One of `space`, from a program of `graph`. None if either has no sketch for it."""
    if not (found := _recovered(program.steps, Space(Task("", {DIRECT: graph}), machine, 0))):
        return None
    choices, sketch = found
    if (program.variant, sketch) not in space.kinds:
        return None
    return space.sample({**choices, "sketch": (program.variant, sketch)}, is_near=True).program


def _recovered(steps: Steps, space: Space) -> tuple[dict, str] | None:
    """The choices and the rule: one choice changes at a time, while the steps grow more alike."""
    wanted, found = Counter(_marks(steps)), []

    def likeness(candidate: Candidate) -> float:
        marks = Counter(_marks(candidate.program.steps))
        return (marks & wanted).total() / max((marks | wanted).total(), 1)

    for kind in space.kinds:
        best = space.sample({"sketch": kind})
        for _ in range(_PASSES):
            for name in [name for name in best.choices if name != "sketch"]:
                options = dict.fromkeys(space.options_at(best, name))
                tried = (
                    space.sample({**best.choices, name: each}, is_near=True) for each in options
                )
                best = max([best, *tried], key=likeness)
        found.append((likeness(best), dict(best.choices), kind[1]))
    match, choices, rule = max(found, key=lambda each: each[0])
    return (choices, rule) if match >= _LEAST_MATCH else None


def _marks(steps: Steps) -> Iterable[Hashable]:
    """Each step, and each length of a split, so that a step that is half right counts."""
    for step in map(frozen_step, steps):
        yield step
        if step[0] == "SP":
            yield from ((*step[1:4], place, length) for place, length in enumerate(step[4]))
