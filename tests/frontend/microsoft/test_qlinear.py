import numpy as np
import pytest

from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tests.one_node import model_of

SIZES = [{"b": 0, "s": 3}, {"b": 1, "s": 1}, {"b": 2, "s": 7}]
X, IMAGE = "T[b,s,16] x", "T[b,4,s,4] x"
IN, OUT, POOLED = "x, sx, zx", "sy, zy", "sp, zx"
CASES = [
    (f"{X}, T[b,1,16] z", f"QLinearAdd({IN}, z, sz, zz, {OUT})"),
    (X, f"QLinearAdd(row, sz, zz, {IN}, sy)"),
    (f"{X}, T[s,16] z", f"QLinearMul({IN}, z, sz, zz, {OUT})"),
    (X, f"QLinearMul({IN}, zz, sp, zy, {OUT})"),
    (X, f"QLinearSigmoid({IN}, share, lowest)"),
    (X, 'QLinearSigmoid(x, sx, "", sz, "")'),
    (X, f"QLinearLeakyRelu<alpha=0.3>({IN}, {OUT})"),
    (X, f"QLinearLeakyRelu({IN}, {OUT})"),
    (f"{X}, T[b,2,16] z", f"QLinearConcat<axis=-2>({OUT}, {IN}, z, {OUT}, x, sz, zz)"),
    (f"bool[s,1] c, {X}", f"QLinearWhere(c, {IN}, row, {OUT}, {OUT})"),
    (IMAGE, f"QLinearGlobalAveragePool({IN}, {POOLED})"),
    (IMAGE, f"QLinearGlobalAveragePool<channels_last=1>({IN}, {POOLED})"),
    (X, "DequantizeLinear<axis=2>(x, scales, row)"),
    (X, "DequantizeLinear(x, sx)"),
    ("float[b,s,16] x", "QuantizeLinear<axis=-1>(x, scales, row)"),
]
ON_PIXELS = [
    (X, f"QLinearSoftmax<opset=13>({IN}, share, lowest)"),
    (X, f"QLinearSoftmax<opset=11, axis=1>({IN}, share, lowest)"),
    (X, f"QLinearSoftmax<opset=11>({IN}, share, lowest)"),
    (X, f"QLinearSoftmax<opset=13, axis=2>({IN}, uneven, lowest)"),
    (X, f"QLinearAveragePool<kernel_shape=[3], strides=[2]>({IN}, {POOLED})"),
    (IMAGE, f"QLinearAveragePool<kernel_shape=[3,2], pads=[1,0,1,1]>({IN}, {POOLED})"),
    (
        IMAGE,
        "QLinearAveragePool<kernel_shape=[2,3], pads=[0,1,0,1], count_include_pad=1,"
        f"channels_last=1>({IN}, {POOLED})",
    ),
    (IMAGE, f"QLinearAveragePool<kernel_shape=[1,3], strides=[1,2], ceil_mode=1>({IN}, {POOLED})"),
    (
        IMAGE,
        "QLinearAveragePool<kernel_shape=[1,3], strides=[1,2], ceil_mode=1, count_include_pad=1>"
        f"({IN}, {POOLED})",
    ),
    (IMAGE, f'QLinearAveragePool<kernel_shape=[3,3], auto_pad="SAME_UPPER">({IN}, {POOLED})'),
    (IMAGE, "NhwcMaxPool<kernel_shape=[2,3], pads=[0,1,0,1], strides=[2,1]>(x)"),
    (IMAGE, f"QLinearConv<pads=[1,0,1,0], group=2>({IN}, w, sw, zw, {OUT}, bias)"),
    (IMAGE, f"QLinearConv<pads=[0,1,0,1], group=2, channels_last=1>({IN}, w, sw, zw, {OUT})"),
]


def model_for(inputs, body, dtype="uint8"):
    generator, lowest = np.random.default_rng(0), np.iinfo(dtype).min
    scales = {"sx": 0.0313, "sz": 0.0171, "sy": 0.0477, "sp": 0.0219, "share": 1 / 256}
    zeros = {"zx": 120, "zz": 141, "zy": 99, "lowest": 0}
    return model_of(
        inputs.replace("T[", f"{dtype}["),
        body,
        **{name: np.float32(scale) for name, scale in scales.items()},
        **{name: np.array(lowest + zero, dtype) for name, zero in zeros.items()},
        uneven=np.float32(0.0021),
        scales=generator.uniform(0.01, 0.03, 16).astype(np.float32),
        row=generator.integers(0, 256, 16, np.uint8).view(dtype),
        w=generator.integers(-64, 64, (6, 2, 3, 3), np.int8),
        sw=generator.uniform(0.002, 0.005, 6).astype(np.float32),
        zw=np.zeros(6, np.int8),
        bias=generator.integers(-9000, 9000, 6, np.int32),
    )


@pytest.mark.parametrize(("inputs", "node"), CASES + ON_PIXELS)
def test_an_operator_gives_the_references_integers(assert_same_steps, inputs, node):
    dtype = ("uint8", "int8")[(CASES + ON_PIXELS).index((inputs, node)) % 2]  # in turns
    assert_same_steps(
        model_for(inputs, f"y = ms.{node}", dtype), *SIZES[(inputs, node) in ON_PIXELS :]
    )


def test_a_mean_is_that_of_the_floats(assert_same_steps):
    """ONNX Runtime defines it, and has no kernel for it."""
    model = model_for(X, f"y = ms.QLinearReduceMean<axes=[-1], keepdims=0>({IN}, {POOLED})")
    twin = f"""f = DequantizeLinear({IN}) last = Constant<value_ints=[-1]>()
        m = ReduceMean<keepdims=0>(f, last)
        y = QuantizeLinear(m, {POOLED})"""
    assert_same_steps(model, *SIZES, twin=model_for(X, twin))


@pytest.mark.parametrize(
    ("inputs", "node", "message"),
    [
        ("float[2] x", f"QLinearSigmoid({IN}, {OUT})", "input 1 is float32, not int8 or uint8"),
        (X, f"QLinearSigmoid(x, scales, zx, {OUT})", r"input 2 is \[16\], not one number"),
        (X, f"QLinearConcat<axis=0>({OUT}, {IN}, x)", "needs a scale and a zero point"),
        ("T[2,3] x", f"QLinearGlobalAveragePool({IN}, {OUT})", "no batch of images"),
    ],
)
def test_an_invalid_node_is_refused(inputs, node, message):
    with pytest.raises(TensetError, match=message):
        import_network(model_for(inputs, f"y = ms.{node}"), "test")
