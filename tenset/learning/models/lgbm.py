"""Gradient-boosted trees by LightGBM, which grows them leaf by leaf."""

from collections.abc import Sequence

import lightgbm
import numpy as np
import orjson

from tenset.learning.models.calibration import Scale
from tenset.learning.models.trees import PARALLEL_ROWS, Growth, TreeModel

_GRADES = 32  # its ranking takes only whole labels
_LONGEST_QUERY = 10_000  # its own limit


class _Forest:
    def __init__(self, trees: str, scale: Sequence[float] = ()) -> None:
        self._trees, self._booster = trees, lightgbm.Booster(model_str=trees)
        self.width, self.scale = self._booster.num_feature(), Scale(*scale)

    def score(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(self._booster.predict(features, num_threads=1))

    def to_bytes(self, scale: Scale) -> bytes:
        return orjson.dumps([self._trees, list(scale)])


class LgbmModel(TreeModel):
    name = "lgbm"

    def _regress(
        self, features: np.ndarray, targets: np.ndarray, sample_weights: np.ndarray, growth: Growth
    ) -> _Forest:
        data = lightgbm.Dataset(features.astype(np.float32), targets, weight=sample_weights)
        return self._train(data, len(targets), growth, {"objective": "regression"})

    def _rank(
        self, features: np.ndarray, labels: np.ndarray, groups: np.ndarray, growth: Growth
    ) -> _Forest:
        sizes = [
            min(_LONGEST_QUERY, size - start)
            for size in np.unique(groups, return_counts=True)[1].tolist()
            for start in range(0, size, _LONGEST_QUERY)
        ]
        grades = np.rint(labels * (_GRADES - 1))
        data = lightgbm.Dataset(features.astype(np.float32), grades, group=sizes)
        objective = {"objective": "lambdarank", "label_gain": list(range(_GRADES))}
        return self._train(data, len(labels), growth, objective)

    def _train(
        self, data: lightgbm.Dataset, records: int, growth: Growth, objective: dict
    ) -> _Forest:
        settings = objective | {
            "num_leaves": 3 * 2**growth.depth // 4,
            "learning_rate": growth.rate,
            "min_data_in_leaf": min(growth.least_leaf * 5, max(records // 20, 1)),
            "min_data_in_bin": 1,
            "lambda_l2": 1,
            "bagging_fraction": growth.row_share if records > 1 else 1,
            "bagging_freq": 1,
            "feature_fraction": growth.column_share,
            "max_bin": growth.bins,
            "seed": self.seed % (1 << 31),
            "deterministic": True,
            "force_col_wise": True,
            "num_threads": 1 if records < PARALLEL_ROWS else 0,
            "verbosity": -1,
        }
        return _Forest(lightgbm.train(settings, data, growth.rounds).model_to_string())

    def _forest_from(self, part: bytes) -> _Forest:
        return _Forest(*orjson.loads(part))
