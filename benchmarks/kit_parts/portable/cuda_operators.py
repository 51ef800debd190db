"""What the kit's CUDA kernels compute: in NumPy, which is the reference, and in PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Operator(NamedTuple):
    reference: Callable[..., np.ndarray]
    in_torch: Callable[..., Any]  # of the module, and then the inputs


def _conv2d(image: np.ndarray, filters: np.ndarray) -> np.ndarray:
    padded, (_, height, width) = np.pad(image, [(0, 0), (1, 1), (1, 1)]), image.shape
    return sum(
        np.tensordot(filters[:, :, y, x], padded[:, y : y + height, x : x + width], 1)
        for y, x in np.ndindex(3, 3)
    )


def _softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


OPERATORS = {
    "matmul": Operator(np.matmul, lambda torch, a, b: a @ b),
    "conv2d": Operator(_conv2d, lambda torch, x, w: torch.nn.functional.conv2d(x, w, padding=1)),
    "softmax": Operator(_softmax, lambda torch, x: x.softmax(-1)),
    "bias_relu": Operator(
        lambda x, bias: np.maximum(x + bias, 0), lambda torch, x, bias: (x + bias).relu_()
    ),
}
