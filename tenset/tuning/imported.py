"""Phase 1. The network to tune: imported, cut into tasks, and held to a reference's answers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx

from tenset.backend.compiled import CompiledKernel
from tenset.backend.executable import Executable
from tenset.backend.link import link
from tenset.errors import TensetError
from tenset.frontend import zoo
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import Interpreter
from tenset.frontend.network import Network
from tenset.frontend.source import ModelSource, built_source, given_source
from tenset.measure.check import Check
from tenset.measure.device import Device
from tenset.measure.mismatch import check_import
from tenset.program.graph import ComputeGraph
from tenset.program.operators.variants import task_of
from tenset.program.operators.winograd import keeps_exact
from tenset.program.target import Target
from tenset.program.task import Task
from tenset.tuning.options import Options, Shapes
from tenset.tuning.progress import Progress


@dataclass(frozen=True)
class Imported:
    network: Network
    tasks: tuple[Task, ...]
    check: Check

    @property
    def inputs(self) -> list[np.ndarray]:
        return list(self.check.inputs.values())

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.network.constants.values())

    def executable(self, kernels: Sequence[CompiledKernel], target: Target) -> Executable:
        """From a kernel for each task."""
        names = {task.graph.digest: task.name for task in self.tasks}
        return link(self.network, dict(zip(names, kernels, strict=True)), names, target)

    def activations(self, graph: ComputeGraph) -> list[np.ndarray] | None:
        """What a task's first call reads, given the example input."""
        return self._activations.get(graph.digest)

    @cached_property
    def _activations(self) -> dict[str, list[np.ndarray]]:
        found: dict[str, list[np.ndarray]] = {}
        for visit in Interpreter(self.network, self.inputs):
            found.setdefault(visit.graph.digest, visit.inputs)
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
def import_phase(options: Options, device: Device, progress: Progress) -> Iterator[Imported]:
    """Yields the network once NumPy has run it, and given the reference's outputs."""
    with _source_of(options) as source:
        is_shaped = options.model is None and not options.is_file  # it was built in that shape
        shapes = ({}, None) if is_shaped else (options.input_shape, options.batch_size)
        network = import_network(source.load(), source.name, *shapes)
        imported = Imported(
            network, tasks_of(network), Check(source, device.threads, progress.note)
        )
        device.activations, check = imported.activations, imported.check
        if not source.is_large:  # or both at once would take too much memory
            device.start()
        check.use_example(network.inputs, options.example_input, options.seed, network.index_limits)
        if source.is_large:
            check.close_peer()
        found, count = check_import(check, network), len(imported.tasks)
        within = f"; the import is within {found.error or 0:.1e} of {found.reference}"
        progress.note(
            f"{source.name}: {count} task{'s' * (count != 1)}" + within * (found.error is not None)
        )
        yield imported


def _source_of(options: Options) -> AbstractContextManager[ModelSource]:
    name = options.network
    if options.model is not None:
        return given_source(name, options.model)
    if options.is_file:
        return nullcontext(ModelSource.of_file(Path(name), name))
    return built_source(name, partial(_built_in, name, options.batch_size, options.input_shape))


def _built_in(name: str, batch_size: int | None, shapes: Shapes) -> onnx.ModelProto:
    model = zoo.build(name, batch_size or 1, next(iter(shapes.values()), None))
    known = model.graph.input[0].name
    if len(shapes) > 1 or not set(shapes) <= {"", known}:
        raise TensetError(f"{name} has one input, {known!r}; give --input-shape for that one only")
    return model
