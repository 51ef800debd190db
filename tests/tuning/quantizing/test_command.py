"""From a float file to a library, a log and a report."""

import json
from html import unescape

import numpy as np
import onnx
import pytest

import tenset
from tenset.frontend.importer import import_network
from tenset.frontend.onnx_runtime import open_session
from tenset.tuning.quantizing.arithmetic import arithmetic_of
from tests.models_for_tests import model_of


def test_one_command_quantizes_tunes_and_reports_and_its_log_serves_again(call_tenset, folder):
    body = "a = MatMul(x, w) b = Relu(a) y = MatMul(b, v)"
    model = model_of("float[4,48] x", body, w=(48, 32), v=(32, 16))
    model.graph.node[2].name = "<head>"
    onnx.save(model, "net.onnx")
    (folder / "samples").mkdir(), (folder / "out").mkdir()
    for at, x in enumerate(np.random.default_rng(1).standard_normal((30, 4, 48), np.float32)):
        np.savez(f"samples/{at}.npz", x=x)
    words = "tune", "--network", "net.onnx", "--quantize", "int8", "--json"
    run = call_tenset(
        *words, "--example-input", "samples", "--keep-float", "<head>", "--n-trials", 4
    )
    assert run.returncode == 0, run.stderr
    first = json.loads(run.stdout)
    assert (first["log_file"], first["float_nodes"]) == (
        "net.int8-B1-llvm.json",
        ["'<head>' (MatMul)"],
    )
    assert first["integer_share"] == pytest.approx(48 / (48 + 16))
    error = first["quantization"]["outputs"][0]["error"]
    for said in (f"error {error:.2%}", "75.0% of the multiply-adds", "use 10 of the 30 examples"):
        assert said in run.stderr

    again = json.loads(call_tenset(*words, "--eval-only", "--output", "out/net.so").stdout)
    assert again["quantization"] == first["quantization"] | {"file": "out/net.int8.onnx"}
    (expected,) = open_session(folder / "net.int8.onnx", 1, False).run(None, {"x": x})
    np.testing.assert_allclose(tenset.load("out/net.so")(x), expected, atol=1e-4)

    assert call_tenset("report", first["log_file"], "--output", "page.html").returncode == 0
    page = (folder / "page.html").read_text()
    assert page.count("<head>") == 1 and "'<head>' (MatMul)" in unescape(page)
    assert all(x in page for x in (f"{error:.2%}", "6 examples that did not calibrate", "75.0%"))


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_an_open_network_counts_its_multiply_adds_at_its_samples(quantize, kind):
    body = "q = MatMul(x, w) t = Transpose(x) s = MatMul(q, t) y = LayerNormalization(s, one)"
    cost = quantize(model_of("float[T,64] x", body, w=(64, 64), one=(1,)), kind, np.ones((2, 64)))
    network = import_network(onnx.load(cost.file), "test")
    found = arithmetic_of(network, [[np.ones((16, 64), np.float32)]])
    assert (found.integer_share, found.float_nodes) == (pytest.approx(0.8), ["'s' (MatMul)"])
    assert arithmetic_of(network, []).integer_share is None


def test_a_log_serves_another_calibration_and_another_cpu(call_tenset, folder):
    onnx.save(
        model_of("float[1,4,6,6] x", "y = Conv<pads=[1,1,1,1]>(x, w)", w=(8, 4, 3, 3)), "c.onnx"
    )
    x = np.random.default_rng(0).standard_normal((1, 4, 6, 6), np.float32)
    np.savez("a.npz", x=x), np.savez("b.npz", x=x + 1)  # the padding holds the zero point
    words = "tune", "--network", "c.onnx", "--quantize", "int8", "--example-input"
    assert call_tenset(*words, "a.npz", "--n-trials", 4).returncode == 0
    run = call_tenset(*words, "b.npz", "--eval-only", "--target", "llvm", "--json")
    assert run.returncode == 0 and "Read 4 trials" in run.stderr, run.stderr
    assert "Replacing c.int8.onnx" in run.stderr and "earlier release" not in run.stderr
