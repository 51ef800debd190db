"""Static QDQ: int8 weights with a scale for each channel, and uint8 activations.

Left to itself, ONNX Runtime's quantizer rounds nearly every tensor, masks and norms included. So
this chooses the nodes, and finds their ranges.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from tenset.frontend.nodes import domain_of, names_read
from tenset.tuning.quantizing.examples import Examples
from tenset.tuning.quantizing.float_model import FloatModel
from tenset.tuning.quantizing.graphs import (
    Names,
    Weights,
    add_constant,
    attribute,
    gemm_as_matmul,
    set_nodes,
    sort_nodes,
    weight_of,
    weights_of,
)
from tenset.tuning.quantizing.ranges import Range, evening_factors, ranges_of

OPSET = 13  # the first with a scale for each channel
_DENSE = ("MatMul", "Gemm")  # their results stay float, unless another layer reads them
_MOVES = ("MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze")


def quantized(float_model: FloatModel, examples: Examples) -> tuple[onnx.ModelProto, list[str]]:
    """The model, and the names of the layers whose weights were quantized."""
    model = float_model.loaded()
    graph, names = model.graph, Names(model.graph)
    transposed = _split_unusual_gemms(graph, float_model.kept, names)
    weights = weights_of(graph)
    layers = [
        node
        for node in graph.node
        if node.name not in float_model.kept
        and weight_of(node, weights)
        and (node.op_type == "Gather" or node.input[0] not in weights)
    ]
    if not layers:
        return model, []
    layer_names = [node.name for node in layers]
    nodes, results = _with_neighbours(graph, layers, float_model.kept)
    entries: dict[str, list[NodeProto]] = defaultdict(
        list
    )  # floats, with the nodes that round them
    for node in nodes:
        for name in dict.fromkeys(_activations(node)):
            if name not in results:
                entries[name].append(node)
    dense = [x for x, readers in entries.items() if all(n.op_type in _DENSE for n in readers)]
    watched = {name: transposed.get(name, name) for name in (*entries, *results)}
    by_channel = set(dense) - set(transposed)
    ranges = ranges_of(float_model, examples, watched, by_channel)
    _part_shared_constants(graph, nodes, names)
    aliases = _enter(graph, entries, by_channel, ranges, names)
    model = _run_quantizer(model, nodes, ranges)
    for node in model.graph.node:
        node.input[:] = [aliases.get(name, name) for name in node.input]
    sort_nodes(model.graph)
    return model, layer_names


def _split_unusual_gemms(graph: GraphProto, kept: frozenset[str], names: Names) -> dict[str, str]:
    """Integer kernels take one bias for each column, and no factors. Returns the inputs of the
    Transposes that this made, by their results."""
    weights, nodes = weights_of(graph), []
    transposed: dict[str, str] = {}
    for node in graph.node:
        weight = node.op_type == "Gemm" and node.name not in kept and weight_of(node, weights)
        if not weight or _is_usual_gemm(node, weight, weights):
            nodes.append(node)
            continue
        parts = gemm_as_matmul(node, weight, graph, names)
        transposed |= {x.output[0]: x.input[0] for x in parts if x.op_type == "Transpose"}
        nodes += parts
    set_nodes(graph, nodes)
    return transposed


def _is_usual_gemm(node: NodeProto, weight: TensorProto, weights: Weights) -> bool:
    columns = weight.dims[1 - _input_axis(node)]
    return (
        attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
        and not attribute(node, "transA", 0)
        and all(name in weights and weights[name].dims == [columns] for name in node.input[2:])
    )


def _input_axis(node: NodeProto) -> int:
    """Of a dense layer's weight."""
    return int(bool(attribute(node, "transB", 0)))


def _activations(node: NodeProto) -> Sequence[str]:
    return node.input[: {"Add": 2, "Gather": 0}.get(node.op_type, 1)]


