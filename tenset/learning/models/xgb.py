"""Gradient-boosted trees by XGBoost. It can learn from more records than the memory holds."""

import math
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tenset.errors import TensetError
from tenset.learning.dataset.scratch import scratch_folder
from tenset.learning.dataset.split import slices
from tenset.learning.dataset.stored_features import StoredFeatures
from tenset.learning.models import trees
from tenset.learning.models.calibration import Scale
from tenset.learning.models.losses import SHARPNESS, Loss, Shares
from tenset.learning.models.trees import BATCH_ROWS, Growth, TreeModel
from tenset.learning.models.xgb_builds import import_xgboost

if TYPE_CHECKING:
    import xgboost
else:
    xgboost = import_xgboost()

_IN_MEMORY_ROWS = 1_000_000  # with more, the binned features stay on disk
_PAGE_ROWS = 1 << 18
# XGBoost's own subsampling saves no time, so more rows are dealt into shares of this size.
_TREE_ROWS = 4_000_000
_SEEDS = 1 << 63
_GRADIENT_STEPS = np.float32(1 << 18)  # in 1
_RANKING = {
    "objective": "rank:ndcg",
    "ndcg_exp_gain": False,
    "lambdarank_pair_method": "mean",
    "lambdarank_num_pair_per_sample": 2,
    "min_child_weight": 1e-3,  # a pair's curvature is tiny
    "reg_lambda": 1e-2,
}

Rows = Callable[[], Iterator[np.ndarray]]  # each call starts again at the first batch


class _Share(NamedTuple):
    """The rows on which some of the trees grow."""

    rows: Rows
    positions: np.ndarray  # among all rows


class _Forest:
    def __init__(self, content: bytes | bytearray) -> None:
        # One thread: idle OpenMP threads spin, on the cores where a search is about to time.
        self._booster = xgboost.Booster({"nthread": 1}, model_file=bytearray(content))
        self.width = self._booster.num_features()
        self.scale = Scale(*map(float, (self._booster.attr("scale") or "").split()))

    def score(self, features: np.ndarray) -> np.ndarray:
        return self._booster.inplace_predict(features)

    def to_bytes(self, scale: Scale) -> bytes:
        self._booster.set_attr(scale=" ".join(str(float(each)) for each in scale))
        return bytes(self._booster.save_raw("ubj"))


