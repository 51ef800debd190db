"""How well scores agree with labels. The definitions are TenSet's."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tenset.learning.dataset.split import rows_by_group

_PAIRED_RECORDS = 4096
_LEAST_LABEL = 1e-5  # so a failed pick costs much, but not infinitely much


class Metrics(NamedTuple):
    """None where no task defines it: a ranking needs two records, one of them successful."""

    rmse: float
    r_squared: float | None
    pairwise_accuracy: float | None
    mape: float | None
    peak_score_1: float | None
    peak_score_5: float | None
    top1: float | None
    top5: float | None
    top10: float | None


class ScoredTask(NamedTuple):
    scores: np.ndarray
    latency_seconds: np.ndarray  # infinite for a failed run

    @property
    def labels(self) -> np.ndarray:
        return self.latency_seconds.min() / self.latency_seconds


def _ranked(scores: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values[np.argsort(-scores, kind="stable")]


def _pairwise_accuracy(scores: np.ndarray, labels: np.ndarray) -> float:
    step = -(-len(scores) // _PAIRED_RECORDS)
    scores, labels = scores[::step], labels[::step]
    agree = (scores[:, None] > scores) == (labels[:, None] > labels)
    return np.count_nonzero(np.triu(agree, 1)) / (len(scores) * (len(scores) - 1) / 2)


def _of_task(scores: np.ndarray, labels: np.ndarray) -> list[float]:
    """The mean square error, then the other metrics. NaN stands for undefined."""
    errors, ran = scores - labels, labels > 0
    is_ranked = len(labels) > 1 and labels.max() > 0
    square_error = np.mean(errors**2)
    peaks = np.maximum.accumulate(_ranked(scores, labels)[:10]) / (
        labels.max() if is_ranked else np.nan
    )
    return [
        square_error,
        1 - square_error / labels.var() if labels.var() > 1e-9 else np.nan,
        _pairwise_accuracy(scores, labels) if len(labels) > 1 else np.nan,
        np.mean(np.abs(errors[ran]) / labels[ran]) if ran.any() else np.nan,
        peaks[0],
        peaks[:5].mean(),
        *(peaks[:k][-1] for k in (1, 5, 10)),
    ]


def metrics_of(scores: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Metrics:
    """Each is computed for a task, then averaged by the tasks' sizes."""
    tasks = rows_by_group(groups)
    sizes = np.array([len(rows) for rows in tasks])
    table = np.array(
        [_of_task(scores[rows].astype(float), labels[rows].astype(float)) for rows in tasks]
    )
    means = [
        float(np.average(column[defined], weights=sizes[defined])) if defined.any() else None
        for column, defined in zip(table.T, np.isfinite(table.T), strict=True)
    ]
    return Metrics((means[0] or 0.0) ** 0.5, *means[1:])


def picked_seconds(task: ScoredTask, k: int) -> tuple[float, float]:
    """Of its best program, and of the best of its k top-ranked ones."""
    best = task.latency_seconds.min()
    return best, min(_ranked(task.scores, task.latency_seconds)[:k].min(), best / _LEAST_LABEL)


def top_k_score(tasks: Iterable[tuple[int, ScoredTask]], k: int) -> float:
    """For a network's (calls, task) pairs: its latency with the best programs, over its latency
    with the best of each task's k top-ranked programs."""
    best, picked = np.sum([calls * np.array(picked_seconds(task, k)) for calls, task in tasks], 0)
    return float(best / picked)
