"""Choose each node's layouts, so that kernels and the transforms between them take the least time.

There are far too many kernels and transforms to time them all. So each starts with a hopeful guess.
Those that a solution uses are timed, and it is solved again, until one uses nothing untimed.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tenset.measure.device import Device, Measurement
from tenset.program.graph import ComputeGraph
from tenset.program.operators.blocked import layout_of
from tenset.program.operators.contraction import contraction_of
from tenset.program.task import DIRECT, Program, Task
from tenset.search.candidate import Candidate
from tenset.templates.assignment import SOLVERS, Problem, TooManyStates
from tenset.templates.layouts import blocked, can_block
from tenset.templates.template_search import TemplateSearch
from tenset.templates.transforms import Transform, Transforms, needed, reads_of
from tenset.tuning.choose import Chosen
from tenset.tuning.imported import Imported
from tenset.tuning.progress import Progress
from tenset.tuning.task_search import TaskSearch

_TRIED_OPTIONS = 20  # of a task, each the fastest trial of its layouts
_COMMON_BLOCKS = 4
_ROUNDS = 8
_UNPROVEN = 1.01  # so that the first solution is each task's own best
_BARRED_SECONDS = 1e6


@dataclass(eq=False)
class _Option:
    graph: ComputeGraph
    program: Program | None  # None leaves it to the cost model
    seconds: float  # a guess until it is timed
    timed: Candidate | None = None


class Solution(NamedTuple):
    by_node: list[Candidate]
    solver: str  # the one that was used


def tune_graph(
    own_best: Chosen,
    owners: Sequence[int],
    solver: str,
    device: Device,
    transforms: Transforms,
    progress: Progress,
) -> Solution:
    """`owners` are the nodes' tasks."""
    imported, winners, searches = own_best.imported, own_best.winners, own_best.searched.searches
    outputs = Counter(layout_of(each.kernel.graph.output) for each in winners)
    blocks = Counter(layout.block for layout in outputs.elements() if layout)
    common = [block for block, _ in blocks.most_common(_COMMON_BLOCKS)]
    by_task = [_options(*pair, common) for pair in zip(searches, winners, strict=True)]
    options = [by_task[owner] for owner in owners]
    solving = 0.0

    def solve(is_hopeful: bool) -> tuple[list[_Option], Problem, list[int]]:
        nonlocal solver, solving
        start = time.monotonic()
        problem = _problem(imported, options, transforms, is_hopeful)
        try:
            picks = SOLVERS[solver](problem)
        except TooManyStates as error:
            progress.note(f"DP would need over {error.args[0] - 1:,} states here; using PBQP")
            solver = "pbqp"
            picks = SOLVERS[solver](problem)
        solving += time.monotonic() - start
        return [each[pick] for each, pick in zip(options, picks, strict=True)], problem, picks

    def time_all(chosen: Sequence[_Option]) -> bool:
        untimed: dict[int, dict[_Option, None]] = {}
        for owner, option in zip(owners, chosen, strict=True):
            if not option.timed and option.seconds < _BARRED_SECONDS:
                untimed.setdefault(owner, {})[option] = None
        for owner, new in untimed.items():
            _time(searches[owner], winners[owner], list(new), device)
        copies = needed(imported.network, [option.graph for option in chosen])
        return transforms.time(each for _, each in copies) or bool(untimed)

    time_all([each[0] for each in options])
    for _ in range(_ROUNDS):
        if time.monotonic() > own_best.searched.deadline or not time_all(solve(is_hopeful=True)[0]):
            break
    chosen, problem, picks = solve(is_hopeful=False)
    own, least = problem.cost([0] * len(picks)), problem.cost(picks)
    if own <= least:  # PBQP may miss the best
        chosen, least = [each[0] for each in options], own
    progress.note(
        f"Graph tuner ({solver}, {solving:.1f} s to solve): kernels and transforms take "
        f"{least * 1e3:.3f} ms, and {own * 1e3:.3f} ms with each kernel's own best config"
    )
    return Solution([option.timed for option in chosen if option.timed], solver)


