"""The floor: scores that know nothing."""

from collections.abc import Sequence

import numpy as np

from tenset.learning.dataset.programs import Examples, Programs
from tenset.learning.dataset.stored_features import StoredFeatures
from tenset.learning.models.cost_model import CostModel


class RandomModel(CostModel):
    name = "random"

    def _predict(self, programs: Programs) -> np.ndarray:
        return self._random.random(len(programs), np.float32)

    def _fit(self, examples: Examples) -> None:
        """There is nothing to learn."""

    def _fit_stored(self, features: StoredFeatures, labels: np.ndarray, groups: np.ndarray) -> None:
        """There is nothing to learn."""

    def _update(self, examples: Examples, new: int, in_full: bool) -> None:
        """There is nothing to learn."""

    def parts(self) -> list[bytes]:
        return []

    def _restore(self, parts: Sequence[bytes]) -> None:
        """Nothing was learnt."""
