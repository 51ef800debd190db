"""The pool alone, at 64 threads. A trial that the pool cannot finish runs into the time limit."""

import subprocess
from pathlib import Path

import pytest

from tenset.backend.linker import DRIVER

SOURCES = [Path(__file__).with_name("team_trials.c")]
SOURCES += [DRIVER / name for name in ("team.c", "launch.c", "machine.c")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Under ThreadSanitizer, where that is installed and can start."""
    program = tmp_path_factory.mktemp("team") / "trials"

    def run(*words):
        command = [program, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    command = ["cc", "-O1", "-g", "-pthread", f"-I{DRIVER}", *SOURCES, "-o", program]
    if subprocess.run([*command, "-fsanitize=thread"]).returncode or run("cut", 1, 1, 1).returncode:
        subprocess.run(command, check=True)
    return run


def passes(result):
    return (result.returncode, result.stderr) == (0, "")


def test_each_piece_is_done_once_and_a_failure_is_reported_at_any_count_of_threads(run):
    assert passes(run("any_cuts", 300))


def test_workers_without_a_core_hold_up_no_launch_and_spoil_none_later(run):
    assert passes(run("without_cores", 40))


@pytest.mark.parametrize("threads", [2, 18])
def test_the_others_take_over_a_slow_threads_range(run, threads):
    assert passes(run("one_slow", threads))


def test_all_sleeping_workers_wake(run):
    assert passes(run("all_wake", 3))


@pytest.mark.parametrize(
    ("threads", "jobs", "stores", "cut"),
    [
        (18, 10**6, 1e9, (18, 16)),
        (18, 20, 1e9, (18, 2)),  # no piece has two jobs
        (18, 7, 1e9, (7, 1)),
        (18, 0, 0, (1, 1)),
        (64, 1000, 5200, (10, 1)),
        (64, 1000, 1, (2, 1)),
        (1, 1000, 1, (1, 1)),
        (2, 2**40, 1e300, (2, 16)),
    ],
)
def test_a_launch_gets_the_threads_and_pieces_that_it_has_work_for(run, threads, jobs, stores, cut):
    unannounced = threads, 1
    assert (*map(int, run("cut", threads, jobs, stores).stdout.split()),) == cut + unannounced
