"""What xgb and lgbm share. A score is a product of three speeds, relative to the task's best:

    the analytical estimate  x  forests that correct it  x  the task's level

An update adds one more forest. In a model of the first release, the forests' sum is the score.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from tenset.errors import TensetError
from tenset.learning.dataset.programs import Examples, Programs
from tenset.learning.dataset.split import slices
from tenset.learning.dataset.stored_features import StoredFeatures, sample_of
from tenset.learning.features.lists import LOOP_NEST, FeatureList
from tenset.learning.features.names import TASK_FEATURES
from tenset.learning.models.calibration import Role, Scale, centred, trust_in
from tenset.learning.models.cost_model import CostModel, Settings
from tenset.learning.models.experience import FOREIGN_SHARE, are_of_stock_tvm, base_scores
from tenset.learning.models.losses import SHARPNESS, Loss, Shares, Squares

BATCH_ROWS = 1 << 16  # float16 features are never all widened at once
PARALLEL_ROWS = 10_000  # with fewer, threads mostly wait for each other
_TASK_COLUMNS = [*map(LOOP_NEST.names.index, TASK_FEATURES)]
_MACHINE_WORDS = ("physics.", "parallel", "core", "job", "root_statements", "serial")
_IS_OF_MACHINE = np.array(
    [any(word in name for word in _MACHINE_WORDS) for name in LOOP_NEST.names]
)
# The estimate's parts but for arithmetic and memory, which differ between a task's programs mostly
# because the whole does.
_COST_PARTS = (
    "loading storing issuing waiting spilling side_work code l2 l3 foreign idling launching"
)
_IS_COST = np.isin(LOOP_NEST.names, [f"physics.{part}" for part in _COST_PARTS.split()])
_COSTS_SHARE, _LOOPS_SHARE = 0.6, 0.15  # that hold for tenset's programs
_TRUSTS = (1, 0.75, 0.5, 0.25, 0)

Rows = Programs | StoredFeatures


class Growth(NamedTuple):
    rounds: int
    depth: int
    rate: float
    least_leaf: int  # the least sum of a leaf's curvatures
    row_share: float
    column_share: float
    bins: int
    only_falls: bool = False  # with each feature


FIT = Growth(300, 7, 0.08, 4, 0.8, 0.4, 64)
_LEVEL = Growth(120, 7, 0.15, 1, 0.8, 0.8, 256)
_PORTABLE = Growth(90, 4, 0.12, 4, 0.8, 0.5, 64)
_COSTS = _PORTABLE._replace(only_falls=True)
_UPDATE = Growth(40, 4, 0.15, 1, 1, 0.4, 32)
_FULL_UPDATE = Growth(200, 6, 0.04, 3, 0.7, 0.25, 64)


class Forest(Protocol):
    width: int  # the features that it reads
    scale: Scale

    def score(self, features: np.ndarray) -> np.ndarray: ...

    def to_bytes(self, scale: Scale) -> bytes: ...


class TreeModel(CostModel):
    has_base_score = True

    def __init__(self, seed: int, settings: Settings) -> None:
        super().__init__(seed, settings)
        self._base: list[Forest] = []  # fitted or loaded
        self._correction: list[Forest] = []  # of the latest update
        self._trust = 1.0  # what the base counts for beside that

    @property
    def _is_of_first_release(self) -> bool:
        return any(each.scale.role == Role.LABEL for each in self._base)

    def _predict(self, programs: Programs) -> np.ndarray:
        features, kind = programs.features, programs.feature_list
        learnt = self._trust * _sum_of(self._base, features, kind, Role.LABEL, Role.ORDER)
        learnt += _sum_of(self._correction, features, kind, *Role)
        if self._is_of_first_release:
            return learnt
        level = _sum_of(self._base, features, kind, Role.LEVEL)
        return np.exp(np.minimum(base_scores(features, kind) + learnt + level, 8))

    def _ordering(self, kind: FeatureList, features: np.ndarray) -> np.ndarray:
        """The logarithms of the base's scores, but for the level."""
        return base_scores(features, kind) + _sum_of(self._base, features, kind, Role.ORDER)

    def _fit(self, examples: Examples) -> None:
        self._fit_rows(*examples)

    def _fit_rows(self, rows: Rows, labels: np.ndarray, groups: np.ndarray) -> None:
        """Each compiler's records get a forest, so a million of Ansor's take no trees from ours."""
        kind = rows.feature_list
        is_stock = _mapped(partial(are_of_stock_tvm, feature_list=kind), rows)
        self._start_from([])
        for stock in np.unique(is_stock)[::-1].tolist():
            positions = np.flatnonzero(is_stock == stock)
            own = rows if len(positions) == len(labels) else rows.take(positions)
            if stock:
                self._fit_portable(own, labels[positions], groups[positions])
            loss = Shares(
                _mapped(partial(self._ordering, kind), own), labels[positions], groups[positions]
            )
            if isinstance(own, Programs) and self.settings.objective == "rank":
                order = np.argsort(loss.groups, kind="stable")
                forest, slope = (
                    self._rank(own.features[order], loss.take(order), FIT),
                    1 / SHARPNESS,
                )
            else:
                forest, slope = self._grow(own, loss, FIT), 1
            forest.scale = _ordering_scale(stock, 0 if stock else FOREIGN_SHARE, slope)
            self._base.append(forest)
        self._fit_level(rows, labels, groups)

    def _fit_portable(self, rows: Rows, labels: np.ndarray, groups: np.ndarray) -> None:
        """Of Ansor's records, what also holds for tenset's programs. A first forest takes up all
        that their machine's speeds and threads explain. The second learns which costs the estimate
        overlaps too well, and the third about loops alone."""
        positions, sample = sample_of(rows)
        for is_read, growth, share in (
            (_IS_OF_MACHINE, _PORTABLE, 0),
            (_IS_COST, _COSTS, _COSTS_SHARE),
            (~_IS_OF_MACHINE, _PORTABLE, _LOOPS_SHARE),
        ):
            base = self._ordering(LOOP_NEST, sample.features)
            loss = Shares(base, labels[positions], groups[positions])
            forest = self._grow(Programs(sample.features * is_read), loss, growth)
            forest.scale = _ordering_scale(True, share)
            self._base.append(forest)

    def _fit_level(self, rows: Rows, labels: np.ndarray, groups: np.ndarray) -> None:
        """It reads only what a task's programs have in common, so it changes no order."""
        positions, sample = sample_of(rows)
        scores = self._ordering(sample.feature_list, sample.features)
        firsts, levels = Shares(scores, labels[positions], groups[positions]).levels()
        if len(levels):
            tasks = Programs(_of_tasks(sample.features[firsts], sample.feature_list))
            forest = self._grow(
                tasks, Squares(levels - levels.mean(), np.ones(len(levels))), _LEVEL
            )
            forest.scale = Scale(intercept=float(levels.mean()), role=Role.LEVEL)
            self._base.append(forest)

    def _start_from(self, base: list[Forest]) -> None:
        self._base, self._correction, self._trust = base, [], 1.0

    def _update(self, examples: Examples, new: int, in_full: bool) -> None:
        growth = _FULL_UPDATE if in_full else _UPDATE
        if self._is_of_first_release:
            return self._update_first_release(examples, in_full, growth)
        programs, labels, groups = examples
        features, kind = programs.features, programs.feature_list
        base, learnt = base_scores(features, kind), _sum_of(self._base, features, kind, Role.ORDER)
        losses = {
            x: Shares(base + x * learnt, labels, groups) for x in _TRUSTS if in_full or x == 1
        }
        self._trust = min(losses, key=lambda trust: losses[trust].value())
        forest = self._grow(programs, losses[self._trust].evenly_weighted(), growth)
        stock = are_of_stock_tvm(features, kind).mean() > 0.5
        forest.scale, self._correction = _ordering_scale(stock, 0), [forest]
        if in_full or not self._base:  # else the best of a few trials is not the task's best
            levels = Shares(np.log(self._predict(programs).clip(1e-30)), labels, groups).levels()[1]
            forest.scale = forest.scale._replace(
                intercept=float(levels.sum()) / max(len(levels), 1)
            )

    def _update_first_release(self, examples: Examples, in_full: bool, growth: Growth) -> None:
        programs, labels, groups = examples
        scores = _sum_of(self._base, programs.features, programs.feature_list, Role.LABEL)
        self._trust = trust_in(scores, labels, groups) if in_full else 1
        residuals = centred(labels - self._trust * scores, groups)
        self._correction = [self._grow(programs, Squares(residuals, 0.5 + labels), growth)]

    def parts(self) -> list[bytes]:
        trusts = (1 if each.scale.role == Role.LEVEL else self._trust for each in self._base)
        base = [
            each.to_bytes(each.scale._replace(share=trust * each.scale.share))
            for each, trust in zip(self._base, trusts, strict=True)
        ]
        return base + [each.to_bytes(each.scale) for each in self._correction]

    def _restore(self, parts: Sequence[bytes]) -> None:
        self._start_from(list(map(self._forest_from, parts)))

    @abstractmethod
    def _grow(self, rows: Rows, loss: Loss, growth: Growth) -> Forest:
        """From scores of 0. Only a model that overrides `_fit_stored` gets stored rows."""

    @abstractmethod
    def _rank(self, features: np.ndarray, loss: Shares, growth: Growth) -> Forest:
        """By its library's LambdaMART, from `SHARPNESS` times the base. The groups are sorted."""

    @abstractmethod
    def _forest_from(self, part: bytes) -> Forest: ...


