"""QDQ graphs: what runs in integers, what stays packed, and that either has the file's meaning."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.frontend.node_by_node import NodeByNode
from tenset.measure.reference import relative_error
from tenset.program.operators.recognise import describe
from tenset.tuning.open_tasks import OpenTasks
from tests.compiling import TARGETS, compiled
from tests.one_node import feed_of, model_of

FORMS = [("dot_us",), ("dot_ss", "dot_uu"), ("dot_short", "dot_folded", "dot_nibbles")]
RANDOM = np.random.default_rng(0)


def codes(shape, dtype=np.int8):
    info = ml_dtypes.iinfo(dtype)
    return RANDOM.integers(info.min, info.max, shape, endpoint=True).astype(dtype)


def scales(shape, size):
    return np.asarray(RANDOM.uniform(size / 2, size, shape), np.float32)


def names(network):
    return [describe(node.graph) for node in network.nodes]


def assert_within_a_step(model, network, step, **sizes):
    """The reference's products are in floats, so a few roundings flip."""
    feed = feed_of(model, sizes)
    (ours,), (theirs,) = interpret(network, [*feed.values()]), NodeByNode(model)(feed)
    assert ours.shape == theirs.shape and len(np.unique(theirs)) > 8
    assert np.abs(ours - theirs).max() < 1.1 * step and np.mean(ours != theirs) < 0.01


def residual_block(dtype, bias):
    weight_scales, zero = scales(8, 0.002), dtype(3)
    body = """
        q = QuantizeLinear(x, s, z)
        d = DequantizeLinear(q, s, z)
        w = DequantizeLinear<axis=0>(wq, ws)
        b = DequantizeLinear<axis=0>(bq, bs)
        c = Conv<pads=[1,1,1,1]>(d, w, b)
        r = Clip(c, low, high)
        rq = QuantizeLinear(r, s, z)
        rd = DequantizeLinear(rq, s, z)
        a = Add(rd, d)
        aq = QuantizeLinear(a, t, z)
        ad = DequantizeLinear(aq, t, z)
        p = MaxPool<kernel_shape=[2,2]>(ad)
        pq = QuantizeLinear(p, t, z)
        y = DequantizeLinear(pq, t, z)"""
    s, t, low, high = np.float32([0.03, 0.047, -0.2, 1.1])
    weights = {"wq": codes((8, 8, 3, 3)), "ws": weight_scales, "bq": bias, "bs": weight_scales * s}
    return model_of("float[1,8,h,6] x", body, s=s, t=t, z=zero, low=low, high=high, **weights)


@pytest.mark.parametrize("dots", FORMS)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_residual_block_stays_in_bytes(dtype, dots):
    model = residual_block(dtype, RANDOM.integers(-9000, 9000, 8, np.int32))
    assert_within_a_step(model, import_network(model, "test", dots=dots), 0.047, h=5)
    fixed = import_network(model, "test", {"x": (1, 8, 5, 6)}, dots=dots)
    assert [name.split()[0] for name in names(fixed)][-3:-1] == ["int8", "max"]
    assert fixed.nodes[-3].graph.output.dtype.bits == 8


def test_a_bias_at_the_end_of_its_range_does_not_wrap_around():
    model = residual_block(np.uint8, np.int32([2**31 - 1, -(2**31), 0, 5, 2**30, 7, -9, 100]))
    assert_within_a_step(model, import_network(model, "test"), 0.047, h=4)


@pytest.mark.parametrize("dots", FORMS)
def test_attention_runs_in_integers_at_any_length(dots):
    body = """
        q = QuantizeLinear(x, s, z)
        d = DequantizeLinear(q, s, z)
        k = Transpose<perm=[0,2,1]>(d)
        scores = MatMul(d, k)
        p = Softmax(scores)
        pq = QuantizeLinear(p, t)
        pd = DequantizeLinear(pq, t)
        y = MatMul(pd, d)"""
    model = model_of(
        "float[2,n,8] x", body, s=np.float32(0.02), t=np.float32(1 / 255), z=np.int8(9)
    )
    network = import_network(model, "test", dots=dots)
    for length in (1, 4, 7):
        feed = feed_of(model, {"n": length})
        assert relative_error(interpret(network, [*feed.values()]), NodeByNode(model)(feed)) < 1e-5
    fixed = import_network(model, "test", {"x": (2, 7, 8)}, dots=dots)
    assert sum(name.startswith("int8 matmul") for name in names(fixed)) == 2


def test_float_attention_between_quantized_layers_is_one_kernel():
    body = """
        q = QuantizeLinear(x, s)
        d = DequantizeLinear(q, s)
        r = Sigmoid(d)
        heads = Transpose<perm=[0,2,1,3]>(r)
        k = Transpose<perm=[0,2,3,1]>(r)
        scores = MatMul(heads, k)
        p = Softmax(scores)
        mixed = MatMul(p, heads)
        y = Transpose<perm=[0,2,1,3]>(mixed)"""
    model = model_of("float[b,n,3,20] x", body, s=np.float32(0.02))
    network, reference = import_network(model, "test"), NodeByNode(model)
    assert len(network.nodes) == 2
    for seed in range(2):
        run = compiled(network, max(TARGETS), seed, [feed_of(model, {"b": 2, "n": 19})["x"]])
        for batch, length in ((1, 1), (2, 19), (3, 70)):
            feed = feed_of(model, {"b": batch, "n": length})
            assert relative_error(run([feed["x"]]), reference(feed)) < 1e-5


