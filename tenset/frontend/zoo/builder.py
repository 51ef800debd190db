"""Writes layers into an ONNX model as PyTorch's exporter would, with seeded weights.

Weights are scaled so that a layer keeps the size of its input. A network then neither fades nor
overflows, and a wrong kernel anywhere in it shows in the output.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

OPSET = 17
IR_VERSION = 8
MAX_ELEMENTS = 2**31 - 1  # of one tensor
RELU_GAIN = math.sqrt(2)  # a ReLU halves the mean square

Shape = tuple[int, ...]


class ShapeError(Exception):
    """Why a network cannot have the shape asked for."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape

    def __post_init__(self) -> None:
        if min(self.shape, default=1) < 1:
            raise ShapeError("it is too small for the network's strides and windows")
        if math.prod(self.shape) > MAX_ELEMENTS:
            raise ShapeError(f"a tensor would have over {MAX_ELEMENTS:,} elements")

    @property
    def channels(self) -> int:
        return self.shape[1]


def _each_axis(x: Tensor, value: int | Shape) -> Shape:
    return (value,) * (len(x.shape) - 2) if isinstance(value, int) else value


def _window(
    x: Tensor, kernel: int | Shape, stride: int | Shape, pad: int | Shape | None
) -> tuple[Shape, dict[str, Any]]:
    """A sliding window's output sizes and attributes. `pad` defaults to half the kernel."""
    kernels, strides = _each_axis(x, kernel), _each_axis(x, stride)
    pads = tuple(k // 2 for k in kernels) if pad is None else _each_axis(x, pad)
    axes = zip(x.shape[2:], kernels, strides, pads, strict=True)
    sizes = tuple((size + 2 * p - k) // s + 1 for size, k, s, p in axes)
    return sizes, {"kernel_shape": kernels, "strides": strides, "pads": pads * 2}


class Builder:
    """Each weight goes straight into `model`, so that there is never a second copy of them all."""

    def __init__(self, name: str, seed: int) -> None:
        self.model = onnx.ModelProto(
            ir_version=IR_VERSION,
            producer_name="tenset",
            opset_import=[helper.make_opsetid("", OPSET)],
        )
        self._graph = self.model.graph
        self._graph.name = name
        self._random = np.random.default_rng(seed)

    def input(self, name: str, shape: Shape, element: int = TensorProto.FLOAT) -> Tensor:
        tensor = Tensor(name, shape)
        self._graph.input.append(helper.make_tensor_value_info(name, element, shape))
        return tensor

    def output(self, name: str, x: Tensor) -> Tensor:
        """Renames `x`, which nothing may have read yet."""
        writer = next(node for node in reversed(self._graph.node) if node.output[0] == x.name)
        writer.output[0] = name
        self._graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape))
        return Tensor(name, x.shape)

    def constant(self, values: np.ndarray | np.generic, role: str = "constant") -> Tensor:
        name = f"{role}.{len(self._graph.initializer)}"
        stored = self._graph.initializer.add(name=name, dims=values.shape)
        stored.data_type = helper.np_dtype_to_tensor_dtype(values.dtype)
        stored.raw_data = values.tobytes()
        return Tensor(name, values.shape)

    def seeded(self, role: str, shape: Shape, deviation: float, mean: float = 0) -> Tensor:
        """Uniform values, which are several times quicker to draw than normal ones."""
        values = self._random.random(shape, dtype=np.float32)
        values -= 0.5
        values *= deviation * math.sqrt(12)
        if mean:
            values += mean
        return self.constant(values, role)

    def weight(self, shape: Shape, fan_in: int, gain: float) -> Tensor:
        return self.seeded("weight", shape, gain / math.sqrt(fan_in))

    def bias(self, size: int, role: str = "bias") -> Tensor:
        return self.seeded(role, (size,), 0.02)

    def apply(
        self, operator: str, *inputs: Tensor | float, shape: Shape | None = None, **attributes: Any
    ) -> Tensor:
        """Any operator. Its output has the inputs' broadcast shape, unless `shape` is given."""
        tensors = [x if isinstance(x, Tensor) else self.constant(np.float32(x)) for x in inputs]
        name = f"{operator}_{len(self._graph.node)}"
        output = Tensor(f"{name}_output", shape or np.broadcast_shapes(*(x.shape for x in tensors)))
        self._graph.node.append(
            helper.make_node(operator, [x.name for x in tensors], [output.name], name, **attributes)
        )
        return output

    def relu(self, x: Tensor) -> Tensor:
        return self.apply("Relu", x)

    def conv(
        self, x: Tensor, channels: int, kernel: int | Shape, stride: int | Shape = 1,
        pad: int | Shape | None = None, *, groups: int = 1, gain: float = RELU_GAIN,
        bias: str | None = "folded_batch_norm",
    ) -> Tensor:  # fmt: skip
        """`bias` names the bias's origin. By default it is what folding a batch norm leaves."""
        sizes, attributes = _window(x, kernel, stride, pad)
        filter_shape = (x.channels // groups, *attributes["kernel_shape"])
        inputs = [x, self.weight((channels, *filter_shape), math.prod(filter_shape), gain)]
        if bias:
            inputs.append(self.bias(channels, bias))
        shape = (x.shape[0], channels, *sizes)
        return self.apply("Conv", *inputs, shape=shape, group=groups, **attributes)

    def batch_norm(self, x: Tensor, *, scaled: bool = True) -> Tensor:
        size = (x.channels,)
        scale = (
            self.seeded("scale", size, 0.1, mean=1)
            if scaled
            else self.constant(np.ones(size, np.float32))
        )
        bias, mean = self.bias(x.channels), self.bias(x.channels, "running_mean")
        variance = self.seeded("running_variance", size, 0.1, mean=1)
        return self.apply("BatchNormalization", x, scale, bias, mean, variance, shape=x.shape)

    def max_pool(self, x: Tensor, kernel: int, stride: int, pad: int = 0) -> Tensor:
        sizes, attributes = _window(x, kernel, stride, pad)
        return self.apply("MaxPool", x, shape=x.shape[:2] + sizes, **attributes)

    def average_pool(
        self, x: Tensor, kernel: int | Shape, stride: int | Shape, pad: int = 0
    ) -> Tensor:
        sizes, attributes = _window(x, kernel, stride, pad)
        shape = x.shape[:2] + sizes
        return self.apply("AveragePool", x, shape=shape, count_include_pad=1, **attributes)

    def global_pool(self, x: Tensor) -> Tensor:
        return self.apply("GlobalAveragePool", x, shape=x.shape[:2] + _each_axis(x, 1))

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        batch, _, *sizes = parts[0].shape
        shape = (batch, sum(part.channels for part in parts), *sizes)
        return self.apply("Concat", *parts, shape=shape, axis=1)

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        return self.apply("Reshape", x, self.constant(np.array(shape, np.int64)), shape=shape)

    def transpose(self, x: Tensor, *order: int) -> Tensor:
        return self.apply("Transpose", x, shape=tuple(x.shape[axis] for axis in order), perm=order)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return self.apply("MatMul", left, right, shape=left.shape[:-1] + right.shape[-1:])

    def dense(self, x: Tensor, size: int, *, gain: float = 1, bias: bool = True) -> Tensor:
        """A linear layer on all of `x` but its batch."""
        batch, features = x.shape[0], math.prod(x.shape[1:])
        if len(x.shape) > 2:
            x = self.apply("Flatten", x, shape=(batch, features), axis=1)
        inputs = [x, self.weight((size, features), features, gain)]
        if bias:
            inputs.append(self.bias(size))
        return self.apply("Gemm", *inputs, shape=(batch, size), transB=1)

    def classify(self, x: Tensor, classes: int = 1000) -> None:
        self.output("output", self.dense(self.global_pool(x), classes))
