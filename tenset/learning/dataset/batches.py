"""A batch of a log's lines to chunks of features: the work that is spread over the cores."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson

from tenset.errors import ProgramError, TensetError
from tenset.learning.dataset.failures import SUCCESS, Results
from tenset.learning.dataset.selection import Selection
from tenset.learning.dataset.store import Chunk, TaskOnMachine, pack
from tenset.learning.features.encode import Encoded, encode
from tenset.learning.features.featurize import featurize, featurize_encoded
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.machine import Machine, machine_of, measuring_machine
from tenset.program.operators.recognise import describe
from tenset.program.target import Target, parse_target
from tenset.records.catalog import Catalog, Workload, identity, machine_name, stated_model
from tenset.records.folders import machine_folder_of
from tenset.records.graph_json import graph_to_json
from tenset.records.record import Record, RecordError, error_name, log_lines, parse_record
from tenset.records.scan import Skips

TARGET_KINDS = ("llvm", "cuda")
NO_TASK = "no task file has its key"
OTHER_TARGET = "target is neither llvm nor cuda"
_BATCH_BYTES = 1 << 21  # most logs fit in one, so that one worker alone builds their graph


class Batch(NamedTuple):
    log: Path
    lines: list[tuple[int, bytes]]  # with their numbers, which lines that were joined share
    start: int  # the position of the first among the log's `record_lines`
    machine_folder: str  # that holds the log, if any


@dataclass
class BatchContents:
    chunks: list[Chunk] = field(default_factory=list)
    usable: dict[TaskOnMachine, list[int]] = field(default_factory=dict)  # positions in the log
    results: dict[TaskOnMachine, Results] = field(default_factory=dict)
    skipped: Skips = field(default_factory=Skips)
    keys: list[str] = field(default_factory=list)  # that were looked up
    inferred: dict[str, str] = field(default_factory=dict)  # key to task, where no file has it


class RecordContext(NamedTuple):
    owner: TaskOnMachine
    workload: Workload
    machine: Machine


@dataclass
class _Group:
    """A batch's records that share a context. Each list has an item for each."""

    first: Record
    context: RecordContext | None = None
    cause: str = ""  # why they cannot be used
    failures: Results = field(default_factory=Counter)
    positions: list[int] = field(default_factory=list)  # in the batch
    latency_seconds: list[float] = field(default_factory=list)
    programs: list[Encoded] = field(default_factory=list)


def record_lines(log: Path) -> Iterator[tuple[int, bytes]]:
    return (line for line in log_lines(log) if not line[1].startswith(b"#"))


def batches_of(log: Path, lines: Iterable[tuple[int, bytes]]) -> Iterator[Batch]:
    """The last may be empty, so that every log has one. Batches decide the order of rows, so lines
    that were cut count only to bound the memory."""
    batch, whole_bytes, cut_bytes, start, folder = [], 0, 0, 0, machine_folder_of(log)
    for numbered in lines:
        batch.append(numbered)
        if numbered[1].endswith(b"}"):
            whole_bytes += len(numbered[1]) + 64
        else:
            cut_bytes += len(numbered[1]) + 64
        if whole_bytes >= _BATCH_BYTES or cut_bytes >= _BATCH_BYTES:
            yield Batch(log, batch, start, folder)
            batch, whole_bytes, cut_bytes, start = [], 0, 0, start + len(batch)
    yield Batch(log, batch, start, folder)


def load_featurizer() -> None:
    """The first call compiles it, or reads its cache. Workers should inherit the result."""
    source = placeholder("source", (2,))
    graph = ComputeGraph.of([source, compute("copy", (2,), source)], ["source", "copy"])
    featurize(graph, machine_of(Target("llvm"), 1), [[]])


