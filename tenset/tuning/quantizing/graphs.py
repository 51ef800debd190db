"""Look into an ONNX graph and edit it, as both quantizers need."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from tenset.frontend.nodes import domain_of, needed_nodes, nodes_in

Weights = dict[str, TensorProto]
_LEAST_TABLE_SHARE = 1 / 20  # of all weights


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Those of subgraphs too."""
    return (inner for node in graph.node for inner in nodes_in(node))


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in all_nodes(graph):
        yield from (each.g for each in node.attribute if each.HasField("g"))


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    found = (helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(found, default)


def weights_of(graph: GraphProto) -> Weights:
    """The float32 constants that have elements."""
    return {
        tensor.name: tensor
        for tensor in graph.initializer
        if tensor.data_type == TensorProto.FLOAT and math.prod(tensor.dims)
    }


def weight_of(node: NodeProto, weights: Weights) -> TensorProto | None:
    """That of a convolution, a dense layer or a lookup table, if it can be quantized."""
    if domain_of(node) or node.op_type not in ("Conv", "MatMul", "Gemm", "Gather"):
        return None
    is_table = node.op_type == "Gather"
    weight = weights.get(node.input[0 if is_table else 1])
    if weight is None or (node.op_type != "Conv" and len(weight.dims) != 2):
        return None
    if is_table and (attribute(node, "axis", 0) not in (0, -2) or _is_small(weight, weights)):
        return None
    return weight if np.isfinite(numpy_helper.to_array(weight)).all() else None


def _is_small(table: TensorProto, weights: Weights) -> bool:
    """A lookup gets no faster, so only a large table is worth its error. The small ones hold
    positions, rotary angles and the like."""
    total = sum(math.prod(each.dims) for each in weights.values())
    return math.prod(table.dims) < total * _LEAST_TABLE_SHARE


class Names:
    """Makes names that no value or node of a graph has."""

    def __init__(self, graph: GraphProto) -> None:
        self._taken = {name for node in all_nodes(graph) for name in (node.name, *node.output)}
        for each in all_graphs(graph):
            self._taken.update(value.name for value in (*each.input, *each.initializer))

    def like(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self._taken:
            name, count = f"{wanted}_{count}", count + 1
        self._taken.add(name)
        return name


def add_constant(graph: GraphProto, name: str, values: np.ndarray) -> str:
    graph.initializer.append(numpy_helper.from_array(np.asarray(values, np.float32), name))
    return name


def set_nodes(graph: GraphProto, nodes: Collection[NodeProto]) -> None:
    copies = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copies.node)


def sort_nodes(graph: GraphProto) -> None:
    """ONNX Runtime's own sort overlooks what subgraphs read."""
    set_nodes(graph, needed_nodes(graph.node, [value.name for value in graph.output])[0])


def gemm_as_matmul(
    node: NodeProto, weight: TensorProto, graph: GraphProto, names: Names
) -> list[NodeProto]:
    """The product keeps the node's name, and its weight is a new constant of `graph`."""
    (x, _, bias), (result,) = [*node.input, ""][:3], node.output
    nodes: list[NodeProto] = []

    def add(operator: str, *inputs: str) -> str:
        name = names.like(f"{node.name}/{operator}")
        nodes.append(helper.make_node(operator, inputs, [name], name))
        return name

    matrix = numpy_helper.to_array(weight) * attribute(node, "alpha", 1.0)
    matrix = matrix.T if attribute(node, "transB", 0) else matrix
    x = add("Transpose", x) if attribute(node, "transA", 0) else x
    product = add("MatMul", x, add_constant(graph, names.like(weight.name), matrix))
    nodes[-1].name = node.name
    if bias and (beta := attribute(node, "beta", 1.0)):
        if beta != 1:
            bias = add("Mul", bias, add_constant(graph, names.like(f"{node.name}/beta"), beta))
        add("Add", product, bias)
    nodes[-1].output[0] = result
    return nodes
