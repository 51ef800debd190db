import math
import subprocess
import sys
from collections import Counter

import pytest

from tenset.tuning.metaschedule.scheduler import schedule_tasks


def batches_of(weights, latencies, total=40):
    order = []

    def run_batch(task):
        if len(order) == total:
            return None
        order.append(task)
        return latencies[task]

    schedule_tasks(weights, run_batch, 0)
    return order


def test_every_task_gets_a_batch_and_the_costliest_get_the_most():
    order = batches_of([1, 6, 1], [0.001, 0.001, 0.003])
    counts = Counter(order)
    assert order[:3] == [0, 1, 2] and counts[1] > counts[2] > counts[0]


def test_a_task_without_a_success_is_not_starved():
    assert batches_of([1, 1], [0.01, math.inf])[2] == 1


def test_an_interrupt_keeps_its_type():
    def run_batch(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        schedule_tasks([1, 1], run_batch, 0)


def test_the_pinned_ffi_works_and_the_slow_import_is_avoided(without_torch):
    code = """import sys, tvm
from tenset.tuning.metaschedule.scheduler import schedule_tasks
schedule_tasks([1], lambda task: None, 0)
assert "tvm.s_tir.tensor_intrin" not in sys.modules
assert "Tensor" in tvm.ir.save_json(tvm.te.placeholder((1,)))"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
