"""What tune and bench say that they have checked is what they have checked."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

import tenset
from tenset.backend.kernel import compile_kernel
from tenset.backend.targets import host_target
from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.source import ModelSource
from tenset.measure.check import Check
from tenset.measure.device import DeviceOptions
from tenset.measure.devices.cpu import Cpu
from tenset.measure.jit import run_in_process
from tenset.measure.mismatch import check_import, check_outputs
from tenset.measure.timing import NoiseWatch
from tenset.tuning.imported import Imported, tasks_of
from tests.models_for_tests import model_of, with_constants


@pytest.fixture
def tune(call_tenset, tmp_path):
    def run(model, *flags, **example):
        onnx.save(model, tmp_path / "m.onnx")
        if example:
            np.savez(tmp_path / "example.npz", **example)
            flags += "--example-input", "example.npz"
        words = "tune", "--network", "m.onnx", "--n-trials", 0, "--json", *flags
        return call_tenset(*words, cwd=tmp_path)

    return run


def opened(model):
    network = import_network(model, "m")
    return Imported(network, tasks_of(network), Check(ModelSource("m", lambda: model), 1, print))


def test_a_check_that_compared_nothing_says_so(tune, call_tenset, tmp_path):
    model = with_constants(model_of("float[8] x", "d = Sub(x, a) y = Log(d)"), a=np.float32(99))
    tuned = tune(model, "--output", "m.so")
    benched = call_tenset("bench", "m.so", "--against", "m.onnx", "--json", cwd=tmp_path)
    for result in (tuned, benched):
        assert "Nothing was compared" in result.stderr and "match" not in result.stderr
        expected = {"max_relative_error": None, "unchecked_outputs": ["y"]}
        assert json.loads(result.stdout).items() >= expected.items()


def test_positive_inputs_are_tried_where_others_give_only_nan():
    imported = opened(model_of("float[64] x", "l = Log(x) y = ReduceSum(l)"))
    imported.check.use_example(imported.network.inputs, None, 0, {})
    found = check_import(imported.check, imported.network)
    assert found.error < 1e-5 and not found.unchecked


def test_a_kernel_is_checked_on_activations_where_random_inputs_leave_its_domain(quick_runs):
    def model(function):
        body = f"d = Sub(x, a) s = Sqrt(d) y = {function}(s)"
        return with_constants(model_of("float[64] x", body), a=np.float32(5))

    with Cpu(DeviceOptions(None, 1, 60, 60)) as device:
        other = opened(model("Neg"))
        (wrong,) = device.build([(other.tasks[0].graph, [])])
        imported = opened(model("Abs"))
        imported.check.use({"x": np.arange(6, 70, dtype=np.float32)})
        graph, device.activations = imported.tasks[0].graph, imported.activations
        results = device.run(graph, [wrong, *device.build([(graph, [])])], 0, rounds=0)
    assert [each.error.name for each in results] == ["WRONG_ANSWER_ERROR", "NO_ERROR"]


def test_a_network_in_which_rounding_grows_is_checked_node_by_node(tune, tmp_path):
    body = "m = MatMul(x, w) big = Mul(m, a) wave = Sin(big) y = Relu(wave)"
    model = with_constants(model_of("float[8,999] x", body, w=(999, 8)), a=np.float32(2e3))
    result = tune(model, "--output", "m.so")
    assert "Rounding grows through the network, so 4 nodes were checked" in result.stderr
    assert json.loads(result.stdout)["max_relative_error"] < 1e-5 and (tmp_path / "m.so").exists()


def test_the_first_kernel_that_differs_is_named():
    def model(function):
        body = f"a = MatMul(x, w) b = MatMul(a, v) c = {function}(b) y = MatMul(c, u)"
        return model_of("float[2,3] x", body, w=(3, 4), v=(4, 5), u=(5, 6))

    other = opened(model("Neg"))
    kernels = [compile_kernel(task.graph, [], host_target()) for task in other.tasks]
    imported = opened(model("Abs"))
    imported.check.use_example(imported.network.inputs, None, 0, {})
    executable = imported.executable(kernels, host_target())
    outputs = run_in_process(executable)(imported.inputs)
    with pytest.raises(TensetError, match=r"differs is 'c' \(Abs\), or 'b' \(MatMul\) in the"):
        check_outputs(imported.check, imported.network, outputs, "it", executable)


def test_a_file_that_onnx_runtime_cannot_load_has_another_reference(tune, call_tenset, tmp_path):
    model = model_of(
        "bool[4] x",
        "n = Not(x) w = Where(x, n, x) s = Cast<to=7>(w) p = PRelu(s, s) y = Cast<to=1>(p)",
    )
    model.ir_version = 99
    tuned = tune(model, "--output", "m.so")
    benched = call_tenset("bench", "m.so", "--against", "m.onnx", "--json", cwd=tmp_path)
    for result in (tuned, benched):
        assert "ONNX Runtime cannot load it" in result.stderr
        report = json.loads(result.stdout)
        assert report["max_relative_error"] == 0 and "onnx.reference for" in report["reference"]


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("y = ReduceSum(x)", np.full(4_000_000, 0.1, np.float32)),
        ("y = ReduceMax<axes=[1]>(x)", np.float32([[1, np.nan, 2], [1, 2, 3]])),
    ],
)
def test_onnx_runtimes_own_faults_do_not_refuse_a_right_network(body, x):
    imported = opened(model_of(f"float{list(x.shape)} x", body))
    imported.check.use({"x": x})
    found = check_import(imported.check, imported.network)
    assert found.error < 1e-6 and "node by node" in found.reference
    with pytest.raises(TensetError, match="differs"):
        check_outputs(
            imported.check, imported.network, imported.check.peer()([x]), "its own answer"
        )


def test_a_large_model_stays_on_disk_and_its_name_need_not_be_utf8(
    tune, call_tenset, tmp_path, monkeypatch
):
    monkeypatch.setattr("tenset.frontend.stored_tensors.LARGE_BYTES", 1000)
    monkeypatch.setattr("tenset.measure.devices.cpu._SIDE_BY_SIDE_BYTES", 1000)
    model, name = (
        model_of("float[2,256] x", "y = MatMul(x, w)", w=(256, 128)),
        os.fsdecode(b"\xe9.onnx"),
    )
    assert json.loads(tune(model, "--output", "m.so").stdout)["onnxruntime_latency_ms"] > 0
    weights, x = (
        onnx.numpy_helper.to_array(model.graph.initializer[0]),
        np.ones((2, 256), "float32"),
    )
    np.testing.assert_allclose(tenset.load(tmp_path / "m.so")(x), x @ weights, atol=1e-5)
    monkeypatch.setattr("tenset.frontend.stored_tensors.LARGE_BYTES", 1 << 30)
    (tmp_path / "m.onnx").rename(tmp_path / name)
    result = call_tenset("tune", "--network", name, "--n-trials", 1, "--json", cwd=tmp_path)
    report = json.loads(result.stdout)
    assert report["reference"] == "ONNX Runtime" and tenset.load_records(
        next(tmp_path.glob("*.json"))
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "is_noisy"),
    [
        ([1.0] * 12, [1.02] * 12, False),
        ([1.0] * 6 + [1.2] * 6, [3.0] * 12, False),
        ([1.0] * 6 + [1.2] * 6, [1.15] * 12, True),
        ([1.0] * 12, [3.0] * 6 + [5.0] * 6, True),
        ([1.0, 1.0, 9.0] * 4, [3.0] * 12, False),
    ],
)
def test_drift_counts_against_a_verdict_that_it_could_change(ours, theirs, is_noisy):
    assert ("too noisy" in NoiseWatch().complaint([ours, theirs], is_here=False)) == is_noisy


def test_waiting_for_a_core_is_noticed():
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})
    hog = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        watch, end = NoiseWatch(), time.thread_time() + 0.3
        while time.thread_time() < end:
            pass
        assert "kept its threads waiting" in watch.complaint([[1.0]])
    finally:
        hog.kill()
        hog.wait()
        os.sched_setaffinity(0, cpus)