@dataclass(frozen=True)
class BatchReader:
    catalog: Catalog
    selection: Selection

    def survey(self, batch: Batch) -> BatchContents:
        """Which lines each task has, without the cost of features."""
        contents = BatchContents()
        for context, group in self._grouped(batch, contents, encodes=False):
            usable = contents.usable.setdefault(context.owner, [])
            usable += [batch.start + position for position in group.positions]
        return contents

    def featurize(self, batch: Batch) -> BatchContents:
        contents = BatchContents()
        for (owner, workload, machine), group in self._grouped(batch, contents, encodes=True):
            packs_weights = group.first.layout_rewrite != 0
            values, errors = featurize_encoded(
                workload.graph, machine, group.programs, packs_weights
            )
            for position, error in compress(zip(group.positions, errors, strict=True), errors):
                contents.skipped.add(error, batch.log, batch.lines[position][0])
            fits = [not error for error in errors]
            if lines := [batch.lines[position][1] for position in compress(group.positions, fits)]:
                if workload.is_inferred:
                    contents.inferred[group.first.key] = owner.task
                contents.chunks.append(
                    Chunk(
                        *owner,
                        describe(workload.task.graph),
                        np.array(group.latency_seconds, "<f8")[fits].tobytes(),
                        pack(values[fits].astype("<f2", copy=False).tobytes()),
                        pack(orjson.dumps(graph_to_json(workload.graph))),
                        dataclasses.astuple(machine),
                        packs_weights,
                        pack(b"\n".join(lines)),
                    )
                )
        return contents

    def has_selected_task(self, log: Path) -> bool:
        passed: bytes | None = None  # how the lines of the last task that was not taken start
        folder = machine_folder_of(log)
        for _, line in log_lines(log):
            if not (passed and line.startswith(passed)):
                with suppress(RecordError):
                    record = parse_record(line)
                    passed = line[: line.find(b"[[]")] if b"[[]" in line else None
                    if self._context(log, record, folder):
                        return True
        return False

    def _grouped(
        self, batch: Batch, contents: BatchContents, encodes: bool
    ) -> Iterator[tuple[RecordContext, _Group]]:
        """Steps are encoded at once and let go, so that the next line's reuse their memory while
        it is in the cache."""
        groups: dict[tuple, _Group] = {}
        for position, (number, line) in enumerate(batch.lines):
            try:
                record = parse_record(line)
            except RecordError as error:
                contents.skipped.add(str(error), batch.log, number)
                continue
            latency_seconds, packs_weights = record.latency_seconds, record.layout_rewrite != 0
            alike = record.key, record.target, record.hardware, packs_weights, latency_seconds > 0
            if not (group := groups.get(alike)):
                group = groups[alike] = _Group(record)
                contents.keys.append(record.key)
                try:
                    group.context = self._context(batch.log, record, batch.machine_folder)
                except RecordError as error:
                    group.cause = str(error)
            group.positions.append(position)
            if latency_seconds == math.inf:
                group.failures[error_name(record.error)] += 1
            if encodes and group.context:
                group.latency_seconds.append(latency_seconds)
                group.programs.append(encode(record.steps))
        for group in groups.values():
            if group.context:
                results = contents.results.setdefault(group.context.owner, Counter())
                results += Counter({SUCCESS: len(group.positions) - group.failures.total()})
                results += group.failures
                yield group.context, group
            elif group.cause:
                first_line = batch.lines[group.positions[0]][0]
                contents.skipped.add(group.cause, batch.log, first_line, len(group.positions))

    def _context(self, log: Path, record: Record, folder: str) -> RecordContext | None:
        context = context_of(self.catalog, self.selection, log, record, folder)
        if context and not record.latency_seconds:
            raise RecordError("never measured")
        return context


def context_of(
    catalog: Catalog, selection: Selection, log: Path, record: Record, machine_folder: str
) -> RecordContext | None:
    """None if the record is not selected. Raises RecordError if it cannot be used."""
    try:
        target = parse_target(record.target)
    except TensetError:
        raise RecordError("unreadable target") from None
    if target.kind not in TARGET_KINDS:
        raise RecordError(OTHER_TARGET)
    if not (workload := catalog.find(log, record.key)):
        raise RecordError(NO_TASK)
    model = stated_model(target) or machine_folder
    try:
        if not selection.takes(workload, model):
            return None
        _ = workload.graph
    except ProgramError:
        raise RecordError("unsupported computation") from None
    cores = min(record.hardware[0], 1 << 16) if record.hardware else 1
    return RecordContext(
        TaskOnMachine(identity(workload.task), machine_name(model, str(target), record, workload)),
        workload,
        measuring_machine(target.with_options(model=model), cores, workload.backend),
    )
