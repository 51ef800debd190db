"""Run an imported network with NumPy, to check the import before anything is compiled.

The driver of an exported library, runtime/driver/, is its twin.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tenset.errors import TensetError
from tenset.frontend.network import (
    Action,
    Append,
    Block,
    Branch,
    Draw,
    Guard,
    Loop,
    Native,
    Network,
    Node,
    Read,
    Room,
    all_actions,
    blocks_of,
)
from tenset.program.dots import GROUP
from tenset.program.evaluate import evaluate
from tenset.program.graph import ComputeGraph, Stage
from tenset.program.natives import NATIVES
from tenset.program.open_graph import at_sizes
from tenset.program.size import LARGEST, Symbol, atom_of, value_of
from tenset.runtime.keys import key_of
from tenset.runtime.ports import Port
from tenset.system.memory import forget_file_pages

_at_sizes = lru_cache(maxsize=256)(at_sizes)


class Refused(TensetError):
    """The network refuses these inputs, as its library would."""


class Visit(NamedTuple):
    """One call of a kernel."""

    node: Node
    sizes: tuple[int, ...]  # of its graph's parameters
    graph: ComputeGraph  # at those sizes
    inputs: list[np.ndarray]
    result: np.ndarray


def input_sizes(network: Network, shapes: Sequence[Sequence[int]]) -> dict[int, int]:
    """By number, the symbols that the inputs' shapes define."""
    values = {}
    for port, shape in zip(network.inputs, shapes, strict=True):
        if len(shape) != len(port.shape):
            raise Refused(f"input {port.name!r} has shape {list(shape)}, not {list(port.shape)}")
        pairs = list(zip(port.shape, shape, strict=True))
        if room := network.input_rooms.get(port.name):
            pairs.append((room.length, shape[room.axis]))
        for size, given in pairs:
            if isinstance(symbol := atom_of(size), Symbol) and symbol.low <= given <= symbol.high:
                values[symbol.number] = given
            elif size != given:
                allowed = f"{symbol.low}..{symbol.high}" if isinstance(symbol, Symbol) else size
                raise Refused(
                    f"input {port.name!r} has shape {list(shape)}, and {given} is not {allowed}"
                )
    return values


