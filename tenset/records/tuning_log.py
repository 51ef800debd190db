"""The log of a tuning run: auto_scheduler's records, and notes in lines that it takes as comments.

# {"predicted": 0.8}     the model's score for the record on the line before
# {"winner": RECORD}     a program chosen after timing close rivals again; not a new trial
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import orjson

from tenset.errors import TensetError
from tenset.program.task import Program
from tenset.records.record import (
    AUTOTVM,
    FAILED_COST,
    METASCHEDULE,
    MeasureErrorNo,
    RecordError,
    append_lines,
    canonical_key,
    first_line,
    json_line,
    log_lines,
    own_record,
    parse_record,
    record_from_json,
    record_to_json,
)
from tenset.records.task_file import (
    TaskFile,
    read_task_file,
    task_file_of,
    workload_key,
    write_task_file,
)

__all__ = [
    "MeasureErrorNo",
    "TaskFile",
    "Trial",
    "TuningLog",
    "append_trials",
    "append_winners",
    "read_task_file",
    "read_tuning_log",
    "task_file_of",
    "write_task_file",
]


@dataclass(frozen=True)
class Trial:
    task: int  # position in the task file
    program: Program
    costs: tuple[float, ...]  # the seconds of each run
    error: int  # a MeasureErrorNo
    seconds: float  # spent on building and measuring
    timestamp: float
    predicted: float | None = None

    @property
    def latency_seconds(self) -> float:
        mean = sum(self.costs) / (len(self.costs) or 1)
        return mean if not self.error and 0 < mean < FAILED_COST else math.inf


@dataclass(frozen=True)
class TuningLog:
    task_file: TaskFile
    trials: list[Trial]
    best: dict[int, Trial]  # by task; a task without a successful trial is absent


def _to_json(task_file: TaskFile, trial: Trial) -> dict[str, Any]:
    succeeded = math.isfinite(trial.latency_seconds)
    return record_to_json(
        own_record(
            workload_key(task_file.tasks[trial.task], trial.program.variant),
            task_file.target,
            task_file.cores,
            trial.program.steps,
            list(trial.costs) if succeeded else [FAILED_COST],
            trial.error,
            trial.seconds,
            trial.timestamp,
        )
    )


def _with_prediction(line: bytes, trial: Trial) -> bytes:
    if trial.predicted is None:
        return line
    return line + b"# " + json_line({"predicted": float(trial.predicted)})


def append_trials(log: Path, task_file: TaskFile, trials: Sequence[Trial]) -> None:
    append_lines(
        log, [_with_prediction(json_line(_to_json(task_file, trial)), trial) for trial in trials]
    )


def append_winners(log: Path, task_file: TaskFile, winners: Sequence[Trial]) -> None:
    append_lines(
        log,
        [
            _with_prediction(b"# " + json_line({"winner": _to_json(task_file, winner)}), winner)
            for winner in winners
        ],
    )


def _refuse_other_tuners(log: Path) -> None:
    try:
        parse_record(first_line(log))
    except RecordError as error:
        if str(error) in (AUTOTVM, METASCHEDULE):
            raise TensetError(
                f"{log}: is {error}; name the .json log that tune wrote, with .tasks beside it"
            ) from None


def read_tuning_log(log: Path, n_lines: int | None = None) -> TuningLog:
    """The first `n_lines` records, with their notes. Lines that cannot be used are passed over."""
    if not log.is_file():
        raise TensetError(f"{log}: no such log; name one that tune wrote")
    if not task_file_of(log).exists():
        _refuse_other_tuners(log)
        raise TensetError(
            f"{log}: its task file {task_file_of(log).name} is missing; "
            "name a log that tune wrote, and keep the two together"
        )
    task_file = read_task_file(task_file_of(log))
    owners = {
        canonical_key(workload_key(task, variant)): (position, variant)
        for position, task in enumerate(task_file.tasks)
        for variant in task.variants
    }
    trials: list[Trial] = []
    winners: list[Trial] = []
    standing: dict[int, int] = {}  # by task, the winner that no trial has followed
    previous: list[Trial] = []  # the list whose last entry came from the line before
    unusable = 0
    for _, line in log_lines(log):
        annotated, previous = previous, []
        is_note = line.startswith(b"#")
        try:
            value = orjson.loads(line.removeprefix(b"#"))
            if is_note and "predicted" in value:
                annotated[-1] = replace(annotated[-1], predicted=float(value["predicted"]))
                continue
            record = record_from_json(value["winner"] if is_note else value)
            task, variant = owners[canonical_key(record.key)]
        except (RecordError, LookupError, TypeError, ValueError):
            unusable += not is_note
            continue
        if is_note:
            standing[task], previous = len(winners), winners
        elif len(trials) == n_lines:
            break
        else:
            standing.pop(task, None)
            previous = trials
        previous.append(
            Trial(
                task,
                Program(variant, record.steps),
                tuple(record.costs),
                record.error,
                record.seconds,
                record.timestamp,
            )
        )
    if unusable > 1 and not trials and n_lines != 0:  # a crash cuts one line at most
        raise TensetError(
            f"{log}: no line is a record of a task in {task_file_of(log).name}; "
            "name a log that tune wrote, and keep the two together"
        )
    best: dict[int, Trial] = {}
    slowest_first = sorted(trials, key=lambda trial: trial.latency_seconds)[::-1]
    for trial in (*slowest_first, *(winners[position] for position in standing.values())):
        if math.isfinite(trial.latency_seconds):
            best[trial.task] = trial
    return TuningLog(task_file, trials, dict(sorted(best.items())))
