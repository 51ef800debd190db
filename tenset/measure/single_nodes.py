"""Import and interpret each ONNX node alone, on the reference's activations.

Rounding then has no room to grow, and a random node's values do not reach the next one.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.frontend.network import Network
from tenset.frontend.node_by_node import NodeByNode, NoReference
from tenset.frontend.nodes import label_of, names_read, nodes_in
from tenset.frontend.value_types import types_behind
from tenset.measure.reference import relative_error
from tenset.measure.rounding import drift_of, is_explained, random_outputs
from tenset.measure.tolerance import tolerance_for
from tenset.program.size import symbols_of

_SHAPE_ELEMENTS = 16  # integers up to this many, that no input's values reach, are shape arithmetic
_LEAST_DRAWS = 100  # for moments to say anything
_DEVIATIONS = 7


class Verdict(NamedTuple):
    wrong: str  # the first node that differs; empty if none does
    error: float  # that one's, or else the largest
    checked: int
    unchecked: int  # that cannot run alone, such as those on sequences


def check_nodes(model: onnx.ModelProto, feed: Mapping[str, np.ndarray]) -> Verdict:
    """Raises NoReference."""
    reference, varying = NodeByNode(model), set(feed)
    worst, checked, unchecked = 0.0, 0, 0
    for node, known in reference.steps(feed):
        read = {x: reference.declared(x, known[x]) for x in names_read(node) if x in known}
        results = {x: reference.declared(x, known[x]) for x in node.output if x}
        if node.op_type in ("", "Constant", "Shape", "Size"):
            continue
        if not varying.isdisjoint(read) or draws(node):
            varying.update(results)
        elif all(map(_is_shape, [*read.values(), *results.values()])):
            continue
        if not (alone := _alone(model, node, read, varying, results)):
            unchecked += 1
            continue
        error, is_wrong = _compared(*alone, read, [*results.values()])
        if is_wrong:
            return Verdict(label_of(node), error, checked, unchecked)
        worst, checked = max(worst, error), checked + 1
    return Verdict("", worst, checked, unchecked)


def imported_like(
    network: Network, model: onnx.ModelProto, source: str, kept: bool | Collection[str]
) -> Network:
    """As `network` was, but with inner values as outputs too."""
    shapes = {
        port.name: [
            range(symbol.low, symbol.high + 1) if (symbol := next(iter(symbols_of(x)), None)) else x
            for x in port.shape
        ]
        for port in network.inputs
    }
    fixed = {name: value.item() for name, value in network.input_values.items()}
    forms = network.is_fixed, network.dots, network.joins, network.merges_siblings
    return import_network(model, source, shapes, None, fixed, kept, *forms)


def draws(node: NodeProto) -> bool:
    return node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")


def is_random(node: NodeProto) -> bool:
    return any(draws(x) or (x.op_type == "Dropout" and any(x.input[2:])) for x in nodes_in(node))


def _is_shape(value: Any) -> bool:
    return (
        isinstance(value, np.ndarray) and value.dtype.kind in "bi" and value.size <= _SHAPE_ELEMENTS
    )


def _alone(
    model: onnx.ModelProto,
    node: NodeProto,
    read: Mapping[str, Any],
    varying: set[str],
    results: Mapping[str, Any],
) -> tuple[onnx.ModelProto, Network] | None:
    """What does not vary is a constant, as in the whole network. If need be, so is all else."""
    if not all(isinstance(each, np.ndarray) for each in (*read.values(), *results.values())):
        return None
    names = [name for name in read if name in varying]
    for inputs in (names, names[:1]):
        graph = helper.make_graph(
            [node],
            "node",
            [*_declared(inputs, read)],
            [onnx.ValueInfoProto(name=name) for name in results],
            [numpy_helper.from_array(x, name) for name, x in read.items() if name not in inputs],
        )
        alone = helper.make_model(
            graph, opset_imports=model.opset_import, functions=model.functions
        )
        with suppress(TensetError):
            return alone, import_network(alone, "node")
    return None


def _declared(names: Iterable[str], arrays: Mapping[str, Any]) -> Iterator[onnx.ValueInfoProto]:
    for name in names:
        code = helper.np_dtype_to_tensor_dtype(arrays[name].dtype)
        yield helper.make_tensor_value_info(name, code, arrays[name].shape)


def _compared(
    alone: onnx.ModelProto,
    network: Network,
    read: Mapping[str, np.ndarray],
    expected: Sequence[np.ndarray],
) -> tuple[float, bool]:
    """The error, and whether it is too large."""
    inputs = [read[port.name].view(port.storage) for port in network.inputs]
    try:
        outputs = interpret(network, inputs)
    except TensetError:
        return np.inf, True
    if random_outputs(network):
        node = alone.graph.node[0]
        pairs = zip(outputs, expected, strict=True)
        return 0.0, draws(node) and not all(are_drawn_alike(*pair) for pair in pairs)
    types = {each.dtype.name for each in (*read.values(), *expected)}
    if (error := relative_error(outputs, expected)) <= tolerance_for(types).network:
        return error, False
    with suppress(NoReference):  # its halves were rounded for us, and not yet for the reference
        again = NodeByNode(alone)({port.name: read[port.name] for port in network.inputs})
        error = min(error, relative_error(outputs, again))
    if error <= tolerance_for(types.union(*types_behind(alone).values())).network:
        return error, False
    # Rounding may grow inside a loop or a function too. One kernel has no such excuse.
    if len(network.nodes) > 1 and is_explained(error, drift_of(network, inputs, error)):
        return 0.0, False
    return error, True


def are_drawn_alike(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """In shape, mean and variance."""
    if ours.shape != theirs.shape or ours.size < _LEAST_DRAWS:
        return ours.shape == theirs.shape
    sides = [each.view(theirs.dtype).astype(float) for each in (ours, theirs)]
    center = np.mean(sides)
    for a, b in (sides, [(each - center) ** 2 for each in sides]):
        if not abs(a.mean() - b.mean()) <= _DEVIATIONS * ((a.var() + b.var()) / a.size) ** 0.5:
            return False
    return True
