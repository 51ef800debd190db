"""What an earlier run left in a log."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from tenset.errors import TensetError
from tenset.program.graph import label
from tenset.program.machine import machine_of
from tenset.program.operators.contraction import contraction_of
from tenset.program.task import Task
from tenset.records.task_file import IMPORTER, TaskFile, read_task_file, task_file_of
from tenset.records.tuning_log import Trial, read_tuning_log
from tenset.tuning.inheritance import (
    VariantOf,
    heirs_of,
    inherited,
    is_same_network,
    with_variants_of,
)


@dataclass(frozen=True)
class History:
    """A log in terms of the tasks that the network has now."""

    task_file: TaskFile  # those tasks in their order, and then any earlier ones, without calls
    count: int  # of the log's trials
    trials: list[list[Trial]]  # by task
    best: dict[int, Trial]
    digests: list[list[str]]  # by task, those that its trials were logged under
    is_inherited: bool = False  # so the task file differs from the one on disk
    is_old: bool = False  # an earlier importer wrote it

    @staticmethod
    def empty(task_file: TaskFile) -> "History":
        return History(
            task_file, 0, [[] for _ in task_file.tasks], {}, [[] for _ in task_file.tasks]
        )


def is_unrolled(log: Path) -> bool:
    """Whether its network's recurrent layers were imported without loops, as all once were."""
    tasks = read_task_file(path).tasks if (path := task_file_of(log)).exists() else ()
    names = {label(stage.name) for task in tasks if task.calls for stage in task.graph.stages}
    return bool(names & {"rnn", "gru", "lstm"}) and "next_hidden" not in names


def is_joined(log: Path) -> bool:
    """Whether products may share a task. A log keeps the cut that it began with, so that all of its
    trials stay in use."""
    path = task_file_of(log)
    return not log.stat().st_size or (path.exists() and read_task_file(path).joins)


def _is_quantized(tasks: Sequence[Task]) -> bool:
    """Its graphs then depend on the CPU, and on some of its weights and zero points."""
    products = filter(None, (contraction_of(task.graph.main_stage) for task in tasks))
    return any(product.is_quantized for product in products)


def read_history(
    log: Path, n_lines: int | None, tasks: Sequence[Task], variant_of: VariantOf = lambda *_: None
) -> History:
    history = read_tuning_log(log, n_lines)
    file, digests = history.task_file, [task.graph.digest for task in tasks]
    current = [task for task in file.tasks if task.calls]
    is_inherited = [task.graph.digest for task in current] != digests
    may_differ = file.importer < IMPORTER or _is_quantized(current)
    if is_inherited and not (may_differ and is_same_network(current, tasks)):
        raise TensetError(
            f"{log}: its tasks are those of another network or input shape; "
            "give the sizes that it was tuned with, name this network's log with --log-file, "
            "or tune it afresh"
        )
    logged = {task.graph.digest: task for task in file.tasks}
    own = [replace(logged.pop(task.graph.digest, task), calls=task.calls) for task in tasks]
    direct = dict(
        zip((task.graph.digest for task in current), heirs_of(current, tasks), strict=True)
    )
    heirs = [
        [at for step in file.heirs.get(name, [name]) for at in direct.get(step, [])]
        for name in (task.graph.digest for task in file.tasks)
    ]
    names: list[list[str]] = [[] for _ in tasks]
    for old, positions in zip(file.tasks, heirs, strict=True):
        for at in positions:
            own[at] = with_variants_of(own[at], old, variant_of)
            names[at].append(old.graph.digest)
    machine = machine_of(file.target, file.cores)

    def carried(trial: Trial) -> Iterator[Trial]:
        old = file.tasks[trial.task]
        for at in heirs[trial.task]:
            is_own = old.graph.digest == digests[at]
            if (
                program := trial.program
                if is_own
                else inherited(trial.program, old, own[at], machine)
            ):
                yield replace(trial, task=at, program=program)

    trials: list[list[Trial]] = [[] for _ in tasks]
    for trial in chain.from_iterable(map(carried, history.trials)):
        trials[trial.task].append(trial)
    # A task's own winner has met all that it inherited, so it comes last and stands.
    winners = sorted(
        history.best.values(),
        key=lambda each: (file.tasks[each.task].graph.digest in digests, -each.latency_seconds),
    )
    best = {each.task: each for each in chain.from_iterable(map(carried, winners))}
    retired = (replace(task, calls=0) for task in logged.values())
    lineage = {
        old.graph.digest: [digests[at] for at in positions]
        for old, positions in zip(file.tasks, heirs, strict=True)
        if old.graph.digest in logged
    }
    is_old = file.importer < IMPORTER
    file = replace(file, tasks=(*own, *retired), importer=IMPORTER, heirs=lineage)
    return History(file, len(history.trials), trials, best, names, is_inherited, is_old)
