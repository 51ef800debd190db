"""Releases gave each product a kernel of its own. Commit 12d068b wrote samples/separate/."""

import json
import shutil

import numpy as np
import onnx

from tenset.frontend.importer import import_network
from tenset.records.task_file import read_task_file
from tenset.records.tuning_log import read_tuning_log
from tenset.tuning.history import is_joined
from tenset.tuning.imported import tasks_of
from tests.one_node import model_of
from tests.released.contents import SAMPLES
from tests.released.test_formats import on_x86

LOG = SAMPLES / "separate/attention.json"
MACHINE = "--target", "llvm -mcpu=x86-64 -model=sample", "--threads", 1


def attention():
    heads = "".join(
        f"{x}0 = MatMul(x, w{x}) {x}1 = Reshape({x}0, shape) {x} = Transpose<perm={order}>({x}1)\n"
        for x, order in (("q", [1, 0, 2]), ("k", [1, 2, 0]), ("v", [1, 0, 2]))
    )
    body = heads + "s = MatMul(q, k)\np = Softmax(s)\ny = MatMul(p, v)"
    weights = dict.fromkeys(("wq", "wk", "wv"), (12, 16))
    model = model_of("float[6,12] x", body, 18, shape=np.int64([6, 2, 8]), **weights)
    return onnx.shape_inference.infer_shapes(model)


@on_x86
def test_such_a_log_keeps_its_tasks_and_every_trial(call_tenset, tmp_path):
    shutil.copytree(LOG.parent, tmp_path, dirs_exist_ok=True)
    onnx.save(attention(), tmp_path / "attention.onnx")
    logged, log = read_tuning_log(LOG), tmp_path / LOG.name
    assert len(logged.task_file.tasks) == 5 > len(tasks_of(import_network(attention(), "today")))
    for flags, added in (("--continue-tuning", "--n-trials", 18), 2), (("--eval-only",), 2):
        result = call_tenset(
            *("tune", "--network", "attention.onnx", "--log-file", log.name, "--json"),
            *flags,
            *MACHINE,
            cwd=tmp_path,
        )
        assert result.returncode == 0, result.stderr
        replayed = json.loads(result.stdout)
        assert (replayed["trials"], replayed["tuned_tasks"]) == (len(logged.trials) + added, 5)
    assert not is_joined(log)


@on_x86
def test_a_new_log_says_that_it_is_joined(call_tenset, tmp_path):
    onnx.save(attention(), tmp_path / "attention.onnx")
    command = "tune", "--network", "attention.onnx", "--log-file", "new.json", "--n-trials", 2
    assert call_tenset(*command, *MACHINE, cwd=tmp_path).returncode == 0
    assert is_joined(tmp_path / "new.json")
    assert len(read_task_file(tmp_path / "new.json.tasks").tasks) == 3
