"""What trees minimize, as each record's gradient and curvature."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np

# Labels count by this power, since a search measures only the top of a ranking.
SHARPNESS = 3
_LARGEST_EXPONENT = 200


class Loss(Protocol):
    def take(self, positions: np.ndarray) -> Self: ...

    def gradients(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...


@dataclass(frozen=True)
class Squares:
    targets: np.ndarray
    weights: np.ndarray

    def take(self, positions: np.ndarray) -> "Squares":
        return Squares(self.targets[positions], self.weights[positions])

    def gradients(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (scores - self.targets) * self.weights, self.weights


@dataclass(frozen=True)
class Shares:
    """The cross-entropy, within each task, between its records' shares of two sums: of the labels'
    powers, and of the predicted speeds' powers. A task's level does not enter, so all of the trees
    go to the order. A score is a logarithm of speed, and is added to `base`."""

    base: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    weight: float = 1

    def take(self, positions: np.ndarray) -> "Shares":
        return Shares(
            self.base[positions], self.labels[positions], self.groups[positions], self.weight
        )

    def evenly_weighted(self) -> "Shares":
        """A record then counts for 1 on average, or a few slow trials could not fill a leaf."""
        return replace(self, weight=1 / max(float(self._wanted[0].mean()), 0.01))

    @cached_property
    def _wanted(self) -> tuple[np.ndarray, np.ndarray]:
        """The labels' powers, and their sum in each task."""
        powers = self.labels.astype(float) ** SHARPNESS
        return powers, np.bincount(self.groups, powers)

    def _predicted(self, scores: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """The speeds' powers, and the factor that gives each task's the labels' sum."""
        exponents = SHARPNESS * (self.base + scores).astype(float)
        powers = np.exp(exponents.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT))
        return powers, self._wanted[1] / np.bincount(self.groups, powers).clip(1e-300)

    def gradients(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The curvature is the mean of those here and at the optimum, which bounds each step."""
        (wanted, _), (powers, factors) = self._wanted, self._predicted(scores)
        powers *= factors[self.groups]
        return (powers - wanted) * (self.weight / SHARPNESS), (powers + wanted) * (self.weight / 2)

    def value(self) -> float:
        powers, factors = self._predicted(0)
        return -float(self._wanted[0] @ np.log((powers * factors[self.groups]).clip(1e-300)))

    def levels(self) -> tuple[np.ndarray, np.ndarray]:
        """A record of each task that has a success, and what brings `base` to its labels."""
        tasks, firsts = np.unique(self.groups, return_index=True)
        factors = self._predicted(0)[1][tasks]
        return firsts[factors > 0], np.log(factors[factors > 0]) / SHARPNESS
