import json
import shutil

import pytest

from tenset.frontend import zoo
from tests.measure.small_dataset import write_task_of_few_programs


@pytest.fixture
def tenset_json(call_tenset, tmp_path):
    def run(*words):
        result = call_tenset(*words, "--json", cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


def test_the_three_steps_resume_and_make_a_dataset(tenset_json, tmp_path):
    dumped = tenset_json("dump_network_info", "--network", "dcgan", "--batch-size", 1)
    assert dumped["task_files"] == 3
    assert (tmp_path / "dataset/network_info/((dcgan,[(1,3,80,80)]),llvm).tasks").exists()
    assert tenset_json("dump-programs", "--size", 1, "--end-idx", 2) == {"programs": 2, "tasks": 2}
    first = tenset_json("measure-programs", "--target", "llvm -model=box")
    assert (first["records"], first["failed"]) == (2, 0) and first["disagreement_median"] >= 0
    added = tenset_json("dump-programs", "--size", 3, "--end-idx", 2)["programs"]
    assert tenset_json("measure-programs", "--target", "llvm -model=box")["records"] == added > 0
    made = tenset_json("make-dataset", "--target", "llvm -model=box", "--min-sample-size", 1)
    assert made.items() >= {"records": 2 + added, "tasks": 2, "skipped": {}}.items()


def test_ansors_winograd_programs_are_measured(tenset_json, tmp_path, public_cpu):
    shutil.copytree(public_cpu / "network_info", tmp_path / "dataset/network_info")
    (folder := tmp_path / "dataset/to_measure_programs").mkdir()
    source = next(
        path
        for path in sorted((public_cpu / "to_measure_programs").iterdir())
        if ",6,6,256,256," in path.name
    )
    (folder / source.name).write_text(source.read_text().splitlines()[0] + "\n")  # 8 s to build
    result = tenset_json("measure-programs", "--build-timeout", "5m")
    assert (result["records"], result["failed"], result["skipped"]) == (1, 0, {})


def test_collect_keeps_to_its_budget_and_goes_on_until_programs_run_out(
    call_tenset, tenset_json, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_task_of_few_programs()
    short = call_tenset("collect", "--time-budget", "0.01s", cwd=tmp_path)
    assert short.returncode == 1 and "ran out before the first measurement" in short.stderr
    assert not (tmp_path / "dataset/measure_records").exists()
    result = tenset_json("collect")
    assert result["records"] > 0 and not result["failed"]
    assert tenset_json("make-dataset", "--min-sample-size", 1)["records"] == result["records"]


def test_the_shapes_are_tensets():
    assert len(zoo.dataset_shapes("resnet_50")) == 9
    assert zoo.dataset_shapes("resnet3d_18", [2])[1] == (2, 3, 128, 128, 16)
    assert zoo.dataset_shapes("bert_base")[-1] == (4, 256)
