"""How far from the reference each element of a graph's values may be.

An operator whose result the standard fixes must match it exactly. Each other one is nudged by a
few roundings in several copies of the run, and what follows may move as far as those copies do.
"""

import numpy as np
import onnx
from onnx import helper

from fuzz.random_graphs import RandomGraph
from tenset.frontend.node_by_node import NodeRunner, NoReference

_ROUNDINGS = 6e-7
_RELATIVE = {"Atan", "Exp", "Log", "Pow", "ReduceL2", "ReduceProd", "Softmax", "LpNormalization"}
_RELATIVE |= {"RMSNormalization", "Softplus", "Softsign", "Mean", "HardSwish"}
# ONNX Runtime has these to within a rounding of 1, or of the input, rather than of the result.
_ABSOLUTE = {"Celu", "Elu", "Selu", "Erf", "Gelu", "Mish", "Sigmoid", "Tanh", "Sin", "Cos"}
_ABSOLUTE |= {"LogSoftmax", "ReduceLogSumExp"}
# Exact on whole numbers. Otherwise the order of adding counts, as much as the terms are large.
_SUMS = {"AveragePool", "Conv", "ConvTranspose", "Gemm", "GlobalAveragePool", "MatMul", "ReduceL1"}
_SUMS |= {"ReduceMean", "ReduceSum", "ReduceSumSquare"}
_NORMS = {"BatchNormalization", "InstanceNormalization", "LayerNormalization"}
_EITHER_ZERO = {"Max", "Min", "ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool", "HardSigmoid"}
_EITHER_ZERO |= {"CumSum", "Where", "LeakyRelu", "PRelu", *_SUMS, *_ABSOLUTE, *_NORMS}
_HUGE = 1e37  # near the largest float, the order of operations decides what overflows


def _slack(node: onnx.NodeProto, values: dict, result: np.ndarray, run: NodeRunner) -> np.ndarray:
    """NaN where any answer will do."""
    name, size = node.op_type, np.abs(np.where(np.isfinite(result), result, 0), dtype=float)
    floats = {key: values[key] for key in node.input if key and values[key].dtype.kind == "f"}
    x = np.abs(values[node.input[0]].astype(float))
    largest = np.max(x, where=np.isfinite(x), initial=0)
    if name in _SUMS or name == "ReduceLogSum":
        summing = onnx.NodeProto.FromString(node.SerializeToString())
        summing.op_type = name.replace("LogSum", "Sum")
        finite = {
            key: np.nan_to_num(each, nan=0, posinf=0, neginf=0) for key, each in floats.items()
        }
        (terms,) = run(
            summing, values | {key: np.asarray(abs(each)) for key, each in finite.items()}
        )
        is_whole = all((each % 1 == 0).all() for each in finite.values()) and not any(
            each.name == "alpha" and helper.get_attribute_value(each) % 1 for each in node.attribute
        )
        slack = np.where(is_whole & (terms < 2**24 / x.size), 0, 4 * terms)
        if name == "ReduceLogSum":
            share = np.where(slack > 0, slack / abs(run(summing, values)[0]), 0)
            slack = np.where(share * _ROUNDINGS > 0.1, np.nan, np.nan_to_num(share) + 2 * size)
        return np.where(terms < _HUGE / x.size, slack, np.nan)
    if name in _NORMS:
        if name[0] == "B":
            return np.where(largest < _HUGE, 8 * (size + 4) + 40 * largest, np.nan)
        rows = values[node.input[0]].astype(float)
        axes = (-1,) if name[0] == "L" else tuple(range(2, rows.ndim))
        spread = rows.std(axes, keepdims=True)
        ratio = np.where(spread > 0, np.abs(rows).max(axes, keepdims=True) / spread, 0)
        return np.where(largest < 1e17, 4 * (size + 4 + ratio), np.nan)
    if (name == "ReduceLogSumExp" and np.isinf(x).any()) or (
        name == "Hardmax" and np.isnan(x).any()
    ):
        return size * np.nan  # ONNX Runtime's answer then depends on the order of the elements
    if name == "ReduceProd":
        is_safe = np.abs(np.log(x, where=(x > 0) & (x < np.inf), out=np.zeros_like(x))).sum() < 80
        return size * x.size if is_safe else size * np.nan
    if name in ("ReduceL2", "LpNormalization", "RMSNormalization", "Mean"):
        is_safe = all(
            ((each == 0) | ~(abs(np.log10(abs(each))) > 17) | np.isinf(each)).all()
            for each in floats.values()
        )
        return 4 * size + 4 * largest * (name == "Mean") if is_safe else size * np.nan
    if name in _ABSOLUTE:
        return 2 * (size + 1 + (np.fmin(x, 10) if name in ("Gelu", "Mish") else 0))
    return 2 * size + 1e-31 if name in _RELATIVE else size * 0


