"""The exact reference follows our import of a quantized file, so that flips cannot spread.

The file is imported again, with the values around each rounding as further outputs. Wherever the
reference comes to one of those, it checks ours against its own, and goes on from ours.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto

from tenset.frontend.exact import (
    hides_rounding,
    rounds,
    shows_rounding,
    without_quantized_functions,
)
from tenset.frontend.exact.arithmetic import STEPS, Shift, no_shift
from tenset.frontend.interpret import interpret
from tenset.frontend.network import Network
from tenset.frontend.node_by_node import NodeByNode
from tenset.frontend.nodes import label_of, names_read, needed_nodes
from tenset.frontend.source import ModelSource
from tenset.frontend.taken_path import taken_path
from tenset.frontend.value_types import types_behind
from tenset.measure.flips import are_flips, shifts
from tenset.measure.reference import relative_error
from tenset.measure.single_nodes import are_drawn_alike, draws, imported_like, is_random
from tenset.measure.tolerance import tolerance_for

_TIE_SHARE = 0.1  # of the usual tolerance: how far from a tie a rounding may flip


@dataclass
class Followed:
    """One run. It ends at the first node that is wrong."""

    wrong: str = ""  # that node
    error: float = 0.0  # its own, or else the largest of any value that was not rounded
    expected: list[np.ndarray] = field(default_factory=list)  # the reference's outputs
    flips: int = 0  # of the integers that nodes show
    roundings: int = 0
    has_gaps: bool = False  # some rounding could not be an output, so its flips have spread
    is_dense: bool = False  # every value was followed


class Follower:
    """For one network. It keeps its second import, which serves all sizes on one path."""

    def __init__(self, source: ModelSource, network: Network) -> None:
        self._source, self.network = source, network
        self._imports: dict[tuple, Network] = {}
        self._last: tuple[list[np.ndarray], Followed] | None = None
        self._needs_dense = False
        self.noise = 0.0  # the most that right outputs were from ONNX Runtime's, on average

    def follow(self, feed: Mapping[str, np.ndarray], has_draws: bool) -> Followed:
        """Raises NoReference, or TensetError.

        Where floats are random, or their own rounding grows between two quantizations, it follows
        every value. That also finds the node to blame.
        """
        inputs = [feed[port.name] for port in self.network.inputs]
        if self._last and [*map(id, self._last[0])] == [*map(id, inputs)]:
            return self._last[1]
        model, path = taken_path(without_quantized_functions(self._source.load()), feed, rounds)
        for is_dense in (True,) if has_draws or self._needs_dense else (False, True):
            found = _Run(model, self._values(model, path, is_dense, feed)).through(feed)
            if not found.wrong:
                self._needs_dense = found.is_dense = is_dense
                break
        self._last = inputs, found
        return found

    def _values(
        self, model: onnx.ModelProto, path: tuple, is_dense: bool, feed: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        if (key := (path, is_dense)) not in self._imports:
            if self._source.is_large or len(self._imports) > 1:
                self._imports.clear()  # each has a copy of the weights
            kept = {*_kept(model, feed, is_dense)}
            self._imports[key] = imported_like(self.network, model, self._source.name, kept)
        network = self._imports[key]
        outputs = interpret(network, [feed[port.name] for port in network.inputs])
        return {port.name: x for port, x in zip(network.outputs, outputs, strict=True)}


def _kept(model: onnx.ModelProto, inputs: Collection[str], is_dense: bool) -> Iterator[str]:
    """Never what a QuantizeLinear reads, or the product before it would be held less tightly."""
    graph, varying = model.graph, set(inputs)
    nodes, readers = needed_nodes(graph.node, [value.name for value in graph.output])
    for node in nodes:
        read = varying.intersection(names_read(node))
        if read or is_random(node):
            varying.update(node.output)
        if hides_rounding(node):
            yield from read
        if rounds(node) or is_random(node):
            yield from node.output
        elif is_dense and read and node.op_type != "DequantizeLinear":
            for name in node.output:
                if all(reader.op_type != "QuantizeLinear" for reader in readers[name]):
                    yield name


class _Run:
    def __init__(self, model: onnx.ModelProto, ours: dict[str, np.ndarray]) -> None:
        self._reference, self._types = NodeByNode(model), types_behind(model)
        self._outputs = [value.name for value in model.graph.output]
        self._ours, self._found = ours, Followed()

    def through(self, feed: Mapping[str, np.ndarray]) -> Followed:
        found, expected = self._found, {}
        for node, known in self._reference.steps(feed):
            if rounds(node) and not all(x in self._ours for x in node.output if x):
                found.has_gaps = True
            # A step with no node has brought inputs, constants or a branch's results.
            names = [name for name in node.output or known if name in self._ours]
            theirs = {x: self._reference.declared(x, known[x]) for x in names}
            ours = {x: _typed(self._ours.pop(x), theirs[x]) for x in names}
            errors = {x: relative_error([ours[x]], [theirs[x]]) for x in names}
            if shows_rounding(node) and names:
                found.roundings += theirs[names[0]].size
            off = [x for x in names if errors[x] > self._tolerance(x, theirs[x], node)]
            if off and not self._is_excused(node, known, {x: ours[x] for x in off}, theirs):
                found.wrong = label_of(node) if node.op_type else repr(off[0])
                found.error = max(errors[x] for x in off)
                return found
            for name in names:
                found.error = max(found.error, 0 if name in off else errors[name])
                if name in self._outputs:
                    expected[name] = (ours if name in off else theirs)[name]
                known[name] = ours[name].astype(known[name].dtype, copy=False)
        found.expected = [expected[name] for name in self._outputs]
        return found

    def _tolerance(self, name: str, value: np.ndarray, node: NodeProto | None = None) -> float:
        if node and shows_rounding(node) and value.dtype.kind in "iu":
            return 0
        return tolerance_for({value.dtype.name, *self._types.get(name, ())}).network

    def _is_excused(
        self,
        node: NodeProto,
        known: Mapping[str, Any],
        ours: Mapping[str, np.ndarray],
        theirs: Mapping[str, np.ndarray],
    ) -> bool:
        """`ours` has the results that are not the reference's."""

        def again(shift: Shift) -> Sequence[np.ndarray]:
            self._reference.runner.shift = shift
            results = self._reference.results(node, known)
            self._reference.runner.shift = no_shift
            return [self._reference.declared(name, results[name]) for name in ours]

        actual, plain = [*ours.values()], [theirs[name] for name in ours]
        if is_random(node):
            return not draws(node) or all(map(are_drawn_alike, actual, plain))
        if hides_rounding(node):
            return are_flips(actual, plain, map(again, shifts()))
        if not shows_rounding(node) or any(
            a.shape != b.shape or a.dtype.kind == "f" for a, b in zip(actual, plain, strict=True)
        ):
            return False
        steps = _TIE_SHARE * self._tolerance(node.output[0], plain[0]) * STEPS
        self._found.flips += int(np.count_nonzero(actual[0] != plain[0]))
        bounds = zip(again(lambda _: -steps), actual, again(lambda _: steps), strict=True)
        return all(((low <= x) & (x <= high)).all() for low, x, high in bounds)


def _typed(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """A bfloat16 comes as its bits."""
    return ours.view(theirs.dtype) if theirs.dtype.name == "bfloat16" else ours
