import numpy as np
import pytest
import scipy.special
from tvm import te, tirx, topi

import tenset
from tenset.backend.targets import host_target
from tenset.program.machine import machine_of
from tenset.search.space import Space

nn = topi.nn


def conv(x, w, stride=1, pad=1):
    """NCHW by OIHW."""
    x = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], (2, 3))
    return np.einsum("nchwrs,ocrs->nohw", windows[:, :, ::stride, ::stride], w)


def conv_nhwc(x, w):
    return conv(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1)).transpose(0, 2, 3, 1)


def grouped(x, w, groups):
    return np.concatenate(list(map(conv, np.split(x, groups, 1), np.split(w, groups))), 1)


def transposed(x, w):
    spread = np.zeros((*x.shape[:2], 2 * x.shape[2] - 1, 2 * x.shape[3] - 1), x.dtype)
    spread[:, :, ::2, ::2] = x
    return conv(spread, w.transpose(1, 0, 2, 3)[:, :, ::-1, ::-1])


def pool(kind):
    return lambda x: nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1,) * 4, kind, False, "NCHW", False)


def windows(x):
    x = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=np.nan)
    return np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))[:, :, ::2, ::2]


def adaptive(x):
    spans = [slice(i * 7 // 3, -(-(i + 1) * 7 // 3)) for i in range(3)]
    return np.array([[x[..., h, w].mean((2, 3)) for w in spans] for h in spans]).transpose(
        2, 3, 0, 1
    )


def normed(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def masked_sum(x):
    k = te.reduce_axis((2, 9))
    return te.compute((5,), lambda i: te.sum(x[i, k], axis=k, where=k > i))


IMAGE, ROWS = (1, 4, 7, 7), (5, 9)
CASES = {  # shapes, TVM's computation, NumPy's
    "dense": ([ROWS, (16, 9), (16,)], nn.dense, lambda x, w, b: x @ w.T + b),
    "batch_matmul": ([(2, 5, 9), (2, 8, 9)], nn.batch_matmul, lambda a, b: a @ b.swapaxes(1, 2)),
    "conv_nchw": (
        [IMAGE, (8, 4, 3, 3)],
        lambda x, w: nn.relu(nn.conv2d_nchw(x, w, 2, 1, 1)),
        lambda x, w: conv(x, w, 2).clip(0),
    ),
    "conv_nhwc": (
        [(1, 8, 8, 16), (3, 3, 16, 16)],
        lambda x, w: nn.conv2d_nhwc(x, w, 1, 1, 1),
        conv_nhwc,
    ),
    "winograd": (
        [(1, 8, 8, 4), (3, 3, 4, 8)],
        lambda x, w: nn.conv2d_winograd_nhwc(x, w, 1, 1, 1, "float32"),
        conv_nhwc,
    ),
    "depthwise": (
        [IMAGE, (4, 1, 3, 3)],
        lambda x, w: nn.depthwise_conv2d_nchw(x, w, 1, 1, 1),
        lambda x, w: grouped(x, w, 4),
    ),
    "grouped": (
        [IMAGE, (6, 2, 3, 3)],
        lambda x, w: nn.group_conv2d_nchw(x, w, 1, 1, 1, 2),
        lambda x, w: grouped(x, w, 2),
    ),
    "transposed": (
        [IMAGE, (4, 2, 3, 3)],
        lambda x, w: nn.conv2d_transpose_nchw(x, w, (2, 2), 1, "float32", (0, 0)),
        transposed,
    ),
    "max_pool": ([IMAGE], pool("max"), lambda x: np.nanmax(windows(x), (4, 5))),
    "average_pool": ([IMAGE], pool("avg"), lambda x: np.nanmean(windows(x), (4, 5))),
    "adaptive_pool": ([IMAGE], lambda x: nn.adaptive_pool(x, (3, 3), "avg"), adaptive),
    "global_pool": (
        [IMAGE],
        lambda x: nn.global_pool(x, "avg"),
        lambda x: x.mean((2, 3), keepdims=True),
    ),
    "einsum": ([ROWS, ROWS], lambda a, b: topi.einsum("ik,jk->ij", a, b), lambda a, b: a @ b.T),
    "scalar_input": ([ROWS, ()], topi.multiply, np.multiply),
    "softmax": ([ROWS], nn.softmax, lambda x: scipy.special.softmax(x, -1)),
    "log_softmax": ([ROWS], nn.log_softmax, lambda x: scipy.special.log_softmax(x, -1)),
    "layer_norm": (
        [ROWS, (9,), (9,)],
        lambda x, g, b: nn.layer_norm(x, g, b, [-1]),
        lambda x, g, b: normed(x) * g + b,
    ),
    "movement": (
        [ROWS, (9, 2)],
        lambda a, b: topi.reshape(topi.concatenate([topi.transpose(a), b], 1), (21, 3)),
        lambda a, b: np.concatenate([a.T, b], 1).reshape(21, 3),
    ),
    "mirror_pad": (
        [ROWS],
        lambda x: nn.mirror_pad(x, (1, 2), (1, 2), "REFLECT"),
        lambda x: np.pad(x, [(1, 1), (2, 2)], "reflect"),
    ),
    "upsampling": (
        [IMAGE],
        lambda x: nn.upsampling(x, 2, 2),
        lambda x: x.repeat(2, 2).repeat(2, 3),
    ),
    "gather": (
        [ROWS, (6,)],
        lambda x, i: topi.take(x, topi.cast(i * 20.0, "int64"), 0, mode="clip"),
        lambda x, i: x.take((i * 20).astype(int), 0, mode="clip"),
    ),
    "functions": (
        [ROWS],
        lambda x: topi.log2(topi.abs(x)) + topi.trunc(x * 4.0) + topi.rsqrt(topi.exp(x)),
        lambda x: np.log2(abs(x)) + np.trunc(x * 4) + np.exp(x) ** -0.5,
    ),
    "any": ([ROWS], lambda x: topi.any(topi.greater(x, 0.8), 1), lambda x: (x > 0.8).any(1)),
    "scalar": ([ROWS], topi.sum, np.sum),
    "masked_sum": ([ROWS], masked_sum, lambda x: np.triu(x, 1)[:, 2:].sum(1)),
}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_gives_numpys_answer_by_evaluation_and_as_a_searched_program(name):
    shapes, build, reference = CASES[name]
    inputs = [te.placeholder(shape) for shape in shapes]
    task = tenset.register([*inputs, build(*inputs)], weights=inputs[1:2])
    generator = np.random.default_rng(0)
    arrays = [generator.uniform(-1, 1, shape).astype("float32") for shape in shapes]
    expected = reference(*arrays)
    np.testing.assert_allclose(task.evaluate(*arrays), expected, atol=1e-4)

    variant, steps = Space(task._tunable, machine_of(host_target(), 1), 0).sample().program
    program = tenset.Program(task)
    program._restart(task._tunable.variants[variant], steps)
    np.testing.assert_allclose(program.compile(threads=1)(*arrays), expected, atol=1e-3)


def started_at_one(x):
    k = te.reduce_axis((0, 9))
    add = te.comm_reducer(lambda a, b: a + b, lambda dtype: te.const(1, dtype))
    return te.compute((5,), lambda i: add(x[i, k], axis=k))


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda x: topi.argmax(x, 1), "argmax"),
        (lambda x: topi.cast(x, "float8_e5m2"), "type float8_e5m2"),
        (lambda x: topi.sum(topi.cast(x, "float16")), "a reduction in float16"),
        (lambda x: topi.cumsum(x, 1), "te.extern"),
        (lambda x: te.compute((te.var("n"),), lambda i: x[0, 0]), "free variable n"),
        (lambda x: te.compute((5,), lambda i: x[i + 1, 0], "y"), r"stage y: reading x\[.*outside"),
        (lambda x: te.compute((5,), lambda i: te.popcount(i)), "function tirx.popcount"),
        (lambda x: x + te.placeholder(ROWS, name="z"), "z is read but not listed"),
        (lambda x: x, "last tensor must be computed"),
        (lambda x: "y", "lists of tvm.te tensors"),
        (started_at_one, "starting value"),
    ],
)
def test_what_a_graph_cannot_express_is_refused_by_name(build, words):
    x = te.placeholder(ROWS, name="x")
    with pytest.raises(tenset.TensetError, match=words):
        tenset.register([x, build(x)])


