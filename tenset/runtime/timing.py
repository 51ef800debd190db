"""Time rivals in turns, so that each meets the same noise and neither disturbs the other."""

import math
import time
from collections.abc import Callable, Sequence

WANTED_RUNS = 200  # of a library, here or on a server; enough for a p99
PROFILED_RUNS = 9
_BLOCK_SECONDS = 0.25
_LEAST_BLOCK_RUNS = 3
_LEAST_TURNS = 2
_WARM_UP_SECONDS = 0.02  # after a pause, cores take a while to speed up
_QUIET_SECONDS = 0.02  # two ticks of the clock that counts CPU time
_LONGEST_PAUSE_SECONDS = 1.0


def time_in_turns(
    functions: Sequence[Callable[[], object]], seconds: float = 1.0, runs: int | None = None
) -> list[list[float]]:
    """The seconds of each function's runs: about `seconds` of each, or else exactly `runs`.

    Thread pools spin after a run, and would take a core from the next function. So a turn is a
    block of runs, which begins once the process is idle, with runs that are thrown away.
    """
    samples: list[list[float]] = [[] for _ in functions]
    # The first run pays for threads and page faults. The second shows how long a block takes.
    slowest = max(_time_block(function, 2, 0)[1] for function in functions)
    block_seconds = max(_BLOCK_SECONDS, _LEAST_BLOCK_RUNS * slowest)
    turns = max(_LEAST_TURNS, math.ceil(seconds / block_seconds))
    for turn in range(turns):
        for function, times in zip(functions, samples, strict=True):
            if len(functions) > 1 or turn == 0:
                _wait_until_idle()
                _time_block(function, 1, _WARM_UP_SECONDS)
            if runs is None:
                times += _time_block(function, _LEAST_BLOCK_RUNS, seconds / turns)
            else:
                times += _time_block(function, runs * (turn + 1) // turns - len(times), 0)
    return samples


def _time_block(function: Callable[[], object], runs: int, seconds: float) -> list[float]:
    """At least this many runs, for at least this long."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < runs or time.perf_counter() < end:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return times


def _wait_until_idle() -> None:
    for _ in range(round(_LONGEST_PAUSE_SECONDS / _QUIET_SECONDS)):
        busy_seconds = time.process_time()
        time.sleep(_QUIET_SECONDS)
        if time.process_time() - busy_seconds < _QUIET_SECONDS / 10:
            return
