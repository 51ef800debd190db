"""Conversions to and from integers, and the operators that are a float one between two of those."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from tenset.frontend.exact.arithmetic import Call, along, dequantized, single


def _parameters(call: Call) -> list[Any]:
    axis, block = call.attributes.get("axis", 1), call.attributes.get("block_size", 0)
    return [along(each, axis, call.inputs[0].shape, block) for each in call.inputs[1:3]]


def _quantize(call: Call) -> np.ndarray:
    scale, zero = _parameters(call)
    stated = call.attributes.get("output_dtype") or TensorProto.UINT8
    dtype = helper.tensor_dtype_to_np_dtype(stated) if zero is None else zero.dtype
    return call.rounded(call.inputs[0].astype(np.float32) / scale.astype(np.float32), zero, dtype)


def _dequantize(call: Call) -> np.ndarray:
    result = dequantized(call.inputs[0], *_parameters(call))
    stated = call.attributes.get("output_dtype")
    return result.astype(helper.tensor_dtype_to_np_dtype(stated)) if stated else result


def _operand(call: Call, at: int) -> np.ndarray:
    integers, scale, zero = call.inputs[at : at + 3]
    return dequantized(integers, single(scale), single(zero))


def _result(call: Call, y: np.ndarray, at: int, like: int = 0) -> np.ndarray:
    """Its scale is the input `at`, and its type that of the input `like`."""
    scale, zero = map(single, call.inputs[at : at + 2])
    return call.rounded(y / scale, zero, call.inputs[like].dtype)


def _binary(function: Callable[..., np.ndarray], call: Call) -> np.ndarray:
    return _result(call, function(_operand(call, 0), _operand(call, 3)), 6)


def _unary(function: Callable[..., np.ndarray], call: Call) -> np.ndarray:
    return _result(call, function(_operand(call, 0), **call.attributes), 3)


def _softmax(call: Call) -> np.ndarray:
    """As ONNX Runtime defines it, by the whole part of one over the scale."""
    x, axis = _operand(call, 0), call.attributes.get("axis", -1)
    axes = (axis,) if call.attributes["opset"] >= 13 else tuple(range(axis % x.ndim, x.ndim))
    powers = np.exp(x.astype(float) - x.max(axes, keepdims=True, initial=-np.inf))
    scale, zero = map(single, call.inputs[3:5])
    steps = powers / powers.sum(axes, keepdims=True) * np.floor(1 / scale)
    return call.rounded(steps, zero, call.inputs[0].dtype)


def _mean(x: np.ndarray, axes: Any = (), keepdims: int = 1) -> np.ndarray:
    return np.asarray(x.mean(tuple(axes) or None, float, keepdims=bool(keepdims)))


def _global_pool(x: np.ndarray, channels_last: int = 0) -> np.ndarray:
    return _mean(x, range(1, x.ndim - 1) if channels_last else range(2, x.ndim))


def _pool(call: Call) -> np.ndarray:
    attributes = dict(call.attributes)
    channels = -1 if attributes.pop("channels_last", 0) else 1
    x = np.moveaxis(_operand(call, 0), channels, 1)
    y = call.run("AveragePool", x, **attributes)
    is_same = attributes.get("auto_pad", b"").startswith(b"SAME")
    if attributes.get("count_include_pad") and attributes.get("ceil_mode") and not is_same:
        # Unlike AveragePool it always divides by the whole window, as if the input had more zeros.
        longer = np.pad(x, [(0, 0), (0, 0), *((0, size) for size in attributes["kernel_shape"])])
        y = call.run("AveragePool", longer, **attributes)[*map(slice, y.shape)]
    return _result(call, np.moveaxis(y, 1, channels), 3)


def _concat(call: Call) -> np.ndarray:
    parts = [_operand(call, at) for at in range(2, len(call.inputs), 3)]
    return _result(call, np.concatenate(parts, call.attributes["axis"]), 0, like=2)


def _where(call: Call) -> np.ndarray:
    return _result(call, np.where(call.inputs[0], _operand(call, 1), _operand(call, 4)), 7, like=1)


OPERATORS: dict[str, Callable[[Call], Any]] = {
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": lambda call: call.dynamically_quantized(call.inputs[0]),
    "QLinearAdd": partial(_binary, np.add),
    "QLinearAveragePool": _pool,
    "QLinearConcat": _concat,
    "QLinearGlobalAveragePool": partial(_unary, _global_pool),
    "QLinearLeakyRelu": partial(_unary, lambda x, alpha=0.01: np.where(x < 0, x * alpha, x)),
    "QLinearMul": partial(_binary, np.multiply),
    "QLinearReduceMean": partial(_unary, _mean),
    "QLinearSigmoid": partial(_unary, lambda x: 1 / (1 + np.exp(-x))),
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
    "QuantizeLinear": _quantize,
}
