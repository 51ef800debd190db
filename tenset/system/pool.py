"""The one pool of worker processes: it searches, builds kernels, and featurizes logs."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from tenset.system.worker import CallFailed, Worker

_early = threading.local()  # a worker dies with the thread that started it


class Done(NamedTuple):
    value: Any
    failure: CallFailed | None
    seconds: float


class Pool:
    """A thread drives each worker, so none waits while the caller is busy. They are not an
    executor's threads, for which Ctrl-C would have to wait."""

    def __init__(self, subject: object, size: int) -> None:
        """`subject` is each worker's. They start with `start`, or as jobs wait for them."""
        self._subject, self.size = subject, size
        self._workers: list[Worker] = []
        self._unfinished: list[Future[Done]] = []
        self._lock = threading.Lock()

    def start(self, count: int = 0) -> None:
        """So many, by default all. Forks all start at once, as they would not survive a thread."""
        is_spawned = isinstance(self._subject, str)
        count = min(count, self.size) if count and is_spawned else self.size
        with self._lock:
            if not self._workers:
                self._jobs: queue.SimpleQueue = queue.SimpleQueue()
            new = [new_worker(self._subject) for _ in range(len(self._workers), count)]
            self._workers += new
            for worker in new:
                worker.start()
            for worker in new:
                threading.Thread(target=_drive, args=(worker, self._jobs), daemon=True).start()

    def wait_until_ready(self) -> None:
        """Until none is starting. It waits for no job."""
        for worker in self._workers:
            if not worker.is_ready:
                worker.wait_until_ready()

    def submit(
        self, function: Callable[..., Any] | str, *arguments: Any, seconds: float = math.inf
    ) -> Future[Done]:
        future = Future[Done]()
        self._unfinished = [*(each for each in self._unfinished if not each.done()), future]
        self.start(len(self._unfinished))
        self._jobs.put((future, (seconds, function, *arguments)))
        return future

    def stop(self) -> None:
        """Jobs that are not done fail. The next job starts new workers."""
        while self._workers:
            self._workers.pop().close()
            self._jobs.put(None)


@contextmanager
def started_early(modules: Sequence[str]) -> Iterator[None]:
    """A worker imports each while this process imports its own. `new_worker` hands them out."""
    _early.workers = workers = [(module, Worker(module)) for module in modules]
    try:
        for _, worker in workers:
            worker.start()
        yield
    finally:
        while workers:
            workers.pop()[1].close()


def new_worker(subject: object) -> Worker:
    for at, (module, _) in enumerate(getattr(_early, "workers", ())):
        if module == subject:
            return _early.workers.pop(at)[1]
    return Worker(subject)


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
