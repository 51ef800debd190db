import functools
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from threading import Event, current_thread, main_thread

import onnx
import pytest

from benchmarks.loopback import HOST, KEY, Tracker, free_port, stop
from tenset.backend.compiled import CompiledKernel
from tenset.backend.executable import Kernel
from tenset.backend.export import export
from tenset.backend.targets import host_target
from tenset.cli import main
from tenset.measure.device import DeviceOptions, Measurement
from tenset.measure.devices import open_device, rpc
from tenset.measure.devices.cpu import Cpu
from tenset.measure.example import PERIOD
from tenset.measure.network import NetworkJob
from tenset.program.dtype import DType
from tenset.program.expression import cast
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.machine import machine_of
from tenset.program.operators.variants import task_of
from tenset.records.record import MeasureErrorNo
from tenset.records.tuning_log import read_tuning_log
from tenset.runtime.cores import default_threads, runnable_threads
from tenset.search.space import Space
from tenset.system.worker import CallFailed, Worker
from tests.measure.small_dataset import dump_small_tasks, measured, unmeasured
from tests.models_for_tests import main_task, small_cnn
from tests.runtime import toy

pytestmark = pytest.mark.usefixtures("quick_runs", "without_torch")
RELEASE = f"""import gc, {rpc._SESSION} as module
module._session = module._timer = None
gc.collect()"""


@pytest.fixture(scope="module")
def tracker(without_torch):
    with Tracker() as tracker:
        yield tracker


class LastingSession(Worker):
    """Closing it only frees its server, since a new one would take seconds to import TVM."""

    def close(self):
        with suppress(CallFailed):  # it has then been stopped, which frees the server too
            if self.is_ready:
                self.call(5, exec, RELEASE, {})


@pytest.fixture(scope="module", autouse=True)
def lasting_parts(without_torch):
    """Only the first server's worker can last. The others die with the threads that start them."""
    session = LastingSession(rpc._SESSION)
    session.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            rpc,
            "Worker",
            lambda name: session if current_thread() is main_thread() else Worker(name),
        )
        patch.setattr(rpc, "build_programs", functools.cache(rpc.build_programs))
        yield
    session.stop()


def servers_of(tracker, threads, run_timeout=25, note=print):
    address = f"{HOST}:{tracker.port}"
    return open_device(DeviceOptions(None, threads, 60, run_timeout, address, KEY), note)


