"""Releases unrolled every recurrent layer. Commit 8f95154 wrote samples/unrolled/."""

import json
import shutil

import onnx

from tenset.frontend.importer import import_network
from tenset.records.task_file import read_task_file
from tenset.records.tuning_log import read_tuning_log
from tenset.tuning.history import is_unrolled
from tenset.tuning.imported import tasks_of
from tests.models_for_tests import model_of
from tests.released.contents import SAMPLES
from tests.released.test_formats import on_x86

LOG = SAMPLES / "unrolled/rnn.json"


def rnn():
    """Just long enough to be a loop today."""
    return model_of("float[9,1,4] x", "y = RNN<hidden_size=4>(x, w, r)", w=(1, 4, 4), r=(1, 4, 4))


def test_the_unrolled_graphs_are_those_that_were_released():
    logged = read_task_file(LOG.with_suffix(".json.tasks")).tasks
    today = tasks_of(import_network(rnn(), "rnn", unrolls=True))
    assert [task.graph.digest for task in today] == [task.graph.digest for task in logged]
    assert is_unrolled(LOG) and not is_unrolled(SAMPLES / "mixed.json")
    assert not import_network(rnn(), "rnn").is_fixed


@on_x86
def test_such_a_log_replays_with_every_trial(call_tenset, tmp_path):
    shutil.copytree(LOG.parent, tmp_path, dirs_exist_ok=True)
    onnx.save(rnn(), tmp_path / "rnn.onnx")
    trials = len(read_tuning_log(LOG).trials)
    result = call_tenset(
        *("tune", "--network", "rnn.onnx", "--log-file", LOG.name, "--eval-only", "--json"),
        *("--target", "llvm -mcpu=x86-64 -model=sample", "--threads", 1),
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stderr
    replayed = json.loads(result.stdout)
    assert (replayed["trials"], replayed["tuned_tasks"]) == (trials, replayed["tasks"])