def _ordering_scale(stock_tvm: bool, foreign_share: float, slope: float = 1) -> Scale:
    return Scale(slope, role=Role.ORDER, stock_tvm=stock_tvm, foreign_share=foreign_share)


def _mapped(function: Callable[[np.ndarray], np.ndarray], rows: Rows) -> np.ndarray:
    return np.concatenate([*map(function, rows.batches(BATCH_ROWS))])


def _of_tasks(features: np.ndarray, kind: FeatureList) -> np.ndarray:
    return features[:, _TASK_COLUMNS] if kind is LOOP_NEST else np.zeros((len(features), 1))


def _sum_of(
    forests: Sequence[Forest], features: np.ndarray, kind: FeatureList, *roles: Role
) -> np.ndarray:
    scores = np.zeros(len(features), np.float32)
    for forest in (each for each in forests if each.scale.role in roles):
        scale = forest.scale
        if scale.role == Role.LEVEL:  # once for each run of a task's programs
            tasks = _of_tasks(features, kind)
            is_first = np.append(True, (tasks[1:] != tasks[:-1]).any(axis=1))
            scores += _scores_of(forest, tasks[is_first])[is_first.cumsum() - 1]
        elif scale.role == Role.ORDER:
            is_own = are_of_stock_tvm(features, kind) == bool(scale.stock_tvm)
            if (shares := np.where(is_own, 1, scale.foreign_share)).any():
                scores += shares * _scores_of(forest, features)
        else:
            scores += _scores_of(forest, features)
    return scores


def _scores_of(forest: Forest, features: np.ndarray) -> np.ndarray:
    if forest.width > features.shape[1]:
        raise TensetError(
            f"the model needs {forest.width} features, and there are "
            f"{features.shape[1]}; upgrade tenset, or run 'tenset train' again"
        )
    batches = slices(features[:, : forest.width], BATCH_ROWS)
    raw = [forest.score(np.ascontiguousarray(rows, np.float32)) for rows in batches]
    return forest.scale.to_labels(np.concatenate(raw))
