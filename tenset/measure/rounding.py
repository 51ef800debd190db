"""Why right outputs may differ from the reference's: they are random, or rounding grows."""

import math
from collections.abc import Sequence

import numpy as np

from tenset.frontend.interpret import Interpreter, Refused, Visit, interpret
from tenset.frontend.network import Action, Draw, Network, all_actions
from tenset.measure.reference import relative_error
from tenset.measure.tolerance import TOLERANCES
from tenset.program.dtype import DType
from tenset.program.size import symbols_of

_MARGIN = 10  # an error this much larger than what a nudge does is still put down to rounding


def random_outputs(network: Network) -> set[str]:
    """Those that any random number reaches."""
    tainted: set[str | int] = set()  # buffers, and symbols by their numbers

    def visit(action: Action) -> None:
        links = action.links
        sources = (*links.reads, *(symbol.number for symbol in symbols_of(*links.sizes)))
        draws = any(isinstance(each, Draw) for each in all_actions([action]))
        if draws or not tainted.isdisjoint(sources):
            tainted.update(links.writes, (symbol.number for symbol in links.defines))

    if any(isinstance(action, Draw) for action in all_actions(network.actions)):
        for action in network.actions:
            visit(action)
    return {
        port.name
        for port, buffer in zip(network.outputs, network.results, strict=False)
        if not tainted.isdisjoint([buffer, *(each.number for each in symbols_of(*port.shape))])
    }


def is_explained(error: float, drift: float) -> bool:
    return error <= _MARGIN * drift


def drift_of(network: Network, inputs: Sequence[np.ndarray], error: float) -> float:
    """How far the outputs move when the inputs and every kernel's result are nudged.

    The nudges go one way and, unless that explains `error`, the other: so a near-tie flips.
    """
    random = random_outputs(network)

    def numbers(outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(network.outputs, outputs, strict=True)
        return [DType(p.dtype).from_storage(x) for p, x in pairs if p.name not in random]

    drift, plain = 0.0, numbers(interpret(network, inputs))
    for sign in (1, -1):
        generator = np.random.default_rng(0)
        run = Interpreter(network, [nudged(each, sign, generator) for each in inputs])
        try:
            for visit in run:
                if is_own(visit):
                    visit.result[...] = nudged(visit.result, sign, generator)
        except Refused:
            return math.inf
        if is_explained(error, drift := max(drift, relative_error(numbers(run.outputs), plain))):
            break
    return drift


def is_own(visit: Visit) -> bool:
    """Whether its result may be changed: that of a plain copy can be its input."""
    shared = (np.may_share_memory(visit.result, each) for each in visit.inputs)
    return visit.result.flags.writeable and not any(shared)


def nudged(values: np.ndarray, sign: int, generator: np.random.Generator) -> np.ndarray:
    """By a few roundings' worth. Short numbers, such as whole ones, are taken to be exact."""
    if values.dtype.kind != "f":
        return values
    most = max(TOLERANCES[values.dtype.name].kernel / 10, float(np.finfo(values.dtype).eps))
    shares = (generator.random(values.shape, np.float32) * 2 - 1) * (sign * most)
    is_rounded = values.view(f"u{values.itemsize}") % 4**values.itemsize != 0
    with np.errstate(all="ignore"):
        moved = np.asarray(values + values * shares, values.dtype)
    return np.where(is_rounded & np.isfinite(moved), moved, values)
