"""Machines that take one job at a time. A job whose machine is lost starts again on another."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from typing import Generic, Protocol, Self, TypeVar

from tenset.errors import TensetError

_ATTEMPTS = 4  # of one job; it may be what brings the machines down
_REBOOT_SECONDS = 600
_RETRY_SECONDS = 1


class Closable(Protocol):
    def close(self) -> None: ...


Machine = TypeVar("Machine", bound=Closable)
Item = TypeVar("Item")
Result = TypeVar("Result")


class MachineLost(Exception):
    pass


class Fleet(Generic[Machine]):
    def __init__(self, name: str, size: int, note: Callable[[str], None], *ready: Machine) -> None:
        """The rest of `size` are connected in the background."""
        self._name, self.size, self._note = name, size, note
        self._idle: queue.LifoQueue[Machine] = queue.LifoQueue()
        self._all, self._live = list(ready), len(ready)
        self._lock, self._closed, self._held = (
            threading.Lock(),
            threading.Event(),
            threading.local(),
        )
        for machine in ready:
            self._idle.put(machine)
        for _ in range(size - len(ready)):
            self._find_one()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        for machine in self._all:
            machine.close()

    def _connect(self) -> Machine | None:
        """A new machine, or None to be asked again. It may block."""
        raise NotImplementedError

    def _owned(self, machine: Machine) -> Machine:
        """It is closed with the fleet."""
        with self._lock:
            self._all.append(machine)
            if self._closed.is_set():
                machine.close()
        return machine

    def _find_one(self) -> None:
        def find() -> None:
            while not self._closed.is_set() and not (machine := self._connect()):
                self._closed.wait(_RETRY_SECONDS)
            if not self._closed.is_set() and machine:
                with self._lock:
                    self._live += 1
                self._idle.put(machine)
            self._closed.wait()  # a worker process dies with the thread that started it

        threading.Thread(target=find, daemon=True).start()

    def _take(self) -> Machine:
        last_seen = time.monotonic()
        while not self._closed.is_set():
            try:
                return self._idle.get(timeout=_RETRY_SECONDS)
            except queue.Empty:
                last_seen = time.monotonic() if self._live else last_seen
            if time.monotonic() > last_seen + _REBOOT_SECONDS:
                break
        raise TensetError(
            f"{self._name}: no machine has answered for {_REBOOT_SECONDS // 60} minutes; "
            "start one, and go on from the log"
        )

    def use(self, job: Callable[[Machine], Result]) -> Result:
        """Inside a job, this thread's further uses get the same machine."""
        if held := getattr(self._held, "machine", None):
            return job(held)
        for _ in range(_ATTEMPTS):
            machine = self._held.machine = self._take()
            try:
                return job(machine)
            except MachineLost as loss:
                cause, self._held.machine = loss, None
                machine.close()
                with self._lock:
                    self._live -= 1
                if not self._closed.is_set():
                    waiting = f"once one is back, within {_REBOOT_SECONDS // 60} minutes"
                    when = "on another" if self._live else waiting
                    self._note(f"{self._name}: a machine was lost; its batch starts again {when}")
                    self._find_one()
            finally:
                if self._held.machine:
                    self._idle.put(machine)
                self._held.machine = None
        raise TensetError(
            f"{self._name}: one batch lost {_ATTEMPTS} machines ({cause}); "
            "check their memory, and go on from the log"
        )


def as_finished(
    function: Callable[[Item], Result], items: Iterable[Item], width: int
) -> Iterator[tuple[Item, Result]]:
    """`width` at a time. An item is taken only when there is room for it."""
    if width == 1:
        yield from ((item, function(item)) for item in items)
        return

    def work(item: Item, future: Future[Result]) -> None:
        try:
            future.set_result(function(item))
        except Exception as error:
            future.set_exception(error)

    running: dict[Future[Result], Item] = {}
    items = iter(items)
    while True:
        for item in islice(items, width - len(running)):
            running[future := Future[Result]()] = item
            # Not an executor's thread, for which Ctrl-C would have to wait.
            threading.Thread(target=work, args=(item, future), daemon=True).start()
        if not running:
            return
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            yield running.pop(future), future.result()
