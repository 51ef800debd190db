"""Each operator against ONNX's own test cases, and against ONNX Runtime on random settings."""

import re

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.node_cases import cases, verdict
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.frontend.translate import TRANSLATORS

seeded = settings(derandomize=True, deadline=None, max_examples=120, database=None)
DOCUMENTED_REFUSALS = r"uses opset|not a tensor|(float[468]\w+|int[24]|string), and"


def test_the_standards_node_cases_pass():
    passed = set()
    for case in cases():
        if "_expanded" in case.name:
            continue
        operators = {node.op_type for node in case.model.graph.node}
        kind, details = verdict(case, compiles=False)
        assert kind != "wrong", f"{case.name}: {details}"
        if kind == "right":
            passed |= operators
        elif kind.startswith("refused") and operators <= set(TRANSLATORS):
            assert re.search(DOCUMENTED_REFUSALS, details), case.name
    standard = {name for name in TRANSLATORS if onnx.defs.has(name)}
    assert len(passed & standard) > 0.85 * len(standard)


@st.composite
def windows(draw):
    rank = draw(st.integers(1, 3))

    def each(low, high):
        return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    kernel = each(1, 4)
    pads = [
        min(pad, size - 1) for pad, size in zip(each(0, 3) + each(0, 3), kernel * 2, strict=True)
    ]
    attributes = {"kernel_shape": kernel, "strides": each(1, 4), "dilations": each(1, 2)}
    if mode := draw(st.sampled_from(["", "", "", "SAME_UPPER", "SAME_LOWER", "VALID"])):
        attributes |= {"auto_pad": f'"{mode}"', "dilations": [1] * rank}
        # With longer strides ONNX Runtime pads by a negative amount, which the standard does not.
        attributes["strides"] = list(map(min, attributes["strides"], kernel))
    else:
        attributes["pads"] = pads
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, attributes["dilations"], strict=True)]
    return [span + extra for span, extra in zip(spans, each(0, 4), strict=True)], attributes


def one_node(operator, shape, attributes, inputs="x"):
    listed = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    return f"(float{list(shape)} x) => (float[] y) {{ y = {operator}<{listed}>({inputs}) }}"


@seeded
@given(window=windows(), sizes=st.tuples(*[st.integers(1, 3)] * 4))
def test_convolutions(parse_onnx, import_checked, window, sizes):
    (space, attributes), (batch, groups, depth, filters) = window, sizes
    text = one_node(
        "Conv", [batch, groups * depth, *space], attributes | {"group": groups}, "x, w, b"
    )
    import_checked(
        parse_onnx(
            text, w=(groups * filters, depth, *attributes["kernel_shape"]), b=(groups * filters,)
        )
    )


@seeded
@given(window=windows(), sizes=st.tuples(*[st.integers(1, 3)] * 4), extra=st.integers(0, 3))
def test_transposed_convolutions(parse_onnx, import_checked, window, sizes, extra):
    (space, attributes), (batch, groups, depth, filters) = window, sizes
    attributes |= {"group": groups, "output_padding": [extra % s for s in attributes["strides"]]}
    text = one_node("ConvTranspose", [batch, groups * depth, *space], attributes, "x, w, b")
    import_checked(
        parse_onnx(
            text, w=(groups * depth, filters, *attributes["kernel_shape"]), b=(groups * filters,)
        )
    )


@seeded
@given(window=windows(), ceil_mode=st.integers(0, 1), include=st.sampled_from([None, 0, 1]))
def test_pools(parse_onnx, import_checked, window, ceil_mode, include):
    space, attributes = window
    attributes |= {"ceil_mode": ceil_mode if "pads" in attributes else 0}
    if include is not None:
        attributes["count_include_pad"] = include
    operator = "MaxPool" if include is None else "AveragePool"
    import_checked(parse_onnx(one_node(operator, [2, 3, *space], attributes), 19))


@seeded
@given(
    mode=st.sampled_from(["nearest", "linear", "cubic"]),
    coordinates=st.sampled_from(
        ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    ),
    rounding=st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    sizes=st.tuples(*[st.integers(1, 14)] * 4),
)
def test_resizes(parse_onnx, import_checked, mode, coordinates, rounding, sizes):
    attributes = {
        "mode": f'"{mode}"',
        "coordinate_transformation_mode": f'"{coordinates}"',
        "nearest_mode": f'"{rounding}"',
    }
    import_checked(
        parse_onnx(
            one_node("Resize", [1, 2, *sizes[:2]], attributes, 'x, "", "", s'),
            s=np.array([1, 2, *sizes[2:]]),
        )
    )


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (11, "y = Softmax<axis = 1>(x)"),
        (9, "y = Slice<starts = [1, -3], ends = [9, -1], axes = [0, 2]>(x)"),
        (9, "y = Pad<pads = [0, 1, -1, 0, 0, 2], value = 2.5>(x)"),
        (9, "y = Clip<min = -0.5>(x)"),
        (7, "y = Upsample<scales = [1.0, 2.0, 1.5]>(x)"),
        (7, "a, y = Split<axis = 1, split = [1, 2]>(x)"),
        (11, "a = Unsqueeze<axes = [-1, 0]>(x) b = ReduceSum<axes = [2]>(a) y = Squeeze(b)"),
        (9, "y, i = TopK<k = 2, axis = 1>(x)"),
    ],
)
def test_old_opsets(parse_onnx, import_checked, opset, body):
    import_checked(parse_onnx(f"(float[2, 3, 4] x) => (float[] y) {{ {body} }}", opset))


@pytest.mark.parametrize(
    ("operator", "gates", "extra"),
    [("RNN", 1, ""), ("GRU", 3, ""), ("GRU", 3, ", linear_before_reset = 1"), ("LSTM", 4, "")],
)
def test_recurrent_layers(parse_onnx, import_checked, operator, gates, extra):
    import_checked(
        parse_onnx(
            f"""(float[4, 2, 3] x, float[2, 2, 5] h) => (float[] y, float[] last) {{
            y, last = {operator}<hidden_size = 5, direction = "bidirectional"{extra}>(
                x, w, r, b, "", h) }}""",
            w=(2, 5 * gates, 3),
            r=(2, 5 * gates, 5),
            b=(2, 10 * gates),
        )
    )


def test_integer_division_cannot_trap(parse_onnx):
    text = "(int32[4] a, int32[4] b) => (int32[4] q, int32[4] r) { q = Div(a, b) r = Mod(a, b) }"
    network = import_network(parse_onnx(text), "m.onnx")
    a, b = np.array([7, -(2**31), -7, 7], "int32"), np.array([0, -1, 2, -1], "int32")
    assert [x.tolist() for x in interpret(network, [a, b])] == [[0, -(2**31), -3, -7], [0, 0, 1, 0]]


def test_a_floored_quotient_is_exact(parse_onnx, import_checked):
    model = parse_onnx(
        "(float[99] x) => (float[] y) { q = Div(x, d) y = Floor(q) }", d=np.float32(41)
    )
    import_checked(model, x=np.arange(99, dtype="float32") * 41)
