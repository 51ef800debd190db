"""A map over all cores that keeps its order, and holds only a few items in memory at a time."""

import gc
import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from tenset.errors import TensetError

Item = TypeVar("Item")
Result = TypeVar("Result")

_function: Callable[[Any], Any]  # in a worker


def ordered_map(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[tuple[Item, Result]]:
    """Workers are forked, so `function` is never pickled. The first item runs here, so that one
    small log needs none."""
    items = iter(items)
    for item in itertools.islice(items, 1 if workers > 1 else None):
        yield item, _without_collector(function, item)
    pending: deque[tuple[Item, Future[Result]]] = deque()
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (function,))
    try:
        for item in items:
            pending.append((item, pool.submit(_call, item)))
            if len(pending) > 2 * workers:
                yield pending[0][0], pending.popleft()[1].result()
        for item, future in pending:
            yield item, future.result()
    except BrokenProcessPool as error:
        raise TensetError(
            "a worker was killed, perhaps for lack of memory; "
            "free some, or run on fewer cores with taskset"
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _without_collector(function: Callable[[Item], Result], item: Item) -> Result:
    """Parsed records are many small lists without cycles. Tracing them doubles their cost."""
    gc.disable()
    try:
        return function(item)
    finally:
        gc.enable()


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(item: object) -> Any:
    return _without_collector(_function, item)
