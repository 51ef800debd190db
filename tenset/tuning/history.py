"""Which log a run writes to, and what an earlier run left in it. No log is ever overwritten."""

import re
from collections.abc import Sequence
from pathlib import Path

from tenset.errors import TensetError
from tenset.program.task import Task
from tenset.records.tuning_log import TaskFile, TuningLog, read_tuning_log, write_task_file


def _numbered(base: Path) -> dict[int, Path]:
    """x.json is number 0; x.1.json, x.2.json and so on follow."""
    pattern = re.compile(rf"{re.escape(base.stem)}(?:\.([1-9]\d*))?{re.escape(base.suffix)}")
    matches = ((pattern.fullmatch(path.name), path) for path in base.parent.iterdir())
    return {int(match[1] or 0): path for match, path in matches if match}


def newest_log(base: Path, needs_trials: bool = False) -> Path | None:
    """A run that is stopped early leaves an empty log, which must not hide a good one."""
    logs = _numbered(base) if base.parent.is_dir() else {}
    logs = {number: log for number, log in logs.items() if not needs_trials or log.stat().st_size}
    return logs[max(logs)] if logs else None


def start_log(base: Path, task_file: TaskFile) -> Path:
    number = max(_numbered(base), default=-1)
    while True:
        number += 1
        log = base.with_name(f"{base.stem}.{number}{base.suffix}") if number else base
        try:
            log.touch(exist_ok=False)
        except FileExistsError:  # another run was quicker
            continue
        write_task_file(log, task_file)
        return log


def read_history(log: Path, n_lines: int | None, tasks: Sequence[Task]) -> TuningLog:
    history = read_tuning_log(log, n_lines)
    logged = [task.graph.digest for task in history.task_file.tasks]
    if logged != [task.graph.digest for task in tasks]:
        raise TensetError(
            f"{log}: its tasks are those of another network or input shape; "
            "name this network's log with --log-file, or tune it afresh"
        )
    return history
