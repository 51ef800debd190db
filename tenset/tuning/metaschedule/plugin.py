"""Any of our models as the cost model of plain MetaSchedule."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from tenset.learning.features.lists import PER_STORE
from tenset.learning.models.cost_model import CostModel
from tenset.tuning.metaschedule.per_store import latency_of, owner_of, programs_of

_LEAST_SCORE = 1e-3


@derived_object
class PluggedModel(ms.cost_model.PyCostModel):
    def __init__(self, model: CostModel, reload: Callable[[Path], CostModel]) -> None:
        self._model, self._reload = _checked(model), reload

    def load(self, path: str) -> None:
        self._model = _checked(self._reload(Path(path)))

    def save(self, path: str) -> None:
        self._model.save(Path(path))

    def update(self, context: Any, candidates: Sequence[Any], results: Sequence[Any]) -> None:
        if len(candidates) and not self._model.is_frozen:
            latency_seconds = np.array([latency_of(result.run_secs) for result in results])
            tasks = [owner_of(context)] * len(candidates)
            self._model.observe(programs_of(context, candidates), latency_seconds, tasks)
            self._model.update()

    def predict(self, context: Any, candidates: Sequence[Any]) -> np.ndarray:
        """The evolution draws parents in proportion to their scores, so these must be positive."""
        scores = self._model.predict(programs_of(context, candidates)).astype(np.float64)
        return np.where(
            scores < _LEAST_SCORE, _LEAST_SCORE / (1 + abs(_LEAST_SCORE - scores)), scores
        )


def _checked(model: CostModel) -> CostModel:
    model.require(PER_STORE)
    if not model.is_frozen:
        model.check_trainable()
    return model
