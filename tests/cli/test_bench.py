import json
import os
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tenset.backend.export import export
from tenset.cli import bench
from tenset.runtime.ports import Port
from tests.runtime import toy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    export(toy.executable(), folder / "model.so")
    export(toy.executable(counts_tasks=True), folder / "counting.so")
    onnx.save(toy.onnx_model(), folder / "model.onnx")
    onnx.save(toy.onnx_model(seed=1), folder / "retrained.onnx")
    onnx.save(onnx.compose.add_prefix(toy.onnx_model(), "other_"), folder / "renamed.onnx")
    np.savez(folder / "good.npz", ids=toy.IDS, x=toy.X)
    np.savez(folder / "far.npz", ids=toy.IDS + 100, x=toy.X)
    return folder


def test_prints_latency_alone_and_imports_no_compiler(run_tenset, folder, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    result = run_tenset("bench", "model.so", "--example-input", "good.npz", cwd=folder)
    assert result.returncode == 0, result.stderr
    assert all(word in result.stdout for word in ("median", "p90", "p99"))
    assert " numpy" in result.stderr and " tvm" not in result.stderr


def test_compares_and_profiles(call_tenset, folder):
    flags = ["--against", "model.onnx", "--threads", 1, "--profile", "--json"]
    result = call_tenset("bench", "model.so", *flags, cwd=folder)
    report = json.loads(result.stdout)
    assert report["threads"] == 1
    assert 0 < report["median_ms"] <= report["p90_ms"] <= report["p99_ms"]
    assert report["ratio"] == report["median_ms"] / report["onnxruntime"]["median_ms"]
    assert ("slower than ONNX Runtime" in result.stderr) == (report["ratio"] > 1)
    assert report["max_relative_error"] < 1e-5
    assert {kernel["name"] for kernel in report["kernels"]} == {"check ids", "embed", "exp"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.onnx", "not a library that tenset exported"),
        ("model.so --against retrained.onnx", "outputs differ"),
        ("model.so --against gone.onnx", "gone.onnx: no such file"),
        ("model.so --against resnet_5", "did you mean resnet_50"),
        ("model.so --against renamed.onnx", "its inputs are"),
        ("model.so --example-input far.npz", toy.OUT_OF_RANGE),
        ("model.so --cpus 9999", "this machine has no CPU 9999"),
        ("model.so --cpus 0 --rpc-key board", "--cpus names this machine's"),
        ("model.so --baseline model.so", "add --simulate-cores"),
        ("model.so --simulate-cores 2000", "ask for 1 to 1024"),
        ("model.so --simulate-cores 4 --baseline counting.so", "cannot be the baseline"),
    ],
)
def test_fails_in_one_line(call_tenset, folder, arguments, message):
    result = call_tenset("bench", *arguments.split(), cwd=folder)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("name", "input_shape", "output_shape"),
    [("mobilenet-v2", (2, 3, 64, 64), (2, 1000)), ("dcgan", (2, 100), (2, 3, 16, 32))],
)
def test_a_built_in_network_takes_the_librarys_shape(name, input_shape, output_shape):
    library = SimpleNamespace(
        inputs=(Port("x", input_shape, "float32"),), outputs=(Port("y", output_shape, "float32"),)
    )
    graph = bench._find_model(name, library).graph
    for value, shape in ((graph.input[0], input_shape), (graph.output[0], output_shape)):
        assert tuple(size.dim_value for size in value.type.tensor_type.shape.dim) == shape


def test_simulates_more_cores_than_there_are(call_tenset, folder):
    result = call_tenset("bench", "model.so", "--simulate-cores", 18, "--json", cwd=folder)
    found = json.loads(result.stdout)["simulated"]
    kernels = {each["name"]: each for each in found["kernels"]}
    assert {name: each["threads"] for name, each in kernels.items()} == {
        "check ids": 1,
        "embed": 18,
        "exp": 1,
    }
    assert kernels["exp"]["balance"] == pytest.approx(1 / 18)
    assert kernels["embed"]["critical_path_ms"] < kernels["embed"]["total_ms"]
    path_ms = sum(each["critical_path_ms"] for each in kernels.values())
    assert found["critical_path_ms"] == pytest.approx(path_ms + found["between_kernels_ms"])
    assert found["efficiency"] == pytest.approx(
        found["one_thread_ms"] / (18 * found["critical_path_ms"])
    )
    assert "leaves out memory and barriers" in result.stderr and "--baseline" in result.stderr


def test_runs_on_the_named_cpus_and_leaves_the_affinity(call_tenset, folder):
    before = os.sched_getaffinity(0)
    flags = "--cpus", f"{max(before)}-{max(before)}", "--against", "model.onnx", "--json"
    report = json.loads(call_tenset("bench", "model.so", *flags, cwd=folder).stdout)
    assert (report["threads"], report["cpus"]) == (1, [max(before)])
    assert os.sched_getaffinity(0) == before


@pytest.mark.parametrize("text", ["", "3-1", "0,,1", "all", "0-99999999999"])
def test_a_list_of_cpus_must_be_one(call_tenset, folder, text):
    result = call_tenset("bench", "model.so", "--cpus", text, cwd=folder)
    assert result.returncode == 2 and "is not a list of CPUs" in result.stderr
