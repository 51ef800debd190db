import math
from dataclasses import replace
from platform import machine

import pytest

from tenset.measure.device import DeviceOptions
from tenset.measure.devices import open_device
from tenset.measure.devices.cpu import Cpu
from tenset.measure.peak import Peak
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.target import parse_target
from tenset.records.record import MeasureErrorNo
from tenset.system.worker import Worker

x = placeholder("x", (64,))


def graph_of(element, **options):
    return ComputeGraph.of([x, compute("y", (64,), element, **options)], ["x", "y"])


DOUBLE = graph_of(lambda i: x(i) * 2.0)


@pytest.fixture(scope="module")
def device():
    with Cpu(DeviceOptions(threads=2, build_timeout=60, run_timeout=3)) as device:
        yield device


def test_a_bad_candidate_costs_only_its_own_trial(device):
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
    results = device.run(DOUBLE, device.build(programs), 0)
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


def test_a_kernel_that_skips_elements_cannot_pass_on_an_earlier_kernels_output(device):
    half = ComputeGraph.of([x, compute("y", (32,), lambda i: x(i) * 2.0)], ["x", "y"])
    good, partial = device.build([(DOUBLE, []), (half, [])])
    partial = replace(partial, compiled=replace(partial.compiled, graph=DOUBLE))
    errors = [result.error for result in device.run(DOUBLE, [good, partial], 0)]
    assert errors == [0, MeasureErrorNo.WRONG_ANSWER_ERROR]


def test_a_build_that_takes_too_long_is_stopped(device):
    (late,) = device.build([(DOUBLE, [])], timeout=1e-4)
    assert late.error == MeasureErrorNo.BUILD_TIMEOUT_ERROR
    assert all(result.compiled for result in device.build([(DOUBLE, [])] * 3))


def test_the_peak_kernel_builds_and_passes_its_check(device):
    assert Peak(device).gflops() > 0


def test_a_slow_start_of_the_baseline_does_not_shrink_its_batch(device, monkeypatch):
    rounds = iter([[3.0]])  # the baseline is timed first
    real = Worker.call
    monkeypatch.setattr(
        Worker,
        "call",
        lambda *call: next(rounds, [1.0]) if call[2] == "time_runs" else real(*call),
    )
    baseline = replace(device.build([(DOUBLE, [])])[0], latency_seconds=1.0)
    (result,) = device.measure(DOUBLE, [(DOUBLE, [["AN", 1, 0, 2]])], 0, baseline)
    assert result.latency_seconds == 1


def test_a_device_that_has_rested_works_on(device):
    device.rest()
    (result,) = device.measure(DOUBLE, [(DOUBLE, [])], 0)
    assert 0 < result.latency_seconds < 1


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        (None, "Cpu"),
        ("native", "Cpu"),
        (parse_target("cuda -arch=sm_75"), "Gpu"),
        (parse_target("cuda -arch=sm_100"), "AbsentGpu"),
        (f"llvm -mtriple={'aarch64' if machine() == 'x86_64' else 'x86_64'}-linux-gnu", "Emulated"),
    ],
)
def test_a_target_opens_its_kind_of_device(gpu_mocked, target, kind):
    with open_device(DeviceOptions(target)) as device:
        assert type(device).__name__ == kind
        assert (device.kernel_target != device.target) == (kind == "Emulated")
