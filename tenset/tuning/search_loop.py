"""The one search loop: TVM's scheduler names a task, and that task's search measures one batch."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tenset.measure.device import Device
from tenset.records.tuning_log import Trial
from tenset.tuning.metaschedule.scheduler import schedule_tasks
from tenset.tuning.progress import Progress, TaskRow
from tenset.tuning.task_search import Search

_USUAL_TRIAL_SECONDS = 0.25  # until some have been timed


@dataclass(frozen=True)
class Budget:
    trials: float  # of the whole log; may be infinite where there is a deadline
    largest_batch: int
    early_stopping: float = math.inf  # trials of a task without a gain
    deadline: float = math.inf  # by time.monotonic
    task_trials: float = math.inf
    smallest_batch: int = 1  # while trials last


def rows_of(searches: Sequence[Search]) -> list[TaskRow]:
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
        searches: Sequence[Search],
        device: Device,
        budget: Budget,
        network_weight_bytes: int,
        log: Callable[[list[Trial]], None],
        progress: Progress,
        logged: int = 0,
        learn: Callable[[int], None] | None = None,
        shown: Sequence[Search] = (),
    ) -> None:
        """`logged` counts the log's earlier trials, of which a search may hold fewer, or twice.
        `learn` may update the cost model before each batch, and gets the count of trials.
        `shown` are all of the network's searches, if these are only some."""
        self._shown = shown or searches
        self._done = logged
        self._searches, self._device, self._budget = searches, device, budget
        self._weight_bytes, self._learn = network_weight_bytes, learn
        self._log, self._progress = log, progress
        self._start, self._earlier = time.monotonic(), self._done
        self._met: set[int] = set()
        by_time = (budget.deadline - self._start) / _USUAL_TRIAL_SECONDS
        expected = min(budget.trials, budget.task_trials * len(searches), by_time)
        # Half of the trials go round all tasks, and the scheduler places the rest.
        share = int(expected / len(searches) / 2)
        # `_affordable` still leaves each task one trial.
        share = max(share, device.builders.size, budget.smallest_batch)
        share -= share % device.builders.size
        machines = device.timers.size
        largest = min(budget.largest_batch, max(32, machines))
        self._first_batch = min(share, largest)
        self._later_batch = min(math.ceil(max(share, 4) / machines) * machines, largest)

    def run(self, seed: int) -> int:
        """Returns the number of new trials."""
        # The first round goes in order, so the largest tasks come first in case trials run out.
        order = sorted(self._searches, key=lambda each: -each.task.calls * each.task.graph.flops)
        schedule_tasks(
            [each.task.calls for each in order], lambda number: self._run_batch(order[number]), seed
        )
        return self._done - self._earlier

    @property
    def _trial_seconds(self) -> float:
        prior = 4  # as if that many usual trials had been timed
        elapsed = time.monotonic() - self._start
        return (elapsed + prior * _USUAL_TRIAL_SECONDS) / (self._done - self._earlier + prior)

    def _affordable(self, search: Search) -> float:
        """Trials for this task that leave one, and the time to build it, to each untried task."""
        untried = sum(not each.trials for each in self._searches if each is not search)
        by_count = self._budget.trials - self._done
        by_count = max(by_count - untried, min(by_count, not search.trials))
        seconds_left = self._budget.deadline - time.monotonic()
        by_time = seconds_left / self._trial_seconds - 1.5 * untried
        if not search.trials and seconds_left > untried * _USUAL_TRIAL_SECONDS:
            # A first trial on each builder takes little longer than one program without a trial.
            by_time = max(by_time, self._device.builders.size)
        return min(by_count, by_time, self._budget.task_trials - len(search.trials))

    def _run_batch(self, search: Search) -> float | None:
        is_first = search.position not in self._met
        self._met.add(search.position)
        if is_first and search.finalists and not search.has_starters:
            return search.best_seconds  # tells the scheduler what an earlier run found
        count = int(
            min(
                self._first_batch if is_first else self._later_batch,
                self._affordable(search),
                search.patience(self._budget.early_stopping),
            )
        )
        if count < 1:
            return None
        if self._learn:
            self._learn(self._done)
        candidates = search.propose(count, rescore=bool(self._learn))
        if not candidates:
            return None
        results = search.measure(candidates, self._device, self._weight_bytes)
        self._log([trial for trial, _ in results])
        self._done += len(results)
        for trial, cause in results:
            outcome = cause or f"{trial.latency_seconds * 1e3:.4f} ms"
            self._progress.detail(f"{search.task.name} ({trial.program.variant}): {outcome}")
        planned = min(self._budget.trials, self._budget.task_trials * len(self._searches))
        seconds_left = min(
            (planned - self._done) * self._trial_seconds, self._budget.deadline - time.monotonic()
        )
        rows, left = rows_of(self._shown), max(seconds_left, 0)
        self._progress.status(rows, search.position, self._done, left, self._device.is_simulated)
        return search.best_seconds
