"""Small random ONNX graphs. Each node is run as it is added, which gives its shapes and types."""

import math
from contextlib import suppress

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fuzz.hard_values import NUMBERS, hard_array
from tenset.frontend.node_by_node import NodeRunner, NoReference
from tenset.frontend.onnx_runtime import open_session
from tenset.program.dtype import HALVES, DType

_UNARY = """Abs Atan Ceil Celu Cos Elu Erf Exp Floor Floor Gelu HardSigmoid HardSwish IsInf IsNaN
LeakyRelu Log Mish Neg Not Reciprocal Relu Relu Round Selu Shrink Sigmoid Sign Sin Softplus Softsign
Sqrt Tanh ThresholdedRelu"""
_BINARY = """Add Add Sub Sub Mul Mul Div Div Div Max Min Pow Mod PRelu Equal Less Greater
LessOrEqual And Or Xor Sum Mean"""
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Max Mean Mean Min Prod Sum Sum SumSquare"
_ALONG = "ArgMax ArgMin Softmax LogSoftmax Hardmax LpNormalization"
_SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 16, 17, 41)
_MOST_ELEMENTS = 3000


class RandomGraph:
    """With `all_types`, it starts from any type. A graph of halves is one of float32 whose operands
    are rounded, until `model` gives it its type: that is what the importer promises."""

    def __init__(self, seed: int, all_types: bool = False) -> None:
        self._random = np.random.default_rng(seed)
        self.opset = self._pick([11, 13, 17, 21, 23])
        self.nodes: list[onnx.NodeProto] = []
        self.values: dict[str, np.ndarray] = {}
        self.inputs: list[str] = []
        self._constants: list[str] = []
        shape = (_MOST_ELEMENTS,)
        while math.prod(shape) >= _MOST_ELEMENTS // 2:
            shape = tuple(self._pick(_SIZES) for _ in range(self._pick([0, 1, 2, 2, 3, 3, 4, 4])))
        usual = ["float32"] * 8 + ["int32", "int64"]
        dtype = DType(self._pick([*DType, *sorted(HALVES), "float64"] if all_types else usual))
        self.half, self._all_types = dtype if dtype.is_half else None, all_types
        results = [self._operand(shape, dtype.arithmetic, 0 if self.half else 0.1)]
        families = [self._unary, self._binary] * 4 + [self._reduction, self._move, self._pair] * 2
        families += [self._along, self._norm, self._product, self._window, self._order, self._other]
        families += [self._bits, self._bits, self._cast, self._cast] * all_types
        wanted = self._random.integers(1, 10)
        while len(self.nodes) < wanted:
            x = self._pick(results + results[-1:] * 2 * len(results))
            with suppress(IndexError, OverflowError):  # too few axes, or a number past its type
                results += self._pick(families)(x, self.values[x])
        self.outputs = sorted({results[-1], self._pick(results[1:])})

    def model(self) -> onnx.ModelProto:
        stored = [numpy_helper.from_array(self.typed(name), name) for name in self._constants]
        ports = ([_described(n, self.typed(n)) for n in ns] for ns in (self.inputs, self.outputs))
        return self._model(self.nodes, *ports, stored)

    def operands(self, node: onnx.NodeProto) -> dict[str, np.ndarray]:
        return {name: self.values[name] for name in node.input if name}

    def alone(self, node: onnx.NodeProto) -> onnx.ModelProto:
        ports = [_described(*each) for each in self.operands(node).items()]
        return self._model([node], ports, [onnx.ValueInfoProto(name=n) for n in node.output], [])

    def typed(self, name: str) -> np.ndarray:
        """A value in the model's type."""
        return self.narrowed(self.values[name])

    def narrowed(self, array: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return array.astype(self.half) if self.half and array.dtype == np.float32 else array

    def _model(self, nodes, inputs, outputs, stored) -> onnx.ModelProto:
        graph = helper.make_graph(nodes, "random", inputs, outputs, stored)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _pick(self, options):
        options = options.split() if isinstance(options, str) else options
        return options[self._random.integers(len(options) or 1)]

    def _axis(self, array: np.ndarray) -> int:
        return self._pick([*range(-array.ndim, array.ndim)])

    def _constant(self, value, dtype=None) -> str:
        array = np.asarray(value, dtype)
        self._constants.append(name := f"c{len(self.values)}")
        self.values[name] = self.narrowed(array).astype(array.dtype)
        return name

    def _operand(self, shape, dtype, constant_share=0.5) -> str:
        array = hard_array(self._random, tuple(shape), str(dtype))
        if self._random.random() < constant_share:
            return self._constant(array)
        self.inputs.append(name := f"x{len(self.values)}")
        self.values[name] = self.narrowed(array).astype(array.dtype)
        return name

    def _partner(self, array: np.ndarray) -> str:
        """An operand that broadcasts to it: a number, a new tensor, or an earlier result."""
        match self._random.integers(3):
            case 0:
                return self._constant(self._pick(NUMBERS[:11]), array.dtype)
            case 1:
                shape = [self._pick([size, size, 1]) for size in array.shape]
                return self._operand(shape[self._random.integers(len(shape) + 1) :], array.dtype)
        return self._pick(
            [
                name
                for name, other in self.values.items()
                if (other.dtype, other.ndim) == (array.dtype, array.ndim)
                and all(a in (1, b) for a, b in zip(other.shape, array.shape, strict=True))
            ]
        )

    def _add(self, operator: str, *inputs: str, outputs: int = 1, **attributes) -> list[str]:
        names = [f"v{len(self.nodes)}_{number}" for number in range(outputs)]
        node = helper.make_node(operator, inputs, names, **attributes)
        try:
            open_session(self.alone(node), 1, False).run(None, self.operands(node))
        except Exception as error:  # ONNX Runtime decides what is valid, if it has a kernel or not
            is_integer = all(x.dtype.kind in "iu" for x in self.operands(node).values())
            if not (self._all_types and is_integer and "NOT_IMPLEMENTED" in str(error)):
                return []
        try:
            arrays = NodeRunner({"": self.opset})(node, self.values)
        except NoReference:
            return []
        if not all(0 < array.size <= _MOST_ELEMENTS for array in arrays):
            return []
        self.nodes.append(node)
        self.values.update(zip(names, arrays, strict=True))
        return names

    def _unary(self, x, array):
        operator, settings = self._pick(_UNARY), {}
        if operator in ("Celu", "Elu", "HardSigmoid", "LeakyRelu", "ThresholdedRelu"):
            settings["alpha"] = self._pick([1.0, 0.3, -1.0, 2.0])
        elif operator == "Gelu":
            settings["approximate"] = self._pick("none tanh")
        elif operator == "Shrink" and array.dtype != np.float32:
            return []  # ONNX Runtime takes integers through float32
        return self._add(operator, x, **settings)

    def _binary(self, x, array):
        operator, other, settings = self._pick(_BINARY), self._partner(array), {}
        is_integer = array.dtype.kind in "iu"
        if operator == "Pow":
            other = self._constant(
                self._pick([2, 3, 4, 0.5, -0.5, -1, 5, 0, 1.5]),
                self._pick([array.dtype, "float32", "int64"]),
            )
            if is_integer and np.abs(array.astype(float)).max() > 70:
                return []  # it would overflow, which ONNX leaves open
        elif operator == "Mod":
            settings["fmod"] = self._pick([0, 1]) if is_integer else 1
        pair = [x, other][:: 1 if operator in ("Pow", "PRelu") else self._pick([1, 1, -1])]
        if (
            is_integer
            and operator in ("Div", "Mod")
            and np.isin(self.values[pair[1]], (0, -1)).any()
        ):
            return []  # ONNX Runtime would trap
        return self._add(operator, *pair, *[x] * (operator in ("Sum", "Mean")), **settings)

    def _pair(self, x, array):
        """Two operators that a compiler would like to make one."""
        first, second = self._pick(
            ["Mul Sub", "Mul Add", "Div Floor", "Add Add", "Mul Mul"]
        ).split()
        if array.dtype != np.float32:
            return []
        (inner,) = self._add(first, x, self._partner(array))
        return [inner, *self._add(second, inner, *[self._partner(array)] * (second != "Floor"))]

    def _reduction(self, x, array):
        operator = f"Reduce{self._pick(_REDUCTIONS)}"
        axes = sorted({self._axis(array) % array.ndim for _ in range(self._pick([1, 1, 2]))})
        if array.dtype.kind in "iu" and (
            operator == "ReduceProd" or np.abs(array * 1.0).max() > 500
        ):
            return []  # ONNX Runtime saturates
        keep = self._pick([0, 1, 1])
        if self.opset >= (13 if operator == "ReduceSum" else 18):
            return self._add(operator, x, self._constant(axes), keepdims=keep)
        return self._add(operator, x, axes=axes, keepdims=keep)

    def _along(self, x, array):
        operator, settings = self._pick(_ALONG), {"axis": self._axis(array)}
        if operator.startswith("Arg") and self.opset >= 12:
            settings["select_last_index"] = self._pick([0, 1])
        return self._add(operator, x, **settings)

    def _norm(self, x, array):
        operator = self._pick("Layer Layer RMS Instance Batch") + "Normalization"
        size = array.shape[1 if operator[0] in "IB" else -1]
        count = {"L": 2, "R": 1, "I": 2, "B": 4}[operator[0]]
        factors = [
            self._constant(self._random.uniform(0.5, 2, size), array.dtype) for _ in range(count)
        ]
        return self._add(operator, x, *factors, epsilon=self._pick([1e-5, 1e-12]))

    def _product(self, x, array):
        depth, columns = array.shape[-1], self._pick(_SIZES)
        if array.ndim == 2 and self._random.random() < 0.4:
            if array.dtype.kind != "f":
                return []  # `onnx.reference` takes it through floats
            others = (self._operand(shape, array.dtype) for shape in ((columns, depth), (columns,)))
            return self._add("Gemm", x, *others, transB=1, alpha=self._pick([1.0, 2.0, 0.1]))
        batch = array.shape[:-2] if self._random.random() < 0.4 else ()
        return self._add("MatMul", x, self._operand((*batch, depth, columns), array.dtype))

    def _window(self, x, array):
        operator = self._pick(
            "Conv Conv ConvTranspose MaxPool AveragePool GlobalAveragePool GlobalMaxPool"
        )
        channels, _ = array.shape[1], array.shape[2]
        if operator.startswith("Global"):
            return self._add(operator, x)
        kernel = [min(self._pick([1, 2, 3, 3]), size) for size in array.shape[2:]]
        settings = {
            "kernel_shape": kernel,
            "strides": [self._pick([1, 1, 2]) for _ in kernel],
            "pads": [self._pick([0, size // 2]) for size in kernel] * 2,
        }
        if "Pool" in operator:
            return self._add(operator, x, **settings)
        # Whole weights, as Winograd's variants are refused for those: they would spread a NaN.
        filters, groups = self._pick([1, 3, 8]), self._pick([1, 1, channels])
        shape = (
            (filters * groups, channels // groups) if operator == "Conv" else (channels, filters)
        )
        weights = self._constant(self._random.integers(-3, 4, (*shape, *kernel)), array.dtype)
        bias = [self._operand((filters * groups,), array.dtype)] * self._pick([0, 1])
        return self._add(operator, x, weights, *bias, group=groups, **settings)

    def _order(self, x, array):
        axis, flag = self._axis(array), self._pick([0, 1])
        if self._random.random() < 0.5:
            reverse = self._pick([0, 1])
            return self._add("CumSum", x, self._constant(axis), exclusive=flag, reverse=reverse)
        count = self._constant([self._random.integers(1, array.shape[axis] + 1)])
        return self._add("TopK", x, count, outputs=2, axis=axis, largest=flag)

    def _move(self, x, array):
        axis = self._axis(array)
        match self._random.integers(7):
            case 0:
                return self._add("Transpose", x, perm=self._random.permutation(array.ndim).tolist())
            case 1:
                shape = self._random.permutation([*array.shape[2:], math.prod(array.shape[:2])])
                return self._add(
                    "Reshape", x, self._constant(self._pick([shape, array.shape[::-1]]))
                )
            case 2:
                start, step = self._pick([(array.shape[axis] // 2, 1), (0, 2), (-1, -1)])
                return self._add(
                    "Slice", x, *(self._constant([n]) for n in (start, 999 * step, axis, step))
                )
            case 3:
                return self._add("Concat", x, self._pick([x, self._partner(array)]), axis=axis)
            case 4:
                pads = np.zeros((2, array.ndim), int)
                pads[:, axis] = 1, 2
                return self._add(
                    "Pad", x, self._constant(pads.ravel()), mode=self._pick("constant edge")
                )
            case 5:
                places = self._random.integers(-array.shape[axis], array.shape[axis], 3)
                return self._add("Gather", x, self._constant(places), axis=axis)
        return self._add("Expand", x, self._constant([2, *array.shape]))

    def _other(self, x, array):
        match self._random.integers(4):
            case 0:
                bounds = [self._constant(self._pick(NUMBERS), array.dtype) for _ in range(2)]
                return self._add("Clip", x, *self._pick([bounds, bounds[:1], ["", bounds[1]]]))
            case 1:
                return self._add(
                    "Where", self._operand(array.shape, "bool"), x, self._partner(array)
                )
        return [] if self._all_types else self._add("Cast", x, to=self._pick([1, 1, 6, 7, 9]))

    def _bits(self, x, array):
        operator = self._pick("BitwiseAnd BitwiseOr BitwiseXor BitwiseNot BitShift")
        if operator != "BitShift":
            return self._add(operator, x, *[self._partner(array)] * (operator != "BitwiseNot"))
        counts = self._random.integers(0, 8 * array.itemsize, array.shape)
        direction = self._pick("LEFT RIGHT")
        return self._add(operator, x, self._constant(counts, array.dtype), direction=direction)

    def _cast(self, x, array):
        """To a half it goes on to float32, as the reference would round each later result."""
        dtype = DType(self._pick(list(DType)))
        if self.half and dtype.is_float:
            return []
        low, high = dtype.range
        if (
            array.dtype.kind == "f"
            and dtype.is_integer
            and not np.all((low <= array) & (array < high))
        ):
            return []  # ONNX leaves the result open
        if dtype is DType.BFLOAT16:
            return []  # ONNX Runtime cannot return it
        results = self._add("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype.storage))
        return self._add("Cast", *results, to=1) if results and dtype.is_half else results


def _described(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, element, array.shape)
