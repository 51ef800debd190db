import json
import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tenset
from tenset.cli import main
from tenset.measure.reference import open_reference, relative_error
from tenset.templates.config_log import read_configs
from tests.models_for_tests import model_of, small_cnn


def branching_cnn():
    return model_of(
        "float[1,3,12,12] x",
        """
        a = Conv<pads=[1,1,1,1]>(x, w1)
        b = Conv<group=16, pads=[1,1,1,1]>(a, w2)
        c = Conv(b, w3)
        d = Add(a, c)
        p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(d)
        e = Concat<axis=1>(p, b)
        y = Conv(e, w4)""",
        w1=(16, 3, 3, 3),
        w2=(16, 1, 3, 3),
        w3=(16, 16, 1, 1),
        w4=(24, 32, 1, 1),
    )


@pytest.fixture
def tune(call_tenset, tmp_path):
    def run(model, *flags):
        onnx.save(model, tmp_path / "net.onnx")
        result = call_tenset("tune", "--network", "net.onnx", "--json", *flags, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout), result.stderr

    return run


def test_the_graph_tuner_lays_out_branches_and_the_logs_serve_every_command(
    tune, call_tenset, tmp_path
):
    model = branching_cnn()
    flags = "--tuner", "xgb-rank", "--graph-tuner", "dp", "--output", "net.so"
    result, _ = tune(model, *flags, "--n-trials", 30)
    assert (result["tuner"], result["graph_tuner"], result["trials"]) == ("xgb", "dp", 30)
    image = np.random.default_rng(1).standard_normal((1, 3, 12, 12), np.float32)
    expected = open_reference(model, 1, "net")([image])
    assert relative_error([tenset.load(tmp_path / "net.so")(image)], expected) < 1e-4
    nodes = [record.template for record in read_configs(tmp_path / result["graph_log"])]
    assert nodes == [f"{kind}conv2d_NCHWc.x86" for kind in ("", "depthwise_", "", "")]

    first = (tmp_path / result["graph_log"]).read_bytes()
    again, _ = tune(model, "--eval-only", "--graph-tuner", "pbqp")
    assert (again["graph_tuner"], again["trials"]) == ("pbqp", 30)
    assert (tmp_path / "net-B1-llvm_graph.1.log").read_bytes() == first
    own_best, messages = tune(model, "--continue-tuning", "--n-trials", 30)
    assert own_best["max_relative_error"] < 1e-4 and "give --tuner and --graph-tuner" in messages

    log = tmp_path / result["log_file"]
    for words in (["report", log], ["print-programs", "--filename", log]):
        assert call_tenset(*words, cwd=tmp_path).returncode == 0
    made = call_tenset(
        "make-dataset", "--logs", log, "--min-sample-size", 1, "--json", cwd=tmp_path
    )
    assert json.loads(made.stdout).items() >= {"records": 30, "skipped": {}}.items()


def test_a_run_goes_on_with_new_configs_and_its_log_seeds_another(tune, tmp_path):
    tune(small_cnn(), "--tuner", "gridsearch", "--trials-per-task", 2)
    result, _ = tune(
        small_cnn(), "--tuner", "gridsearch", "--trials-per-task", 4, "--continue-tuning"
    )
    assert (result["trials"], result["graph_tuner"]) == (16, None)
    by_task = {}
    for record in read_configs(tmp_path / result["kernel_log"]):
        by_task.setdefault(record.key, []).append(record)
    assert [[each.number for each in own] for own in by_task.values()] == [[0, 1, 2, 3]] * 3

    flags = "--load-log", result["kernel_log"], "--n-trials", 4
    seeded, _ = tune(small_cnn(), "--tuner", "random", *flags)
    assert seeded["loaded_tasks"] == 3
    assert {each.key: each.knobs for each in read_configs(tmp_path / seeded["kernel_log"])} == {
        key: min(own, key=lambda each: each.latency_seconds).knobs for key, own in by_task.items()
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tuner", "xgb", "--graph-tuner", "dp", "--target", "cuda"], "is for CPUs"),
        (["--graph-tuner", "dp"], "add --tuner xgb"),
        (["--tuner", "ga", "--search-type", "random"], "use --graph-tuner"),
    ],
)
def test_what_cannot_be_done_is_refused(flags, message, capsys):
    assert main(["tune", "--network", "resnet_18", *flags]) == 1
    assert message in capsys.readouterr().err


def test_tlcbenchs_script_writes_its_two_logs(tmp_path, monkeypatch, quick_runs):
    script = Path(__file__).parents[2] / "scripts" / "tune_autotvm.py"
    flags = "--network", "mobilenet_v2", "--logdir", "logs", "--thread", "1", "--n-trials", "4"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script.name, *flags])
    monkeypatch.setattr("tenset.frontend.zoo.build", lambda *_: small_cnn())  # of 4 tasks, not 32
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(script), run_name="__main__")
    for kind in ("kernel", "graph"):
        records = list(read_configs(tmp_path / "logs" / f"autotvm_cpu_mobilenet_v2_{kind}.log"))
        assert records and all(each.target.endswith("-num-cores=1") for each in records)
