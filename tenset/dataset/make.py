"""Logs to a dataset: choose the lines, featurize them on all cores, and store the result."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from tenset.dataset.batches import Batch, BatchReader, Outcome, Skip, batches_of, load_featurizer
from tenset.dataset.store import Chunk, DatasetWriter, TaskOnMachine
from tenset.dataset.workers import ordered_map
from tenset.records.record import log_lines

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
class Summary:
    sizes: dict[TaskOnMachine, int]  # of the tasks that were written
    names: dict[TaskOnMachine, str]
    too_small: list[int]  # the sizes of the tasks that were dropped
    skipped: dict[str, Skip]  # by cause


class Pipeline:
    """Passes over logs, which all count the lines that they cannot use in `skipped`."""

    def __init__(
        self, reader: BatchReader, workers: int = 1, progress: Progress = lambda *_: None
    ) -> None:
        self.reader = reader
        self._workers = workers
        self._progress = progress
        self._total = Outcome()
        self.skipped = self._total.skipped

    def chunks(
        self, logs: Sequence[Path], only: Mapping[Path, np.ndarray] | None = None
    ) -> Iterator[Chunk]:
        """`only` has the numbers of the lines to take from each log."""
        load_featurizer()
        for _, outcome in self._run(self.reader.featurize, logs, only):
            yield from outcome.chunks

    def survey(self, logs: Sequence[Path]) -> dict[TaskOnMachine, list[tuple[Path, np.ndarray]]]:
        lines: dict[TaskOnMachine, list[tuple[Path, np.ndarray]]] = {}
        for batch, outcome in self._run(self.reader.survey, logs, None):
            for owner, numbers in outcome.usable.items():
                lines.setdefault(owner, []).append((batch.log, np.array(numbers, np.uint32)))
        return lines

    def _run(
        self,
        work: Callable[[Batch], Outcome],
        logs: Sequence[Path],
        only: Mapping[Path, np.ndarray] | None,
    ) -> Iterator[tuple[Batch, Outcome]]:
        def lines_of(log: Path) -> Iterator[tuple[int, bytes]]:
            if only is None:
                return log_lines(log)
            numbers = set(only[log].tolist())
            return (line for line in log_lines(log) if line[0] in numbers)

        positions = {log: position for position, log in enumerate(logs)}
        batches = (batch for log in logs for batch in batches_of(log, lines_of(log)))
        for batch, outcome in ordered_map(work, batches, self._workers):
            for cause, skip in outcome.skipped.items():
                self._total.skip(cause, skip)
            self._progress(positions[batch.log] + 1, len(logs))
            yield batch, outcome


def make_dataset(
    pipeline: Pipeline, logs: Sequence[Path], sampling: Sampling, out_file: Path
) -> Summary:
    """Writes nothing if no task is left."""
    if sampling.files and sampling.files < len(logs):
        shuffled = random.Random(sampling.seed).sample(sorted(logs), len(logs))
        chosen = set(islice(filter(pipeline.reader.has_selected_task, shuffled), sampling.files))
        logs = [log for log in logs if log in chosen] or logs  # with none, count the causes
    only, too_small = None, list[int]()
    if sampling.tasks or sampling.records_of_task:
        only, too_small = _sample_lines(pipeline.survey(logs), sampling)
        logs = [log for log in logs if log in only]
    least = 1 if sampling.records_of_task else sampling.min_sample_size  # counted before sampling
    sizes: Counter[TaskOnMachine] = Counter()
    names = {}
    with closing(DatasetWriter(out_file)) as writer:
        for chunk in pipeline.chunks(logs, only):
            writer.add(chunk)
            sizes[chunk.owner] += len(chunk.latency_seconds)
            names[chunk.owner] = chunk.name
        too_small += [size for size in sizes.values() if size < least]
        kept = {owner: size for owner, size in sizes.items() if size >= least}
        if kept:
            writer.write(kept)
    return Summary(kept, names, too_small, pipeline.skipped)


def _sample_lines(
    lines: Mapping[TaskOnMachine, list[tuple[Path, np.ndarray]]], sampling: Sampling
) -> tuple[dict[Path, np.ndarray], list[int]]:
    """The lines to take from each log, and the sizes of the tasks that are too small."""
    generator = np.random.default_rng(sampling.seed)
    sizes = {owner: sum(len(numbers) for _, numbers in parts) for owner, parts in lines.items()}
    owners = sorted(owner for owner, size in sizes.items() if size >= sampling.min_sample_size)
    chosen: dict[Path, list[np.ndarray]] = {}
    for position in generator.permutation(len(owners))[: sampling.tasks]:
        size = sizes[owners[position]]
        taken = generator.permutation(size) < (sampling.records_of_task or size)
        for log, numbers in lines[owners[position]]:
            chosen.setdefault(log, []).append(numbers[taken[: len(numbers)]])
            taken = taken[len(numbers) :]
    return (
        {log: np.concatenate(parts) for log, parts in chosen.items()},
        [size for size in sizes.values() if size < sampling.min_sample_size],
    )
