"""The floor: scores that know nothing."""

from collections.abc import Sequence

import numpy as np

from tenset.dataset.stored_features import StoredFeatures
from tenset.models.cost_model import CostModel


class RandomModel(CostModel):
    name = "random"

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self.random_scores(len(features))

    def fit(self, features: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> None:
        """There is nothing to learn."""

    def fit_stored(self, features: StoredFeatures, labels: np.ndarray, groups: np.ndarray) -> None:
        """There is nothing to learn."""

    def update(self, features: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> None:
        """There is nothing to learn."""

    def parts(self) -> list[bytes]:
        return []

    def restore(self, parts: Sequence[bytes]) -> None:
        """Nothing was learnt."""
