"""The first two steps of collecting a dataset: networks' tasks, and programs to measure."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tenset.errors import TensetError
from tenset.learning.models.cost_model import CostModel
from tenset.program.machine import machine_of
from tenset.program.target import Target
from tenset.program.task import Program, Task
from tenset.records.folders import NETWORK_INFO, TO_MEASURE_PROGRAMS
from tenset.records.record import append_records, own_record, read_records
from tenset.records.task_file import (
    SUFFIX,
    TaskFile,
    read_task_file,
    task_file_of,
    workload_key,
    write_task_file,
)
from tenset.tuning.imported import built_in_tasks
from tenset.tuning.task_search import TaskSearch

Shape = tuple[int, ...]


def dump_networks(
    networks: Sequence[tuple[str, Shape]], target: Target, threads: int
) -> Iterator[Path]:
    """Writes each network's task file, unless it is there, and yields its path."""
    NETWORK_INFO.mkdir(parents=True, exist_ok=True)
    for name, shape in networks:
        stem = NETWORK_INFO / f"(({name},[({','.join(map(str, shape))})]),llvm)"
        if not task_file_of(stem).exists():
            tasks = built_in_tasks(name, shape)
            write_task_file(stem, TaskFile(name, target, threads, tasks, shape[0]))
        yield task_file_of(stem)


def all_tasks(files: Sequence[Path] = ()) -> list[Task]:
    """Of these task files, or else of all; each once, in an order that every machine shares."""
    files = files or sorted(NETWORK_INFO.glob(f"*{SUFFIX}"))
    if not files:
        raise TensetError(
            f"{NETWORK_INFO}: has none of tenset's task files; run 'tenset dump-network-info' first"
        )
    tasks = {task.graph.digest: task for path in files for task in read_task_file(path).tasks}
    return [tasks[digest] for digest in sorted(tasks)]


def programs_file(task: Task) -> Path:
    return TO_MEASURE_PROGRAMS / f"([{task.graph.digest}],llvm).json"


def dump_programs(
    task: Task,
    size: int,
    searched_share: float,
    target: Target,
    threads: int,
    model: CostModel,
    seed: int,
) -> int:
    """Grow the task's file to `size` distinct programs, or all that it has. Returns those added.

    `searched_share` of them are the model's favourites, and the rest are random.
    """
    path, machine = programs_file(task), machine_of(target, threads)
    variants = {workload_key(task, variant): variant for variant in task.variants}
    known = [
        Program(variants[record.key], record.steps).frozen()
        for record in (read_records(path) if path.exists() else ())
        if record.key in variants
    ]
    missing = size - len(known)
    if missing <= 0:
        return 0
    search = TaskSearch(0, task, machine, model, seed + len(known))
    searched = round(missing * searched_share)
    favourites = search.evolution.propose(searched) if searched else []
    programs = dict.fromkeys([*known, *(each.program for each in favourites)])
    while len(programs) < size:
        before = len(programs)
        programs |= dict.fromkeys(each.program for each in search.sample(max(missing, 256)))
        if len(programs) == before:
            break
    new = list(programs)[len(set(known)) :][:missing]
    path.parent.mkdir(parents=True, exist_ok=True)
    append_records(
        path,
        [
            own_record(workload_key(task, variant), target, threads, steps, [0.0])
            for variant, steps in new
        ],
    )
    return len(new)
