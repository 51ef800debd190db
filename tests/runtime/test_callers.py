"""Callers that overlap. A trial that the pool cannot finish runs into the time limit."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import tenset
from benchmarks.deployed.c_api import Context
from tenset.backend.export import export
from tenset.backend.linker import DRIVER
from tenset.measure.threads import confined
from tenset.runtime.cores import default_threads, runnable_threads
from tests.runtime import toy
from tests.runtime.toy import IDS, X

SOURCES = [Path(__file__).with_name("pool_trials.c")]
SOURCES += [DRIVER / name for name in ("pool.c", "team.c", "launch.c", "machine.c")]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """Under ThreadSanitizer, where that is installed and can start."""
    program = tmp_path_factory.mktemp("pool") / "trials"
    command = ["cc", "-O1", "-g", "-pthread", f"-I{DRIVER}", *SOURCES, "-o", program, "-lm"]
    if any(
        subprocess.run(x).returncode
        for x in ([*command, "-fsanitize=thread"], [program, "nothing"])
    ):
        subprocess.run(command, check=True)
    return program


@pytest.fixture
def path(tmp_path):
    export(toy.executable(counts_tasks=True), tmp_path / "model.so")
    return tmp_path / "model.so"


@pytest.mark.parametrize("trial", ["parts", "line", "short_calls", "crowd"])
def test_callers_divide_the_cores_and_wait_in_order(program, trial):
    result = subprocess.run([program, trial], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("names_cpus", [False, True])
def test_many_callers_start_no_more_workers_than_there_are_cores(path, names_cpus):
    model = tenset.load(path, cpus=os.sched_getaffinity(0) if names_cpus else None)

    def is_right(caller):
        x = X + np.float32(caller / 4)
        are_right = all(np.allclose(model(IDS, x)[0], toy.expected(x=x)) for _ in range(100))
        return are_right and os.sched_getaffinity(0) == os.sched_getaffinity(os.getpid())

    before = {each.id for each in psutil.Process().threads()}
    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(is_right, range(8)))
        started = {each.id for each in psutil.Process().threads()} - before
        assert len(started) - len(callers._threads) < runnable_threads(1024)
    assert model(IDS, X)[1] == model.threads


def test_c_counts_the_cores_as_python_does(path):
    for cpus in (None, [min(os.sched_getaffinity(0))]):
        with confined(cpus), Context(path) as usual, Context(path, 1024) as most:
            assert usual.run(IDS, X)[1] == default_threads()
            assert most.run(IDS, X)[1] == runnable_threads(1024)


def test_the_weights_are_the_files_own_pages_unless_a_copy_is_asked_for(tmp_path):
    export(toy.executable(table_at=24 << 20), path := tmp_path / "model.so")

    def mapped_bytes():
        return sum(x.rss for x in psutil.Process().memory_maps() if x.path == str(path))

    model = tenset.load(path)
    assert mapped_bytes() < 8 << 20
    expected = model(IDS, X)
    assert mapped_bytes() >= 24 << 20
    np.testing.assert_array_equal(tenset.load(path, huge_pages=True)(IDS, X), expected)
    np.testing.assert_array_equal(model(IDS, X), expected)
    assert mapped_bytes() < 8 << 20
