"""The one search loop: TVM's scheduler names a task, and that task's search measures one batch.

A batch is a few programs, and timing needs the machine to itself. So when a batch has to be made,
the idle cores make the next batches of other tasks too, which wait for their turn.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tenset.measure.device import Device
from tenset.records.tuning_log import Trial
from tenset.search.candidate import Candidate
from tenset.system.imports import import_quickly
from tenset.tuning.progress import Progress, TaskRow
from tenset.tuning.spread import evolve
from tenset.tuning.task_search import Search

_USUAL_TRIAL_SECONDS = 0.25  # until some have been timed
_BATCH_BUILDERS = 8  # a batch grows to keep so many busy; more would take other tasks' trials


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
        # The first round goes in order, so the largest tasks come first in case trials run out.
        self._order = sorted(searches, key=lambda each: -each.task.calls * each.task.graph.flops)
        self._weight_bytes, self._learn = network_weight_bytes, learn
        self._log, self._progress = log, progress
        self._start, self._earlier = time.monotonic(), self._done
        self._met: set[int] = set()
        self._ready: dict[Search, list[Candidate]] = {}  # proposed and built, but not measured
        self._spent: set[Search] = set()  # whose space has run out
        self._batch_builders = builders = min(device.builders.size, _BATCH_BUILDERS)
        by_time = (budget.deadline - self._start) / _USUAL_TRIAL_SECONDS
        expected = min(budget.trials, budget.task_trials * len(searches), by_time)
        # Half of the trials go round all tasks, and the scheduler places the rest.
        share = int(expected / len(searches) / 2)
        # `_affordable` still leaves each task one trial.
        share = max(share, builders, budget.smallest_batch)
        share -= share % builders
        machines = device.timers.size
        largest = min(budget.largest_batch, max(32, machines))
        self._first_batch = min(share, largest)
        self._later_batch = min(math.ceil(max(share, 4) / machines) * machines, largest)

    def run(self, seed: int) -> int:
        """Returns the number of new trials."""
        import_quickly("tvm", "tenset.tuning.metaschedule.scheduler")  # only a search needs it
        from tenset.tuning.metaschedule.scheduler import schedule_tasks

        order = self._order
        schedule_tasks(
            [each.task.calls for each in order], lambda number: self._run_batch(order[number]), seed
        )
        return self._done - self._earlier

    @property
    def _trial_seconds(self) -> float:
        prior = 4  # as if that many usual trials had been timed
        elapsed = time.monotonic() - self._start
        return (elapsed + prior * _USUAL_TRIAL_SECONDS) / (self._done - self._earlier + prior)

    def _affordable(self, search: Search, before: Mapping[Search, int]) -> float:
        """Trials for this task that leave one, and the time to build it, to each untried task.
        `before` are the trials of other tasks that will come first."""
        untried = sum(not x.trials for x in self._searches if x is not search and x not in before)
        by_count = self._budget.trials - self._done - sum(before.values())
        by_count = max(by_count - untried, min(by_count, not search.trials))
        seconds_left = self._budget.deadline - time.monotonic()
        by_time = seconds_left / self._trial_seconds - 1.5 * untried
        if not search.trials and seconds_left > untried * _USUAL_TRIAL_SECONDS:
            # A first trial on each builder takes little longer than one program without a trial.
            by_time = max(by_time, self._batch_builders)
        return min(by_count, by_time, self._budget.task_trials - len(search.trials))

    def _is_known(self, search: Search) -> bool:
        """Whether its first turn only tells the scheduler what an earlier run found."""
        is_first = search.position not in self._met
        return is_first and bool(search.finalists) and not search.has_starters

    def _count(self, search: Search, before: Mapping[Search, int]) -> int:
        """Of its next batch."""
        size = self._later_batch if search.position in self._met else self._first_batch
        patience = search.patience(self._budget.early_stopping)
        return int(min(size, self._affordable(search, before), patience))

    def _group(self, search: Search, count: int) -> dict[Search, int]:
        """It, and the tasks whose turn is likely to come soon, each with the size of its batch."""
        group, cores = {search: count}, self._device.builders.size * self._device.builds_here
        others = [x for x in self._order if not (x is search or self._ready.get(x))]
        coming = [x for x in others if x.position not in self._met and not self._is_known(x)]
        # The first round's batches are all needed, unless time runs out or the model changes.
        is_sure = bool(coming) and self._budget.deadline == math.inf and not self._learn
        if not coming:
            coming = [x for x in others if x.position in self._met and x not in self._spent]
            coming.sort(key=lambda each: -each.task.calls * each.best_seconds)
        for other in coming:
            size = self._count(other, group)
            if (len(group) + 1 if is_sure else sum(group.values()) + size) > cores:
                break
            if size > 0:
                group[other] = size
        return group

    def _prepare(self, group: Mapping[Search, int]) -> None:
        if self._learn:
            self._learn(self._done)
        evolve(group, bool(self._learn), self._device)
        for search, count in group.items():
            self._ready[search] = search.propose(count, rescore=bool(self._learn))
            if not self._ready[search]:
                self._spent.add(search)
        if len(group) > 1:
            self._device.build_ahead(
                [search.task.paired(x.program) for search in group for x in self._ready[search]]
            )

    def _run_batch(self, search: Search) -> float | None:
        is_known, count = self._is_known(search), self._count(search, {})
        self._met.add(search.position)
        if is_known:
            return search.best_seconds
        if count < 1:
            return None
        if not self._ready.get(search):
            self._prepare(self._group(search, count))
        candidates, self._ready[search] = self._ready[search][:count], self._ready[search][count:]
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
