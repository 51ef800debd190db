"""The estimate, read back from rows of features."""

import numpy as np

from tenset.learning.features.names import FEATURE_NAMES


def column(features: np.ndarray, name: str) -> np.ndarray:
    """In its own unit, rather than as a logarithm."""
    return np.exp2(features[:, FEATURE_NAMES.index(name)].astype(np.float32)) - 1


def log_speeds(features: np.ndarray) -> np.ndarray:
    """Of each program, over its task's ideal. 0 where there is no estimate, as on a GPU."""
    ratios = column(features, "physics.estimate")
    return -np.log(np.where(ratios > 0, ratios, np.float32(1)))
