"""What xgb and lgbm share: a sum of forests, to which an update adds one for what is left over."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tenset.errors import TensetError
from tenset.learning.dataset.programs import Examples, Programs
from tenset.learning.models.calibration import Scale, centred, gains_of, line_to_labels, trust_in
from tenset.learning.models.cost_model import CostModel, Settings

BATCH_ROWS = 1 << 16  # float16 features are never all widened at once
PARALLEL_ROWS = 10_000  # with fewer, threads mostly wait for each other


class Growth(NamedTuple):
    rounds: int
    depth: int
    rate: float
    least_leaf: int  # the least sum of a leaf's sample weights
    row_share: float
    column_share: float
    bins: int


FIT = Growth(300, 7, 0.08, 4, 0.8, 0.4, 64)
FIT_SCALE = Scale(steepness=4)
_UPDATE = Growth(40, 4, 0.12, 2, 1, 0.4, 32)
_FULL_UPDATE = Growth(200, 6, 0.04, 3, 0.7, 0.25, 64)


class Forest(Protocol):
    width: int  # the features that it reads
    scale: Scale

    def score(self, features: np.ndarray) -> np.ndarray: ...

    def to_bytes(self, scale: Scale) -> bytes: ...


def targets_of(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With their sample weights. Both favour the ranking's top, which alone a search measures."""
    gains = gains_of(labels, FIT_SCALE.steepness)
    return gains, 0.5 + gains


class TreeModel(CostModel):
    def __init__(self, seed: int, settings: Settings) -> None:
        super().__init__(seed, settings)
        self._base: list[Forest] = []  # fitted or loaded
        self._correction: list[Forest] = []  # of the latest update
        self._trust = 1.0  # what the base counts for beside that

    def _predict(self, programs: Programs) -> np.ndarray:
        base, correction = (
            _sum_of(each, programs.features) for each in (self._base, self._correction)
        )
        return self._trust * base + correction

    def _fit(self, examples: Examples) -> None:
        if self.settings.objective == "rank":
            programs, labels, groups = examples.take(np.argsort(examples.groups, kind="stable"))
            forest = self._rank(programs.features, labels, groups, FIT)
            forest.scale = line_to_labels(_sum_of([forest], programs.features), labels, groups)
        else:
            forest = self._regress(examples.programs.features, *targets_of(examples.labels), FIT)
            forest.scale = FIT_SCALE
        self._start_from([forest])

    def _start_from(self, base: list[Forest]) -> None:
        self._base, self._correction, self._trust = base, [], 1.0

    def _update(self, examples: Examples, new: int, in_full: bool) -> None:
        features, labels = examples.programs.features, examples.labels
        residuals = labels
        if self._base:
            scores = _sum_of(self._base, features)
            self._trust = trust_in(scores, labels, examples.groups) if in_full else 1
            # The best of a few trials is not the task's best, so a task's level says nothing.
            residuals = centred(labels - self._trust * scores, examples.groups)
        sample_weights = 0.5 + labels  # with few trials, the slow ones teach as well
        growth = _FULL_UPDATE if in_full else _UPDATE
        self._correction = [self._regress(features, residuals, sample_weights, growth)]

    def parts(self) -> list[bytes]:
        base = [
            each.to_bytes(each.scale._replace(share=self._trust * each.scale.share))
            for each in self._base
        ]
        return base + [each.to_bytes(each.scale) for each in self._correction]

    def _restore(self, parts: Sequence[bytes]) -> None:
        self._start_from(list(map(self._forest_from, parts)))

    @abstractmethod
    def _regress(
        self, features: np.ndarray, targets: np.ndarray, sample_weights: np.ndarray, growth: Growth
    ) -> Forest: ...

    @abstractmethod
    def _rank(
        self, features: np.ndarray, labels: np.ndarray, groups: np.ndarray, growth: Growth
    ) -> Forest:
        """`groups` is sorted."""

    @abstractmethod
    def _forest_from(self, part: bytes) -> Forest: ...


def _sum_of(forests: Sequence[Forest], features: np.ndarray) -> np.ndarray:
    scores = np.zeros(len(features), np.float32)
    for forest in forests:
        if forest.width > features.shape[1]:
            raise TensetError(
                f"the model needs {forest.width} features, and there are "
                f"{features.shape[1]}; upgrade tenset, or run 'tenset train' again"
            )
        for start in range(0, len(features), BATCH_ROWS):
            rows = features[start : start + BATCH_ROWS, : forest.width]
            raw = forest.score(np.ascontiguousarray(rows, np.float32))
            scores[start : start + len(rows)] += forest.scale.to_labels(raw)
    return scores
