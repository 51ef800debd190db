"""Run an imported network with NumPy, to check the import before anything is compiled."""

from collections.abc import Iterator, Sequence

import numpy as np

from tenset.errors import TensetError
from tenset.frontend.network import Network, Node
from tenset.program.evaluate import evaluate
from tenset.system.memory import forget_file_pages


def interpreted_nodes(
    network: Network, inputs: Sequence[np.ndarray]
) -> Iterator[tuple[Node, list[np.ndarray], np.ndarray]]:
    """Each node, with its inputs and its result."""
    buffers = dict(network.constants)
    for port, array in zip(network.inputs, inputs, strict=True):
        buffers[port.name] = np.asarray(array, port.storage)
    last_use = {buffer: node for node in network.nodes for buffer in node.buffers}
    for node in network.nodes:
        *sources, result = node.buffers
        arrays = [buffers[source] for source in sources]
        buffers[result] = evaluate(node.graph, arrays)
        forget_file_pages(*arrays)
        if node.error and buffers[result].any():
            raise TensetError(node.error)
        yield node, arrays, buffers[result]
        for buffer in set(node.buffers):
            if last_use[buffer] is node:
                del buffers[buffer]


def interpret(network: Network, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    names = {port.name for port in network.outputs}
    results = {
        node.buffers[-1]: result
        for node, _, result in interpreted_nodes(network, inputs)
        if node.buffers[-1] in names
    }
    return [results[port.name].reshape(port.shape) for port in network.outputs]
