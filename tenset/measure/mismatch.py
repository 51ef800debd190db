"""Refuse a network whose outputs are not the reference's, and name the first node that differs."""

from collections.abc import Callable, Sequence

import numpy as np

from tenset.backend.executable import Executable
from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret, interpreted_nodes
from tenset.frontend.network import Network
from tenset.measure.check import Check, Comparison
from tenset.measure.jit import run_in_process
from tenset.measure.reference import TOLERANCE, relative_error


def check_import(check: Check, network: Network) -> Comparison:
    outputs = interpret(network, [*check.inputs.values()])
    return _checked(
        check, network, outputs, "the imported network", lambda: _first_imported(check, network)
    )


def check_outputs(
    check: Check,
    network: Network,
    outputs: Sequence[np.ndarray],
    what: str,
    executable: Executable | None = None,
) -> Comparison:
    """`executable` gave them, and can run here."""

    def first_difference() -> str:
        return _first_compiled(check, network, executable) if executable else ""

    return _checked(check, network, outputs, what, first_difference)


def _checked(
    check: Check,
    network: Network,
    outputs: Sequence[np.ndarray],
    what: str,
    first_difference: Callable[[], str],
) -> Comparison:
    comparison = check.compare(outputs, [port.name for port in network.outputs])
    if comparison.fails:
        node = first_difference()
        advice = (
            "; if random inputs make this network unstable, give real ones with --example-input"
            if check.is_random
            else "; see if it magnifies rounding, or is a known difference in docs/onnx.md"
        )
        raise TensetError(
            f"{check.source.name}: {what} differs from {comparison.reference} by "
            f"{comparison.error:.2g} of the largest output, and {TOLERANCE} is allowed"
            + f"; the first node that differs is {node}" * bool(node)
            + advice
        )
    return comparison


def _first_imported(check: Check, network: Network) -> str:
    shapes = {port.name: port.shape for port in network.inputs}
    whole = import_network(check.source.load(), check.source.name, shapes, keeps_all=True)
    names, values = (
        (port.name for port in whole.outputs),
        interpret(whole, [*check.inputs.values()]),
    )
    return check.first_difference(dict(zip(names, values, strict=True)))


def _first_compiled(check: Check, network: Network, executable: Executable) -> str:
    """The import has passed, so its own values tell which kernel is the first to stray."""
    inputs = [*check.inputs.values()]
    likes = [(node.graph.output.shape, node.graph.output.dtype) for node in network.nodes]
    results = run_in_process(executable).trace(inputs, likes)
    for (node, _, expected), result in zip(
        interpreted_nodes(network, inputs), results, strict=True
    ):
        if node.origins and relative_error([result], [expected]) > TOLERANCE:
            *earlier, last = node.origins
            return last + f", or {', '.join(earlier)} in the same kernel" * bool(earlier)
    return ""
