"""Tuners choose which configs to measure. They hold plain data, so they can be pickled."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from tenset.templates.space import ConfigSpace

_POPULATION, _ELITE, _MUTATION = 100, 3, 0.1


class Described(NamedTuple):
    """Some configs' programs."""

    features: np.ndarray
    scores: np.ndarray  # by a trained cost model, or 0; NaN where there is no program


Describe = Callable[[Sequence[int]], Described]


class Tuner(ABC):
    def __init__(self, space: ConfigSpace, seed: int) -> None:
        self.space, self._random = space, random.Random(seed)
        self.measured: dict[int, float] = {}  # seconds by config, in order; infinite if it failed

    def observe(self, number: int, latency_seconds: float) -> None:
        self.measured[number] = latency_seconds

    def learn(self, described: Described, latency_seconds: np.ndarray) -> None:  # noqa: B027
        """One task's trials from elsewhere, for a tuner that has a model."""

    @abstractmethod
    def propose(self, count: int, describe: Describe) -> list[int]:
        """At most `count` configs that were not observed. None only if all were."""

    def _drawn(self, count: int, taken: Collection[int] = ()) -> list[int]:
        """New configs, each as likely as any other."""
        used = {*self.measured, *taken}
        # Enough to leave `count` even if all the used ones are among them.
        drawn = self._random.sample(range(self.space.size), min(len(used) + count, self.space.size))
        return [number for number in drawn if number not in used][:count]


class GridTuner(Tuner):
    def propose(self, count: int, describe: Describe) -> list[int]:
        left = (number for number in range(self.space.size) if number not in self.measured)
        return list(islice(left, count))


class RandomTuner(Tuner):
    def propose(self, count: int, describe: Describe) -> list[int]:
        return self._drawn(count)


class GeneticTuner(Tuner):
    """A generation is bred once all of the one before has been measured."""

    def __init__(self, space: ConfigSpace, seed: int) -> None:
        super().__init__(space, seed)
        self.generation: list[int] = []

    def propose(self, count: int, describe: Describe) -> list[int]:
        if all(number in self.measured for number in self.generation):
            self.generation = self._bred()
        return [number for number in self.generation if number not in self.measured][:count]

    def _bred(self) -> list[int]:
        # A run that goes on from a log has trials, and no generation.
        last = self.generation or list(self.measured)[-_POPULATION:]
        elite = sorted(self.measured, key=self.measured.__getitem__)[:_ELITE]
        parents = [each for each in dict.fromkeys(last + elite) if self.measured[each] < math.inf]
        children: dict[int, None] = {}
        if len(last) >= _POPULATION and parents:
            # Squared, or the many slow programs would outweigh the few fast ones.
            fitness = [self.measured[parent] ** -2 for parent in parents]
            for _ in range(10 * _POPULATION):
                child = self._child(*self._random.choices(parents, fitness, k=2))
                if child not in self.measured and len(children) < _POPULATION:
                    children[child] = None
        return [*children, *self._drawn(_POPULATION - len(children), children)]

    def _child(self, mother: int, father: int) -> int:
        cut = self._random.randrange(len(self.space.sizes))
        digits = self.space.digits(mother)[:cut] + self.space.digits(father)[cut:]
        return self.space.number(
            [
                self._random.randrange(size) if self._random.random() < _MUTATION else digit
                for digit, size in zip(digits, self.space.sizes, strict=True)
            ]
        )
