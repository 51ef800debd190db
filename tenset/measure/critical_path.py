"""What a library would take on any number of cores, if memory and barriers were free."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tenset.errors import TensetError
from tenset.measure.shares import Simulation, launches_of, typical
from tenset.runtime.cores import MOST_THREADS
from tenset.runtime.library import Library

_LEAST_TURNS, _MOST_TURNS = 3, 25
_TURN_RUNS = 4  # simulated ones. With under some 50 in all, noise would pass for imbalance


@dataclass(frozen=True)
class KernelPath:
    """All calls of one task."""

    name: str
    calls: int
    threads: int  # the most that one of its launches uses
    path_seconds: float  # its serial part, and the longest share of each launch
    total_seconds: float  # its serial part, and all shares


@dataclass(frozen=True)
class CriticalPath:
    kernels: list[KernelPath]  # the longest first
    between_seconds: float  # in the library, but outside its kernels
    one_thread_seconds: list[float]  # the latency of the library, and then of any baseline
    runs: int

    @property
    def seconds(self) -> float:
        return self.between_seconds + sum(each.path_seconds for each in self.kernels)


class _Run(NamedTuple):
    between_seconds: float
    call_seconds: np.ndarray
    shares: np.ndarray


def critical_path(
    library: Library,
    inputs: Sequence[np.ndarray],
    cores: int,
    baseline: Library | None = None,
    seconds: float = 20,
) -> CriticalPath:
    """The runs on one thread and the simulated ones take turns, and are compared turn by turn.
    Each follows one that brings its library's weights back into the cache."""
    if cores > MOST_THREADS:
        raise TensetError(f"cannot simulate {cores} cores; ask for 1 to {MOST_THREADS}")
    simulation, libraries = Simulation(), [baseline, library] if baseline else [library]

    def simulated_run() -> _Run:
        calls, shares = simulation.shares_of(partial(library._call_seconds, inputs, cores))
        return _Run(simulation.seconds - calls.sum(), calls, shares)

    simulated: list[_Run] = []
    alone: list[list[float]] = [[] for _ in libraries]
    end = time.monotonic() + seconds
    for turn in range(_MOST_TURNS):
        if turn >= _LEAST_TURNS and time.monotonic() > end:
            break
        simulated += [simulated_run() for _ in range(1 + _TURN_RUNS)][1:]
        for each, runs in zip(libraries, alone, strict=True):
            runs += [each._call_seconds(inputs, 1).sum() for _ in range(2)][1:]
    between = float(typical([run.between_seconds for run in simulated]))
    kernels = _kernels(library._manifest.calls, simulated)
    # At the speed that the machine had in the typical simulated run.
    total = sum(each.total_seconds for each in kernels)
    lasts = simulated[_TURN_RUNS - 1 :: _TURN_RUNS]
    speeds = np.array([total / (run.call_seconds.sum() or 1) for run in lasts])
    latencies = [float(np.median(speeds * runs)) + between for runs in alone[::-1]]
    return CriticalPath(kernels, between, latencies, len(simulated))


def _kernels(names: Sequence[str], runs: Sequence[_Run]) -> list[KernelPath]:
    def by_call(calls: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        return np.bincount(calls, seconds, len(names))

    rests = [run.call_seconds - by_call(run.shares["call"], run.shares["seconds"]) for run in runs]
    serial, launches = typical(rests), launches_of([run.shares for run in runs])
    path = serial + by_call(launches.calls, launches.longest_seconds)
    total = serial + by_call(launches.calls, launches.total_seconds)
    threads = np.ones(len(names), int)
    np.maximum.at(threads, launches.calls, launches.threads)
    calls: dict[str, list[int]] = {}
    for number in np.flatnonzero(total).tolist():  # the others are on another path
        calls.setdefault(names[number], []).append(number)
    kernels = [
        KernelPath(
            name, len(at), int(threads[at].max()), float(path[at].sum()), float(total[at].sum())
        )
        for name, at in calls.items()
    ]
    return sorted(kernels, key=lambda each: -each.path_seconds)