def test_scales_along_the_sum_leave_the_product_in_floats():
    body = """
        q = QuantizeLinear<axis=1>(x, s)
        d = DequantizeLinear<axis=1>(q, s)
        w = DequantizeLinear<axis=0>(wq, s)
        y = MatMul(d, w)"""
    model = model_of("float[3,16] x", body, s=scales(16, 0.02), wq=codes((16, 5)))
    network, feed = import_network(model, "test"), feed_of(model, {})
    assert not any(name.startswith("int8") for name in names(network))
    assert relative_error(interpret(network, [*feed.values()]), NodeByNode(model)(feed)) < 1e-6


def test_quantizing_rounds_to_even_and_saturates():
    x = np.float32([0.25, 0.75, 1.25, -0.25, -0.75, 1e30, -1e30, np.inf, -np.inf, np.nan, 0] * 3)
    model = model_of("float[33] x", "y = QuantizeLinear(x, s, z)", s=np.float32(0.5), z=np.int8(3))
    network, expected = (
        import_network(model, "test"),
        [3, 5, 5, 3, 1, 127, -128, 127, -128, -128, 3],
    )
    for (y,) in (interpret(network, [x]), compiled(network, max(TARGETS))([x])):
        assert y.tolist() == expected * 3


def test_dynamic_ranges_hold_zero_and_flat_inputs():
    model = model_of("float[n,m] x", "y, s, z = DynamicQuantizeLinear(x)")
    network, reference = import_network(model, "test"), NodeByNode(model)
    run = compiled(network, max(TARGETS), sample=[np.zeros((3, 40), np.float32)])
    noise = RANDOM.standard_normal((5, 37), np.float32)
    for x in (noise, abs(noise) + 1, -abs(noise), noise * 0, noise[:1, :1], noise * 0 + 3):
        x = np.ascontiguousarray(x)
        for outputs in (interpret(network, [x]), run([x])):
            assert relative_error(outputs, reference({"x": x})) == 0


def test_four_bit_weights_stay_packed():
    body = """
        w = DequantizeLinear<axis=0, block_size=32>(wq, s, z)
        y = MatMul(x, w)"""
    weights = {"wq": codes((250, 24), ml_dtypes.int4), "z": codes((8, 24), ml_dtypes.int4)}
    model = model_of("float[n,250] x", body, s=scales((8, 24), 0.1), **weights)
    network, feed = import_network(model, "test"), feed_of(model, {"n": 3})
    assert sum(each.nbytes for each in network.constants.values()) <= 24 * 8 * (16 + 4 + 1)
    assert relative_error(interpret(network, [*feed.values()]), NodeByNode(model)(feed)) < 1e-6
    run = compiled(network, max(TARGETS), sample=[feed_of(model, {"n": 20})["x"]])
    for rows in (1, 7, 23):
        feed = feed_of(model, {"n": rows})
        assert relative_error(run([feed["x"]]), NodeByNode(model)(feed)) < 1e-5


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_tied_table_of_bytes_is_one_constant(dtype):
    body = """
        rows = Gather(table, ids)
        x = DequantizeLinear(rows, s, z)
        q, t, u = DynamicQuantizeLinear(x)
        w = Transpose(table)
        y = MatMulInteger(q, w, u, z)"""
    table = codes((1031, 64), dtype)
    table[0, :2] = np.iinfo(dtype).min, np.iinfo(dtype).max  # so that no rounding is a tie
    model = model_of("int64[n] ids", body, table=table, s=np.float32(0.1), z=dtype(0))
    network, ids = import_network(model, "test"), np.int64([0, 1030, -1, 7])
    assert sum(each.nbytes for each in network.constants.values()) < 1.2 * table.nbytes
    assert len(OpenTasks(network, [[ids]]).tables) == 1
    np.testing.assert_array_equal(*interpret(network, [ids]), *NodeByNode(model)({"ids": ids}))


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(
    bits=st.sampled_from([2, 4, 8]),
    block=st.sampled_from([16, 32, 128]),
    level=st.sampled_from([4, 4, 0]),
    has_zeros=st.booleans(),
    dots=st.sampled_from(FORMS),
    seed=st.integers(0, 99),
)
def test_blocks_are_right_in_any_schedule(bits, block, level, has_zeros, dots, seed):
    count = -(-200 // block)
    weights = {"b": codes((21, count, block * bits // 8), np.uint8), "s": scales((21, count), 0.1)}
    weights |= {"z": codes((21, -(-count * bits // 8)), np.uint8)} if has_zeros else {}
    settings = f"K=200, N=21, bits={bits}, block_size={block}, accuracy_level={level}"
    body = f"y = ms.MatMulNBits<{settings}>(x, {', '.join(weights)})"
    model = model_of("float[4,200] x", body, **weights)
    x = feed_of(model, {})["x"]
    x[0], x[1], x[2, :block] = 0, -7, 0  # a row of -127s is the worst for 16-bit sums
    run = compiled(import_network(model, "test", dots=dots), max(TARGETS), seed)
    assert relative_error(run([x]), NodeByNode(model)({"x": x})) < 1e-5
