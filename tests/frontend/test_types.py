"""ONNX's operators in every type, as compiled kernels, against NumPy and the careful reference."""

import numpy as np
import onnx
import pytest
import scipy.special

from tenset.backend.kernel import compile_kernel
from tenset.backend.targets import converts_float16
from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.frontend.node_by_node import NodeByNode
from tenset.measure.reference import example_inputs, relative_error
from tenset.program.dtype import HALVES, DType
from tenset.program.machine import machine_of
from tenset.search.rules import RULES
from tenset.tuning.imported import tasks_of
from tests.compiling import TARGETS, compiled
from tests.extremes import extremes, pairs
from tests.typed_models import typed_cnn, typed_model

INTEGERS = [dtype for dtype in DType if dtype.is_integer]
WIDEST = max(TARGETS)


def results(model, *inputs, lanes=WIDEST):
    """By name, once the kernels have given what the importer's own graphs do."""
    network = import_network(model, "m.onnx")
    ours = compiled(network, lanes)(inputs)
    for port, *both in zip(network.outputs, ours, interpret(network, inputs), strict=True):
        dtype = DType(port.dtype)
        step = 2.0 ** (1 - dtype.precision) * (1 if dtype.is_half else 200) * dtype.is_float
        assert relative_error(*([dtype.from_storage(x)] for x in both)) <= step, port.name
    return {port.name: each for port, each in zip(network.outputs, ours, strict=True)}


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_exact_and_wrap_around(dtype):
    a, b = (x[:64].reshape(8, 8) for x in np.random.default_rng(0).permutation(pairs(dtype), 1))
    odd = dtype.to_storage(dtype.range[1] - 2)  # in 64 bits, no float64 is this number
    model = typed_model(
        dtype,
        "T[8, 8] a, T[8, 8] b",
        """s = Sub(a, odd) p = Mul(s, b) n = BitwiseNot(p) x = BitwiseXor(n, a) d = Div(x, b)
        r = BitShift<direction = "RIGHT">(a, b) m = Mod(r, odd) c = Abs(m) mixed_ = Max(c, d)
        product_ = MatMul(a, w) running_ = CumSum(a, one) top_, places_ = TopK(a, three)
        total_ = ReduceSum(a, axes) mean_ = ReduceMean(a, axes) least_ = ArgMin(a)
        image = Reshape(a, shape)
        pooled_ = MaxPool<kernel_shape = [2, 2], pads = [1, 1, 0, 0], strides = [2, 2]>(image)""",
        odd=odd,
        w=b,
        one=1,
        axes=[1],
        three=[3],
        shape=[1, 1, 8, 8],
    )
    ours, whole = results(model, a, b), a.astype(object)
    with np.errstate(all="ignore"):
        x = ~((a - odd) * b) ^ a
        quotient = np.where(b == 0, 0, (x - np.fmod(x, b)) // b)
    padded = np.pad(a, (1, 0), constant_values=a.min())[:8, :8]
    expected = {
        "mixed_": np.maximum((a >> b) % odd, quotient),
        "product_": a @ b,
        "running_": a.cumsum(1, a.dtype),
        "top_": np.sort(a)[:, :-4:-1],
        "total_": a.sum(1, a.dtype, keepdims=True),
        "mean_": np.array([[abs(n) // 8 * (1 if n > 0 else -1)] for n in whole.sum(1)], a.dtype),
        "least_": a.argmin(0)[None],
        "pooled_": padded.reshape(1, 1, 4, 2, 4, 2).max((3, 5)),
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(ours[name], values, name, strict=True)


def test_float64_keeps_all_its_digits():
    x = np.random.default_rng(0).uniform(-6, 6, (5, 33))
    model = typed_model(
        DType.FLOAT64,
        "T[5, 33] x",
        """a = Sigmoid(x) b = Gelu(a) c = Erf(b) d = Tanh(c) e = Softplus(d) chain_ = Pow(e, x)
        soft_ = Softmax(x) product_ = MatMul(x, w) mean_ = ReduceMean(x)
        huge = Mul(x, big) clipped_ = Clip(huge) infinite_ = IsInf(huge)""",
        w=x.T / 3,
        big=np.float64(1e300),
    )
    ours, a = results(model, x), scipy.special.expit(x)
    expected = {
        "chain_": np.logaddexp(0, np.tanh(scipy.special.erf(a * scipy.special.ndtr(a)))) ** x,
        "soft_": scipy.special.softmax(x, -1),
        "product_": x @ (x.T / 3),
        "mean_": x.mean(keepdims=True),
        "clipped_": x * 1e300,
        "infinite_": np.zeros(x.shape, bool),
    }
    assert relative_error([ours[name] for name in expected], [*expected.values()]) < 1e-14


@pytest.mark.parametrize("half", sorted(HALVES))
def test_a_half_is_rounded_by_a_cast_and_as_an_output_and_nowhere_else(half):
    code = onnx.TensorProto.DataType.Value(half.upper())
    model = typed_model(
        half,
        "T[25] x, float[25] f",
        f"""same_ = Identity(x) bits_ = BitCast<to = 4>(x) s = Add(x, tiny) kept_ = Sub(s, x)
        square = Mul(x, x) root_ = Sqrt(square) like = CastLike(f, s) rounded_ = Cast<to = 1>(like)
        narrow_ = Cast<to = {code}>(f)
        nothing = Slice(s, zero, zero) joined_ = Concat<axis = 0>(nothing, x)""",
        tiny=np.array([2.0**-13], half),
        zero=[0],
    )
    x, f = extremes(half), extremes(DType.FLOAT32)
    ours, numbers = results(model, x, f), half.from_storage(x)
    is_plain = np.isin(np.abs(numbers), (1, 2.5, 7))
    assert (half.from_storage(ours["kept_"])[is_plain] == 2.0**-13).all()
    assert half.from_storage(ours["root_"])[8] == numbers[8] > 39e3  # its square is no float16
    assert ours["same_"].tobytes() == ours["bits_"].tobytes() == x.tobytes()
    assert ours["joined_"].tobytes() == x.tobytes()
    assert ours["narrow_"].tobytes() == half.to_storage(f).tobytes()
    np.testing.assert_array_equal(ours["rounded_"], half.from_storage(half.to_storage(f)))


@pytest.mark.parametrize(
    ("dtype", "lanes"),
    [
        (DType.FLOAT16, WIDEST),
        (DType.FLOAT16, min(TARGETS)),
        (DType.BFLOAT16, WIDEST),
        (DType.FLOAT64, WIDEST),
    ],
)
def test_a_network_keeps_its_weights_type_and_is_tiled_in_registers(dtype, lanes):
    network = import_network(model := typed_cnn(dtype), "m.onnx")
    large = [each for each in network.constants.values() if each.size > 16]
    assert len(large) == 4 and {each.dtype for each in large} == {dtype.storage}
    products = [task for task in tasks_of(network) if "conv" in task.name or "matmul" in task.name]
    assert len(products) == 4
    for task in products:
        assert task.graph.main_stage.dtype == dtype.arithmetic
        assert RULES["chain"](task.graph, machine_of(TARGETS[lanes], 1))
        assert all(graph.inputs[1].dtype == dtype for graph in task.variants.values())
    kernel = compile_kernel(graph := products[-1].graph, [], TARGETS[lanes])
    is_widened = dtype == "float16" and not converts_float16(TARGETS[lanes])
    assert kernel.prepared_bytes(1) == graph.inputs[1].nbytes * (1 + is_widened)
    inputs = example_inputs(network.inputs, None, 0)
    expected = NodeByNode(model)({"pixels": inputs[0]})
    error = relative_error(compiled(network, lanes)(inputs), expected)
    assert error < max(2.0 ** (2 - dtype.precision), 1e-6)


def test_halves_that_a_file_casts_to_float32_are_float32_weights():
    """Released logs name such a task by its digest."""
    w = np.ones((4, 4), np.float16)
    graphs = [
        import_network(typed_model(DType.FLOAT32, "T[2, 4] x", body, w=weight), "m").nodes[0].graph
        for body, weight in (
            ("v = Cast<to = 1>(w) y_ = MatMul(x, v)", w),
            ("y_ = MatMul(x, w)", w.astype(np.float32)),
        )
    ]
    assert graphs[0].digest == graphs[1].digest


def test_pixels_are_resized_to_the_nearest_and_saturate():
    model = typed_model(
        DType.UINT8,
        "T[1, 1, 4, 4] x",
        'y_ = Resize<mode = "cubic">(x, "", "", sizes)',
        sizes=[1, 1, 7, 9],
    )
    x = np.uint8(np.indices((1, 1, 4, 4)).sum(0) // 2 % 2 * 255)
    assert relative_error([results(model, x)["y_"]], NodeByNode(model)({"x": x})) < 1e-3


@pytest.mark.parametrize(
    ("inputs", "body", "cause"),
    [
        ("float16[2] a, float[2] b", "y_ = Add(a, b)", "it mixes float16 and float32"),
        ("uint8[2] a, int8[2] b", "y_ = BitwiseOr(a, b)", "it mixes int8 and uint8"),
        ("float[2] a", "y_ = BitwiseNot(a)", "does not take float32"),
        ("float[2] a", "y_ = BitCast<to = 4>(a)", "differ in width"),
        ("complex64[2] a", "y_ = Identity(a)", "'a' is complex64"),
        ("float8e5m2[2] a", "y_ = Cast<to = 1>(a)", "'a' is float8_e5m2"),
        ("float[2] a", "y_ = Cast<to = 8>(a)", "uses string"),
    ],
)
def test_other_types_are_refused_in_one_line(inputs, body, cause):
    with pytest.raises(TensetError, match=cause) as refusal:
        import_network(typed_model(DType.FLOAT32, inputs, body), "m.onnx")
    assert str(refusal.value).startswith("m.onnx: ") and "\n" not in str(refusal.value)
