"""Time batches on a machine whose speed drifts, so that hours of records compare."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tenset.measure.device import Device, Measurement, Programs, Timer
from tenset.measure.peak import Peak
from tenset.program.graph import ComputeGraph

_OFF = 1.1  # a batch is repeated if the peak is this far from its usual speed
_ATTEMPTS = 3
_COLD_WEIGHT_BYTES = 1 << 30  # a task belongs to no one network, so its weights are always cold


class SteadyTimer:
    def __init__(self, peak: Callable[[], float]) -> None:
        """`peak` measures the speed of a fixed kernel."""
        self._peak = peak
        self._speeds = [peak() for _ in range(5)]
        self.repeated = self.corrected = 0

    def time(self, batch: Callable[[], Sequence[Measurement]]) -> list[Measurement]:
        """If every attempt is off, the steadiest one is scaled to the peak's usual speed."""
        attempts = []
        for attempt in range(_ATTEMPTS):
            before, results, after = self._peak(), list(batch()), self._peak()
            self._speeds += before, after
            usual = statistics.median(self._speeds)
            if not (usual and before and after):  # that kernel itself failed
                return results
            drift = max(max(speed / usual, usual / speed) for speed in (before, after))
            if drift <= _OFF:
                return results
            self.repeated += attempt == 0
            attempts.append((drift, (before + after) / 2 / usual, results))
        _, scale, results = min(attempts, key=lambda each: each[0])
        self.corrected += 1
        return [replace(each, latency_seconds=each.latency_seconds * scale) for each in results]


class Timed(NamedTuple):
    results: list[Measurement]
    disagreement: float | None  # between two measurements of one program
    repeated: int
    corrected: int


class SteadyBatches:
    """For a dataset: builds a batch, times it steadily on one machine, and one program again."""

    def __init__(self, device: Device) -> None:
        self._device, self._peak = device, Peak(device)
        self._steady: dict[Timer, SteadyTimer] = {}

    def measure(self, graph: ComputeGraph, programs: Programs) -> Timed:
        """It may be called from a thread for each of the device's machines."""
        built = self._device.build(programs)
        return self._device.timers.use(lambda timer: self._time(timer, graph, list(built)))

    def _time(self, timer: Timer, graph: ComputeGraph, built: list[Measurement]) -> Timed:
        if timer not in self._steady:
            self._steady[timer] = SteadyTimer(self._peak.gflops)
        device, steady, disagreement = self._device, self._steady[timer], None
        steady.repeated = steady.corrected = 0

        def run() -> list[Measurement]:
            built[:] = device.run(graph, built, _COLD_WEIGHT_BYTES)  # a failure is not tried again
            return built

        results = steady.time(run)
        working = sorted(
            (each for each in results if not each.error), key=lambda each: each.latency_seconds
        )
        if working:  # the middle one: the fastest is likely to have been lucky
            first = working[len(working) // 2]
            (second,) = steady.time(lambda: device.run(graph, [first], _COLD_WEIGHT_BYTES))
            if not second.error:
                pair = sorted((first.latency_seconds, second.latency_seconds))
                disagreement = pair[1] / pair[0] - 1
        return Timed(results, disagreement, steady.repeated, steady.corrected)