class Interpreter:
    """One run. Iterate over it for the kernels' calls; `outputs` are there once that ends.

    With `only_sizes` it computes no more than sizes and paths depend on, and skips other arrays.
    """

    def __init__(
        self,
        network: Network,
        inputs: Sequence[np.ndarray],
        seed: int = 0,
        only_sizes: bool = False,
    ) -> None:
        self._network, self._seed, self._draws = network, seed, 0
        self._wanted = _behind_sizes(network) if only_sizes else None
        self._buffers = dict(network.constants)
        for port, array in zip(network.inputs, inputs, strict=True):
            self._buffers[port.name] = np.asarray(array, port.storage)
        self._shapes = {port.name: self._buffers[port.name].shape for port in network.inputs}
        self.values = input_sizes(network, [*self._shapes.values()])  # by each symbol's number
        self.outputs: list[np.ndarray] = []

    def __iter__(self) -> Iterator[Visit]:
        network = self._network
        results = network.results or tuple(port.name for port in network.outputs)
        arrays, _ = yield from self._block(Block(network.actions, results))
        if self._wanted is None:
            rooms = (network.output_rooms.get(port.name) for port in network.outputs)
            self.outputs = [*map(self._array, network.outputs, arrays, rooms)]

    def _value(self, size: int) -> int:
        return value_of(size, self.values)

    def _array(self, port: Port, flat: np.ndarray, room: Room | None = None) -> np.ndarray:
        shape = [*map(self._value, port.shape)]
        whole = [
            self._value(room.length) if room and axis == room.axis else size
            for axis, size in enumerate(shape)
        ]
        stored = np.ravel(flat)[: math.prod(whole)].reshape(whole)
        inside: Any = (*map(slice, shape), ...)
        return stored[inside].view(port.storage)

    def _block(self, block: Block) -> Generator[Visit, None, tuple[list[np.ndarray], list[int]]]:
        """Yields visits, and returns its results' arrays and its sizes' values."""
        links = [action.links for action in block.actions]
        last_use = {buffer: at for at, each in enumerate(links) for buffer in each.writes}
        last_use |= {b: at for at, each in enumerate(links) for b in each.reads if b in last_use}
        for at, action in enumerate(block.actions):
            yield from self._act(action)
            for buffer in {*links[at].reads, *links[at].writes}:
                if last_use.get(buffer) == at and buffer not in block.results:
                    del self._buffers[buffer]
        return [self._buffers[each] for each in block.results], [*map(self._value, block.sizes)]

    def _act(self, action: Action) -> Iterator[Visit]:
        match action:
            case Node():
                yield from self._call(action)
            case Guard() if not self._value(action.condition):
                named = (f"input {x!r} has shape {list(self._shapes[x])}" for x in action.inputs)
                raise Refused(f"{', '.join(named)}, which does not fit {action.error}")
            case Read():
                numbers = np.ravel(self._buffers[action.buffer])[: len(action.symbols)].tolist()
                for symbol, number in zip(action.symbols, numbers, strict=True):
                    self.values[symbol.number] = min(max(int(number), symbol.low), symbol.high)
            case Draw(symbol, seed):
                seed = self._seed if seed is None else seed
                self.values[symbol.number] = key_of(seed, 0, self._draws)
                self._draws += 1
            case Append():
                self._append(action)
            case Native():
                self._native(action)
            case Branch():
                block = action.then if self._value(action.condition) else action.otherwise
                self._take(action, *(yield from self._block(block)))
            case Loop():
                self._take(action, *(yield from self._block(action.start)))
                counter, going = action.counter.number, action.symbols[0].number
                self.values[counter] = 0
                while self.values[counter] < self._value(action.count) and self.values[going]:
                    self._take(action, *(yield from self._block(action.body)))
                    self.values[counter] += 1

    def _take(self, action: Branch | Loop, arrays: list[np.ndarray], sizes: list[int]) -> None:
        self._buffers.update(zip(action.results, arrays, strict=True))
        self.values.update(zip((each.number for each in action.symbols), sizes, strict=True))

    def _skips(self, *buffers: str) -> bool:
        if self._wanted is None or not self._wanted.isdisjoint(buffers):
            return False
        self._buffers.update(dict.fromkeys(buffers, np.zeros(0)))
        return True

    def _call(self, node: Node) -> Iterator[Visit]:
        sizes = tuple(map(self._value, node.sizes))
        graph = _at_sizes(node.graph, sizes) if sizes else node.graph
        if max(stage.size for stage in graph.stages) > LARGEST:
            raise Refused(f"a tensor would have over {LARGEST:,} elements; use smaller inputs")
        *sources, result = node.buffers
        arrays = [*map(_as_read, graph.inputs, (self._buffers[source] for source in sources))]
        if not self._skips(result):
            self._buffers[result] = evaluate(graph, arrays)
            forget_file_pages(*arrays)
            if node.error and self._buffers[result].any():
                raise Refused(node.error)
        if graph.output.size:
            yield Visit(node, sizes, graph, arrays, self._buffers[result])

    def _append(self, action: Append) -> None:
        """Always a copy, with no room to spare."""
        rows, length, room, added, item_bytes, _ = map(self._value, action.links.sizes)
        self.values[action.new_room.number] = length + added
        if not self._skips(action.result):
            addition = self._buffers[action.addition]
            old, new = (
                np.ravel(array).view(np.uint8)[: rows * count * item_bytes]
                .reshape(rows, count * item_bytes)
                for array, count in ((self._buffers[action.source], room), (addition, added))
            )  # fmt: skip
            joined = np.concatenate([old[:, : length * item_bytes], new], 1)
            self._buffers[action.result] = joined.ravel().view(addition.dtype)

    def _native(self, action: Native) -> None:
        if self._skips(*action.links.writes):
            return
        inputs = [self._array(port, self._buffers[port.name]) for port in action.inputs]
        outputs = [np.zeros([*map(self._value, p.shape)], p.storage) for p in action.outputs]
        if NATIVES[action.name](inputs, outputs, [*map(self._value, action.numbers)], action.reals):
            raise Refused(action.error)
        self._buffers.update(zip(action.links.writes, outputs, strict=True))


def _as_read(stage: Stage, array: np.ndarray) -> np.ndarray:
    """A dot product reads bytes as words, and the rows of its table are words read as bytes."""
    if {stage.dtype.itemsize, array.itemsize} != {1, GROUP}:
        return array
    return np.ravel(array).view(np.uint8)[: stage.nbytes].view(stage.dtype.storage)


def _behind_sizes(network: Network) -> set[str]:
    """The buffers on which any symbol depends."""
    actions, sources = list(all_actions(network.actions)), {}
    for action in actions:
        for at, buffer in enumerate(action.links.writes):
            blocks = blocks_of(action)
            sources[buffer] = [each.results[at] for each in blocks] or action.links.reads
    wanted, stack = set(), [action.buffer for action in actions if isinstance(action, Read)]
    while stack:
        if (buffer := stack.pop()) not in wanted:
            wanted.add(buffer)
            stack += sources.get(buffer, ())
    return wanted


def interpret(network: Network, inputs: Sequence[np.ndarray], seed: int = 0) -> list[np.ndarray]:
    for _ in (run := Interpreter(network, inputs, seed)):
        pass
    return run.outputs
