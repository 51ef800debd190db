"""Phase 1. The network to tune: imported, cut into tasks, and held to a reference's answers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tenset.backend.compiled import CompiledKernel
from tenset.backend.executable import Executable
from tenset.backend.link import link
from tenset.backend.linker import find_compiler
from tenset.backend.targets import architecture_of, dots_of
from tenset.errors import TensetError
from tenset.frontend import zoo
from tenset.frontend.fingerprint import constants_digest
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import Interpreter
from tenset.frontend.network import Branch, Draw, Loop, Native, Network, Read
from tenset.frontend.nodes import has_quantized_nodes
from tenset.frontend.source import ModelSource, built_source, given_source
from tenset.frontend.stored_tensors import parse_nodes
from tenset.measure.check import Check, Comparison, worst_of
from tenset.measure.device import Device
from tenset.measure.mismatch import check_import
from tenset.measure.open_axes import describe_ranges
from tenset.measure.recipe import recipe_of
from tenset.measure.reference import given_inputs
from tenset.measure.samples import Sample, Sampler, describe
from tenset.program.dtype import FLOAT32, DType
from tenset.program.expression import walk
from tenset.program.graph import ComputeGraph
from tenset.program.operators.variants import task_of
from tenset.program.operators.winograd import keeps_exact
from tenset.program.target import Target
from tenset.program.task import Task
from tenset.tuning.history import is_joined, is_unrolled
from tenset.tuning.open_tasks import OpenTasks
from tenset.tuning.options import Options, Shapes
from tenset.tuning.progress import Progress


@dataclass(frozen=True)
class Imported:
    network: Network
    tasks: tuple[Task, ...]
    check: Check
    open_tasks: OpenTasks | None = None  # None if the network is fixed
    samples: Sequence[Sample] = ()  # of an open network; the main one first. There may be none
    examples: Sequence[list[np.ndarray]] = ()  # the user's, but for a fixed network's first
    sampler: Sampler | None = None

    @property
    def inputs(self) -> list[np.ndarray]:
        """The main ones."""
        return self.samples[0].inputs if self.samples else list(self.check.inputs.values())

    @property
    def tuned_sizes(self) -> list[str]:
        """The main ones first; none unless some input has an open size."""
        return _described(self.network, self.samples)

    @property
    def sizes(self) -> tuple[str, ...]:
        """For the task file: the open inputs, and then `tuned_sizes`."""
        if self.network.is_fixed:
            return ()
        return describe_ranges(self.network.inputs), *self.tuned_sizes

    @property
    def weight_bytes(self) -> int:
        return self.network.weight_bytes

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
        runs = [each.inputs for each in self.samples] or [self.inputs] * self.network.is_fixed
        for visit in (each for inputs in runs for each in Interpreter(self.network, inputs)):
            found.setdefault(visit.graph.digest, visit.inputs)
        return found


def tasks_of(network: Network, is_for_gpu: bool = False) -> tuple[Task, ...]:
    calls = Counter(node.graph.digest for node in network.nodes)
    graphs = {node.graph.digest: node.graph for node in network.nodes}
    return tuple(task_of(graph, calls[digest], is_for_gpu) for digest, graph in graphs.items())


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
    """One product to a task, as in TenSet's records."""
    return tasks_of(import_network(zoo.build(name, input_shape=shape), name, joins=False))


