"""What every cost model offers, and the file that holds one."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from tenset.dataset import plain_pickle
from tenset.dataset.stored_features import StoredFeatures
from tenset.features.names import FEATURE_VERSION
from tenset.files import replacing

FILE_VERSION = 1
_SCORED_ROWS = 1 << 16


class CostModel(ABC):
    """A row of `features` is a program. Its label is the task's best latency over its own, or 0 if
    it failed, and its group is the number of its task."""

    name: ClassVar[str]

    def __init__(self, seed: int = 0, use_gpu: bool = False) -> None:
        self.seed = seed
        self.use_gpu = use_gpu
        self._random = np.random.default_rng(seed)

    @abstractmethod
    def predict(self, features: np.ndarray) -> np.ndarray:
        """A float32 score for each row. Higher is better."""

    @abstractmethod
    def fit(self, features: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> None:
        """Train from nothing."""

    def fit_stored(self, features: StoredFeatures, labels: np.ndarray, groups: np.ndarray) -> None:
        """As `fit`. A model that can learn from batches overrides this, to take any number."""
        self.fit(features.whole(), labels, groups)

    def predict_stored(self, features: StoredFeatures) -> np.ndarray:
        return np.concatenate([self.predict(rows) for rows in features.batches(_SCORED_ROWS)])

    @abstractmethod
    def update(self, features: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> None:
        """Adapt to all of a run's measurements so far, in place of the previous update."""

    @abstractmethod
    def parts(self) -> list[bytes]:
        """What has been learnt, for the model's file."""

    @abstractmethod
    def restore(self, parts: Sequence[bytes]) -> None:
        """The inverse of `parts`."""

    def random_scores(self, count: int) -> np.ndarray:
        return self._random.random(count, np.float32)

    def save(self, path: Path) -> None:
        content = {
            "format": "tenset model",
            "version": FILE_VERSION,
            "name": self.name,
            "feature_version": FEATURE_VERSION,
            "seed": self.seed,
            "parts": [zlib.compress(part) for part in self.parts()],
        }  # has a checksum too
        with replacing(path) as draft, draft.open("wb") as file:
            plain_pickle.dump(content, file)
