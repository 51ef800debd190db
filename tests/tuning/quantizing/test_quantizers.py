"""Which nodes are quantized, and that the model keeps its meaning."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

from tenset.errors import TensetError
from tenset.frontend.onnx_runtime import open_session
from tenset.tuning.quantizing.graphs import all_nodes
from tests.models_for_tests import model_of, small_cnn, with_constants


def normal(*shape, count=20):
    return list(np.random.default_rng(1).standard_normal((count, *shape), np.float32))


def operators(cost):
    model = onnx.load(cost.file)
    for output in model.graph.output:  # the checker wants a rank, which `model_of` leaves out
        output.type.tensor_type.shape.SetInParent()
    onnx.checker.check_model(model)
    return Counter(node.op_type for node in all_nodes(model.graph))


def makers_of_inputs(cost, name):
    graph = onnx.load(cost.file).graph
    makers = {result: node.op_type for node in graph.node for result in node.output}
    return [makers.get(each) for each in next(n for n in graph.node if n.name == name).input]


def test_a_cnn_stays_in_8_bits_with_a_scale_for_each_channel(quantize):
    cost = quantize(small_cnn(), examples=normal(1, 3, 20, 20))
    assert (cost.layers, operators(cost)["Relu"]) == (3, 0) and cost.outputs[0].error < 0.03
    assert set(makers_of_inputs(cost, "d")) == {"DequantizeLinear"}
    graph = onnx.load(cost.file).graph
    constants = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    assert constants["w2_quantized"].dtype == np.int8 and constants["w2_scale"].shape == (16,)
    zeros = [constants[n.input[2]] for n in graph.node if n.op_type == "QuantizeLinear"]
    assert {(each.dtype.name, each.shape) for each in zeros} == {("uint8", ())}


def test_an_old_opset_is_converted_and_a_batch_norm_is_folded(quantize):
    body = """a = Conv(x, w) b = BatchNormalization(a, g, h, h, v) c = Clip<min=0.5, max=6.0>(b)
        y = Conv(c, u)"""
    model = model_of("float[1,4,6,6] x", body, w=(8, 4, 1, 1), g=(8,), h=(8,), u=(4, 8, 3, 3))
    with_constants(model, v=np.ones(8, "f")).opset_import[0].version = 9
    cost = quantize(model, examples=normal(1, 4, 6, 6, count=1))
    found = operators(cost)  # no range could stand in for a Clip that leaves out 0
    assert (found["BatchNormalization"], found["Clip"]) == (0, 1) and cost.outputs[0].error < 0.05
    assert quantize(model, examples=normal(1, 4, 6, 6), keep_float="b").layers == 1


def test_masks_attention_and_residual_sums_stay_in_float(quantize):
    body = """e = Gather(table, ids) q = MatMul(e, wq) k = MatMul(e, wk)
        t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) m = Add(s, mask) p = Softmax(m)
        n = Tanh(e) v = MatMul(n, wv) a = MatMul(p, v) y = Add(a, n)"""
    square = dict.fromkeys(("wq", "wk", "wv"), (32, 32))
    model = model_of("int64[B,T] ids, float[B,1,T] mask", body, table=(50, 32), **square)
    examples = [
        {
            "ids": np.arange(n)[None] * n % 50,
            "mask": np.where(np.arange(n) < 5, 0, -np.inf)[None, None],
        }
        for n in range(6, 26)
    ]
    cost = quantize(model, examples=examples)
    assert cost.layers == 4 and cost.outputs[0].error < 0.03
    assert all("DequantizeLinear" not in makers_of_inputs(cost, x) for x in "smpay")


def test_a_few_large_channels_do_not_drown_the_others(quantize):
    sizes = np.float32([200, *[1] * 63])
    weight = np.random.default_rng(0).standard_normal((64, 16), np.float32) / sizes[:, None]
    model = with_constants(model_of("float[N,64] x", "y = MatMul(x, w)"), w=weight)
    cost = quantize(model, examples=[x * sizes for x in normal(30, 64)])
    assert cost.outputs[0].error < 0.15  # with one range for all channels it is about 0.9


@pytest.mark.parametrize(("kind", "limit"), [("int8", 0.04), ("int4", 0.2)])
def test_every_kind_of_gemm_and_shared_weights_keep_their_meaning(quantize, kind, limit):
    body = """a = Gemm<alpha=0.5, beta=2.0>(x, w, b) c = Gemm<transB=1>(a, w, b)
        t = Transpose(c) d = Gemm<transA=1>(t, w, row) e = Gemm(d, w, x) f = MatMul(e, w)
        y = Add(f, b)"""
    model = model_of("float[N,40] x", body, w=(40, 40), b=(40,), row=(1, 40))
    cost = quantize(model, kind, normal(16, 40), keep_float=["f"])
    assert cost.layers == 4 and 0 < cost.outputs[0].error < limit
    assert {each.name for each in cost.worst_layers} == set("acde")
    assert makers_of_inputs(cost, "f")[1] is None and operators(cost)


def test_nan_empty_and_flat_examples_do_not_spoil_the_scales(quantize):
    model, examples = model_of("float[N,8] x", "y = MatMul(x, w)", w=(8, 8)), normal(50, 8)
    examples[0][0, :2] = np.nan, np.inf
    examples[1], examples[2] = np.zeros((0, 8)), np.zeros((1, 8))
    assert quantize(model, examples=examples).outputs[0].error < 0.04
    assert quantize(model, examples=np.zeros((2, 8))).outputs[0].error == 0


BRANCHES = """y = If<
    then_branch = a () => (float[] p) { p = Gemm<transB=1>(x, w) },
    else_branch = b () => (float[] q) { q = MatMul(x, w) }>(c)"""


def test_int4_goes_into_branches_and_takes_only_large_tables(quantize):
    body = f"e = Gather(words, ids) f = Gather(places, ids) x = Add(e, f) {BRANCHES}"
    model = model_of("int64[T] ids, bool c", body, words=(300, 64), places=(8, 64), w=(64, 64))
    examples = [{"ids": np.arange(8), "c": np.array(side)} for side in (True, False)]
    cost = quantize(model, "int4", examples)
    found = operators(cost)
    assert (found["MatMulNBits"], found["GatherBlockQuantized"], found["Gather"]) == (2, 1, 1)
    assert 0.01 < cost.outputs[0].error < 0.15
    node = next(n for n in all_nodes(onnx.load(cost.file).graph) if n.op_type == "MatMulNBits")
    assert {("accuracy_level", 4), ("block_size", 32)} < {(x.name, x.i) for x in node.attribute}


def test_half_precision_and_functions_are_taken(quantize):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18, "own" : 1]>
        g (float16[2,32] x) => (float16[2,32] y) { a = own.Dense(x, w) y = own.Dense(a, w) }
        <domain: "own", opset_import: ["" : 18]> Dense (p, q) => (r) { r = MatMul(p, q) }""")
    with_constants(model, w=np.float16(normal(32, count=32)))
    for kind, limit in (("int8", 0.06), ("int4", 0.2)):
        cost = quantize(model, kind, normal(2, 32))
        assert cost.layers == 2 and 0 < cost.outputs[0].error < limit
        assert open_session(Path(cost.file), 1).get_outputs()[0].type == "tensor(float16)"


