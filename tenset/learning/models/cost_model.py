"""What every cost model offers, and the file that holds one."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tenset.errors import TensetError
from tenset.learning.dataset import plain_pickle
from tenset.learning.dataset.programs import Examples, Programs, joined, labels_of
from tenset.learning.dataset.stored_features import StoredFeatures, sample_of
from tenset.learning.features.lists import FEATURE_LISTS, LOOP_NEST, FeatureList
from tenset.learning.features.names import FEATURE_VERSION
from tenset.learning.models.experience import Experience, base_scores
from tenset.system.files import replacing

FILE_VERSION = 2


@dataclass(frozen=True)
class Settings:
    """Each model reads those that its line in `kinds.py` names."""

    objective: str = "regression"  # or "rank"
    epochs: int = 50
    batch_norm: bool = False
    sigmoid: bool = False


class CostModel(ABC):
    """A kind of model fills in the abstract methods."""

    name: str
    has_base_score = False  # until it has learnt, its scores are then analytical, and else random

    def __init__(self, seed: int, settings: Settings) -> None:
        self.seed, self.settings = seed, settings
        self.use_gpu = False  # a wish, which training takes back if there is none
        self.is_frozen = False
        self.feature_list: FeatureList | None = None  # that it has learnt from
        self.experience: Experience | None = None  # of loop nests; the first release kept none
        self.base_records = 0  # that it had learnt from when it was fitted or loaded
        self.file: Path | None = None  # that it was loaded from
        self._random = np.random.default_rng(seed)
        self._learnt = 0  # of the observed records
        self._forget()

    @property
    def description(self) -> str:
        if self.feature_list is None:
            way = "by the analytical estimate" if self.has_base_score else "at random"
            return f"{self.name}, which has learnt nothing and scores {way}"
        ranking = ", ranking" * (self.settings.objective == "rank")
        return f"{self.name}{ranking}, of {self.base_records + self._learnt:,} records"

    def predict(self, programs: Programs) -> np.ndarray:
        """A float32 score for each program, on about the labels' scale. Higher is better."""
        if self.feature_list is None and self.has_base_score and programs.feature_list is LOOP_NEST:
            return np.exp(base_scores(programs.features, LOOP_NEST))
        if self.feature_list is None or not len(programs):
            return self._random.random(len(programs), np.float32)
        self.require(programs.feature_list)
        return self._predict(programs)

    def predict_stored(self, features: StoredFeatures) -> np.ndarray:
        return np.concatenate([self.predict(programs) for programs in features.pieces()])

    def fit(self, examples: Examples) -> None:
        """Train from nothing."""
        self._fit(examples)
        self._begin(examples.programs.feature_list, len(examples.labels))
        self.experience = _experience_of(examples.programs)

    def fit_stored(self, features: StoredFeatures, labels: np.ndarray, groups: np.ndarray) -> None:
        self._fit_stored(features, labels, groups)
        self._begin(features.feature_list, len(labels))
        self.experience = _experience_of(features)

    def observe(
        self, programs: Programs, latency_seconds: np.ndarray, tasks: Sequence[Hashable]
    ) -> None:
        """Keep measurements for `update`. Those with equal `tasks` share a best latency."""
        self.require(programs.feature_list)
        if len(programs) and not self.is_frozen:
            self._observed.append(programs)
            self._latency_seconds += np.asarray(latency_seconds).tolist()
            self._groups += [self._tasks.setdefault(task, len(self._tasks)) for task in tasks]

    def update(self, in_full: bool = False) -> None:
        """Adapt to all that was observed since the model was fitted or loaded. `in_full` takes
        longer and goes further, as another machine needs."""
        if new := len(self._groups) - self._learnt:
            groups, programs = np.array(self._groups), joined(self._observed)
            labels = labels_of(np.array(self._latency_seconds), groups)
            self._update(Examples(programs, labels, groups), new, in_full)
            if (met := _experience_of(programs)) and (self.experience or not self.feature_list):
                self.experience = (self.experience or met) | met
            self.feature_list, self._learnt = programs.feature_list, len(groups)

    def require(self, feature_list: FeatureList) -> None:
        if self.feature_list and self.feature_list != feature_list:
            raise TensetError(
                f"{self.file or self.name}: has learnt from {self.feature_list.origin}, and these "
                f"are {feature_list.origin}; train a model on such records"
            )

    def check_trainable(self) -> None:  # noqa: B027
        """Raises before long work if training needs a library that is missing."""

    def save(self, path: Path) -> None:
        content = {
            "format": "tenset model",
            "version": FILE_VERSION,
            "name": self.name,
            "feature_list": self.feature_list and self.feature_list.name,
            "feature_version": FEATURE_VERSION,
            "seed": self.seed,
            "settings": asdict(self.settings),
            "records": self.base_records + self._learnt,
            "experience": self.experience and asdict(self.experience),
            # Deflate has a checksum too.
            "parts": [zlib.compress(part) for part in self.parts()] if self.feature_list else [],
        }
        with replacing(path) as draft, draft.open("wb") as file:
            plain_pickle.dump(content, file)

    def restore(self, content: dict[str, Any]) -> None:
        """The inverse of `save`."""
        if name := content.get("feature_list", LOOP_NEST.name):
            parts = [zlib.decompress(part) for part in content["parts"]]
            self.restore_parts(parts, name, content.get("records", 0))
        if experience := content.get("experience"):
            self.experience = Experience(**experience)

    def restore_parts(self, parts: Sequence[bytes], feature_list: str, records: int = 0) -> None:
        self._restore(parts)
        self._begin(FEATURE_LISTS[feature_list], records)

    def _begin(self, feature_list: FeatureList, records: int) -> None:
        self.feature_list, self.base_records = feature_list, records
        self._forget()

    def _forget(self) -> None:
        self._observed: list[Programs] = []
        self._latency_seconds: list[float] = []
        self._groups: list[int] = []
        self._tasks: dict[Hashable, int] = {}
        self._learnt = 0

    def _fit_stored(self, features: StoredFeatures, labels: np.ndarray, groups: np.ndarray) -> None:
        """A model that can learn from batches overrides this, to take any number."""
        self._fit(Examples(features.whole(), labels, groups))

    @abstractmethod
    def _predict(self, programs: Programs) -> np.ndarray: ...

    @abstractmethod
    def _fit(self, examples: Examples) -> None: ...

    @abstractmethod
    def _update(self, examples: Examples, new: int, in_full: bool) -> None:
        """The last `new` examples came since the previous update."""

    @abstractmethod
    def parts(self) -> list[bytes]:
        """What has been learnt, for the model's file."""

    @abstractmethod
    def _restore(self, parts: Sequence[bytes]) -> None:
        """The inverse of `parts`."""


def _experience_of(rows: Programs | StoredFeatures) -> Experience | None:
    return Experience.of(sample_of(rows)[1]) if rows.feature_list is LOOP_NEST else None
