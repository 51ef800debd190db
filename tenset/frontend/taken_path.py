"""A model as one run sees it, so that the values inside its branches can be outputs."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx
from onnx import GraphProto, NodeProto, helper

from tenset.frontend.node_by_node import NodeByNode
from tenset.frontend.nodes import domain_of, initializers_of, needed_nodes, nodes_in


def taken_path(
    model: onnx.ModelProto, feed: Mapping[str, Any], is_wanted: Callable[[NodeProto], bool]
) -> tuple[onnx.ModelProto, tuple[bool, ...]]:
    """Each If that is wanted gives way to the branch that these inputs take. Also returns the
    conditions. The given model stays as it is."""
    conditions: list[bool] = []
    while True:
        nodes = needed_nodes(model.graph.node, [value.name for value in model.graph.output])[0]
        branches = (x for x in nodes if x.op_type == "If" and not domain_of(x) and is_wanted(x))
        if (node := next(branches, None)) is None:
            return model, tuple(conditions)
        at = next(at for at, each in enumerate(model.graph.node) if each.output == node.output)
        (condition,) = NodeByNode(model)(feed, node.input[:1])
        if not conditions:
            original, model = model, onnx.ModelProto()
            model.CopyFrom(original)
        conditions.append(bool(condition.all()))
        _splice(model.graph, at, "then_branch" if conditions[-1] else "else_branch")


def _splice(graph: GraphProto, at: int, side: str) -> None:
    node = graph.node.pop(at)
    branch = helper.get_node_attr_value(node, side)
    taken = {name for each in graph.node for inner in nodes_in(each) for name in inner.output}
    taken.update(node.output, initializers_of(graph), (value.name for value in graph.input))
    own = {*initializers_of(branch), *(name for each in branch.node for name in each.output)}
    _rename(branch, {name: f"{name} in {node.output[0]}" for name in own & taken if name})
    results = [
        helper.make_node("Identity", [value.name], [name])
        for value, name in zip(branch.output, node.output, strict=True)
    ]
    for offset, each in enumerate([*branch.node, *results]):
        graph.node.insert(at + offset, each)
    graph.initializer.extend(branch.initializer)
    graph.sparse_initializer.extend(branch.sparse_initializer)


def _rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    for value in (*graph.input, *graph.output, *graph.initializer, *sparse):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for listed in (node.input, node.output):
            listed[:] = [names.get(name, name) for name in listed]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)