@contextmanager
def import_phase(
    options: Options,
    device: Device,
    progress: Progress,
    log: Path | None = None,
    begin: Callable[[Network, Sequence[Task], Device], None] | None = None,
) -> Iterator[Imported]:
    """Yields the network once NumPy has run it, and given the reference's outputs. `log` is the
    one that the run will read. `begin` may give the workers a fixed network's tasks before that."""
    with model_source(options) as source:
        is_shaped = options.model is None and not options.is_file  # it was built in that shape
        shapes = ({}, None) if is_shaped else (options.input_shape, options.batch_size)
        unrolls = _needs_fixed(options, device) or bool(log and is_unrolled(log))
        model = source.load()
        if source.is_large:  # its workers and the check at once would take too much memory
            device.rest()
        network = import_network(
            model,
            source.name,
            *shapes,
            options.input_value,
            unrolls=unrolls,
            dots=dots_of(device.target),
            joins=not device.target.is_gpu and _joins(options, log),
            merges_siblings=device.target.is_gpu,
        )
        if network.is_quantized:
            network = replace(network, constants_digest=constants_digest(model))
        del model
        if device.target.is_gpu:
            _check_for_gpu(network, source.name)
        if not network.is_fixed:
            _check_open(options, network, device)
        check = Check(source, device.threads, progress.note, network.input_values)
        if not source.is_large:
            device.start()
        if network.is_fixed:
            tasks = tasks_of(network, device.target.is_gpu)
            if begin and not source.is_large:
                begin(network, tasks, device)
            imported = _fixed(network, tasks, check, options)
        else:
            imported = _open(network, check, options, progress)
        device.activations = imported.activations
        found, count = _checked_import(imported), len(imported.tasks)
        within = f"; the import is {found.closeness}" if found and found.error is not None else ""
        progress.note(f"{source.name}: {count} task{'s' * (count != 1)}{within}")
        yield imported


def _fixed(network: Network, tasks: tuple[Task, ...], check: Check, options: Options) -> Imported:
    given = options.example_input
    examples = [given_inputs(network.inputs, each, network.input_values) for each in given[1:]]
    first = given[0] if given else None
    check.use_example(network.inputs, first, options.seed, network.index_limits)
    return Imported(network, tasks, check, examples=examples)


def _open(network: Network, check: Check, options: Options, progress: Progress) -> Imported:
    names = [port.name for port in network.inputs]
    sampler = Sampler(network, lambda inputs: check.takes(dict(zip(names, inputs, strict=True))))
    examples = [sampler.example(each) for each in options.example_input]
    check.is_random = not examples
    samples = sampler.spanning(examples) if examples else sampler.chosen({})
    if not samples:
        progress.note(
            f"{check.source.name}: takes none of the random inputs that were tried, so nothing is "
            "tuned or compared; give real ones with --example-input"
        )
    elif network.has_open_inputs:
        sizes = "; ".join(_described(network, samples))
        advice = "" if examples else " (for others, give --example-input)"
        progress.note(f"Open sizes: {describe_ranges(network.inputs)}")
        progress.note(f"Tuning for {sizes}{advice}")
    if samples:
        network = replace(network, sample=recipe_of(sampler, samples[0]))
    open_tasks = OpenTasks(network, [each.inputs for each in samples])
    inputs = [each.inputs for each in examples]
    return Imported(network, tuple(open_tasks.tasks), check, open_tasks, samples, inputs, sampler)


def _described(network: Network, samples: Sequence[Sample]) -> list[str]:
    return [*filter(None, dict.fromkeys(describe(network, each.inputs) for each in samples))]


def _checked_import(imported: Imported) -> Comparison | None:
    """NumPy is slow, so of the samples only the smallest that cover the paths."""
    check, network = imported.check, imported.network

    def compared() -> Comparison:
        if check.source.is_large:
            check.close_peer()
        return check_import(check, network)

    found = [compared()] if network.is_fixed else []
    covered: set[int] = set()
    for sample in sorted(imported.samples, key=lambda each: each.work):
        if not (found and sample.path <= covered):
            covered |= sample.path
            check.use({p.name: x for p, x in zip(network.inputs, sample.inputs, strict=True)})
            found.append(compared())
    return worst_of(found) if found else None


def _flags_for_fixed(options: Options) -> list[str]:
    flags = {
        "--tuner": options.tuner,
        "--graph-tuner": options.graph_tuner,
        "--search-type random": options.search_type == "random",
    }
    return list(filter(flags.get, flags))


