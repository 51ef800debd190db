"""Many callers at once, each of which calls again as soon as it has its answer."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tenset.frontend.onnx_runtime import open_session
from tenset.frontend.source import ModelSource
from tenset.measure.reference import as_one_line
from tenset.measure.timing import wait_until_idle

Feed = Mapping[str, np.ndarray]
Serve = Callable[[Feed], object]
_TURNS = 4
_WARM_UP_SECONDS = 0.1
_TRIAL_SHARE = 0.25  # of the time, for each of ONNX Runtime's settings


class Traffic(NamedTuple):
    latencies: list[float]  # in seconds, as a caller sees them
    seconds: float

    @property
    def calls_per_second(self) -> float:
        return len(self.latencies) / self.seconds


class Peer(NamedTuple):
    """A session of ONNX Runtime, which all callers share."""

    serve: Serve
    threads: int
    spins: bool


def serve_in_turns(
    engines: Sequence[Serve], feeds: Sequence[Feed], callers: int, seconds: float
) -> list[Traffic]:
    """About `seconds` of each. All meet the feeds in the same order."""
    totals = [Traffic([], 0.0) for _ in engines]
    numbers = [itertools.count() for _ in engines]
    with ThreadPoolExecutor(callers) as threads:
        for _, at in itertools.product(range(_TURNS), range(len(engines))):
            block = partial(_block, threads, callers, engines[at], feeds)
            wait_until_idle()
            block(itertools.count(), _WARM_UP_SECONDS)
            turn = block(numbers[at], seconds / _TURNS)
            totals[at] = Traffic(
                totals[at].latencies + turn.latencies, totals[at].seconds + turn.seconds
            )
    return totals


def best_peer(
    source: ModelSource, feeds: Sequence[Feed], callers: int, threads: int, seconds: float
) -> Peer:
    """The setting that serves the most calls: 1, 2, 4 ... `threads`, with and without spinning."""
    counts = sorted({threads, *(1 << power for power in range(threads.bit_length()))})
    best = None
    for count, spins in ((n, spins) for n in counts for spins in (True, False)[: 1 + (n > 1)]):
        session = source.open(partial(_session, source.name, count, spins))
        peer = Peer(partial(session.run, None), count, spins)
        with as_one_line(f"{source.name}: ONNX Runtime cannot run it"):
            (traffic,) = serve_in_turns([peer.serve], feeds, callers, seconds * _TRIAL_SHARE)
        if not best or traffic.calls_per_second > best[0]:
            best = traffic.calls_per_second, peer
    assert best
    return best[1]


def _session(name: str, threads: int, spins: bool, model: Any) -> Any:
    with as_one_line(f"{name}: ONNX Runtime cannot load it"):
        return open_session(model, threads, spins=spins)


def _block(
    threads: ThreadPoolExecutor,
    callers: int,
    serve: Serve,
    feeds: Sequence[Feed],
    numbers: Iterator[int],
    seconds: float,
) -> Traffic:
    starts: list[float] = []
    together = threading.Barrier(callers, lambda: starts.append(time.perf_counter()))

    def keep_calling() -> list[float]:
        together.wait()
        latencies: list[float] = []
        while (start := time.perf_counter()) < starts[0] + seconds or not latencies:
            serve(feeds[next(numbers) % len(feeds)])
            latencies.append(time.perf_counter() - start)
        return latencies

    try:
        futures = [threads.submit(keep_calling) for _ in range(callers)]
        latencies = [latency for each in futures for latency in each.result()]
    finally:
        together.abort()
    return Traffic(latencies, time.perf_counter() - starts[0])
