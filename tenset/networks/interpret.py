"""Run an imported network with NumPy, to check the import before anything is compiled."""

from collections.abc import Sequence

import numpy as np

from tenset.errors import TensetError
from tenset.networks.network import Network
from tenset.program.evaluate import evaluate


def interpret(network: Network, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    buffers = dict(network.constants)
    for port, array in zip(network.inputs, inputs, strict=True):
        buffers[port.name] = np.asarray(array, port.dtype)
    last_use = {buffer: node for node in network.nodes for buffer in node.buffers}
    outputs = {port.name for port in network.outputs}
    for node in network.nodes:
        *sources, result = node.buffers
        buffers[result] = evaluate(node.graph, [buffers[source] for source in sources])
        if node.error and buffers[result].any():
            raise TensetError(node.error)
        for buffer in set(node.buffers) - outputs:
            if last_use[buffer] is node:
                del buffers[buffer]
    return [buffers[port.name].reshape(port.shape) for port in network.outputs]
