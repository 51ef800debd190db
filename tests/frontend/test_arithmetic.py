"""Values that are exact in the file, or not numbers, come out so: imported, and at each width."""
# ruff: noqa: E501

import numpy as np
import onnx
import pytest

from fuzz.differential import faults
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.program.operators.variants import task_of
from tenset.tuning.imported import usable_tasks
from tests.compiling import TARGETS, compiled
from tests.models_for_tests import with_constants

NAN, INF, LARGEST = np.nan, np.inf, np.finfo(np.float32).max
WHOLE = np.arange(1, 65, dtype=np.float32)
WITH_NAN = np.where(np.eye(19), NAN, np.arange(19))  # at every place of a vector and its tail
ROUGH = np.random.default_rng(0).standard_normal(64, np.float32)
_TYPES = {"float32": "float", "int32": "int32", "int64": "int64", "bool": "bool"}


def array(values):
    values = np.asarray(values)
    return values.astype(np.float32) if values.dtype.kind == "f" else values


def imported(body, inputs, constants, opset):
    ports = ", ".join(
        f"{_TYPES[x.dtype.name]}{list(x.shape) or ''} {name}" for name, x in inputs.items()
    )
    text = f'<ir_version: 10, opset_import: ["": {opset}]> g ({ports}) => (y) {{ {body} }}'
    return import_network(with_constants(onnx.parser.parse_model(text), **constants), "m.onnx")


def case(body, x, expected, opset=17, z=None, **constants):
    inputs = {"x": array(x)} | ({} if z is None else {"z": array(z)})
    constants = {name: array(value) for name, value in constants.items()}
    return pytest.param(body, inputs, constants, opset, array(expected), id=body[:60])


