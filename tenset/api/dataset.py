"""A dataset that `tenset make-dataset` wrote, as NumPy arrays."""

from dataclasses import dataclass, field

import numpy as np

from tenset.api.arguments import FileName, file_errors, path_of
from tenset.learning.dataset.store import load_datasets


@dataclass(frozen=True, eq=False)
class Dataset:
    """Each array has one row for each record."""

    features: np.ndarray  # float32 [record, feature]
    feature_names: tuple[str, ...] = field(repr=False)
    latency_seconds: np.ndarray  # infinite for a failed run
    labels: np.ndarray  # the group's best latency over the record's; 0 for a failed run
    groups: np.ndarray  # a position in `tasks`
    tasks: tuple[tuple[str, str], ...] = field(repr=False)  # (task, machine)


def load_dataset(path: FileName, *more: FileName) -> Dataset:
    """A task that is in several files on one machine is one group, with one best latency."""
    with file_errors():
        stored = load_datasets([path_of(each) for each in (path, *more)])
    return Dataset(
        stored.features.astype(np.float32),
        stored.feature_list.names,
        stored.latency_seconds,
        stored.labels,
        stored.groups,
        tuple((task, machine) for task, machine in stored.tasks),
    )
