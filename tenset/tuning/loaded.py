"""The best programs of other logs, ours or Ansor's, for the tasks that they fit."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tenset.errors import ProgramError, TensetError
from tenset.program.machine import Machine
from tenset.program.operators.blocked import is_relaid
from tenset.program.operators.recognise import signature
from tenset.program.target import parse_target
from tenset.program.task import Program, Task
from tenset.records.catalog import Workload, catalog_for
from tenset.records.record import Record
from tenset.records.scan import OtherFormat, Scan
from tenset.search.resize import kind_of, resized
from tenset.search.space import Space
from tenset.search.transplant import transplant

_KEPT = 4  # records of a key, as some may not fit or be the same
_TAKEN = 2  # programs of a task


class _Entry(NamedTuple):
    record: Record
    workload: Workload


class LoadedLogs:
    def __init__(self, logs: Sequence[Path], other: OtherFormat | None = None) -> None:
        """Lines of the `other` format give no program, and are not counted as damaged."""
        scan, catalog = Scan(logs, other), catalog_for(logs)
        fastest: dict[tuple[Path, str, str], list[Record]] = {}
        for line, record in scan.records():
            if not record.is_foreign and 0 < record.latency_seconds < math.inf:
                kept = fastest.setdefault((line.log, record.key, record.target), [])
                kept[:] = sorted([*kept, record], key=lambda each: each.latency_seconds)[:_KEPT]
        self.skipped_lines = sum(skip.lines for skip in scan.skipped.values())
        self._by_signature: dict[Hashable, list[_Entry]] = {}
        self._on_gpus: dict[str, list[_Entry]] = {}  # by digest
        self._by_kind: dict[Hashable, list[_Entry]] = {}
        for (log, key, target), records in fastest.items():
            with suppress(TensetError, ProgramError):  # an unreadable target or graph fits no task
                if not (workload := catalog.find(log, key)):
                    continue
                entries, graph = [_Entry(x, workload) for x in records], workload.task.graph
                if parse_target(target).is_gpu:
                    self._on_gpus.setdefault(graph.digest, []).extend(entries)
                elif not is_relaid(workload.graph):
                    self._by_signature.setdefault(signature(graph), []).extend(entries)
                    self._by_kind.setdefault(kind_of(graph), []).extend(entries)

    def programs_for(self, task: Task, machine: Machine) -> list[Program]:
        """The task's own records come before those of a task with another epilogue. A GPU takes
        only its own, from any GPU."""
        fitting = self._of_gpus(task) if machine.gpu else self._fitting(task, machine)
        return list(islice(fitting, _TAKEN))

    def _of_gpus(self, task: Task) -> Iterator[Program]:
        entries = self._on_gpus.get(task.graph.digest, [])
        for record, workload in sorted(entries, key=lambda each: each.record.latency_seconds):
            if (own := task.variants.get(workload.variant)) and own.digest == workload.graph.digest:
                yield Program(workload.variant, record.steps).frozen()

    def resized_for(self, task: Task, machine: Machine, space: Space) -> list[Program]:
        """From the same computation at the nearest other size."""

        def rank(entry: _Entry) -> tuple[float, float]:
            ratio = (
                entry.workload.task.graph.main_stage.iterations / task.graph.main_stage.iterations
            )
            return abs(math.log(ratio)), entry.record.latency_seconds

        alike = [] if machine.gpu else self._by_kind.get(kind_of(task.graph), [])
        entries = sorted(alike, key=rank)[:_KEPT]
        programs = (
            resized(Program(workload.variant, record.steps), workload.graph, machine, space)
            for record, workload in entries
        )
        return list(dict.fromkeys(islice(filter(None, programs), _TAKEN)))

    def _fitting(self, task: Task, machine: Machine) -> Iterator[Program]:
        def rank(entry: _Entry) -> tuple[bool, float]:
            is_other = entry.workload.task.graph.digest != task.graph.digest
            return is_other, entry.record.latency_seconds

        seen = set()
        for record, workload in sorted(self._by_signature.get(signature(task.graph), []), key=rank):
            for variant in sorted(task.variants, key=lambda name: name != workload.variant):
                if steps := transplant(
                    record.steps, workload.graph, task.variants[variant], machine
                ):
                    if (program := Program(variant, steps)) not in seen:
                        seen.add(program)
                        yield program
                    break
