"""dataset.pkl: a header, each log's chunks, and an index. Both ends are streams.

Each is a pickle of plain values. The last 12 bytes are the index's offset and checksum.
"""

import os
import struct
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import orjson
import zstandard

from tenset.errors import TensetError
from tenset.learning.dataset import plain_pickle
from tenset.learning.dataset.programs import Programs, Source, labels_of, steps_of_trace
from tenset.learning.features.lists import FEATURE_LISTS, LOOP_NEST, FeatureList
from tenset.learning.features.names import FEATURE_VERSION
from tenset.program.machine import Backend, Machine, measuring_machine
from tenset.program.target import parse_target
from tenset.records.graph_json import graph_from_json
from tenset.records.record import Record, parse_record

_VERSION = 2
_FIRST_FIELDS = 6  # of a Machine, in the first release
_TRAILER = struct.Struct("<QI")


class TaskOnMachine(NamedTuple):
    """The records that share one best latency."""

    task: str  # its identity
    machine: str


def pack(content: bytes) -> bytes:
    return zstandard.ZstdCompressor(1, write_checksum=True).compress(content)


class Chunk(NamedTuple):
    """Records of one graph on one machine."""

    task: str
    machine: str
    name: str  # of the task, for people
    latencies: bytes  # float64 seconds; infinite for a failed run
    features: bytes  # float16 [record, feature], packed
    # What it takes to featurize again, when the feature list has grown:
    graph: bytes  # JSON, packed; empty for MetaSchedule's records
    hardware: tuple[Any, ...]  # the fields of a Machine
    packs_weights: bool
    lines: bytes  # the records as the log had them, packed
    feature_list: str = LOOP_NEST.name

    @property
    def owner(self) -> TaskOnMachine:
        return TaskOnMachine(self.task, self.machine)

    @property
    def latency_seconds(self) -> np.ndarray:
        return np.frombuffer(self.latencies, "<f8")

    @property
    def rows(self) -> np.ndarray:
        """Today's features, whichever the chunk has."""
        rows = np.frombuffer(zstandard.decompress(self.features), "<f2")
        rows = rows.reshape(len(self.latency_seconds), -1)
        if rows.shape[1] >= (width := len(FEATURE_LISTS[self.feature_list].names)):
            return rows[:, :width]
        from tenset.learning.features.featurize import featurize  # training seldom needs LLVM

        steps, graphs, machines = zip(*self._sources(), strict=True)
        return featurize(graphs[0], machines[0], steps, self.packs_weights).values.astype("<f2")

    @property
    def programs(self) -> Programs:
        return Programs(self.rows, self._sources, FEATURE_LISTS[self.feature_list])

    @property
    def program_keys(self) -> list[int]:
        """Equal, in one process, for one program's records: they differ only in the result."""
        lines = zstandard.decompress(self.lines).split(b"\n")
        return [hash(line.partition(b'"r"')[0] or line) for line in lines]

    def _sources(self) -> list[Source]:
        lines, machine = zstandard.decompress(self.lines).split(b"\n"), Machine(*self.hardware)
        if self.graph and len(self.hardware) == _FIRST_FIELDS:
            machine = _with_processor(machine, parse_record(lines[0]), self.machine)
        if not self.graph:
            return [
                Source(steps_of_trace(orjson.loads(each)[1][0]), None, machine) for each in lines
            ]
        graph = graph_from_json(orjson.loads(zstandard.decompress(self.graph)))
        return [Source(parse_record(line).steps, graph, machine) for line in lines]


def _with_processor(machine: Machine, record: Record, name: str) -> Machine:
    """For a dataset of the first release. Only our own records' machines name their threads."""
    model, has_threads, _ = name.partition(", ")
    target = parse_target(record.target).with_options(model=model)
    backend = Backend.EVEN_SHARES if has_threads and name.endswith(" threads") else Backend.TVM
    measuring = measuring_machine(target, machine.cores, backend)
    return replace(machine, cpu=measuring.cpu, backend=measuring.backend)


class Entry(NamedTuple):
    """A chunk in the index."""

    task: str
    machine: str
    name: str
    records: int
    size_bytes: int
    checksum: int

    @property
    def owner(self) -> TaskOnMachine:
        return TaskOnMachine(self.task, self.machine)


@dataclass
class Part:
    """What one log gave, and what that depended on. It has no labels, which depend on all logs."""

    fingerprint: bytes = b""  # empty if the part is never to be reused
    meanings: dict[str, bytes] = field(default_factory=dict)  # by workload key
    inferred: dict[str, str] = field(default_factory=dict)  # key to task
    skipped: dict[str, tuple[int, int]] = field(default_factory=dict)  # count, line
    offset: int = 0
    entries: list[Entry] = field(default_factory=list)


class DatasetWriter:
    """Chunks of tasks that prove too small stay in the file, as their logs may grow."""

    def __init__(self, file: IO[bytes]) -> None:
        self.parts: list[Part] = []
        self._file = file
        header = {"format": "tenset dataset", "version": _VERSION}
        plain_pickle.dump(header | {"feature_version": FEATURE_VERSION}, file)

    def start(self, part: Part) -> Part:
        """The chunks that follow belong to the copy of `part` that this returns."""
        self.parts.append(replace(part, offset=self._file.tell(), entries=[]))
        return self.parts[-1]

    def add(self, chunk: Chunk) -> None:
        pickled = plain_pickle.canonical(chunk._asdict())
        sizes = len(chunk.latency_seconds), len(pickled)
        self.copy(Entry(*chunk.owner, chunk.name, *sizes, zlib.crc32(pickled)), pickled)

    def copy(self, entry: Entry, pickled: bytes) -> None:
        self._file.write(pickled)
        self.parts[-1].entries.append(entry)

    def finish(self, dropped: Collection[TaskOnMachine] = ()) -> None:
        parts = [vars(part) | {"entries": list(map(tuple, part.entries))} for part in self.parts]
        index = plain_pickle.canonical({"parts": parts, "dropped": sorted(map(tuple, dropped))})
        self._file.write(index + _TRAILER.pack(self._file.tell(), zlib.crc32(index)))


