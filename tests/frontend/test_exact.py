"""The reference for quantized operators: ONNX Runtime's meaning, in sums that never saturate."""

import ml_dtypes
import numpy as np
import onnx.parser
import pytest

from tenset.frontend.node_by_node import NodeByNode, NodeRunner
from tenset.frontend.onnx_runtime import open_session
from tenset.measure.reference import relative_error
from tests.one_node import model_of

RANDOM = np.random.default_rng(0)


def unsigned(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


def seven_bits(*shape):
    """With these ONNX Runtime is right on any CPU."""
    return RANDOM.integers(-64, 64, shape, np.int8)


def scales(*shape, size=0.01):
    return np.asarray(RANDOM.uniform(size, 2 * size, shape), np.float32)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def nibbles(*shape):
    return RANDOM.integers(-8, 8, shape).astype(ml_dtypes.int4)


def operand(*shape):
    return unsigned(*shape), scales(), unsigned()


def result(size=0.02):
    return scales(size=size), np.uint8(120)


def lstm(lengths):
    weights = seven_bits(2, 5, 16), seven_bits(2, 4, 16), floats(2, 32), lengths
    states = floats(2, 3, 4), floats(2, 3, 4), floats(2, 12)
    by_column = scales(2, 16), np.zeros((2, 16), np.int8)
    return floats(6, 3, 5), *weights, *states, *by_column, scales(2), seven_bits(2) // 8


def packed(bits, *rest):
    return floats(2, 3, 80), unsigned(5, 3, 4 * bits), scales(5, 3), *rest


BLOCKS = "ms.MatMulNBits<K=80, N=5, block_size=32"
CASES = [
    ("QuantizeLinear", floats(3, 4) * 3, scales()),
    ("QuantizeLinear", np.arange(-9, 9, dtype=np.float32), np.float32(2), np.int8(1)),
    ("QuantizeLinear<axis=0>", floats(3, 4), scales(3, size=1e-4), np.int16([1, 2, 3])),
    ("QuantizeLinear<block_size=2>", floats(3, 5), scales(3, 3), seven_bits(3, 3)),
    ("DequantizeLinear<axis=-2>", seven_bits(2, 3, 4), scales(3), seven_bits(3)),
    ("DequantizeLinear<axis=0, block_size=4>", nibbles(7, 3), scales(2, 3), nibbles(2, 3)),
    ("DynamicQuantizeLinear 3", floats(5, 7)),
    ("DynamicQuantizeLinear 3", np.zeros(4, np.float32)),
    ("MatMulInteger", unsigned(2, 3, 9), seven_bits(9, 4), unsigned(), seven_bits(4)),
    ("MatMulInteger", unsigned(9), unsigned(2, 9, 4)),
    ("QLinearMatMul", *operand(3, 9), seven_bits(9, 4), scales(4), seven_bits(4), *result()),
    ("ConvInteger<pads=[1,0,2,1], strides=[2,1]>", unsigned(2, 3, 6, 5), unsigned(4, 3, 3, 2),
     unsigned(), unsigned()),
    ('ConvInteger<auto_pad="SAME_LOWER", strides=[2]>', unsigned(1, 2, 7), unsigned(3, 2, 4)),
    ("QLinearConv<group=2, dilations=[2,1], pads=[1,1,1,1]>", *operand(1, 4, 6, 5),
     seven_bits(6, 2, 2, 3), scales(6), np.zeros(6, np.int8), *result(), np.int32(floats(6) * 999)),
    ("ms.QGemm<transA=1, transB=1, alpha=0.5>", *operand(9, 3), seven_bits(4, 9), scales(4),
     seven_bits(4), np.int32(floats(4) * 999), *result()),
    ("ms.QGemm", *operand(3, 9), *operand(9, 4)),
    ("ms.MatMulIntegerToFloat", unsigned(2, 3, 9), seven_bits(9, 4), scales(1), scales(4),
     unsigned(), seven_bits(4), floats(4)),
    ("ms.DynamicQuantizeMatMul", floats(3, 9), seven_bits(9, 4), scales(4), None, floats(4)),
    ("ms.QAttention<num_heads=2>", unsigned(2, 3, 8), seven_bits(8, 24), floats(24), scales(),
     scales(24), np.int32([3, 2]), unsigned()),
    ("ms.QAttention<num_heads=2, unidirectional=1> 2", unsigned(1, 3, 8), seven_bits(8, 24),
     floats(24), scales(), scales(), None, unsigned(), seven_bits(), floats(2, 1, 2, 5, 4)),
    ('ms.DynamicQuantizeLSTM<hidden_size=4, direction="bidirectional"> 3', *lstm(None)),
    ('ms.DynamicQuantizeLSTM<hidden_size=4, direction="bidirectional", clip=0.9> 3',
     *lstm(np.int32([5, 2, 4]))),
    (f"{BLOCKS}, bits=4>", *packed(4, unsigned(5, 2), None, floats(5))),
    (f"{BLOCKS}, bits=4, accuracy_level=4>", *packed(4)),
    (f"{BLOCKS}, bits=4, accuracy_level=4>", *packed(4, floats(5, 3))),
    (f"{BLOCKS}, bits=4>", *packed(4, None, np.arange(80, dtype=np.int32) % 3)),
    (f"{BLOCKS}, bits=8>", *packed(8, unsigned(5, 3))),
    (f"{BLOCKS}, bits=2>", *packed(2)),
    ("ms.GatherBlockQuantized<block_size=16>", unsigned(5, 24), np.int64([[4, -2]]), scales(5, 3),
     unsigned(5, 2)),
    ("ms.GatherBlockQuantized<block_size=16, quantize_axis=0>", nibbles(20, 4), np.int64([17, 2]),
     scales(2, 4), nibbles(2, 4)),
    ("ms.QLinearAdd", *operand(3, 4), *operand(4), *result()),
    ("ms.QLinearMul", *operand(3, 4), *operand(3, 1), *result()),
    ("ms.QLinearLeakyRelu<alpha=0.2>", *operand(30), *result()),
    ("ms.QLinearSigmoid", *operand(30), *result()),
    ("ms.QLinearSoftmax<axis=1, opset=11>", *operand(2, 3, 2), np.float32(1 / 256), np.uint8(0)),
    ("ms.QLinearGlobalAveragePool<channels_last=1>", *operand(2, 3, 3, 4), *result()),
    ("ms.QLinearAveragePool<kernel_shape=[2,3], pads=[1,1,0,1]>", *operand(1, 2, 4, 5), *result()),
    ("ms.QLinearAveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, count_include_pad=1>",
     *operand(1, 2, 6, 6), *result()),
    ("ms.QLinearSoftmax<opset=13>", *operand(9, 3), np.float32(1 / 255), np.uint8(0)),
    ("ms.QLinearConcat<axis=1>", *result(), *operand(2, 3), *operand(2, 1)),
    ("ms.QLinearWhere", floats(3, 4) > 0, *operand(3, 4), *operand(4), *result()),
]  # fmt: skip


def node_of(operator, *inputs):
    """A digit after the operator counts its outputs."""
    operator, count = (
        (operator[:-2], int(operator[-1])) if operator[-1].isdigit() else (operator, 1)
    )
    names = ['""' if x is None else f"x{at}" for at, x in enumerate(inputs)]
    constants = {name: x for name, x in zip(names, inputs, strict=True) if x is not None}
    outputs = ", ".join(f"y{at}" for at in range(count))
    return model_of("", f"{outputs} = {operator}({', '.join(names)})", 21, **constants)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_each_operator_means_what_it_does_in_onnx_runtime(case, monkeypatch):
    def run_floats_only(runner, node, *rest):
        assert node.op_type in ("Attention", "AveragePool")
        return run(runner, node, *rest)

    model, run = node_of(*case), NodeRunner._run
    expected = open_session(model, 1, is_optimized=False).run(None, {})
    monkeypatch.setattr(NodeRunner, "_run", run_floats_only)
    for ours, theirs in zip(NodeByNode(model)({}), expected, strict=True):
        assert ours.dtype == theirs.dtype and relative_error([ours], [theirs]) < 2e-6


EXTREME = {"a": np.full((1, 2048), 255, np.uint8), "b": np.full((2048, 1), -127, np.int8)}
EXTREME["b"][0] = 126  # the sum is then odd, and too large for a float32
SUM = 255 * (126 - 127 * 2047)


@pytest.mark.parametrize(
    "body",
    [
        "y = MatMulInteger(a, b)",
        "c = Reshape(a, shape) w = Reshape(b, shape)\n y = ConvInteger(c, w)",
        "y = local.product(a, b)",
        """y = Loop(one, "") <body = g (int64 i, bool go) => (bool on, int32[] z) { on = Not(go) \
           z = MatMulInteger(a, b) }>""",
        """y = Scan(a) <num_scan_inputs = 1, body = g (uint8[] row) => (int32[] z) { \
           z = MatMulInteger(row, b) }>""",
    ],
)
def test_extreme_products_are_exact_and_never_left_to_onnx_runtime(body, monkeypatch):
    def open_for_others(model, *rest, **named):
        assert model.graph.node[0].op_type in ("Reshape", "Not")
        return open_session(model, *rest, **named)

    model = model_of("", body, 21, **EXTREME, shape=np.int64([1, 512, 2, 2]), one=np.int64(1))
    model.opset_import.add(domain="local", version=1)
    model.functions.append(
        onnx.parser.parse_function(
            '<domain: "local", opset_import: ["" : 21]> product (p, q) => (r) '
            "{ r = MatMulInteger(p, q) }"
        )
    )
    monkeypatch.setattr("tenset.frontend.node_by_node.open_session", open_for_others)
    reference = NodeByNode(model)
    assert reference({})[0].item() == SUM and not reference.runner.left_to_onnx
