import gc
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tenset.backend.executable import Kernel
from tenset.errors import TensetError
from tenset.measure.jit import load_kernel, run_in_process
from tenset.measure.threads import configure_threads
from tenset.runtime.cores import runnable_threads
from tenset.system.memory import allocate
from tests.runtime import toy
from tests.runtime.toy import IDS, X


@pytest.mark.parametrize("size", [0, 100, 3 << 20])
def test_memory_is_aligned_zeroed_and_writable(size):
    memory = allocate(size)
    assert (memory.shape, memory.dtype, memory.ctypes.data % 64) == ((size,), np.uint8, 0)
    assert memory.flags.writeable
    assert not memory.any()


def test_one_symbol_loads_twice_without_a_compiler(monkeypatch):
    kernel = toy.kernel("exponential")
    monkeypatch.setenv("PATH", "")
    first, second = load_kernel(kernel), load_kernel(kernel)
    del first
    y = np.empty_like(X)
    assert second(X.ctypes.data, y.ctypes.data, 0) == 0
    np.testing.assert_allclose(y, np.exp(X), rtol=1e-6)


def test_dropped_kernels_give_their_code_back():
    def code_regions():
        gc.collect()
        return Path("/proc/self/maps").read_text().count(" r-xp 00000000 00:00 0")

    before = code_regions()
    kernels = [load_kernel(toy.kernel("count")) for _ in range(5)]
    assert code_regions() > before
    del kernels
    assert code_regions() == before


def test_bad_object_code_is_an_error():
    with pytest.raises(TensetError, match="kernel broken cannot be loaded"):
        load_kernel(Kernel("broken", b"not an object file", 0))


def test_a_network_runs_and_refuses_a_bad_index():
    network = run_in_process(toy.executable())
    (first,) = network([IDS, np.asfortranarray(X)])
    with pytest.raises(TensetError, match=toy.OUT_OF_RANGE):
        network([IDS + 10**9, X])
    network([IDS, -X])
    np.testing.assert_allclose(first, toy.expected(), rtol=1e-6)


def test_no_more_threads_start_than_can_run():
    network = run_in_process(toy.executable(counts_tasks=True))
    with ThreadPoolExecutor(1, initializer=configure_threads, initargs=[1024]) as pool:
        assert pool.submit(network, [IDS, X]).result()[1] == runnable_threads(1024) < 1024


def test_threads_are_as_asked_are_not_pinned_and_end_with_their_caller(capfd, monkeypatch):
    monkeypatch.setattr("tenset.measure.threads.runnable_threads", lambda threads: threads)
    many, affinity = os.cpu_count() + 1, os.sched_getaffinity(0)
    network = run_in_process(toy.executable(counts_tasks=True))

    def new_threads():
        return {int(task.name) for task in Path("/proc/self/task").iterdir()} - earlier

    def in_a_fresh_thread():
        for threads in (2, 1, many):
            configure_threads(threads)
            assert network([IDS, X])[1] == threads
        assert [*map(os.sched_getaffinity, new_threads())] == [affinity] * many

    earlier = set()
    earlier = new_threads()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(in_a_fresh_thread).result()
    end = time.monotonic() + 10
    while new_threads() and time.monotonic() < end:
        time.sleep(0.01)
    assert not new_threads() and capfd.readouterr().err == ""


@pytest.mark.parametrize("compiler", ["", "missing"])
def test_kernels_run_on_the_librarys_pool_and_without_a_compiler_on_tvms(compiler):
    script = """import ctypes, os, sys
sys.modules["torch"] = None
from tenset.measure.jit import run_in_process
from tenset.measure.threads import configure_threads, context_function, _tvm_runtime
from tests.runtime import toy
affinity, counts = os.sched_getaffinity(0), []
network = run_in_process(toy.executable(counts_tasks=True))
for threads in (1, 2):
    configure_threads(threads)
    counts.append(int(network([toy.IDS, toy.X])[1]))
name = "TVMBackendParallelLaunch"
is_tvms = context_function(name) == ctypes.cast(_tvm_runtime()[name], ctypes.c_void_p).value
print(*counts, is_tvms, os.sched_getaffinity(0) == affinity)
os.system("echo $TVM_BIND_THREADS")"""
    environment = os.environ | {"CC": compiler, "PYTHONPATH": os.pathsep.join(sys.path)}
    words = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert words.split() == ["1", str(runnable_threads(2)), str(bool(compiler)), "True"]


def test_tvm_loads_without_pytorch_which_can_follow():
    script = """import sys
from tenset.system.imports import claim_process, import_quickly
claim_process()
import_quickly("tvm")
import tenset.tuning.tune
assert "tvm" in sys.modules and "torch" not in sys.modules
import torch"""
    subprocess.run([sys.executable, "-c", script], check=True)
