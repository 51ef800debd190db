"""Hold each call of a compiled network's kernels to NumPy, on that network's own activations."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tenset.backend.executable import Executable
from tenset.frontend.interpret import Interpreter, Refused, Visit
from tenset.frontend.network import Network
from tenset.measure.example import tolerance_of
from tenset.measure.flips import SHIFT_STEPS, are_flips, shifted
from tenset.measure.jit import run_in_process
from tenset.measure.reference import relative_error
from tenset.measure.rounding import is_explained, is_own, nudged
from tenset.measure.tolerance import tolerance_for
from tenset.program.dtype import DType
from tenset.program.evaluate import evaluate
from tenset.program.graph import uses
from tenset.runtime.heap import view_of
from tenset.runtime.library import Library

_BYTE = np.dtype(np.uint8)
_SLACK = 5  # real activations cancel more than the random ones for which a tolerance is set


class Stray(NamedTuple):
    error: float
    node: str  # empty if no kernel is to blame


class _Follower:
    """An interpreter that goes on from each result that it is shown."""

    def __init__(self, network: Network, inputs: Sequence[np.ndarray], may_flip: bool) -> None:
        self._network, self._run = network, Interpreter(network, inputs)
        self._visits, self._may_flip = iter(self._run), may_flip
        self.stray: Stray | None = None

    def __call__(self, result: np.ndarray) -> None:
        """Takes the bytes of the next call's result."""
        if self.stray:
            return
        try:
            visit = next(self._visits, None)
        except Refused:
            visit = None
        if visit is None or visit.result.nbytes != result.nbytes:
            self.stray = Stray(math.inf, "")
            return
        result = result.view(visit.result.dtype).reshape(visit.result.shape)
        rounds = self._may_flip and any(
            uses(x.body, "nearest") for x in visit.graph.stages if x.body
        )
        if error := (_error_beyond_flips if rounds else _error_of)(visit, result):
            *earlier, last = visit.node.origins or [""]
            self.stray = Stray(
                error, last + f", or {', '.join(earlier)} in the same kernel" * bool(earlier)
            )
        elif is_own(visit):
            visit.result[...] = result

    def finish(self, outputs: Sequence[np.ndarray]) -> Stray | None:
        if self.stray:
            return self.stray
        if next(self._visits, None):
            return Stray(math.inf, "")
        for port, ours, theirs in zip(
            self._network.outputs, outputs, self._run.outputs, strict=True
        ):
            numbers = DType(port.dtype).from_storage
            error = relative_error([numbers(ours)], [numbers(theirs)])
            if error > tolerance_for([port.dtype]).network:  # a native algorithm's, or a copy's
                return Stray(error, "")
        return None


def first_wrong_kernel(
    network: Network,
    inputs: Sequence[np.ndarray],
    compiled: Executable | Library,
    may_flip: bool = False,
) -> Stray | None:
    """An open network comes as a library, and a fixed one as an executable."""
    follower = _Follower(network, inputs, may_flip)
    if isinstance(compiled, Library):
        outputs = compiled._trace(inputs, lambda at, count: follower(view_of(at, (count,), _BYTE)))
        return follower.finish(outputs)
    likes = [((node.graph.output.nbytes,), "uint8") for node in network.nodes]
    for result in run_in_process(compiled).trace(inputs, likes):
        follower(result)
    return follower.stray


def _error_beyond_flips(visit: Visit, result: np.ndarray) -> float:
    """For a kernel that quantizes. Integers that are off by 1 are excused only as flips."""
    numbers = visit.graph.output.dtype.from_storage
    actual, expected = ([numbers(each).astype(float)] for each in (result, visit.result))
    if (error := relative_error(actual, expected)) <= _SLACK * tolerance_of(visit.graph):
        return 0

    def runs() -> Iterator[list[np.ndarray]]:
        """A dynamic scale, or a float that the kernel rounds nothing of, moves only by nudges."""
        for is_nudged, sign in itertools.product((False, True), (1, -1)):
            generator = np.random.default_rng(0)
            inputs = [nudged(x, sign, generator) if is_nudged else x for x in visit.inputs]
            yield [numbers(evaluate(shifted(visit.graph, sign * SHIFT_STEPS), inputs))]

    return 0 if are_flips(actual, expected, runs()) else error


def _error_of(visit: Visit, result: np.ndarray) -> float:
    """0 if it is small, or if rounding explains it, as it does next to a threshold or a pole."""
    numbers = visit.graph.output.dtype.from_storage
    expected = [numbers(visit.result)]
    if (error := relative_error([numbers(result)], expected)) <= _SLACK * tolerance_of(visit.graph):
        return 0
    for sign in (1, -1):
        generator = np.random.default_rng(0)
        moved = evaluate(visit.graph, [nudged(each, sign, generator) for each in visit.inputs])
        if is_explained(error, relative_error([numbers(moved)], expected)):
            return 0
    return error