def _nudged(node, values, result, run, random: np.random.Generator, copy: int) -> np.ndarray:
    if result.dtype not in (np.float32, np.float64) or not values[node.input[0]].size:
        return result
    slack = _slack(node, values, result, run) * _ROUNDINGS
    signs = (1, -1)[copy] if copy < 2 else random.uniform(-1, 1, result.shape)
    moved = np.where(np.isfinite(result) & (slack > 0), result + signs * slack, result)
    if node.op_type in _SUMS and copy == 2:
        # Large terms may cancel to exactly 0, which no random nudge hits and a division blows up.
        moved = np.where(slack >= np.abs(result), 0, moved)
    if node.op_type in _EITHER_ZERO:
        moved = np.where(moved == 0, np.copysign(0, signs), moved)
    # An element that is open takes very different values in turn, so that all it reaches is open.
    wild = random.choice([np.nan, np.inf, -np.inf, 0, 1, -1e30, 1e30], result.shape)
    return np.asarray(np.where(np.isnan(slack), wild, moved), result.dtype)


def wrong_elements(graph: RandomGraph, outputs: list[np.ndarray], copies: int) -> list[np.ndarray]:
    """For each output, a mask."""
    random, run = np.random.default_rng(0), NodeRunner({"": graph.opset})
    reach = {name: np.zeros(graph.values[name].shape) for name in graph.outputs}
    with np.errstate(all="ignore"):
        for copy in range(copies):
            values = dict(graph.values)
            for node in graph.nodes:
                try:
                    results = run(node, values)
                except NoReference:  # a nudge has made a divisor 0
                    break
                for name, result in zip(node.output, results, strict=True):
                    values[name] = _nudged(node, values, result, run, random, copy)
            for name in graph.outputs:
                np.maximum(
                    reach[name], _distance(values[name], graph.values[name]), out=reach[name]
                )
        for name, each in reach.items():  # it has met a pole, or a function that wraps around
            each[each > np.fmax(np.abs(graph.values[name] * 0.25), 0.25)] = np.inf
        return [
            _is_off(graph, name, ours, 4 * reach[name])
            for name, ours in zip(graph.outputs, outputs, strict=True)
        ]


def _is_off(graph: RandomGraph, name: str, ours: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """A half is right if a number within reach rounds to it."""
    right, half = graph.values[name], graph.half
    if not half or right.dtype != np.float32:
        return _distance(ours, right) > reach
    ours = half.from_storage(ours)
    low, high = (half.from_storage(half.to_storage(right + side * reach)) for side in (-1, 1))
    is_inside = ((low <= ours) & (ours <= high)) | (_distance(ours, right) == 0)
    return ~is_inside & (reach < np.inf)


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Infinite between unequal integers, and where only one is a number."""
    is_same = (a == b) | ((a != a) & (b != b))
    gap = np.abs(a.astype(float) - b) if a.dtype.kind == "f" else np.inf
    return np.where(is_same, 0, np.where(np.isnan(gap), np.inf, gap))
