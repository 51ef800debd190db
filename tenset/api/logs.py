"""Read and write logs, and turn their records back into tasks and programs."""

import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from tenset.api.arguments import FileName, file_errors, path_of
from tenset.api.program import Program
from tenset.api.task import Task
from tenset.errors import TensetError
from tenset.program.steps import Step, frozen_step
from tenset.records import record as internal
from tenset.records.catalog import Catalog, Workload, catalog_for, identity, workloads_in
from tenset.records.folders import find_logs, find_task_files
from tenset.records.new_log import own_task_files, write_log
from tenset.records.scan import Scan
from tenset.report.wording import counted


class Logs:
    """Logs, with the task files that may explain them. Those are read when first needed."""

    def __init__(self, name: FileName, tasks: FileName | None = None) -> None:
        self.scan = Scan(find_logs([path_of(name)]))
        task_files = find_task_files([] if tasks is None else [str(path_of(tasks))])
        # Tasks are looked up later, perhaps from another working directory.
        self._task_files = [path.absolute() for path in task_files]
        self._absolute = {log: log.absolute() for log in self.scan.logs}

    @cached_property
    def _catalog(self) -> Catalog:
        return catalog_for(list(self._absolute.values()), self._task_files)

    def records(self) -> Iterator["Record"]:
        """Each takes the comments that follow it, and a log's first takes those before it too."""
        last: Record | None = None
        leading: list[bytes] = []
        for line in self.scan.lines():
            if line.record:
                if last:
                    yield last
                last = Record(line.record, self._absolute[line.log], line.number, self)
                last._lines += [*leading, line.text]
                leading.clear()
            elif last and last._log == self._absolute[line.log]:
                last._lines.append(line.text)
            else:
                leading.append(line.text)
        if last:
            yield last

    def workload(self, log: Path, key: str) -> Workload:
        with file_errors():
            if workload := self._catalog.find(log, key):
                return workload
        problems = "".join(f" ({problem})" for problem in self._catalog.problems[:1])
        raise TensetError(
            f"{log}: no task file has the key {key}{problems}, and its records do not tell its "
            "computation; name its task file, and if the log's keys are older than the file's, "
            "run 'tenset records migrate' first"
        )

    def skips(self) -> list[str]:
        return [
            f"{log}:{line}: {cause}; passed over {counted(lines, 'such line')}"
            for cause, (lines, log, line) in self.scan.skipped.items()
        ]


class Record:
    """One line of a log: a program, and what measuring it gave. It cannot be changed."""

    __slots__ = ("_fields", "_lines", "_log", "_logs", "_number")

    def __init__(self, fields: internal.Record, log: Path, number: int, logs: Logs) -> None:
        self._fields, self._log, self._number, self._logs = fields, log, number, logs
        self._lines: list[bytes] = []

    @property
    def key(self) -> str:
        return self._fields.key

    @property
    def target(self) -> str:
        return self._fields.target

    @property
    def steps(self) -> tuple[Step, ...]:
        try:
            return tuple(map(frozen_step, self._fields.steps))
        except TypeError:
            raise self._error("its steps are not lists") from None

    @property
    def costs(self) -> tuple[float, ...]:
        """The seconds of each run."""
        return tuple(self._fields.costs)

    @property
    def error(self) -> int:
        """Ansor's MeasureErrorNo; 0 is a success."""
        return self._fields.error

    @property
    def latency_seconds(self) -> float:
        """The mean of the costs; infinite if the run failed or the program was never measured."""
        return self._fields.latency_seconds or float("inf")

    @property
    def timestamp(self) -> float:
        return self._fields.timestamp

    @property
    def task(self) -> Task:
        return Task(self._logs.workload(self._log, self.key))

    def program(self) -> Program:
        """A new one at each call, so more steps may be added to it."""
        task, steps = self.task, self.steps
        try:
            program = Program(task)
            program._restart(task._workload.graph, steps)
        except TensetError as error:
            raise self._error(str(error)) from error
        return program

    def _error(self, cause: str) -> TensetError:
        return TensetError(f"{self._log}:{self._number}: {cause}")

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Record) and self._fields == other._fields

    def __hash__(self) -> int:
        return hash((self.key, self.costs, self.timestamp))

    def __repr__(self) -> str:
        return f"<Record {self._log.name}:{self._number}, {self.latency_seconds:.3g} s>"


def load_records(path: FileName, *, tasks: FileName | None = None) -> list[Record]:
    """Those of a log, a folder or a pattern. Lines that are no records give a warning.

    `tasks` names task files that are neither beside the log nor in a `network_info` above it.
    """
    with file_errors():
        logs = Logs(path, tasks)
        records = list(logs.records())
    for skip in logs.skips():
        warnings.warn(skip, stacklevel=2)
    return records


def save_records(path: FileName, records: Iterable[Record]) -> None:
    """Write a new log, with the very lines that were read, and their task file if it is ours."""
    log, records = path_of(path), list(records) if isinstance(records, Iterable) else [records]
    if not all(isinstance(record, Record) for record in records):
        raise TensetError(f"{log}: can take only a list of records that load_records gave")
    with file_errors():
        if log.is_file() and log.stat().st_size:
            raise TensetError(f"{log}: exists already; remove it, or choose another name")
        task_files = own_task_files(dict.fromkeys(record._log for record in records))
        write_log(log, (line for record in records for line in record._lines), task_files)


def load_tasks(path: FileName) -> list[Task]:
    """Each once, in order: those of a task file, or of a folder or a pattern of them."""
    with file_errors():
        workloads = workloads_in(find_task_files([str(path_of(path))])).values()
    return list({identity(each.task): Task(each) for each in workloads}.values())
