"""Ports, folding, functions, and what is refused."""

import numpy as np
import pytest

from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.runtime.ports import Port

OPEN = "(float[batch, length] x, int64[batch, length] mask) => (float[] y) { y = Relu(x) }"
LOOKUP = "(int64[3] ids) => (float[] y) { y = Gather(table, ids) }"


@pytest.mark.parametrize(
    ("text", "shapes", "batch_size", "expected"),
    [
        (OPEN, {"x": (2, 7)}, None, [(2, 7), (2, 7)]),
        (OPEN, {"x": (2, 7), "mask": (2, 9)}, None, [(2, 7), (2, 9)]),
        ("(float[?, 3] x, float[n] z) => (float[] y) { y = Relu(x) }", {}, 4, [(4, 3), (4,)]),
        ("(float[] x) => (float[] y) { y = Relu(x) }", {"": (5,)}, None, [(5,)]),
        ("(float x) => (float[] y) { y = Relu(x) }", {}, 1, [()]),
    ],
)
def test_open_dimensions_are_fixed(parse_onnx, text, shapes, batch_size, expected):
    network = import_network(parse_onnx(text), "m.onnx", shapes, batch_size)
    assert [port.shape for port in network.inputs] == expected
    assert network.outputs == (Port("y", expected[0], "float32"),)


@pytest.mark.parametrize(
    ("text", "shapes", "batch_size", "message"),
    [
        ("(float[] x) => (float[] y) { y = Relu(x) }", {}, None, "'x'.*--input-shape"),
        (OPEN, {"": (1, 2)}, None, "has 2 inputs"),
        (OPEN, {"z": (1, 2)}, None, "has no input 'z'"),
        (OPEN, {"x": (1,)}, None, r"\[1\] does not fit"),
        (OPEN, {"x": (1 << 16, 1 << 16)}, None, "at most 2,147,483,647 elements"),
        (LOOKUP, {}, 8, "fixed at 3, not 8"),
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", {}, None, "'x' is string"),
    ],
)
def test_bad_inputs_are_named(parse_onnx, text, shapes, batch_size, message):
    with pytest.raises(TensetError, match=f"^m.onnx: .*{message}"):
        import_network(parse_onnx(text, table=(5, 2)), "m.onnx", shapes, batch_size)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "a = ai.onnx.ml.Binarizer(x) b = Relu(a) y = local.Mine(b)",
            "cannot import ai.onnx.ml.Binarizer, local.Mine;",
        ),
        (
            "i = NonZero(x) s = ReduceSum(i, rows) y = Reshape(x, s)",
            "Reshape .*takes its sizes from",
        ),
        ("q = QuantizeLinear(x, w) y = DequantizeLinear(q, w)", "does not fit"),
        ("h = Cast<to = 22>(x) y = Cast<to = 1>(h)", "Cast at 'h' uses int4"),
        ("y = MatMul(x, w)", r"\[2, 2\] cannot be multiplied by float32 \[3, 3\]"),
        ("y = Add(x, w)", "do not broadcast"),
        ("i = Constant<value_ints = [2]>() y = Gather(x, i)", "index 2 is outside"),
        ("y = Add(x, nowhere)", "nothing computes 'nowhere'"),
        ("a = Relu(y) y = Relu(a)", "nothing computes"),
    ],
)
def test_bad_models_are_refused_in_one_line(parse_onnx, body, message):
    model = parse_onnx(f"(float[2, 2] x) => (float[] y) {{ {body} }}", w=(3, 3), rows=[0])
    with pytest.raises(TensetError, match=f"^m.onnx: .*{message}") as caught:
        import_network(model, "m.onnx")
    assert "\n" not in str(caught.value)


def test_each_output_has_a_node_of_its_own(parse_onnx, import_checked):
    network = import_checked(
        parse_onnx(
            """(float[2, 3] x, float[3] w)
            => (float[] a, float[] b, float[] c, float[] w, int64[] s) {
            a = Identity(x) b = Add(x, w) c = Flatten<axis = 0>(b) s = Shape(x) }""",
            w=(3,),
        )
    )
    assert [port.name for port in network.inputs] == ["x"]
    assert sorted(node.buffers[-1] for node in network.nodes) == ["a", "b", "c", "s", "w"]


def test_branches_on_shapes_fold_and_functions_inline(parse_onnx, import_checked):
    network = import_checked(
        parse_onnx(
            """(float[2, 3] x) => (float[] y) {
            n = Size(x) big = Greater(n, four)
            y = If(big) <then_branch = a () => (float[] p) { p = local.Leak<slope = 0.3>(x) },
                         else_branch = b () => (float[] q) { q = Neg(x) }> }
        <domain: "local", opset_import: ["": 18]>
        Leak <slope> (v) => (r) { t = LeakyRelu<alpha: float = @slope>(v) r = Tanh(t) }""",
            four=np.int64(4),
        )
    )
    assert len(network.nodes) == 1


def test_nodes_may_be_in_any_order_and_unused_ones_are_ignored(parse_onnx, import_checked):
    network = import_checked(
        parse_onnx("(float[2, 2] x) => (float[] y) { y = Neg(a) unused = Det(x) a = Exp(x) }")
    )
    assert len(network.nodes) == 1


def test_an_empty_cache_is_dropped(parse_onnx, import_checked):
    import_checked(
        parse_onnx(
            "(float[2, 0] past, float[2, 3] x) => (float[] y) { y = Concat<axis = 1>(past, x) }"
        )
    )


@pytest.mark.parametrize("bad", [5, -6, 2**32])
def test_an_index_out_of_range_ends_the_run(parse_onnx, import_checked, bad):
    network = import_checked(parse_onnx(LOOKUP, table=(5, 2)), ids=np.array([-5, 4, -1]))
    assert network.index_limits == {"ids": 5}
    with pytest.raises(TensetError, match="input 'ids' is out of range; it must be from -5 to 4"):
        interpret(network, [np.array([0, bad, 0])])