def test_a_network_is_tuned_checked_and_timed_on_servers(tracker, call_tenset, tmp_path):
    tracker.serve(2)
    onnx.save(small_cnn(), tmp_path / "cnn.onnx")

    def run(*words):
        result = call_tenset(*words, *tracker.flags, "--json", cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    tuned = run(
        "tune", "--network", "cnn.onnx", "--n-trials", 12, "--output", "cnn.so", "--threads", 3
    )
    assert tuned["latency_ms"] > 0 and tuned["max_relative_error"] < 1e-4
    assert tuned["onnxruntime_latency_ms"] is None
    log = read_tuning_log(tmp_path / tuned["log_file"])
    assert [trial.error for trial in log.trials] == [0] * 12
    assert (log.task_file.target.option("model"), log.task_file.cores) == (
        host_target().option("model"),
        3,
    )
    blocked = run(
        "tune",
        "--network",
        "cnn.onnx",
        "--n-trials",
        12,
        "--tuner",
        "random",
        "--graph-tuner",
        "dp",
    )
    assert not any(trial.error for trial in read_tuning_log(tmp_path / blocked["log_file"]).trials)
    timed = run("bench", "cnn.so", "--against", "cnn.onnx", "--profile")
    assert timed["threads"] == default_threads() and timed["max_relative_error"] < 1e-4
    assert sum(kernel["calls"] for kernel in timed["kernels"]) == 4

    content = bytearray((tmp_path / "cnn.so").read_bytes())
    content[18] ^= 62 ^ 183  # ELF's numbers for x86_64 and aarch64
    (tmp_path / "other.so").write_bytes(content)
    refused = call_tenset("bench", tmp_path / "other.so", *tracker.flags)
    assert refused.returncode == 1 and ", and the server is " in refused.stderr


def test_a_kernel_that_crashes_hangs_or_is_wrong_costs_one_trial_and_no_server(tracker, tmp_path):
    tracker.serve(2)
    x = placeholder("x", (64,))
    graph = ComputeGraph.of([x, compute("y", (64,), lambda i: x(i) * 2.0)], ["x", "y"])
    notes = []

    def kernel_of(body):
        command = ["cc", "-xc", "-c", "-fPIC", "-o", tmp_path / "k.o", "-"]
        subprocess.run(command, input=f"int bad(void) {{ {body} }}".encode(), check=True)
        return Kernel("bad", (tmp_path / "k.o").read_bytes(), 0)

    with servers_of(tracker, 2, 1, notes.append) as device:
        (good,) = device.build([(graph, [])])
        bodies = "return *(volatile int *)0;", "for (;;);", "return 0;"
        bad = [
            replace(good, compiled=replace(good.compiled, kernel=kernel_of(each)))
            for each in bodies
        ]
        results = device.run(graph, [good, *bad], 0)
    with Cpu(DeviceOptions(None, 2, 60, 1)) as here:
        twins = here.run(graph, [good, *bad], 0)
    assert [(each.error, each.message) for each in twins] == [
        (each.error, each.message) for each in results
    ]
    assert [each.error for each in results] == [
        MeasureErrorNo.NO_ERROR,
        MeasureErrorNo.RUNTIME_DEVICE_ERROR,
        MeasureErrorNo.RUN_TIMEOUT_ERROR,
        MeasureErrorNo.WRONG_ANSWER_ERROR,
    ]
    assert results[1].message == "Segmentation fault" and 0 < results[0].latency_seconds < 1
    assert not any("lost" in note for note in notes)


def test_a_server_may_work_in_any_folder_and_starts_only_threads_that_can_run(tmp_path):
    """Like TVM's C++ server, this one does not move to the folder that takes uploads."""
    server = (
        "import os; os.chdir = str; import sys, time; from tvm import rpc\n"
        "_, _, host, _, port, _, end, _, tracker, _, key = sys.argv\n"
        "tracker = host, int(tracker.split(':')[1])\n"
        "rpc.server.PopenRPCServerState(host, int(port), int(end), tracker_addr=tracker, key=key)\n"
        "time.sleep(600)"
    )
    export(toy.executable(counts_tasks=True), tmp_path / "toy.so")
    seen = []
    job = NetworkJob(
        tmp_path / "toy.so",
        None,
        [toy.IDS, toy.X],
        lambda each, *_: seen.extend(each),
        None,
        (0.01, 0.01),
    )
    with Tracker() as tracker:
        tracker.serve(1, ("-c", server))
        with servers_of(tracker, 1024) as device:
            device.run_network(job)
    assert seen[1] == runnable_threads(1024)


def test_a_server_and_a_worker_both_take_the_longest_share_on_too_few_cores(tracker, tmp_path):
    """Sleeps never end early. With real threads, the kernel would fail."""
    tracker.serve(max(len(tracker.servers), 1))
    source = """
    #include <unistd.h>
    __attribute__((weak)) int (*__TVMBackendParallelLaunch)(void *, void *, int);
    static int share(int task, int *group, int *count) {
      *count = group[2];
      return task == 999 ? usleep(5000) : 0;
    }
    int slow(float *x, float *y) {
      static int calls, count;
      for (int i = 0; i < 64; i++) y[i] = 2 * x[i];
      return __TVMBackendParallelLaunch(share, &count, 0) || (calls++ && count != 1000);
    }"""
    command = ["cc", "-xc", "-c", "-fPIC", "-o", tmp_path / "k.o", "-"]
    subprocess.run(command, input=source.encode(), check=True)
    kernel, x = Kernel("slow", (tmp_path / "k.o").read_bytes(), 0), placeholder("x", (64,))
    graph = ComputeGraph.of([x, compute("y", (64,), lambda i: x(i) * 2.0)], ["x", "y"])
    built = [Measurement(CompiledKernel(kernel, graph, (None,)))]
    for opened in (lambda: servers_of(tracker, 1000), lambda: Cpu(DeviceOptions(threads=1000))):
        with opened() as device:
            (result,) = device.run(graph, built, 0)
            assert device.is_simulated and not result.error and result.latency_seconds > 0.005


def product_of(name):
    """Its weights are packed, in elements of that type's size."""
    a, b = placeholder("a", (5, 96), name), placeholder("b", (96, 112), name, is_weight=True)
    total = DType(name).arithmetic
    c = compute(
        "c", (5, 112), lambda i, j, k: cast(a(i, k), total) * cast(b(k, j), total), over=(96,)
    )
    return task_of(ComputeGraph.of([a, b, c], ["a", "b", "c"]))


def test_arrays_of_several_periods_arrive_whole_for_every_variant_and_size_of_element(tracker):
    tracker.serve(max(len(tracker.servers), 1))
    conv = main_task("float[1,96,10,10] x", "y = Conv<pads=[1,1,1,1]>(x, w)", w=(112, 96, 3, 3))
    assert min(conv.graph.inputs[0].size, 96 * 112) > PERIOD and "winograd2" in conv.variants
    with servers_of(tracker, 2) as device:
        for task in (conv, *map(product_of, ("int8", "bfloat16", "float16", "float64"))):
            space = Space(task, machine_of(device.target, 2), 0)
            programs = {each.variant: each for each in (space.sample().program for _ in range(60))}
            assert programs.keys() == task.variants.keys()
            results = device.measure(task.graph, [*map(task.paired, programs.values())], 0)
            assert [each.message for each in results] == [""] * len(programs)


def test_servers_that_die_and_come_back_lose_and_repeat_no_record(
    tracker, call_tenset, tmp_path, monkeypatch
):
    tracker.serve(2)
    monkeypatch.chdir(tmp_path)
    dump_small_tasks(24)
    has_ended = Event()

    def reboot():
        while not measured() and not has_ended.wait(0.02):
            pass
        for server in tracker.servers:
            stop(server)
        tracker.serve(1)

    with ThreadPoolExecutor(1) as thread:
        rebooted = thread.submit(reboot)
        try:
            run = call_tenset("measure-programs", "--batch-size", 2, *tracker.flags)
        finally:
            has_ended.set()
        rebooted.result()
    output = run.stdout + run.stderr
    assert run.returncode == 0 and "a machine was lost" in output and "0 failed" in output, output
    assert measured() == unmeasured()


def test_what_cannot_be_reached_is_named(tracker, capsys, monkeypatch):
    monkeypatch.setattr(rpc, "_ANSWER_SECONDS", 2)
    tracker.serve(max(len(tracker.servers), 1))
    with socket.create_server((HOST, 0)) as silent:
        for address, key, message in [
            (f"{HOST}:{free_port()}", KEY, "cannot be reached"),
            (f"{HOST}:{tracker.port}", "other", f"no such server (its keys: {KEY})"),
            (f"{HOST}:{silent.getsockname()[1]}", KEY, "is not TVM's tracker"),
            (HOST, KEY, "write it as HOST:PORT"),
            (f"{HOST}:{tracker.port}", "", "give both"),
        ]:
            assert (
                main(["tune", "--network", "resnet_18", "--rpc-tracker", address, "--rpc-key", key])
                == 1
            )
            assert message in capsys.readouterr().err
