"""The network to tune: imported, cut into tasks, and held to ONNX Runtime's answers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from tenset.errors import TensetError
from tenset.networks import zoo
from tenset.networks.importer import import_network
from tenset.networks.interpret import interpret
from tenset.networks.network import Network
from tenset.networks.onnx_file import read_model
from tenset.operators.variants import task_of
from tenset.program.task import Task
from tenset.runtime.reference import (
    TOLERANCE,
    Reference,
    example_inputs,
    open_reference,
    relative_error,
)

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Subject:
    source: str  # as the user named it
    network: Network
    tasks: tuple[Task, ...]
    reference: Reference
    inputs: list[np.ndarray]
    expected: list[np.ndarray]

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.network.constants.values())

    def check(self, outputs: Sequence[np.ndarray], what: str) -> float:
        error = relative_error(outputs, self.expected)
        if error > TOLERANCE:
            raise TensetError(
                f"{self.source}: {what} differs from ONNX Runtime by {error:.2g} of the largest "
                f"output, and {TOLERANCE} is allowed; if random inputs make this network unstable, "
                "give real ones with --example-input"
            )
        return error

    def check_import(self) -> float:
        return self.check(interpret(self.network, self.inputs), "the imported network")


def tasks_of(network: Network) -> tuple[Task, ...]:
    calls = Counter(node.graph.digest for node in network.nodes)
    graphs = {node.graph.digest: node.graph for node in network.nodes}
    return tuple(task_of(graph, calls[digest]) for digest, graph in graphs.items())


def built_in_tasks(name: str, shape: tuple[int, ...] | None = None) -> tuple[Task, ...]:
    return tasks_of(import_network(zoo.build(name, input_shape=shape), name))


def open_subject(
    source: str,
    batch_size: int | None,
    shapes: Shapes,
    example: Path | None,
    threads: int,
    seed: int,
) -> Subject:
    model: Path | onnx.ModelProto
    if zoo.is_file_name(source):
        model = Path(source)
        network = import_network(read_model(model), source, shapes, batch_size)
    else:
        model = _built_in(source, batch_size, shapes)
        network = import_network(model, source)
    reference = open_reference(model, threads, source)
    inputs = example_inputs(network.inputs, example, seed, network.index_limits)
    return Subject(source, network, tasks_of(network), reference, inputs, reference(inputs))


def _built_in(name: str, batch_size: int | None, shapes: Shapes) -> onnx.ModelProto:
    model = zoo.build(name, batch_size or 1, next(iter(shapes.values()), None))
    known = model.graph.input[0].name
    if len(shapes) > 1 or not set(shapes) <= {"", known}:
        raise TensetError(f"{name} has one input, {known!r}; give --input-shape for that one only")
    return model
