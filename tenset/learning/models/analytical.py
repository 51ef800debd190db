"""The analytical estimate as a cost model. It needs no records, and learns from none."""

from collections.abc import Sequence

import numpy as np

from tenset.learning.dataset.programs import Examples, Programs
from tenset.learning.dataset.stored_features import StoredFeatures
from tenset.learning.features.estimate.reading import log_speeds
from tenset.learning.features.lists import LOOP_NEST
from tenset.learning.models.cost_model import CostModel, Settings


class AnalyticalModel(CostModel):
    name = "analytical"

    def __init__(self, seed: int, settings: Settings) -> None:
        super().__init__(seed, settings)
        self.feature_list = LOOP_NEST

    @property
    def description(self) -> str:
        return "analytical, from the loops and the CPU's table alone"

    def _predict(self, programs: Programs) -> np.ndarray:
        return np.exp(log_speeds(programs.features))

    def _fit(self, examples: Examples) -> None:
        self.require(examples.programs.feature_list)

    def _fit_stored(self, features: StoredFeatures, labels: np.ndarray, groups: np.ndarray) -> None:
        self.require(features.feature_list)

    def _update(self, examples: Examples, new: int, in_full: bool) -> None:
        """There is nothing to learn."""

    def parts(self) -> list[bytes]:
        return []

    def _restore(self, parts: Sequence[bytes]) -> None:
        """Nothing was learnt."""
