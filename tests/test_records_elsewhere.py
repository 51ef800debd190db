"""scripts/records_elsewhere.py, and the timer that it sends to the other machine."""

import importlib
import json
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from tenset.backend.targets import resolve_target
from tenset.learning.models.table import new_model
from tenset.program.machine import Backend, measuring_machine
from tenset.records.task_file import TaskFile
from tenset.records.tuning_log import read_tuning_log
from tests.models_for_tests import main_task


def test_batches_timed_elsewhere_become_a_log_once(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    script = importlib.import_module("records_elsewhere")
    all_programs = script.programs_of
    monkeypatch.setattr(script, "programs_of", lambda *given: all_programs(*given)[:2])
    task = main_task("float[24,32] x", "y = MatMul(x, w)", w=(32, 48))
    script.start_folder(tmp_path, TaskFile("tiny", resolve_target(None), 2, (task,), joins=True))
    script.pack_batches(tmp_path, new_model("analytical"), 0)

    for _ in range(2):  # the second time finds nothing left to do
        timer = [sys.executable, tmp_path / "time_batches.py", "--threads", "1"]
        subprocess.run(timer, check=True)
        script.write_logs(Namespace(folder=tmp_path, log=tmp_path / "x.json", model="a-haswell"))

    (timed,) = map(json.loads, (tmp_path / "times.jsonl").read_text().splitlines())
    history = read_tuning_log(tmp_path / "x-1.json")
    seconds = [trial.latency_seconds for trial in history.trials]
    assert seconds == [float(f"{each:.4g}") for each in timed["seconds"]] and min(seconds) > 0
    assert len(seconds) == 48 and len({x.program.frozen() for x in history.trials}) == 2
    machine = measuring_machine(history.task_file.target, history.task_file.cores, Backend.TENSET)
    assert (machine.cpu, machine.cores) == ("haswell", 1)
