"""The analytical estimate, as the commands show it."""

import json
import re

import numpy as np
import onnx
import pytest

import tenset
from tenset.learning.dataset.programs import Examples, Programs
from tenset.learning.features.names import FEATURE_NAMES
from tenset.learning.models.table import new_model
from tenset.records.folders import SHIPPED_RECORDS
from tests.models_for_tests import model_of, small_cnn

ARM = "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1"


@pytest.fixture
def run(call_tenset, tmp_path):
    onnx.save(small_cnn(), tmp_path / "cnn.onnx")
    dense = model_of("float[n,512] x", "a = MatMul(x, w) y = Relu(a)", w=(512, 512))
    onnx.save(dense, tmp_path / "open.onnx")

    def run(*words):
        done = call_tenset(*words, "--json", cwd=tmp_path)
        return json.loads(done.stdout) if done.returncode == 0 else None, done.stderr

    return run


def test_a_latency_needs_no_log_and_follows_the_cpu_the_cores_and_the_size(run, tmp_path):
    def latency(target, threads=1, rows=256):
        flags = "--target", target, "--threads", threads, "--input-shape", f"x={rows},512"
        found, text = run("estimate-latency", "--network", "open.onnx", *flags)
        (task,) = found["by_task"]
        assert found["range_ms"][0] < found["estimated_latency_ms"] < found["range_ms"][1]
        assert task["range_ms"][0] < task["latency_ms"] < task["range_ms"][1]
        assert task["bound"] in text and "Nothing was run" in text
        return found["estimated_latency_ms"]

    skylake = latency("llvm -mcpu=skylake-avx512")
    assert 1 < skylake / (2 * 256 * 512 * 512 / (2.7 * 64) / 1e6) < 1.5
    assert 3.3 < latency(ARM) / skylake < 5
    assert 4 < skylake / latency("llvm -mcpu=skylake-avx512", threads=8) < 8.5
    assert 3.3 < latency("llvm -mcpu=skylake-avx512", rows=1024) / skylake < 4.6
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cnn.onnx", "open.onnx"]


def test_open_sizes_and_unknown_cpus_are_named(run, tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((3, 512), np.float32))
    found, text = run("estimate-latency", "--network", "open.onnx", "--target", "llvm")
    assert found["tasks"] == 1 and "give --input-shape" in text and "haswell stands in" in text
    assert found["cpu"] == "haswell" and "neoverse-v1" in text and "-model" not in found["target"]
    assert "leaves out" not in text and "branches" not in text
    onnx.save(model_of("float[4,8] x", "a = NonZero(x) y = Cast<to=1>(a)"), tmp_path / "some.onnx")
    assert "leaves out the time of nonzero" in run("estimate-latency", "--network", "some.onnx")[1]
    found, _ = run("estimate-latency", "--network", "open.onnx", "--example-input", "x.npy")
    assert found["by_task"][0]["name"].startswith("matmul 3x512x512")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--network", "gone.onnx"], "gone.onnx: no such file"),
        (["--network", "cnn.onnx", "--target", "llvm -mcpu=zen9"], "zen9"),
        (["--network", "cnn.onnx", "--target", "cuda"], "CPUs only"),
        (["--network", "cnn.onnx", "--tasks", "x.tasks"], "add --log-file"),
        (["--network", "cnn.onnx", "--log-file", "x.json", "--threads", 2], "its own threads"),
    ],
)
def test_an_estimate_fails_in_one_line(run, flags, message):
    found, text = run("estimate-latency", *flags)
    assert not found and message in text and text.count("\n") == 1


def test_the_analytical_model_builds_and_a_profile_names_the_bounds(run):
    flags = "--cost-model", "analytical", "--n-trials", 0, "--threads", 1, "--output", "open.so"
    assert "Cost model: analytical" in run("tune", "--network", "open.onnx", *flags)[1]
    (kernel,) = run("bench", "open.so", "--profile", "--threads", 1)[0]["kernels"]
    assert kernel["bound"] in ("L2", "L3") and kernel["of_peak"] > 0  # one row of 1 MB of weights
    found, text = run("bench", "open.so", "--profile", "--batch-size", 5)
    assert found["kernels"][0]["of_peak"] is None and "only there is the peak known" in text
    refused = run("tune", "--network", "open.onnx", *flags, "--transfer-tune")[1]
    assert "--cost-model analytical learns nothing" in refused


def test_tune_says_when_its_model_is_far(run, tmp_path):
    run("make-dataset", "--logs", SHIPPED_RECORDS / "int8-avx2.json.xz", "--n-task", 6)
    dataset, model = tenset.load_dataset(tmp_path / "dataset.pkl"), new_model("xgb")
    features = dataset.features.copy()
    features[:, FEATURE_NAMES.index("physics.stock_tvm")] = 1
    model.fit(Examples(Programs(features), dataset.labels, dataset.groups))
    model.save(tmp_path / "foreign.pkl")
    tune = "tune", "--network", "cnn.onnx", "--n-trials"
    text = run(*tune, 0, "--load-model", "foreign.pkl")[1]
    assert "foreign.pkl is far from these programs" in text and "leave out --load-model" in text
    assert "Give it trials and --transfer-tune" in text and " is far " not in run(*tune, 0)[1]
    (tmp_path / "foreign.pkl").rename(tmp_path / "xgb.pkl")
    text = run(*tune, 1, "--cost-model", "xgb", "--transfer-tune", "--log-file", "cnn.json")[1]
    assert "It will adapt to the trials" in text
    assert "shipped model, leave out --cost-model, and move xgb.pkl away" in text
    logged = "--network", "cnn.onnx", "--log-file", "cnn.json", "--target", ARM
    assert "the log's own times" in run("estimate-latency", *logged)[1]


def test_eval_model_gives_intervals_and_a_ceiling_and_needs_no_file_for_analytical(run):
    log = SHIPPED_RECORDS / "zen5-int8-vnni-1.json.xz"
    found, text = run("eval-model", "--cost-model", "analytical", "--log-file", log)
    (scores,), ceiling = found["networks"].values(), found["noise_ceiling"]
    low, high = scores["intervals"]["top1"]
    assert 0.6 < low < scores["top1"] < high < ceiling["top1"] < ceiling["top5"] <= 1
    assert f"{ceiling['programs']:,} programs were measured twice" in text


@pytest.mark.parametrize(("sizes", "bound"), [((1, 200), "L[23]"), ((200, 1), "multiply-adds")])
def test_a_profile_gives_the_bound_at_the_size_that_it_times(run, tmp_path, sizes, bound):
    onnx.save(model_of("float[n,512] x", "y = MatMul(x, w)", w=(512, 1024)), tmp_path / "m.onnx")
    examples = tmp_path / "examples"
    examples.mkdir()
    for name, rows in zip("ab", sizes, strict=True):
        np.savez(examples / f"{name}.npz", x=np.ones((rows, 512), np.float32))
    flags = "--example-input", examples, "--n-trials", 0, "--threads", 1, "--output", "m.so"
    run("tune", "--network", "m.onnx", *flags)
    found, _ = run("bench", "m.so", "--profile", "--threads", 1)
    assert found["input_shapes"] == {"x": [sizes[0], 512]}
    assert re.fullmatch(bound, found["kernels"][0]["bound"])
