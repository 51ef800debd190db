"""MetaSchedule's JSON databases to a dataset of per-store features.

TVM's own reader gives up at the first damaged line, so this one hands it a line at a time.
"""

import dataclasses
import importlib
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
from tvm.s_tir import meta_schedule as ms

from tenset.learning.dataset.failures import results_of, wholly_failed
from tenset.learning.dataset.make import DatasetSummary, Progress, Sampling
from tenset.learning.dataset.store import Chunk, DatasetWriter, Part, TaskOnMachine, pack
from tenset.learning.features.lists import PER_STORE
from tenset.records.compression import open_bytes
from tenset.records.databases import Database
from tenset.records.record import log_lines
from tenset.records.scan import Skips
from tenset.system.files import replacing
from tenset.tuning.metaschedule.context import LightContext
from tenset.tuning.metaschedule.per_store import latency_of, machine_in, owner_of, programs_of

_DAMAGED = "not a MetaSchedule record"
_NO_WORKLOAD = "a MetaSchedule log whose workload this TVM cannot read"
_MISFIT = "a MetaSchedule trace that this TVM cannot replay"


class _Row(NamedTuple):
    line: bytes
    latency_seconds: float
    features: np.ndarray
    context: Any


def _workloads(path: Path) -> dict[int, Any]:
    """Records name them by position, which a damaged line keeps."""
    workloads = {}
    with open_bytes(path) as file:
        lines = (line.decode("utf-8-sig", "replace").strip() for line in file)
        for position, line in enumerate(each for each in lines if each and each[0] != "#"):
            try:
                workloads[position] = ms.database.Workload.from_json(orjson.loads(line))
            except Exception:  # TVM raises many kinds
                continue
    return workloads


def _rows(database: Database, skipped: Skips) -> Iterator[_Row]:
    workloads, contexts = _workloads(database.workloads), dict[tuple[int, str], Any]()
    for number, line in log_lines(database.records):
        if line.startswith(b"#"):
            continue
        cause = _DAMAGED
        try:
            position, content = orjson.loads(line)
            cause = _NO_WORKLOAD
            workload = workloads[position]
            cause = _MISFIT
            if b'"Tensorize"' in line:  # the import takes 20 s, so only where it is needed
                importlib.import_module("tvm.s_tir.tensor_intrin")
            record = ms.database.TuningRecord.from_json(content, workload)
            if (key := (position, str(record.target))) not in contexts:
                contexts[key] = LightContext(workload.mod, record.target)
            features = programs_of(contexts[key], [record.as_measure_candidate()]).features
            row = _Row(line, latency_of(record.run_secs), features, contexts[key])
        except Exception:  # TVM raises many kinds
            skipped.add(cause, database.records, number)
        else:
            yield row


def _name_of(context: Any) -> str:
    function = next(iter(context.mod.functions.values()))
    shapes = (
        "x".join(map(str, each.shape)) for each in ms.arg_info.ArgInfo.from_prim_func(function)
    )
    return f"MetaSchedule workload of {', '.join(shapes)}"


def _chunk(owner: TaskOnMachine, rows: Sequence[_Row]) -> Chunk:
    return Chunk(
        *owner,
        _name_of(rows[0].context),
        np.array([row.latency_seconds for row in rows], "<f8").tobytes(),
        pack(np.concatenate([row.features for row in rows]).astype("<f2").tobytes()),
        b"",
        dataclasses.astuple(machine_in(rows[0].context)),
        False,
        pack(b"\n".join(row.line for row in rows)),
        PER_STORE.name,
    )


def make_database_dataset(
    databases: Sequence[Database], sampling: Sampling, out_file: Path, progress: Progress
) -> DatasetSummary:
    """Writes nothing if no task with a success is left."""
    generator, skipped = random.Random(sampling.seed), Skips()

    def at_most(items: Sequence[Any], count: int | None) -> Sequence[Any]:
        return generator.sample(items, count) if count and count < len(items) else items

    databases, tasks = at_most(databases, sampling.files), dict[TaskOnMachine, list[_Row]]()
    for done, database in enumerate(databases):
        progress(done + 1, len(databases))
        for row in _rows(database, skipped):
            tasks.setdefault(owner_of(row.context), []).append(row)
    large = [owner for owner, rows in tasks.items() if len(rows) >= sampling.min_sample_size]
    chunks = [
        _chunk(owner, at_most(tasks[owner], sampling.records_of_task))
        for owner in at_most(large, sampling.tasks)
    ]
    failed = wholly_failed({chunk.owner: results_of(chunk) for chunk in chunks})
    if len(failed) < len(chunks):
        with replacing(out_file) as draft, draft.open("wb") as file:
            writer = DatasetWriter(file)
            writer.start(Part())
            for chunk in chunks:
                writer.add(chunk)
            writer.finish()
    return DatasetSummary(
        {chunk.owner: len(chunk.latency_seconds) for chunk in chunks},
        {chunk.owner: chunk.name for chunk in chunks},
        [len(rows) for rows in tasks.values() if len(rows) < sampling.min_sample_size],
        skipped,
        [],
        len(databases),
        0,
        {owner: results_of(_chunk(owner, rows)) for owner, rows in tasks.items()},
        failed,
    )
