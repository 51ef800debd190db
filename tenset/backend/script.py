"""Writes the steps that runtime/driver/open/ follows, and the sizes among them.

Each size is computed once, into a slot, by steps of two operands. So `2*n*m + 1` is

    MULTIPLY a, n, m;  MULTIPLY b, a, 2;  ADD c, b, 1

and `n*m` is then there for later. What a loop does not change is computed before it.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce

from tenset.backend.executable import Step
from tenset.program.size import LARGEST, Atom, Size, Symbol, is_open

Parameters = tuple[int, ...] | None  # the slots of a graph's symbols; None for the network's own

_LARGEST_SLOT = 2**63 - 1
_STEPS_OF_FUNCTIONS = {
    "//": "DIVIDE",
    "min": "LEAST",
    "max": "GREATEST",
    "negative": "IS_NEGATIVE",
    "zero": "IS_ZERO",
    "broadcast": "BROADCAST",
}


def words_in(steps: Iterable[Step]) -> int:
    return sum(2 + len(step.operands) for step in steps)


@dataclass
class _Block:
    is_repeated: bool
    steps: list[Step] = field(default_factory=list)
    known: dict[Hashable, int] = field(default_factory=dict)  # slots, by what they hold


class ScriptWriter:
    def __init__(self) -> None:
        self.first_slots: list[int] = []  # each one's value before a run
        self._depths: list[int] = []  # of the block in which each slot is set
        self._symbols: dict[int, int] = {}  # slots, by number
        self._blocks = [_Block(is_repeated=False)]  # the open ones, outermost first

    @property
    def steps(self) -> list[Step]:
        """Of the block in hand."""
        return self._blocks[-1].steps

    def emit(self, kind: str, *operands: int) -> None:
        self.steps.append(Step(kind, operands))

    @contextmanager
    def block(self, is_repeated: bool = False) -> Iterator[list[Step]]:
        """Collects steps apart, for the caller to place."""
        self._blocks.append(_Block(is_repeated))
        yield self.steps
        self._blocks.pop()

    def variable(self) -> int:
        return self._new_slot(len(self._blocks) - 1)

    def define(self, symbol: Symbol) -> int:
        """Its slot, which changes no more in the block in hand."""
        if symbol.number not in self._symbols:
            self._symbols[symbol.number] = self.variable()
        self._depths[slot := self._symbols[symbol.number]] = len(self._blocks) - 1
        return slot

    def constant(self, value: int) -> int:
        known = self._blocks[0].known
        if (value := int(value)) not in known:
            known[value] = self._new_slot(0, min(max(value, -_LARGEST_SLOT - 1), _LARGEST_SLOT))
        return known[value]

    def size(self, size: int, parameters: Parameters = None) -> int:
        if not isinstance(size, Size):
            return self.constant(size)
        if (slot := self._find(key := (size, parameters))) is None:
            terms = []
            for atoms, factor in size.terms:
                slots = [self._atom(atom, parameters) for atom in atoms]
                slots += [self.constant(factor)] * (factor != 1 or not atoms)
                terms.append(self._joined("MULTIPLY", slots))
            slot = self._joined("ADD", terms)
            self._blocks[self._depths[slot]].known[key] = slot
        return slot

    def count(self, shape: Sequence[int], parameters: Parameters = None, scale: int = 1) -> int:
        """The elements of a tensor, times `scale`. As a polynomial, two terms that saturate could
        cancel."""
        slots = sorted(self.size(size, parameters) for size in shape if is_open(size))
        fixed = math.prod(size for size in shape if not is_open(size)) * scale
        return self._joined("COUNT", [*slots, self.constant(fixed)])

    def limit(self, shape: Sequence[int], parameters: Parameters = None) -> None:
        """Ends the run if a tensor has more elements than kernels can index."""
        if is_open(*shape) or math.prod(shape) > LARGEST:
            slot = self.count(shape, parameters)
            if self._find(key := ("LIMIT", slot)) is None:
                self._blocks[-1].known[key] = slot
                self.emit("LIMIT", slot)

    def computed(self, kind: str, operands: Sequence[int], reads: Iterable[int]) -> int:
        """The result of a step that has no other effect, and reads only the slots `reads`."""
        if (slot := self._find(key := (kind, *operands))) is None:
            depth, needed = len(self._blocks) - 1, max(self._depths[each] for each in reads)
            while depth > needed and self._blocks[depth].is_repeated:
                depth -= 1
            slot = self._blocks[depth].known[key] = self._new_slot(depth)
            self._blocks[depth].steps.append(Step(kind, (slot, *operands)))
        return slot

    def _new_slot(self, depth: int, value: int = 0) -> int:
        self.first_slots.append(value)
        self._depths.append(depth)
        return len(self._depths) - 1

    def _find(self, key: Hashable) -> int | None:
        return next((block.known[key] for block in self._blocks if key in block.known), None)

    def _applied(self, kind: str, *slots: int) -> int:
        return self.computed(kind, slots, slots)

    def _joined(self, kind: str, slots: Sequence[int]) -> int:
        return reduce(partial(self._applied, kind), slots)

    def _atom(self, atom: Atom, parameters: Parameters) -> int:
        if isinstance(atom, Symbol):
            return (self._symbols if parameters is None else parameters)[atom.number]
        kind = _STEPS_OF_FUNCTIONS[atom.kind]
        slots = [self.size(each, parameters) for each in atom.operands]
        return self._applied(kind, *slots) if kind.startswith("IS_") else self._joined(kind, slots)