def test_a_second_output_and_a_computed_weight_are_refused():
    x = te.placeholder(ROWS, name="x")
    y = topi.exp(x)
    with pytest.raises(tenset.TensetError, match="second output"):
        tenset.register([x, y, y + x])
    with pytest.raises(tenset.TensetError, match="not one of the listed placeholders"):
        tenset.register([x, y + x], weights=[y])


def test_halves_and_bytes_keep_their_types():
    x, n = te.placeholder((4, 40), "float16", "x"), te.placeholder((4, 40), "uint8", "n")
    k, one = te.reduce_axis((0, 40), "k"), tirx.const(1, "uint8")
    bits = te.compute(n.shape, lambda i, j: (~n[i, j] >> one ^ n[i, j]) + one, "bits")
    terms = te.compute(n.shape, lambda i, j: x[i, j] * bits[i, j].astype("float16") + 1, "terms")
    y = te.compute((4,), lambda i: te.sum(terms[i, k].astype("float32"), k), "y")
    random = np.random.default_rng(0)
    a, b = random.random((4, 40)).astype("float16"), random.integers(0, 256, (4, 40), "uint8")
    expected = (a.astype("f4") * ((~b >> 1 ^ b) + 1) + 1).astype("f2").sum(1, "f4")
    ours = tenset.Program(tenset.register([x, n, y]))(a, b)
    np.testing.assert_allclose(ours, expected, 1e-6, strict=True)
