"""From each task's trials to one checked kernel for it."""

import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tenset.backend.compiled import CompiledKernel
from tenset.backend.executable import Executable
from tenset.backend.link import link
from tenset.errors import TensetError
from tenset.measure.jit import run_in_process
from tenset.measure.measurer import Measurement, Measurer
from tenset.measure.timing import time_in_turns
from tenset.program.target import Target
from tenset.program.task import Program, Task
from tenset.records.tuning_log import Trial
from tenset.tuning.imported import Imported
from tenset.tuning.progress import Progress
from tenset.tuning.task_search import Rival, TaskSearch

_CLOSE = 1.2  # a rival within this of the best may win inside the network
_RIVALS_BYTES = 1 << 30  # for the weights of all the networks that are timed in turns
_RETIMING_SECONDS, _MAX_TURNS = 2.5, 500
_RETIMING_ROUNDS = 8
_DISTURBED = 2  # a race that is this much slower than the trials says more about the host
_MIXES, _MIXED_SHARE, _CLEAR_GAIN = 12, 0.3, 1.01
PATIENT_BUILD_SECONDS = 120  # a kernel that the network cannot do without gets more time


class Choice(NamedTuple):
    program: Program
    compiled: CompiledKernel
    trial: Trial | None  # None if the cost model alone chose it


def executable_of(
    imported: Imported, kernels: Sequence[CompiledKernel], target: Target
) -> Executable:
    digests = [task.graph.digest for task in imported.tasks]
    return link(
        imported.network,
        dict(zip(digests, kernels, strict=True)),
        {task.graph.digest: task.name for task in imported.tasks},
        target,
    )


def finalists(
    searches: Sequence[TaskSearch], measurer: Measurer, logged: dict[int, Trial] | None = None
) -> list[list[Choice]]:
    """For each task, its close rivals, or only its `logged` winner; each built and checked here.

    A task without a successful trial gets the cost model's best program that works.
    """
    wanted = [
        [
            rival
            for rival in each.rivals
            if rival.trial.latency_seconds <= _CLOSE * each.best_seconds
        ]
        if logged is None
        else [Rival(best, None)]
        if (best := logged.get(each.position)) and best.program.variant in each.task.variants
        else each.rivals[:1]
        for each in searches
    ]
    choices = [
        [Choice(trial.program, compiled, trial) for trial, compiled in rivals if compiled]
        for rivals in wanted
    ]
    pending: list[tuple[TaskSearch, Program, Trial | None]] = [
        (each, trial.program, trial)
        for each, rivals in zip(searches, wanted, strict=True)
        for trial, compiled in rivals
        if not compiled
    ]
    causes: dict[int, str] = defaultdict(str)
    for count in (0, 1, 4, 16):
        for each in searches if count == 16 else ():
            if not choices[each.position]:  # the fault may be with the random inputs
                measurer.use_activations(each.task.graph)
        pending += [
            (each, program, None)
            for each in searches
            if count and not choices[each.position]
            for program in each.favourites(count)
        ]
        built = measurer.build(
            [(each.task.variants[program.variant], program.steps) for each, program, _ in pending],
            timeout=PATIENT_BUILD_SECONDS,
        )
        for (each, program, trial), result in zip(pending, built, strict=True):
            (result,) = measurer.run(each.task.graph, [result], 0, rounds=0)
            causes[each.position] = result.message
            if result.compiled:
                choices[each.position].append(Choice(program, result.compiled, trial))
        pending = []
    for each in searches:
        if not choices[each.position]:
            raise TensetError(
                f"no program for {each.task.name} works ({causes[each.position]}); "
                "if it ran out of time, raise the run timeout"
            )
    return choices


def rebuilt_for(
    target: Target, tasks: Sequence[Task], winners: Sequence[Choice], measurer: Measurer
) -> list[CompiledKernel]:
    programs = [(winner.compiled.graph, winner.program.steps) for winner in winners]
    kernels = []
    for task, result in zip(
        tasks, measurer.build(programs, target, PATIENT_BUILD_SECONDS), strict=True
    ):
        if not result.compiled:
            raise TensetError(
                f"{task.name} does not compile for {target} ({result.message}); try another --seed"
            )
        kernels.append(result.compiled)
    return kernels


