"""Measure a batch for a dataset: build it, time it steadily, and time one program again."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from tenset.measure.measurer import Measurement, Measurer
from tenset.measure.peak import Peak
from tenset.measure.steady import SteadyTimer
from tenset.measure.timers import Timer
from tenset.program.graph import ComputeGraph
from tenset.program.steps import Steps
from tenset.program.target import Target

_COLD_WEIGHT_BYTES = 1 << 30  # a task belongs to no one network, so its weights are always cold

Programs = Sequence[tuple[ComputeGraph, Steps]]


class Timed(NamedTuple):
    results: list[Measurement]  # without their kernels
    disagreement: float | None  # between two measurements of one program
    repeated: int
    corrected: int


class Stations(Protocol):
    """Machines of one kind. `measure` may be called from `size` threads."""

    target: Target
    threads: int
    size: int

    def measure(self, graph: ComputeGraph, programs: Programs) -> Timed: ...


class Station:
    """Builds here, and times wherever the measurer does."""

    def __init__(self, measurer: Measurer) -> None:
        self.target, self.threads, self.size = (
            measurer.target,
            measurer.threads,
            measurer.timers.size,
        )
        self._measurer, self._peak = measurer, Peak(measurer)
        self._steady: dict[Timer, SteadyTimer] = {}

    def measure(self, graph: ComputeGraph, programs: Programs) -> Timed:
        built = self._measurer.build(programs)
        return self._measurer.timers.use(lambda timer: self._time(timer, graph, list(built)))

    def _time(self, timer: Timer, graph: ComputeGraph, built: list[Measurement]) -> Timed:
        if timer not in self._steady:
            self._steady[timer] = SteadyTimer(self._peak.gflops)
        measurer, steady, disagreement = self._measurer, self._steady[timer], None
        steady.repeated = steady.corrected = 0

        def run() -> list[Measurement]:
            # Kept, so that a failure is not tried again.
            built[:] = measurer.run(graph, built, _COLD_WEIGHT_BYTES)
            return built

        results = steady.time(run)
        working = sorted(
            (each for each in results if not each.error), key=lambda each: each.latency_seconds
        )
        if working:  # the middle one: the fastest is likely to have been lucky
            first = working[len(working) // 2]
            (second,) = steady.time(lambda: measurer.run(graph, [first], _COLD_WEIGHT_BYTES))
            if not second.error:
                pair = sorted((first.latency_seconds, second.latency_seconds))
                disagreement = pair[1] / pair[0] - 1
        results = [replace(each, compiled=None) for each in results]
        return Timed(results, disagreement, steady.repeated, steady.corrected)
