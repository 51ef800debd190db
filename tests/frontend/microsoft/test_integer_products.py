"""Signed weights have 7 bits here, as ONNX Runtime's sums of larger ones saturate on some CPUs."""

import numpy as np
import pytest

from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.network import Append, all_actions
from tests.one_node import model_of

SIZES = [{"b": 0, "s": 3}, {"b": 1, "s": 1}, {"b": 3, "s": 5}]
BYTES, FLOATS, ROWS = "uint8[b,s,7] x", "float[b,s,7] x", "uint8[b,7] x"


def weights(dtype, *shape):
    low, high = (-64, 64) if dtype == "int8" else (0, 256)
    return np.random.default_rng(len(shape)).integers(low, high, shape, dtype)


def scales(*shape):
    return np.random.default_rng(0).uniform(0.002, 0.006, shape).astype(np.float32)


def model_for(inputs, body, dtype="int8", **constants):
    usual = {
        "w": weights(dtype, 7, 12),
        "sw": scales(12),
        "zw": weights(dtype, 12),
        "one_sw": np.float32(0.004),
        "one_zw": np.array(3 if dtype == "int8" else 131, dtype),
        "sx": np.float32(0.0313),
        "zx": np.uint8(120),
        "sy": np.float32(0.0477),
        "zy": np.uint8(99),
        "c": (12,),
        "steps": np.arange(-6000, 6000, 1000, np.int32),
    }
    return model_of(inputs, body, **usual | constants)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("inputs", "node"),
    [
        (BYTES, "MatMulIntegerToFloat(x, w, sx, sw, zx, zw, c)"),
        (BYTES, "MatMulIntegerToFloat(x, w, sx, one_sw)"),
        (BYTES, "MatMulIntegerToFloat(x, w, sw, sx, zx)"),
        (f"{BYTES}, float[b,s,1] rows", "MatMulIntegerToFloat(x, w, rows, sw, zx, one_zw)"),
        (f"{BYTES}, uint8[b,7,s] z", "MatMulIntegerToFloat(x, z, sx, sy, zx, zy)"),
        (FLOATS, "DynamicQuantizeMatMul(x, w, sw, zw, c)"),
        (FLOATS, "DynamicQuantizeMatMul(x, w, one_sw)"),
        (ROWS, "QGemm(x, sx, zx, w, sw, zw, steps, sy, zy)"),
        (ROWS, "QGemm<alpha=0.6>(x, sx, zx, w, one_sw, one_zw, steps)"),
        (ROWS, 'QGemm(x, sx, zx, w, one_sw, one_zw, "", sy, zy)'),
    ],
)
def test_a_product_gives_the_references_result(assert_same_steps, inputs, node, dtype):
    assert_same_steps(model_for(inputs, f"y = ms.{node}", dtype), *SIZES)


@pytest.mark.parametrize("bias", [(), (1, 12), (5, 1), (5, 12)])
def test_a_signed_gemm_transposes_and_broadcasts_its_bias(assert_same_steps, bias):
    model = model_for(
        "int8[7,5] x",
        "y = ms.QGemm<transA=1, transB=1, alpha=1.5>(x, sx, zx, w, sw, zw, steps, sy, zx)",
        w=weights("int8", 12, 7),
        zx=np.int8(-5),
        steps=np.random.default_rng(0).integers(-9000, 9000, bias, np.int32),
    )
    assert_same_steps(model, {})


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_attention_quantizes_only_its_projections(assert_same_steps, dtype):
    body = "y = ms.QAttention<num_heads=2>(x, w, c, sx, sw, m, zx, zw)"
    masks = [{"b": 1, "s": 1, "m": [1]}, {"b": 2, "s": 5, "m": [5, 2]}]
    assert_same_steps(model_for(f"{BYTES}, int32[b] m", body, dtype), *masks)


def test_attentions_cache_grows_in_place(assert_same_steps):
    model = model_for(
        f"{BYTES}, int32[b,t] m, float[2,b,2,p,2] past",
        'y, present = ms.QAttention<num_heads=2, unidirectional=1>(x, w, c, sx, one_sw, m, zx, "",'
        "past)",
    )
    network = assert_same_steps(
        model, {"b": 1, "s": 1, "p": 0, "t": 1}, {"b": 2, "s": 3, "p": 2, "t": 5}
    )
    assert any(isinstance(action, Append) for action in all_actions(network.actions))


def lstm(direction, each, dtype="int8", inputs="", arguments='"", "", "", "", ""'):
    count = 2 if direction == "bidirectional" else 1
    return model_of(
        f"float[s,b,7] x{inputs}",
        f'y, h, c = ms.DynamicQuantizeLSTM<hidden_size=5, direction="{direction}">'
        f"(x, w, r, {arguments}, sw, zero, sr, zero)",
        w=weights(dtype, count, 7, 20),
        r=weights(dtype, count, 5, 20),
        sw=scales(count, *each),
        sr=scales(count, *each) * 2,
        zero=np.full((count, *each), 0 if dtype == "int8" else 128, dtype),
        bias=(count, 40),
        peepholes=(count, 15),
    )


@pytest.mark.parametrize(
    ("direction", "each", "dtype"),
    [("forward", (), "uint8"), ("reverse", (20,), "int8"), ("bidirectional", (20,), "uint8")],
)
def test_an_lstm_quantizes_its_input_and_each_state(assert_same_steps, direction, each, dtype):
    assert_same_steps(lstm(direction, each, dtype), {"s": 11, "b": 1}, {"s": 3, "b": 2})


def test_an_lstm_takes_all_its_other_inputs(assert_same_steps):
    inputs = ", int32[b] n, float[2,b,5] h0, float[2,b,5] c0"
    model = lstm("bidirectional", (), "int8", inputs, "bias, n, h0, c0, peepholes")
    runs = [{"s": 4, "b": 1, "n": [4]}, {"s": 4, "b": 1, "n": [2]}, {"s": 3, "b": 2, "n": [3, 3]}]
    assert_same_steps(model, *runs, {"s": 7, "b": 4, "n": [2, 6, 0, 4]})


def test_an_lstm_with_too_few_scales_is_refused():
    with pytest.raises(TensetError, match=r"\[1, 5\] does not fit its input `W`"):
        import_network(lstm("forward", (5,)), "test")
