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
from tenset.networks import zoo
from tenset.networks.check import Check, Comparison
from tenset.networks.importer import import_network
from tenset.networks.interpret import interpret, interpreted_nodes
from tenset.networks.network import Network
from tenset.networks.source import ModelSource, built_source
from tenset.operators.variants import task_of
from tenset.operators.winograd import keeps_exact
from tenset.program.graph import ComputeGraph
from tenset.program.task import Task
from tenset.runtime.executable import Executable
from tenset.runtime.jit import run_in_process
from tenset.runtime.reference import TOLERANCE, relative_error

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Subject:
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

    def check_import(self) -> Comparison:
        outputs = interpret(self.network, self.inputs)
        return self._checked(outputs, "the imported network", self._first_imported_difference)

    def check_outputs(
        self, outputs: Sequence[np.ndarray], what: str, executable: Executable | None = None
    ) -> Comparison:
        """`executable` gave them, and can run here."""
        return self._checked(
            outputs, what, lambda: self._first_compiled_difference(executable) if executable else ""
        )

    def _checked(
        self, outputs: Sequence[np.ndarray], what: str, first_difference: Callable[[], str]
    ) -> Comparison:
        comparison = self.check.compare(outputs, [port.name for port in self.network.outputs])
        if comparison.fails:
            node = first_difference()
            advice = (
                "; if random inputs make this network unstable, give real ones with --example-input"
                if self.check.is_random
                else "; see if it magnifies rounding, or is a known difference in docs/onnx.md"
            )
            raise TensetError(
                f"{self.source.name}: {what} differs from {comparison.reference} by "
                f"{comparison.error:.2g} of the largest output, and {TOLERANCE} is allowed"
                + f"; the first node that differs is {node}" * bool(node)
                + advice
            )
        return comparison

    def _first_imported_difference(self) -> str:
        shapes = {port.name: port.shape for port in self.network.inputs}
        network = import_network(self.source.load(), self.source.name, shapes, keeps_all=True)
        names = (port.name for port in network.outputs)
        return self.check.first_difference(
            dict(zip(names, interpret(network, self.inputs), strict=True))
        )

    def _first_compiled_difference(self, executable: Executable) -> str:
        """The import has passed, so its own values tell which kernel is the first to stray."""
        steps = interpreted_nodes(self.network, self.inputs)
        likes = (node.graph.output for node in self.network.nodes)
        results = run_in_process(executable).trace(self.inputs, [(s.shape, s.dtype) for s in likes])
        for (node, _, expected), result in zip(steps, results, strict=True):
            if node.origins and relative_error([result], [expected]) > TOLERANCE:
                *earlier, last = node.origins
                return last + f", or {', '.join(earlier)} in the same kernel" * bool(earlier)
        return ""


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
def open_subject(
    name: str, batch_size: int | None, shapes: Shapes, threads: int, note: Callable[[str], None]
) -> Iterator[Subject]:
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
        yield Subject(source, network, tasks_of(network), Check(source, threads, note))


def _built_in(name: str, batch_size: int | None, shapes: Shapes) -> onnx.ModelProto:
    model = zoo.build(name, batch_size or 1, next(iter(shapes.values()), None))
    known = model.graph.input[0].name
    if len(shapes) > 1 or not set(shapes) <= {"", known}:
        raise TensetError(f"{name} has one input, {known!r}; give --input-shape for that one only")
    return model
