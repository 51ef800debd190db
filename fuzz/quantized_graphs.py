"""Small random quantized graphs, whose results are exact.

Every scale is a power of two, and a product's operands come straight from 8 bits or fewer. So no
float is rounded, in whatever order it is computed, and ties in QuantizeLinear are frequent.
"""

import math
from contextlib import suppress

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tenset.frontend.onnx_runtime import open_session

_RANGES = {"int4": (-8, 7), "uint4": (0, 15), "int8": (-128, 127), "uint8": (0, 255)}
_RANGES |= {"int16": (-32768, 32767), "uint16": (0, 65535), "int32": (-5000, 5000)}
_BYTES = ("uint8", "int8")
_SIZES = (1, 2, 3, 4, 4, 5, 8, 8, 12, 17, 32)
_MOST_ELEMENTS, _MOST_TERMS = 2000, 150


class _Invalid(Exception):
    """ONNX Runtime refuses the graph, or it is too large."""


class QuantizedGraph:
    """Each step takes a dequantized tensor, and gives another. Any value may become an output."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._sources: dict[str, tuple[str, str, str]] = {}  # the codes, scale and zero point
        shape = (_MOST_ELEMENTS,)
        while math.prod(shape) >= _MOST_ELEMENTS // 2:
            shape = tuple(
                self._pick(_SIZES) for _ in range(self._pick([1, 2, 2, 2, 3, 3, 4, 4, 4, 4]))
            )
        self.input = self.new_input(shape, self._pick(["float32", *_BYTES]))
        if self.input.dtype == np.float32:
            ends = [self._requantized("x")]
        else:
            ends = [self._dequantized("x", *self._parameters(shape, self.input.dtype.name, 4))]
        steps = [self._conv] * 8 + [self._matmul, self._binary, self._move] * 3
        steps += [self._pool, self._gather, self._requantized, self._weights_alone]
        steps += [self._operator, self._operator, self._dynamic]
        self._ends, length = ends, self._pick(range(1, 6))
        while len(ends) <= length:
            count = len(self.nodes)
            try:
                self._value(end := self._pick(steps)(self._pick(ends + ends[-1:] * 2 * len(ends))))
            except (_Invalid, IndexError):  # the second for too few axes
                del self.nodes[count:]
            else:
                ends.append(end)
        self.outputs = {ends[-1], self._pick(ends[1:])}
        with suppress(_Invalid):  # unless it is of 4 bits
            self._value(inner := self._pick(self.nodes).output[0])
            self.outputs.add(inner)

    def new_input(self, shape, dtype):
        if dtype != "float32":
            return self._integers(shape, dtype)
        return np.float32(self._random.integers(-300, 300, shape) / 16)

    def model(self, open_axes=(), outputs=()) -> onnx.ModelProto:
        shape = [f"n{at}" if at in open_axes else n for at, n in enumerate(self.input.shape)]
        element = helper.np_dtype_to_tensor_dtype(self.input.dtype)
        ports = [onnx.ValueInfoProto(name=name) for name in sorted(outputs or self.outputs)]
        x = helper.make_tensor_value_info("x", element, shape)
        graph = helper.make_graph(self.nodes, "random", [x], ports, self._constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _value(self, name):
        if name == "x":
            return self.input
        try:
            (array,) = open_session(self.model((), [name]), 1, False).run(None, {"x": self.input})
        except Exception as error:  # ONNX Runtime has a class of its own for each status
            raise _Invalid from error
        if not 0 < array.size <= _MOST_ELEMENTS:
            raise _Invalid
        return array

    def _pick(self, options):
        return options[self._random.integers(len(options) or 1)]

    def _flag(self, share=0.5):
        return int(self._random.random() < share)

    def _integers(self, shape, dtype):
        low, high = _RANGES[dtype]
        if self._flag(0.2):
            return np.asarray(self._random.choice([low, high, high], shape)).astype(dtype)
        narrow = self._pick([1, 1, 2, 16])
        return np.asarray(self._random.integers(low, high + 1, shape) // narrow).astype(dtype)

    def _constant(self, array):
        name = f"c{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def _add(self, operator, *inputs, outputs=1, **attributes):
        names = [f"v{len(self.nodes)}_{len(self._constants)}_{n}" for n in range(outputs)]
        given = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self.nodes.append(helper.make_node(operator, given, names, **attributes))
        return names[0] if outputs == 1 else names

    def _zero(self, shape, dtype):
        middle = np.full(shape, (sum(_RANGES[dtype]) + 1) // 2).astype(dtype)
        return middle if self._flag(0.4) else self._integers(shape, dtype)

    def _parameters(self, shape, dtype, shift, share=0.15, axis=None):
        """Scales near 2 ** -shift, zero points, and attributes. `share` of them are not single."""
        own, attributes = (), {}
        if shape and self._flag(share):
            axis = self._pick(range(len(shape))) if axis is None or self._flag(0.2) else axis
            own, attributes = (shape[axis],), {"axis": axis - len(shape) * self._flag()}
            if self._flag(0.5 if "4" in dtype else 0.15):
                axis, block = self._pick(range(len(shape))), self._pick([2, 3, 8, 16])
                own = (*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :])
                attributes = {"axis": axis, "block_size": block}
        scale = np.float32(2.0 ** (self._random.integers(0, 2, own) - shift))
        return np.asarray(scale), self._zero(own, dtype), attributes

    def _dequantized(self, codes, scale, zero, attributes):
        given = [scale, zero] if zero.any() or self._flag() else [scale]
        result = self._add("DequantizeLinear", codes, *given, **attributes)
        if not attributes and zero.dtype.name in _BYTES:
            self._sources[result] = codes, scale, zero
        return result

    def _weight(self, shape, axis, dtypes=(*_BYTES, "int8", "int8", "int4", "uint4")):
        dtype = self._pick(dtypes)
        parameters = self._parameters(shape, dtype, 6, 0.6, axis)
        return self._dequantized(self._integers(shape, dtype), *parameters)

    def _shift(self, y, levels):
        """At which most of it fits."""
        return round(math.log2(levels / (float(np.abs(self._value(y)).max()) or 1))) - self._flag()

    def _requantized(self, y, dtypes=(*_BYTES * 5, "int4", "uint4", "int16", "uint16")):
        match self._random.integers(6):
            case 0:
                y = self._add("Relu", y)
            case 1:
                bounds = self._random.choice([-3.3, 0, 0, 0.7, 6, 6, 100], 2)
                y = self._add(
                    "Clip", y, *np.float32(np.sort(bounds) if self._flag(0.9) else bounds)
                )
        dtype, shape = self._pick(dtypes), self._value(y).shape
        shift = self._shift(y, 8 if "4" in dtype else 128)
        scale, zero, attributes = self._parameters(shape, dtype, shift)
        codes = self._add("QuantizeLinear", y, scale, zero, **attributes)
        result = self._dequantized(codes, scale, zero, attributes)
        return self._requantized(result, _BYTES) if "16" in dtype else result

    def _bias(self, x, size):
        """At a scale that may be that of the sums."""
        scale = np.float32(self._sources.get(x, (0, 1 / 16))[1] * 2.0 ** self._pick([-6, -5]))
        codes = self._integers((size,), "int32")
        return self._add("DequantizeLinear", codes, scale) if self._flag(0.8) else codes * scale

    def _windows(self, shape):
        kernel = [min(self._pick([1, 2, 3, 3]), size) for size in (shape[2], *shape[3:])]
        return {
            "kernel_shape": kernel,
            "strides": [self._pick([1, 1, 2]) for _ in kernel],
            "pads": [self._pick([0, size // 2]) for size in kernel * 2],
        }

    def _filters(self, shape):
        """A convolution's attributes, and the shape of its weights."""
        settings = self._windows(shape)
        groups = self._pick([1, 1, 1, shape[1], 2 - shape[1] % 2])
        settings |= {"group": groups, "dilations": [self._pick([1, 1, 1, 2]) for _ in shape[2:]]}
        weights = (groups * self._pick([1, 1, 3, 8]), shape[1] // groups, *settings["kernel_shape"])
        if math.prod(weights[1:]) > _MOST_TERMS:
            raise _Invalid
        return settings, weights

    def _conv(self, x):
        settings, shape = self._filters(self._value(x).shape)
        operator, filters, axis = "Conv", shape[0], 0
        if settings["group"] == 1 and self._flag(0.15):
            operator, shape, axis = "ConvTranspose", (shape[1], filters, *shape[2:]), 1
        bias = [self._bias(x, filters)] if self._flag(0.7) else []
        return self._requantized(
            self._add(operator, x, self._weight(shape, axis), *bias, **settings)
        )

    def _matmul(self, x):
        shape, columns = self._value(x).shape, self._pick(_SIZES)
        if shape[-1] > _MOST_TERMS:
            raise _Invalid
        if len(shape) > 1 and self._flag(0.3):
            order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            y = self._add("MatMul", x, self._add("Transpose", self._like(x), perm=order))
        elif len(shape) == 2 and self._flag():
            weight, bias = self._weight((columns, shape[1]), 0), self._bias(x, columns)
            y = self._add("Gemm", x, weight, bias, transB=1, alpha=self._pick([1.0, 1.0, 0.5]))
        else:
            own = self._pick([(shape[-1], columns)] * 5 + [(*shape[:-2], shape[-1], 3), shape[-1:]])
            y = self._add("MatMul", x, self._weight(own, len(own) - 1))
            if len(own) == 2 and self._flag():
                bias = self._bias(x, own[1])
                y = self._add("Add", *[y, bias][:: self._pick([1, -1])])
        if self._flag(0.2) and self._value(y).shape == shape:
            y = self._add("Add", y, x)
        return self._requantized(y)

    def _like(self, x):
        shape = self._value(x).shape
        others = [each for each in self._ends if self._value(each).shape == shape]
        return self._pick(others) if self._flag() else self._requantized(x)

    def _binary(self, x):
        shape = [self._pick([size, size, 1]) for size in self._value(x).shape]
        other = (
            self._like(x) if self._flag(0.7) else self._weight(tuple(shape[self._flag() :]), None)
        )
        operator = self._pick(["Add", "Add", "Add", "Mul", "Sub", "Max"])
        y = self._add(operator, *[x, other][:: self._pick([1, -1])])
        return self._requantized(self._add("Add", y, x) if self._flag(0.2) else y)

    def _pool(self, x):
        y = self._add("MaxPool", x, **self._windows(self._value(x).shape))
        return self._requantized(y) if self._flag() else y

    def _move(self, x):
        shape = self._value(x).shape
        axis = self._pick(range(len(shape)))
        match self._random.integers(6):
            case 0 | 1:
                y = self._add("Transpose", x, perm=self._random.permutation(len(shape)).tolist())
            case 2:
                y = self._add("Reshape", x, self._pick([shape[::-1], (-1, shape[-1]), (0, -1)]))
            case 3:
                start, step = self._pick([(shape[axis] // 2, 1), (0, 2), (-1, -1)])
                y = self._add("Slice", x, [start], [999 * step], [axis], [step])
            case 4:
                return self._requantized(self._add("Concat", x, self._like(x), axis=axis))
            case _:
                y = self._add("Expand", x, [self._pick([1, 2]), *shape[-3:]])
        return self._requantized(y) if self._flag(0.3) else y

    def _gather(self, x):
        """From a table, at places that depend on the data."""
        places = self._add("ArgMax", x, axis=-1, keepdims=0)
        shape, axis = [self._value(x).shape[-1], self._pick(_SIZES)], self._flag(0.2)
        table = self._weight(tuple(shape[:: 1 - 2 * axis]), None)
        y = self._add("Gather", table, places, axis=axis)
        return self._requantized(y) if self._flag() else y

    def _weights_alone(self, x):
        depth, columns = self._value(x).shape[-1], self._pick(_SIZES)
        bits, block = self._pick([2, 4, 4, 8]), self._pick([16, 32, 128])
        count = -(-depth // block)
        if depth > _MOST_TERMS:
            raise _Invalid
        codes = self._integers((columns, count, block * bits // 8), "uint8")
        scales = np.float32(2.0 ** self._random.integers(-5, -3, (columns, count)))
        zeros = [self._integers((columns, -(-count * bits // 8)), "uint8")] * self._flag()
        sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
        y = self._add("MatMulNBits", x, codes, scales, *zeros, domain="com.microsoft", **sizes)
        return self._requantized(y)

    def _integer_weight(self, shape):
        """For the integers of that shape: the operator's kind, its attributes, and the weight."""
        if len(shape) > 2 and self._flag(0.6):
            kind, (settings, own), axis = "Conv", self._filters(shape), 0
        else:
            kind, settings, own, axis = "MatMul", {}, (shape[-1], self._pick(_SIZES)), 1
        each, dtype = (own[axis],) * self._flag(), self._pick(_BYTES)
        scale = np.float32(2.0 ** self._random.integers(-7, -5, each))
        zero = self._zero(each, dtype) if kind == "MatMul" else np.full(each, self._zero((), dtype))
        return kind, settings, (self._integers(own, dtype), scale, zero)

    def _operator(self, x):
        if x not in self._sources:
            raise _Invalid
        kind, settings, weight = self._integer_weight(self._value(x).shape)
        source = self._sources[x]
        scale = np.float32(source[1] * 2.0 ** self._pick([0, 1, 2]))
        zero = self._zero((), source[2].dtype.name)
        bias = [self._integers(weight[0].shape[:1], "int32")] * (kind == "Conv" and self._flag())
        codes = self._add(f"QLinear{kind}", *source, *weight, scale, zero, *bias, **settings)
        return self._dequantized(codes, scale, zero, {})

    def _dynamic(self, x):
        """Its scale is no power of two, so only its integers go on."""
        kind, settings, (weight, _, weight_zero) = self._integer_weight(self._value(x).shape)
        if x in self._sources and self._flag(0.3):
            codes, _, zero = self._sources[x]
        else:  # without the Neg, tenset would multiply by a ratio of scales, which rounds
            codes, _, zero = self._add("DynamicQuantizeLinear", self._add("Neg", x), outputs=3)
        weight_zero = weight_zero if kind == "MatMul" else weight_zero.flat[0]
        sums = self._add(f"{kind}Integer", codes, weight, zero, weight_zero, **settings)
        return self._requantized(self._add("Cast", sums, to=onnx.TensorProto.FLOAT))
