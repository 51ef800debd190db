"""Tiles that are shifted back from an edge overlap, and either thread may be the last to write."""

import ctypes

import numpy as np
import pytest

from tenset.backend.targets import host_target
from tenset.measure import jit
from tenset.program.machine import machine_of
from tenset.search.space import Space
from tests.backend.running import run
from tests.backend.test_launch import Launcher
from tests.models_for_tests import main_task

PROGRAMS = 2
TASKS = {
    "conv": ("float[1,16,13,11] x", "c = Conv<pads=[1,1,1,1]>(x, w) y = Tanh(c)", (40, 16, 3, 3)),
    "depthwise": ("float[1,21,13,11] x", "y = Conv<pads=[1,1,1,1], group=21>(x, w)", (21, 1, 3, 3)),
    "matmul": ("float[37,131] x", "c = MatMul(x, w) y = Erf(c)", (131, 83)),
    "softmax": ("float[67,131] x", "c = Mul(x, w) y = Softmax(c)", (131,)),
}


@pytest.mark.parametrize("name", TASKS)
def test_neither_the_order_of_the_tasks_nor_their_number_changes_a_bit(name, monkeypatch):
    inputs, body, weight = TASKS[name]
    task, generator, launches = main_task(inputs, body, w=weight), np.random.default_rng(0), []
    counts = []
    space = Space(task, machine_of(host_target(), 18), 0)
    arrays = [generator.normal(0, 0.3, each.shape).astype("float32") for each in task.graph.inputs]

    @Launcher
    def launch(body, closure, _):
        launches.append(count := counts[-1])
        group = (ctypes.c_int64 * 2)(0, count)
        return any(body(number, group, closure) for number in reversed(range(count)))

    monkeypatch.setattr(
        jit, "context_function", lambda _: ctypes.cast(launch, ctypes.c_void_p).value
    )
    for _ in range(PROGRAMS):
        program, results = space.sample().program, []
        for count in (1, 1009):
            counts.append(count)
            results.append(run(task, program, arrays).tobytes())
        assert results[0] == results[1], program
    assert launches
