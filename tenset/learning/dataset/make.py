"""Logs to a dataset: choose the lines, featurize them on all cores, and store the result."""

import random
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from tenset.learning.dataset.batches import (
    Batch,
    BatchContents,
    BatchReader,
    batches_of,
    load_featurizer,
    record_lines,
)
from tenset.learning.dataset.failures import SUCCESS, Results, results_of, wholly_failed
from tenset.learning.dataset.on_ray import read_on_ray
from tenset.learning.dataset.reuse import Fingerprints, last_dataset
from tenset.learning.dataset.scratch import scratch_folder
from tenset.learning.dataset.store import (
    Chunk,
    DatasetWriter,
    Part,
    TaskOnMachine,
    pickled_chunks,
    unpickled_chunk,
)
from tenset.learning.dataset.workers import ordered_map
from tenset.records.scan import Skips
from tenset.system.files import state_of

Progress = Callable[[int, int], None]  # logs reached, and logs in all


@dataclass(frozen=True)
class Sampling:
    """The counts are maxima, and None is no limit."""

    files: int | None = None
    tasks: int | None = None
    records_of_task: int | None = None
    min_sample_size: int = 1
    seed: int = 0


@dataclass(frozen=True)
class DatasetSummary:
    sizes: dict[TaskOnMachine, int]  # of the tasks that are left
    names: dict[TaskOnMachine, str]
    too_small: list[int]  # the sizes of the tasks that were dropped
    skipped: Skips
    inferred: list[str]  # the workload keys of the written tasks that no task file has
    logs: int
    reused_logs: int
    results: Mapping[TaskOnMachine, Results]  # of all that was selected, before any sampling
    failed: dict[TaskOnMachine, Results]  # the tasks that are left, and have no success


class Pipeline:
    """Passes over logs, which count the lines that they cannot use in `skipped`."""

    def __init__(self, reader: BatchReader, workers: int, progress: Progress, ray: Any) -> None:
        """With `ray`, the module, its cluster does the work of the `workers`."""
        self.reader, self._workers, self._progress, self._ray = reader, workers, progress, ray
        self.skipped = Skips()
        self.surveyed = defaultdict[TaskOnMachine, Results](Counter)

    def chunks(self, logs: Sequence[Path]) -> Iterator[Chunk]:
        for _, contents in self.featurized(logs):
            self.skipped.merge(contents.skipped)
            yield from contents.chunks

    def featurized(
        self, logs: Sequence[Path], only: Mapping[Path, np.ndarray] | None = None
    ) -> Iterator[tuple[Batch, BatchContents]]:
        """`only` has the positions of the lines to take from each log. Nothing is counted."""
        if logs and not self._ray:
            load_featurizer()
        if logs:
            yield from self._run(self.reader.featurize, logs, only)

    def survey(self, logs: Sequence[Path]) -> dict[TaskOnMachine, list[tuple[Path, np.ndarray]]]:
        lines: dict[TaskOnMachine, list[tuple[Path, np.ndarray]]] = {}
        for batch, contents in self._run(self.reader.survey, logs, None):
            self.skipped.merge(contents.skipped)
            for owner, results in contents.results.items():
                self.surveyed[owner] += results
            for owner, taken in contents.usable.items():
                lines.setdefault(owner, []).append((batch.log, np.array(sorted(taken), np.uint32)))
        return lines

    def _run(
        self,
        work: Callable[[Batch], BatchContents],
        logs: Sequence[Path],
        only: Mapping[Path, np.ndarray] | None,
    ) -> Iterator[tuple[Batch, BatchContents]]:
        def lines_of(log: Path) -> Iterator[tuple[int, bytes]]:
            if only is None:
                return record_lines(log)
            taken = set(only[log].tolist())
            return (line for position, line in enumerate(record_lines(log)) if position in taken)

        positions = {log: position for position, log in enumerate(logs)}
        batches = (batch for log in logs for batch in batches_of(log, lines_of(log)))
        for batch, contents in (
            read_on_ray(self._ray, self.reader, work.__name__, batches)
            if self._ray
            else ordered_map(work, batches, self._workers)
        ):
            self._progress(positions[batch.log] + 1, len(logs))
            yield batch, contents


