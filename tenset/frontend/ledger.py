"""What an import has made so far: buffers, symbols and blocks, and what each follows from."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, Literal

from tenset.frontend.facts import Facts, current, knowing
from tenset.frontend.network import Action
from tenset.frontend.tensor import Tensor, Window
from tenset.program.expression import Load, walk
from tenset.program.graph import Stage
from tenset.program.size import LARGEST, Symbol, size_of, symbols_of

# "map" has no reduction. "pad" feeds one "window": a convolution, a pool, or another reduction
# that keeps the last axis. "row" reduces the axes that are last in memory. A "routine" is alone.
# An "inner" stage of an attention is in the kernel of its readers.
Kind = Literal["map", "pad", "window", "matmul", "row", "routine", "inner"]


@dataclass(frozen=True)
class Draft:
    """A stage that writes a buffer of its own, and whose loads name windows."""

    buffer: str
    stage: Stage
    kind: Kind
    error: str = ""
    origin: str = ""  # the ONNX node that it is part of

    @cached_property
    def reads(self) -> list[tuple[str, Load]]:
        """Each load, repeats included, after its buffer."""
        assert self.stage.body
        return [
            (Window.of(node).buffer, node)
            for node in walk(self.stage.body)
            if isinstance(node, Load)
        ]

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        sizes = (size for _, load in self.reads for size in Window.of(load).shape)
        return self.stage.symbols | symbols_of(*sizes)


@dataclass
class Scope:
    """A block of actions that is being written."""

    facts: Facts
    items: list[str | Action] = field(default_factory=list)  # a draft is named by its buffer
    results: dict[Hashable, Any] = field(default_factory=dict)  # so that nothing is done twice


class Ledger:
    def __init__(self, port_names: Iterable[str]) -> None:
        self.drafts: dict[str, Draft] = {}  # by buffer, producers first
        self.symbols: list[Symbol] = []  # by number
        self.scope = Scope(Facts())
        self._taken, self._numbers = set(port_names), count()
        self._sources: dict[str | int, tuple[str | int, ...]] = {}  # of buffers and symbols
        self._inputs_behind: dict[str | int, frozenset[str]] = {}

    @property
    def is_fixed(self) -> bool:
        return not self.symbols and all(isinstance(item, str) for item in self.scope.items)

    def new_scope(self) -> Scope:
        """For a block inside the one in hand."""
        return Scope(Facts(self.scope.facts), [], dict(self.scope.results))

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        try:
            with knowing(scope.facts):
                yield
        finally:
            self.scope = outer

    def symbol(self, label: str, low: int = 0, high: int = LARGEST) -> Symbol:
        self.symbols.append(Symbol(len(self.symbols), label, low, high))
        return self.symbols[-1]

    def input_symbol(self, name: str, label: str, low: int = 0, high: int = LARGEST) -> int:
        symbol = self.symbol(label, low, high)
        self._sources[symbol.number], self.scope.facts.input_symbols = (name,), len(self.symbols)
        return size_of(symbol)

    def current(self, x: Tensor) -> Tensor:
        """In the sizes' simplest known forms."""
        return x.with_sizes(current) if self.symbols else x

    def act(self, action: Action) -> None:
        links = action.links
        sources: tuple = (*links.reads, *(symbol.number for symbol in symbols_of(*links.sizes)))
        made: tuple = (*links.writes, *(symbol.number for symbol in links.defines))
        self._sources.update(dict.fromkeys(made, sources))
        self.scope.items.append(action)

    def new_buffer(self, name: str) -> str:
        return next(
            buffer for number in self._numbers if (buffer := f"{name}.{number}") not in self._taken
        )

    def inputs_behind(self, x: Tensor | None = None, sizes: Sequence[int] = ()) -> list[str]:
        """The network's inputs on which `x`, or the sizes, depend."""
        starts = [symbol.number for symbol in symbols_of(*sizes)]
        return sorted(frozenset().union(*map(self._behind, [x.window.buffer] if x else starts)))

    def _behind(self, start: str | int) -> frozenset[str]:
        """A buffer, or a symbol's number."""
        seen: set[str | int] = set()
        stack = [start]
        while stack:
            if (item := stack.pop()) in seen:
                continue
            seen.add(item)
            if item in self._inputs_behind:
                seen |= self._inputs_behind[item]
            elif isinstance(item, str) and item in self.drafts:
                draft = self.drafts[item]
                stack += [source for source, _ in draft.reads]
                stack += [symbol.number for symbol in draft.symbols] if not draft.reads else []
            else:
                stack += self._sources.get(item, ())
        found = self._inputs_behind[start] = frozenset(self._taken & seen)
        return found
