"""The memory of a large output, taken back for a later call once the caller has dropped it.

The C library gives such memory to the system, which would clear every page again in the next call.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from .heap import Borrowed

LEAST_BYTES = 32 << 20  # glibc keeps smaller blocks itself


class _Lent(Borrowed):
    def __init__(
        self, block: np.ndarray, shape: tuple[int, ...], dtype: np.dtype, home: deque[np.ndarray]
    ) -> None:
        super().__init__(block.ctypes.data, shape, dtype)
        self._block, self._home = block, home

    def __del__(self) -> None:
        self._home.append(self._block)


class Spare:
    """Of one output. It holds one block at most, and needs no lock."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype, self._blocks = dtype, deque[np.ndarray](maxlen=1)

    def maker(self, shape: tuple[int, ...]) -> Callable[[], np.ndarray]:
        """Of arrays whose contents are undefined."""
        if (nbytes := math.prod(shape) * self._dtype.itemsize) < LEAST_BYTES:
            return partial(np.empty, shape, self._dtype)
        return partial(self._lend, shape, nbytes)

    def _lend(self, shape: tuple[int, ...], nbytes: int) -> np.ndarray:
        try:
            block = self._blocks.pop()
        except IndexError:
            block = None
        # A result that the caller keeps must not hold on to much more than it needs.
        if block is None or not nbytes <= block.nbytes <= 2 * nbytes:
            del block  # or both would be held for a moment
            block = np.empty(nbytes, np.uint8)
        return np.asarray(_Lent(block, shape, self._dtype, self._blocks))
