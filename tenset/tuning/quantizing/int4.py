"""4-bit weights in blocks of 32, for dense layers and large lookup tables. It needs no examples."""

import onnx
from onnx import GraphProto

from tenset.tuning.quantizing.float_model import FloatModel
from tenset.tuning.quantizing.graphs import (
    Names,
    Weights,
    all_nodes,
    gemm_as_matmul,
    set_nodes,
    weight_of,
    weights_of,
)

OPSET = 7  # the oldest that ONNX Runtime loads
_SUFFIX = "_Q4"  # that the quantizer adds to a node's name
_BLOCK = 32
_INTEGER_PRODUCTS = 4  # as an `accuracy_level`


def quantized(float_model: FloatModel) -> tuple[onnx.ModelProto, list[str]]:
    """The model, and the names of the layers whose weights were quantized."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = float_model.loaded()
    layers = _chosen(model.graph, {}, float_model.kept, Names(model.graph))
    if not layers:
        return model, []
    MatMulNBitsQuantizer(
        model,
        block_size=_BLOCK,
        is_symmetric=False,
        accuracy_level=_INTEGER_PRODUCTS,
        nodes_to_include=list(layers),
        op_types_to_quantize=("none but those nodes",),
    ).process()
    if "Gather" in layers.values():
        model.ir_version = max(
            model.ir_version, onnx.IR_VERSION_2024_3_25
        )  # the first with 4-bit tensors
    for node in all_nodes(model.graph):
        if node.name.removesuffix(_SUFFIX) in layers:
            node.name = node.name.removesuffix(_SUFFIX)
    return model, list(layers)


def _chosen(
    graph: GraphProto, outer: Weights, kept: frozenset[str], names: Names
) -> dict[str, str]:
    """Each layer's operator, by its name. The quantizer takes no Gemm, so those become MatMuls."""
    weights, nodes = outer | weights_of(graph), []
    layers: dict[str, str] = {}
    for node in graph.node:
        for inner in (each.g for each in node.attribute if each.HasField("g")):
            layers |= _chosen(inner, weights, kept, names)
        is_wanted = node.name not in kept and node.op_type != "Conv"
        if not (weight := is_wanted and weight_of(node, weights)):
            nodes.append(node)
            continue
        layers[node.name] = node.op_type
        nodes += gemm_as_matmul(node, weight, graph, names) if node.op_type == "Gemm" else [node]
    set_nodes(graph, nodes)
    return layers
