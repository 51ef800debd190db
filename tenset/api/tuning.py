"""Tune one task, with the search, the measurer and the log of `tenset tune`."""

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tenset.api.arguments import FileName, file_errors, path_of, thread_count, whole_number
from tenset.api.cost_model import CostModel
from tenset.api.program import Program
from tenset.api.task import Task, checked_task
from tenset.errors import TensetError
from tenset.program.machine import machine_of
from tenset.records.tuning_log import TaskFile, Trial, append_trials

if TYPE_CHECKING:
    from tenset.tuning.progress import Status

_DEFAULT_TRIALS, _LARGEST_BATCH = 64, 16
_BUILD_SECONDS, _RUN_SECONDS = 10, 25


class TunedProgram(Program):
    """What `tune` returns. These attributes describe it as it was then."""

    latency_seconds: float  # infinite if no trial measured it
    trials: int
    log: Path | None  # the one that was written


class _Silence:
    def note(self, text: str) -> None: ...

    def detail(self, text: str) -> None: ...

    def status(self, status: "Status") -> None: ...


def tune(
    task: Task,
    trials: int | None = None,
    *,
    seconds: float | None = None,
    log: FileName | None = None,
    model: FileName | CostModel | None = None,
    threads: int | None = None,
    seed: int = 0,
) -> TunedProgram:
    """Measure programs on this CPU until the trials or the seconds run out, and return the best.

    Its output has been checked against `task.evaluate`. With 0 trials the cost model alone chooses.
    """
    from tenset.backend.targets import host_target
    from tenset.learning.models.table import load_model, shipped_model_path
    from tenset.measure.measurer import Measurer
    from tenset.measure.peak import Peak
    from tenset.runtime.cores import default_threads
    from tenset.tuning.history import check_appendable, start_log
    from tenset.tuning.search_loop import Budget, Learning, SearchLoop
    from tenset.tuning.task_search import TaskSearch
    from tenset.tuning.winners import finalists, latency_of

    own, seed = checked_task(task)._tunable, whole_number("seed", seed, 0)
    threads = default_threads() if threads is None else thread_count(threads)
    if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise TensetError(f"seconds must be a positive number, not {seconds!r}")
    unlimited = math.inf if seconds else _DEFAULT_TRIALS
    limit = unlimited if trials is None else whole_number("trials", trials, 0)
    budget = Budget(limit, _LARGEST_BATCH, math.inf, time.monotonic() + (seconds or math.inf))
    if path := path_of(log) if log is not None and limit else None:
        check_appendable(path)
    target = host_target()
    task_file = TaskFile(own.name, target, threads, (own,))

    def keep(batch: list[Trial]) -> None:
        if path:
            append_trials(path, task_file, batch)

    with file_errors():
        if isinstance(model, CostModel):
            scorer = model._inner
        else:
            scorer = load_model(shipped_model_path() if model is None else path_of(model))
    with file_errors(), Measurer(target, threads, _BUILD_SECONDS, _RUN_SECONDS) as measurer:
        search = TaskSearch(0, own, machine_of(target, threads), scorer, seed)
        if path:
            task_file = replace(task_file, peak_gflops=round(Peak(measurer).gflops(), 1))
            path = start_log(path, task_file)
        if limit:  # with no network around it, a kernel's weights stay in the cache
            SearchLoop([search], measurer, budget, 0, Learning(), keep, _Silence()).run(seed)
        winner = finalists([search], measurer)[0][0]
    best = TunedProgram(task)
    best._restart(own.variants[winner.program.variant], winner.program.steps)
    best.latency_seconds, best.trials, best.log = latency_of(winner), len(search.trials), path
    best._threads = threads
    return best
