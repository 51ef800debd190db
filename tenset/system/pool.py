"""The one pool of worker processes: it builds kernels, and it featurizes logs."""

import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from tenset.system.worker import CallFailed, Worker


class Done(NamedTuple):
    value: Any
    failure: CallFailed | None
    seconds: float


class Pool:
    """A thread drives each worker, so none waits while the caller is busy. They are not an
    executor's threads, for which Ctrl-C would have to wait."""

    def __init__(self, subject: object, size: int) -> None:
        """`subject` is each worker's. They start with `start`, or the first job."""
        self._subject, self.size = subject, size
        self._workers: list[Worker] = []

    def start(self) -> None:
        if not self._workers:
            self._jobs: queue.SimpleQueue = queue.SimpleQueue()
            self._workers = [Worker(self._subject) for _ in range(self.size)]
            for worker in self._workers:  # all before any thread, which a fork would not survive
                worker.start()
            for worker in self._workers:
                threading.Thread(target=_drive, args=(worker, self._jobs), daemon=True).start()

    def wait_until_ready(self) -> None:
        for worker in self._workers:
            worker.wait_until_ready()

    def submit(
        self, function: Callable[..., Any] | str, *arguments: Any, seconds: float = math.inf
    ) -> Future[Done]:
        self.start()
        self._jobs.put((future := Future[Done](), (seconds, function, *arguments)))
        return future

    def stop(self) -> None:
        """Jobs that are not done fail. The next job starts new workers."""
        while self._workers:
            self._workers.pop().close()
            self._jobs.put(None)


def _drive(worker: Worker, jobs: queue.SimpleQueue) -> None:
    while True:
        with suppress(Exception):  # the next job meets it again, and reports it
            worker.wait_until_ready()
        if not (job := jobs.get()):
            return
        (future, call), start = job, time.monotonic()
        try:
            future.set_result(Done(worker.call(*call), None, time.monotonic() - start))
        except CallFailed as failure:
            future.set_result(Done(None, failure, time.monotonic() - start))
        except Exception as error:
            future.set_exception(error)
