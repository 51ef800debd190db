import gc
import os
import subprocess
import sys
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


def test_a_network_runs_refuses_a_bad_index_and_profiles():
    network = run_in_process(toy.executable())
    (first,) = network([IDS, np.asfortranarray(X)])
    with pytest.raises(TensetError, match=toy.OUT_OF_RANGE):
        network([IDS + 10**9, X])
    seconds = network.profile([IDS, -X])
    assert len(seconds) == 3
    assert min(seconds) > 0
    np.testing.assert_allclose(first, toy.expected(), rtol=1e-6)


def test_no_more_threads_start_than_can_run():
    network = run_in_process(toy.executable(counts_tasks=True))
    with ThreadPoolExecutor(1, initializer=configure_threads, initargs=[1024]) as pool:
        assert pool.submit(network, [IDS, X]).result()[1] == runnable_threads(1024) < 1024


def test_threads_are_as_asked_and_nothing_is_pinned(capfd, monkeypatch):
    monkeypatch.setattr("tenset.measure.threads.runnable_threads", lambda threads: threads)
    many = os.cpu_count() + 1
    affinity = os.sched_getaffinity(0)
    network = run_in_process(toy.executable(counts_tasks=True))

    def in_a_fresh_thread():
        for threads in (many, 1, 2):
            configure_threads(threads)
            assert network([IDS, X])[1] == threads
        for task in Path("/proc/self/task").iterdir():
            assert task.name in earlier or os.sched_getaffinity(int(task.name)) == affinity
        with pytest.raises(TensetError, match="cannot grow"):
            configure_threads(many + 1)

    earlier = {task.name for task in Path("/proc/self/task").iterdir()}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(in_a_fresh_thread).result()
    inherited = subprocess.check_output(["sh", "-c", "echo $TVM_BIND_THREADS"], text=True)
    assert inherited.strip() == os.environ.get("TVM_BIND_THREADS", "")
    assert capfd.readouterr().err == ""


def test_the_runtime_loads_alone_and_tvm_can_follow():
    script = (
        "import sys; from tenset.measure.threads import configure_threads; configure_threads(1)\n"
        "print('tvm' in sys.modules); import tvm; print(tvm.runtime.num_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"False", b"1"]


def test_tvm_loads_without_pytorch_which_can_follow():
    script = """import sys
from tenset.system.imports import import_without_torch
import_without_torch("tvm")
import tenset.tuning.tune
assert "tvm" in sys.modules and "torch" not in sys.modules
import torch"""
    subprocess.run([sys.executable, "-c", script], check=True)
