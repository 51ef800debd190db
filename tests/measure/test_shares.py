import json

import numpy as np
import onnx
import pytest

from tenset.measure import timer
from tenset.measure.critical_path import _kernels, _Run
from tenset.measure.shares import DOUBLING_SECONDS, SHARE, launches_of, trial_seconds
from tenset.runtime.cores import runnable_threads
from tests.models_for_tests import model_of


def shares(*launches):
    """Each is a call's number, and then the seconds of its threads."""
    rows = [(call, *each) for call, *seconds in launches for each in enumerate(seconds)]
    return np.array(rows, SHARE)


def test_a_trial_takes_its_serial_part_each_launchs_longest_share_and_the_barriers():
    quiet = shares((0, 1, 3, 2, 2), (0, 5, 4))
    disturbed = [shares((0, 90, 3, 2, 2), (0, 5, 4)), shares((0, 1, 3, 2, 2), (0, 5, 70))]
    runs = [*disturbed, quiet]
    seconds = [each["seconds"].sum() + 7 for each in runs]
    assert trial_seconds(seconds, runs) - (7 + 3 + 5) == pytest.approx(3 * DOUBLING_SECONDS)


def test_a_serial_kernel_takes_its_own_time_after_the_first_run():
    assert timer.counted([9.0, 2.0], [shares(), shares()]) == [2.0]


def test_a_kernels_path_adds_up_its_calls_and_a_loops_turns():
    run = _Run(0, np.array([10, 4, 0, 13.0]), shares((0, 3, 6), (3, 1, 2, 3), (3, 4, 1, 1)))
    found = _kernels(["conv", "pool", "not taken", "conv"], [run])
    assert [(*vars(each).values(),) for each in found] == [
        ("conv", 2, 3, pytest.approx((1 + 6) + (1 + 3 + 4)), 23),
        ("pool", 1, 1, 4, 4),
    ]


def test_tuning_for_more_cores_never_shows_its_times_as_measured(call_tenset, tmp_path):
    onnx.save(model_of("float[64,64] x", "y = MatMul(x, w)", w=(64, 64)), tmp_path / "m.onnx")
    flags = "--network", "m.onnx", "--threads", runnable_threads(1024) + 1
    for mode in (("--n-trials", 2, "--search-type", "random"), ("--eval-only",)):
        result = call_tenset("tune", *flags, *mode, "--json", cwd=tmp_path)
        report = json.loads(result.stdout)
        assert report["simulated"]
        assert "Simulated (ms)" in result.stderr and " ms, simulated\n" in result.stderr
    page = call_tenset("report", report["log_file"], "--json", cwd=tmp_path).stdout
    assert "Simulated latency" in (tmp_path / json.loads(page)["output"]).read_text()
    estimate = "estimate-latency", "--network", "m.onnx", "--log-file", report["log_file"]
    assert "are simulated" in call_tenset(*estimate, cwd=tmp_path).stdout


def test_drift_between_runs_is_not_taken_for_imbalance():
    runs = [shares((0, 1, 1, 1, 1)), shares((0, 1.5, 1.5, 1.5, 1.5)), shares((0, 1, 1, 1, 1.5))]
    runs += [shares((0, 1, 1, 1, 1)), shares((0, 1.5, 1.5, 1.5, 1.5))]
    found = launches_of(runs)
    assert found.longest_seconds == pytest.approx(found.total_seconds / 4)
