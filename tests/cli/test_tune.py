import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

import tenset
from benchmarks.avx512 import read_disassembly
from tenset.backend.targets import missing_features, resolve_target
from tenset.learning.dataset.programs import Programs
from tenset.learning.models.table import load_model, shipped_model_path
from tenset.measure.reference import open_reference, relative_error
from tenset.records.tuning_log import read_tuning_log
from tests.models_for_tests import model_of, small_cnn

LOG = "cnn-B1-llvm.json"
SKYLAKE = "llvm -mcpu=skylake-avx512"


@pytest.fixture
def folder(tmp_path):
    onnx.save(small_cnn(), tmp_path / "cnn.onnx")
    return tmp_path


@pytest.fixture
def tune(call_tenset, folder):
    def run(*flags, command=call_tenset, **options):
        result = command("tune", "--network", "cnn.onnx", "--json", *flags, cwd=folder, **options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout), result.stderr

    return run


def test_the_three_commands_run_in_an_empty_folder_without_a_c_compiler(run_tenset, tune, folder):
    made = run_tenset("make-dataset", "--json", cwd=folder)
    assert json.loads(made.stdout)["records"] >= 150_000 and not json.loads(made.stdout)["skipped"]
    assert run_tenset("train", "--models", "xgb", "--train-ratio", 1, cwd=folder).returncode == 0
    features = Programs(tenset.load_dataset(folder / "dataset.pkl").features)
    trained, shipped = (load_model(path) for path in (folder / "xgb.pkl", shipped_model_path()))
    # Not bytes: another build of XGBoost, or another CPU, grows other trees. So does another seed,
    # whose scores have a correlation of 0.987 with these.
    assert np.corrcoef(trained.predict(features), shipped.predict(features))[0, 1] > 0.985
    flags = "--n-trials", 14, "--cost-model", "xgb-no-update"
    result, text = tune(*flags, command=run_tenset, env=os.environ | {"PATH": ""})
    assert "Cost model: xgb.pkl\n" in text and "conv 3x3 20x20x16->16" in text
    assert (result["tasks"], result["tuned_tasks"], result["trials"]) == (4, 4, 14)
    assert result["latency_ms"] > 0 and result["max_relative_error"] < 1e-4
    assert read_tuning_log(folder / LOG).task_file.peak_gflops > 0
    assert "\tcnn.B1\t" in (folder / "results.tsv").read_text()
    again = run_tenset("make-dataset", "--logs", LOG, "--min-sample-size", 1, "--json", cwd=folder)
    assert json.loads(again.stdout).items() >= {"records": 14, "tasks": 4, "skipped": {}}.items()


def test_a_frozen_mlp_is_adapted_once_half_of_the_tasks_have_trials(tune):
    mlp = Path(__file__).parents[1] / "learning" / "models" / "samples" / "mlp-v1.pkl"
    flags = "--cost-model", "mlp-no-update", "--load-model", mlp, "--transfer-tune"
    result, messages = tune("--n-trials", 12, "--verbose", *flags)
    before = messages[: messages.index("Adapted the cost model")]
    assert len(set(re.findall(r"^(.+) \(\w+\): ", before, re.MULTILINE))) == 2
    assert result["trials"] == 12


def test_no_log_is_overwritten_and_the_newest_exports_new_weights(tune, folder):
    (folder / LOG).write_text("precious")
    result, messages = tune("--n-trials", 10, "--cost-model", "xgb", "--search-type", "random")
    assert "Mixes of finalists" in messages
    newest = folder / result["log_file"]
    assert newest.name == "cnn-B1-llvm.1.json" and (folder / LOG).read_text() == "precious"
    before, retrained = newest.read_bytes(), small_cnn()
    weights = retrained.graph.initializer[2]
    weights.raw_data = (-np.frombuffer(weights.raw_data, np.float32)).tobytes()
    onnx.save(retrained, folder / "cnn.onnx")
    result, _ = tune("--eval-only", "--output", "cnn.so")
    assert result["trials"] == 10 and newest.read_bytes() == before
    image = np.random.default_rng(0).standard_normal((1, 3, 20, 20), np.float32)
    expected = open_reference(retrained, 1, "retrained")([image])
    assert relative_error([tenset.load(folder / "cnn.so")(image)], expected) < 1e-4


