"""Gradient-boosted trees by LightGBM, which grows them leaf by leaf."""

from collections.abc import Sequence

import lightgbm
import numpy as np
import orjson

from tenset.learning.dataset.programs import Programs
from tenset.learning.models.calibration import Scale
from tenset.learning.models.losses import SHARPNESS, Loss, Shares
from tenset.learning.models.trees import PARALLEL_ROWS, Growth, Rows, TreeModel

_GRADES = 32  # its ranking takes only whole labels
_LONGEST_QUERY = 10_000  # its own limit


class _Forest:
    def __init__(self, trees: str, scale: Sequence[float] = ()) -> None:
        self._trees, self._booster = trees, lightgbm.Booster(model_str=trees)
        self.width, self.scale = self._booster.num_feature(), Scale(*scale)

    def score(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(self._booster.predict(features, num_threads=1))

    def to_bytes(self, scale: Scale) -> bytes:
        return orjson.dumps([self._trees, [*map(float, scale)]])


class LgbmModel(TreeModel):
    name = "lgbm"

    def _grow(self, rows: Rows, loss: Loss, growth: Growth) -> _Forest:
        assert isinstance(rows, Programs)
        data, objective = (
            lightgbm.Dataset(rows.features.astype(np.float32), np.zeros(len(rows))),
            {},
        )
        if np.ptp(rows.features, axis=0).any():  # or it fails, where its own objectives give 0
            objective["objective"] = lambda scores, _: loss.gradients(scores)
        falling = {"monotone_constraints": [-1] * rows.features.shape[1]}
        return self._train(
            data, len(rows), growth, objective | (falling if growth.only_falls else {})
        )

    def _rank(self, features: np.ndarray, loss: Shares, growth: Growth) -> _Forest:
        sizes = [
            min(_LONGEST_QUERY, size - start)
            for size in np.unique(loss.groups, return_counts=True)[1].tolist()
            for start in range(0, size, _LONGEST_QUERY)
        ]
        grades, base = np.rint(loss.labels * (_GRADES - 1)), SHARPNESS * loss.base
        data = lightgbm.Dataset(features.astype(np.float32), grades, group=sizes, init_score=base)
        objective = {"objective": "lambdarank", "label_gain": list(range(_GRADES))}
        return self._train(data, len(features), growth, objective)

    def _train(
        self, data: lightgbm.Dataset, records: int, growth: Growth, objective: dict
    ) -> _Forest:
        settings = objective | {
            "num_leaves": 3 * 2**growth.depth // 4,
            "learning_rate": growth.rate,
            "min_data_in_leaf": min(growth.least_leaf * 5, max(records // 20, 1)),
            "min_data_in_bin": 1,
            "feature_pre_filter": False,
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
