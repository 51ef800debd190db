"""Carry the trials of an earlier importer's tasks over to the tasks of today's.

A log names its tasks by their graphs, and a correction changes a graph. The log then gives only
its schedules: each is rewritten for the task that has taken the old one's place, its heir.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from tenset.program.graph import ComputeGraph, label
from tenset.program.machine import Machine
from tenset.program.task import Program, Task
from tenset.search.transplant import transplant

_CONTRACTIONS = ("conv", "conv_transpose", "dense", "batch_matmul")
_GONE = ("rank", "cumulative_sum", "cumulative_prod")  # routines do their work now


VariantOf = Callable[[ComputeGraph, str], ComputeGraph | None]  # from a graph and a name


def _outline(graph: ComputeGraph) -> Hashable:
    """What no correction changes: the reductions and their loops, and the result's."""
    reductions = [
        (label(stage.name), stage.shape, tuple(axis.extent for axis in stage.reduce_axes))
        for stage in graph.stages
        if stage.reduce_axes
    ]
    return graph.output.shape, graph.output.dtype, graph.output.routine, *reductions


def heirs_of(old: Sequence[Task], new: Sequence[Task]) -> list[list[int]]:
    """For each old task, positions in `new`. Tasks may have merged, split, come or gone."""
    positions = {task.graph.digest: position for position, task in enumerate(new)}
    heirs = [[at] if (at := positions.get(task.graph.digest)) is not None else [] for task in old]
    kept = {each[0] for each in heirs if each}
    alike: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, tasks in enumerate((old, new)):
        for position, task in enumerate(tasks):
            alike[_outline(task.graph)][side].append(position)
    for before, after in alike.values():
        changed = [at for at in before if not heirs[at]]
        fresh = [at for at in after if at not in kept]
        if len(changed) == len(fresh):  # both are in the order of their first calls
            pairs = set(zip(changed, fresh, strict=True))
        else:
            pairs = {(_likest(new[at], old, changed or before), at) for at in fresh if before}
            merged = set(changed) - {at for at, _ in pairs} if after else set()
            pairs |= {(at, _likest(old[at], new, fresh or after)) for at in merged}
        for at, heir in sorted(pairs):
            heirs[at].append(heir)
    return heirs


def _likest(task: Task, others: Sequence[Task], among: Sequence[int]) -> int:
    def words(each: Task) -> set[str]:
        return set(re.findall(r"\w+\[[^]]*]|[\w.]+", str(each.graph)))

    own = words(task)
    return min(among, key=lambda at: len(own ^ words(others[at])))


def is_same_network(old: Sequence[Task], new: Sequence[Task]) -> bool:
    """As far as schedules can tell: the same products, and tensors of no other size."""

    def products(tasks: Sequence[Task]) -> set[Hashable]:
        stages = (stage for task in tasks for stage in task.graph.stages)
        return {(s.shape, s.iterations) for s in stages if label(s.name) in _CONTRACTIONS}

    sizes = {stage.size for task in new for stage in task.graph.stages}
    return (
        products(old) == products(new)
        and all(task.graph.output.size in sizes for task in old)
        and (any(heirs_of(old, new)) or any(label(t.graph.main_stage.name) in _GONE for t in old))
    )


def with_variants_of(heir: Task, old: Task, variant_of: VariantOf) -> Task:
    """`heir` with the variants that a search has added to `old`."""
    added = {name: variant_of(heir.graph, name) for name in old.variants.keys() - heir.variants}
    return replace(
        heir, variants={**heir.variants, **{n: g for n, g in sorted(added.items()) if g}}
    )


def inherited(program: Program, old: Task, heir: Task, machine: Machine) -> Program | None:
    """None if the heir lacks its variant, or its steps do not fit."""
    if not (target := heir.variants.get(program.variant)):
        return None
    steps = transplant(program.steps, old.variants[program.variant], target, machine)
    return None if steps is None else Program(program.variant, steps)
