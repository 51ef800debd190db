"""The element types that each value of an ONNX model has been through, which bound its accuracy."""

from collections.abc import Callable, Iterable, Iterator

import onnx
from onnx import NodeProto, TensorProto

from tenset.frontend.nodes import initializers_of, names_read, needed_nodes
from tenset.frontend.ports import dtype_name

_MOVES = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Slice")


def types_behind(model: onnx.ModelProto) -> dict[str, set[str]]:
    """By the value's name. What a constant was before a cast does not count: it is exact."""
    graph, stored = model.graph, initializers_of(model.graph)
    inputs = [value for value in graph.input if value.name not in stored]
    codes = {value.name: {value.type.tensor_type.elem_type} for value in inputs}
    codes |= {name: {_code_of(tensor)} for name, tensor in stored.items()}
    varying = {value.name for value in inputs}
    functions = {function.name for function in model.functions}
    in_functions = {code for each in model.functions for code in _named_by(each.node)}
    for node in needed_nodes(graph.node, [value.name for value in graph.output])[0]:
        read = [] if node.op_type in ("Shape", "Size") else list(names_read(node))
        if not varying.isdisjoint(read):
            varying.update(node.output)
        elif node.op_type == "Cast":
            read = []
        found = set(_named_by([node])).union(*(codes.get(name, ()) for name in read))
        if node.op_type in functions:
            found |= in_functions
        codes |= dict.fromkeys(node.output, found)
    return {name: set(map(dtype_name, found)) for name, found in codes.items()}


def results_of(model: onnx.ModelProto, is_wanted: Callable[[NodeProto], bool]) -> set[str]:
    """The values that are such a node's result, as it is or moved about."""
    found: set[str] = set()
    for node in model.graph.node:
        if is_wanted(node) or (node.op_type in _MOVES and node.input[0] in found):
            found.update(node.output)
    return found


def _code_of(tensor: TensorProto | onnx.SparseTensorProto) -> int:
    return (tensor if isinstance(tensor, TensorProto) else tensor.values).data_type


def _named_by(nodes: Iterable[NodeProto]) -> Iterator[int]:
    """The types that nodes bring in by their attributes, subgraphs included."""
    for attribute in (each for node in nodes for each in node.attribute):
        if attribute.name in ("to", "dtype", "output_dtype"):
            yield attribute.i
        elif attribute.name in ("value_float", "value_floats"):
            yield TensorProto.FLOAT
        elif attribute.type == attribute.TENSOR:
            yield attribute.t.data_type
        elif attribute.type == attribute.GRAPH:
            yield from map(_code_of, initializers_of(attribute.g).values())
            yield from _named_by(attribute.g.node)