def _joins(options: Options, log: Path | None) -> bool:
    """Templates are for single operators."""
    return not (options.tuner or options.graph_tuner) and (not log or is_joined(log))


def _needs_fixed(options: Options, device: Device) -> bool:
    """Whether `_check_open` would refuse any other network."""
    try:
        find_compiler(architecture_of(device.kernel_target), "")
    except TensetError:
        return True
    return device.target.is_gpu or bool(_flags_for_fixed(options))


def _check_open(options: Options, network: Network, device: Device) -> None:
    """Before the work."""
    for flag in _flags_for_fixed(options):
        require_fixed(network, options.network, flag)
    purpose = f"{options.network}: a network with open sizes or control flow"
    find_compiler(architecture_of(device.kernel_target), purpose)


def _check_for_gpu(network: Network, name: str) -> None:
    if not (network.is_fixed or network.has_open_inputs):
        raise TensetError(
            f"{name}: has {_irregularity(network)}, which a GPU does not take; tune it for a CPU"
        )
    require_fixed(network, name, "a GPU")
    graphs = {node.graph for node in network.nodes}
    bodies = (stage.body for graph in graphs for stage in graph.stages if stage.body)
    types = {node.dtype for body in bodies for node in walk(body) if node.dtype.is_half}
    types |= {graph.precision for graph in graphs}
    types |= {x for port in network.inputs + network.outputs if (x := DType(port.dtype)).is_float}
    if network.is_quantized or (others := sorted(types - {FLOAT32})):
        raise TensetError(
            f"{name}: {'is quantized' if network.is_quantized else f'has {others[0]}'}, and a GPU "
            "takes only float32; export it in that, or tune it for a CPU"
        )


def _irregularity(network: Network) -> str:
    """The first thing that keeps it from being fixed."""
    writers = {node.buffers[-1]: node.origins for node in network.nodes}
    for action in network.actions:
        match action:
            case Native(origins=origins):
                return f"an irregular operator, {', '.join(origins) or action.name}"
            case Draw():
                return "random numbers"
            case Branch() | Loop():
                return "an If, a Loop or a Scan, or a long recurrent layer"
            case Read(buffer):
                source = ", ".join(writers.get(buffer, ())[-1:]) or "an input"
                return f"a branch or a size that depends on the values of {source}"
    return "an empty output"


def require_fixed(network: Network, name: str, what: str) -> None:
    if not network.is_fixed:
        raise TensetError(
            f"{name}: has open sizes, and {what} needs fixed ones; "
            "fix them with --batch-size or --input-shape"
            if network.has_open_inputs
            else f"{name}: has control flow, irregular operators or sizes that depend on data, "
            f"which {what} does not take; use plain 'tenset tune'"
        )


def is_quantized(options: Options) -> bool:
    """Its device must know before the import, which says what is wrong with a file."""
    with suppress(OSError, DecodeError):
        model = parse_nodes(Path(options.network)) if options.is_file else options.model
        return model is not None and has_quantized_nodes(model)
    return False


def model_source(options: Options) -> AbstractContextManager[ModelSource]:
    name = options.network
    if options.model is not None:
        return given_source(name, options.model)
    if options.is_file:
        return nullcontext(ModelSource.of_file(Path(name), name))
    return built_source(
        name, partial(built_in_model, name, options.batch_size, options.input_shape)
    )


def built_in_model(name: str, batch_size: int | range | None, shapes: Shapes) -> onnx.ModelProto:
    shape: Any = next(iter(shapes.values()), None)
    if isinstance(batch_size, range) or range in map(type, shape or ()):
        raise TensetError(
            f"{name}: a built-in network is built at one size; give that in place of the range"
        )
    model = zoo.build(name, 1 if batch_size is None else batch_size, shape)
    known = model.graph.input[0].name
    if len(shapes) > 1 or not set(shapes) <= {"", known}:
        raise TensetError(f"{name} has one input, {known!r}; give --input-shape for that one only")
    return model
