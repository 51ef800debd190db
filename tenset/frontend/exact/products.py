"""Products of 8-bit integers. A sum becomes a float32, and one float32 then scales it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tenset.frontend.exact.arithmetic import (
    Call,
    along,
    by_row,
    convolution,
    matrix_product,
    single,
)
from tenset.frontend.microsoft_operators import DOMAIN


def _scaled(sums: np.ndarray, scale: np.ndarray, bias: Any = None) -> np.ndarray:
    y = sums.astype(np.float32) * scale.astype(np.float32)
    return y if bias is None else y + bias


def _conv_integer(call: Call) -> np.ndarray:
    x, weight, x_zero, weight_zero = call.inputs[:4]
    return convolution(x, x_zero, weight, weight_zero, call.attributes)


def _conv(call: Call) -> np.ndarray:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, bias = call.inputs[:9]
    channels = -1 if call.attributes.get("channels_last") else 1
    sums = convolution(np.moveaxis(x, channels, 1), x_zero, weight, weight_zero, call.attributes)
    if bias is not None:
        sums += along(bias, 1, sums.shape)
    factor = single(x_scale) * along(weight_scale, 1, sums.shape) / single(scale)
    return np.moveaxis(call.rounded(_scaled(sums, factor), single(zero), zero.dtype), 1, channels)


def _matmul_integer(call: Call) -> np.ndarray:
    a, b, a_zero, b_zero = call.inputs[:4]
    return matrix_product(a, a_zero, b, b_zero)


def _matmul(call: Call) -> np.ndarray:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = call.inputs[:8]
    factor = by_row(a_scale) * single(b_scale) / single(scale)
    steps = _scaled(matrix_product(a, a_zero, b, b_zero), factor)
    return call.rounded(steps, single(zero), zero.dtype)


def _gemm(call: Call) -> np.ndarray:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = call.inputs[:9]
    a = a.T if call.attributes.get("transA") else a
    b = b.T if call.attributes.get("transB") else b
    sums = matrix_product(a, a_zero, b, b_zero) + (0 if bias is None else bias)
    factor = np.float32(call.attributes.get("alpha", 1)) * single(a_scale) * single(b_scale)
    if scale is None:
        return _scaled(sums, factor)
    dtype = a.dtype if zero is None else zero.dtype
    return call.rounded(_scaled(sums, factor / single(scale)), single(zero), dtype)


def _matmul_to_float(call: Call) -> np.ndarray:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = call.inputs[:7]
    return _scaled(matrix_product(a, a_zero, b, b_zero), single(a_scale) * single(b_scale), bias)


def dynamic_product(
    call: Call, x: np.ndarray, b: np.ndarray, b_scale: np.ndarray, b_zero: Any, bias: Any = None
) -> np.ndarray:
    a, a_scale, a_zero = call.dynamically_quantized(x)
    return _scaled(matrix_product(a, a_zero, b, b_zero), a_scale * single(b_scale), bias)


def _attention(call: Call) -> np.ndarray | tuple[np.ndarray, ...]:
    """The float operator does the rest. Its own projection is by the identity."""
    x, weight, bias, x_scale, weight_scale, mask, x_zero, weight_zero, past = call.inputs[:9]
    sums = matrix_product(x, x_zero, weight, weight_zero)
    projected = _scaled(sums, single(x_scale) * single(weight_scale), bias)
    identity = np.eye(len(bias), dtype=np.float32)
    inputs = projected, identity, np.zeros_like(bias), mask, past
    y, *rest = call.run(f"{DOMAIN}.Attention", *inputs, outputs=2, **call.attributes)
    return y, *rest


OPERATORS: dict[str, Callable[[Call], Any]] = {
    "ConvInteger": _conv_integer,
    "DynamicQuantizeMatMul": lambda call: dynamic_product(call, *call.inputs[:5]),
    "MatMulInteger": _matmul_integer,
    "MatMulIntegerToFloat": _matmul_to_float,
    "QAttention": _attention,
    "QGemm": _gemm,
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
}
