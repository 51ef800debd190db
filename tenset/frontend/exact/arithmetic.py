"""Exact sums of integers, and rounding to them.

The sums are taken in float64, which BLAS is fast at, and which holds every integer up to 2^53.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tenset.frontend.microsoft_reference import Run

# From a shape, what to add to those numbers before they are rounded, in steps of an 8-bit type.
# With it, a check learns what else a right implementation might have given.
Shift = Callable[[tuple[int, ...]], Any]
STEPS = 255


def no_shift(_: tuple[int, ...]) -> float:
    return 0


class Call(NamedTuple):
    """One node, to be computed."""

    inputs: Sequence[Any]  # arrays, and None for those that are absent
    attributes: Mapping[str, Any]
    run: Run  # for operators on floats
    shift: Shift

    def rounded(self, steps: np.ndarray, zero: Any, dtype: np.dtype) -> np.ndarray:
        """To the nearest, or else the even, integer; plus the zero point; and into the type."""
        if not (match := re.fullmatch(r"(u?)int(\d+)", dtype.name)):
            raise NotImplementedError
        span = 2 ** int(match[2]) - 1
        low = 0 if match[1] else -(span + 1) // 2
        whole = np.rint(steps + self.shift(np.shape(steps)) * max(span / STEPS, 1))
        whole = whole if zero is None else whole + zero.astype(np.float32)
        return np.asarray(np.fmin(np.fmax(whole, low), low + span)).astype(dtype)

    def dynamically_quantized(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The integers, their scale and their zero point."""
        low, high, uint8 = x.min(initial=0), x.max(initial=0), np.dtype(np.uint8)
        scale = np.asarray((high - low) / STEPS if high != low else 1, np.float32)
        zero = self.rounded(-low / scale, None, uint8)
        return self.rounded(x / scale, zero, uint8), scale, zero


def centered(integers: np.ndarray, zero: Any, dtype: type = np.float64) -> np.ndarray:
    return integers.astype(dtype) - (0 if zero is None else zero.astype(dtype))


def dequantized(integers: np.ndarray, scale: np.ndarray, zero: Any) -> np.ndarray:
    return centered(integers, zero, np.float32) * scale.astype(np.float32)


def single(parameter: Any) -> Any:
    """A scale or a zero point of one element has no axes, whatever its shape in the file."""
    return parameter.reshape(()) if parameter is not None and parameter.size == 1 else parameter


def along(parameter: Any, axis: int, shape: Sequence[int], block: int = 0) -> Any:
    """A scale or a zero point, made to broadcast against a tensor of this shape."""
    if (parameter := single(parameter)) is None or not parameter.ndim:
        return parameter
    if block:
        return parameter.take(np.arange(shape[axis]) // block, axis)
    return parameter.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


def by_row(parameter: Any) -> Any:
    """Of a product's first operand."""
    parameter = single(parameter)
    return parameter[:, None] if np.ndim(parameter) == 1 else parameter


def wrapped(sums: np.ndarray) -> np.ndarray:
    """As an accumulator of 32 bits holds them."""
    return np.asarray(sums).astype(np.int64).astype(np.int32)


def matrix_product(a: np.ndarray, a_zero: Any, b: np.ndarray, b_zero: Any) -> np.ndarray:
    return wrapped(centered(a, by_row(a_zero)) @ centered(b, single(b_zero)))


def convolution(
    x: np.ndarray, x_zero: Any, weight: np.ndarray, weight_zero: Any, attributes: Mapping[str, Any]
) -> np.ndarray:
    """Channels come first. It is one matrix product for each place in the window."""
    window, groups = weight.shape[2:], attributes.get("group", 1)
    strides = attributes.get("strides") or [1] * len(window)
    dilations = attributes.get("dilations") or [1] * len(window)
    reach = [(size - 1) * gap + 1 for size, gap in zip(window, dilations, strict=True)]
    pads = _pads(x.shape[2:], reach, strides, attributes)
    padded = np.pad(centered(x, single(x_zero)), [(0, 0), (0, 0), *pads])
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, tuple(range(2, x.ndim)))
    windows = windows[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]
    sizes = windows.shape[2 : x.ndim]
    filters = centered(weight, along(weight_zero, 0, weight.shape))
    filters = filters.reshape(groups, -1, *weight.shape[1:])
    sums = np.zeros((len(x), groups, len(weight) // groups, math.prod(sizes)))
    for place in np.ndindex(window):
        pixels = windows[..., *place].reshape(len(x), groups, weight.shape[1], math.prod(sizes))
        sums += np.ascontiguousarray(filters[..., *place]) @ pixels
    return wrapped(sums).reshape(len(x), len(weight), *sizes)


def _pads(
    sizes: Sequence[int],
    reach: Sequence[int],
    strides: Sequence[int],
    attributes: Mapping[str, Any],
) -> list[tuple[int, int]]:
    mode = attributes.get("auto_pad", b"NOTSET")
    if not mode.startswith(b"SAME"):
        pads = (mode != b"VALID" and attributes.get("pads")) or [0] * 2 * len(sizes)
        return list(zip(pads[: len(sizes)], pads[len(sizes) :], strict=True))
    totals = [
        max((size - 1) // stride * stride + length - size, 0)
        for size, length, stride in zip(sizes, reach, strides, strict=True)
    ]
    befores = [(total + (mode == b"SAME_LOWER")) // 2 for total in totals]
    return [(before, total - before) for before, total in zip(befores, totals, strict=True)]
