"""Walk through one graph's nodes, and *fork* where a translator asks what only a run can tell.

The node is then translated once for each answer. The two sides go on, node by node, until all that
later nodes read agrees in rank and type, and there they join. If the graph ends first, the fork
moves out to the graph around it. A side that cannot run leaves only a guard behind.
"""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from onnx import AttributeProto, NodeProto

from tenset.errors import TensetError
from tenset.frontend.builder import Builder
from tenset.frontend.control import Border
from tenset.frontend.facts import Fork, Learnt
from tenset.frontend.nodes import label_of, names_read, needed_nodes
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.containers import rebuilt, tensors_of
from tenset.frontend.translate.joins import branch_of_values, can_join
from tenset.frontend.translate.sequences import LOOPS
from tenset.frontend.translate.site import Value

_MAX_PATHS = 4096  # forks and bodies in all, as each can double the work
_MAX_NESTING = 64
_MAX_LESSONS = 256  # that one node teaches

Results = Sequence[Value | None]  # None follows from a node that was refused
Rest = Callable[[], Results]  # what is left of translating a node


@dataclass(frozen=True)
class Names:
    """What the names in a graph stand for."""

    values: ChainMap[str, Value | None]
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # a function's
    depth: int = 0

    def inner(self, **changes: Any) -> "Names":
        return replace(self, values=self.values.new_child(), **changes)


class Fails(Exception):
    """A run that enters the block in hand must end. The argument says where and why."""


class Unjoined(Fork):
    """A graph has ended before the sides of a fork could join."""

    def __init__(self, condition: int, rest: Rest) -> None:
        super().__init__(condition)
        self.rest = rest  # from the fork on: done again, the nodes before it would read new symbols


class Paths:
    """Keeps a model from taking for ever."""

    def __init__(self, source: str) -> None:
        self._source, self._count, self._nesting = source, 0, 0

    @contextmanager
    def another(self) -> Iterator[None]:
        self._count, self._nesting = self._count + 1, self._nesting + 1
        try:
            if self._count > _MAX_PATHS or self._nesting > _MAX_NESTING:
                raise TensetError(
                    f"{self._source}: has too many paths that depend on its inputs; fix some "
                    "with --input-shape or --input-value"
                )
            yield
        finally:
            self._nesting -= 1


class Visitor(Protocol):
    source: str
    builder: Builder
    paths: Paths
    refused: dict[str, str]

    def node(self, node: NodeProto, names: Names, readers: Sequence[list[NodeProto]]) -> Results:
        """`readers` are those of each output."""


def look_up(visitor: Visitor, name: str, names: Names) -> Value | None:
    if name and name not in names.values:
        raise TensetError(f"{visitor.source}: nothing computes {name!r}; export the model again")
    if not name or (value := names.values[name]) is None:
        return None
    return rebuilt(value, map(visitor.builder.current, tensors_of([value])))


@contextmanager
def retrying(builder: Builder, is_retried: bool, where: str = "") -> Iterator[None]:
    """Says whether what a requirement teaches has the node translated again."""
    facts = builder.scope.facts
    before = facts.is_retried, facts.where
    facts.is_retried, facts.where = is_retried, where or facts.where
    try:
        yield
    finally:
        facts.is_retried, facts.where = before


class Walk:
    def __init__(
        self, visitor: Visitor, nodes: Sequence[NodeProto], outputs: Sequence[str]
    ) -> None:
        self._visitor, self._builder, self._outputs = visitor, visitor.builder, outputs
        self._nodes, self._readers = needed_nodes(nodes, outputs)
        self._last_read = {x: at for at, node in enumerate(self._nodes) for x in names_read(node)}
        for name in filter(None, outputs):
            self._readers[name].append(NodeProto())
            self._last_read[name] = len(self._nodes)

    def results(self, names: Names, at: int = 0, rest: Rest | None = None) -> list[Value | None]:
        with retrying(self._builder, False):
            while at < len(self._nodes):
                at, rest = self._advance(names, at, rest), None
            return [look_up(self._visitor, name, names) for name in self._outputs]

    def _advance(self, names: Names, at: int, rest: Rest | None) -> int:
        """Past one node, or more if it forks. Returns the next one's position."""
        node = self._nodes[at]
        try:
            self._keep(node, rest() if rest else self._translated(node, names), names)
            return at + 1
        except Fork as fork:
            condition, rest = fork.condition, fork.rest if isinstance(fork, Unjoined) else rest
        with self._visitor.paths.another():
            return self._forked(condition, names, at, rest)

    def _translated(self, node: NodeProto, names: Names) -> Results:
        if not names.depth:
            self._builder.origin = label_of(node)
        readers = [self._readers[name] for name in node.output]
        with retrying(self._builder, True, label_of(node)):
            for _ in range(_MAX_LESSONS):
                with suppress(Learnt):
                    return self._visitor.node(node, names, readers)
        with retrying(self._builder, False, label_of(node)):
            return self._visitor.node(node, names, readers)

    def _keep(self, node: NodeProto, results: Results, names: Names) -> None:
        refused = self._visitor.refused
        for number, name in enumerate(node.output):
            result, readers = (
                results[number] if number < len(results) else None,
                self._readers[name],
            )
            if results and result is None and name in self._last_read and not refused:
                refused[node.op_type] = f"its output {number + 1} is not supported"
            # Its reader may compute it again, with a bias.
            is_shared = len(readers) > 1 or any(each.op_type in LOOPS for each in readers)
            if isinstance(result, Tensor) and result.linear and is_shared:
                result = replace(result, linear=None)
            names.values[name] = result

    def _forked(self, condition: int, names: Names, at: int, rest: Rest | None) -> int:
        builder, border = self._builder, Border(self._builder)
        conditions, inner = (condition, 1 - condition), [names.inner(), names.inner()]
        scopes, ends = [builder.new_scope(), builder.new_scope()], [at, at]
        for scope, holds in zip(scopes, conditions, strict=True):
            scope.facts.assume(holds)
        unjoined = Unjoined(condition, lambda: self.results(names.inner(), at, rest))
        while ends == [at, at] or (live := self._joinable(inner, ends)) is None:
            side = ends.index(min(ends))
            if ends[side] == len(self._nodes):
                raise unjoined
            try:
                with builder.inside(scopes[side]):
                    own_rest = rest if ends[side] == at else None
                    ends[side] = self._advance(inner[side], ends[side], own_rest)
            except Fails as failure:
                builder.scope.facts.guard(conditions[1 - side], str(failure))
                return self._advance(names, at, rest)
            except Unjoined:  # whose condition may have symbols of this side's own
                raise unjoined from None
        results = []
        for scope, own in zip(scopes, inner, strict=True):
            with builder.inside(scope):
                values = (look_up(self._visitor, name, own) for name in live)
                results.append([value for value in values if value is not None])
        if self._visitor.refused:
            names.values.update(dict.fromkeys(live))
        else:
            joined = branch_of_values(builder, condition, scopes, results, border)
            names.values.update(zip(live, joined, strict=True))
        return ends[0]

    def _joinable(self, inner: Sequence[Names], ends: Sequence[int]) -> list[str] | None:
        """The names of what both sides have made and later nodes read, if they can join here."""
        if ends[0] != ends[1]:
            return None
        first, second = (names.values.maps[0] for names in inner)
        live = [name for name in first if self._last_read.get(name, -1) >= ends[0]]
        pairs = ((first[name], second[name]) for name in live)
        can = self._visitor.refused or all(
            a is not None and b is not None and can_join(a, b) for a, b in pairs
        )
        return live if can else None
