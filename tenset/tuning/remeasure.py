"""The last step of collecting a dataset: measure the programs of a file, ours or Ansor's."""

import math
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import orjson

from tenset.errors import ProgramError, TensetError
from tenset.measure.measurer import Measurement, Measurer
from tenset.measure.peak import Peak
from tenset.measure.steady import SteadyTimer
from tenset.program.graph import ComputeGraph
from tenset.records.catalog import Catalog
from tenset.records.compression import uncompressed_name
from tenset.records.folders import MEASURE_RECORDS
from tenset.records.record import FAILED_COST, Record, append_records, own_record, read_records

_COLD_WEIGHT_BYTES = 1 << 30  # a task belongs to no one network, so its weights are always cold


@dataclass
class Tally:
    records: int = 0
    failed: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    disagreements: list[float] = field(default_factory=list)  # of programs measured twice


def _identity(record: Record) -> bytes:
    return orjson.dumps([record.key, record.steps])


class Remeasurer:
    def __init__(self, measurer: Measurer, catalog: Catalog, batch_size: int) -> None:
        self._measurer, self._catalog, self._batch_size = measurer, catalog, batch_size
        self.folder = folder_of_machine(measurer.target.option("model"))
        self.timer, self.tally = SteadyTimer(Peak(measurer).gflops), Tally()

    def measure_file(self, source: Path) -> Iterator[int]:
        """Measure what this machine's log lacks. Yields each batch's size once it is logged."""
        log = self.folder / uncompressed_name(source).name
        done = {_identity(record) for record in read_records(log)} if log.exists() else set()
        groups: dict[str, tuple[ComputeGraph, list[tuple[Record, ComputeGraph]]]] = {}
        for identity, record in {_identity(each): each for each in read_records(source)}.items():
            if identity in done:
                continue
            if not record.target.startswith("llvm"):
                self.tally.skipped["not a CPU target"] += 1
            elif not (workload := self._catalog.find(source, record.key)):
                self.tally.skipped["no task file has its key"] += 1
            else:
                try:
                    graph = workload.task.graph
                    groups.setdefault(graph.digest, (graph, []))[1].append((record, workload.graph))
                except ProgramError:
                    self.tally.skipped["unsupported computation"] += 1
        for graph, programs in groups.values():
            for start in range(0, len(programs), self._batch_size):
                records = self._measure(graph, programs[start : start + self._batch_size])
                self.folder.mkdir(parents=True, exist_ok=True)
                append_records(log, records)
                self.tally.records += len(records)
                self.tally.failed += sum(bool(record.error) for record in records)
                yield len(records)

    def _measure(
        self, graph: ComputeGraph, programs: Sequence[tuple[Record, ComputeGraph]]
    ) -> list[Record]:
        measurer = self._measurer
        built = measurer.build([(variant, record.steps) for record, variant in programs])

        def run() -> list[Measurement]:
            # Kept, so that a failure is not tried again.
            built[:] = measurer.run(graph, built, _COLD_WEIGHT_BYTES)
            return built

        results = self.timer.time(run)
        working = sorted(
            (each for each in results if not each.error), key=lambda each: each.latency_seconds
        )
        if working:  # the middle one: the fastest is likely to have been lucky
            first = working[len(working) // 2]
            (second,) = self.timer.time(lambda: measurer.run(graph, [first], _COLD_WEIGHT_BYTES))
            if not second.error:
                pair = sorted((first.latency_seconds, second.latency_seconds))
                self.tally.disagreements.append(pair[1] / pair[0] - 1)
        return [
            own_record(
                record.key,
                measurer.target,
                measurer.threads,
                record.steps,
                [each.latency_seconds if math.isfinite(each.latency_seconds) else FAILED_COST],
                int(each.error),
                round(each.seconds, 3),
                round(time.time(), 1),
            )
            for (record, _), each in zip(programs, results, strict=True)
        ]


def folder_of_machine(model: str) -> Path:
    if not re.fullmatch(r"\w[\w .+-]*", model):
        raise TensetError(f"-model={model!r} cannot name a folder; use letters, digits and hyphens")
    return MEASURE_RECORDS / model