class XgbModel(TreeModel):
    name = "xgb"

    def _fit_stored(self, features: StoredFeatures, labels: np.ndarray, groups: np.ndarray) -> None:
        if len(labels) <= _IN_MEMORY_ROWS or self.settings.objective == "rank":
            super()._fit_stored(features, labels, groups)
        else:
            self._fit_rows(features, labels, groups)

    def _grow(self, rows: trees.Rows, loss: Loss, growth: Growth) -> _Forest:
        if not isinstance(rows, StoredFeatures):
            whole = _Share(partial(rows.batches, BATCH_ROWS), np.arange(len(rows)))
            return self._grow_shares([whole], loss, growth)
        count = min(math.ceil(len(rows) / _TREE_ROWS), growth.rounds)
        shares = [_Share(partial(_pages, rows, each), each) for each in rows.dealt(count)]
        self.use_gpu = self.use_gpu and _finds_gpu()
        if self.use_gpu:  # its external memory takes no NumPy arrays
            return self._grow_shares(shares, loss, growth)
        with scratch_folder(Path(), Path.cwd()) as cache:
            try:
                return self._grow_shares(shares, loss, growth, cache)
            except (KeyboardInterrupt, xgboost.core.XGBoostError) as error:
                # Frees the matrix while its files are there, as it warns if they are gone.
                error.__traceback__ = None
                if isinstance(error, KeyboardInterrupt):
                    raise
                raise TensetError(
                    f"{Path.cwd()}: XGBoost failed with its cache here "
                    f"({str(error).splitlines()[0]}); make room, or train in another folder"
                ) from None

    def _grow_shares(
        self, shares: Sequence[_Share], loss: Loss, growth: Growth, cache: Path | None = None
    ) -> _Forest:
        """Each share in turn grows its part of the trees, on what the earlier ones get wrong."""
        settings = self._settings_for(growth, sum(len(share.positions) for share in shares))
        width = max(_used_width(share.rows) for share in shares)
        if growth.only_falls:
            settings["monotone_constraints"] = (-1,) * width
        if cache:  # it holds the first share and one other
            _check_room(cache, sum(len(share.positions) for share in shares[:2]), width)
        booster = first = None
        for number, (rows, positions) in enumerate(shares):
            # All have the first one's bins, or earlier trees would misplace their rows.
            matrix = _Batches(rows, width, cache).matrix(
                growth.bins, settings.get("nthread"), first
            )
            first = first or matrix
            settings["seed"] = (self.seed + number) % _SEEDS
            rounds = len(range(number, growth.rounds, len(shares)))
            gradients = partial(_exact_gradients, loss.take(positions))
            booster = xgboost.train(settings, matrix, rounds, obj=gradients, xgb_model=booster)
            del matrix
        assert booster
        return _Forest(booster.save_raw())

    def _rank(self, features: np.ndarray, loss: Shares, growth: Growth) -> _Forest:
        # One thread, because the order of the sums would change the model.
        settings = self._settings_for(growth, len(features)) | _RANKING | {"nthread": 1}
        used = features[:, : _used_width(partial(slices, features, BATCH_ROWS))].astype(np.float32)
        matrix = xgboost.QuantileDMatrix(
            used,
            loss.labels,
            qid=loss.groups,
            base_margin=SHARPNESS * loss.base,
            max_bin=growth.bins,
            nthread=1,
        )
        return _Forest(xgboost.train(settings, matrix, growth.rounds).save_raw())

    def _settings_for(self, growth: Growth, records: int) -> dict:
        self.use_gpu = self.use_gpu and _finds_gpu()
        return {
            "base_score": 0,
            "max_depth": growth.depth,
            "eta": growth.rate,
            "min_child_weight": growth.least_leaf,
            "subsample": growth.row_share,
            "colsample_bytree": growth.column_share,
            "max_bin": growth.bins,
            "device": "cuda" if self.use_gpu else "cpu",
            "seed": self.seed % _SEEDS,
        } | ({"nthread": 1} if records < trees.PARALLEL_ROWS else {})

    def _forest_from(self, part: bytes) -> _Forest:
        return _Forest(part)


class _Batches(xgboost.DataIter):
    """With a `cache`, XGBoost keeps what it makes of the batches in that folder."""

    def __init__(self, rows: Rows, width: int, cache: Path | None) -> None:
        super().__init__(cache_prefix=str(cache / "xgb") if cache else None, on_host=False)
        self._rows, self._width, self._is_given_up = rows, width, False
        self.reset()

    def reset(self) -> None:
        self._left = self._rows()

    def next(self, input_data: Callable) -> bool:
        if self._is_given_up:
            raise InterruptedError
        if (features := next(self._left, None)) is None:
            return False
        input_data(data=features[:, : self._width].astype(np.float32))
        return True

    def matrix(
        self, max_bin: int, threads: int | None, bins_of: xgboost.DMatrix | None
    ) -> xgboost.DMatrix:
        kind = xgboost.ExtMemQuantileDMatrix if self.cache_prefix else xgboost.QuantileDMatrix
        # In a thread, as a Ctrl-C that lands in a callback from C would be lost.
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(kind, self, max_bin=max_bin, nthread=threads, ref=bins_of)
            try:
                return future.result()
            finally:
                self._is_given_up = not future.done()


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


def _pages(rows: StoredFeatures, positions: np.ndarray) -> Iterator[np.ndarray]:
    return rows.take(positions).batches(_PAGE_ROWS)


def _exact_gradients(loss: Loss, scores: np.ndarray, _: object) -> tuple[np.ndarray, ...]:
    """On a grid where XGBoost's float64 sums are exact, so that the number of threads, which
    decides their order, cannot change the model."""
    steps = (np.rint(each.astype(np.float32) * _GRADIENT_STEPS) for each in loss.gradients(scores))
    return tuple(each / _GRADIENT_STEPS for each in steps)


def _finds_gpu() -> bool:
    if not xgboost.build_info()["USE_CUDA"]:
        return False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*GPU")  # without one it takes the CPU
        booster = xgboost.train({"device": "cuda"}, xgboost.DMatrix(np.eye(2), label=[0, 1]), 1)
    return '"device":"cuda' in booster.save_config()
