"""The values of each type at which arithmetic goes wrong, if it does."""

import numpy as np


def extremes(dtype):
    """In the type's storage."""
    if not dtype.is_float:
        low, high = dtype.range
        some = (low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, dtype.bits, high // 2, high // 2 + 2, high)
        return np.array(sorted({each for each in some if low <= each <= high}), dtype.storage)
    tiny = 4 / dtype.largest * 2.0 ** (2 - dtype.precision)  # a subnormal
    sizes = (0, tiny, 0.3, 1, 2.5, 7, 200.7, 4e4, 3e9, 1e19, dtype.largest, np.inf)
    return dtype.to_storage(np.array([np.nan, *sizes, *(-float(each) for each in sizes)]))


def pairs(dtype):
    """Two arrays that have every pair of extremes."""
    return [each.ravel() for each in np.meshgrid(extremes(dtype), extremes(dtype))]