def line_up_count(imported: Imported, choices: Sequence[Sequence[Choice]]) -> int:
    """How many networks a race would time in turns. It needs two."""
    return min(max(map(len, choices)), _RIVALS_BYTES // max(2 * imported.weight_bytes, 1))


def retimed_alone(
    imported: Imported, choices: Sequence[Sequence[Choice]], measurer: Measurer
) -> list[list[Choice]]:
    """In place of a race: each task's rivals, timed again in turns, with the fastest first."""
    ranked = []
    for task, rivals in zip(imported.tasks, choices, strict=True):
        built = [Measurement(each.compiled) for each in rivals if each.trial]
        results = measurer.run(task.graph, built, imported.weight_bytes, _RETIMING_ROUNDS)
        retimed = [
            each._replace(trial=replace(each.trial, costs=(result.latency_seconds,)))
            for each, result in zip(rivals, results, strict=False)
            if each.trial and not result.error
        ]
        ranked.append(sorted(retimed, key=latency_of) or list(rivals))
    return ranked


def race(imported: Imported, choices: Sequence[Sequence[Choice]], target: Target) -> list[Choice]:
    """Time the rivals again, inside the network. Line-up n has every task's n-th rival."""
    count = line_up_count(imported, choices)
    line_ups = [[rivals[number % len(rivals)] for rivals in choices] for number in range(count)]
    networks = [
        run_in_process(executable_of(imported, [each.compiled for each in line_up], target))
        for line_up in line_ups
    ]
    runs: list[list[list[float]]] = []
    end = time.monotonic() + _RETIMING_SECONDS
    while len(runs) < 3 or (time.monotonic() < end and len(runs) < _MAX_TURNS):
        # The first of two runs puts the caches as they are when one network runs alone.
        runs.append(
            [[network.profile(imported.inputs) for _ in range(2)][1] for network in networks]
        )
    # The faster runs tell rivals apart best. The median is what compares with the measured latency.
    fast, usual = np.percentile(runs, [20, 50], axis=0)  # each [line-up, call]
    digests = np.array([node.graph.digest for node in imported.network.nodes])
    winners = []
    for position, task in enumerate(imported.tasks):
        calls = digests == task.graph.digest
        best = int(fast[:, calls].mean(axis=1).argmin())
        winner, seconds = line_ups[best][position], float(usual[best, calls].mean())
        retimed = winner.trial and replace(winner.trial, costs=(seconds,))
        winners.append(winner._replace(trial=retimed))
    favourites = [rivals[0] for rivals in choices]
    before, after = (
        sum(
            task.calls * latency_of(each)
            for task, each in zip(imported.tasks, line_up, strict=True)
            if each.trial
        )
        for line_up in (favourites, winners)
    )
    return favourites if after > _DISTURBED * before else winners


def try_mixes(
    imported: Imported,
    choices: Sequence[Sequence[Choice]],
    winners: list[Choice],
    target: Target,
    seed: int,
    deadline: float,
    progress: Progress,
) -> list[Choice]:
    """TenSet's random search: mixes of rivals challenge the winners on the whole network's time."""

    def runner(line_up: Sequence[Choice]) -> Callable[[], object]:
        executable = executable_of(imported, [each.compiled for each in line_up], target)
        return partial(run_in_process(executable), imported.inputs)

    generator, champion = random.Random(seed), runner(winners)
    has_rivals, tried, won = any(len(rivals) > 1 for rivals in choices), 0, 0
    while has_rivals and tried < _MIXES and time.monotonic() <= deadline:
        tried += 1
        mix = [
            generator.choice(rivals) if generator.random() < _MIXED_SHARE else winner
            for rivals, winner in zip(choices, winners, strict=True)
        ]
        challenger = runner(mix)
        old, new = map(statistics.median, time_in_turns([champion, challenger], 0.5))
        if new < old / _CLEAR_GAIN:
            winners, champion, won = mix, challenger, won + 1
    progress.note(f"Mixes of close rivals timed in the whole network: {tried}; kept: {won}")
    return winners


def latency_of(winner: Choice) -> float:
    return winner.trial.latency_seconds if winner.trial else math.inf
