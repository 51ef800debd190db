"""A model that reads a program's steps as a sentence, after TLP (Zhai et al., ASPLOS 2023)."""

import numpy as np

from tenset.learning.dataset.programs import Programs
from tenset.learning.dataset.split import slices
from tenset.learning.models.arrays import Arrays
from tenset.learning.models.neural import NeuralModel
from tenset.learning.models.tlp_network import Sentences, scores_of

_BATCH_ROWS = 256


class TlpModel(NeuralModel):
    name = "tlp"

    def _inputs_for(self, programs: Programs) -> Arrays:
        return {}

    def _scores(self, programs: Programs) -> np.ndarray:
        sentences = Sentences(programs.steps)
        batches = slices(np.arange(len(programs)), _BATCH_ROWS)
        return np.concatenate([scores_of(*sentences.padded(x), self._weights) for x in batches])
