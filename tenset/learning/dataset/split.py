"""Divide a dataset into records to train on and records to test on."""

from collections.abc import Iterator

import numpy as np

from tenset.errors import TensetError
from tenset.learning.dataset.store import Measurements


def rows_by_group(groups: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)


def slices(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def training_rows(dataset: Measurements, scheme: str, ratio: float, seed: int) -> np.ndarray:
    """A mask. It takes at least one record of a task, or one task, or one machine."""
    generator = np.random.default_rng(seed)
    trains = np.zeros(len(dataset.groups), bool)
    if ratio == 1:
        return ~trains
    if scheme == "within_task":
        for rows in rows_by_group(dataset.groups):
            trains[generator.permutation(rows)[: max(int(len(rows) * ratio + 1e-9), 1)]] = True
        return trains
    names = [owner.task if scheme == "by_task" else owner.machine for owner in dataset.tasks]
    units = np.unique(names, return_inverse=True)[1].astype(np.int32)[dataset.groups]
    sizes = np.bincount(units)
    if len(sizes) < 2:
        raise TensetError(
            f"--split-scheme {scheme} needs two {'tasks' if scheme == 'by_task' else 'machines'}, "
            "and the dataset has one; add more, or use --split-scheme within_task"
        )
    order = generator.permutation(len(sizes))
    count = 1 + np.argmin(np.abs(np.cumsum(sizes[order])[:-1] - ratio * len(units)))
    return np.isin(units, order[:count])
