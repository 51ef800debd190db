"""AutoTVM's two logs, beside a tuning log: every config that was measured, and each node's."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from tenset.records.record import append_lines
from tenset.records.tuning_log import Trial
from tenset.system.files import replacing
from tenset.templates.config_log import ConfigRecord, config_line, read_configs
from tenset.templates.template_search import TemplateSearch
from tenset.tuning.task_search import TaskSearch


def kernel_log_of(log: Path) -> Path:
    return log.with_name(f"{log.stem}_kernel.log")


def recall_configs(
    kernel_log: Path, searches: Sequence[TaskSearch], digests: Sequence[Sequence[str]]
) -> None:
    """`digests` has, for each search, those that its trials were logged under."""
    by_task: dict[str, list[ConfigRecord]] = {}
    for record in read_configs(kernel_log):
        by_task.setdefault(str(record.kwargs.get("task")), []).append(record)
    for search, names in zip(searches, digests, strict=True):
        if isinstance(search, TemplateSearch):
            search.recall([record for name in names for record in by_task.get(name, [])])


def _lines(searches: Sequence[TaskSearch], trials: Sequence[Trial], target: str) -> list[bytes]:
    return [
        config_line(record)
        for trial in trials
        if isinstance(search := searches[trial.task], TemplateSearch)
        and (record := search.record_of(trial, target))
    ]


def append_configs(
    log: Path, searches: Sequence[TaskSearch], trials: Sequence[Trial], target: str
) -> None:
    if lines := _lines(searches, trials, target):
        append_lines(kernel_log_of(log), lines)


def write_graph_log(
    log: Path, searches: Sequence[TaskSearch], trials: Sequence[Trial], target: str
) -> Path:
    """`trials` are in the order of the network's nodes. An earlier graph log gets a number."""
    path = log.with_name(f"{log.stem}_graph.log")
    with replacing(path) as draft:
        draft.write_bytes(b"".join(_lines(searches, trials, target)))
        if path.exists():
            names = (path.with_suffix(f".{number}.log") for number in count(1))
            path.rename(next(name for name in names if not name.exists()))
    return path
