"""What quantizing cost: the quantized model against the float one, whole and layer by layer.

The quantized model runs without ONNX Runtime's optimizations. Its fused 8-bit kernels saturate on
CPUs without VNNI, and the plain operators give the file's meaning on any CPU.
"""

import copy
import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType
from typing import NamedTuple

import numpy as np
import onnx

from tenset.frontend.nodes import needed_nodes
from tenset.frontend.onnx_runtime import open_session
from tenset.records.quantization import LayerCost, OutputCost
from tenset.tuning.quantizing.examples import Examples, Feed
from tenset.tuning.quantizing.float_model import FloatModel
from tenset.tuning.quantizing.saved import is_too_large, move_weights

_MASKED = 1e9  # a value this large stands for infinity, and would hide all others
_LABELS = ("int32", "int64", "bool")  # narrower integers may be pixels or sound
_SCORES = re.compile("logit|prob|score|class|softmax", re.IGNORECASE)
_FEATURES = re.compile("embed|hidden|feature|pool|state|box", re.IGNORECASE)


@dataclass
class _Sums:
    """Over all examples, of one value."""

    floats: float = 0  # the squares of the float model's numbers
    ours: float = 0
    products: float = 0
    differences: float = 0
    count: int = 0

    def add(self, actual: np.ndarray, expected: np.ndarray) -> None:
        """A NaN where the float model has a number counts as 0."""
        is_number = np.abs(expected, dtype=np.float64) < _MASKED
        theirs = expected[is_number].astype(np.float64)
        ours = np.nan_to_num(actual[is_number].astype(np.float64), posinf=0, neginf=0)
        self.floats += float(np.square(theirs).sum())
        self.ours += float(np.square(ours).sum())
        self.products += float((ours * theirs).sum())
        self.differences += float(np.square(ours - theirs).sum())
        self.count += theirs.size

    @property
    def error(self) -> float:
        return math.sqrt(self.differences / (self.floats or self.ours or 1))

    @property
    def cosine(self) -> float:
        lengths = math.sqrt(self.floats * self.ours)
        return min(self.products / lengths, 1.0) if lengths else float(not self.differences)


def output_costs(
    run_float: Callable[[Feed], Sequence[np.ndarray]],
    quantized: onnx.ModelProto,
    float_model: FloatModel,
    examples: Examples,
) -> list[OutputCost]:
    """An example counts for the outputs whose shapes are the same in both models."""
    graph = float_model.outline.graph
    session = open_session(_openable(quantized, float_model.folder), float_model.threads, False)
    names, makers = [x.name for x in graph.output], {x: n for n in graph.node for x in n.output}
    sums, counts = {name: _Sums() for name in names}, dict.fromkeys(names, 0)
    agreements: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for feed, *both in examples.map(lambda x: (x, session.run(names, x), run_float(x))):
        for name, ours, theirs in zip(names, *both, strict=True):
            if not isinstance(theirs, np.ndarray) or ours.shape != theirs.shape:
                continue
            counts[name] += 1
            maker = makers.get(name, onnx.NodeProto())
            tokens = _real_tokens(feed, theirs)
            if maker.op_type == "ArgMax" or theirs.dtype.name in _LABELS:
                agreements[name].append(np.ravel((ours == theirs)[tokens]))
                continue
            sums[name].add(ours[tokens], theirs[tokens])
            if (axis := _class_axis(name, maker, theirs)) is not None:
                agrees = ours.argmax(axis, keepdims=True) == theirs.argmax(axis, keepdims=True)
                is_whole = agrees.shape[:2] != theirs.shape[:2]
                agreements[name].append(np.ravel(agrees if is_whole else agrees[tokens]))
    costs = []
    for name, own in sums.items():
        agreed = np.concatenate([[], *agreements[name]])
        error, cosine = (own.error, own.cosine) if own.count else (None, None)
        share = float(agreed.mean()) if agreed.size else None
        costs.append(OutputCost(name, counts[name], error, cosine, share))
    return costs


def _openable(model: onnx.ModelProto, folder: Path) -> onnx.ModelProto | Path:
    if not is_too_large(model):
        return model
    outline = copy.deepcopy(model)
    move_weights(outline, folder / "quantized.data", "quantized.data")
    onnx.save(outline, path := folder / "quantized.onnx")
    return path


