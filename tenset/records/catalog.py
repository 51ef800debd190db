"""What workload keys stand for, and which networks they belong to, from all task files at hand."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tenset.errors import TensetError
from tenset.program.graph import ComputeGraph
from tenset.program.machine import Backend
from tenset.program.target import Target
from tenset.program.task import Task
from tenset.records.folders import task_files_near
from tenset.records.inferred import infer_task, sample_lines
from tenset.records.record import Record, canonical_key
from tenset.records.task_file import read_task_file, task_file_of, workload_key
from tenset.records.tenset_tasks import PickledTask, network_key_of, read_tenset_tasks


class Workload(NamedTuple):
    """What one key stands for."""

    task: Task | PickledTask
    variant: str = ""  # of one of our own tasks
    is_inferred: bool = False  # from the log, because no task file has its key
    backend: Backend = Backend.TVM  # that ran its records

    @property
    def graph(self) -> ComputeGraph:
        return self.task.variants[self.variant] if isinstance(self.task, Task) else self.task.graph


def identity(task: Task | PickledTask) -> str:
    """The same for all variants of a task, in any file."""
    return task.graph.digest if isinstance(task, Task) else canonical_key(task.key)


def stated_model(target: Target) -> str:
    """Its -model, unless that is TVM's default."""
    return "" if (model := target.option("model")) == "unknown" else model


def machine_name(model: str, target: str, record: Record, workload: Workload | None) -> str:
    """Latencies are compared only within one of these."""
    if not model:
        return f"{target} {list(record.hardware)}".removesuffix(" []")
    if workload and isinstance(workload.task, Task) and record.hardware:
        return f"{model}, {record.hardware[0]} threads"  # our cores are the threads that ran it
    return model


@dataclass(frozen=True)
class NetworkTasks:
    name: str
    shape: tuple[int, ...]  # of the first input; a tuning log's task file gives only the batch
    tasks: Sequence[Task | PickledTask]
    backend: Backend = Backend.TENSET  # of our own tasks

    def workloads(self) -> dict[str, Workload]:
        """By their keys, as records spell them."""
        found: dict[str, Workload] = {}
        for task in self.tasks:
            if isinstance(task, Task):
                found |= {
                    workload_key(task, name): Workload(task, name, backend=self.backend)
                    for name in task.variants
                }
            else:
                found[task.key] = Workload(task)
        return found


def read_network(path: Path) -> NetworkTasks:
    """From a task file of either kind. One of TenSet's names its network only in its own name."""
    name, shape, _ = network_key_of(path) or ("", (), "")
    if path.suffix == ".pkl":
        return NetworkTasks(name, shape, read_tenset_tasks(path))
    own = read_task_file(path)
    return NetworkTasks(own.network, shape if name else (own.batch_size,), own.tasks, own.backend)


def workloads_in(task_files: Iterable[Path]) -> dict[str, Workload]:
    return dict(item for path in task_files for item in read_network(path).workloads().items())


@dataclass
class Catalog:
    networks: list[NetworkTasks] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # of task files that were passed over
    infers: bool = True
    _everywhere: dict[str, Workload] = field(default_factory=dict)
    _beside: dict[Path, dict[str, Workload]] = field(default_factory=dict)
    _samples: dict[Path, dict[str, list[bytes]]] = field(default_factory=dict)
    _inferred: dict[tuple[Path, str], Workload | None] = field(default_factory=dict)

    def find(self, log: Path, key: str) -> Workload | None:
        return self.filed(log, key) or (
            self._infer(log, canonical_key(key)) if self.infers else None
        )

    def filed(self, log: Path, key: str) -> Workload | None:
        """The log's own task file comes first: a variant may differ between releases."""
        key = canonical_key(key)
        return self._beside.get(log, {}).get(key) or self._everywhere.get(key)

    def _infer(self, log: Path, key: str) -> Workload | None:
        """For each log apart, because one key can stand for different graphs in two."""
        if (log, key) not in self._inferred:
            if log not in self._samples:
                self._samples[log] = {}
                if log.is_file():  # a pipe cannot be read twice
                    self._samples[log] = sample_lines(log, lambda key: bool(self.filed(log, key)))
            task = infer_task(self._samples[log].pop(key, []))
            self._inferred[log, key] = Workload(task, is_inferred=True) if task else None
        return self._inferred[log, key]

    def add(self, path: Path, log: Path | None = None) -> None:
        network, named = read_network(path), network_key_of(path)
        if path.suffix != ".pkl" or (named and named.target_kind == "llvm"):
            self.networks.append(network)
        workloads = {canonical_key(key): each for key, each in network.workloads().items()}
        self._everywhere = workloads | self._everywhere
        if log:
            self._beside[log] = workloads


def catalog_for(logs: Sequence[Path], task_files: Sequence[Path] = ()) -> Catalog:
    """A named task file must be sound. One that was only found costs just its own tasks."""
    catalog = Catalog()
    for path in task_files:
        catalog.add(path)
    found: list[tuple[Path, Path | None]] = [(task_file_of(log), log) for log in logs]
    found += [(path, None) for path in task_files_near(logs)]
    for path, log in found:
        try:
            if path.is_file():
                catalog.add(path, log)
        except (TensetError, OSError) as error:
            catalog.problems.append(str(error))
    return catalog
