import os
import signal
import threading
import time

import psutil
import pytest

from tenset.errors import TensetError
from tenset.system.pool import Pool, started_early
from tenset.system.worker import CallFailed, CallTimedOut, Worker

SUBJECTS = pytest.mark.parametrize("subject", ["os", os], ids=["spawned", "forked"])


@SUBJECTS
def test_a_worker_is_replaced_after_it_hangs_dies_or_is_killed_while_idle(subject):
    worker = Worker(subject)
    try:
        first = worker.call(60, "getpid")
        with pytest.raises(CallTimedOut):
            worker.call(0.1, time.sleep, 60)
        assert not psutil.pid_exists(first)
        with pytest.raises(CallFailed, match="Killed"):
            worker.call(60, signal.raise_signal, signal.SIGKILL)
        os.kill(idle := worker.call(60, "getpid"), signal.SIGKILL)
        os.waitid(os.P_PID, idle, os.WEXITED | os.WNOWAIT)
        assert worker.call(60, "getpid") not in (first, idle, os.getpid())
    finally:
        worker.close()


def test_a_failure_costs_one_job_and_keeps_an_error_of_ours():
    def work(item):
        if item == 1:
            raise TensetError("x.json: " + "long " * 100 + "end")
        return 6 // item

    pool = Pool(work, 2)
    try:
        done = [future.result() for future in [pool.submit("__call__", at) for at in range(4)]]
    finally:
        pool.stop()
    assert [each.value for each in done] == [None, None, 3, 2]
    assert "by zero" in str(done[0].failure) and done[0].failure.error is None
    assert str(done[1].failure.error).endswith("long end")


@SUBJECTS
def test_stopping_fails_what_is_left_and_leaves_no_process_or_thread(subject):
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    pool = Pool(subject, 2)
    assert pool.submit("getppid").result().value == os.getpid()
    futures = [pool.submit(time.sleep, 60) for _ in range(5)]
    time.sleep(0.1)
    pool.stop()
    assert all(each.exception(10) or each.result().failure for each in futures)
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()
    assert set(psutil.Process().children()) <= children


def test_workers_start_as_jobs_wait_for_them_and_early_ones_are_taken_or_ended():
    def children():
        return {each.pid for each in psutil.Process().children()} - others

    others = set()
    others = children()
    pool = Pool("os", 2)
    try:
        with started_early(["os"]):
            pass
        assert not children()
        with started_early(["os"]):
            (early,) = children()
            assert [pool.submit("getpid").result().value for _ in range(2)] == [early] * 2
        assert children() == {early}
        for _ in range(3):
            pool.submit(time.sleep, 60)
        assert len(children()) == 2
    finally:
        pool.stop()
