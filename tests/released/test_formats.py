"""The files in samples/ were written by the release, commit 12d068b. Never write them again."""

import json
import platform
import shutil

import numpy as np
import onnx
import pytest

import tenset
from tenset.frontend.importer import import_network
from tenset.measure.reference import open_reference, relative_error
from tenset.records.tuning_log import read_tuning_log
from tenset.tuning.history import read_history
from tenset.tuning.imported import tasks_of
from tests.backend.running import error_of
from tests.released.contents import MODELS, SAMPLES, contents, scores
from tests.released.networks import NETWORKS

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the samples are for x86")


@pytest.fixture
def tune(call_tenset, tmp_path):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)

    def run(name, *flags):
        onnx.save(NETWORKS[name](), tmp_path / f"{name}.onnx")
        result = call_tenset(
            *("tune", "--network", f"{name}.onnx", "--log-file", f"{name}.json", "--json"),
            *("--target", "llvm -mcpu=x86-64 -model=sample", "--threads", 1, *flags),
            cwd=tmp_path,
        )
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


def test_every_sample_opens_whole():
    assert list(contents()) == (SAMPLES / "contents.txt").read_text().splitlines()


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_scores_that_it_gave(name):
    expected = np.load(SAMPLES / "scores.npz")[name]
    assert np.ptp(expected) > 0
    np.testing.assert_allclose(scores(name), expected, rtol=1e-4, atol=1e-5)


@on_x86
def test_a_library_runs():
    library = tenset.load(SAMPLES / "cnn.so", threads=2)
    (port,) = library.inputs
    assert (port.name, library.outputs[0].dtype, library.threads) == ("x", "float32", 2)
    image = np.random.default_rng(0).standard_normal(port.shape, np.float32)
    expected = open_reference(NETWORKS["cnn"](), 1, "cnn")([image])
    assert relative_error([library(image)], expected) < 1e-5


@on_x86
@pytest.mark.parametrize(
    ("name", "trials", "flags"),
    [("mixed", 48, []), ("cnn", 20, ["--tuner", "random", "--graph-tuner", "dp"])],
)
def test_a_log_replays_and_goes_on_with_every_trial(
    tune, call_tenset, tmp_path, name, trials, flags
):
    log = tmp_path / f"{name}.json"
    before = log.read_bytes()
    replayed = tune(name, "--eval-only")
    assert replayed["trials"] == trials and replayed["tuned_tasks"] == replayed["tasks"]
    assert log.read_bytes() == before
    assert tune(name, "--continue-tuning", "--n-trials", trials + 4, *flags)["trials"] == trials + 4
    assert log.read_bytes().startswith(before)
    records = tenset.load_records(log)
    released = tenset.load_records(SAMPLES / log.name)
    assert len(records) == trials + 4
    assert [str(each.program()) for each in records[:trials]] == [
        str(each.program()) for each in released
    ]
    again = tune(name, "--eval-only")
    assert again["trials"] == trials + 4 and again["tuned_tasks"] == again["tasks"]
    estimate, report = (
        json.loads(call_tenset(*words, log.name, "--json", cwd=tmp_path).stdout)
        for words in (["estimate-latency", "--network", f"{name}.onnx", "--log-file"], ["report"])
    )
    assert (estimate["tasks"], estimate["missing_tasks"]) == (again["tasks"], 0)
    assert (report["tasks"], report["trials"]) == (again["tasks"], trials + 4)
    assert "leaves out" not in (tmp_path / f"{name}.html").read_text()
    if not flags:  # layouts add their transforms
        assert estimate["estimated_latency_ms"] == pytest.approx(again["estimated_latency_ms"])


@on_x86
def test_a_log_gives_schedules_and_never_its_old_arithmetic(tune, tmp_path):
    result = tune("row_of_an_index", "--eval-only", "--output", "row.so")
    assert (result["trials"], result["tuned_tasks"]) == (1, 1)
    rows = tenset.load(tmp_path / "row.so")(np.float32([41, 82, 164, 287]))
    assert rows.tolist() == [1, 2, 4, 7]


def test_every_trial_goes_to_an_heir_but_those_of_a_kernel_that_is_gone():
    tasks = tasks_of(import_network(NETWORKS["mixed"](), "mixed", joins=False))
    history, old = (
        read_history(SAMPLES / "mixed.json", None, tasks),
        read_tuning_log(SAMPLES / "mixed.json"),
    )
    gone = [
        at for at, task in enumerate(old.task_file.tasks) if task.graph.output.name == "reciprocal"
    ]
    carried = {(each.timestamp, each.costs) for trials in history.trials for each in trials}
    assert len(gone) == 1 and carried == {
        (each.timestamp, each.costs) for each in old.trials if each.task not in gone
    }
    for task, trials in zip(history.task_file.tasks, history.trials, strict=False):
        assert all(error_of(task, trial.program) < 1e-3 for trial in trials[:2])


@pytest.mark.parametrize(("log", "network"), [("mixed", "cnn"), ("row_of_an_index", "mixed")])
def test_another_networks_log_is_still_refused(log, network):
    tasks = tasks_of(import_network(NETWORKS[network](), network))
    with pytest.raises(tenset.TensetError, match="another network"):
        read_history(SAMPLES / f"{log}.json", None, tasks)
