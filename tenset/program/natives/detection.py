"""Twins of roi_align.c, max_roi_pool.c and non_max_suppression.c, which say what the arguments
are. Coordinates are rounded at the same steps, as a rounding can move a sample or keep a box."""

from collections.abc import Sequence

import numpy as np

KEPT_BLOCK = 16  # boxes that a candidate is compared with at once
_MOST_SAMPLES = 2**24  # in one bin
_FARTHEST = 2**29  # pixel
Arrays = Sequence[np.ndarray]


def _taps(first: np.ndarray, step: np.ndarray, bins: int, count: int, length: int) -> tuple:
    """The pixels and the weights of [2, bins, count] taps along one axis. One outside has -1."""
    starts = first + np.arange(bins, dtype=first.dtype)[:, None] * step
    at = starts + (np.arange(count, dtype=first.dtype) + 0.5) * step / count
    is_near = (at >= -1) & (at <= length) & (length > 0)
    at = np.where(is_near, at, 0).clip(0, max(length - 1, 0))
    low = at.astype(np.int64)
    pixels = np.where(is_near, [low, np.minimum(low + 1, length - 1)], -1)
    return pixels, np.array([1 - (at - low), at - low])


@np.errstate(all="ignore")
def roi_align(
    inputs: Arrays, outputs: Arrays, numbers: Sequence[int], reals: Sequence[float]
) -> int:
    (images, regions, chosen), (ratio, is_centred, takes_maximum) = inputs, numbers[8:]
    bins = np.array(numbers[6:8], regions.dtype)
    padded = np.pad(images, [(0, 0), (0, 1), (0, 1), (0, 0)])  # so that pixel -1 is 0
    for result, region, image in zip(outputs[0], regions, chosen, strict=True):
        first, last = (region * reals[0] - 0.5 * is_centred).reshape(2, 2)[:, ::-1]
        steps = (last - first if is_centred else np.maximum(last - first, 1)) / bins
        counts = np.fmax(np.ceil(steps), 0) if not ratio else np.full(2, ratio)
        if not 0 <= image < len(images) or np.fmax(counts, 1).prod(dtype=float) > _MOST_SAMPLES:
            return 1
        result[...] = 0
        if counts.all():
            (ys, y_weights), (xs, x_weights) = map(
                _taps, first, steps, numbers[6:8], map(int, counts), images.shape[1:3]
            )
            weights = np.multiply.outer(y_weights, x_weights)[..., None]
            terms = padded[image][ys[..., None, None, None], xs] * weights
            axes = (0, 2, 3, 5)
            result[...] = terms.max(axes) if takes_maximum else terms.sum(axes) / counts.prod()
    return 0


def _spans(first: int, last: int, bins: int, length: int) -> list[slice]:
    step = np.float32(max(last - first + 1, 1)) / np.float32(bins)
    edges = np.arange(bins + 1, dtype=np.float32) * step
    starts, ends = (
        (rounded.astype(np.int64) + first).clip(0, length)
        for rounded in (np.floor(edges[:-1]), np.ceil(edges[1:]))
    )
    return [*map(slice, starts, ends)]


@np.errstate(all="ignore")
def max_roi_pool(
    inputs: Arrays, outputs: Arrays, numbers: Sequence[int], reals: Sequence[float]
) -> int:
    images, regions = inputs
    for result, region in zip(outputs[0], regions, strict=True):
        corners = (region[1:] * reals[0]).astype(np.float64)
        if not (-1 < region[0] < len(images) and (np.abs(corners) <= _FARTHEST).all()):
            return 1
        left, top, right, bottom = map(int, corners + np.copysign(0.5, corners))
        for i, rows in enumerate(_spans(top, bottom, numbers[6], images.shape[1])):
            for j, columns in enumerate(_spans(left, right, numbers[7], images.shape[2])):
                pixels = images[int(region[0]), rows, columns]
                result[i, j] = pixels.max((0, 1)) if pixels.size else 0
    return 0


@np.errstate(all="ignore")
def non_max_suppression(
    inputs: Arrays, outputs: Arrays, numbers: Sequence[int], _: Sequence[float]
) -> int:
    (boxes, scores, overlap, floor), (most, is_centred, has_floor) = inputs, numbers[3:]
    if not 0 <= overlap.item() <= 1:
        return 1
    a, b = boxes[..., :2], boxes[..., 2:]
    lows, highs = (a - b / 2, a + b / 2) if is_centred else (np.minimum(a, b), np.maximum(a, b))
    areas, found = (highs - lows).prod(-1), 0
    for image, kind in np.ndindex(scores.shape[:2]):
        own, low, high, area = scores[image, kind], lows[image], highs[image], areas[image]
        left, end = np.argsort(-own, kind="stable"), found + most
        left = left[own[left] > floor] if has_floor else left
        while left.size and found < end:
            best, left = left[0], left[1:]
            outputs[0][found], found = (image, kind, best), found + 1
            sides = np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])
            shared = sides.prod(-1)
            is_close = shared / (area[left] + area[best] - shared) > overlap
            left = left[~(is_close & (sides > 0).all(-1))]
    outputs[1][...] = found
    return 0
