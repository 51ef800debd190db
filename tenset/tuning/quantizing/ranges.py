"""Calibration: the range that each activation's 256 levels should span."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from tenset.tuning.quantizing.examples import Examples
from tenset.tuning.quantizing.float_model import FloatModel

_LEAST_EVENING = 2  # a smaller gain is not worth a multiplication
# After a Relu, as in a classifier's head, a channel that the examples left small may yet be large.
_RECTIFIED_ROOM = 4


class Range(NamedTuple):
    """It holds 0. Each end is one number, or one for each channel of the last axis."""

    low: np.ndarray
    high: np.ndarray


def ranges_of(
    float_model: FloatModel,
    examples: Examples,
    sources: Mapping[str, str],
    by_channel: Collection[str],
) -> dict[str, Range]:
    """For each key of `sources`, that of the float model's value which it names."""
    watch = float_model.watching(sources.values())
    ranges: dict[str, Range] = {}
    for values in examples.map(watch):
        for name, source in sources.items():
            low, high = _range_of(values[source], name in by_channel)
            known = ranges.get(name, Range(low, high))
            ranges[name] = Range(np.minimum(known.low, low), np.maximum(known.high, high))
    return ranges


def _range_of(values: np.ndarray, is_by_channel: bool) -> Range:
    """One NaN or infinity must not spoil a scale."""
    axes = tuple(range(values.ndim - is_by_channel))
    found = Range(values.min(axes, initial=0), values.max(axes, initial=0))
    if np.isfinite(found).all():
        return found
    return _range_of(np.nan_to_num(values, posinf=0, neginf=0), is_by_channel)


def evening_factors(channels: Range) -> np.ndarray | None:
    """What to divide a dense layer's inputs by, and to multiply its weights by; None if no need.

    In a transformer a few channels are far larger than the rest, which would then get few levels.
    As in SmoothQuant, the square root shares that excess between the activations and the weights.
    """
    sizes = np.maximum(-channels.low, channels.high)
    if not sizes.any():
        return None
    usual = np.median(sizes[sizes > 0]) * (1 if channels.low.any() else _RECTIFIED_ROOM)
    factors = np.sqrt(np.maximum(sizes / usual, 1), dtype=np.float32)
    return factors if factors.max() >= _LEAST_EVENING else None
