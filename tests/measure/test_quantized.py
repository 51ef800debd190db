"""The rule for quantized files lets roundings flip, and catches a wrong scale or zero point."""

import copy
import json
from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

from tenset.backend.kernel import compile_kernel
from tenset.backend.targets import dots_of, host_target
from tenset.errors import TensetError
from tenset.frontend.fingerprint import constants_digest
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.frontend.source import ModelSource
from tenset.measure.check import Check, worst_of
from tenset.measure.jit import run_in_process
from tenset.measure.mismatch import check_import, check_outputs, quantized_library
from tenset.measure.quantized import within_flips
from tenset.measure.reference import Reference, relative_error
from tenset.program.evaluate import FUNCTIONS
from tenset.runtime.manifest import Manifest
from tenset.tuning.imported import Imported, tasks_of

WIDTH, LAYERS = 64, 3
# One layer, from `i` to `o`. A # is its number.
STATIC = """q# = QuantizeLinear(i, step#, zero#) d# = DequantizeLinear(q#, step#, zero#)
    v# = DequantizeLinear(w#, scale#, offset#) o = MatMul(d#, v#)"""
OPERATORS = """q# = QuantizeLinear(i, step#, zero#)
    m# = QLinearMatMul(q#, step#, zero#, w#, scale#, offset#, step#, zero#)
    o = DequantizeLinear(m#, step#, zero#)"""
DYNAMIC = """q#, s#, z# = DynamicQuantizeLinear(i) m# = MatMulInteger(q#, w#, z#, offset#)
    f# = Cast<to=1>(m#) t# = Mul(s#, scale#) o = Mul(f#, t#)"""
FOUR_BITS = """o = com.microsoft.MatMulNBits<K=64, N=64, bits=4, block_size=32, accuracy_level=4>(
    i, nibbles#, scales#, offsets#)"""
KINDS = {"static": STATIC, "operators": OPERATORS, "dynamic": DYNAMIC, "4-bit": FOUR_BITS}
FAULTS = [
    *((kind, name) for kind in ("static", "operators") for name in ("step", "zero")),
    *((kind, name) for kind in ("static", "operators", "dynamic") for name in ("scale", "offset")),
    ("4-bit", "scales"),
    ("4-bit", "offsets"),
]
X = np.random.default_rng(1).standard_normal((48, WIDTH), np.float32)


def layers(layer, first="x", last="y"):
    names = [first, *(f"h{number}" for number in range(1, LAYERS)), last]
    return " ".join(
        layer.replace("#", str(number))
        .replace("(i", f"({names[number]}")
        .replace(" i,", f" {names[number]},")
        .replace("o = ", f"{names[number + 1]} = ")
        for number in range(LAYERS)
    )


