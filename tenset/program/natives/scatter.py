"""Twins of scatter_nd.c and scatter_elements.c, which say what the arguments are."""

from collections.abc import Sequence

import numpy as np

REDUCTIONS = ("none", "add", "mul", "max", "min")  # in the order of the enum in scatter.h
_COMBINE = (None, np.add, np.multiply, np.maximum, np.minimum)
Arrays = Sequence[np.ndarray]


def _scatter(
    inputs: Arrays, result: np.ndarray, numbers: Sequence[int], places: Arrays, shape: Sequence[int]
) -> int:
    """`places` has a vector of indices for each axis of `shape`."""
    reduction, width, rows = numbers[1], numbers[3], np.zeros((), np.int64)
    for place, size in zip(places, shape, strict=True):
        if np.any((place < -size) | (place >= size)):
            return 1
        rows = rows * size + np.where(place < 0, place + size, place)
    result[...] = inputs[0].reshape(result.shape)
    if inputs[2].size:
        target, updates = result.reshape(-1, width), inputs[2].reshape(-1, width)
        rows = np.broadcast_to(rows, len(updates))
        if combine := _COMBINE[reduction]:
            with np.errstate(all="ignore"):
                combine.at(target, rows, updates)
        else:
            target[rows] = updates
    return 0


def scatter_nd(inputs: Arrays, outputs: Arrays, numbers: Sequence[int], _: Sequence[float]) -> int:
    count, depth, *shape = numbers[4:]
    return _scatter(inputs, outputs[0], numbers, [*inputs[1].reshape(count, depth).T], shape)


def scatter_elements(
    inputs: Arrays, outputs: Arrays, numbers: Sequence[int], _: Sequence[float]
) -> int:
    axis, rank, *shapes = numbers[4:]
    places = [grid.ravel() for grid in np.indices(shapes[rank:])]
    places[axis] = inputs[1].ravel()
    return _scatter(inputs, outputs[0], numbers, places, shapes[:rank])
