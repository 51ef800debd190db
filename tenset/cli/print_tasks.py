"""`tenset print-tasks`: show the tasks of task files or of a log, with their computations."""

import argparse
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenset.cli.showing import add_showing_arguments, chosen, print_entry
from tenset.errors import TensetError

if TYPE_CHECKING:
    from tenset.api.task import Task

Tasks = dict[str, "Task | TensetError"]  # by key; the error says why a log's task is unknown


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        help="a task file or a log, or a folder of either (default: "
        "dataset/network_info/all_tasks.pkl, else all task files there)",
    )
    add_showing_arguments(parser, "task")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from tenset.api.logs import load_tasks
    from tenset.records.folders import NETWORK_INFO

    listed = NETWORK_INFO / "all_tasks.pkl"
    given = arguments.file or arguments.tasks
    if not given and not NETWORK_INFO.is_dir():
        raise TensetError(
            f"{NETWORK_INFO}: no such folder; name a task file or a log, "
            "or run 'tenset download cpu' or 'tenset dump-network-info'"
        )
    name = given or str(listed if listed.exists() else NETWORK_INFO)
    if _names_logs(name):
        tasks = list(_tasks_of_logs(name, arguments.tasks).items())
    else:
        tasks = [(task.key, task) for task in load_tasks(name)]
    if not given and not listed.exists():
        tasks.sort(key=lambda entry: entry[0])  # as dump-programs numbers them
    shown = [_show(index, *entry) for index, entry in chosen(tasks, arguments.idx, name)]
    if shown and all("problem" in each for each in shown):
        raise TensetError(shown[0]["problem"])
    return {"tasks": shown}


def _names_logs(name: str) -> bool:
    """A folder stands for its task files, if it has any: they are much quicker to read."""
    from tenset.records.folders import find_logs, find_task_files

    with suppress(TensetError):
        if Path(name).is_dir() and find_task_files([name]):
            return False
    with suppress(TensetError):
        return any(path.suffix != ".pkl" for path in find_logs([name]))
    return False


def _tasks_of_logs(name: str, task_files: str | None) -> Tasks:
    from tenset.api.logs import Logs

    logs, seen = Logs(name, task_files), set()
    tasks: Tasks = {}
    for record in logs.records():
        if record.key not in seen:
            seen.add(record.key)
            try:
                tasks[record.task.key] = record.task  # one for all variants
            except TensetError as error:
                tasks[record.key] = error
    for skip in logs.skips():
        print(skip, file=sys.stderr)
    return tasks


def _show(index: int, key: str, task: "Task | TensetError") -> dict[str, Any]:
    try:
        if isinstance(task, TensetError):
            raise task
        shown = {"name": task.name, "flops": task.flops, "computation": str(task)}
    except TensetError as error:
        print_entry(index, f"workload_key: {key}", f"Cannot be shown: {error}")
        return {"index": index, "key": key, "problem": str(error)}
    print_entry(
        index,
        f"Task: {shown['name']}" + " (inferred from the log)" * task.is_inferred,
        f"flop_ct: {task.flops}",
        f"workload_key: {key}",
        f"Compute DAG:\n{shown['computation']}",
    )
    return {"index": index, "key": key, "inferred": task.is_inferred, **shown}
