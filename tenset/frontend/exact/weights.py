"""Weights of a few bits, packed into bytes, with a scale for each block."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tenset.frontend.exact.arithmetic import Call, along, dequantized

INTEGER_LEVEL = 4  # the `accuracy_level` at which activations are rounded too
_LARGEST = np.float32(127)
_CHUNK_ELEMENTS = 1 << 18  # of the weights that are floats at one time


def _unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis. A byte's low bits come first."""
    if 8 % bits:
        raise NotImplementedError
    fields = [(packed >> at) & (2**bits - 1) for at in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(*packed.shape[:-1], packed.shape[-1] * len(fields))


def _rounded_by_block(call: Call, x: np.ndarray, block: int) -> np.ndarray:
    """In float64, where their products with the weights are as good as exact."""
    blocks = x.reshape(len(x), x.shape[1] // block, block)
    largest = np.abs(blocks).max(-1, keepdims=True)
    steps = blocks * np.where(largest > 0, _LARGEST / largest, 0)
    integers = call.rounded(steps, None, np.dtype(np.int8))
    return (integers * (largest / _LARGEST).astype(float)).reshape(x.shape)


def _matmul(call: Call) -> np.ndarray:
    a, packed, scales, zeros, groups, bias = call.inputs[:6]
    terms, columns, block = (call.attributes[name] for name in ("K", "N", "block_size"))
    bits, blocks = call.attributes.get("bits", 4), -(-terms // block)
    if call.attributes.get("weight_prepacked"):
        raise NotImplementedError
    x = np.pad(a.reshape(-1, terms), [(0, 0), (0, blocks * block - terms)])
    is_plain = groups is None and (zeros is None or zeros.dtype == np.uint8)
    if call.attributes.get("accuracy_level") == INTEGER_LEVEL and is_plain:
        x = _rounded_by_block(call, x, block)
    if zeros is None:
        zeros = np.broadcast_to(2 ** (bits - 1), (columns, blocks))
    elif zeros.dtype == np.uint8:
        zeros = _unpacked(zeros.reshape(columns, -1), bits)[:, :blocks]
    packed = packed.reshape(columns, blocks, -1)
    zeros, scales = (each.reshape(columns, blocks, 1) for each in (zeros, scales))
    x, y = x.astype(float, copy=False), np.empty((len(x), columns), np.float32)
    step = max(_CHUNK_ELEMENTS // terms, 1)
    for part in (slice(start, start + step) for start in range(0, columns, step)):
        weights, zero, scale = (
            _unpacked(packed[part], bits).astype(float),
            zeros[part],
            scales[part],
        )
        if groups is not None:  # each term names its block
            named = np.resize(groups, (blocks, block))
            zero, scale = zero[:, named, 0], scale[:, named, 0]
        weights -= zero.astype(float)
        weights *= scale.astype(float)
        y[:, part] = x @ weights.reshape(len(weights), -1).T
    y = y.reshape(*a.shape[:-1], columns)
    return y if bias is None else y + bias


def _gather(call: Call) -> np.ndarray:
    """Where it can, it takes the rows first, as the table may be most of a model."""
    data, indices, scales, zeros = call.inputs[:4]
    axis = call.attributes.get("gather_axis", 0) % data.ndim
    blocked = call.attributes.get("quantize_axis", 1) % data.ndim
    bits, block = call.attributes.get("bits", 4), call.attributes.get("block_size", 128)
    is_packed, rows = data.dtype == np.uint8, indices.ravel()
    takes_first = axis != blocked and not (is_packed and axis == data.ndim - 1)
    if is_packed and zeros is None:
        zeros = np.broadcast_to(2 ** (bits - 1), scales.shape)
    elif is_packed:
        zeros = _unpacked(zeros, bits)[..., : scales.shape[-1]]
    if takes_first:
        data, scales, zeros = (
            each if each is None else each.take(rows, axis) for each in (data, scales, zeros)
        )
    data = _unpacked(data, bits) if is_packed else data
    y = dequantized(data, *(along(each, blocked, data.shape, block) for each in (scales, zeros)))
    y = y if takes_first else y.take(rows, axis)
    return y.reshape(*y.shape[:axis], *indices.shape, *y.shape[axis + 1 :])


OPERATORS: dict[str, Callable[[Call], Any]] = {
    "GatherBlockQuantized": _gather,
    "MatMulNBits": _matmul,
}
