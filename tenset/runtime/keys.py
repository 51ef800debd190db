"""The keys from which random operators make their numbers. driver/open/steps.c is its twin."""

import ctypes
import os
import weakref

_MASK = 2**64 - 1


def _mixed(value: int) -> int:
    """SplitMix64's step."""
    value = value + 0x9E3779B97F4A7C15 & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def key_of(seed: int, run: int, draw: int) -> int:
    """31 bits, for one draw of one run; both count from 0. The seed is the operator's own, or else
    the library's."""
    return _mixed(_mixed(_mixed(seed) + run) + draw) >> 33


class Random:
    """A library's seed and its count of runs, where its driver reads and counts them."""

    def __init__(self, seed: int | None, runs: int = 0) -> None:
        self.given_seed = seed
        self._words = (ctypes.c_uint64 * 2)(int(seed or 0) & _MASK, runs)
        self.address = ctypes.addressof(self._words)
        if seed is None:
            self.draw_seed()
            _unseeded.add(self)

    @property
    def runs(self) -> int:
        return self._words[1]

    def rewind(self) -> None:
        self._words[1] = 0

    def draw_seed(self) -> None:
        self._words[0] = int.from_bytes(os.urandom(8), "little")


_unseeded: weakref.WeakSet[Random] = weakref.WeakSet()


def _draw_new_seeds() -> None:
    """Or else a server's forked workers would all make the same numbers."""
    for random in _unseeded:
        random.draw_seed()


os.register_at_fork(after_in_child=_draw_new_seeds)
