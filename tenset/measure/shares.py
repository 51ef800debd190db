"""The times of threads' shares, each done alone, and what they would take side by side."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

SHARE = np.dtype([("call", "<i4"), ("thread", "<i4"), ("seconds", "<f8")])  # see driver.h
DOUBLING_SECONDS = 0.5e-6  # what a trial assumes that a launch costs, each time its threads double
_TICK_SECONDS = 1e-15  # so that a launch too short for the clock is divided evenly

Result = TypeVar("Result")


class Simulation:
    """Memory in which runtime/driver/launch.c notes each share of one run."""

    def __init__(self) -> None:
        self._make_room(1024)

    def _make_room(self, room: int) -> None:
        fields = ("room", "<i8"), ("count", "<i8"), ("seconds", "<f8"), ("shares", SHARE, (room,))
        self._memory = np.zeros((), list(fields))
        self._memory["room"] = room
        self.address: int = self._memory.ctypes.data

    @property
    def seconds(self) -> float:
        """Of a network's last run, inside its library."""
        return float(self._memory["seconds"])

    def shares_of(self, run: Callable[[int], Result]) -> tuple[Result, np.ndarray]:
        """`run` gets the address. It is repeated if its shares did not fit."""
        while True:
            self._memory["count"] = 0
            result = run(self.address)
            if (count := int(self._memory["count"])) <= self._memory["room"]:
                return result, self._memory["shares"][:count].copy()
            self._make_room(count)


class Launches(NamedTuple):
    """One item for each."""

    calls: np.ndarray  # the number of the call that made it
    threads: np.ndarray
    longest_seconds: np.ndarray  # of its shares
    total_seconds: np.ndarray


def launches_of(runs: Sequence[np.ndarray]) -> Launches:
    """From runs that all have the same shares. A launch's typical time is divided as its shares
    typically divide it. A machine's speed drifts, so of the shares' own typical times the longest
    would be whichever had met the most slow runs."""
    shares, seconds = runs[0], np.array([each["seconds"] for each in runs])
    firsts = np.flatnonzero(shares["thread"] == 0)
    threads, totals = np.diff(firsts, append=len(shares)), np.add.reduceat(seconds, firsts, axis=1)
    parts = typical([*(seconds + _TICK_SECONDS) / (totals.repeat(threads, 1) + _TICK_SECONDS)])
    longest = np.maximum.reduceat(parts, firsts) / np.add.reduceat(parts, firsts)
    return Launches(
        shares["call"][firsts], threads, longest * typical([*totals]), typical([*totals])
    )


def typical(runs: Sequence[np.ndarray] | Sequence[float]) -> np.ndarray:
    return np.sort(runs, axis=0)[(len(runs) - 1) // 2]


def trial_seconds(seconds: Sequence[float], runs: Sequence[np.ndarray]) -> float:
    """A kernel's time on as many cores as it has shares. `seconds` are those of its whole runs."""
    serial = [whole - each["seconds"].sum() for whole, each in zip(seconds, runs, strict=True)]
    launches = launches_of(runs)
    barriers = DOUBLING_SECONDS * sum(map(math.log2, launches.threads))
    return float(typical(serial) + launches.longest_seconds.sum() + barriers)
