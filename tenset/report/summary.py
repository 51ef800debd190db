"""The figures of a tuning log, apart from how they are shown."""

import bisect
import itertools
import math
from dataclasses import dataclass, replace

from tenset.learning.features.estimate.kernel import KernelEstimate, estimate_of
from tenset.program.machine import measuring_machine
from tenset.program.task import Task
from tenset.records.tuning_log import Trial, TuningLog


def succeeded(trial: Trial) -> bool:
    return math.isfinite(trial.latency_seconds)


@dataclass(frozen=True)
class TaskSummary:
    position: int
    task: Task
    trials: list[Trial]
    winner: Trial | None
    estimate: KernelEstimate | None = None  # of the winner

    @property
    def network_seconds(self) -> float:
        """Over all of its calls; zero without a winner."""
        return self.task.calls * self.winner.latency_seconds if self.winner else 0

    @property
    def gflops(self) -> float:
        return self.task.graph.flops / self.winner.latency_seconds / 1e9 if self.winner else 0


def summarize_tasks(log: TuningLog) -> list[TaskSummary]:
    """The slowest first."""
    summaries = [
        TaskSummary(position, task, [], log.best.get(position))
        for position, task in enumerate(log.task_file.tasks)
    ]
    for trial in _inherited(log):
        summaries[trial.task].trials.append(trial)
    called = [each for each in summaries if each.task.graph.digest not in log.task_file.heirs]
    return sorted(called, key=lambda summary: -summary.network_seconds)


def with_estimates(summaries: list[TaskSummary], log: TuningLog) -> list[TaskSummary]:
    file = log.task_file
    machine = measuring_machine(file.target, file.cores, file.backend)
    weights = ((x, task.calls) for task in file.tasks for x in task.graph.inputs if x.is_weight)
    weight_bytes = sum(stage.nbytes * calls for stage, calls in weights)
    return [
        replace(
            each,
            estimate=estimate_of(*each.task.paired(each.winner.program), machine, weight_bytes),
        )
        if each.winner
        else each
        for each in summaries
    ]


def _inherited(log: TuningLog) -> list[Trial]:
    """The trials, with those of an earlier release's task counted for the task in its place."""
    digests = [task.graph.digest for task in log.task_file.tasks]
    positions = {digest: position for position, digest in enumerate(digests)}
    owners = [
        positions.get(next(iter(log.task_file.heirs.get(digest, ())), digest), position)
        for position, digest in enumerate(digests)
    ]
    return [replace(trial, task=owners[trial.task]) for trial in log.trials]


def latency_history(log: TuningLog) -> tuple[list[float], int]:
    """The network's seconds after each trial, and the trial that measured the last new task.

    Until a task's first success, it counts with the latency of that success. Otherwise the
    estimate would rise with each task that is reached.
    """
    best: dict[int, float] = {}
    complete_at, trials = 0, _inherited(log)
    for ordinal, trial in enumerate(trials, 1):
        if succeeded(trial) and trial.task not in best:
            best[trial.task], complete_at = trial.latency_seconds, ordinal
    if not best:
        return [], 0
    history: list[float] = []
    for trial in trials:
        improves = trial.latency_seconds < best.get(trial.task, 0)
        if improves:
            best[trial.task] = trial.latency_seconds
        if improves or not history:
            total = sum(log.task_file.tasks[task].calls * each for task, each in best.items())
        history.append(total)
    return history, complete_at


def ordered_pairs(summaries: list[TaskSummary]) -> tuple[int, int]:
    """Of the pairs of one task's trials with different latencies and different scores: how many
    the scores put in the right order, and how many there are."""
    right = wrong = 0
    for summary in summaries:
        scored = sorted(
            (trial.latency_seconds, trial.predicted)
            for trial in summary.trials
            if succeeded(trial) and trial.predicted is not None
        )
        faster: list[float] = []  # the scores of faster trials, in order
        for _, equals in itertools.groupby(scored, key=lambda pair: pair[0]):
            scores = [score for _, score in equals]
            right += sum(len(faster) - bisect.bisect_right(faster, score) for score in scores)
            wrong += sum(bisect.bisect_left(faster, score) for score in scores)
            for score in scores:
                bisect.insort(faster, score)
    return right, right + wrong
