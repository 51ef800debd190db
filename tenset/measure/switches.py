"""The inputs whose values choose a network's path, such as a flag or a sample rate."""

from collections.abc import Iterator

import numpy as np

from tenset.frontend.network import Branch, Network, Node, Read, all_actions
from tenset.measure.open_axes import flags_in
from tenset.program.dtype import BOOL, DType
from tenset.program.expression import Constant, Operation, walk
from tenset.program.size import symbols_of, terms_of
from tenset.runtime.ports import Port


def deciding_buffers(network: Network) -> set[str]:
    """Those on whose values sizes or paths depend."""
    actions = list(all_actions(network.actions))
    buffers = {each.buffer for each in actions if isinstance(each, Read)}
    for action in reversed(actions):
        if not buffers.isdisjoint(action.links.writes):
            buffers.update(action.links.reads)
    return buffers


def switches_of(network: Network) -> list[dict[str, np.ndarray]]:
    """Values that should take one side of the branches, and the other; or else one empty set."""
    sides: list[dict[str, np.ndarray]] = [{}, {}]
    branches = [each for each in all_actions(network.actions) if isinstance(each, Branch)]
    deciding = deciding_buffers(network) if branches else set()
    for port in network.inputs:
        if port.name in deciding and set(port.shape) <= {1}:
            tests = [(True, 1)] if port.dtype == BOOL else _tests_of(port, network, branches)
            if test := max(tests, default=None):
                is_equality, number = test
                values = (
                    (number if is_equality else 2 * number + 1),
                    (number // 2 if number else is_equality),
                )
                for side, value in zip(sides, values, strict=True):
                    side[port.name] = DType(port.dtype).to_storage(np.full(port.shape, value))
    return sides if sides[0] else sides[:1]


def _tests_of(port: Port, network: Network, branches: list[Branch]) -> Iterator[tuple[bool, float]]:
    """Each constant that it is compared with, and before it whether for equality."""
    for action in all_actions(network.actions):
        if isinstance(action, Read) and action.buffer == port.name:
            for flag in (each for branch in branches for each in flags_in(branch.condition)):
                if symbols_of(gap := flag.operands[0]) == set(action.symbols):
                    yield flag.kind == "zero", abs(dict(terms_of(gap)).get((), 0))
        elif isinstance(action, Node) and action.buffers[:-1] == (port.name,):
            for each in (
                x for stage in action.graph.stages if stage.body for x in walk(stage.body)
            ):
                if isinstance(each, Operation) and each.name in ("eq", "ne", "lt", "le"):
                    constants = (x.value for x in each.operands if isinstance(x, Constant))
                    yield from ((each.name in ("eq", "ne"), x) for x in constants if abs(x) < 1e9)
