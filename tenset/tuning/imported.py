"""The network to tune: imported, cut into tasks, and held to a reference's answers."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx

from tenset.errors import TensetError
from tenset.frontend import zoo
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpreted_nodes
from tenset.frontend.network import Network
from tenset.frontend.source import ModelSource, built_source
from tenset.measure.check import Check
from tenset.program.graph import ComputeGraph
from tenset.program.operators.variants import task_of
from tenset.program.operators.winograd import keeps_exact
from tenset.program.task import Task

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Imported:
    source: ModelSource
    network: Network
    tasks: tuple[Task, ...]
    check: Check

    @property
    def inputs(self) -> list[np.ndarray]:
        return list(self.check.inputs.values())

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.network.constants.values())

    def activations(self, graph: ComputeGraph) -> list[np.ndarray] | None:
        """What a task's first call reads, given the example input."""
        return self._activations.get(graph.digest)

    @cached_property
    def _activations(self) -> dict[str, list[np.ndarray]]:
        found: dict[str, list[np.ndarray]] = {}
        for node, inputs, _ in interpreted_nodes(self.network, self.inputs):
            found.setdefault(node.graph.digest, inputs)
        return found


def tasks_of(network: Network) -> tuple[Task, ...]:
    calls = Counter(node.graph.digest for node in network.nodes)
    graphs = {node.graph.digest: node.graph for node in network.nodes}
    return tuple(task_of(graph, calls[digest]) for digest, graph in graphs.items())


def usable_tasks(network: Network, tasks: Sequence[Task]) -> list[Task]:
    """With only the variants that are exact wherever the file is, given this network's weights."""
    variants = {task.graph.digest: dict(task.variants) for task in tasks}
    for node in network.nodes:
        weights = [network.constants.get(buffer) for buffer in node.buffers[:-1]]
        own = variants[node.graph.digest]
        for name in [name for name in own if not keeps_exact(own[name], weights)]:
            del own[name]
    return [replace(task, variants=variants[task.graph.digest]) for task in tasks]


def built_in_tasks(name: str, shape: tuple[int, ...] | None = None) -> tuple[Task, ...]:
    return tasks_of(import_network(zoo.build(name, input_shape=shape), name))


@contextmanager
def imported_network(
    name: str, batch_size: int | None, shapes: Shapes, threads: int, note: Callable[[str], None]
) -> Iterator[Imported]:
    """Its check has no inputs yet."""
    is_file = zoo.is_file_name(name)
    with (
        nullcontext(ModelSource.of_file(Path(name), name))
        if is_file
        else built_source(name, partial(_built_in, name, batch_size, shapes))
    ) as source:
        if not is_file:  # it was built in that shape
            shapes, batch_size = {}, None
        network = import_network(source.load(), name, shapes, batch_size)
        yield Imported(source, network, tasks_of(network), Check(source, threads, note))


def _built_in(name: str, batch_size: int | None, shapes: Shapes) -> onnx.ModelProto:
    model = zoo.build(name, batch_size or 1, next(iter(shapes.values()), None))
    known = model.graph.input[0].name
    if len(shapes) > 1 or not set(shapes) <= {"", known}:
        raise TensetError(f"{name} has one input, {known!r}; give --input-shape for that one only")
    return model
