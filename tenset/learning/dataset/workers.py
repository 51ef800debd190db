"""A map over all cores that keeps its order, and holds only a few items in memory at a time."""

import gc
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from tenset.errors import TensetError
from tenset.system.pool import Pool

Item = TypeVar("Item")
Result = TypeVar("Result")
Ticket = TypeVar("Ticket")


def ordered_map(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[tuple[Item, Result]]:
    """Workers are forked, so `function` is never pickled. The first item runs here, so that one
    small log needs none."""
    items, work = iter(items), partial(_without_collector, function)
    for item in itertools.islice(items, 1 if workers > 1 else None):
        yield item, work(item)
    pool = Pool(work, workers)
    try:
        for item, future in submitted_ahead(partial(pool.submit, "__call__"), items, 2 * workers):
            result, failure, _ = future.result()
            if failure:
                raise failure.error or TensetError(
                    f"a worker failed ({failure}), perhaps for lack of memory; "
                    "free some, or run on fewer cores with taskset"
                )
            yield item, result
    finally:
        pool.stop()


def submitted_ahead(
    submit: Callable[[Item], Ticket], items: Iterable[Item], ahead: int
) -> Iterator[tuple[Item, Ticket]]:
    """Each item with what `submit` gave for it, once `ahead` later ones are submitted too."""
    pending: deque[tuple[Item, Ticket]] = deque()
    for item in items:
        pending.append((item, submit(item)))
        if len(pending) > ahead:
            yield pending.popleft()
    while pending:
        yield pending.popleft()


def _without_collector(function: Callable[[Item], Result], item: Item) -> Result:
    """Parsed records are many small lists without cycles. Tracing them doubles their cost."""
    gc.disable()
    try:
        return function(item)
    finally:
        gc.enable()
