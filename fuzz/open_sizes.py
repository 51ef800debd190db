"""A random graph with open dimensions, and the same graph at other sizes."""

import copy

import numpy as np
import onnx

from fuzz.random_graphs import RandomGraph
from tenset.frontend.node_by_node import NodeRunner
from tenset.frontend.onnx_runtime import open_session

_SIZES = (1, 1, 2, 3, 5, 9, 17)


def opened(graph: RandomGraph, random: np.random.Generator) -> onnx.ModelProto:
    """Most dimensions of its inputs are open, each under a name of its own."""
    model = graph.model()
    for port in model.graph.input:
        for axis, dimension in enumerate(port.type.tensor_type.shape.dim):
            if random.random() < 0.85:
                dimension.dim_param = f"{port.name}_{axis}"
    for port in model.graph.output:
        port.type.tensor_type.ClearField("shape")
    return model


def resized(graph: RandomGraph, model: onnx.ModelProto, random: np.random.Generator) -> dict:
    """New inputs, drawn from the old ones. Sizes that were equal stay so, unless one broadcasts."""
    old = sorted({size for name in graph.inputs for size in graph.values[name].shape})
    new = {size: random.choice(_SIZES) if random.random() < 0.5 else size for size in old}
    share_of_ones = random.choice([0, 0, 0.2])
    if old and not share_of_ones and random.random() < 0.4:
        new[random.choice(old)] = 0
    inputs = {}
    for port in model.graph.input:
        array = graph.values[port.name]
        for axis, dimension in enumerate(port.type.tensor_type.shape.dim):
            if dimension.dim_param:
                size = 1 if random.random() < share_of_ones else new[array.shape[axis]]
                array = array.take(random.integers(array.shape[axis], size=size), axis)
        inputs[port.name] = array
    return inputs


def with_inputs(graph: RandomGraph, inputs: dict) -> RandomGraph | None:
    """With all its values computed again; None if ONNX Runtime has no answer for a node."""
    graph, run = copy.copy(graph), NodeRunner({"": graph.opset})
    graph.values = graph.values | inputs
    for node in graph.nodes:
        if not _is_defined(node, [graph.values[name] for name in node.input if name]):
            return None
        try:
            open_session(graph.alone(node), 1, False).run(None, graph.operands(node))
            graph.values.update(zip(node.output, run(node, graph.values), strict=True))
        except Exception:  # ONNX Runtime has a class of its own for each status
            return None
    return graph


def _is_defined(node: onnx.NodeProto, operands: list[np.ndarray]) -> bool:
    if node.op_type in ("Div", "Mod") and operands[1].dtype.kind in "iu":
        return not np.isin(operands[1], (0, -1)).any()  # ONNX Runtime would trap
    if node.op_type == "Concat":  # it joins empty parts of any shape, and may leave garbage
        return len({tuple(np.delete(x.shape, node.attribute[0].i)) for x in operands}) == 1
    return True
