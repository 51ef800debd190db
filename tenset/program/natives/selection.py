"""Twins of nonzero.c and unique.c, which say what the arguments are."""

from collections.abc import Sequence

import numpy as np

Arrays = Sequence[np.ndarray]


def nonzero(inputs: Arrays, outputs: Arrays, numbers: Sequence[int], _: Sequence[float]) -> int:
    places = np.array(np.nonzero(inputs[0].reshape(numbers[1:])))
    outputs[0].flat[: places.size], outputs[1][...] = places.ravel(), places.shape[1]
    return 0


def unique(inputs: Arrays, outputs: Arrays, numbers: Sequence[int], _: Sequence[float]) -> int:
    length, width, is_sorted = numbers[1:]
    # Ranks compare as the elements should: all NaNs as one, after the numbers.
    ranks = np.unique(inputs[0], return_inverse=True)[1].reshape(length, width)
    _rows, firsts, inverse, counts = np.unique(ranks, True, True, True, axis=0)
    order = np.arange(len(firsts)) if is_sorted else np.argsort(firsts)
    outputs[0][: len(order)], outputs[2][: len(order)] = firsts[order], counts[order]
    outputs[1][...], outputs[3][...] = np.argsort(order)[inverse.ravel()], len(order)
    return 0
