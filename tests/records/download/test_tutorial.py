"""TenSet's tutorials, through its script names, on a small archive laid out like the real one."""

import contextlib
import itertools
import json
import pickle
import pickletools
import runpy
import shlex
import sys
import zipfile
from pathlib import Path

import onnx
import pytest

from tenset.backend.targets import host_target, missing_features, resolve_target
from tenset.cli import main
from tenset.records.tenset_tasks import read_tenset_tasks
from tests.models_for_tests import small_cnn

SCRIPTS = Path(__file__).parents[3] / "scripts"
TARGETS = {
    "platinum-8272": "llvm -keys=cpu -link-params=0 -mcpu=skylake-avx512",
    "e5-2673": "llvm -keys=cpu -link-params=0 -mcpu=core-avx2",
    "epyc-7452": "llvm -keys=cpu -link-params=0 -mcpu=core-avx2",
    "graviton2": "llvm -keys=arm_cpu,cpu -link-params=0 -mtriple=aarch64-linux-gnu -mattr=+neon",
}
RESNET = "((resnet_50,[(1,3,224,224)]),llvm).task.pkl"
MOBILENET_V3 = "((mobilenet_v3,[(1,3,224,224)]),llvm).task.pkl"
# Its tasks go only into all_tasks.pkl, so they belong to no network at batch 1.
UNLISTED = "((mobilenet_v2,[(1,3,224,224)]),llvm).task.pkl"
TASKS_PER_NETWORK, RECORDS_PER_TASK = 2, 210


def without_weights(content):
    """The pickle of (tasks, weights) as one of the tasks alone, made without loading it."""
    opcodes = [(opcode.name, start) for opcode, _, start in pickletools.genops(content)]
    weights = max(i for i, (name, _) in enumerate(opcodes) if name == "EMPTY_LIST")
    kept = [
        content[start:end]
        for (name, start), (_, end) in itertools.pairwise(opcodes[: weights + 1])
        if name != "FRAME"
    ]
    return b"".join(kept) + pickle.STOP


def successful_records(public_cpu, task_file):
    """(log's name, records) of the network's tasks that have enough."""
    for task in read_tenset_tasks(public_cpu / "network_info" / task_file):
        name = "({},llvm).json".format(task.key.replace('"', "").replace(" ", ""))
        for log in (folder / name for folder in (public_cpu / "measure_records").iterdir()):
            records = map(json.loads, log.read_text().splitlines() if log.exists() else [])
            records = [record for record in records if record["r"][1] == 0]
            if len(records) >= RECORDS_PER_TASK:
                yield name, records[:RECORDS_PER_TASK]


@pytest.fixture(scope="module")
def downloaded(public_cpu, tmp_path_factory):
    folder, info = tmp_path_factory.mktemp("tutorial"), public_cpu / "network_info"
    logs = dict(
        log
        for task_file in (RESNET, MOBILENET_V3, UNLISTED)
        for log in itertools.islice(successful_records(public_cpu, task_file), TASKS_PER_NETWORK)
    )
    with zipfile.ZipFile(folder / "dataset_cpu_v3.3.zip", "w") as archive:
        for name in (RESNET, MOBILENET_V3):
            archive.write(info / name, f"dataset_cpu/network_info/{name}")
        all_tasks = without_weights((info / UNLISTED).read_bytes())
        archive.writestr("dataset_cpu/network_info/all_tasks.pkl", all_tasks)
        for (model, target), (name, records) in itertools.product(TARGETS.items(), logs.items()):
            for record in records:
                record["i"][0][1] = f"{target} -model={model}"
            lines = "".join(json.dumps(record) + "\n" for record in records)
            archive.writestr(f"dataset_cpu/measure_records/{model}/{name}", lines)
    with contextlib.chdir(folder):
        assert main(["download", "cpu", "--archive", "dataset_cpu_v3.3.zip"]) == 0
    return folder


@pytest.fixture
def shell(downloaded, monkeypatch, capfd):
    """Runs a line as a shell would, and returns what --json prints."""
    monkeypatch.chdir(downloaded)

    def run(line):
        script, *words = shlex.split(line)
        words = [
            str(each)
            for word in words
            for each in (sorted(Path().glob(word)) if "*" in word else [word])
        ]
        monkeypatch.setattr(sys, "argv", [script, *words, "--json"])
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(SCRIPTS / script), run_name="__main__")
        printed = capfd.readouterr()
        assert stop.value.code == 0, printed.err
        assert "inferred" not in printed.err.lower()  # every task comes from its file
        return json.loads(printed.out)

    return run


def test_the_first_tutorial_makes_a_dataset_trains_and_tunes(shell, call_tenset):
    made = shell(
        "make_dataset.py --logs dataset/measure_records/platinum-8272/*.json "
        "--preset batch-size-1 --sample-in-files 500"
    )
    assert (made["tasks"], made["records"]) == (4, 4 * RECORDS_PER_TASK)
    trained = shell("train_model.py --dataset dataset.pkl")
    assert trained["train_records"] == 9 * trained["test_records"] == 0.9 * made["records"]
    onnx.save(small_cnn(), "cnn.onnx")
    target = "llvm -mcpu=skylake-avx512"
    target = host_target() if missing_features(resolve_target(target)) else target
    for flags in ("--cost-model xgb-no-update --load-model xgb.pkl", "--cost-model xgb"):
        line = f'--network cnn.onnx --n-trials 8 {flags} --target "{target}" --json'
        result = call_tenset("tune_network", *shlex.split(line))
        assert json.loads(result.stdout)["tuned_tasks"] == 4, result.stderr


@pytest.mark.parametrize(
    ("logs", "flags", "tasks", "records_per_task"),
    [
        ("e5-2673", "--sample-in-files 100", 6, RECORDS_PER_TASK),
        ("e5-2673", "--n-task 200 --n-measurement 200", 6, 200),
        ("e5-2673", "--hold-out resnet-50", 4, RECORDS_PER_TASK),
        ("*", "", 6 * len(TARGETS), RECORDS_PER_TASK),
    ],
)
def test_the_other_datasets(shell, logs, flags, tasks, records_per_task):
    made = shell(f"make_dataset.py --logs dataset/measure_records/{logs}/*.json {flags}")
    assert (made["tasks"], made["records"]) == (tasks, tasks * records_per_task)
    assert made["skipped"] == {}
