"""A network and its compiled kernels to an executable: pack the weights, and plan the memory."""

from collections.abc import Mapping

import numpy as np

from tenset.backend.compiled import CompiledKernel
from tenset.backend.storage import ITEM_BYTES, aligned
from tenset.machine.target import Target
from tenset.networks.network import Network
from tenset.runtime.executable import Call, Executable, Place


class _Arena:
    """First fit. Low addresses are used again at once, while they are still in the caches."""

    def __init__(self) -> None:
        self._taken: dict[int, int] = {}  # start to end
        self.size = 0

    def take(self, nbytes: int) -> int:
        start, nbytes = 0, aligned(max(nbytes, 1))
        for other, end in sorted(self._taken.items()):
            if start + nbytes <= other:
                break
            start = end
        self._taken[start] = start + nbytes
        self.size = max(self.size, start + nbytes)
        return start

    def release(self, start: int) -> None:
        del self._taken[start]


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
    arena, calls = _Arena(), []
    weights: list[tuple[int, np.ndarray]] = []
    stored: dict[tuple, Place] = {}
    weights_bytes = 0
    for step, node in enumerate(network.nodes):
        kernel, arguments = compiled[node.graph.digest], []
        *inputs, output = node.buffers
        for position, (name, stage) in enumerate(zip(inputs, node.graph.inputs, strict=True)):
            if name not in network.constants:
                arguments.append(places[name])
                continue
            is_plain = not kernel.packings[position] and not kernel.graph.inputs[position].recipe
            form = (name,) if is_plain else (name, kernel.kernel.symbol, position)
            if form not in stored:
                stored[form] = Place("weights", weights_bytes)
                array = kernel.prepare(position, network.constants[name], stage)
                weights.append((weights_bytes, array))
                weights_bytes += aligned(array.nbytes)
            arguments.append(stored[form])
        stage = node.graph.output
        places[output] = outputs.get(output) or Place(
            "arena", arena.take(stage.size * ITEM_BYTES[stage.dtype])
        )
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
        weights_bytes,
        arena.size,
        network.index_limits,
    )
