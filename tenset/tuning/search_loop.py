"""Spend the trials: TVM's scheduler names a task, and that task's search measures one batch."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tenset.measure.measurer import Measurer
from tenset.records.tuning_log import Trial
from tenset.tuning.metaschedule.scheduler import schedule_tasks
from tenset.tuning.progress import Progress, Status, TaskRow
from tenset.tuning.task_search import TaskSearch

_GIVE_UP_AFTER = 24  # failures of a task without any success
_UPDATE_GROWTH, _TRANSFER_GROWTH = 1.05, 1.5
_USUAL_TRIAL_SECONDS = 0.25  # until some have been timed


@dataclass(frozen=True)
class Budget:
    trials: float  # of the whole log; may be infinite where there is a deadline
    largest_batch: int
    early_stopping: float  # trials of a task without a gain
    deadline: float  # by time.monotonic
    task_trials: float = math.inf


@dataclass(frozen=True)
class Learning:
    """When the cost model learns from the trials."""

    updates: bool = False  # lightly and often
    transfers: bool = False  # in full, from when half of the tasks have trials

    def __bool__(self) -> bool:
        return self.updates or self.transfers


def rows_of(searches: Sequence[TaskSearch]) -> list[TaskRow]:
    return [
        TaskRow(
            each.task.name,
            each.task.calls,
            each.task.graph.flops,
            each.best_seconds,
            len(each.trials),
        )
        for each in searches
    ]


class SearchLoop:
    def __init__(
        self,
        searches: Sequence[TaskSearch],
        measurer: Measurer,
        budget: Budget,
        network_weight_bytes: int,
        learning: Learning,
        log: Callable[[list[Trial]], None],
        progress: Progress,
        logged: int = 0,
    ) -> None:
        """`logged` counts the log's earlier trials, of which a search may hold fewer, or twice."""
        self._done = logged
        self._searches, self._measurer, self._budget = searches, measurer, budget
        self._weight_bytes, self._learning = network_weight_bytes, learning
        self._log, self._progress = log, progress
        self._start, self._earlier, self._learnt = time.monotonic(), self._done, 0
        self._met: set[int] = set()
        by_time = (budget.deadline - self._start) / _USUAL_TRIAL_SECONDS
        expected = min(budget.trials, budget.task_trials * len(searches), by_time)
        # Half of the trials go round all tasks, and the scheduler places the rest.
        share = int(expected / len(searches) / 2)
        share = max(share, measurer.builders)  # `_affordable` still leaves each task one trial
        share -= share % measurer.builders
        machines = measurer.timers.size
        largest = min(budget.largest_batch, max(32, machines))
        self._first_batch = min(share, largest)
        self._later_batch = min(math.ceil(max(share, 4) / machines) * machines, largest)

    def run(self, seed: int) -> int:
        """Returns the number of new trials."""
        # The first round goes in order, so the largest tasks come first in case trials run out.
        order = sorted(self._searches, key=lambda each: -each.task.calls * each.task.graph.flops)
        schedule_tasks(
            [each.task.calls for each in order],
            lambda number: self._run_batch(order[number]),
            seed,
        )
        return self._done - self._earlier

    @property
    def _trial_seconds(self) -> float:
        prior = 4  # as if that many usual trials had been timed
        elapsed = time.monotonic() - self._start
        return (elapsed + prior * _USUAL_TRIAL_SECONDS) / (self._done - self._earlier + prior)

    def _affordable(self, search: TaskSearch) -> float:
        """Trials for this task that leave one, and the time to build it, to each untried task."""
        untried = sum(not each.trials for each in self._searches if each is not search)
        by_count = self._budget.trials - self._done
        by_count = max(by_count - untried, min(by_count, not search.trials))
        seconds_left = self._budget.deadline - time.monotonic()
        by_time = seconds_left / self._trial_seconds - 1.5 * untried
        if not search.trials and seconds_left > untried * _USUAL_TRIAL_SECONDS:
            # A first trial on each builder takes little longer than one program without a trial.
            by_time = max(by_time, self._measurer.builders)
        return min(by_count, by_time, self._budget.task_trials - len(search.trials))

    def _run_batch(self, search: TaskSearch) -> float | None:
        is_first = search.position not in self._met
        self._met.add(search.position)
        if is_first and search.rivals and not search.has_starters:
            return search.best_seconds  # tells the scheduler what an earlier run found
        patience = self._budget.early_stopping if search.rivals else _GIVE_UP_AFTER
        count = int(
            min(
                self._first_batch if is_first else self._later_batch,
                self._affordable(search),
                patience - search.trials_without_gain,
            )
        )
        if count < 1:
            return None
        if self._learning:
            self._learn(search)
        proposals = search.propose(count, rescore=bool(self._learning))
        if not proposals:
            return None
        results = search.measure(proposals, self._measurer, self._weight_bytes)
        self._log([trial for trial, _ in results])
        self._done += len(results)
        for trial, cause in results:
            outcome = cause or f"{trial.latency_seconds * 1e3:.4f} ms"
            self._progress.detail(f"{search.task.name} ({trial.program.variant}): {outcome}")
        planned = min(self._budget.trials, self._budget.task_trials * len(self._searches))
        seconds_left = min(
            (planned - self._done) * self._trial_seconds,
            self._budget.deadline - time.monotonic(),
        )
        self._progress.status(
            Status(rows_of(self._searches), search.position, self._done, max(seconds_left, 0))
        )
        return search.best_seconds

    def _learn(self, search: TaskSearch) -> None:
        """Again whenever the trials have grown by a share, so that its cost stays in step."""
        tried = sum(bool(each.trials) for each in self._searches)
        in_full = self._learning.transfers and 2 * tried >= len(self._searches)
        growth = _TRANSFER_GROWTH if in_full else _UPDATE_GROWTH
        if (in_full or self._learning.updates) and self._done > math.ceil(self._learnt * growth):
            for each in self._searches:
                each.show_new_trials()
            search.model.update(in_full)
            self._learnt = self._done
            if in_full:
                self._progress.note(f"Adapted the cost model to {self._done} trials")
