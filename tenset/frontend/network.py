"""An imported network: a list of actions, and the buffers and symbols that join them.

A buffer is flat memory, and an action may see it, or its start, in any shape. One action writes it.
A symbol is an open size: a dimension of an input, or else one action defines it. A *fixed* network
has no symbols, and its only actions are kernel calls.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tenset.program.dtype import DType
from tenset.program.graph import ComputeGraph
from tenset.program.size import Symbol, is_open
from tenset.runtime.ports import Port


class Links(NamedTuple):
    """How an action depends on others."""

    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()  # that it evaluates
    defines: tuple[Symbol, ...] = ()


@dataclass(frozen=True)
class Node:
    """One kernel call. It is skipped where its output has no element."""

    graph: ComputeGraph  # has one output
    buffers: tuple[str, ...]  # one for each of the graph's arguments
    error: str = ""  # if set, the output is one int32, and any value but 0 ends the run with this
    origins: tuple[str, ...] = ()  # the ONNX nodes that it computes, in order
    sizes: tuple[int, ...] = ()  # one for each of the graph's parameters

    @property
    def links(self) -> Links:
        return Links(self.buffers[:-1], self.buffers[-1:], self.sizes)


@dataclass(frozen=True)
class Guard:
    """Ends the run unless the condition holds."""

    condition: int
    error: str
    inputs: tuple[str, ...] = ()  # that it depends on

    @property
    def links(self) -> Links:
        return Links(sizes=(self.condition,))


@dataclass(frozen=True)
class Read:
    """Makes symbols of a buffer's first elements, each clamped to its symbol's bounds."""

    buffer: str
    dtype: DType  # an integer, or bool
    symbols: tuple[Symbol, ...]

    @property
    def links(self) -> Links:
        return Links((self.buffer,), defines=self.symbols)


@dataclass(frozen=True)
class Draw:
    """Makes a symbol of a new random key. `runtime/keys.py` says which."""

    symbol: Symbol
    seed: int | None  # None gives other keys in each process

    @property
    def links(self) -> Links:
        return Links(defines=(self.symbol,))


class Room(NamedTuple):
    """A tensor that lies in its buffer as if `axis` had this length, so that it can grow."""

    axis: int
    length: int


@dataclass(frozen=True)
class Append:
    """`result` is `source` and then `addition` in each of `rows` rows, counted in items.

    Where the source's rows have the room, and nothing has used it yet, the result is the same
    memory. Else it is a copy, with room for at least `reserve` items, and more for a state.
    """

    source: str  # [rows, room], with `length` items in each
    addition: str  # [rows, added]
    result: str  # [rows, new_room]
    rows: int
    length: int
    room: int
    added: int
    item_bytes: int
    reserve: int
    new_room: Symbol

    @property
    def links(self) -> Links:
        sizes = self.rows, self.length, self.room, self.added, self.item_bytes, self.reserve
        return Links((self.source, self.addition), (self.result,), sizes, (self.new_room,))


@dataclass(frozen=True)
class Native:
    """A call of an algorithm that is written in C, and has a twin in `program/natives/`."""

    name: str
    inputs: tuple[Port, ...]  # each is named for its buffer
    outputs: tuple[Port, ...]
    numbers: tuple[int, ...] = ()
    reals: tuple[float, ...] = ()
    error: str = ""  # ends the run if the algorithm returns anything but 0
    origins: tuple[str, ...] = ()

    @property
    def links(self) -> Links:
        reads, writes = (tuple(port.name for port in each) for each in (self.inputs, self.outputs))
        shapes = (size for port in self.inputs + self.outputs for size in port.shape)
        return Links(reads, writes, (*self.numbers, *shapes))


@dataclass(frozen=True)
class Block:
    """Actions that may also read what is around them, and what they hand back."""

    actions: tuple[Action, ...]
    results: tuple[str, ...]  # any buffers: its own, outer ones, constants, or one twice
    sizes: tuple[int, ...] = ()

    @cached_property
    def links(self) -> Links:
        """As one action. It may name buffers and symbols of its own, which nothing outside has."""
        links = [action.links for action in self.actions]
        reads = (*(buffer for each in links for buffer in each.reads), *self.results)
        sizes = (*(size for each in links for size in each.sizes), *self.sizes)
        return Links(tuple(dict.fromkeys(reads)), sizes=tuple(dict.fromkeys(sizes)))


@dataclass(frozen=True)
class Branch:
    """Runs one block, whose results and sizes then have the names here."""

    condition: int
    then: Block
    otherwise: Block
    results: tuple[str, ...]
    symbols: tuple[Symbol, ...]

    @property
    def links(self) -> Links:
        a, b = self.then.links, self.otherwise.links
        sizes = (self.condition, *a.sizes, *b.sizes)
        return Links(a.reads + b.reads, self.results, sizes, self.symbols)


@dataclass(frozen=True)
class Loop:
    """results, symbols = start();  counter = 0
    while counter < count and symbols[0]:  results, symbols = body();  counter += 1
    """

    count: int
    counter: Symbol
    start: Block
    body: Block
    results: tuple[str, ...]
    symbols: tuple[Symbol, ...]

    @property
    def links(self) -> Links:
        a, b = self.start.links, self.body.links
        sizes = (self.count, *a.sizes, *b.sizes)
        return Links(a.reads + b.reads, self.results, sizes, (self.counter, *self.symbols))


Action = Node | Guard | Read | Draw | Append | Native | Branch | Loop


def blocks_of(action: Action) -> tuple[Block, ...]:
    if isinstance(action, Branch):
        return action.then, action.otherwise
    return (action.start, action.body) if isinstance(action, Loop) else ()


def all_actions(actions: Iterable[Action]) -> Iterator[Action]:
    """Each before those inside it."""
    for action in actions:
        yield action
        for block in blocks_of(action):
            yield from all_actions(block.actions)


@dataclass(frozen=True)
class Network:
    """An input's buffer has its name. So has an output's, in a fixed network."""

    inputs: tuple[
        Port, ...
    ]  # an open dimension is a symbol of its own, bounded by the user's range
    outputs: tuple[Port, ...]
    actions: tuple[Action, ...]  # in the order in which they run; guards of the inputs come first
    constants: Mapping[str, np.ndarray]  # by buffer; their placeholders have `is_weight`
    # For an integer input that indexes a tensor directly, the number of rows that it may name.
    index_limits: Mapping[str, int] = field(default_factory=dict)
    results: tuple[str, ...] = ()  # each output's buffer, as a Block has them; none if it is fixed
    input_rooms: Mapping[str, Room] = field(default_factory=dict)  # each length is a symbol
    output_rooms: Mapping[str, Room] = field(default_factory=dict)
    accepted: tuple[Port, ...] = ()  # the inputs, with the equalities and bounds that guards imply
    input_values: Mapping[str, np.ndarray] = field(default_factory=dict)  # no longer inputs
    output_labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the file's, or ""
    sample: Mapping[str, Any] = field(default_factory=dict)  # see measure/recipe.py
    is_quantized: bool = False  # its file has such operators
    dots: tuple[str, ...] = ()  # the dot products that it was imported for
    joins: bool = True  # whether it was imported so that several products may share a kernel
    merges_siblings: bool = False  # likewise, as `import_network` has it
    constants_digest: str = ""  # of a quantized file; see fingerprint.py
    onnx: Mapping[str, Any] = field(default_factory=dict)  # see metadata.py

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(each for each in all_actions(self.actions) if isinstance(each, Node))

    @property
    def is_fixed(self) -> bool:
        return not self.results

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.constants.values())

    @property
    def has_open_inputs(self) -> bool:
        return is_open(*(size for port in self.inputs for size in port.shape))
