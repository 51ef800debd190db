import math
import os
import time
from dataclasses import replace

import pytest

from tenset.backend.targets import host_target
from tenset.measure.measurer import Measurer
from tenset.measure.peak import Peak
from tenset.measure.timers import LocalTimer
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.task import DIRECT, Program, Task
from tenset.records.record import MeasureErrorNo
from tenset.system.worker import CallFailed, CallTimedOut, Worker

x = placeholder("x", (64,))


def graph_of(element, **options):
    return ComputeGraph.of([x, compute("y", (64,), element, **options)], ["x", "y"])


DOUBLE = graph_of(lambda i: x(i) * 2.0)


@pytest.fixture(scope="module")
def measurer():
    with Measurer(host_target(), 2, build_timeout=60, run_timeout=3) as measurer:
        yield measurer


def test_a_bad_candidate_costs_only_its_own_trial(measurer):
    wrong = graph_of(lambda i: x(i) * 2.01)
    crashes = graph_of(lambda i: x(i * 2**40))
    hangs = graph_of(lambda i, j, k: x(i), over=(2**30, 2**30))
    programs = [
        (DOUBLE, []),
        (wrong, []),
        (crashes, []),
        (DOUBLE, [["AN", 1, 0, 2]]),
        (hangs, []),
        (DOUBLE, [["CI", 1]]),
        (DOUBLE, [["AN", 1, 0, 3]]),
    ]
    results = measurer.run(DOUBLE, measurer.build(programs), 0)
    assert [result.error for result in results] == [
        0,
        MeasureErrorNo.WRONG_ANSWER_ERROR,
        MeasureErrorNo.RUNTIME_DEVICE_ERROR,
        0,
        MeasureErrorNo.RUN_TIMEOUT_ERROR,
        MeasureErrorNo.COMPILE_HOST_ERROR,
        0,
    ]
    for result in results:
        assert bool(result.compiled) == math.isfinite(result.latency_seconds) == (not result.error)


def test_a_kernel_that_skips_elements_cannot_pass_on_an_earlier_kernels_output(measurer):
    half = ComputeGraph.of([x, compute("y", (32,), lambda i: x(i) * 2.0)], ["x", "y"])
    good, partial = measurer.build([(DOUBLE, []), (half, [])])
    partial = replace(partial, compiled=replace(partial.compiled, graph=DOUBLE))
    errors = [result.error for result in measurer.run(DOUBLE, [good, partial], 0)]
    assert errors == [0, MeasureErrorNo.WRONG_ANSWER_ERROR]


def test_a_build_that_takes_too_long_is_stopped(measurer):
    (late,) = measurer.build([(DOUBLE, [])], timeout=1e-4)
    assert late.error == MeasureErrorNo.BUILD_TIMEOUT_ERROR
    assert all(result.compiled for result in measurer.build([(DOUBLE, [])] * 3))


def test_the_peak_kernel_builds_and_passes_its_check(measurer):
    assert Peak(measurer).gflops() > 0


def test_a_worker_is_replaced_after_it_hangs_or_dies():
    worker = Worker("os")
    try:
        first = worker.call(60, os.getpid)
        with pytest.raises(CallTimedOut):
            worker.call(0.1, time.sleep, 60)
        with pytest.raises(CallFailed, match="Aborted"):
            worker.call(60, os.abort)
        assert worker.call(60, os.getpid) != first
    finally:
        worker.close()


def test_a_worker_closes_after_an_interrupt_inside_poll():
    worker = Worker("os")
    worker._process._waitpid_lock.acquire()  # as the interrupt leaves it
    worker.close()
    worker._process._waitpid_lock.release()
    assert worker.connection.closed and worker._process.wait(10) == -9


def test_a_slow_start_of_the_gauge_does_not_shrink_its_batch(measurer, monkeypatch):
    task = Task("double", {DIRECT: DOUBLE}, 1)
    rounds = iter([[3.0]])  # the gauge is timed first
    monkeypatch.setattr(LocalTimer, "time_runs", lambda *_: next(rounds, [1.0]))
    gauge = replace(measurer.build([(DOUBLE, [])])[0], latency_seconds=1.0)
    (result,) = measurer.measure(task, [Program(DIRECT, [["AN", 1, 0, 2]])], 0, gauge)
    assert result.latency_seconds == 1
