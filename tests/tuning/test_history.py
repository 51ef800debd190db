import pytest

from tenset.errors import TensetError
from tenset.program.target import parse_target
from tenset.records.task_file import TaskFile
from tenset.tuning.history import read_history
from tenset.tuning.run_log import newest_log, start_log
from tests.models_for_tests import main_task

TASKS = (main_task("float[4,8] x", "y = Relu(x)"),)
TASK_FILE = TaskFile("relu", parse_target("llvm"), 1, TASKS)


def test_logs_are_numbered_past_nine_whatever_their_name(tmp_path):
    base = tmp_path / "a [1].json"
    assert newest_log(base) is None
    logs = [start_log(base, TASK_FILE) for _ in range(11)]
    assert logs[0] == base and newest_log(base) == logs[-1] == tmp_path / "a [1].10.json"


def test_another_networks_log_is_refused(tmp_path):
    log = start_log(tmp_path / "a.json", TASK_FILE)
    assert read_history(log, None, TASKS).trials == [[]]
    with pytest.raises(TensetError, match="another network"):
        read_history(log, None, [main_task("float[4,9] x", "y = Relu(x)")])
    with pytest.raises(TensetError, match="another network"):
        read_history(log, None, [main_task("float[4,8] x", "y = Tanh(x)")])


def test_an_empty_log_does_not_hide_one_with_trials(tmp_path):
    good, empty = (start_log(tmp_path / "a.json", TASK_FILE) for _ in range(2))
    good.write_text("a trial")
    assert (newest_log(good), newest_log(good, needs_trials=True)) == (empty, good)