def _real_tokens(feed: Feed, output: np.ndarray) -> np.ndarray | EllipsisType:
    """An index. Nobody reads a transformer's answers at its padding, and they can move far."""
    mask = feed.get("attention_mask")
    if mask is not None and output.ndim == 3 and mask.shape == output.shape[:2]:
        return mask != 0 if mask.dtype.kind in "biu" else ...
    return ...


def _class_axis(name: str, maker: onnx.NodeProto, values: np.ndarray) -> int | None:
    """No file says which outputs are scores of classes, so this goes by operator, name and rank."""
    if values.dtype.kind != "f" or not values.size:
        return None
    if maker.op_type in ("Softmax", "LogSoftmax"):
        axis = next((each.i for each in maker.attribute if each.name == "axis"), -1)
    elif _SCORES.search(name) and values.ndim > 1:
        axis = 1 if values.ndim == 4 else -1  # an image's classes are its channels
    elif values.ndim > 1 and set(values.shape[2:]) <= {1} and not _FEATURES.search(name):
        axis = 1
    else:
        return None
    return axis if values.shape[axis] > 1 else None


class _Layer(NamedTuple):
    """A quantized layer by itself."""

    node: onnx.NodeProto
    model: onnx.ModelProto  # without its inputs, whose types only a run shows
    inputs: list[str]  # values of the float model, as `result` is
    result: str


def layer_costs(
    quantized: onnx.ModelProto, names: Collection[str], float_model: FloatModel, examples: Examples
) -> list[LayerCost]:
    """The worst first. Each layer gets the float model's inputs, so its error is its own, and not
    that of the layers before it. Those inside branches and loops cannot be watched."""
    layers = _layers_apart(quantized, names, float_model)
    if not layers:
        return []
    watch = float_model.watching(x for layer in layers for x in (*layer.inputs, layer.result))
    sums = [_Sums() for _ in layers]
    for values in examples.map(watch):
        for layer, own in zip(layers, sums, strict=True):
            own.add(_run(layer, values, float_model.threads), values[layer.result])
    operators = {node.name: node.op_type for node in float_model.outline.graph.node}
    costs = (
        LayerCost(layer.node.name, operators[layer.node.name], own.error)
        for layer, own in zip(layers, sums, strict=True)
    )
    return sorted(costs, key=lambda each: -each.error)


def _run(layer: _Layer, values: Feed, threads: int) -> np.ndarray:
    feed = {name: values[name] for name in layer.inputs}
    del layer.model.graph.input[:]
    for name, array in feed.items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        layer.model.graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, None))
    return open_session(layer.model, threads, is_optimized=False).run(None, feed)[0]


def _layers_apart(
    quantized: onnx.ModelProto, names: Collection[str], float_model: FloatModel
) -> list[_Layer]:
    graph, plain = quantized.graph, float_model.outline.graph
    floats = {x for node in plain.node for x in node.output} | {x.name for x in plain.input}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    makers = {name: node for node in graph.node for name in node.output}
    readers = needed_nodes(graph.node, [value.name for value in graph.output])[1]
    layers = []
    for node in (each for each in graph.node if each.name in names):
        # Its result, then that after the rest of a split Gemm, and after its own rounding.
        chain = [node.output[0]]
        while floats.isdisjoint(chain):
            chain.append(readers[chain[-1]][0].output[0])
        result = chain[-1]
        for operator in ("QuantizeLinear", "DequantizeLinear") * (node.op_type == "Conv"):
            chain += [each.output[0] for each in readers[chain[-1]] if each.op_type == operator]
        nodes: dict[str, onnx.NodeProto] = {}
        sources, stack = {}, [chain[-1]]
        while stack:
            name = stack.pop()
            if name in constants or (name in floats and name not in chain):
                sources[name] = name in constants
            elif name and name not in nodes:
                nodes[name] = makers[name]
                stack += makers[name].input
        inputs = [name for name, is_constant in sources.items() if not is_constant]
        apart = onnx.helper.make_graph(
            needed_nodes(list(nodes.values()), chain[-1:])[0],
            "layer",
            [],
            [onnx.ValueInfoProto(name=chain[-1])],
            [constants[name] for name in sources if name in constants],
        )
        model = onnx.helper.make_model(
            apart, opset_imports=quantized.opset_import, ir_version=quantized.ir_version
        )
        layers.append(_Layer(node, model, inputs, result))
    return layers
