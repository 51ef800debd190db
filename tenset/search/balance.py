"""What a program loses when many cores share it, from its loops alone.

A cost model learns how fast a program is on the few cores that were measured. This estimates the
rest: cores that wait for the one with the most jobs, operands that each core must fetch again, and
the weights of each core's first job, which nothing has prefetched.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tenset.program.expression import variables
from tenset.program.graph import ComputeGraph, Stage, count_flops
from tenset.program.machine import Machine
from tenset.program.operators.contraction import contraction_of
from tenset.program.plan import Iterator, Plan, Split
from tenset.program.replay import replay
from tenset.program.sharing import job_loops, unfused
from tenset.program.steps import Placement
from tenset.program.task import Program, Task

LAUNCH_CYCLES = 2000  # to start the threads, and to wait for them
_BYTES_PER_CYCLE = 32  # from the shared cache: about 10, but most arrive while the core computes
_COLD_BYTES_PER_CYCLE = 6  # from memory, for one core


class _Operand(NamedTuple):
    nbytes: int
    axes: frozenset[int]  # those of the product that it moves along
    is_weight: bool


class _Cost(NamedTuple):
    """Of a stage, on one core."""

    cycles: float
    operands: tuple[_Operand, ...]  # if it is a product


class Balance:
    def __init__(self, task: Task, machine: Machine) -> None:
        self._variants, self._cores = task.variants, machine.cores
        self._costs = {
            variant: {x.name: _cost(graph, x, machine) for x in graph.stages if x.body}
            for variant, graph in task.variants.items()
        }
        self._cycles = {
            variant: sum(cost.cycles for cost in costs.values()) or 1
            for variant, costs in self._costs.items()
        }

    def efficiency(self, program: Program) -> float:
        """Up to 1: the time of one even launch on all cores, over the time of the slowest core.

        That launch has the least work of any variant. A model's scores show only about half of
        what a variant with more loses, by their logarithms, so the other half counts here.
        """
        plans = replay(self._variants[program.variant], program.steps)
        hosts = {plan.attached_to for plan in plans}
        least = min(self._cycles.values())
        scale, slowest = math.sqrt(least / self._cycles[program.variant]), 0.0
        for root, costs in self._by_root(program.variant, plans).items():
            cycles = scale * sum(cost.cycles for _, cost in costs)
            extents = root.extents(root.stage.shape)
            jobs = unfused(root, job_loops(root, extents, hosts))
            count = math.prod(extents[loop] for loop in jobs)
            taken = -(-count // self._cores)
            slowest += cycles * min(taken / _filled(root, jobs, extents), 1)
            if count > 1:
                run, job = (_spans(root, jobs, extents, each) for each in (taken, 1))
                slowest += LAUNCH_CYCLES
                for stage, cost in costs:
                    slowest += self._waiting(root, stage, cost, run, job)
        return min((least / self._cores + LAUNCH_CYCLES) / max(slowest, 1), 1)

    def _by_root(
        self, variant: str, plans: Sequence[Plan]
    ) -> dict[Plan, list[tuple[Stage, _Cost]]]:
        """Each stage at the root, with the stages that are computed in its loops."""
        owners = {loop: plan for plan in plans for loop in plan.loops}
        roots: dict[Plan, list[tuple[Stage, _Cost]]] = {}
        first = None  # a step adds a stage before an old one, and gives it the old one's work
        for plan in plans:
            first = first or plan
            if (stage := self._variants[variant].by_name.get(plan.stage.name)) is None:
                continue
            root, first = first, None
            if stage.body and root.placement != Placement.INLINED:
                while root.attached_to in owners:
                    root = owners[root.attached_to]
                roots.setdefault(root, []).append((stage, self._costs[variant][stage.name]))
        return roots

    def _waiting(
        self, root: Plan, stage: Stage, cost: _Cost, run: Sequence[float], job: Sequence[float]
    ) -> float:
        """One core's cycles for a product's operands. The spans are of its jobs, and of one."""
        added = len(root.stage.shape) - len(stage.shape)  # the stretches of a sum that is cut
        is_tiled = added >= 0 and root.stage.shape[added:] == stage.shape
        cycles = 0.0
        for nbytes, axes, is_weight in cost.operands:
            if is_tiled:
                moved = [*range(added), *(added + axis for axis in axes)]
                shares = [math.prod(spans[at] for at in moved) for spans in (run, job)]
                cycles += nbytes * max(shares[0] - 1 / self._cores, 0) / _BYTES_PER_CYCLE
                late = (
                    nbytes * share / _COLD_BYTES_PER_CYCLE - cost.cycles * math.prod(spans)
                    for share, spans in zip(shares, (run, job), strict=True)
                )
                cycles += max(0, *late) if is_weight else 0
            elif is_weight:  # each band reads all of them
                cycles += nbytes * (1 - 1 / self._cores) / _BYTES_PER_CYCLE
        return cycles


def _cost(graph: ComputeGraph, stage: Stage, machine: Machine) -> _Cost:
    """A cycle does two multiply-adds of a product, and else one store or two operations."""
    assert stage.body
    vectors, product = stage.iterations / machine.lanes, contraction_of(stage)
    if not product:
        return _Cost(vectors * min(max(count_flops(stage.body) / 2, 1), 4), ())
    operands = []
    for load in (product.first, product.second):
        tensor, used = graph.by_name[load.tensor], variables(load)
        axes = frozenset(at for at, axis in enumerate(stage.axes) if axis in used)
        operands.append(_Operand(tensor.size * load.dtype.itemsize, axes, tensor.is_weight))
    reading = sum(operand.nbytes for operand in operands) / _BYTES_PER_CYCLE
    return _Cost(max(vectors / (1 if product.is_depthwise else 2), reading), tuple(operands))


def _filled(plan: Plan, jobs: Sequence[Iterator], extents: Mapping[Iterator, int]) -> float:
    """The jobs that have work. 7 tiles in blocks of 4 are 8 jobs, and one of them is empty."""
    count, whole = float(math.prod(extents[loop] for loop in jobs)), set(jobs)
    for split in reversed(plan.relations):
        if isinstance(split, Split) and split.outer in whole and split.inner in whole:
            whole.add(split.whole)
            count *= extents[split.whole] / (extents[split.outer] * extents[split.inner])
    return count


def _spans(
    plan: Plan, jobs: Sequence[Iterator], extents: Mapping[Iterator, int], taken: float
) -> list[float]:
    """The share of each axis that a run of `taken` jobs covers.

    Of 4 rows of 8 tiles, 16 jobs cover all the columns and half of the rows.
    """
    shares: dict[Iterator, float] = {}
    for loop in reversed(jobs):
        shares[loop] = min(max(taken, 1) / extents[loop], 1)
        taken /= extents[loop]
    for split in reversed(plan.relations):
        if isinstance(split, Split):
            shares[split.whole] = shares.get(split.outer, 1) * shares.get(split.inner, 1)
    return [shares.get(axis, 1) for axis in plan.roots]
