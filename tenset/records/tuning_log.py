"""The log of a tuning run: auto_scheduler's records, and notes in lines that it takes as comments.

# {"predicted": 0.8}     the model's score for the record on the line before
# {"winner": RECORD}     a program chosen after timing the finalists again; not a new trial
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import orjson

from tenset.errors import TensetError
from tenset.program.task import Program
from tenset.records.record import (
    AUTOTVM,
    FAILED_COST,
    METASCHEDULE,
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
from tenset.records.task_file import TaskFile, read_task_file, task_file_of, workload_key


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


def _lines(task_file: TaskFile, trial: Trial, is_winner: bool) -> bytes:
    variant, steps = trial.program
    key = workload_key(task_file.tasks[trial.task], variant)
    costs = list(trial.costs) if math.isfinite(trial.latency_seconds) else [FAILED_COST]
    result = costs, trial.error, trial.seconds, trial.timestamp
    record = record_to_json(own_record(key, task_file.target, task_file.cores, steps, *result))
    lines = b"# " + json_line({"winner": record}) if is_winner else json_line(record)
    if trial.predicted is not None:
        lines += b"# " + json_line({"predicted": float(trial.predicted)})
    return lines


def append_trials(log: Path, task_file: TaskFile, trials: Sequence[Trial]) -> None:
    append_lines(log, [_lines(task_file, each, is_winner=False) for each in trials])


def append_winners(log: Path, task_file: TaskFile, winners: Sequence[Trial]) -> None:
    append_lines(log, [_lines(task_file, each, is_winner=True) for each in winners])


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
    beside, fix = task_file_of(log), "name a log that tune wrote, and keep the two together"
    if not beside.exists():
        _refuse_other_tuners(log)
        raise TensetError(f"{log}: its task file {beside.name} is missing; {fix}")
    task_file = read_task_file(beside)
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
        result = tuple(record.costs), record.error, record.seconds, record.timestamp
        previous.append(Trial(task, Program(variant, record.steps), *result))
    if unusable > 1 and not trials and n_lines != 0:  # a crash cuts one line at most
        raise TensetError(f"{log}: no line is a record of a task in {beside.name}; {fix}")
    best: dict[int, Trial] = {}
    slowest_first = sorted(trials, key=lambda trial: trial.latency_seconds)[::-1]
    for trial in (*slowest_first, *(winners[position] for position in standing.values())):
        if math.isfinite(trial.latency_seconds):
            best[trial.task] = trial
    return TuningLog(task_file, trials, dict(sorted(best.items())))
