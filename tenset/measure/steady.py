"""Time batches on a host whose speed drifts, so that hours of records compare."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from tenset.measure.measurer import Measurement

_OFF = 1.1  # a batch is repeated if the gauge is this far from its usual speed
_ATTEMPTS = 3


class SteadyTimer:
    def __init__(self, gauge: Callable[[], float]) -> None:
        """`gauge` measures the speed of a fixed kernel."""
        self._gauge = gauge
        self._speeds = [gauge() for _ in range(5)]
        self.repeated = self.corrected = 0

    def time(self, batch: Callable[[], Sequence[Measurement]]) -> list[Measurement]:
        """If every attempt is off, the steadiest one is scaled to the gauge's usual speed."""
        attempts = []
        for attempt in range(_ATTEMPTS):
            before, results, after = self._gauge(), list(batch()), self._gauge()
            self._speeds += before, after
            usual = statistics.median(self._speeds)
            if not (usual and before and after):  # the gauge itself failed
                return results
            drift = max(max(speed / usual, usual / speed) for speed in (before, after))
            if drift <= _OFF:
                return results
            self.repeated += attempt == 0
            attempts.append((drift, (before + after) / 2 / usual, results))
        _, scale, results = min(attempts, key=lambda each: each[0])
        self.corrected += 1
        return [replace(each, latency_seconds=each.latency_seconds * scale) for each in results]
