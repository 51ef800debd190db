"""Refuse a network whose outputs are not the reference's, and name the first node that differs.

Outputs that are random, or in which rounding has grown, get a second chance in three steps: each
node alone is the reference's (`single_nodes`), each compiled kernel is NumPy's (`lockstep`), and a
few roundings do move the outputs that far (`rounding`). Quantized files have another rule
(`quantized`).
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

import numpy as np

from tenset.backend.executable import Executable
from tenset.errors import TensetError
from tenset.frontend.fingerprint import constants_digest
from tenset.frontend.importer import import_network
from tenset.frontend.interpret import Refused, interpret
from tenset.frontend.network import Network
from tenset.frontend.node_by_node import NoReference
from tenset.measure.check import ONNX_RUNTIME, Check, Comparison
from tenset.measure.lockstep import first_wrong_kernel
from tenset.measure.quantized import Wrong, check_quantized, within_flips
from tenset.measure.rounding import drift_of, is_explained, random_outputs
from tenset.measure.samples import describe
from tenset.measure.single_nodes import check_nodes, imported_like, is_random
from tenset.program.size import symbols_of
from tenset.runtime.library import Library
from tenset.runtime.manifest import Manifest

_RANDOM = "has random numbers"
_IMPORT = "the imported network"
_KNOWN = "; see if it is a known difference in docs/onnx.md"


def check_import(check: Check, network: Network) -> Comparison:
    try:
        outputs = interpret(network, [*check.inputs.values()])
    except Refused as refusal:
        raise TensetError(
            f"{check.source.name}: {refusal}; give other inputs with --example-input"
        ) from None
    check.nodes = None  # these inputs take another path than any before
    return check_outputs(check, network, outputs, _IMPORT)


def check_outputs(
    check: Check,
    network: Network,
    outputs: Sequence[np.ndarray],
    what: str,
    compiled: Executable | Library | None = None,
) -> Comparison:
    """`compiled` gave them, and can run here."""
    inputs, random = [*check.inputs.values()], random_outputs(network)
    comparison = check.compare(outputs, [port.name for port in network.outputs], random)
    if not (comparison.fails or random):
        return comparison

    def at() -> str:
        return f" at {describe(network, inputs)}" * network.has_open_inputs

    def refuse(error: float, node: str) -> NoReturn:
        advice = (
            "; if random inputs make this network unstable, give real ones with --example-input"
            if check.is_random and not node
            else _KNOWN
        )
        raise TensetError(
            f"{check.source.name}: {what}{at()} differs from {comparison.reference} by "
            f"{comparison.error if comparison.fails else error:.2g} of the largest output, and "
            f"{comparison.tolerance:g} is allowed"
            + f"; the first node that differs is {node}" * bool(node)
            + advice
        )

    if check.may_flip:
        with suppress(NoReference):
            found = check_quantized(check, network, outputs, compiled, comparison)
            return refuse(*found) if isinstance(found, Wrong) else found
    if compiled and (stray := first_wrong_kernel(network, inputs, compiled, check.may_flip)):
        refuse(*stray)
    if not _have_like_shapes(network, outputs, check.expected):
        ours, theirs = ([list(x.shape) for x in each] for each in (outputs, check.expected))
        raise TensetError(
            f"{check.source.name}: {what}{at()} gives outputs of shapes {ours}, and "
            f"{comparison.reference} gives {theirs}{_KNOWN}"
        )
    is_rounding = comparison.fails and _is_rounding(check, network, comparison.error or 0)
    is_wrong = comparison.fails and not is_rounding
    if is_wrong or not check.nodes:
        try:
            check.nodes = check_nodes(check.source.load(), check.feed)
        except NoReference:
            if comparison.fails:
                refuse(math.inf, "")
            unchecked = [*comparison.unchecked, *sorted(random)]
            return comparison._replace(unchecked=unchecked, cause=_RANDOM)
    if check.nodes.wrong or is_wrong:
        refuse(check.nodes.error, check.nodes.wrong or _first_imported(check, network))
    why = "Rounding grows through the network" if is_rounding else "The outputs are random"
    skipped = f"; {check.nodes.unchecked} cannot run alone, and were left out"
    return comparison._replace(
        error=max(check.nodes.error, 0 if is_rounding else comparison.error or 0),
        reference=f"{ONNX_RUNTIME} node by node",
        tolerance=math.inf,
        excuse=f"{why}, so {check.nodes.checked} nodes were checked one by one, each on the "
        "reference's activations" + skipped * bool(check.nodes.unchecked),
    )


def without_incomparable(
    check: Check, outputs: Sequence[np.ndarray], input_values: Mapping[str, float]
) -> Comparison | None:
    """For a library alone, whose network is imported only to learn why the outputs may differ."""
    shapes = {name: array.shape for name, array in check.inputs.items()}
    with suppress(TensetError):
        network = import_network(check.source.load(), check.source.name, shapes, None, input_values)
        names, random = [port.name for port in network.outputs], random_outputs(network)
        if not _have_like_shapes(network, outputs, check.expected):
            return None
        if not (found := check.compare(outputs, names, random)).fails:
            error = None if len(random) == len(names) else found.error
            return found._replace(error=error, unchecked=sorted(random), cause=_RANDOM)
        if _is_rounding(check, network, found.error or 0):
            return found._replace(error=None, unchecked=names, cause="magnifies rounding")
    return None


def quantized_library(
    check: Check, outputs: Sequence[np.ndarray], library: Manifest
) -> Comparison | None:
    """For a library alone. Flips excuse a difference only if it was made from these constants."""
    names, model = [port.name for port in library.outputs], check.source.load()
    if library.constants_digest != constants_digest(model):
        return None
    random: set[str] = set()
    if any(is_random(node) for node in model.graph.node):
        shapes = {name: array.shape for name, array in check.inputs.items()}
        network = import_network(model, check.source.name, shapes, None, library.input_values)
        random = random_outputs(network)
    with suppress(NoReference):
        return within_flips(check, outputs, names, random)
    return None


def _have_like_shapes(
    network: Network, outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]
) -> bool:
    """But for the sizes that depend on data."""
    known = symbols_of(*(size for port in network.inputs for size in port.shape))
    numbers = {symbol.number for symbol in known}
    return all(
        ours.ndim == theirs.ndim
        and all(
            a == b or any(symbol.number not in numbers for symbol in symbols_of(size))
            for size, a, b in zip(port.shape, ours.shape, theirs.shape, strict=True)
        )
        for port, ours, theirs in zip(network.outputs, outputs, expected, strict=True)
    )


def _is_rounding(check: Check, network: Network, error: float) -> bool:
    """A drift that was seen before counts again, unless it is a change of shape or a NaN."""
    if is_explained(error, check.drift):
        return True
    drift = drift_of(network, [*check.inputs.values()], error)
    check.drift = max(check.drift, drift if math.isfinite(drift) else 0)
    return is_explained(error, drift)


def _first_imported(check: Check, network: Network) -> str:
    """Every node is right alone, so this looks for the first that is wrong among the others."""
    with suppress(TensetError):
        whole = imported_like(network, check.source.load(), check.source.name, True)
        values = interpret(whole, [*check.inputs.values()])
        names = (port.name for port in whole.outputs)
        return check.first_difference(dict(zip(names, values, strict=True)))
    return ""
