"""Gradient-boosted trees that regress on the label."""

import warnings
from collections.abc import Sequence

import numpy as np
import xgboost

from tenset.errors import TensetError
from tenset.models.cost_model import CostModel

_FIT_ROUNDS = 300
_FIT_SETTINGS = {
    "max_depth": 7,
    "eta": 0.08,
    "min_child_weight": 4,
    "colsample_bytree": 0.4,
    "subsample": 0.8,
    "max_bin": 64,
}
_PARALLEL_ROWS = 10_000  # with fewer, threads mostly wait for each other
_UPDATE_ROUNDS = 40
_UPDATE_SETTINGS = {
    "max_depth": 4,
    "eta": 0.12,
    "min_child_weight": 2,
    "colsample_bytree": 0.4,
    "max_bin": 32,
    "nthread": 1,
}


class XgbModel(CostModel):
    name = "xgb"

    def __init__(self, seed: int = 0, use_gpu: bool = False) -> None:
        super().__init__(seed, use_gpu)
        self._base: list[xgboost.Booster] = []  # fitted or loaded
        self._correction: list[xgboost.Booster] = []  # of the latest update

    def predict(self, features: np.ndarray) -> np.ndarray:
        if boosters := self._base + self._correction:
            return _sum_of(boosters, features)
        return self.random_scores(len(features))

    def fit(self, features: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> None:
        settings = _FIT_SETTINGS | {"device": "cuda" if self.use_gpu else "cpu"}
        if len(labels) < _PARALLEL_ROWS:
            settings["nthread"] = 1
        weights = 0.1 + 2 * labels**2  # a search measures only the top of the ranking
        self._base = [self._train(features, labels, weights, settings, _FIT_ROUNDS)]
        self._correction = []

    def update(self, features: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> None:
        self._correction = []
        if not len(labels):
            return
        residuals = labels - _sum_of(self._base, features)
        if self._base:
            # The best of a few trials is not the task's best, so a task's level says nothing.
            _, task = np.unique(groups, return_inverse=True)
            residuals -= (np.bincount(task, residuals) / np.bincount(task))[task]
        weights = 0.5 + labels  # with few trials, the slow ones teach as well
        self._correction = [
            self._train(features, residuals, weights, _UPDATE_SETTINGS, _UPDATE_ROUNDS)
        ]

    def _train(
        self,
        features: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray,
        settings: dict,
        rounds: int,
    ) -> xgboost.Booster:
        matrix = xgboost.QuantileDMatrix(
            _Batches(features, targets, weights),
            max_bin=settings["max_bin"],
            nthread=settings.get("nthread"),
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*GPU")  # without one it takes the CPU
            booster = xgboost.train(settings | {"seed": self.seed % (1 << 63)}, matrix, rounds)
        self.use_gpu &= '"device":"cuda' in booster.save_config()
        return _for_scoring(booster.save_raw("ubj"))

    def parts(self) -> list[bytes]:
        return [bytes(booster.save_raw("ubj")) for booster in self._base + self._correction]

    def restore(self, parts: Sequence[bytes]) -> None:
        self._base, self._correction = [_for_scoring(bytearray(part)) for part in parts], []


class _Batches(xgboost.DataIter):
    """Rows in batches, so that float16 features are never all widened at once."""

    ROWS = 1 << 16

    def __init__(self, features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        super().__init__()
        self._arrays = features, targets, weights
        self._start = 0

    def reset(self) -> None:
        self._start = 0

    def next(self, input_data: object) -> bool:
        assert callable(input_data)
        features, targets, weights = (
            a[self._start : self._start + self.ROWS] for a in self._arrays
        )
        self._start += self.ROWS
        if len(features):
            input_data(data=features.astype(np.float32), label=targets, weight=weights)
        return len(features) > 0


def _for_scoring(trees: bytearray) -> xgboost.Booster:
    # One thread: idle OpenMP threads spin, on the cores where a search is about to time kernels.
    return xgboost.Booster({"nthread": 1}, model_file=trees)


def _sum_of(boosters: Sequence[xgboost.Booster], features: np.ndarray) -> np.ndarray:
    scores = np.zeros(len(features), np.float32)
    for start in range(0, len(features), _Batches.ROWS):
        rows = features[start : start + _Batches.ROWS]
        for booster in boosters:
            if (needed := booster.num_features()) > rows.shape[1]:
                raise TensetError(
                    f"the model needs {needed} features, and there are "
                    f"{rows.shape[1]}; upgrade tenset, or run 'tenset train' again"
                )
            scores[start : start + len(rows)] += booster.inplace_predict(
                np.ascontiguousarray(rows[:, :needed], np.float32)
            )
    return scores
