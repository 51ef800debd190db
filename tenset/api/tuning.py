"""Tune one task, with the search, the device and the log of `tenset tune`."""

import math
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from tenset.api.arguments import (
    FileName,
    duration,
    file_errors,
    path_of,
    thread_count,
    whole_number,
)
from tenset.api.cost_model import CostModel
from tenset.api.program import Program
from tenset.api.task import Task, checked_task
from tenset.program.machine import machine_of
from tenset.records.task_file import TaskFile

_DEFAULT_TRIALS, _LARGEST_BATCH = 64, 16


class TunedProgram(Program):
    """What `tune` returns. These attributes describe it as it was then."""

    latency_seconds: float  # infinite if no trial measured it
    trials: int
    log: Path | None  # the one that was written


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
    from tenset.learning.models.table import load_model, shipped_model_path
    from tenset.measure.device import DeviceOptions
    from tenset.measure.devices import open_device
    from tenset.tuning.choose import built_finalists
    from tenset.tuning.progress import Progress
    from tenset.tuning.run_log import RunLog
    from tenset.tuning.search_loop import Budget, SearchLoop
    from tenset.tuning.task_search import TaskSearch

    own, seed = checked_task(task)._tunable, whole_number("seed", seed, 0)
    options = DeviceOptions(threads=None if threads is None else thread_count(threads))
    deadline = time.monotonic() + (math.inf if seconds is None else duration("seconds", seconds))
    unlimited = math.inf if seconds else _DEFAULT_TRIALS
    limit = unlimited if trials is None else whole_number("trials", trials, 0)
    budget, silent = Budget(limit, _LARGEST_BATCH, deadline=deadline), Progress()
    kept = RunLog(path_of(log), silent) if log is not None and limit else None
    with file_errors(), kept or nullcontext(), open_device(options) as device:
        if isinstance(model, CostModel):
            scorer = model._inner
        else:
            scorer = load_model(shipped_model_path() if model is None else path_of(model))
        if kept:
            kept.reserve()
            kept.read(TaskFile(own.name, device.target, device.threads, (own,)))
            kept.begin(device)
        device.start()
        search = TaskSearch(0, own, machine_of(device.target, device.threads), scorer, seed)
        if limit:  # with no network around it, a kernel's weights stay in the cache
            record = partial(kept.append, tasks=[own]) if kept else lambda _: None
            SearchLoop([search], device, budget, 0, record, silent).run(seed)
        winner = built_finalists([search], device)[0][0]
    best = TunedProgram(task)
    best._restart(*own.paired(winner.program))
    best.latency_seconds, best.trials = winner.latency_seconds, len(search.trials)
    best.log, best._threads = kept.path if kept else None, device.threads
    return best
