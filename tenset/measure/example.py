"""Inputs for a task, random or from its network, and the answer that its kernels must give."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from tenset.measure.reference import any_integers, relative_error
from tenset.measure.tolerance import TOLERANCES, tolerance_for
from tenset.program.dtype import BOOL, FLOAT32, INT32, INT64, DType
from tenset.program.evaluate import evaluate
from tenset.program.expression import Load, Operation, loads, walk
from tenset.program.graph import ComputeGraph, Stage, uses
from tenset.program.operators.contraction import contraction_of
from tenset.system.memory import allocate

TOLERANCE = TOLERANCES[FLOAT32].kernel
# Inputs repeat after this many elements, so that little has to reach a server. It is a prime, so
# no wrong stride or offset is likely to meet the same values.
PERIOD = 8191
_BYTE_PRODUCT = 2048  # by which a sum of products of bytes outgrows a byte, for each root of a term
_CACHE_BYTES, _CACHE_EXAMPLES = 256 << 20, 256

Inputs = Sequence[np.ndarray] | None  # a task's own; None stands for random ones


@lru_cache(maxsize=_CACHE_EXAMPLES)
def tolerance_of(graph: ComputeGraph) -> float:
    """Of `Example.error`, for the graph's kernels."""
    nodes = (node for stage in graph.stages if stage.body for node in walk(stage.body))
    return tolerance_for({node.dtype for node in nodes}).kernel


def is_pooled(graph: ComputeGraph, stage: Stage) -> bool:
    """Whether a timed run may read any values for it. Integers that are not multiplied may be
    indices, which must keep theirs."""
    factors = (x.second.tensor for x in map(contraction_of, graph.stages) if x)
    return stage.is_weight and (stage.dtype.is_float or stage.name in factors)


def _short_weights(graph: ComputeGraph) -> set[str]:
    """Those that must not saturate."""
    products = filter(None, map(contraction_of, graph.stages))
    return {x.second.tensor for x in products if any(dot.needs_short_pairs for dot in x.dots)}


def _halved(words: np.ndarray) -> np.ndarray:
    return (words.view(np.int8) >> 1).view(words.dtype)


def _multipliers(graph: ComputeGraph) -> set[str]:
    """The tensors that scale the integer sums of its product."""
    found, product = set(), contraction_of(main := graph.main_stage)
    for stage in graph.stages if product and main.dtype.is_integer else ():
        for node in walk(stage.body) if stage.body else ():
            match node:
                case Operation("mul", (sums, Load(scale))) if any(
                    load.tensor == main.name for load in loads(sums)
                ) and not uses(sums, "nearest"):
                    found.add(scale)
    return found


def placed(values: np.ndarray) -> np.ndarray:
    array = allocate(values.nbytes).view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def _repeated(stage: Stage, values: np.ndarray) -> np.ndarray:
    """In place: a weight may be a good part of all memory."""
    flat = allocate(stage.nbytes).view(stage.dtype.storage)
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
            self.is_finite = bool(np.isfinite(self._numbers(self.expected)).all())
            if self.is_given or self.is_finite:
                break
        self.output = placed(self.expected)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.inputs) + 2 * self.output.nbytes

    def _numbers(self, output: np.ndarray) -> np.ndarray:
        return self._graph.output.dtype.from_storage(output)

    def _random(self, stage: Stage, lowest: float) -> np.ndarray:
        dtype, count = stage.dtype, min(stage.size, PERIOD)
        if dtype in (INT32, INT64, BOOL):  # these may be indices
            return np.asarray(self._generator.integers(0, 2, stage.shape), dtype)
        if dtype.is_integer:
            values = any_integers(dtype, [count], self._generator)
            return _halved(values) if stage.name in _short_weights(self._graph) else values
        values = self._generator.random(count, dtype.arithmetic.storage) * (1 - lowest) + lowest
        main = self._graph.main_stage
        if stage.is_weight and stage.name in main.producers:  # as in a trained network
            values /= np.float32((main.iterations / main.size) ** 0.5)
        elif stage.name in _multipliers(self._graph):  # or every byte would be 0 or 255
            values = (values + 3) / np.float32(_BYTE_PRODUCT * (main.iterations / main.size) ** 0.5)
        return dtype.to_storage(values)

    def error(self) -> float:
        """Of what is in `output`."""
        output, expected = self._numbers(self.output), self._numbers(self.expected)
        error = relative_error([output], [expected])
        if error > tolerance_of(self._graph) > 0:
            excused = np.abs(output.astype(np.float64) - expected) <= self._slack
            error = relative_error([np.where(excused, expected, output)], [expected])
        return error

    @cached_property
    def _slack(self) -> np.ndarray:
        """How far each output moves when the inputs are nudged by a few roundings' worth.

        Next to a threshold or a pole, a right kernel that adds in another order moves as far.
        """
        slack, dtypes = np.zeros(self.expected.shape), [each.dtype for each in self._graph.inputs]
        for _ in range(2):
            nudges = [
                self._generator.uniform(-1, 1, each.shape).astype(np.float32)
                for each in self.inputs
            ]
            for sign in (1, -1):
                nudged = [*map(_nudged, dtypes, self.inputs, (sign * each for each in nudges))]
                moved = self._numbers(evaluate(self._graph, nudged)).astype(np.float64)
                slack = np.fmax(slack, np.abs(moved - self._numbers(self.expected)))
        return slack * 1.01


def _nudged(dtype: DType, values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """By a tenth of the tolerance, or by one step of a type that would round that away."""
    if not dtype.is_float:
        return values
    numbers = dtype.from_storage(values)
    most = max(TOLERANCES[dtype].kernel / 10, 2.0 ** (1 - dtype.precision))
    return dtype.to_storage(numbers * (1 + shares.astype(numbers.dtype, copy=False) * most))


class Examples:
    """The most recently used ones, as working out an answer is slow."""

    def __init__(self) -> None:
        self._kept: dict[str, Example] = {}

    def drop_others(self, graph: ComputeGraph) -> None:
        self._kept = {digest: x for digest, x in self._kept.items() if digest == graph.digest}

    def of(self, graph: ComputeGraph, given: Inputs = None) -> Example:
        """Inputs that are given once stay, for as long as their example is kept."""
        kept, example = self._kept, self._kept.pop(graph.digest, None)
        needed = (
            example.nbytes if example else sum(graph.by_name[n].nbytes for n in graph.arguments)
        )
        room = _CACHE_BYTES - needed - sum(each.nbytes for each in kept.values())
        while kept and (room < 0 or len(kept) >= _CACHE_EXAMPLES):
            room += kept.pop(next(iter(kept))).nbytes
        if not example or (given is not None and not example.is_given):
            example = Example(graph, given)
        return kept.setdefault(graph.digest, example)