def test_names_patterns_and_results_keep_nodes_in_float(quantize):
    model, examples = small_cnn(), normal(1, 3, 20, 20, count=2)
    model.graph.node[0].name, model.graph.node[2].name = "/stem/Conv[0]", "/block/Conv"
    for kept, left in (("/stem/Conv[0]", {"/block/Conv", "y"}), ("*Conv*", {"y"})):
        cost = quantize(model, examples=examples, keep_float=kept)
        assert {each.name for each in cost.worst_layers} == left
        assert makers_of_inputs(cost, "/stem/Conv[0]") == [None] * 3
    assert quantize(model, examples=examples, keep_float=["a", "y"]).layers == 1
    with pytest.raises(TensetError, match=r"has no node '/blok/Conv'; .* such as '/block/Conv'"):
        quantize(model, examples=examples, keep_float="/blok/Conv")


@pytest.mark.parametrize(
    ("inputs", "body", "shape", "flags", "message"),
    [
        (
            "float[1,2,4,4] x",
            "y = Conv(x, w)",
            (2, 2, 1, 1),
            {"kind": "int4"},
            "use --quantize int8",
        ),
        ("float[2] x", "y = Add(x, w)", (2,), {}, "no convolution or dense .* leave out"),
        ("float[1,2] x, bool c", BRANCHES, (2, 2), {}, "outside its branches .* --quantize int4"),
        ("float[2] x", "y = MatMul(x, w)", (2, 2), {"keep_float": "*"}, "keep fewer"),
        ("float[2] x", "y = MatMul(x, w)", (2, 2), {"kind": "int3"}, "one of int8, int4"),
        ("float[2] x", "y = MatMul(x, w)", (2, 2), {"kind": None, "keep_float": "y"}, "add --q"),
    ],
)
def test_what_cannot_be_quantized_is_refused(quantize, folder, inputs, body, shape, flags, message):
    with pytest.raises(TensetError, match=message):
        quantize(model_of(inputs, body, w=shape), **flags)
    assert not list(folder.iterdir())
