"""The last step of collecting a dataset: measure the programs of a file, ours or Ansor's."""

import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import orjson

from tenset.errors import ProgramError, TensetError
from tenset.measure.device import Device
from tenset.measure.fleet import as_finished
from tenset.measure.steady import SteadyBatches, Timed
from tenset.program.graph import ComputeGraph
from tenset.records.catalog import Catalog
from tenset.records.compression import uncompressed_name
from tenset.records.folders import MEASURE_RECORDS
from tenset.records.record import FAILED_COST, Record, append_records, own_record, read_records


@dataclass
class Counts:
    records: int = 0
    failed: int = 0
    repeated: int = 0  # timings, because the machine's speed was off
    corrected: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    disagreements: list[float] = field(default_factory=list)  # of programs measured twice


def _identity(record: Record) -> bytes:
    return orjson.dumps([record.key, record.steps])


@dataclass(frozen=True)
class Job:
    log: Path
    graph: ComputeGraph
    programs: list[tuple[Record, ComputeGraph]]


class Remeasurer:
    def __init__(self, device: Device, catalog: Catalog, batch_size: int) -> None:
        self._batches = SteadyBatches(device)
        self._device, self._catalog, self._batch_size = device, catalog, batch_size
        self.folder, self.counts = folder_of_machine(device.target.option("model")), Counts()
        self._in_flight: set[tuple[Path, bytes]] = set()

    def jobs_of(self, source: Path) -> Iterator[Job]:
        """What this machine's log lacks, and no machine has in hand."""
        log = self.folder / uncompressed_name(source).name
        done = {_identity(record) for record in read_records(log)} if log.exists() else set()
        done |= {identity for other, identity in self._in_flight if other == log}
        groups: dict[str, tuple[ComputeGraph, list[tuple[Record, ComputeGraph]]]] = {}
        for identity, record in {_identity(each): each for each in read_records(source)}.items():
            if identity in done:
                continue
            if not record.target.startswith("llvm"):
                self.counts.skipped["not a CPU target"] += 1
            elif not (workload := self._catalog.find(source, record.key)):
                self.counts.skipped["no task file has its key"] += 1
            else:
                try:
                    graph = workload.task.graph
                    groups.setdefault(graph.digest, (graph, []))[1].append((record, workload.graph))
                except ProgramError:
                    self.counts.skipped["unsupported computation"] += 1
        for graph, programs in groups.values():
            for start in range(0, len(programs), self._batch_size):
                batch = programs[start : start + self._batch_size]
                self._in_flight |= {(log, _identity(record)) for record, _ in batch}
                yield Job(log, graph, batch)

    def measure(self, jobs: Iterable[Job]) -> Iterator[int]:
        """Yields each batch's size once it is logged. Only this thread writes, so a batch that had
        to start again is logged once."""
        machines, counts = self._device.timers.size, self.counts

        def work(job: Job) -> Timed:
            return self._batches.measure(
                job.graph, [(graph, each.steps) for each, graph in job.programs]
            )

        # With several machines, one more batch is built while they all time.
        for job, timed in as_finished(work, jobs, machines + (machines > 1)):
            records = self._records(job, timed)
            self.folder.mkdir(parents=True, exist_ok=True)
            append_records(job.log, records)
            self._in_flight -= {(job.log, _identity(record)) for record in records}
            counts.records += len(records)
            counts.failed += sum(bool(record.error) for record in records)
            counts.repeated += timed.repeated
            counts.corrected += timed.corrected
            if timed.disagreement is not None:
                counts.disagreements.append(timed.disagreement)
            yield len(records)

    def _records(self, job: Job, timed: Timed) -> list[Record]:
        return [
            own_record(
                record.key,
                self._device.target,
                self._device.threads,
                record.steps,
                [each.latency_seconds if math.isfinite(each.latency_seconds) else FAILED_COST],
                int(each.error),
                round(each.seconds, 3),
                round(time.time(), 1),
            )
            for (record, _), each in zip(job.programs, timed.results, strict=True)
        ]


def folder_of_machine(model: str) -> Path:
    if not re.fullmatch(r"\w[\w .+-]*", model):
        raise TensetError(f"-model={model!r} cannot name a folder; use letters, digits and hyphens")
    return MEASURE_RECORDS / model
