"""From what a model is trained to give to the labels' scale, which the search needs."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

_LEAST_SLOPE = 1e-3  # so that the order is always kept


class Role(IntEnum):
    """What a forest gives."""

    LABEL = 0  # a part of the score itself, as in the first release
    ORDER = 1  # the logarithm of a factor on the analytical speed
    LEVEL = 2  # the same, but one for all programs of a task


class Scale(NamedTuple):
    """A straight line; then, unless the steepness s is 0, the inverse of expm1(s x) / expm1(s).

    The result counts with `share`.
    """

    slope: float = 1
    intercept: float = 0
    steepness: float = 0
    share: float = 1
    role: float = Role.LABEL
    stock_tvm: float = False  # whether it has learnt from code of TVM's own backend
    foreign_share: float = 0  # what it counts for with the other backend's code

    def to_labels(self, scores: np.ndarray) -> np.ndarray:
        scores = self.slope * scores + self.intercept
        if self.steepness:
            stretched = scores * np.expm1(self.steepness)
            scores = np.sign(stretched) * np.log1p(np.abs(stretched)) / self.steepness
        return self.share * scores


def centred(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Less the mean of each one's group."""
    _, group = np.unique(groups, return_inverse=True)
    return values - (np.bincount(group, values) / np.bincount(group))[group]


def line_to_labels(scores: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Scale:
    """For a ranking loss. The slope is fitted within tasks, whose levels mean nothing."""
    spread = centred(scores, groups)
    slope = max(float((spread * labels).sum() / max((spread**2).sum(), 1e-12)), _LEAST_SLOPE)
    return Scale(slope, float(labels.mean(dtype=float) - slope * scores.mean(dtype=float)))


def trust_in(scores: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> float:
    """From 0 to 1: the slope of the labels on a model's scores, times their correlation. What a
    poor model gets wrong is harder to learn than the labels are, so the slope alone is too much."""
    x, y = centred(scores, groups), centred(labels, groups)
    xx, xy, yy = (x * x).sum(), (x * y).sum(), (y * y).sum()
    return float(min(max(xy, 0) ** 2 / (xx * np.sqrt(xx * yy)), 1)) if xx and yy else 1.0
