"""When a log's part of the last dataset can stand in for featurizing the log again.

A part depends on the log's bytes, the folder that names its machine, the flags, this program, and
what the task files say of the log's keys. Each is compared by content, never by size or time.
"""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import orjson

from tenset.errors import TensetError
from tenset.learning.dataset.selection import Selection, TaskSet
from tenset.learning.dataset.store import Part, opened, pickled_chunks, read_index
from tenset.learning.features.names import FEATURE_NAMES, FEATURE_VERSION
from tenset.program.task import Task
from tenset.records.catalog import Catalog
from tenset.records.folders import machine_folder_of
from tenset.records.graph_json import graph_to_json
from tenset.records.tenset_tasks import PickledTask

_PACKAGES = ("program", "records", "learning/features", "learning/dataset")


def _digest(*values: object) -> bytes:
    return hashlib.sha256(repr(values).encode()).digest()


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@cache
def _program_digest() -> bytes:
    """Of the source itself, so that nobody has to remember to raise a version."""
    root = Path(__file__).parents[2]
    sources = [path for name in _PACKAGES for path in sorted((root / name).rglob("*.py"))]
    return _digest(*map(_file_digest, sources), np.__version__)


class Fingerprints:
    """Digests of what parts depend on, in one run."""

    def __init__(self, catalog: Catalog, selection: Selection) -> None:
        self._catalog = catalog
        self._of_tasks: dict[int, tuple[object, bytes]] = {}  # by id, with what keeps it unique
        self._recipe = _digest(
            _program_digest(),
            FEATURE_VERSION,
            FEATURE_NAMES,
            catalog.infers,
            sorted(selection.machines),
            selection.within and self._of_task_set(selection.within),
            self._of_task_set(selection.without),
        )

    def of_log(self, log: Path, only: np.ndarray | None) -> bytes:
        """`only` has the positions of the lines that are taken. A pipe gets no fingerprint."""
        if not log.is_file():
            return b""
        lines = None if only is None else hashlib.sha256(np.sort(only).tobytes()).digest()
        return _digest(self._recipe, log.name, machine_folder_of(log), _file_digest(log), lines)

    def of_key(self, log: Path, key: str) -> bytes:
        """Of what the task files say. What is inferred without them depends on the log alone."""
        workload = self._catalog.filed(log, key)
        return _digest(self._of_task(workload.task), workload.variant) if workload else b""

    def _of_task_set(self, tasks: TaskSet) -> list[bytes]:
        return sorted({self._of_task(task) for network in tasks.networks for task in network.tasks})

    def _of_task(self, task: Task | PickledTask) -> bytes:
        if id(task) not in self._of_tasks:
            if isinstance(task, Task):
                graphs = {name: graph_to_json(graph) for name, graph in task.variants.items()}
                content = orjson.dumps(graphs, default=int)
            else:
                content = f"{task.key}\n{task.tensors}".encode(errors="backslashreplace")
            self._of_tasks[id(task)] = task, hashlib.sha256(content).digest()
        return self._of_tasks[id(task)][1]


class LastDataset(NamedTuple):
    file: IO[bytes]
    parts: dict[bytes, list[Part]]  # by fingerprint

    def part_for(self, log: Path, fingerprint: bytes, fingerprints: Fingerprints) -> Part | None:
        for part in self.parts.get(fingerprint, ()):
            if all(fingerprints.of_key(log, key) == was for key, was in part.meanings.items()):
                with suppress(ValueError):
                    for _ in pickled_chunks(self.file, part):  # which checks them
                        pass
                    return part
        return None


@contextmanager
def last_dataset(path: Path) -> Iterator[LastDataset | None]:
    """None if there is no sound one. It stays open, so another run may replace the file."""
    with ExitStack() as stack:
        last = None
        with suppress(TensetError, OSError), opened(path) as (_, checked):
            parts: dict[bytes, list[Part]] = {}
            for part in read_index(checked)[0]:
                if part.fingerprint:
                    parts.setdefault(part.fingerprint, []).append(part)
            last = LastDataset(stack.enter_context(path.open("rb")), parts)
        yield last
