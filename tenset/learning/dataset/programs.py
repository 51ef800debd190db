"""What a cost model is handed: programs' features, and on request what those were made from."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tenset.learning.features.lists import LOOP_NEST, FeatureList
from tenset.program.graph import ComputeGraph
from tenset.program.machine import Machine


class Source(NamedTuple):
    steps: Sequence[Sequence[Any]]
    graph: ComputeGraph | None  # None for a program of MetaSchedule
    machine: Machine


class Programs:
    """Of any tasks and machines. Most models read only `features`, so the rest is made lazily."""

    def __init__(
        self,
        features: np.ndarray,
        sources: Callable[[], Sequence[Source]] = tuple,
        feature_list: FeatureList = LOOP_NEST,
    ) -> None:
        self.features, self.feature_list, self._find_sources = features, feature_list, sources

    def __len__(self) -> int:
        return len(self.features)

    @cached_property
    def sources(self) -> Sequence[Source]:
        return self._find_sources()

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.feature_list.names

    @cached_property
    def steps(self) -> list[Sequence[Sequence[Any]]]:
        return [source.steps for source in self.sources]

    @cached_property
    def graphs(self) -> list[ComputeGraph | None]:
        return [source.graph for source in self.sources]

    @cached_property
    def machines(self) -> list[Machine]:
        return [source.machine for source in self.sources]

    def batches(self, size: int) -> Iterator[np.ndarray]:
        return (self.features[start : start + size] for start in range(0, len(self), size))

    def with_features(self, features: np.ndarray) -> "Programs":
        return Programs(features, lambda: self.sources, self.feature_list)

    def take(self, rows: np.ndarray) -> "Programs":
        """By positions or by a mask."""
        positions = np.arange(len(self))[rows]
        return Programs(
            self.features[rows], lambda: [self.sources[row] for row in positions], self.feature_list
        )


def joined(parts: Sequence[Programs]) -> Programs:
    parts = tuple(parts)
    return Programs(
        np.concatenate([part.features for part in parts]),
        lambda: [source for part in parts for source in part.sources],
        parts[0].feature_list,
    )


class Examples(NamedTuple):
    programs: Programs
    labels: np.ndarray  # the task's best latency over the program's, or 0 if it failed
    groups: np.ndarray  # the number of each program's task on its machine

    def take(self, rows: np.ndarray) -> "Examples":
        return Examples(self.programs.take(rows), self.labels[rows], self.groups[rows])


def labels_of(latency_seconds: np.ndarray, groups: np.ndarray) -> np.ndarray:
    best = np.full(groups.max(initial=0) + 1, np.finfo(np.float64).max)
    np.minimum.at(best, groups, latency_seconds)
    return (best[groups] / latency_seconds).astype(np.float32)


def steps_of_trace(trace: Sequence[Any]) -> list[list[Any]]:
    """From MetaSchedule's JSON: each instruction, with its sampled decision or None at the end."""
    instructions, decisions = trace
    decided = dict(decisions)
    return [[*each, decided.get(number)] for number, each in enumerate(instructions)]
