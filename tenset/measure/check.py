"""Hold a network's outputs to a reference's, and say what was compared with what."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from tenset.errors import TensetError
from tenset.frontend.exact import rounds, shows_rounding, without_quantized_functions
from tenset.frontend.node_by_node import NodeByNode, NoReference
from tenset.frontend.nodes import has_quantized_nodes, initializers_of, label_of
from tenset.frontend.source import ModelSource
from tenset.frontend.value_types import results_of, types_behind
from tenset.measure.following import Follower
from tenset.measure.reference import (
    TOLERANCE,
    CannotLoad,
    ExampleInput,
    Reference,
    example_inputs,
    given_inputs,
    open_reference,
    relative_error,
)
from tenset.measure.single_nodes import Verdict
from tenset.measure.tolerance import tolerance_for
from tenset.program.dtype import DType
from tenset.runtime.ports import Port
from tenset.system.memory import trim_heap

ONNX_RUNTIME, EXACT = "ONNX Runtime", "exact arithmetic"
# ONNX Runtime's Sigmoid is off by about 1e-7 however small it is, so an error counts against this.
_LEAST_SIGMOID = 5e-4
_BLANK = "has only NaN or infinity"


class Comparison(NamedTuple):
    error: float | None  # as `relative_error` has it; None if there was nothing to compare
    reference: str
    unchecked: list[str]  # the outputs in which the reference has no finite number
    tolerance: float  # that the error is held to
    excuse: str = ""  # for a user, what was compared in place of the outputs, and why
    cause: str = _BLANK  # of the reference, in those that are unchecked
    caveat: str = ""  # for a user, that these inputs were checked less closely than the others

    @property
    def fails(self) -> bool:
        return (self.error or 0) > self.tolerance

    @property
    def closeness(self) -> str:
        return f"within {self.error or 0:.1e} of {self.reference}"

    @property
    def gap(self) -> str:
        """For a user, what was not compared."""
        subject = "Nothing was compared" if self.error is None else "Not all was compared"
        advice = "; give other inputs with --example-input" * (self.cause == _BLANK)
        names = ", ".join(map(repr, self.unchecked))
        return f"{subject}: the reference {self.cause} in {names}{advice}" * bool(self.unchecked)


def worst_of(comparisons: Sequence[Comparison]) -> Comparison:
    """An output is unchecked only if it is so in all."""
    worst = max(comparisons, key=lambda each: -1 if each.error is None else each.error)
    unchecked = [x for x in worst.unchecked if all(x in each.unchecked for each in comparisons)]
    excused = next((each for each in (worst, *comparisons) if each.excuse), worst)
    excuses = filter(None, dict.fromkeys([excused.excuse, *(x.caveat for x in comparisons)]))
    return worst._replace(
        unchecked=unchecked, excuse=". ".join(excuses), reference=excused.reference
    )


class Check:
    """ONNX Runtime is the reference, unless it cannot run the model or its own answer is off."""

    def __init__(
        self,
        source: ModelSource,
        threads: int,
        note: Callable[[str], None],
        input_values: Mapping[str, np.ndarray] = MappingProxyType({}),
    ) -> None:
        self._input_values = input_values  # which the reference takes, and a library does not
        self.source, self._threads, self._note = source, threads, note
        self._peer: Reference | None = None
        self._has_noted = False  # that ONNX Runtime is off, which it may be at each size
        self._has_peer, self._is_careful, self._reference = True, False, ONNX_RUNTIME
        self.inputs: dict[str, np.ndarray] = {}
        self.expected: list[np.ndarray] = []
        self.is_random = False  # whether the inputs are
        self.peer_seconds = 0.0  # of one cold run
        self.nodes: Verdict | None = None  # once they have been checked one by one
        self.drift = 0.0  # the most that a few roundings have moved the outputs
        self.follower: Follower | None = None  # once a quantized network has needed one
        self.is_hurried = False  # while sizes are checked for which no time is left

    def peer(self) -> Reference | None:
        """ONNX Runtime with all its optimizations, which speed is compared with."""
        if self._has_peer and not self._peer:
            try:
                self._peer = self.source.open(
                    lambda model: open_reference(model, self._threads, self.source.name)
                )
            except CannotLoad as error:
                self._do_without_peer(error)
            trim_heap()
        return self._peer

    def port_names(self) -> tuple[list[str], list[str]]:
        """Of the inputs, and of the outputs."""
        if peer := self.peer():
            return [x for x in peer.input_names if x not in self._input_values], peer.output_names
        graph = self.source.load().graph
        weights = {*initializers_of(graph), *self._input_values}
        inputs = [value.name for value in graph.input if value.name not in weights]
        return inputs, [value.name for value in graph.output]

    def close_peer(self) -> None:
        """It holds a copy of the weights."""
        self._peer = None
        trim_heap()

    def _do_without_peer(self, error: TensetError) -> None:
        self._peer, self._has_peer = None, False
        self._note(
            f"{error}. So its speed is not compared, and the outputs are checked node by node"
            + "; if the random inputs are the cause, give --example-input" * self.is_random
        )

    def use_example(
        self, ports: Sequence[Port], given: ExampleInput, seed: int, limits: Mapping[str, int]
    ) -> None:
        """Random inputs have both signs, unless an output then has no number to compare."""
        names, self.is_random = [port.name for port in ports], given is None
        arrays = (
            example_inputs(ports, None, seed, limits)
            if given is None
            else given_inputs(ports, given, self._input_values)
        )
        self.use(dict(zip(names, arrays, strict=True)))
        if given is None and (blank := sum(map(_is_blank, self.expected))):
            before = self.inputs, self.expected
            self.use({port.name: _positive(port, self.inputs[port.name]) for port in ports})
            if sum(map(_is_blank, self.expected)) < blank:
                self._note("Random inputs of both signs give only NaN, so they are from 0 to 1")
            else:
                self.inputs, self.expected = before

    @property
    def feed(self) -> dict[str, np.ndarray]:
        """What the reference takes."""
        return {**self.inputs, **self._input_values}

    def takes(self, inputs: Mapping[str, np.ndarray]) -> bool:
        """Whether the reference runs on them, and gives some number."""
        try:
            self.use(dict(inputs), insists=False)
        except TensetError:
            return False
        return not all(map(_is_blank, self.expected))

    def use(self, inputs: dict[str, np.ndarray], insists: bool = True) -> None:
        """If it `insists`, inputs that ONNX Runtime refuses go to the other reference."""
        if self.expected and [*map(id, inputs.values())] == [*map(id, self.inputs.values())]:
            return
        self.inputs, self.expected, refusal = inputs, [], None
        if peer := self.peer():
            try:
                start = time.perf_counter()
                self.expected = peer(self.feed)
                self.peer_seconds = time.perf_counter() - start
                self._reference, self._is_careful = ONNX_RUNTIME, False
                return
            except TensetError as error:
                if not insists:
                    raise
                refusal = error
        try:
            self.expected, self._reference = self._careful()
        except NoReference as error:
            raise refusal or TensetError(
                f"{self.source.name}: neither ONNX Runtime nor onnx.reference runs it ({error}), "
                "so nothing can check it; check its inputs, or upgrade onnxruntime"
            ) from None
        if refusal:
            self._do_without_peer(refusal)
        self._is_careful = True

    def _note_once(self, text: str) -> None:
        if not self._has_noted:
            self._note(text)
        self._has_noted = True

    def _careful(self) -> tuple[list[np.ndarray], str]:
        reference = NodeByNode(model := self.source.load())
        outputs, name = reference(self.feed), f"{ONNX_RUNTIME} node by node"
        name += f", with {EXACT} for quantized nodes" * has_quantized_nodes(model)
        if others := sorted(reference.runner.left_to_onnx):
            name += f", with onnx.reference for {', '.join(others)}"
        return outputs, name

    def compare(
        self, outputs: Sequence[np.ndarray], names: Sequence[str], ignored: Collection[str] = ()
    ) -> Comparison:
        """A file that may flip gets no second reference here, as it has a rule of its own."""
        found = self.comparison(outputs, self.expected, names, ignored, self._reference)
        error = found.error or 0
        if found.fails and error > self.drift and not (self._is_careful or self.may_flip):
            with suppress(NoReference):
                expected, reference = self._careful()
                second = self.comparison(outputs, expected, names, ignored, reference)
                if not second.fails:
                    self._note_once(
                        f"{ONNX_RUNTIME}'s own outputs are off by {error:.2g} of the largest, as "
                        f"docs/onnx.md says that they can be. The reference is now {reference}"
                    )
                    self.expected, self._reference = expected, reference
                    found, self._is_careful = second, True
        return found

    def comparison(
        self,
        outputs: Sequence[np.ndarray],
        expected: Sequence[np.ndarray],
        names: Sequence[str],
        ignored: Collection[str],
        reference: str,
    ) -> Comparison:
        error, tolerance = self.judge(outputs, expected, names, ignored)
        blank = [name for name, each in zip(names, expected, strict=False) if _is_blank(each)]
        is_empty = len(blank) == len(names) and error <= tolerance
        return Comparison(None if is_empty else error, reference, blank, tolerance)

    def judge(
        self,
        actual: Sequence[np.ndarray],
        expected: Sequence[np.ndarray],
        names: Sequence[str],
        ignored: Collection[str] = (),
    ) -> tuple[float, float]:
        """The largest error that is too large, or else the largest; and its value's tolerance."""
        verdicts = []
        for ours, theirs, name in zip(actual, expected, names, strict=True):
            if name in ignored:
                continue
            error, types = relative_error([ours], [theirs]), {theirs.dtype.name}
            if error > tolerance_for(types).network:  # only then is the file read again
                types |= self._types_behind.get(name, set())
                if math.isfinite(error) and name in self._sigmoids:
                    largest = float(np.nanmax(theirs))
                    error *= (largest or 1) / max(largest, _LEAST_SIGMOID)
                elif name in self._quantized_values:
                    error = relative_error([ours.astype(float)], [theirs.astype(float)])
            tolerance = tolerance_for(types).network
            verdicts.append((error > tolerance, error, tolerance))
        return max(verdicts, default=(False, 0.0, TOLERANCE))[1:]

    @cached_property
    def may_flip(self) -> bool:
        """Whether the file rounds to quantized integers."""
        return any(map(rounds, without_quantized_functions(self.source.load()).graph.node))

    @cached_property
    def _sigmoids(self) -> set[str]:
        return results_of(self.source.load(), lambda node: node.op_type == "Sigmoid")

    @cached_property
    def _quantized_values(self) -> set[str]:
        """Unlike pixels, they may not be off by 1 here and there: a wrong scale does no more."""
        return results_of(self.source.load(), shows_rounding)

    @cached_property
    def _types_behind(self) -> dict[str, set[str]]:
        return types_behind(self.source.load())

    def first_difference(self, values: Mapping[str, np.ndarray]) -> str:
        """The first node whose result is not the one in `values`; empty if none is found."""
        reference = NodeByNode(self.source.load())
        with suppress(NoReference):
            for node, known in reference.steps(self.feed):
                names = [x for x in node.output if x in values and x in known]
                expected = [reference.declared(name, known[name]) for name in names]
                error, tolerance = self.judge([values[name] for name in names], expected, names)
                if error > tolerance:
                    return label_of(node)
        return ""


def _is_blank(output: np.ndarray) -> bool:
    return bool(output.size) and not np.isfinite(output).any()


def _positive(port: Port, values: np.ndarray) -> np.ndarray:
    dtype = DType(port.dtype)
    return dtype.to_storage(np.tanh(abs(dtype.from_storage(values)))) if dtype.is_float else values
