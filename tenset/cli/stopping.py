"""End a command on Ctrl-C, SIGTERM or SIGHUP: soon, with one line, and with nothing left behind.

The first signal raises KeyboardInterrupt, so that the command can say how to go on. But Python
loses an exception in a callback from C, and raises none during a long call. So a thread waits for
the signal too, and ends the process if the command does not.
"""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from tenset.system.files import temporary_paths

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_GRACE_SECONDS = 3
_replaced: dict[int, Any] = {}  # the handlers from before the command


class Stopped(Exception):
    def __init__(self, number: int, message: str = "") -> None:
        super().__init__(message or "interrupted")
        self.status = 128 + number


@contextmanager
def stoppable(at_once: bool) -> Iterator[None]:
    """Raises Stopped, whatever a library made of the interrupt. With `at_once` nothing is raised
    and the process ends, since XGBoost and PyTorch can abort on an exception that crosses them."""
    received: list[int] = []
    finished, hook = threading.Event(), sys.unraisablehook

    def handle(number: int, _: object) -> None:
        if not received:  # a second one would cut the cleaning short
            received.append(number)
            sys.unraisablehook = lambda _: None
            if not (at_once or finished.is_set()):
                raise KeyboardInterrupt

    def watch() -> None:
        while number := os.read(alarms, 1)[0]:
            if number in _SIGNALS and (at_once or not finished.wait(_GRACE_SECONDS)):
                end_process(Stopped(number))

    alarms, ring = os.pipe2(os.O_CLOEXEC)
    os.set_blocking(ring, False)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    earlier_ring = signal.set_wakeup_fd(ring)
    try:
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                _replaced[number] = signal.signal(number, handle)
        yield
    except KeyboardInterrupt as interrupt:
        raise Stopped(received[0] if received else signal.SIGINT, str(interrupt)) from None
    except Exception:
        if not received:
            raise
    finally:
        finished.set()
        os.write(ring, b"\0")
        watcher.join()
        signal.set_wakeup_fd(earlier_ring)
        os.close(alarms)
        os.close(ring)
        # Python's own exit takes a second with PyTorch loaded, and would print a traceback.
        atexit.register(signal.signal, signal.SIGINT, signal.SIG_IGN)
        while _replaced:
            signal.signal(*_replaced.popitem())
        sys.unraisablehook = hook
    if received:
        raise Stopped(received[0])


def end_process(stop: Stopped) -> NoReturn:
    """The process becomes sweep.py. That ends all other threads, so none can write another file."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    words = Path(__file__).with_name("sweep.py"), stop.status, f"tenset: {stop}", *temporary_paths
    os.execv(sys.executable, [sys.executable, "-P", *map(str, words)])


def _leave_signals_to_parent() -> None:
    if _replaced:
        signal.set_wakeup_fd(-1)
        while _replaced:
            signal.signal(*_replaced.popitem())
        signal.signal(signal.SIGINT, signal.SIG_IGN)


os.register_at_fork(after_in_child=_leave_signals_to_parent)
