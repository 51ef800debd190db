"""Collect a dataset for a given time: dump programs and measure them, a task at a time."""

import random
import time
from collections.abc import Iterator, Sequence

from tenset.machine.target import Target
from tenset.models.cost_model import CostModel
from tenset.program.task import Task
from tenset.records.record import read_records
from tenset.tuning.dump import dump_programs, programs_file
from tenset.tuning.remeasure import Remeasurer

_VISIT = 48  # programs that a task gets at a time; make-dataset drops tasks with fewer
_SEARCHED_SHARE = 2 / 3


def collect(
    tasks: Sequence[Task],
    remeasurer: Remeasurer,
    target: Target,
    threads: int,
    model: CostModel,
    seed: int,
    deadline: float,
) -> Iterator[int]:
    """Yields each batch's size. The task with the fewest whole visits is next, so a new run goes
    on where the last one stopped."""

    def visits(task: Task) -> int:
        log = remeasurer.folder / programs_file(task).name
        return sum(1 for _ in read_records(log)) // _VISIT if log.exists() else 0

    waiting = [(visits(task), task) for task in random.Random(seed).sample(tasks, len(tasks))]
    while waiting and time.monotonic() < deadline:
        done, task = waiting.pop(min(range(len(waiting)), key=lambda number: waiting[number][0]))
        dump_programs(task, (done + 1) * _VISIT, _SEARCHED_SHARE, target, threads, model, seed)
        for size in remeasurer.measure_file(programs_file(task)):
            yield size
            if time.monotonic() > deadline:
                return
        if (now := visits(task)) > done:  # or else it has no more programs
            waiting.append((now, task))
