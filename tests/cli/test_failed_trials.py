import json
import shutil
from pathlib import Path

import pytest

import tenset

SAMPLE = Path(__file__).parents[1] / "released" / "samples" / "mixed.json"
RECORDS = [json.loads(line) for line in SAMPLE.read_text().splitlines() if line[0] != "#"]
ALL_FAILED = "all 48 trials failed (36 run_timeout_error, 12 compile_host_error)"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_log(failed, good=()):
    marked = [
        record | {"r": [[1e10], 7 if number % 4 else 2, 1, 1]}
        for number, record in enumerate(failed)
    ]
    Path("log.json").write_text("".join(f"{json.dumps(each)}\n" for each in [*marked, *good]))
    shutil.copy(f"{SAMPLE}.tasks", "log.json.tasks")


@pytest.mark.parametrize("flags", [[], ["--min-sample-size", 1], ["--n-measurement", 2]])
def test_a_log_of_failures_makes_no_dataset(call_tenset, flags):
    write_log(RECORDS)
    run = call_tenset("make-dataset", "--logs", "log.json", *flags)
    assert run.returncode == 1 and f"log.json: {ALL_FAILED}, so" in run.stderr
    assert "--min-sample-size" not in run.stderr and not Path("dataset.pkl").exists()


def test_no_model_is_trained_on_failures(call_tenset, monkeypatch):
    write_log(RECORDS)
    monkeypatch.setattr("tenset.learning.dataset.make.wholly_failed", lambda _: {})  # as released
    call_tenset("make-dataset", "--logs", "log.json", "--min-sample-size", 1)
    run = call_tenset("train")
    assert run.returncode == 1 and f"dataset.pkl: {ALL_FAILED}, so" in run.stderr
    assert not Path("xgb.pkl").exists()
    with pytest.raises(tenset.TensetError, match="all 48 trials failed"):
        tenset.CostModel("random").fit("log.json")


def test_tasks_without_a_success_are_counted(call_tenset):
    other = next(each for each in RECORDS if each["i"][0][0][:30] != RECORDS[0]["i"][0][0][:30])
    write_log([RECORDS[0]] * 4, [other] * 3)
    kinds = "failed (3 run_timeout_error, 1 compile_host_error)"
    make = "make-dataset", "--logs", "log.json", "--min-sample-size"
    refused = call_tenset(*make, 4)
    assert f"all 4 trials that are left {kinds}; add --min-sample-size 1" in refused.stderr
    assert not Path("dataset.pkl").exists()
    for words in ((*make, 1), (*make, 1), ("train", "--models", "random")):  # the second reuses
        run = call_tenset(*words)
        assert run.returncode == 0 and f"All 4 trials of 1 task {kinds}" in run.stdout
