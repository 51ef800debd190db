import ctypes

import numpy as np
import pytest

from tenset.backend.executable import ANNOUNCE
from tenset.backend.kernel import compile_kernel, compile_open
from tenset.backend.targets import host_target
from tenset.measure import jit
from tenset.program.graph import ComputeGraph, compute, placeholder
from tenset.program.size import Symbol, size_of
from tenset.program.steps import Annotation

Body = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
Launcher = ctypes.CFUNCTYPE(ctypes.c_int, Body, ctypes.c_void_p, ctypes.c_int)
Announce = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_double)
BY_ROWS = [["AN", 1, 0, Annotation.PARALLEL]]


def doubling(rows, columns):
    x = placeholder("x", (rows, columns))
    y = compute("y", (rows, columns), lambda i, j: x(i, j) + x(i, j))
    return ComputeGraph.of([x, y], ["x", "y"])


class Watched:
    """A kernel on a pool that does only the task that the test names."""

    def __init__(self, kernel, monkeypatch):
        def launch(body, closure, _):
            return body(self._task, (ctypes.c_int64 * 2)(0, self._count), closure)

        def announce(*values):
            self.announced = values
            return 0

        self._callbacks = Launcher(launch), Announce(announce)
        ours = [ctypes.cast(each, ctypes.c_void_p).value for each in self._callbacks]
        monkeypatch.setattr(jit, "context_function", lambda name: ours[0])
        monkeypatch.setattr(jit, "pool_function", {ANNOUNCE: ours[1]}.get)
        self._function = jit.load_kernel(kernel)

    def rows(self, task, count, shape):
        self._task, self._count = task, count
        x, y, sizes = np.ones(shape, "float32"), np.zeros(shape, "float32"), np.array(shape)
        assert self._function(x.ctypes.data, y.ctypes.data, 0, sizes.ctypes.data) == 0
        return np.flatnonzero(y[:, 0]).tolist()


@pytest.fixture
def open_kernel(monkeypatch):
    graph = doubling(size_of(Symbol(0, "rows")), size_of(Symbol(1, "columns")))
    return Watched(compile_open(graph, BY_ROWS, host_target()).compiled.kernel, monkeypatch)


@pytest.mark.parametrize("count", [1, 2, 3, 7, 18, 18 * 16])
def test_each_task_does_its_even_share_of_any_number_of_jobs(open_kernel, count):
    for jobs in (0, 1, 2, 17, 18, 20, 97, 1009):
        shares = [open_kernel.rows(task, count, (jobs, 2)) for task in range(count)]
        assert shares == [
            [*range(i * jobs // count, (i + 1) * jobs // count)] for i in range(count)
        ]


def test_the_last_of_many_tasks_ends_at_the_last_of_many_jobs(open_kernel):
    jobs, count = 1_000_003, 1024 * 16  # their product does not fit in 32 bits
    assert open_kernel.rows(count - 1, count, (jobs, 1)) == [*range(jobs - 62, jobs)]


def test_a_launch_announces_its_work_at_the_sizes_of_the_call(open_kernel):
    for rows, columns in ((5, 3), (40, 700)):
        open_kernel.rows(0, 1, (rows, columns))
        assert open_kernel.announced == (rows, rows * columns)


def test_a_fixed_kernel_shares_and_announces_alike(monkeypatch):
    kernel = Watched(compile_kernel(doubling(20, 9), BY_ROWS, host_target()).kernel, monkeypatch)
    shares = [kernel.rows(task, 18, (20, 9)) for task in range(18)]
    assert {*map(len, shares)} == {1, 2} and np.concatenate(shares).tolist() == [*range(20)]
    assert kernel.announced == (20, 180)
