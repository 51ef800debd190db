"""Put a product, the softmax of its rows, and the product of those weights into one kernel.

That is attention. Exporters spell it in many shapes, so each draft between the two products is
written again over the axes of the second: [batch..., query, key], or [batch..., query] for a row's
maximum and sum. program/operators/attention.py reads that form.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from tenset.frontend.assembly import indices_in
from tenset.frontend.fusion import divides_last_axis, exact_indices, is_scaling
from tenset.frontend.ledger import Draft
from tenset.frontend.tensor import Window
from tenset.program.dtype import FLOAT32
from tenset.program.expression import Expression, Load, loads, rewrite, unwidened, variables, walk
from tenset.program.graph import uses
from tenset.program.index import Index, Variable
from tenset.program.operations import MATH
from tenset.program.operators.contraction import contraction_of
from tenset.program.size import is_open

_FARTHEST = 48  # drafts from the second product, among which the first is looked for
_MOST_MASK_NODES = 48


class _Misfit(Exception):
    pass


def with_attention(
    drafts: Mapping[str, Draft], stored: Collection[str], constants: Collection[str]
) -> dict[str, Draft]:
    """The same drafts, where those of each attention but the last are of the kind "inner"."""
    drafts = dict(drafts)
    readers: dict[str, set[str]] = {buffer: {""} for buffer in stored}
    for draft in drafts.values():
        for buffer, _ in draft.reads:
            readers.setdefault(buffer, set()).add(draft.buffer)
    for last in [each for each in drafts.values() if _is_product(each, constants)]:
        for members in _chains(last, drafts, constants):
            if all(readers[each] <= {*members, last.buffer} for each in members):
                try:
                    drafts |= _Rewriter(last, members, drafts, readers).rewritten
                    break
                except _Misfit:
                    continue
    return drafts


def _is_product(draft: Draft, constants: Collection[str]) -> bool:
    """One with a weight is a layer of its own, whose weight is worth packing."""
    product = contraction_of(draft.stage) if draft.kind == "matmul" else None
    return (
        product is not None
        and draft.stage.dtype == FLOAT32
        and not product.is_quantized
        and Window.of(product.second).buffer not in constants
    )


def _chains(
    last: Draft, drafts: Mapping[str, Draft], constants: Collection[str]
) -> Iterator[list[str]]:
    """Each product that reaches `last` through a maximum and a sum, with what lies between."""
    found = [last.reads[0][0]]
    for buffer in found:
        if buffer in drafts and drafts[buffer].kind in ("map", "row") and len(found) < _FARTHEST:
            found += {each: None for each, _ in drafts[buffer].reads if each not in found}
    behind = [draft for buffer, draft in drafts.items() if buffer in found] if found[1:] else []
    for first in (each for each in behind if _is_product(each, constants)):
        members = [first.buffer]
        for draft in behind:
            if draft.kind in ("map", "row") and any(each in members for each, _ in draft.reads):
                members.append(draft.buffer)
        reducers = [drafts[each].stage.reducer for each in members if drafts[each].kind == "row"]
        has_sizes = not is_open(first.stage.reduce_axes[0].extent, last.stage.shape[-1])
        if reducers == ["max", "sum"] and found[0] in members and has_sizes:
            yield members


class _Rewriter:
    """From the second product back, each draft is evaluated where its reader wants it."""

    def __init__(
        self,
        last: Draft,
        members: list[str],
        drafts: Mapping[str, Draft],
        readers: Mapping[str, set[str]],
    ) -> None:
        self._members, self._drafts, self._readers = members, drafts, readers
        self._rows = tuple(sorted(last.stage.axes[:-1], key=lambda axis: axis.name == "i"))
        (self._key,) = last.stage.reduce_axes
        self._by_row: set[str] = set()  # those with one value for each query
        for draft in map(drafts.__getitem__, members[1:]):
            if draft.kind == "row" or {x for x, _ in draft.reads if x in members} <= self._by_row:
                self._by_row.add(draft.buffer)
        self._places: dict[str, tuple[Index, ...]] = {}
        self.rewritten: dict[str, Draft] = {}
        assert last.stage.body
        body = rewrite(last.stage.body, {}, self._load)
        self.rewritten[last.buffer] = replace(last, stage=replace(last.stage, body=body))
        used = frozenset().union(*(index.variables for index in self._places[members[0]]))
        if any(axis.extent != 1 and axis not in used for axis in (*self._rows, self._key)):
            raise _Misfit  # the scores are broadcast, and would be computed several times
        for reader in (last, drafts[members[0]]):
            for buffer, _ in reader.reads:
                if buffer not in members and self._is_operand(buffer, reader):
                    self.rewritten[buffer] = replace(drafts[buffer], kind="inner")

    def _is_operand(self, buffer: str, reader: Draft) -> bool:
        """Scaled queries, or heads that are repeated for their group, need not be stored."""
        draft = self._drafts.get(buffer)
        if not (draft and draft.kind == "map" and self._readers[buffer] == {reader.buffer}):
            return False
        assert draft.stage.body
        is_copy = isinstance(unwidened(draft.stage.body), Load)
        return (
            (is_copy or is_scaling(draft.stage))
            and all(exact_indices(load) for _, load in draft.reads)
            and not divides_last_axis(draft.stage)
        )

    def _load(self, load: Load) -> Expression:
        buffer = Window.of(load).buffer
        if buffer not in self._members:
            return load
        if exact_indices(load) is None:
            raise _Misfit
        draft, is_row = self._drafts[buffer], buffer in self._by_row
        axes, place = (*self._rows, *[self._key] * (not is_row)), indices_in(draft.stage, load)
        if self._places.setdefault(buffer, place) != place:
            raise _Misfit
        if any(not index.variables <= set(axes) for index in place):
            raise _Misfit
        if buffer not in self.rewritten:
            self.rewritten[buffer] = self._over(draft, axes, place)
        window = Window(buffer, tuple(axis.extent for axis in axes))
        return Load(window.name, tuple(map(Index.of, axes)), load.dtype)

    def _over(self, draft: Draft, axes: tuple[Variable, ...], place: tuple[Index, ...]) -> Draft:
        stage, reduced = draft.stage, draft.stage.reduce_axes
        assert stage.body
        if draft.kind == "matmul":
            reduced = (Variable("d", reduced[0].extent),)
        elif reduced:
            if [axis.extent for axis in reduced] != [self._key.extent]:
                raise _Misfit
            reduced = (self._key,)
        values = zip(stage.axes + stage.reduce_axes, (*place, *map(Index.of, reduced)), strict=True)
        body = rewrite(stage.body, dict(values), self._load)
        if not reduced:
            body = rewrite(body, {}, lambda load: self._mask(load, draft))
        stage = replace(stage, axes=axes, reduce_axes=reduced, body=body)
        return replace(draft, stage=stage, kind="inner")

    def _is_square(self, load: Load) -> bool:
        """Whether it has a value for each query and key, unless there is only one query."""
        wanted = {axis for axis in (self._rows[-1], self._key) if axis.extent != 1}
        return Window.of(load).buffer not in self._members and wanted <= variables(load)

    def _mask(self, load: Load, reader: Draft) -> Expression:
        """A mask that follows cheaply from vectors is computed where it is used. Stored, it would
        grow with the square of the length."""
        budget = _MOST_MASK_NODES

        def expanded(load: Load) -> Expression:
            nonlocal budget
            draft = self._drafts.get(Window.of(load).buffer)
            if not (draft and draft.kind == "map" and self._is_square(load) and budget > 0):
                return load
            stage = draft.stage
            assert stage.body
            is_plain = all(exact_indices(each) for each in (load, *stage.loads))
            if not is_plain or uses(stage.body, *MATH, "pow", "if") or divides_last_axis(stage):
                return load
            budget -= sum(not isinstance(node, Index) for node in walk(stage.body))
            values = dict(zip(stage.axes, indices_in(stage, load), strict=True))
            return rewrite(stage.body, values, expanded)

        value = expanded(load)
        is_private = self._readers.get(Window.of(load).buffer) == {reader.buffer}
        squares = sum(map(self._is_square, loads(value)))
        return value if budget >= 0 and squares <= is_private else load
