"""A segment-sum MLP over the statements' features."""

import numpy as np

from tenset.learning.dataset.programs import Programs
from tenset.learning.models.arrays import Arrays
from tenset.learning.models.mlp_network import inputs_for, scores_of
from tenset.learning.models.neural import NeuralModel

_BATCH_ROWS = 1 << 11


class MlpModel(NeuralModel):
    name = "mlp"

    def _inputs_for(self, programs: Programs) -> Arrays:
        return inputs_for(programs.features, programs.feature_list)

    def _scores(self, programs: Programs) -> np.ndarray:
        network = self._inputs, self._weights, self.settings.sigmoid
        return np.concatenate([scores_of(rows, *network) for rows in programs.batches(_BATCH_ROWS)])
