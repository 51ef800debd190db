"""`tune --targets`, what `--output` writes, and `bench --callers`."""

import json
import platform
from pathlib import Path

import numpy as np
import onnx
import pytest

import tenset
from tenset.backend.wheel import library_in
from tenset.runtime.library import builds_of
from tests.runtime.open_networks import model_of

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 host")
FOREIGN = "llvm -mcpu=skylake-avx512 -mattr=+xop"  # no CPU has both
WEIGHTS = np.random.default_rng(0).standard_normal((24, 40), "float32")
X = np.random.default_rng(1).standard_normal((5, 24), "float32")


@pytest.fixture
def call(call_tenset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = model_of("m (float[n, 24] x) => (float[n, 40] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    onnx.save(model, "m.onnx")

    def call(*words):
        result = call_tenset(*words, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout), result.stderr

    return call


def test_targets_that_run_here_are_tuned_and_all_are_in_the_library(call, monkeypatch):
    Path("m.h").write_text("mine")
    targets = ["x86-64-v3", FOREIGN, "haswell", "x86-64-v2"]
    tune = "tune", "--network", "m.onnx", "--batch-size", 5, "--targets", *targets
    result, said = call(*tune, "--n-trials", 2, "--output", "m.so")
    logs = ["m-B5-llvm-x86-64-v3.json", None, "m-B5-llvm-x86-64-v2.json"]
    rows = [(each["target"], each["trials"], each["log_file"]) for each in result["targets"]]
    assert rows == [*zip(["x86-64-v3", FOREIGN, "x86-64-v2"], [2, 0, 2], logs, strict=True)]
    assert (result["log_file"], result["header"], Path("m.h").read_text()) == (
        logs[0],
        None,
        "mine",
    )
    assert "m.h: tenset did not write it" in said and "haswell needs the same" in said
    assert len(builds_of(Path("m.so"))) == 3
    for hidden, cpu in {"": "x86-64-v3", "avx": "x86-64-v2"}.items():
        monkeypatch.setenv("TENSET_DISABLE_CPU_FEATURES", hidden)
        Path(f"{cpu}.so").write_bytes(Path("m.so").read_bytes())
        model = tenset.load(f"{cpu}.so")
        assert cpu in model.target
        np.testing.assert_allclose(model(X), X @ WEIGHTS, atol=1e-5)
    Path(logs[2]).unlink()
    result, _ = call(*tune[:6], "x86-64-v2", "x86-64-v3", "--eval-only")
    assert [each["trials"] for each in result["targets"]] == [0, 2]


def test_a_wheel_with_open_sizes_for_two_targets_serves_many_callers(call, monkeypatch):
    targets = "--targets", "x86-64-v4", "x86-64-v3"
    result, _ = call("tune", "--network", "m.onnx", "--n-trials", 0, *targets, "--output", "m.whl")
    assert result["output"] == "m-1.0.0-py3-none-manylinux_2_28_x86_64.whl"
    Path("examples").mkdir()
    for rows in (1, 5):
        np.save(f"examples/{rows}.npy", X[:rows])
    monkeypatch.setattr("tenset.cli.serving._SECONDS", (0.02, 0.02))
    monkeypatch.setattr("tenset.cli.bench._BRIEF_SECONDS", (0.02, 0.02))
    monkeypatch.setattr("tenset.measure.callers._TURNS", 1)
    with library_in(Path(result["output"])) as library:
        np.testing.assert_allclose(tenset.load(library)(X), X @ WEIGHTS, atol=1e-5)
    flags = "--callers", 3, "--against", "m.onnx", "--example-input", "examples", "--profile"
    result, said = call("bench", result["output"], *flags)
    ours, theirs = result["callers"], result["callers"]["onnxruntime"]
    assert "With 3 callers at once, on 2 inputs" in said and "Of 2 targets" in said
    assert ours["throughput_ratio"] == ours["calls_per_second"] / theirs["calls_per_second"]
    assert all(0 < x["median_ms"] <= x["p99_ms"] and x["runs"] >= 3 for x in (ours, theirs))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--targets", "x86-64-v3", "--target", "llvm"], "leave out --target"),
        (["--targets", "x86-64-v3", "x86-64-v9"], "'x86-64-v9' is no x86_64 CPU"),
        (["--targets", "x86-64-v3,x86-64-v4"], "with spaces between"),
        (["--targets", "llvm", "llvm -mtriple=aarch64-linux-gnu"], "has one architecture"),
        (["--targets", "x86-64-v3", "--eval-only"], "no such log with trials in it"),
        (["--targets", "x86-64-v3", "--output", "3d.whl"], "cannot name a Python package"),
    ],
)
def test_what_cannot_be_shipped_is_refused_before_the_work(call, call_tenset, words, message):
    result = call_tenset("tune", "--network", "m.onnx", *words)
    assert result.returncode and message in result.stderr.splitlines()[-1]
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]
