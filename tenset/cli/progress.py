"""How long commands show their progress: a bar on a terminal, and now and then a line in a pipe."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LINES = 5

Show = Callable[[int, int | None], None]  # how many are done, and of how many if that is known


@contextmanager
def shown_progress(title: str, unit: str) -> Iterator[Show]:
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # no thread, as workers are forked
    last_line = time.monotonic()
    with tqdm(desc=title, unit=f" {unit}", leave=False, delay=0.1, disable=None) as bar:

        def show(done: int, total: int | None) -> None:
            nonlocal last_line
            if not bar.disable:
                bar.total = total
                bar.update(done - bar.n)
            elif time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                share = f"{done:,} of {total:,}" if total else f"{done:,}"
                print(f"{title}: {share} {unit}", file=sys.stderr)
                last_line = time.monotonic()

        yield show
