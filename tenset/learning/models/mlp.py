"""A segment-sum MLP that learns to rank. Training needs PyTorch, and scoring NumPy alone."""

from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType

import numpy as np

from tenset.learning.dataset.programs import Examples, Programs
from tenset.learning.dataset.split import slices
from tenset.learning.models.arrays import Arrays, arrays_from_bytes, arrays_to_bytes
from tenset.learning.models.calibration import Scale, line_to_labels
from tenset.learning.models.cost_model import CostModel, Settings
from tenset.learning.models.kinds import import_with_extra
from tenset.learning.models.mlp_network import inputs_for, scores_of

_UPDATE_EPOCHS = 5
_NEW_SHARE = 1 / 5  # of all records; with more since the last full training, it is done again
_BATCH_ROWS = 1 << 11


def _training() -> ModuleType:
    return import_with_extra("mlp_training", "torch", "training mlp", "mlp")


class MlpModel(CostModel):
    name = "mlp"

    def __init__(self, seed: int, settings: Settings) -> None:
        super().__init__(seed, settings)
        self._inputs: Arrays = {}
        self._weights: Arrays = {}
        self._line = Scale()
        self._base: Arrays = {}  # the weights that were fitted or loaded
        self._fully_trained = 0  # of the observed records

    def check_trainable(self) -> None:
        _training()

    def _predict(self, programs: Programs) -> np.ndarray:
        return self._line.to_labels(self._scores(programs.features)).astype(np.float32)

    def _scores(self, features: np.ndarray) -> np.ndarray:
        network = self._inputs, self._weights, self.settings.sigmoid
        return np.concatenate([scores_of(rows, *network) for rows in slices(features, _BATCH_ROWS)])

    def _fit(self, examples: Examples) -> None:
        self._base, self._fully_trained = {}, 0
        self._train_in_full(examples)
        self._base = self._weights

    def _update(self, examples: Examples, new: int, in_full: bool) -> None:
        count = len(examples.labels)
        if in_full or count - self._fully_trained > _NEW_SHARE * (self.base_records + count):
            self._train_in_full(examples)
            self._fully_trained = count
        else:
            latest = examples.take(np.arange(count - new, count))
            self._train(latest, self._weights, replace(self.settings, epochs=_UPDATE_EPOCHS), False)

    def _train_in_full(self, examples: Examples) -> None:
        """A model's file has no records, so its weights stand for those that it learnt from."""
        programs, labels, groups = examples
        if not self._base:
            self._inputs = inputs_for(programs.features, programs.feature_list)
        self._train(examples, self._base, self.settings, True)
        if not self.settings.sigmoid:
            self._line = line_to_labels(self._scores(programs.features), labels, groups)

    def _train(
        self, examples: Examples, start: Arrays, settings: Settings, holds_out: bool
    ) -> None:
        training = _training()
        self.use_gpu = self.use_gpu and training.finds_gpu()
        self._weights = training.train(
            examples, self._inputs, start, settings, self.seed, self.use_gpu, holds_out
        )

    def parts(self) -> list[bytes]:
        return [
            arrays_to_bytes(self._inputs | {"line": np.array(self._line)}),
            arrays_to_bytes(self._weights),
        ]

    def _restore(self, parts: Sequence[bytes]) -> None:
        self._inputs, self._weights = map(arrays_from_bytes, parts)
        self._line, self._base = Scale(*self._inputs.pop("line").tolist()), self._weights
