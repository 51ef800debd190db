"""The copies between layouts that a network's kernels need: time them, and put them in."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tenset.errors import TensetError
from tenset.frontend.network import Network, Node
from tenset.measure.device import PATIENT_BUILD_SECONDS, Device
from tenset.program.graph import ComputeGraph
from tenset.program.machine import machine_of
from tenset.program.operators.blocked import Layout, is_relaid, layout_of
from tenset.program.task import DIRECT, Program, Task
from tenset.search.candidate import Candidate
from tenset.search.writer import Writer
from tenset.templates.layouts import transform
from tenset.tuning.imported import Imported

_PARALLEL_SIZE = 1 << 13  # elements; a smaller copy ends before another thread wakes
_HOPE = 0.8  # an untimed copy is taken to be a little faster than the timed ones


class Transform(NamedTuple):
    size: int
    dtype: str
    source: Layout | None
    target: Layout | None

    @property
    def name(self) -> str:
        layouts = self.source, self.target
        source, target = (f"NCHW{each.block}c" if each else "NHWC" for each in layouts)
        return f"transform {self.size} {source}->{target}"


class Read(NamedTuple):
    """A buffer that is no constant, on its way from a node or an input to a node or an output."""

    buffer: str
    writer: int | None
    reader: int | None
    position: int  # among the reader's inputs
    size: int
    dtype: str

    def transform(self, source: ComputeGraph | None, target: ComputeGraph | None) -> Transform:
        """Between the graphs that its two nodes run. Ports, which have none, are plain."""
        return Transform(
            self.size,
            self.dtype,
            layout_of(source.output) if source else None,
            layout_of(target.inputs[self.position]) if target else None,
        )


def reads_of(network: Network) -> list[Read]:
    writers = {node.buffers[-1]: number for number, node in enumerate(network.nodes)}
    reads = [
        Read(buffer, writers.get(buffer), number, position, stage.size, stage.dtype)
        for number, node in enumerate(network.nodes)
        for position, (buffer, stage) in enumerate(
            zip(node.buffers, node.graph.inputs, strict=False)
        )
        if buffer not in network.constants
    ]
    for port in network.outputs:
        stage = network.nodes[writers[port.name]].graph.output
        reads.append(Read(port.name, writers[port.name], None, 0, stage.size, stage.dtype))
    return reads


def needed(network: Network, graphs: Sequence[ComputeGraph]) -> Iterator[tuple[Read, Transform]]:
    """`graphs` are what the nodes run."""
    for read in reads_of(network):
        ends = (None if node is None else graphs[node] for node in (read.writer, read.reader))
        if (each := read.transform(*ends)).source != each.target:
            yield read, each


class Transforms:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.kernels: dict[Transform, Candidate] = {}
        self.seconds: dict[Transform, float] = {}
        self._seconds_per_element = 0.0

    def guess(self, each: Transform) -> float:
        if each.source == each.target:
            return 0
        return self.seconds.get(each, _HOPE * self._seconds_per_element * each.size)

    def time(self, transforms: Iterable[Transform]) -> bool:
        """Returns whether any was new."""
        new = [each for each in dict.fromkeys(transforms) if each not in self.seconds]
        graphs = [transform(*each) for each in new]
        programs = [*map(self._program, graphs)]
        pairs = [(graph, program.steps) for graph, program in zip(graphs, programs, strict=True)]
        built = self._device.build(pairs, timeout=PATIENT_BUILD_SECONDS)
        for each, graph, program, kernel in zip(new, graphs, programs, built, strict=True):
            (result,) = self._device.run(graph, [kernel], 0)
            if not result.compiled:
                raise TensetError(f"{each.name} failed ({result.message}); raise the run timeout")
            self.kernels[each] = Candidate(program, compiled=result.compiled)
            self.seconds[each] = result.latency_seconds
        rates = [seconds / each.size for each, seconds in self.seconds.items()]
        self._seconds_per_element = statistics.median(rates or [0])
        return bool(new)

    def _program(self, graph: ComputeGraph) -> Program:
        """Threads share the pixels, as most kernels around the copy do."""
        writer, copy = Writer(graph), graph.output
        batch, outer, pixel, part, inner = writer.loops(copy.name)
        cores = machine_of(self._device.target, self._device.threads).cores
        run = min(-(-copy.shape[2] // cores), 32)
        pixels, pixel = writer.tile(copy.name, pixel, copy.shape[2], run)
        writer.reorder(copy.name, [batch, pixels, outer, pixel, part, inner])
        if copy.size >= _PARALLEL_SIZE:
            writer.parallel(copy.name, writer.fuse(copy.name, [batch, pixels, outer]))
        writer.vectorize(copy.name, inner)
        return Program(DIRECT, tuple(writer.steps))


class LaidOut(NamedTuple):
    imported: Imported  # its nodes are in their kernels' layouts, and each has a task
    winners: list[Candidate]  # of those tasks
    transforms: int
    transform_seconds: float


def lay_out(imported: Imported, by_node: Sequence[Candidate], transforms: Transforms) -> LaidOut:
    """Readers that want a buffer in the same layout share one copy."""
    network, graphs = imported.network, [winner.kernel.graph for winner in by_node]
    wanted = dict(needed(network, graphs))
    transforms.time(wanted.values())
    names = {task.graph.digest: task.name for task in imported.tasks}
    steps: list[tuple[Node, str, Candidate]] = []
    homes: dict[tuple[str, Layout | None], str] = {}
    copies: list[Transform] = []
    taken = {*network.constants, *(name for node in network.nodes for name in node.buffers)}
    taken |= {port.name for port in network.inputs}

    def new_home(buffer: str, layout: Layout | None) -> str:
        """A plain buffer keeps its name, which may be a port's."""
        name = buffer
        while layout and name in taken:
            name += "'"
        taken.add(name)
        homes[buffer, layout] = name
        return name

    def copy(buffer: str, each: Transform) -> None:
        if (buffer, each.target) not in homes:
            kernel = transforms.kernels[each]
            buffers = homes.get((buffer, each.source), buffer), new_home(buffer, each.target)
            steps.append((Node(kernel.kernel.graph, buffers), each.name, kernel))
            copies.append(each)

    for number, (node, graph) in enumerate(zip(network.nodes, graphs, strict=True)):
        for read, each in wanted.items():
            if read.reader == number:
                copy(read.buffer, each)
        inputs = zip(node.buffers, map(layout_of, graph.inputs), strict=False)
        buffers = [homes.get(each, each[0]) for each in inputs]
        buffers.append(new_home(node.buffers[-1], layout_of(graph.output)))
        relaid = replace(
            node, graph=graph if is_relaid(graph) else node.graph, buffers=tuple(buffers)
        )
        steps.append((relaid, names[node.graph.digest], by_node[number]))
    for read, each in wanted.items():
        if read.reader is None:
            copy(read.buffer, each)

    calls = Counter(node.graph.digest for node, _, _ in steps)
    distinct = {node.graph.digest: (node.graph, name, winner) for node, name, winner in steps}
    tasks = tuple(
        Task(name, {DIRECT: graph}, calls[digest])
        for digest, (graph, name, winner) in distinct.items()
    )
    network = replace(network, actions=tuple(node for node, _, _ in steps))
    return LaidOut(
        replace(imported, network=network, tasks=tasks),
        [winner for _, _, winner in distinct.values()],
        len(copies),
        sum(transforms.seconds[each] for each in copies),
    )
