"""The error of outputs, as tenset.measure.reference has it for finite floats. That needs `onnx`."""

import math
from collections.abc import Sequence

import numpy as np


def relative_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The worst output's largest difference over its reference's largest value. Never NaN."""
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return math.inf
    errors = [
        float(np.abs(ours - theirs).max() / (np.abs(theirs).max() or 1))
        for ours, theirs in zip(actual, expected, strict=True)
    ]
    return max(errors) if all(map(math.isfinite, errors)) else math.inf