# fmt: off
CASES = [
    case("y = Relu(x)", [NAN, -1, 2], [NAN, 0, 2]),
    case("y = Clip(x, a, b)", [NAN, -1, 7], [NAN, 0, 6], a=0.0, b=6.0),
    case("y = Clip(x, a)", [NAN, INF], [NAN, LARGEST], a=0.0),
    case("y = Max(x, z)", [NAN, 1, 3], [NAN, NAN, 3], z=[1, NAN, 2]),
    case("y = Min(x, z)", [NAN, 1, 3], [NAN, NAN, 2], z=[1, NAN, 2]),
    case("y = Max(x, a)", [1.0], [NAN], a=NAN),
    case("y = Sign(x)", [NAN, -0.0, -3], [NAN, 0, -1]),
    case("y = HardSigmoid(x)", [NAN, 9], [NAN, 1]),
    case("y = Cast<to=9>(x)", [NAN, 0, -0.0], [True, False, False]),
    case("y = Cast<to=6>(x)", [NAN, 3e9, -2.9], np.int32([-2**31, -2**31, -2])),
    case("y = ReduceMax<axes=[1], keepdims=0>(x)", WITH_NAN, [NAN] * 19),
    case("y = ReduceMin<axes=[0], keepdims=0>(x)", WITH_NAN, [NAN] * 19),
    case("y = MaxPool<kernel_shape=[2], pads=[1,0]>(x)", [[[-INF, NAN, 1, 2]]], [[[-INF, NAN, NAN, 2]]]),
    case("v, y = TopK(x, k)", [1, NAN, INF, 1, NAN], [1, 4, 2, 0], k=[4]),
    case("v, y = TopK<largest=0>(x, k)", [NAN, 1, INF, 1], [1, 3, 2, 0], k=[4]),
    case("y = ArgMax<axis=1, keepdims=0>(x)", [[1, NAN, 3, 2], [NAN, 1, 3, 2]], [2, 0]),
    case("y = ConvTranspose<strides=[2]>(x, w)", [[[NAN, 1, 1]]], [[[NAN, NAN, NAN, 2, 4, 2, 3]]], w=[[[1.0, 2, 3]]]),
    case("r = Relu(x) y = Reciprocal(r)", [-0.0, 0.0, -1], [-INF, INF, INF]),
    case("p = Mul(x, a) q = Mul(x, b) r = Reciprocal(p) s = Reciprocal(q) y = Equal(r, s)", [1.0], [False], a=0.0, b=-0.0),
    case("y = Mul(x, a)", [NAN, INF, 1], [NAN, NAN, 0], a=0.0),
    case("y = Div(a, x)", [NAN, 0, 1], [NAN, NAN, 0], a=0.0),
    case("q = Div(x, a) y = Sign(q)", 1.0, -1.0, a=-0.0),
    case("d = Sub(x, x) q = Reciprocal(d) y = Sign(q)", [1, INF], [1, NAN]),
    case("d = Sub(x, x) q = Div(z, d) y = Sign(q)", 1.0, -1.0, z=-2.0),
    case("d = Sub(x, x) q = Mod<fmod=1>(z, d) y = Sign(q)", 1.0, NAN, z=2.0),
    case("s = Add(x, a) y = Reciprocal(s)", [-0.0] * 3, [INF] * 3, a=0.0),
    # Division, also inside means and norms.
    case("y = Div(x, a)", WHOLE * 41, WHOLE, a=41.0),
    case("y = Div(x, z)", [WHOLE * 49] * 2, [WHOLE] * 2, z=[[49.0]]),
    case("m = MatMul(x, w) y = Div(m, a)", WHOLE[:, None], np.c_[WHOLE, WHOLE], w=[[41.0, 49]], a=[41.0, 49]),
    case("m = MatMul(x, w) y = Mul(m, a)", WHOLE[:, None], np.c_[WHOLE * 3, WHOLE * 7] * np.float32(0.1), w=[[3.0, 7]], a=[0.1, 0.1]),
    case("m = Gemm(x, w, a) y = Add(m, b)", [[1.0]], [[0.0, 0]], w=[[1.0, 1]], a=[1e9, 1e9], b=[-1e9, -1e9]),
    case("y = ReduceMean<axes=[1], keepdims=0>(x)", ROUGH[:, None].repeat(41, 1), ROUGH),
    case("y = ReduceMean<keepdims=0>(x)", np.int32([2**30] * 3), np.int32(2**30)),
    case("y = Mean(x, x, x, x, x, x, x)", WHOLE, WHOLE),
    case("y = AveragePool<kernel_shape=[41]>(x)", WHOLE[None, :, None].repeat(41, 2), WHOLE[None, :, None]),
    case("y = LpNormalization<p=1>(x)", WHOLE[:, None], np.ones((64, 1))),
    case("y = LayerNormalization<epsilon=0.0>(x, a)", np.c_[WHOLE, -WHOLE], [[1.0, -1]] * 64, a=[1.0, 1]),
    case("y = LayerNormalization<epsilon=1e-12>(x, a)", 1e3 * ROUGH[:, None].repeat(771, 1), np.zeros((64, 771)), a=np.ones(771)),
    case("y = InstanceNormalization<epsilon=1e-12>(x, a, a)", np.full((1, 2, 7, 11), 1500.3), np.ones((1, 2, 7, 11)), a=[1.0, 1]),
    # A product is rounded before it is added.
    case("p = Mul(x, x) y = Sub(p, z)", ROUGH, np.zeros(64), z=ROUGH * ROUGH),
    case("p = Mul(x, z) y = ReduceSum<keepdims=0>(p, a)", [ROUGH, ROUGH], np.zeros(64), z=[ROUGH, -ROUGH], a=[0]),
    case("s = Mul(x, a) y = Softmax(s)", np.full((2, 32), -1e9), np.full((2, 32), 1 / 32), a=0.14),
    case("s = Mul(x, a) y = MatMul(s, z)", np.full((2, 1, 3), 10.0), np.full((2, 1, 1), 9.0), z=np.full((2, 3, 1), 3.0), a=0.1),
    # Integers keep all their digits.
    case("y = Pow(x, z)", [10, 3, -3, 2, -1], [10**15, 3**33, -(3**21), 0, -1], z=[15, 33, 21, -1, -3]),
    case("y = Pow(x, a)", [-1.0], [-1.0], a=2**24 + 1),
    case("y = Pow(x, a)", [-INF, 9, -1], [INF, 3, NAN], a=0.5),
    case("p = Add(x, a) q = Add(x, b) y = Sub(p, q)", [0], [1], a=2**60 + 1, b=2**60),
    case("y = ReduceL2<keepdims=0>(x)", [2**25 + 1, 0], 2**25 + 1),
    case("y = ReduceLogSumExp<axes=[1], keepdims=0>(x)", np.int32([[1, 9, 2], [3, 3, 3]]), np.int32([9, 4])),
    case("p = Mul(x, x) y = Cast<to=7>(p)", np.int32([3, 50000, 123456789]), [9, -1794967296, -1757895751]),
    case("s = Add(x, a) y = Greater(s, x)", [2**63 - 1, 0], [False, True], a=1),
    case("p = Mul(x, a) y = Div(p, b)", [2**62, 3], [0, 75], a=100, b=4),
    case("y = ReduceL2<keepdims=0>(x)", np.int32([30000, 40000]), np.int32(50000)),
    case("y = ReduceMean<axes=[1], keepdims=0>(x)", [[17 * 10**17 + 1] * 6, [-7, 0, 0, 0, 0, 0], [-13, 1, 0, 0, 0, 0]], [17 * 10**17 + 1, -1, -2]),
    # Tails, and nothing at all.
    case("e = Erf(x) y = Add(e, a)", [-4, -1e4, -INF], [0.0, 0, 0], a=1.0),
    case("y = Tanh(x)", [10, -1e30], [1.0, -1]),
    case("y = Celu<alpha=-1.0>(x)", [1, -INF], [1, -INF]),
    case("y = ReduceLogSumExp<axes=[1], keepdims=0>(x)", [[-INF, -INF], [INF, 1], [LARGEST, 1], [-INF, -1e9]], [-INF, INF, LARGEST, -1e9]),
    case("y = ReduceSum<keepdims=0>(x, a)", np.zeros((2, 0)), [0.0, 0], a=[1]),
    case("y = ReduceMax<axes=[1], keepdims=0>(x)", np.zeros((2, 0)), [-INF, -INF]),
    case("y = CumSum<exclusive=1, reverse=1>(x, a)", [[1, 2, 4]], [[6, 4, 0]], a=1),
]
# fmt: on


