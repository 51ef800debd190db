"""What a user of tune, bench and report sees of open sizes."""

import json
import platform

import numpy as np
import onnx
import pytest

import tenset
from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.measure.devices.emulated import emulated_outputs
from tenset.measure.lockstep import first_wrong_kernel
from tenset.measure.recipe import shapes_for
from tenset.runtime.library import manifest_of
from tests.models_for_tests import model_of

INPUTS = "float[batch, rows, 6] x, float[batch, rows, 1] bias, float gain"
RANGES = {"x": (range(5), range(1, 41), 6)}


def noisy(function="Abs"):
    body = f"""m = MatMul(x, w) c = {function}(m) s = Add(c, bias) clean = Mul(s, gain)
    r = RandomNormalLike(clean) y = Add(clean, r)"""
    model = model_of(INPUTS, body, w=(6, 5))
    model.graph.output.append(onnx.helper.make_tensor_value_info("clean", 1, None))
    return model


def example(batch, rows):
    values = np.random.default_rng(0).standard_normal((batch, rows, 7), np.float32)
    return {"x": values[..., :6].copy(), "bias": values[..., 6:].copy()}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, quicken):
    folder, events = tmp_path_factory.mktemp("open"), []
    onnx.save(noisy(), folder / "m.onnx")
    with pytest.MonkeyPatch.context() as patch:
        quicken(patch)
        result = tenset.compile(
            folder / "m.onnx",
            folder / "m.so",
            input_shape="x=0..4,1..40,6",
            input_value={"gain": 0.5},
            example_input=[example(2, 9), example(4, 33) | {"gain": 0.5}],
            n_trials=2,
            log_file=folder / "m.json",
            progress=events.append,
        )
    return folder, result, "\n".join(map(str, events))


def test_tune_says_what_it_tuned_and_checked(tuned):
    _, result, text = tuned
    assert result.tuned_sizes == ["x=2,9,6 bias=2,9,1", "x=4,33,6 bias=4,33,1"]
    untuned = {"x=1,1,6 bias=1,1,1", "x=0,1,6 bias=0,1,1", "x=4,40,6 bias=4,40,1"}
    assert untuned < set(result.checked_sizes)
    assert "Open sizes: x=0..4,1..40,6" in text and f"ms at {result.tuned_sizes[0]} on" in text
    assert "The outputs are random, so 6 nodes were checked one by one" in text
    assert result.max_relative_error < 1e-5 and result.estimated_latency_ms is None


def test_a_wrong_kernel_is_named_though_the_outputs_are_random(tuned):
    library, inputs = tenset.load(tuned[0] / "m.so"), [*example(3, 7).values()]

    def stray(function):
        network = import_network(noisy(function), "m", RANGES, None, {"gain": 0.5})
        return first_wrong_kernel(network, inputs, library)

    assert stray("Abs") is None and "'c' (Neg)" in stray("Neg").node


def test_bench_times_the_tuned_sizes_or_those_given(tuned, call_tenset):
    manifest = manifest_of(tuned[0] / "m.so")
    assert shapes_for(manifest, {}, None) == {"x": (2, 9, 6), "bias": (2, 9, 1)}
    assert shapes_for(manifest, {}, 3) == {"x": (3, 9, 6), "bias": (3, 9, 1)}
    flags = "--input-shape", "x=1,17,6", "--against", "m.onnx", "--profile", "--json"
    result = call_tenset("bench", "m.so", *flags, cwd=tuned[0])
    assert "Open sizes: x=batch(0..4),rows(1..40),6" in result.stderr
    report = json.loads(result.stdout)
    assert report["input_shapes"] == {"x": [1, 17, 6], "bias": [1, 17, 1]}
    assert report["unchecked_outputs"] == ["y"] and report["max_relative_error"] < 1e-5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("bench m.so --batch-size 5", "input 'x'"),
        ("bench m.so --input-shape x=1,2", "which [1, 2] does not fit"),
        ("bench m.so --example-input a.npz --example-input b.npz", "times one input"),
        ("bench m.so --input-shape x=1..2,3,6", "has a range"),
        ("tune --network m.onnx --batch-size 4..2", "or a range such as 1..32"),
        ("tune --network m.onnx --input-value gain", "such as sr=16000"),
        ("tune --network m.onnx --input-value x=1", "fixes only one number"),
        ("tune --network m.onnx --tuner xgb", "--tuner needs fixed ones"),
        ("tune --network m.onnx --search-type random", "fix them with --batch-size"),
        ("tune --network dcgan --batch-size 1..4", "is built at one size"),
    ],
)
def test_bad_sizes_get_one_line(tuned, call_tenset, words, message):
    result = call_tenset(*words.split(), cwd=tuned[0])
    assert result.returncode and message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_an_example_must_agree_with_the_flags(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    flags = {"input_shape": RANGES, "input_value": {"gain": 2}, "n_trials": 0}
    for given, message in (
        (example(5, 2), "input 'x' has shape .5, 2, 6., and 5 is not 0..4"),
        (example(1, 2) | {"gain": 3.0}, "input 'gain' is not 2"),
    ):
        with pytest.raises(TensetError, match=f"^example_input: {message}"):
            tenset.compile(noisy(), example_input=given, **flags)


def test_the_agent_of_other_machines_runs_an_open_library(tuned, tmp_path, monkeypatch):
    architecture, inputs = platform.machine(), [*example(3, 7).values()]
    (stand_in := tmp_path / f"qemu-{architecture}").write_text('#!/bin/sh\nshift 2; exec "$@"')
    stand_in.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    outputs = emulated_outputs(tuned[0] / "m.so", architecture, inputs, 1)
    np.testing.assert_array_equal(outputs, tenset.load(tuned[0] / "m.so", seed=0)(*inputs))
    with pytest.raises(TensetError, match="input 'x'"):
        emulated_outputs(tuned[0] / "m.so", architecture, [*example(5, 7).values()], 1)


def test_the_report_shows_open_sizes_and_no_sum_of_latencies(tuned, call_tenset):
    assert not call_tenset("report", "m.json", cwd=tuned[0]).returncode
    page = (tuned[0] / "m.html").read_text()
    assert "x=0..4,1..40,6" in page and "x=4,33,6" in page and "Estimated latency" not in page