def make_dataset(
    pipeline: Pipeline, logs: Sequence[Path], sampling: Sampling, out_file: Path
) -> DatasetSummary:
    """Writes nothing if no task with a success is left."""
    if sampling.files and sampling.files < len(logs):
        shuffled = random.Random(sampling.seed).sample(sorted(logs), len(logs))
        chosen = set(islice(filter(pipeline.reader.has_selected_task, shuffled), sampling.files))
        logs = [log for log in logs if log in chosen] or logs  # with none, count the causes
    only, too_small = None, list[int]()
    if sampling.tasks or sampling.records_of_task:
        only, too_small = _sample_lines(pipeline.survey(logs), sampling)
        logs = [log for log in logs if log in only]
    least = 1 if sampling.records_of_task else sampling.min_sample_size  # counted before sampling
    results = defaultdict[TaskOnMachine, Results](Counter)
    with scratch_folder(out_file.parent, out_file) as scratch:
        with (scratch / "dataset").open("wb") as draft:
            writer = DatasetWriter(draft)
            reused_logs = _write_parts(pipeline, logs, only, writer, out_file, results)
            entries = [entry for part in writer.parts for entry in part.entries]
            sizes: Counter[TaskOnMachine] = Counter()
            for entry in entries:
                sizes[entry.owner] += entry.records
            dropped = {owner: size for owner, size in sizes.items() if size < least}
            writer.finish(dropped)
        kept = {owner: size for owner, size in sizes.items() if owner not in dropped}
        failed = wholly_failed({owner: results[owner] for owner in kept})
        if len(failed) < len(kept):
            (scratch / "dataset").replace(out_file)
    for log, part in zip(logs, writer.parts, strict=True):
        for cause, (lines, line) in part.skipped.items():
            pipeline.skipped.add(cause, log, line, lines)
    tasks = {owner.task for owner in kept}
    inferred = {key: task for part in writer.parts for key, task in part.inferred.items()}
    return DatasetSummary(
        kept,
        {entry.owner: entry.name for entry in entries},
        [*too_small, *dropped.values()],
        pipeline.skipped,
        [key for key, task in inferred.items() if task in tasks],
        len(logs),
        reused_logs,
        pipeline.surveyed or results,
        failed,
    )


def _write_parts(
    pipeline: Pipeline,
    logs: Sequence[Path],
    only: Mapping[Path, np.ndarray] | None,
    writer: DatasetWriter,
    last_file: Path,
    results: defaultdict[TaskOnMachine, Results],
) -> int:
    """One for each log, in order. Adds to `results`. Returns how many were reused."""
    fingerprints = Fingerprints(pipeline.reader.catalog, pipeline.reader.selection)
    states = {log: state_of(log) for log in logs}
    prints = {log: fingerprints.of_log(log, None if only is None else only[log]) for log in logs}
    with last_dataset(last_file) as last:
        found = {log: last and last.part_for(log, prints[log], fingerprints) for log in logs}
        featurized = pipeline.featurized([log for log in logs if not found[log]], only)
        by_log = groupby(featurized, lambda result: result[0].log)
        for log in logs:
            if last and (part := found[log]):
                writer.start(part)
                for entry, pickled in pickled_chunks(last.file, part):
                    writer.copy(entry, pickled)
                    if not results[entry.owner][SUCCESS]:
                        results[entry.owner] += results_of(unpickled_chunk(pickled))
                continue
            part, skipped = writer.start(Part()), Skips()
            for _, contents in next(by_log)[1]:
                for chunk in contents.chunks:
                    writer.add(chunk)
                for owner, more in contents.results.items():
                    results[owner] += more
                skipped.merge(contents.skipped)
                part.meanings |= {key: fingerprints.of_key(log, key) for key in contents.keys}
                part.inferred |= contents.inferred
            part.skipped = {cause: (skip.lines, skip.line) for cause, skip in skipped.items()}
            if state_of(log) == states[log]:  # else what was read is not what was hashed
                part.fingerprint = prints[log]
    return sum(map(bool, found.values()))


def _sample_lines(
    lines: Mapping[TaskOnMachine, list[tuple[Path, np.ndarray]]], sampling: Sampling
) -> tuple[dict[Path, np.ndarray], list[int]]:
    """The lines to take from each log, and the sizes of the tasks that are too small."""
    generator = np.random.default_rng(sampling.seed)
    sizes = {owner: sum(len(taken) for _, taken in parts) for owner, parts in lines.items()}
    owners = sorted(owner for owner, size in sizes.items() if size >= sampling.min_sample_size)
    chosen: dict[Path, list[np.ndarray]] = {}
    for position in generator.permutation(len(owners))[: sampling.tasks]:
        owner = owners[position]
        # A generator of its own, so that another task's growth leaves this sample as it is.
        own = np.random.default_rng((sampling.seed, zlib.crc32(repr(tuple(owner)).encode())))
        taken = own.permutation(sizes[owner]) < (sampling.records_of_task or sizes[owner])
        for log, usable in lines[owner]:
            chosen.setdefault(log, []).append(usable[taken[: len(usable)]])
            taken = taken[len(usable) :]
    return (
        {log: np.concatenate(parts) for log, parts in chosen.items()},
        [size for size in sizes.values() if size < sampling.min_sample_size],
    )
