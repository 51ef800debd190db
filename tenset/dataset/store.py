"""dataset.pkl: a header, then chunks, each a pickle of plain values. Both ends are streams."""

import dataclasses
import tempfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import orjson

from tenset.dataset import plain_pickle
from tenset.features.names import FEATURE_NAMES, FEATURE_VERSION
from tenset.files import replacing
from tenset.machine.hardware import Machine
from tenset.records.graph_json import graph_from_json
from tenset.records.record import parse_record

_VERSION = 1


class TaskOnMachine(NamedTuple):
    """The records that share one best latency."""

    task: str  # its identity
    machine: str


class Chunk(NamedTuple):
    """Records of one graph on one machine."""

    task: str
    machine: str
    name: str  # of the task, for people
    latencies: bytes  # float64 seconds; infinite for a failed run
    features: bytes  # float16 [record, feature]
    # What it takes to featurize again, when the feature list has grown:
    graph: bytes  # JSON, deflated
    hardware: tuple[int, ...]  # the fields of a Machine
    packs_weights: bool
    lines: bytes  # the records as the log had them, deflated

    @property
    def owner(self) -> TaskOnMachine:
        return TaskOnMachine(self.task, self.machine)

    @property
    def latency_seconds(self) -> np.ndarray:
        return np.frombuffer(self.latencies, "<f8")

    @property
    def rows(self) -> np.ndarray:
        return np.frombuffer(self.features, "<f2").reshape(len(self.latency_seconds), -1)


@dataclasses.dataclass(frozen=True)
class Dataset:
    tasks: list[TaskOnMachine]
    features: np.ndarray  # float16 [record, feature]
    latency_seconds: np.ndarray
    groups: np.ndarray  # each record's position in `tasks`

    @property
    def labels(self) -> np.ndarray:
        """The task's best latency over the record's, and 0 for a failed run."""
        best = np.full(len(self.tasks), np.finfo(np.float64).max)
        np.minimum.at(best, self.groups, self.latency_seconds)
        return (best[self.groups] / self.latency_seconds).astype(np.float32)


class DatasetWriter:
    """Chunks wait in a nameless file, as a task's size is known only after the last log."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._spool: IO[bytes] = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115
        self._entries: list[tuple[TaskOnMachine, int, int]] = []  # with records and bytes

    def add(self, chunk: Chunk) -> None:
        start = self._spool.tell()
        plain_pickle.dump(chunk._asdict(), self._spool)
        self._entries.append((chunk.owner, len(chunk.latency_seconds), self._spool.tell() - start))

    def write(self, tasks: Collection[TaskOnMachine]) -> None:
        sizes = [records for owner, records, _ in self._entries if owner in tasks]
        header = {
            "format": "tenset dataset",
            "version": _VERSION,
            "chunks": len(sizes),
            "records": sum(sizes),
            "feature_version": FEATURE_VERSION,
        }
        self._spool.seek(0)
        with replacing(self._path) as draft, draft.open("wb") as file:
            plain_pickle.dump(header, file)
            for owner, _, size_bytes in self._entries:
                pickled = self._spool.read(size_bytes)
                if owner in tasks:
                    file.write(pickled)

    def close(self) -> None:
        self._spool.close()


def read_chunks(path: Path) -> Iterator[Chunk]:
    """With today's features, whichever the file has."""
    with plain_pickle.reading(path, "dataset", _VERSION, "make-dataset") as (header, file):
        for _ in range(header["chunks"]):
            chunk = Chunk(**plain_pickle.load(file))
            rows = chunk.rows
            if not (
                np.isfinite(rows).all()
                and (chunk.latency_seconds > 0).all()
                and isinstance(chunk.task + chunk.machine, str)
            ):
                raise ValueError("a damaged chunk")
            if rows.shape[1] < len(FEATURE_NAMES):
                rows = _featurized_again(chunk)
            yield chunk._replace(features=rows[:, : len(FEATURE_NAMES)].astype("<f2").tobytes())


def _featurized_again(chunk: Chunk) -> np.ndarray:
    from tenset.features.featurize import featurize  # training seldom needs Numba

    graph = graph_from_json(orjson.loads(zlib.decompress(chunk.graph)))
    programs = [parse_record(line).steps for line in zlib.decompress(chunk.lines).split(b"\n")]
    return featurize(graph, Machine(*chunk.hardware), programs, chunk.packs_weights).values


def load_datasets(paths: Sequence[Path]) -> Dataset:
    """A task that is in several files is one task, with one best latency."""
    numbers: dict[TaskOnMachine, int] = {}
    features, latencies, groups = bytearray(), bytearray(), []
    for path in paths:
        for chunk in read_chunks(path):
            features += chunk.features
            latencies += chunk.latencies
            groups.append(
                np.full(
                    len(chunk.latency_seconds),
                    numbers.setdefault(chunk.owner, len(numbers)),
                    np.int32,
                )
            )
    return Dataset(
        list(numbers),
        np.frombuffer(features, "<f2").reshape(-1, len(FEATURE_NAMES)),
        np.frombuffer(latencies, "<f8"),
        np.concatenate(groups),
    )
