"""Refuse a network whose outputs are not the reference's, and name the first node that differs."""

from collections.abc import Callable, Sequence

import numpy as np

from tenset.backend.executable import Executable
from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import Interpreter, interpret
from tenset.frontend.network import Network
from tenset.measure.check import Check, Comparison
from tenset.measure.jit import run_in_process
from tenset.measure.reference import relative_error


def check_import(check: Check, network: Network) -> Comparison:
    outputs = interpret(network, [*check.inputs.values()])
    return _checked(
        check, network, outputs, "the imported network", lambda _: _first_imported(check, network)
    )


def check_outputs(
    check: Check,
    network: Network,
    outputs: Sequence[np.ndarray],
    what: str,
    executable: Executable | None = None,
) -> Comparison:
    """`executable` gave them, and can run here."""

    def first_difference(tolerance: float) -> str:
        return _first_compiled(check, network, executable, tolerance) if executable else ""

    return _checked(check, network, outputs, what, first_difference)


def _checked(
    check: Check,
    network: Network,
    outputs: Sequence[np.ndarray],
    what: str,
    first_difference: Callable[[float], str],
) -> Comparison:
    comparison = check.compare(outputs, [port.name for port in network.outputs])
    if comparison.fails:
        node = first_difference(comparison.tolerance)
        advice = (
            "; if random inputs make this network unstable, give real ones with --example-input"
            if check.is_random
            else "; see if it magnifies rounding, or is a known difference in docs/onnx.md"
        )
        raise TensetError(
            f"{check.source.name}: {what} differs from {comparison.reference} by "
            f"{comparison.error:.2g} of the largest output, and {comparison.tolerance:g} is allowed"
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


def _first_compiled(
    check: Check, network: Network, executable: Executable, tolerance: float
) -> str:
    """The import has passed, so its own values tell which kernel is the first to stray."""
    inputs = [*check.inputs.values()]
    stages = [node.graph.output for node in network.nodes]
    likes = [(stage.shape, stage.dtype.storage.name) for stage in stages]
    results = run_in_process(executable).trace(inputs, likes)
    for (node, *_, expected), result in zip(Interpreter(network, inputs), results, strict=True):
        numbers = node.graph.output.dtype.from_storage
        if node.origins and relative_error([numbers(result)], [numbers(expected)]) > tolerance:
            *earlier, last = node.origins
            return last + f", or {', '.join(earlier)} in the same kernel" * bool(earlier)
    return ""