def opened(path: Path) -> AbstractContextManager[tuple[dict[str, Any], IO[bytes]]]:
    return plain_pickle.reading(path, "dataset", [_VERSION], "make-dataset")


def read_index(file: IO[bytes]) -> tuple[list[Part], set[TaskOnMachine]]:
    """The parts, and the tasks whose chunks do not count."""
    end = file.seek(-_TRAILER.size, os.SEEK_END)
    offset, checksum = _TRAILER.unpack(file.read())
    if not 0 < offset < end:
        raise ValueError("no index")
    file.seek(offset)
    index = plain_pickle.loads(_checked(file.read(end - offset), checksum))
    parts = [
        Part(**part | {"entries": [Entry(*entry) for entry in part["entries"]]})
        for part in index["parts"]
    ]
    return parts, {TaskOnMachine(*owner) for owner in index["dropped"]}


def pickled_chunks(file: IO[bytes], part: Part) -> Iterator[tuple[Entry, bytes]]:
    file.seek(part.offset)
    for entry in part.entries:
        yield entry, _checked(file.read(entry.size_bytes), entry.checksum)


def unpickled_chunk(pickled: bytes) -> Chunk:
    return Chunk(**plain_pickle.loads(pickled))


def _checked(content: bytes, checksum: int) -> bytes:
    if zlib.crc32(content) != checksum:
        raise ValueError("a wrong checksum")
    return content


def _located_entries(file: IO[bytes]) -> Iterator[tuple[int, Entry]]:
    """Of the chunks that count, with their offsets."""
    parts, dropped = read_index(file)
    for part in parts:
        offset = part.offset
        for entry in part.entries:
            if entry.owner not in dropped:
                yield offset, entry
            offset += entry.size_bytes


def _chunk_at(file: IO[bytes], offset: int, entry: Entry) -> Chunk:
    file.seek(offset)
    chunk = unpickled_chunk(_checked(file.read(entry.size_bytes), entry.checksum))
    if len(chunk.latency_seconds) != entry.records or not (chunk.latency_seconds > 0).all():
        raise ValueError("a damaged chunk")
    if chunk.feature_list not in FEATURE_LISTS:
        raise ValueError("an unknown feature list")
    return chunk


def chunk_sizes(path: Path) -> list[int]:
    """In records."""
    with opened(path) as (_, file):
        return [entry.records for _, entry in _located_entries(file)]


def read_chunks(path: Path) -> Iterator[Chunk]:
    with opened(path) as (_, file):
        for offset, entry in _located_entries(file):
            yield _chunk_at(file, offset, entry)


def read_programs(path: Path, taken: np.ndarray) -> Iterator[Programs]:
    """Those of each chunk that a mask of the file's records takes. The others are not read."""
    with opened(path) as (_, file):
        for offset, entry in _located_entries(file):
            own, taken = taken[: entry.records], taken[entry.records :]
            if own.any():
                programs = _chunk_at(file, offset, entry).programs.take(own)
                if not np.isfinite(programs.features).all():
                    raise ValueError("a damaged chunk")
                yield programs


@dataclass(frozen=True)
class Measurements:
    """All of a dataset but its features: 12 bytes a record."""

    tasks: list[TaskOnMachine]
    latency_seconds: np.ndarray
    groups: np.ndarray  # each record's position in `tasks`
    feature_list: FeatureList = field(default=LOOP_NEST, kw_only=True)

    @property
    def labels(self) -> np.ndarray:
        """The task's best latency over the record's, and 0 for a failed run."""
        return labels_of(self.latency_seconds, self.groups)


@dataclass(frozen=True)
class Dataset(Measurements):
    features: np.ndarray  # float16 [record, feature]


def load_measurements(paths: Sequence[Path]) -> Measurements:
    """A task that is in several files is one task, with one best latency."""
    numbers: dict[TaskOnMachine, int] = {}
    latencies, groups, sizes = bytearray(), [], []
    lists: dict[str, Path] = {}
    for path in paths:
        for chunk in read_chunks(path):
            lists.setdefault(chunk.feature_list, path)
            latencies += chunk.latencies
            groups.append(numbers.setdefault(chunk.owner, len(numbers)))
            sizes.append(len(chunk.latency_seconds))
    if len(lists) > 1:
        kinds = (f"{path} has {FEATURE_LISTS[name].origin}" for name, path in lists.items())
        raise TensetError(f"{', and '.join(kinds)}; their features differ, so use them apart")
    return Measurements(
        list(numbers),
        np.frombuffer(latencies, "<f8"),
        np.array(groups, np.int32).repeat(sizes),
        feature_list=FEATURE_LISTS[next(iter(lists), LOOP_NEST.name)],
    )


def load_datasets(paths: Sequence[Path]) -> Dataset:
    """With all features in memory."""
    features, measurements = bytearray(), load_measurements(paths)
    for path in paths:
        for programs in read_programs(path, np.ones(sum(chunk_sizes(path)), bool)):
            features += programs.features.tobytes()
    return Dataset(
        **vars(measurements),
        features=np.frombuffer(features, "<f2").reshape(-1, len(measurements.feature_list.names)),
    )
