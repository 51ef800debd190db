"""What mlp and tlp share: a network that learns to rank, on top of the analytical estimate.
Training needs PyTorch, and scoring NumPy alone."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType

import numpy as np

from tenset.learning.dataset.programs import Examples, Programs
from tenset.learning.models.arrays import Arrays, arrays_from_bytes, arrays_to_bytes
from tenset.learning.models.calibration import Scale, line_to_labels
from tenset.learning.models.cost_model import CostModel, Settings
from tenset.learning.models.experience import base_scores
from tenset.learning.models.kinds import import_with_extra
from tenset.learning.models.losses import SHARPNESS

_UPDATE_EPOCHS = 5
_NEW_SHARE = 1 / 5  # of all records; with more since the last full training, it is done again


class NeuralModel(CostModel):
    """The module `NAME_training` has its `train`."""

    has_base_score = True

    def __init__(self, seed: int, settings: Settings) -> None:
        super().__init__(seed, settings)
        self._inputs: Arrays = {}
        self._weights: Arrays = {}
        self._line = Scale()
        self._base: Arrays = {}  # the weights that were fitted or loaded
        self._fully_trained = 0  # of the observed records

    def _training(self) -> ModuleType:
        return import_with_extra(
            f"{self.name}_training", "torch", f"training {self.name}", self.name
        )

    def check_trainable(self) -> None:
        self._training()

    def _estimates(self, programs: Programs) -> np.ndarray:
        """What is added to the network's scores. The first release's models had nothing."""
        weight = self._inputs.get("estimate_weight", 0)
        if not weight:
            return np.zeros(len(programs), np.float32)
        return np.float32(weight) * base_scores(programs.features, programs.feature_list)

    def _predict(self, programs: Programs) -> np.ndarray:
        scores, estimates = self._scores(programs), self._estimates(programs)
        if self.experience and estimates.any():
            scores *= self.experience.shares(programs)
        return self._line.to_labels(scores + estimates).astype(np.float32)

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
        if not self._base:  # a sigmoid is the score itself
            weight = np.array(0 if self.settings.sigmoid else SHARPNESS)
            self._inputs = self._inputs_for(programs) | {"estimate_weight": weight}
        self._train(examples, self._base, self.settings, True)
        if not self.settings.sigmoid:
            scores = self._scores(programs) + self._estimates(programs)
            self._line = line_to_labels(scores, labels, groups)

    def _train(
        self, examples: Examples, start: Arrays, settings: Settings, holds_out: bool
    ) -> None:
        training = self._training()
        from tenset.learning.models.network_training import Run, finds_gpu

        self.use_gpu = self.use_gpu and finds_gpu()
        run = Run(self._estimates(examples.programs), self.seed, self.use_gpu, holds_out)
        self._weights = training.train(examples, self._inputs, start, settings, run)

    def parts(self) -> list[bytes]:
        return [
            arrays_to_bytes(self._inputs | {"line": np.array(self._line)}),
            arrays_to_bytes(self._weights),
        ]

    def _restore(self, parts: Sequence[bytes]) -> None:
        self._inputs, self._weights = map(arrays_from_bytes, parts)
        self._line, self._base = Scale(*self._inputs.pop("line").tolist()), self._weights

    @abstractmethod
    def _inputs_for(self, programs: Programs) -> Arrays:
        """What the network must keep of its first programs, such as their scaling."""

    @abstractmethod
    def _scores(self, programs: Programs) -> np.ndarray:
        """The network's own."""
