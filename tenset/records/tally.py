"""Counts and the best record of each task on each machine."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tenset.errors import ProgramError, TensetError
from tenset.program.operators.recognise import describe
from tenset.program.target import parse_target
from tenset.records.catalog import Catalog, Workload, identity, machine_name, stated_model
from tenset.records.folders import machine_folder_of
from tenset.records.record import Record, canonical_key, error_name
from tenset.records.scan import Line, OtherFormat, Scan


@dataclass
class TaskTally:
    identity: str
    key: str  # of the best record, or else the first
    workload: Workload | None
    target_kind: str
    model: str  # the target's -model or the machine's folder, if there is either
    machine: str  # the model, or else the target and the hardware
    other: OtherFormat | None  # the format of its records, if they are not ours
    records: int = 0
    unmeasured: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    best: Line | None = None
    latency_seconds: float = math.inf

    @property
    def name(self) -> str:
        with suppress(ProgramError):
            if self.workload:
                return describe(self.workload.task.graph)
        return self.other.task_name(self.key) if self.other else self.key

    def add(self, line: Line, record: Record) -> None:
        self.records += 1
        latency = record.latency_seconds
        if latency == math.inf:
            self.errors[error_name(record.error)] += 1
        elif not latency:
            self.unmeasured += 1
        elif latency < self.latency_seconds:
            self.best, self.key, self.latency_seconds = line, record.key, latency


def _empty_tally(
    log: Path, record: Record, catalog: Catalog, other: OtherFormat | None
) -> TaskTally:
    kind, model, text = "", "", record.target
    with suppress(TensetError):
        target = parse_target(text)
        kind, model, text = target.kind, stated_model(target), str(target)
    model = model or machine_folder_of(log)
    workload = catalog.filed(log, record.key)
    machine = machine_name(model, text, record, workload)
    name = identity(workload.task) if workload else canonical_key(record.key)
    other = other if record.is_foreign else None
    return TaskTally(name, record.key, workload, kind, model, machine, other)


def tally_tasks(scan: Scan, catalog: Catalog) -> list[TaskTally]:
    """In the order of their first records. Memory grows with the tasks, not with the records.
    No task is inferred, which would take longer than counting."""
    tallies: dict[tuple[str, str, str], TaskTally] = {}
    owners: dict[tuple, TaskTally] = {}
    for line, record in scan.records():
        source = (line.log, record.key, record.target, record.hardware)
        if not (tally := owners.get(source)):
            new = _empty_tally(line.log, record, catalog, scan.other)
            tally = tallies.setdefault((new.identity, new.target_kind, new.machine), new)
            owners[source] = tally
        tally.add(line, record)
    return list(tallies.values())
