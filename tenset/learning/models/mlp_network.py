"""The segment-sum network in NumPy: its inputs, and its scores.

Two layers encode each statement, the codes are summed over the program, and two residual layers
and a linear head follow.
"""

import numpy as np

from tenset.learning.features.lists import FeatureList
from tenset.learning.models.arrays import Arrays

NORM_EPSILON = 1e-5
_LEAST_SPREAD = 0.25  # a feature that hardly varies in training may vary on another machine
_SCALING_ROWS = 1 << 15


def inputs_for(features: np.ndarray, feature_list: FeatureList) -> Arrays:
    """Which columns the network reads, and their scaling. Both are stored with it."""
    size = feature_list.slots * feature_list.statement_width
    own = feature_list.first_statement + np.arange(size).reshape(feature_list.slots, -1)
    shared = np.setdiff1d(np.arange(features.shape[1]), own)
    inputs = {
        "own_columns": own,
        "shared_columns": shared,
        "mean": np.zeros(1),
        "scale": np.ones(1),
    }
    rows, _ = statements_of(features[:: len(features) // _SCALING_ROWS + 1], inputs)
    return inputs | {
        "mean": rows.mean(axis=0, dtype=float).astype(np.float32),
        "scale": rows.std(axis=0, dtype=float).clip(_LEAST_SPREAD).astype(np.float32),
    }


def statements_of(features: np.ndarray, inputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """A scaled row for each statement, and its program's position. Every program has a first one.

    A row has the statement's features, its program's, and whether it is the first.
    """
    features = np.asarray(features, np.float32)
    own = features[:, inputs["own_columns"]]
    is_present = np.asarray(own.any(axis=2))
    is_present[:, 0] = True
    owners, slots = np.nonzero(is_present)
    shared = features[:, inputs["shared_columns"]][owners]
    rows = np.column_stack([own[is_present], shared, slots == 0])
    return ((rows - inputs["mean"]) / inputs["scale"]).astype(np.float32, copy=False), owners


def scores_of(features: np.ndarray, inputs: Arrays, weights: Arrays, sigmoid: bool) -> np.ndarray:
    """The twin of `mlp_training.Network`, which trains. A test compares them."""

    def linear(name: str, values: np.ndarray) -> np.ndarray:
        return values @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    values, owners = statements_of(features, inputs)
    for name in ("encode0", "encode1"):
        values = np.maximum(linear(name, values), 0)
    sums: np.ndarray = np.zeros((len(features), values.shape[1]), np.float32)
    slots = np.arange(len(owners)) - np.searchsorted(owners, owners)
    for slot in range(slots.max() + 1):
        sums[owners[slots == slot]] += values[slots == slot]
    if "norm.weight" in weights:
        spread = np.sqrt(weights["norm.running_var"] + NORM_EPSILON)
        sums = (sums - weights["norm.running_mean"]) / spread
        sums = sums * weights["norm.weight"] + weights["norm.bias"]
    for name in ("residual0", "residual1"):
        sums += np.maximum(linear(name, sums), 0)
    scores = linear("head", sums)[:, 0]
    return 0.5 + 0.5 * np.tanh(scores / 2) if sigmoid else scores
