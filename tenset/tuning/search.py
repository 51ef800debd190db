"""Phase 2. Spend the trials on the network's tasks, going on from what its log has."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial

from tenset.measure.device import Device
from tenset.program.machine import machine_of
from tenset.records.task_file import TaskFile
from tenset.tuning.history import History
from tenset.tuning.imported import Imported, usable_tasks
from tenset.tuning.scorer import learner
from tenset.tuning.search_loop import Budget, SearchLoop
from tenset.tuning.strategy import Strategy
from tenset.tuning.task_search import TaskSearch


@dataclass(frozen=True)
class Searched:
    imported: Imported
    searches: list[TaskSearch]  # by task
    history: History
    deadline: float  # by which the winners should be known
    loaded_tasks: int  # for which the loaded logs had a program
    new_trials: int
    seconds: float


def search_phase(imported: Imported, strategy: Strategy, device: Device) -> Searched:
    options, log, progress = strategy.options, strategy.log, strategy.progress
    batch_size = next((port.shape[0] for port in imported.network.inputs if port.shape), 1)
    fresh = TaskFile(options.network, device.target, device.threads, imported.tasks, batch_size)
    history = log.read(fresh, strategy.variant_of)
    imported = replace(imported, tasks=history.task_file.tasks[: len(imported.tasks)])
    searches = strategy.searches(_sketch_searches(imported, history, strategy, device), history)
    loaded_tasks = _start_from_other_logs(searches, strategy)
    start, deadline, new_trials = time.monotonic(), options.deadline, 0
    if options.trials:
        log.begin(device)
        deadline -= _finishing_seconds(imported)
        budget = Budget(
            options.trials,
            options.num_measure_per_iter,
            options.early_stopping if options.early_stopping > 0 else math.inf,
            deadline - strategy.task_seconds * len(searches),
            options.trials_per_task or math.inf,
        )
        record, learn = partial(strategy.record, searches), learner(options, searches, progress)
        new_trials = SearchLoop(
            searches, device, budget, imported.weight_bytes, record, progress, history.count, learn
        ).run(options.seed)
    imported.check.source.check_unchanged()
    seconds = time.monotonic() - start
    return Searched(imported, searches, history, deadline, loaded_tasks, new_trials, seconds)


def _sketch_searches(
    imported: Imported, history: History, strategy: Strategy, device: Device
) -> list[TaskSearch]:
    machine, searches = machine_of(device.target, device.threads), []
    for at, task in enumerate(usable_tasks(imported.network, imported.tasks)):
        trials = [each for each in history.trials[at] if each.program.variant in task.variants]
        searches.append(
            TaskSearch(at, task, machine, strategy.model, strategy.options.seed, trials)
        )
    return searches


def _start_from_other_logs(searches: list[TaskSearch], strategy: Strategy) -> int:
    if not (loaded := strategy.loaded):
        return 0
    count = sum(strategy.start_from(loaded, search) for search in searches)
    strategy.progress.note(
        f"--load-log has programs that fit {count} of {len(searches)} tasks"
        + f"; damaged lines skipped: {loaded.skipped_lines}" * bool(loaded.skipped_lines)
    )
    return count


def _finishing_seconds(imported: Imported) -> float:
    """A generous guess at timing the finalists, exporting the weights, and the last timing."""
    weight_bytes = imported.weight_bytes
    exporting = min(weight_bytes / 40e6, 5 + weight_bytes / 100e6)
    return 10 + 40 * imported.check.peer_seconds + exporting
