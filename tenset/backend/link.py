"""A fixed network and its kernels to an executable: pack the weights, and plan the memory."""

import bisect
import sys
from collections.abc import Iterator, Mapping

import numpy as np

from tenset.backend.compiled import CompiledKernel
from tenset.backend.executable import Call, Executable, Place
from tenset.backend.shared_weights import SharedWeights
from tenset.backend.storage import aligned
from tenset.frontend.network import Network
from tenset.program.graph import Stage
from tenset.program.target import Target
from tenset.system.memory import forget_file_pages


class _Arena:
    """First fit. Low addresses are used again at once, while they are still in the caches."""

    def __init__(self) -> None:
        self._gaps: list[tuple[int, int]] = [(0, sys.maxsize)]  # start and end, in order
        self._ends: dict[int, int] = {}  # of what is taken, by its start
        self.size = 0

    def take(self, nbytes: int) -> int:
        nbytes = aligned(max(nbytes, 1))
        at = next(at for at, (start, end) in enumerate(self._gaps) if end - start >= nbytes)
        start, end = self._gaps[at]
        self._gaps[at : at + 1] = [(start + nbytes, end)] * (start + nbytes < end)
        self._ends[start] = start + nbytes
        self.size = max(self.size, start + nbytes)
        return start

    def release(self, start: int) -> None:
        end, at = self._ends.pop(start), bisect.bisect(self._gaps, (start, 0))
        if self._gaps[at][0] == end:
            end = self._gaps.pop(at)[1]
        if at and self._gaps[at - 1][1] == start:
            start = self._gaps.pop(at := at - 1)[0]
        self._gaps.insert(at, (start, end))


class _Weights:
    """Each is packed as it is asked for, so that no second copy of them all is ever held."""

    def __init__(self) -> None:
        self._parts: list[tuple[int, CompiledKernel, int, np.ndarray, Stage]] = []
        self.size = 0

    def add(self, kernel: CompiledKernel, position: int, values: np.ndarray, stage: Stage) -> int:
        self._parts.append((offset := self.size, kernel, position, values, stage))
        self.size += aligned(kernel.prepared_bytes(position))
        return offset

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        for offset, kernel, position, values, stage in self._parts:
            yield offset, kernel.prepare(position, values, stage)
            forget_file_pages(values)


def link(
    network: Network,
    compiled: Mapping[str, CompiledKernel],
    names: Mapping[str, str],
    target: Target,
) -> Executable:
    """`compiled` and `names` are by the digest of each node's graph."""
    places = {port.name: Place("input", number) for number, port in enumerate(network.inputs)}
    outputs = {port.name: Place("output", number) for number, port in enumerate(network.outputs)}
    last_use = {name: step for step, node in enumerate(network.nodes) for name in node.buffers}
    arena, weights, calls = _Arena(), _Weights(), []
    stored: dict[tuple, Place] = {}
    shared = SharedWeights(network.constants)  # each use of a quantized weight makes its own words
    for step, node in enumerate(network.nodes):
        kernel, arguments = compiled[node.graph.digest], []
        *inputs, output = node.buffers
        for position, (name, stage) in enumerate(zip(inputs, node.graph.inputs, strict=True)):
            if name not in network.constants:
                arguments.append(places[name])
                continue
            wanted = kernel.graph.inputs[position]
            is_plain = not kernel.packings[position] and not wanted.recipe
            same = id(shared.content(name, network.constants[name].size))
            form = (same, wanted.dtype) if is_plain else (same, kernel.kernel.symbol, position)
            if form not in stored:
                offset = weights.add(kernel, position, network.constants[name], stage)
                stored[form] = Place("weights", offset)
            arguments.append(stored[form])
        places[output] = outputs.get(output) or Place("arena", arena.take(node.graph.output.nbytes))
        scratch = Place("arena", arena.take(kernel.kernel.scratch_bytes))
        calls.append(
            Call(
                names[node.graph.digest],
                kernel.kernel,
                (*arguments, places[output], scratch),
                node.error,
            )
        )
        arena.release(scratch.at)
        for name in set(node.buffers):
            if last_use[name] == step and name in places and places[name].area == "arena":
                arena.release(places[name].at)
    return Executable(
        target,
        network.inputs,
        network.outputs,
        tuple(calls),
        weights,
        weights.size,
        arena.size,
        network.index_limits,
        network.input_values,
        constants_digest=network.constants_digest,
        onnx=network.onnx,
    )