def _options(search: TaskSearch, winner: Candidate, blocks: Sequence[int]) -> list[_Option]:
    """The winner comes first. No two have the same layouts."""
    seconds = winner.latency_seconds if winner.trial else 0
    options = [_Option(winner.kernel.graph, winner.program, seconds, winner)]
    if winner.trial:
        graph, drift = search.task.graph, seconds / search.best_seconds
        fastest: dict[str, _Option] = {}
        for trial in sorted(search.trials, key=lambda trial: trial.latency_seconds):
            variant, guess = trial.program.variant, _UNPROVEN * drift * trial.latency_seconds
            if len(fastest) < _TRIED_OPTIONS and guess < math.inf:
                fastest.setdefault(
                    variant, _Option(search.task.variants[variant], trial.program, guess)
                )
        options += fastest.values()
        if isinstance(search, TemplateSearch):
            options += _reading_other_blocks(search, options[:3], blocks)
        elif not contraction_of(graph.main_stage):
            for block in blocks:
                stages = (stage.name for stage in graph.stages if can_block(graph, stage, block))
                relaid = blocked(graph, dict.fromkeys(stages, block))
                options.append(_Option(relaid, None, _UNPROVEN * seconds))
    distinct: dict[tuple, _Option] = {}
    for option in options:
        arguments = (*option.graph.inputs, option.graph.output)
        distinct.setdefault(tuple(map(layout_of, arguments)), option)
    return list(distinct.values())


def _reading_other_blocks(
    search: TemplateSearch, options: Sequence[_Option], blocks: Sequence[int]
) -> list[_Option]:
    """The same configs but for `tile_ic`, which changes a kernel's speed little. A short search
    has seldom tried the very block that a neighbour writes."""
    space, others = search.template.space, []
    for option in options if "tile_ic" in space.knobs else ():
        number = search.configs.get(option.program.frozen()) if option.program else None
        whole = space.knobs["tile_ic"].value(space.knobs["tile_ic"].size - 1)[-1]
        for block in (*blocks, whole) if number is not None else ():
            if (other := space.find([("tile_ic", "sp", [-1, block])], number)) is not None:
                program = search.program_of(other)
                graph = search.task.variants[program.variant]
                others.append(_Option(graph, program, _UNPROVEN * option.seconds))
    return others


def _time(
    search: TaskSearch, winner: Candidate, options: Sequence[_Option], device: Device
) -> None:
    """In turns with the winner, so that the machine's drift does not decide."""
    assert winner.trial
    tries = []
    for option in options:
        option.seconds = _BARRED_SECONDS
        programs = [option.program] if option.program else _favourites(search, option.graph)
        tries += [(option, program) for program in programs]
    results = device.measure(
        search.task.graph,
        [(option.graph, program.steps) for option, program in tries],
        search.network_weight_bytes,
        Measurement(winner.compiled, winner.latency_seconds),
    )
    for (option, program), result in zip(tries, results, strict=True):
        if result.compiled and result.latency_seconds < option.seconds:
            trial = replace(winner.trial, program=program, costs=(result.latency_seconds,))
            option.seconds = result.latency_seconds
            option.timed = Candidate(
                program, trial=replace(trial, timestamp=time.time()), compiled=result.compiled
            )


def _favourites(search: TaskSearch, graph: ComputeGraph) -> list[Program]:
    task, weight_bytes = Task(search.task.name, {DIRECT: graph}), search.network_weight_bytes
    own = TaskSearch(
        search.position, task, search.machine, search.model, search.seed, (), weight_bytes
    )
    return own.favourites(2)


def _problem(
    imported: Imported,
    options: Sequence[Sequence[_Option]],
    transforms: Transforms,
    is_hopeful: bool,
) -> Problem:
    """A transform that two readers share counts twice, as only pairs of nodes have costs."""

    def cost(each: Transform) -> float:
        is_known = each.source == each.target or each in transforms.seconds
        return transforms.guess(each) if is_hopeful or is_known else _BARRED_SECONDS

    nodes = [
        np.array(
            [each.seconds if is_hopeful or each.timed else _BARRED_SECONDS for each in own], float
        )
        for own in options
    ]
    edges: dict[tuple[int, int], np.ndarray] = {}
    for read in reads_of(imported.network):
        sources, targets = (
            [None] if node is None else [option.graph for option in options[node]]
            for node in (read.writer, read.reader)
        )
        costs = np.array([[cost(read.transform(a, b)) for b in targets] for a in sources], float)
        if read.writer is not None and read.reader is not None:
            edges[read.writer, read.reader] = costs + edges.get((read.writer, read.reader), 0)
        elif (node := read.reader if read.writer is None else read.writer) is not None:
            nodes[node] += costs.ravel()
    return Problem(nodes, edges)
