"""Each command runs in a process of its own, which sends itself the signal at a chosen moment."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from tenset.system.worker import CallTimedOut, Worker

SAMPLES = Path(__file__).parents[1] / "released" / "samples"
TRAIN = "train", "--dataset", SAMPLES / "dataset.pkl"
PRELUDE = """
import ctypes, os, signal, subprocess, sys, time
from pathlib import Path
import tenset.cli.networks
signal.signal(signal.SIGINT, signal.default_int_handler)
def stop(number):
    os.kill(os.getpid(), number)
    time.sleep(60)
"""


@pytest.fixture
def stopped(tmp_path):
    """The status. The folder is also TMPDIR, and must be left empty."""

    def run(script, *words):
        script = f"{PRELUDE}{textwrap.dedent(script)}\nsys.exit(tenset.cli.main())"
        result = subprocess.run(
            [sys.executable, "-c", script, *words],
            cwd=tmp_path,
            env=os.environ | {"TMPDIR": str(tmp_path)},
            capture_output=True,
            text=True,
            timeout=50,
        )
        assert result.stderr == "tenset: interrupted\n"
        assert not list(tmp_path.iterdir())
        assert not [
            each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(tmp_path)
        ]
        return result.returncode

    return run


def test_train_stops_inside_xgboosts_iterator_and_leaves_no_cache(stopped):
    script = """
    from tenset.learning.models import xgb
    xgb._IN_MEMORY_ROWS, xgb._Batches.next = 10, lambda *_: stop(signal.SIGINT)
    """
    assert stopped(script, *TRAIN) == 130


def test_train_stops_while_it_saves(stopped):
    script = """
    from tenset.learning.dataset import plain_pickle
    plain_pickle.dump = lambda *_: stop(signal.SIGTERM)
    """
    assert stopped(script, *TRAIN, "--models", "random") == 143


def test_a_command_that_loses_the_interrupt_in_a_callback_ends_all_the_same(stopped):
    script = """
    from tenset.system.files import replacing
    tenset.cli.stopping._GRACE_SECONDS = 0.1
    def run(_):
        with replacing(Path("model.onnx")) as draft:
            draft.touch()
            subprocess.Popen(["sleep", "60"])
            ctypes.CFUNCTYPE(None, ctypes.c_int)(stop)(signal.SIGTERM)
            time.sleep(60)
    tenset.cli.networks.run = run
    """
    assert stopped(script, "networks") == 143


def test_a_compiler_goes_with_its_children_and_their_files(stopped):
    script = """
    from tenset.backend.linker import linked
    os.environ["CC"] = "sh -c 'mktemp; sleep 60 & sleep 0.1; kill $PPID; wait'"
    tenset.cli.networks.run = lambda _: linked("x86_64", "", [])
    """
    assert stopped(script, "networks") == 143


def test_a_worker_that_is_killed_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    worker = Worker("os")
    try:
        assert worker.call(60, subprocess.getoutput, "mktemp").startswith(str(tmp_path))
        with pytest.raises(CallTimedOut):
            worker.call(0.3, os.system, "mktemp; sleep 60")
    finally:
        worker.close()
    assert not list(tmp_path.iterdir())