@pytest.mark.parametrize(("body", "inputs", "constants", "opset", "expected"), CASES)
def test_exact_values(body, inputs, constants, opset, expected):
    network, given = imported(body, inputs, constants, opset), list(inputs.values())
    folded = imported(body, {}, inputs | constants, opset)
    results = [interpret(network, given), interpret(folded, [])]
    results += [compiled(network, lanes)(given) for lanes in TARGETS]
    for (result,) in results:
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    ("opset", "body", "dtype"),
    [
        (11, "y = Softmax<axis=1>(x)", "float32"),
        (11, "y = Hardmax(x)", "float32"),
        (11, "y = BatchNormalization<momentum=0.9>(x, a, a, a, a)", "float32"),
        (11, "d = Cast<to=11>(x) s = LogSoftmax<axis=1>(d) y = Cast<to=1>(s)", "float32"),
        (11, "s = Softmax<axis=1>(x) y = Cast<to=1>(s)", "float16"),
    ],
)
def test_an_old_operator_means_the_same_on_constants(import_checked, opset, body, dtype):
    text = f'<ir_version: 8, opset_import: ["": {opset}]> g () => (float[] y) {{ {body} }}'
    x, a = ROUGH[:24].reshape(2, 3, 4), np.float32([1, 2, 3])
    model = with_constants(onnx.parser.parse_model(text), x=x.astype(dtype), a=a)
    if dtype == "float32":
        import_checked(model)
    else:
        (result,) = interpret(import_network(model, "m.onnx"), [])
        np.testing.assert_allclose(result.sum((1, 2)), 1, 1e-2)


@pytest.mark.parametrize(("scale", "has_winograd"), [(1, False), (1 / 16, False), (0.1, True)])
def test_whole_weights_are_not_transformed(scale, has_winograd):
    weights = np.random.default_rng(0).integers(-9, 9, (8, 8, 3, 3)) * scale
    inputs = {"x": np.zeros((1, 8, 8, 8), np.float32)}
    network = imported("y = Conv(x, w)", inputs, {"w": array(weights * 1.0)}, 17)
    tasks = usable_tasks(network, [task_of(node.graph) for node in network.nodes])
    assert any("winograd4" in task.variants for task in tasks) == has_winograd


@pytest.mark.parametrize(
    ("body", "shape", "constants"),
    [
        ("y = ReduceSum(x)", (4_000_003,), {}),
        ("y = ReduceL1<axes=[0]>(x)", (250_001, 16), {}),
        ("y = ReduceSum(x)", (1000, 1001, 3), {}),
        ("y = MatMul(x, w)", (2, 1_000_003), {"w": np.ones((1_000_003, 3), np.float32)}),
        ("y = MatMul(x, w)", (3, 100_000), {"w": np.ones((100_000, 32), np.float32)}),
    ],
)
def test_long_sums_do_not_drift(body, shape, constants):
    x = np.full(shape, 0.1, np.float32)
    network = imported(body, {"x": x}, constants, 13)
    results = [interpret(network, [x]), *(compiled(network, n, n)([x]) for n in TARGETS)]
    terms = shape[1] if constants else x.size // results[0][0].size
    for (result,) in results:
        np.testing.assert_allclose(result, terms * float(x.flat[0]), 2e-5)


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_random_graphs_on_hard_values_match_onnx_runtime(first):
    assert [fault for seed in range(first, first + 20) for fault in faults(seed)] == []


def test_random_graphs_of_every_type_match_it_too():
    assert [fault for seed in range(16) for fault in faults(seed, all_types=True)] == []
