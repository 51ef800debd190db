"""Gradient-boosted trees that regress on the label."""

import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import xgboost

from tenset.dataset.scratch import scratch_folder
from tenset.dataset.stored_features import StoredFeatures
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
_IN_MEMORY_ROWS = 1_000_000  # with more, the binned features stay on disk
_BATCH_ROWS = 1 << 16  # float16 features are never all widened at once
_PAGE_ROWS = 1 << 18
_GRADIENT_STEPS = np.float32(1 << 18)  # in 1
_UPDATE_ROUNDS = 40
_UPDATE_SETTINGS = {
    "max_depth": 4,
    "eta": 0.12,
    "min_child_weight": 2,
    "colsample_bytree": 0.4,
    "max_bin": 32,
    "nthread": 1,
}

Rows = Callable[[], Iterator[np.ndarray]]  # each call starts again at the first batch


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
        self._fit(lambda: _slices(features), labels)

    def fit_stored(self, features: StoredFeatures, labels: np.ndarray, groups: np.ndarray) -> None:
        if len(labels) <= _IN_MEMORY_ROWS:
            super().fit_stored(features, labels, groups)
        elif self.use_gpu and _finds_gpu():  # its external memory takes no NumPy arrays
            self._fit(lambda: features.batches(_PAGE_ROWS), labels)
        else:
            self.use_gpu = False
            with scratch_folder(Path()) as cache:
                try:
                    self._fit(lambda: features.batches(_PAGE_ROWS), labels, cache)
                except (KeyboardInterrupt, xgboost.core.XGBoostError) as error:
                    # Frees the matrix while its files are there, as it warns if they are gone.
                    error.__traceback__ = None
                    if isinstance(error, KeyboardInterrupt):
                        raise
                    raise TensetError(
                        f"{Path.cwd()}: XGBoost failed with its cache here "
                        f"({str(error).splitlines()[0]}); make room, or train in another folder"
                    ) from None

    def _fit(self, rows: Rows, labels: np.ndarray, cache: Path | None = None) -> None:
        self.use_gpu = self.use_gpu and _finds_gpu()
        labels = np.asarray(labels, np.float32)
        weights = _rounded(0.1 + 2 * labels**2)  # a search measures only the top of the ranking
        settings = _FIT_SETTINGS | {
            "device": "cuda" if self.use_gpu else "cpu",
            "base_score": float(np.average(labels.astype(float), weights=weights)),
        }
        if len(labels) < _PARALLEL_ROWS:
            settings["nthread"] = 1

        def gradients(scores: np.ndarray, _: object) -> tuple[np.ndarray, np.ndarray]:
            return _rounded((scores - labels) * weights), weights

        width = _used_width(rows)
        if cache:
            _check_room(cache, len(labels), width)
        batches = _Batches(rows, labels, weights, width, cache)
        self._base = [self._train(batches, settings, _FIT_ROUNDS, gradients)]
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
        batches = _Batches(lambda: _slices(features), residuals, weights, features.shape[1])
        self._correction = [self._train(batches, _UPDATE_SETTINGS, _UPDATE_ROUNDS)]

    def _train(
        self, batches: "_Batches", settings: dict, rounds: int, gradients: Callable | None = None
    ) -> xgboost.Booster:
        matrix = batches.matrix(settings["max_bin"], settings.get("nthread"))
        settings = settings | {"seed": self.seed % (1 << 63)}
        return _for_scoring(xgboost.train(settings, matrix, rounds, obj=gradients).save_raw("ubj"))

    def parts(self) -> list[bytes]:
        return [bytes(booster.save_raw("ubj")) for booster in self._base + self._correction]

    def restore(self, parts: Sequence[bytes]) -> None:
        self._base, self._correction = [_for_scoring(bytearray(part)) for part in parts], []


class _Batches(xgboost.DataIter):
    """With a `cache`, XGBoost keeps what it makes of the batches in that folder."""

    def __init__(
        self,
        rows: Rows,
        targets: np.ndarray,
        weights: np.ndarray,
        width: int,
        cache: Path | None = None,
    ) -> None:
        super().__init__(cache_prefix=str(cache / "xgb") if cache else None, on_host=False)
        self._rows, self._targets, self._weights, self._width = rows, targets, weights, width
        self._is_given_up = False
        self.reset()

    def reset(self) -> None:
        self._left, self._start = self._rows(), 0

    def next(self, input_data: Callable) -> bool:
        if self._is_given_up:
            raise InterruptedError
        if (features := next(self._left, None)) is None:
            return False
        taken = slice(self._start, self._start + len(features))
        self._start = taken.stop
        input_data(
            data=features[:, : self._width].astype(np.float32),
            label=self._targets[taken],
            weight=self._weights[taken],
        )
        return True

    def matrix(self, max_bin: int, threads: int | None) -> xgboost.DMatrix:
        if not self.cache_prefix:
            return xgboost.QuantileDMatrix(self, max_bin=max_bin, nthread=threads)
        # In a thread, as a Ctrl-C that lands in a callback from C would be lost.
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(
                xgboost.ExtMemQuantileDMatrix, self, max_bin=max_bin, nthread=threads
            )
            try:
                return future.result()
            finally:
                self._is_given_up = not future.done()


def _slices(features: np.ndarray) -> Iterator[np.ndarray]:
    return (features[start : start + _BATCH_ROWS] for start in range(0, len(features), _BATCH_ROWS))


def _used_width(rows: Rows) -> int:
    """Columns of zeros at the end, such as a GPU's features in a CPU's records, only cost time."""
    width = 1
    for batch in rows():
        width += int(np.flatnonzero(batch[:, width:].any(axis=0)).max(initial=-1)) + 1
    return width


def _check_room(cache: Path, records: int, width: int) -> None:
    """XGBoost aborts the process if the disk fills. It stores each bin by row and by column."""
    needed, free = records * (2.25 * width + 16), shutil.disk_usage(cache).free
    if needed > free:
        raise TensetError(
            f"{Path.cwd()}: has {free / 1e9:.1f} GB free, and XGBoost's cache needs "
            f"{needed / 1e9:.1f} GB; make room, or train in another folder"
        )


def _rounded(values: np.ndarray) -> np.ndarray:
    """To a grid on which XGBoost's float64 sums are exact, so that the number of threads, which
    decides their order, cannot change the model."""
    values *= _GRADIENT_STEPS
    np.rint(values, out=values)
    values /= _GRADIENT_STEPS
    return values


def _finds_gpu() -> bool:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*GPU")  # without one it takes the CPU
        booster = xgboost.train({"device": "cuda"}, xgboost.DMatrix(np.eye(2), label=[0, 1]), 1)
    return '"device":"cuda' in booster.save_config()


def _for_scoring(trees: bytearray) -> xgboost.Booster:
    # One thread: idle OpenMP threads spin, on the cores where a search is about to time kernels.
    return xgboost.Booster({"nthread": 1}, model_file=trees)


def _sum_of(boosters: Sequence[xgboost.Booster], features: np.ndarray) -> np.ndarray:
    scores = np.zeros(len(features), np.float32)
    for start in range(0, len(features), _BATCH_ROWS):
        rows = features[start : start + _BATCH_ROWS]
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
