import itertools

import pytest

from tenset.measure.device import Measurement
from tenset.measure.steady import SteadyTimer


def timed(speeds, latencies):
    """After five readings at the usual speed of 100, the peak reads `speeds`."""
    readings, batches = itertools.chain([100] * 15, speeds), iter(latencies)
    timer = SteadyTimer(lambda: next(readings))
    for _ in range(5):
        timer.time(list)
    (result,) = timer.time(lambda: [Measurement(latency_seconds=next(batches))])
    return result.latency_seconds, timer.repeated, timer.corrected


def test_a_steady_batch_is_kept():
    assert timed([97, 104], [1.0]) == (1.0, 0, 0)


def test_a_batch_during_a_slowdown_is_repeated():
    assert timed([100, 70, 99, 101], [1.4, 1.0]) == (1.0, 1, 0)


def test_a_lasting_slowdown_is_corrected():
    assert timed([50, 50, 80, 80, 60, 60], [2.0, 1.25, 1.7]) == (pytest.approx(1.0), 1, 1)
