"""Collect a dataset for a given time: dump programs and measure them, a task at a time."""

import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from tenset.learning.models.cost_model import CostModel
from tenset.program.target import Target
from tenset.program.task import Task
from tenset.records.record import read_records
from tenset.tuning.dump import dump_programs, programs_file
from tenset.tuning.remeasure import Job, Remeasurer

_VISIT = 48  # programs that a task gets at a time; make-dataset drops tasks with fewer
_SEARCHED_SHARE = 2 / 3


def jobs_to_collect(
    tasks: Sequence[Task],
    remeasurer: Remeasurer,
    target: Target,
    threads: int,
    model: CostModel,
    seed: int,
    deadline: float,
) -> Iterator[Job]:
    """The task with the fewest whole visits is next, so a new run goes on where one stopped."""

    def visits(log: Path) -> int:
        return sum(1 for _ in read_records(log)) // _VISIT if log.exists() else 0

    order = random.Random(seed).sample(tasks, len(tasks))
    waiting = [(visits(remeasurer.folder / programs_file(task).name), task) for task in order]
    while waiting and time.monotonic() < deadline:
        done, task = waiting.pop(min(range(len(waiting)), key=lambda number: waiting[number][0]))
        dump_programs(task, (done + 1) * _VISIT, _SEARCHED_SHARE, target, threads, model, seed)
        for job in remeasurer.jobs_of(programs_file(task)):
            yield job
            if time.monotonic() > deadline:
                return
        if (now := visits(programs_file(task))) > done:  # or else it has no more programs
            waiting.append((now, task))
