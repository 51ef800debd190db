"""Inputs for a task, random or from its network, and the answer that its kernels must give."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tenset.measure.reference import relative_error
from tenset.program.evaluate import evaluate
from tenset.program.graph import ComputeGraph, Stage
from tenset.system.memory import allocate

TOLERANCE = 2e-4  # of a kernel's output, over its largest value; Winograd's F(4x4) needs 5e-5
# Inputs repeat after this many elements, so that little has to reach a server. It is a prime, so
# no wrong stride or offset is likely to meet the same values.
PERIOD = 8191
_NUDGE = 2e-5
_CACHE_BYTES, _CACHE_EXAMPLES = 256 << 20, 256

Inputs = Sequence[np.ndarray] | None  # a task's own; None stands for random ones


def tolerance_of(graph: ComputeGraph) -> float:
    """Of `Example.error`, for the graph's kernels."""
    return TOLERANCE


def placed(values: np.ndarray) -> np.ndarray:
    array = allocate(values.nbytes).view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def _repeated(stage: Stage, values: np.ndarray) -> np.ndarray:
    """In place: a weight may be a good part of all memory."""
    flat = allocate(stage.size * np.dtype(stage.dtype).itemsize).view(stage.dtype)
    whole = stage.size - stage.size % values.size
    flat[:whole].reshape(-1, values.size)[...] = values.ravel()
    flat[whole:] = values.ravel()[: stage.size - whole]
    return flat.reshape(stage.shape)


class Example:
    def __init__(self, graph: ComputeGraph, given: Inputs = None) -> None:
        """Random values have both signs, unless the computation then leaves the real numbers."""
        self._graph, self._generator = graph, np.random.default_rng(0)
        self.is_given = given is not None
        for lowest in (-1.0, 0.25):
            values = given or (self._random(stage, lowest) for stage in graph.inputs)
            self.inputs = [*map(_repeated, graph.inputs, values)]
            self.expected = evaluate(graph, self.inputs)
            self.is_finite = bool(np.isfinite(self.expected).all())
            if self.is_given or self.is_finite:
                break
        self.output = placed(self.expected)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.inputs) + 2 * self.output.nbytes

    def _random(self, stage: Stage, lowest: float) -> np.ndarray:
        if stage.dtype != "float32":
            return np.asarray(self._generator.integers(0, 2, stage.shape), stage.dtype)
        values = self._generator.random(min(stage.size, PERIOD), np.float32) * (1 - lowest) + lowest
        main = self._graph.main_stage
        if stage.is_weight and stage.name in main.producers:  # as in a trained network
            values /= np.float32((main.iterations / main.size) ** 0.5)
        return values.astype(np.float32)

    def error(self) -> float:
        """Of what is in `output`."""
        error = relative_error([self.output], [self.expected])
        if error > TOLERANCE:
            excused = np.abs(self.output.astype(np.float64) - self.expected) <= self._slack
            error = relative_error([np.where(excused, self.expected, self.output)], [self.expected])
        return error

    @cached_property
    def _slack(self) -> np.ndarray:
        """How far each output moves when the inputs are nudged by a few roundings' worth.

        Next to a threshold or a pole, a right kernel that adds in another order moves as far.
        """
        slack = np.zeros(self.expected.shape)
        for _ in range(2):
            nudges = [
                self._generator.uniform(-_NUDGE, _NUDGE, each.shape).astype(np.float32)
                for each in self.inputs
            ]
            for sign in (1, -1):
                nudged = [
                    values * (1 + sign * nudge) if values.dtype == np.float32 else values
                    for values, nudge in zip(self.inputs, nudges, strict=True)
                ]
                moved = evaluate(self._graph, nudged).astype(np.float64) - self.expected
                slack = np.fmax(slack, np.abs(moved))
        return slack * 1.01


class Examples:
    """The most recently used ones, as working out an answer is slow."""

    def __init__(self) -> None:
        self._kept: dict[str, Example] = {}

    def of(self, graph: ComputeGraph, given: Inputs = None) -> Example:
        """Inputs that are given once stay, for as long as their example is kept."""
        kept, example = self._kept, self._kept.pop(graph.digest, None)
        needed = (
            example.nbytes if example else 4 * sum(graph.by_name[n].size for n in graph.arguments)
        )
        room = _CACHE_BYTES - needed - sum(each.nbytes for each in kept.values())
        while kept and (room < 0 or len(kept) >= _CACHE_EXAMPLES):
            room += kept.pop(next(iter(kept))).nbytes
        if not example or (given is not None and not example.is_given):
            example = Example(graph, given)
        return kept.setdefault(graph.digest, example)
