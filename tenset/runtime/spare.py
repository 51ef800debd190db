"""The memory of large outputs, taken back for the next call once the caller has dropped them.

The C library gives such memory to the system, which would clear every page again in that call.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from .heap import adopted

LEAST_BYTES = 32 << 20  # glibc keeps smaller blocks itself

Spares = dict[int, np.ndarray]  # a block for each output at most. One operation on it needs no lock


def maker(
    spares: Spares, at: int, shape: tuple[int, ...], dtype: np.dtype
) -> Callable[[], np.ndarray]:
    """Of arrays for the output of that number, whose contents are undefined."""
    if (nbytes := math.prod(shape) * dtype.itemsize) < LEAST_BYTES:
        return partial(np.empty, shape, dtype)

    def lend() -> np.ndarray:
        block = spares.pop(at, None)
        # A result that the caller keeps must not hold on to much more than it needs.
        if block is None or not nbytes <= block.nbytes <= 2 * nbytes:
            block = np.empty(nbytes, np.uint8)
        return adopted(block.ctypes.data, shape, dtype, lambda _: spares.update({at: block}))

    return lend
