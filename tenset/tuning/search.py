"""Phase 2. Spend the trials on the network's tasks, going on from what its log has."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from tenset.measure.device import Device
from tenset.program.machine import machine_of
from tenset.program.task import Task
from tenset.records.quantization import Arithmetic, Quantization
from tenset.records.task_file import TaskFile
from tenset.search.candidate import Candidate
from tenset.tuning.doubts import distance_warning, ranking_warning
from tenset.tuning.history import History
from tenset.tuning.imported import Imported, usable_tasks
from tenset.tuning.open_search import OpenSearch
from tenset.tuning.quantizing.arithmetic import arithmetic_of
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
    open_search: OpenSearch | None = None  # if the network is not fixed
    quantization: Quantization | None = None  # if this run quantized the network
    arithmetic: Arithmetic | None = None  # if anyone did


def search_phase(
    imported: Imported, strategy: Strategy, device: Device, quantization: Quantization | None = None
) -> Searched:
    options, log, progress = strategy.options, strategy.log, strategy.progress
    batch_size = next((len(array) for array in imported.inputs if array.ndim), 1)
    name = quantization.file if quantization else options.network
    arithmetic = None
    if imported.network.is_quantized:
        arithmetic = arithmetic_of(imported.network, [each.inputs for each in imported.samples])
    fresh = TaskFile(name, device.target, device.threads, imported.tasks, batch_size)
    fresh = replace(fresh, sizes=imported.sizes, quantization=quantization, arithmetic=arithmetic)
    fresh = replace(fresh, joins=imported.network.joins)
    history = log.read(fresh, strategy.variant_of)
    imported = replace(imported, tasks=history.task_file.tasks[: len(imported.tasks)])
    searches = strategy.searches(_sketch_searches(imported, history, strategy, device), history)
    open_search = _open_search(imported, searches, history, strategy, device)
    loaded_tasks = _start_from_other_logs(searches, strategy)
    if warning := distance_warning(strategy.model, searches, options):
        progress.say(warning)
    start, deadline, new_trials = time.monotonic(), options.deadline, 0
    if options.trials and searches:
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

        def run(some: Sequence[TaskSearch], budget: Budget) -> int:
            done, weight_bytes = history.count + new_trials, imported.weight_bytes
            loop = SearchLoop(
                some, device, budget, weight_bytes, record, progress, done, learn, searches
            )
            return loop.run(options.seed)

        if open_search and open_search.followers:
            share = 1 - open_search.followers_share
            if open_search.first:
                new_trials += run(open_search.first, _part_of(budget, share, history.count))
            if new_trials:
                open_search.winners.clear()
            for follower in open_search.followers:
                open_search.settle(follower)
            new_trials += run(open_search.followers, budget)
        else:
            new_trials = run(searches, budget)
    if new_trials and (warning := ranking_warning(strategy.model, searches, options)):
        progress.say(warning)
    imported.check.source.check_unchanged()
    seconds = time.monotonic() - start
    searched = Searched(imported, searches, history, deadline, loaded_tasks, new_trials, seconds)
    return replace(
        searched, open_search=open_search, quantization=quantization, arithmetic=arithmetic
    )


def _part_of(budget: Budget, share: float, done: int) -> Budget:
    """Of the trials and the time that are left."""
    now = time.monotonic()
    trials = done + (budget.trials - done) * share
    return replace(budget, trials=trials, deadline=now + (budget.deadline - now) * share)


def _open_search(
    imported: Imported,
    searches: Sequence[TaskSearch],
    history: History,
    strategy: Strategy,
    device: Device,
) -> OpenSearch | None:
    if not imported.open_tasks:
        return None
    machine, seed = machine_of(device.target, device.threads), strategy.options.seed

    def unlogged(task: Task) -> TaskSearch:
        return TaskSearch(-1, task, machine, strategy.model, seed, (), imported.weight_bytes)

    search = OpenSearch(imported.open_tasks, searches, unlogged)
    for at, best in history.best.items():
        if best.program.variant in searches[at].task.variants:
            search.winners[searches[at]] = Candidate(best.program, trial=best)
    return search


def _sketch_searches(
    imported: Imported, history: History, strategy: Strategy, device: Device
) -> list[TaskSearch]:
    machine, searches = machine_of(device.target, device.threads), []
    network, tasks, seed = imported.network, imported.tasks, strategy.options.seed
    for at, task in enumerate(usable_tasks(network, tasks) if network.is_fixed else tasks):
        trials = [each for each in history.trials[at] if each.program.variant in task.variants]
        searches.append(
            TaskSearch(at, task, machine, strategy.model, seed, trials, network.weight_bytes)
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
