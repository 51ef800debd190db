"""What an ONNX graph's nodes read, and the order in which they can run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import onnx
from onnx import AttributeProto, NodeProto

from tenset.frontend.microsoft_operators import is_microsoft, type_sources


def domain_of(owner: NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if owner.domain == "ai.onnx" else owner.domain


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


def label_of(node: NodeProto) -> str:
    return f"{node.name or next(filter(None, node.output), '')!r} ({node.op_type})"


def typed_like(node: NodeProto, opset: int) -> list[list[int]]:
    """For each output of a standard operator, the inputs whose element type it must have."""
    if is_microsoft(node):
        return type_sources(node)
    domain = domain_of(node)
    if not onnx.defs.has(node.op_type, opset, domain):  # as LayerNormalization was, before its time
        opset = onnx.defs.onnx_opset_version()
    if not onnx.defs.has(node.op_type, opset, domain):
        return [[] for _ in node.output]
    if (
        "Sequence" in node.op_type and len(node.output) == 1
    ):  # its types have other names than its elements'
        at = int(node.op_type == "SequenceInsert")
        return [[at] * (node.op_type not in ("SequenceEmpty", "SequenceLength"))]
    schema = onnx.defs.get_schema(node.op_type, opset, domain)
    inputs, outputs = (
        [formal[min(at, len(formal) - 1)] for at in range(len(given))]  # the last may repeat
        for formal, given in ((schema.inputs, node.input), (schema.outputs, node.output))
    )
    return [
        [
            at
            for at, each in enumerate(inputs)
            if each.type_str == output.type_str and node.input[at]
        ]
        for output in outputs
    ]


def initializers_of(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {**sparse, **{tensor.name: tensor for tensor in graph.initializer}}


def nodes_in(node: NodeProto) -> Iterator[NodeProto]:
    """Itself, and those of its graphs at any depth."""
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from nodes_in(inner)


def has_quantized_nodes(model: onnx.ModelProto) -> bool:
    marks = (
        "Quantize",
        "Dequantize",
        "QLinear",
        "Integer",
        "NBits",
        "QGemm",
        "QAttention",
        "QEmbed",
    )
    outer = (*model.graph.node, *(node for function in model.functions for node in function.node))
    operators = {each.op_type for node in outer for each in nodes_in(node)}
    operators -= {function.name for function in model.functions}
    return any(mark in name for name in operators for mark in marks)


def names_read(node: NodeProto) -> Iterator[str]:
    """Of the graph that it is in, once for each reading."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            graph = attribute.g
            own = {*initializers_of(graph), *(value.name for value in graph.input)}
            own.update(name for inner in graph.node for name in inner.output)
            read = [name for inner in graph.node for name in names_read(inner)]
            read += [output.name for output in graph.output]
            yield from (name for name in read if name not in own)


def needed_nodes(
    nodes: Sequence[NodeProto], outputs: Sequence[str]
) -> tuple[list[NodeProto], dict[str, list[NodeProto]]]:
    """The nodes behind `outputs`, producers first even if the file is not; each value's readers."""
    readers: dict[str, list[NodeProto]] = defaultdict(list)
    producers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    sources: dict[int, list[int]] = {}
    stack = [producers[name] for name in outputs if name in producers]
    while stack:
        if (number := stack.pop()) not in sources:
            names = list(names_read(nodes[number]))
            if nodes[number].op_type not in ("Shape", "Size"):  # these read no elements
                for name in names:
                    readers[name].append(nodes[number])
            sources[number] = [producers[name] for name in names if name in producers]
            stack.extend(sources[number])
    order: dict[int, None] = {}
    entered = set()
    stack = sorted(sources, reverse=True)
    while stack:
        if stack[-1] in entered:
            order[stack.pop()] = None
        else:
            entered.add(stack[-1])
            stack.extend([number for number in sources[stack[-1]] if number not in entered])
    return [nodes[number] for number in order], readers