def model_of(body, rows="n", output="float[] y", largest=127):
    """Without VNNI, ONNX Runtime's sums saturate for weights of over 7 bits."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]> '
        f"g (float[{rows}, {WIDTH}] x) => ({output}) {{ {body} }}"
    )
    generator = np.random.default_rng(0)
    for number in range(LAYERS):
        constants = {
            "step": np.float32(0.03),
            "zero": np.uint8(125),
            "w": generator.integers(-largest, largest + 1, (WIDTH, WIDTH), np.int8),
            "scale": np.float32(127 / largest / 590),
            "offset": np.int8(0),
            "nibbles": generator.integers(0, 256, (WIDTH, 2, 16), np.uint8),
            "scales": generator.uniform(0.02, 0.03, (WIDTH, 2)).astype(np.float32),
            "offsets": np.full((WIDTH, 1), 0x77, np.uint8),
        }
        model.graph.initializer.extend(
            numpy_helper.from_array(np.asarray(value), f"{name}{number}")
            for name, value in constants.items()
            if f"{name}{number}" in body
        )
    return model


def changed(model, name):
    """A scale by 2%, or a zero point by 1."""
    model = copy.deepcopy(model)
    tensor = next(each for each in model.graph.initializer if each.name == name)
    value = numpy_helper.to_array(tensor)
    value = value * np.float32(1.02) if value.dtype.kind == "f" else value + value.dtype.type(1)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(value), name))
    return model


def check_of(model, x=X):
    check = Check(ModelSource("m", lambda: model), 1, print)
    check.use({"x": x})
    return check


def checked(model, x=X):
    return check_import(check_of(model, x), import_network(model, "m"))


@pytest.fixture
def flips(monkeypatch):
    """The import rounds as if its floats were off in their last bits, so that some surely flip."""
    nearest = FUNCTIONS["nearest"]
    monkeypatch.setitem(FUNCTIONS, "nearest", lambda x: nearest(x + np.float32(1.5e-3)))


@pytest.fixture
def misread(monkeypatch):
    """The importer gets one constant wrong."""

    def run(model, name, x=X):
        def wrongly(model, *rest):
            return import_network(changed(model, name), *rest)

        monkeypatch.setattr("tenset.measure.single_nodes.import_network", wrongly)
        return check_import(check_of(model, x), wrongly(model, "m"))

    return run


@pytest.mark.parametrize("kind", ["static", "operators", "dynamic"])
def test_flips_pass_and_the_result_says_what_was_compared(kind, flips):
    model = model_of(layers(KINDS[kind]))
    assert (
        relative_error(interpret(import_network(model, "m"), [X]), check_of(model).expected) > 1e-3
    )
    found = checked(model)
    assert not found.fails and found.error < 1e-5 and " flipped" in found.excuse.split(". ")[1]
    assert found.reference == "exact arithmetic with the same flips"


def test_flips_inside_a_node_pass(flips):
    found = checked(model_of(layers(FOUR_BITS)))
    assert not found.fails and found.reference == "exact arithmetic with the same flips"


@pytest.mark.parametrize(
    ("kind", "name", "layer"), [(*fault, at % LAYERS) for at, fault in enumerate(FAULTS)]
)
def test_a_wrong_scale_or_zero_point_is_caught_among_flips(kind, name, layer, flips, misread):
    with pytest.raises(
        TensetError, match=rf"first node that differs is '(\w{layer}|h{layer + 1}|q{layer + 1}|y)'"
    ):
        misread(model_of(layers(KINDS[kind])), f"{name}{layer}")


def test_a_loop_that_quantizes_is_held_to_its_own_flips(flips, misread):
    turn = DYNAMIC.replace("#", "0")
    model = model_of(
        f"""n = Constant<value_int=3>() y = Loop(n, "", x)
        <body = g (int64 t, bool go, float[n, 64] i) => (bool on, float[n, 64] o) {{
            on = Identity(go) {turn} }}>"""
    )
    assert "same flips" in checked(model).reference
    with pytest.raises(TensetError, match=r"differs is 'y' \(Loop\)"):
        misread(model, "scale0")


def test_the_branch_that_is_taken_is_followed(flips, misread):
    model = model_of(
        f"""top = ReduceMax<keepdims=0>(x) is = Greater(top, step0)
        y = If(is) <then_branch = a () => (float[] y) {{ {layers(DYNAMIC)} }},
                    else_branch = b () => (float[] y) {{ {layers(STATIC)} }}>"""
    )
    for x in (X, -abs(X)):
        assert "same flips" in checked(model, x).reference
    with pytest.raises(TensetError, match="first node that differs is 'q1'"):
        misread(model, "zero1", -abs(X))


@pytest.mark.parametrize(
    ("tail", "output"),
    [
        ("y = QuantizeLinear(e, step0, zero0)", "uint8[] y"),
        ("y = ArgMax<axis=0>(e) r = Round(e)", "int64[] y, float[] r"),
        ("r = RandomNormalLike(e) y = Add(e, r)", "float[] y"),
        ("big = Exp(e) huge = Pow(big, three) s = Sin(huge) y = MatMul(s, v0)", "float[] y"),
    ],
)
def test_outputs_may_be_integers_or_random_or_unstable(tail, output, flips, misread):
    body = f"three = Constant<value_float=3.0>() {layers(STATIC, last='e')} {tail}"
    model = model_of(body, output=output)
    assert "same flips" in checked(model).reference
    with pytest.raises(TensetError, match="first node that differs"):
        misread(model, "scale2")


def test_outputs_alone_are_held_to_what_flips_can_do(flips):
    model = model_of(layers(DYNAMIC))
    check = check_of(model)
    found = within_flips(check, interpret(import_network(model, "m"), [X]), ["y"])
    assert not found.fails and found.error > 1e-3 and "only to 3 times" in found.excuse
    network, wrong = (import_network(each, "m") for each in (model, changed(model, "scale1")))
    with pytest.raises(TensetError, match="a server's library at x=48,64 differs"):
        check_outputs(check, network, interpret(wrong, [X]), "a server's library")


def test_sizes_that_are_checked_in_a_hurry_are_owned_up_to(flips):
    model = model_of(layers(DYNAMIC), largest=63)
    check, network = check_of(model), import_network(model, "m")
    first = check_import(check, network)
    check.use({"x": X[:40]})
    check.is_hurried, (y,) = True, interpret(network, [X[:40]])
    found = worst_of([first, check_outputs(check, network, [y], "it")])
    assert found.error == first.error and "To save time" in found.excuse
    with pytest.raises(TensetError, match="differs"):
        check_outputs(check, network, [y * 1.2], "it")


def test_compiled_kernels_may_flip_and_may_not_have_a_wrong_scale(flips):
    """Only NumPy's roundings are shifted, so each kernel's differ from them."""
    model, target = model_of(layers(OPERATORS), rows=len(X)), host_target()
    right, wrong = (
        import_network(each, "m", dots=dots_of(target))
        for each in (model, changed(model, "scale1"))
    )
    check, kernels = check_of(model), {}
    check.expected = [-check.expected[0]]  # as far off as where it saturates

    def judged(network):
        imported = Imported(network, tasks_of(network), check)
        for task in imported.tasks:
            if task.graph.digest not in kernels:
                kernels[task.graph.digest] = compile_kernel(task.graph, [], target)
        executable = imported.executable([kernels[x.graph.digest] for x in imported.tasks], target)
        return check_outputs(check, right, run_in_process(executable)([X]), "it", executable)

    assert judged(right).reference == "exact arithmetic step by step"
    with pytest.raises(TensetError, match=r"first node that differs is .*'m1'"):
        judged(wrong)


def test_integer_outputs_may_not_be_off_by_one_far_from_a_tie(misread):
    model = model_of("y = QuantizeLinear(x, step0, zero0)", output="uint8[] y")
    with pytest.raises(TensetError, match="first node that differs is 'y'"):
        misread(model, "step0", X / 8)


def test_flips_excuse_only_a_library_that_has_the_files_constants(flips):
    model = model_of(layers(DYNAMIC))
    network = import_network(model, "m")
    library = Manifest(network.inputs, network.outputs, {}, "", (), (), "")
    check, outputs = check_of(model), interpret(network, [X])
    for made_from in (changed(model, "scale2"), changed(model, "offset2")):
        other = replace(library, constants_digest=constants_digest(made_from))
        assert quantized_library(check, outputs, other) is None
    own = replace(library, constants_digest=constants_digest(model))
    assert not quantized_library(check, outputs, own).fails
    assert quantized_library(check, [outputs[0] * 1.1], own).fails


def test_tune_and_bench_are_not_misled_by_onnx_runtime(call_tenset, tmp_path, monkeypatch):
    def saturating(peer, inputs):
        return [each * 0.9 for each in run(peer, inputs)]

    def bench(model):
        onnx.save(model, tmp_path / "other.onnx")
        return call_tenset("bench", "m.so", "--against", "other.onnx", "--json", cwd=tmp_path)

    model, run = model_of(layers(OPERATORS), rows=4), Reference.__call__
    monkeypatch.setattr(Reference, "__call__", saturating)
    onnx.save(model, tmp_path / "m.onnx")
    tune = "tune", "--network", "m.onnx", "--n-trials", 0, "--output", "m.so"
    assert "Outputs match exact arithmetic" in call_tenset(*tune, cwd=tmp_path).stdout
    model.graph.node[0].name = "renamed"
    report = json.loads(bench(model).stdout)
    assert (report["reference"], report["max_relative_error"]) == ("exact arithmetic", 0)
    refused = bench(changed(model, "scale1"))
    assert refused.returncode == 1 and "scales and zero points" in refused.stderr
