"""Time functions in turns, so that each meets the same noise and neither disturbs the other."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

WANTED_RUNS = 200  # of a library, here or on a server; enough for a p99
PROFILED_RUNS = 9
_BLOCK_SECONDS = 0.25
_LEAST_BLOCK_RUNS = 3
_LEAST_TURNS = 2
_WARM_UP_SECONDS = 0.02  # after a pause, cores take a while to speed up
_QUIET_SECONDS = 0.02  # two ticks of the clock that counts CPU time
_LONGEST_PAUSE_SECONDS = 1.0
_STRETCHES = 4  # into which a function's runs are cut, to see the machine drift
_LEAST_DRIFT, _MOST_DRIFT = 1.05, 1.3  # between these, it matters if two are closer than it
_MOST_WAITING = 0.15


def seconds_to_spend(function: Callable[[], object], least: float, most: float) -> float:
    """For `WANTED_RUNS` of it."""
    if least == most:
        return least
    return min(max(_time_block(function, 1, 0)[0] * WANTED_RUNS, least), most)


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
                wait_until_idle()
                _time_block(function, 1, _WARM_UP_SECONDS)
            if runs is None:
                times += _time_block(function, _LEAST_BLOCK_RUNS, seconds / turns)
            else:
                times += _time_block(function, runs * (turn + 1) // turns - len(times), 0)
    return samples


class NoiseWatch:
    """From when it is made, whether the machine lets timings be trusted."""

    def __init__(self) -> None:
        self._before = _thread_times()

    def complaint(self, samples: Sequence[Sequence[float]], is_here: bool = True) -> str:
        """For a user; empty if there is none. `samples` are those of one function or two."""
        changes = [
            [now - then for now, then in zip(times, self._before.get(thread, (0, 0)), strict=True)]
            for thread, times in _thread_times().items()
        ]
        waiting = sum(waited for _, waited in changes) / (sum(map(sum, changes)) or 1)
        drift, medians = max(map(_drift, samples)), [*map(statistics.median, samples)]
        margin = max(medians) / min(medians) if len(samples) > 1 else math.inf
        if is_here and waiting > _MOST_WAITING:
            cause = f"other programs kept its threads waiting for {waiting:.0%} of the time"
        elif drift > min(max(margin, _LEAST_DRIFT), _MOST_DRIFT):
            cause = f"its speed changed by {drift - 1:.0%} during the runs"
        else:
            return ""
        return (
            f"The host was too noisy to trust these times: {cause}; measure again when it is idle"
        )


def _drift(seconds: Sequence[float]) -> float:
    size = max(len(seconds) // _STRETCHES, _LEAST_BLOCK_RUNS)
    starts = range(0, max(len(seconds) - size, 0) + 1, size)
    medians = [statistics.median(seconds[start : start + size]) for start in starts]
    return max(medians) / min(medians)


def _thread_times() -> dict[str, tuple[int, int]]:
    """For each of this process's threads, the nanoseconds that it ran, and waited for a CPU."""
    times = {}
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has ended, or the kernel does not count
            ran, waited, _ = (thread / "schedstat").read_text().split()
            times[thread.name] = int(ran), int(waited)
    return times


def _time_block(function: Callable[[], object], runs: int, seconds: float) -> list[float]:
    """At least this many runs, for at least this long."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < runs or time.perf_counter() < end:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return times


def wait_until_idle() -> None:
    for _ in range(round(_LONGEST_PAUSE_SECONDS / _QUIET_SECONDS)):
        busy_seconds = time.process_time()
        time.sleep(_QUIET_SECONDS)
        if time.process_time() - busy_seconds < _QUIET_SECONDS / 10:
            return
