"""Time a batch of kernels so that a noisy host moves them least.

Where a core is shared with another guest, its speed jumps by a third every few hundredths of a
second. So the kernels take many short turns, in shuffled order, and each turn is corrected by how
its neighbours in time went. For the same time, that halves the noise of a search's trials.
"""

import random
import statistics
import time
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.stats import trim_mean

_LEAST_ROUNDS, _MOST_ROUNDS, _BATCH_SECONDS = 5, 12, 0.9
_LOST, _LOST_ROUNDS = 2.5, 3  # times the fastest; such a kernel gets only so many turns
_NEIGHBOURS = 3  # on each side


def interleaved_seconds(count: int, turn: Callable[[int], list[float]], seed: int) -> list[float]:
    """`turn` gives the seconds of a few runs of the kernel with that number."""
    generator, start, running = random.Random(seed), time.monotonic(), [*range(count)]
    kernels, logarithms = list[int](), list[float]()
    for done in range(_MOST_ROUNDS):
        if done >= _LEAST_ROUNDS and time.monotonic() > start + _BATCH_SECONDS:
            break
        if done == _LOST_ROUNDS:
            typical = _without_drift(np.array(kernels), np.array(logarithms))
            running = np.flatnonzero(typical < typical.min() + np.log(_LOST)).tolist()
        for number in generator.sample(running, len(running)):
            kernels.append(number)
            logarithms.append(np.log(statistics.median(turn(number))))
    return np.exp(_without_drift(np.array(kernels), np.array(logarithms))).tolist()


def _without_drift(kernels: np.ndarray, logarithms: np.ndarray) -> np.ndarray:
    drift, turns = np.zeros(len(kernels)), [kernels == each for each in range(kernels.max() + 1)]
    for _ in range(3):
        typical = np.array([trim_mean((logarithms - drift)[own], 0.25) for own in turns])
        padded = np.pad(logarithms - typical[kernels], _NEIGHBOURS, "reflect")
        around = sliding_window_view(padded, 2 * _NEIGHBOURS + 1)
        drift = np.median(np.delete(around, _NEIGHBOURS, axis=1), axis=1)
    return typical
