"""A built-in network without its large weights, in the forms that the peers read."""

import math
from collections.abc import Sequence

import onnx

from .portable.peers import WEIGHTS_FILE
from .portable.weights import Arrays


def with_external_weights(model: onnx.ModelProto, seeded: Sequence[dict]) -> onnx.ModelProto:
    """`model` itself. ONNX Runtime then needs only a file of the seeded values, and no `onnx`."""
    by_name = {tensor.name: tensor for tensor in model.graph.initializer}
    for each in seeded:
        tensor = by_name[each["name"]]
        length = 4 * math.prod(each["shape"])
        onnx.external_data_helper.set_external_data(tensor, WEIGHTS_FILE, 4 * each["start"], length)
        tensor.ClearField("raw_data")
    return model


def torch_graph(skeleton: onnx.ModelProto, arrays: Arrays) -> dict:
    """With the layers that PyTorch has as one operator put back together, as a user's model has
    them: linear layers, GELU and attention. A run checks the result."""
    graph = skeleton.graph
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer if x.raw_data}
    weights = {x.name for x in graph.initializer}
    writers = {node.output[0]: node for node in graph.node}

    def operands(name: str, *operators: str) -> list[list[str]]:
        """Of each of these, if they lead to `name`, each as the first operand of the one before."""
        found = []
        for operator in operators:
            if name not in writers or writers[name].op_type != operator:
                return []
            found.append([*writers[name].input])
            name = found[-1][0]
        return found

    def layer(node: onnx.NodeProto) -> tuple[str, list[str], dict]:
        match node.op_type, [*node.input]:
            case "Add", [bias, x] if bias in weights and (found := operands(x, "MatMul")):
                if found[0][1] in weights:
                    return "Linear", [*found[0], bias], {}
            case "Mul", [x, _] if found := operands(x, "Mul"):
                if operands(found[0][1], "Add", "Erf", "Div"):
                    return "Gelu", found[0][:1], {}
            case "MatMul", [x, values] if found := operands(x, "Softmax", "Div", "MatMul"):
                return "Attention", [*found[2], values], {"scale": 1 / float(stored[found[1][1]])}
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type in ("Reshape", "Clip"):  # PyTorch takes these as numbers
            numbers = [stored[name].tolist() for name in node.input[1:]]
            return node.op_type, node.input[:1], {"numbers": numbers}
        return node.op_type, [*node.input], attributes

    outputs = [each.name for each in graph.output]
    nodes, needed = [], set(outputs)
    for node in reversed(graph.node):
        if node.output[0] in needed:
            operator, inputs, attributes = layer(node)
            last_read = sorted(set(inputs) - needed)
            nodes.append([operator, inputs, attributes, node.output[0], last_read])
            needed.update(inputs)
    return {
        "nodes": nodes[::-1],
        "outputs": outputs,
        "stored": {name: arrays.put(array) for name, array in stored.items() if name in needed},
    }