def _with_neighbours(
    graph: GraphProto, layers: Sequence[NodeProto], kept: frozenset[str]
) -> tuple[list[NodeProto], dict[str, str]]:
    """The layers, and the nodes between convolutions that can stay in 8 bits; and each 8-bit
    result's operator. No mask, norm or softmax is among them."""
    chosen = {node.name for node in layers}
    reads = Counter(name for node in graph.node for name in names_read(node))
    reads.update(value.name for value in graph.output)
    convolved = {node.input[0] for node in layers if node.op_type == "Conv"}
    wanted = {name for node in layers for name in _activations(node)}
    for node in reversed(graph.node):
        if node.op_type == "Add" or (node.op_type in _MOVES and node.output[0] in wanted):
            wanted.update(_activations(node))
    constants = {tensor.name: tensor for tensor in graph.initializer}
    results: dict[str, str] = {}

    def follows(node: NodeProto) -> bool:
        if node.op_type == "Add":
            rest = set(node.input).difference(results)
            return len(rest) < len(set(node.input)) and rest <= convolved
        if node.op_type in ("Relu", "Clip"):  # the quantizer drops it, as the range then clips
            is_alone = results.get(node.input[0]) in ("Conv", "Add") and reads[node.input[0]] == 1
            return is_alone and _keeps_zero(node, constants)
        is_move = node.op_type in _MOVES and len(node.output) == 1
        return is_move and node.input[0] in results and node.output[0] in wanted

    for node in graph.node:
        if not (domain_of(node) or node.name in kept) and follows(node):
            chosen.add(node.name)
        if node.name in chosen and node.op_type not in (*_DENSE, "Gather"):
            results[node.output[0]] = node.op_type
    return [node for node in graph.node if node.name in chosen], results


def _keeps_zero(clip: NodeProto, constants: Mapping[str, TensorProto]) -> bool:
    """Every 8-bit range holds 0, so it cannot stand in for bounds that do not."""
    return all(
        not name or (name in constants and sign * numpy_helper.to_array(constants[name]) >= 0)
        for name, sign in zip(clip.input[1:], (-1, 1), strict=False)
    )


def _part_shared_constants(graph: GraphProto, nodes: Sequence[NodeProto], names: Names) -> None:
    """The quantizer rounds a constant in one way, and for all who read it. So each use gets a copy;
    layers of one kind, as in ALBERT, go on sharing theirs."""
    weights, chosen = weights_of(graph), {node.name for node in nodes}
    others = {x for node in graph.node if node.name not in chosen for x in names_read(node)}
    others.update(value.name for value in graph.output)
    uses: dict[str, dict[tuple, str]] = defaultdict(dict)
    for node in nodes:
        for at, name in enumerate(node.input):
            use = node.op_type, _input_axis(node), node.name if at == 2 else at
            if name in weights and use not in uses[name]:
                uses[name][use] = name
                if name in others or len(uses[name]) > 1:
                    values = numpy_helper.to_array(weights[name])
                    uses[name][use] = add_constant(graph, names.like(name), values)
            node.input[at] = uses[name].get(use, name)


def _enter(
    graph: GraphProto,
    entries: Mapping[str, Sequence[NodeProto]],
    by_channel: set[str],
    ranges: dict[str, Range],
    names: Names,
) -> dict[str, str]:
    """Gives each float that is rounded a second name, and that name its range, so that its other
    readers, such as a residual sum, keep the float. Returns the true names by the second ones."""
    weights, aliases = weights_of(graph), {}
    reads = Counter(name for node in graph.node for name in node.input)
    for name, readers in entries.items():
        alias, own = names.like(f"{name}_rounded"), ranges.pop(name)
        can_even = name in by_channel and all(reads[node.input[1]] == 1 for node in readers)
        if can_even and (factors := evening_factors(own)) is not None:
            for node in readers:
                weight = weights[node.input[1]]
                values = numpy_helper.to_array(weight)
                values = values * np.expand_dims(factors, 1 - _input_axis(node))
                weight.CopyFrom(numpy_helper.from_array(values, weight.name))
            inverse = add_constant(graph, names.like(f"{name}_evening"), 1 / factors)
            graph.node.append(helper.make_node("Mul", [name, inverse], [alias], alias))
            own = Range(own.low / factors, own.high / factors)
        else:
            aliases[alias] = name
        ranges[alias] = own
        for node in readers:
            node.input[:] = [alias if each == name else each for each in node.input]
    return aliases


def _run_quantizer(
    model: onnx.ModelProto, nodes: Sequence[NodeProto], ranges: Mapping[str, Range]
) -> onnx.ModelProto:
    from onnxruntime.quantization import QDQQuantizer, QuantType
    from onnxruntime.quantization.calibrate import CalibrationMethod, TensorsData
    from onnxruntime.quantization.quant_utils import add_infer_metadata

    # It rounds only what it knows to be float, and ONNX's inference stops at an unknown operator.
    typed = [*ranges, *(node.output[0] for node in nodes)]
    model.graph.value_info.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in typed
    )
    add_infer_metadata(model)
    ends = {name: (each.low.min(), each.high.max()) for name, each in ranges.items()}
    model = QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, ends),
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=list({node.op_type for node in nodes}),
        extra_options={"OpTypesToExcludeOutputQuantization": list(_DENSE)},
    ).quantize_model()
    del model.graph.value_info[:]
    return model