def test_a_loaded_logs_best_programs_are_measured_again(tune, folder):
    tune("--n-trials", 8, "--cost-model", "random", "--log-file", "old.json")
    old, before = read_tuning_log(folder / "old.json"), (folder / "old.json").read_bytes()
    result, text = tune("--n-trials", 4, "--load-log", "old.json", "--seed", 1)
    assert result["loaded_tasks"] == 4 and "fit 4 of 4 tasks" in text
    for trial in read_tuning_log(folder / LOG).trials:
        earlier = [each for each in old.trials if each.task == trial.task]
        best = min(earlier, key=lambda each: each.latency_seconds)
        assert trial.program == best.program and trial.timestamp > best.timestamp
    assert (folder / "old.json").read_bytes() == before


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_no_worker_and_goes_on(tune, call_tenset, folder, how):
    command = [
        sys.executable,
        "-m",
        "tenset",
        "tune",
        "--network",
        "cnn.onnx",
        "--n-trials",
        "5000",
        "--num-measure-per-iter",
        "2",
    ]
    with psutil.Popen(
        command,
        cwd=folder,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(2, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not (
            (folder / LOG).exists() and (folder / LOG).stat().st_size
        ):
            time.sleep(0.05)
        second = call_tenset("tune", "--network", "cnn.onnx", "--continue-tuning", cwd=folder)
        workers = process.children(recursive=True)
        process.send_signal(how)
        message = process.stderr.read()
    assert second.returncode == 1 and "another tune is writing to it" in second.stderr
    _, left = psutil.wait_procs(workers, timeout=3)
    assert workers and all(worker.status() == psutil.STATUS_ZOMBIE for worker in left)
    if how == signal.SIGINT:
        assert (
            process.returncode == 130
            and "--continue-tuning" in message
            and "Traceback" not in message
        )
    earlier = read_tuning_log(folder / LOG).trials
    result, _ = tune("--continue-tuning", "--n-trials", len(earlier) + 6)
    trials = read_tuning_log(folder / LOG).trials
    assert earlier and trials[: len(earlier)] == earlier and result["tuned_tasks"] == 4
    assert len({str((trial.task, trial.program)) for trial in trials}) == len(earlier) + 6


def test_a_time_budget_ends_the_search_and_still_exports(tune, folder):
    result, text = tune("--n-trials", 10**6, "--time-budget", "1s", "--output", "cnn.so")
    assert "--time-budget left no time" in text
    assert result["trials"] == 0 and result["max_relative_error"] < 1e-4
    assert tenset.load(folder / "cnn.so").outputs[0].shape == (1, 10)


@pytest.mark.parametrize(
    ("instruction", "spills"),
    [
        ("vmovups %zmm3, 64(%rsp)", True),
        ("vmovups 64(%rsp), %zmm3", True),
        ("vfmadd231ps 64(%rsp), %zmm1, %zmm3", True),
        ("vmovups %zmm3, 64(%rsp,%rax,1)", True),
        ("vbroadcastss 64(%rsp,%rax,1), %zmm3", False),
        ("vmovups 64(%rdi), %zmm3", False),
    ],
)
def test_a_spill_is_told_from_reading_a_scratch_buffer(tmp_path, instruction, spills):
    loop = f"top: {instruction}; vfmadd231ps %zmm0, %zmm1, %zmm2; dec %rax; jne top; ret\n"
    subprocess.run(["as", "-o", tmp_path / "loop.o"], input=loop, text=True, check=True)
    found = read_disassembly(tmp_path / "loop.o")
    assert (found.product_loops, found.spilling_loops) == (1, spills)


def test_skylake_code_fills_zmm_registers_without_spilling(tune, folder):
    onnx.save(
        model_of(
            "float[1,64,14,14] x",
            """a = Conv(x, w1) b = Relu(a)
        c = Conv<pads=[1,1,1,1]>(b, w2) y = Conv<strides=[2,2], pads=[1,1,1,1]>(c, w3)""",
            w1=(128, 64, 1, 1),
            w2=(128, 128, 3, 3),
            w3=(64, 128, 3, 3),
        ),
        folder / "cnn.onnx",
    )
    result, text = tune("--target", SKYLAKE, "--n-trials", 0, "--output", "cnn.so")
    found = read_disassembly(folder / "cnn.so")
    assert (
        found.zmm_fmas > 0.9 * found.fmas and found.product_loops >= 3 and not found.spilling_loops
    )
    assert result["max_relative_error"] < 1e-4 and not list(folder.glob("*.json"))
    if missing_features(resolve_target(SKYLAKE)):
        assert result["latency_ms"] is None and "same schedules, built for this host" in text


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--network", "resnet50x"], "did you mean resnet_50"),
        (["--network", "absent.onnx"], "absent.onnx"),
        (["--target", "llvm -mcpu=skylak"], "skylak"),
        (["--target", "llvm -mtriple=aarch64-linux-gnu"], "--n-trials 0"),
        (["--target", "llvm -mcpu=cortex-a72"], "give -mtriple=aarch64-linux-gnu"),
        (["--result-file", __file__], "is no table of results"),
        (["--load-model", "cnn.onnx"], "named by two flags"),
        (["--eval-only"], "no such log"),
        (["--load-log", "absent.json"], "absent.json: no such file"),
        (["--load-log", "old.json", "--n-trials", "0"], "measures its programs again"),
        (["--output", "absent/cnn.so"], "absent/cnn.so"),
        (["--n-trials", "-1"], "at least 0"),
        (["--log-file", "x.json.gz"], "x.json.gz: a compressed log cannot grow"),
    ],
)
def test_bad_input_gets_one_line_before_any_trial(call_tenset, folder, flags, advice):
    result = call_tenset("tune", "--network", "cnn.onnx", *flags, cwd=folder)
    assert result.returncode and advice in result.stderr and len(result.stderr.splitlines()) == 1
    assert [path.name for path in folder.iterdir()] == ["cnn.onnx"]


def test_help_imports_nothing_heavy_and_tensets_script_is_the_same_command():
    script = Path(__file__).parents[2] / "scripts" / "tune_network.py"
    result = subprocess.run(
        [sys.executable, "-X", "importtime", script, "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "--n-trials" in result.stdout
    assert not any(name in result.stderr for name in ("numpy", "tvm", "onnx"))
