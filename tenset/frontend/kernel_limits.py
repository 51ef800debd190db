"""Where to cut a group of stages, so that no kernel's cost to build grows with the network.

A schedule may write any map into its readers. A stage that is read twice is then there twice, and
indices that pass through reshapes multiply, so both grow exponentially with the depth.
"""

from collections.abc import Iterator, Mapping, Sequence
from operator import gt
from typing import NamedTuple

from tenset.frontend.ledger import Draft
from tenset.frontend.tensor import Window, position
from tenset.program.expression import Expression, Load, Operation
from tenset.program.index import Index, flatten, nonlinear_count
from tenset.program.operations import MATH

_MATH_OPERATIONS = 8  # what a polynomial counts as


class _Extent(NamedTuple):
    """Of an expression with all maps written into it."""

    operations: int = 0
    depth: int = 0
    index_terms: int = 1


_LIMITS = _Extent(512, 64, 256)  # several times those of any usual layer
_MAX_BUFFERS = 128  # stages and arguments
_MAX_REDUCTIONS = 6  # each multiplies the sketches that the featurizer must prepare


def cuts_of(members: Sequence[Draft]) -> Iterator[str]:
    """The buffers that must be stored. `members` are a group's, producers first."""
    last_read = {buffer: at for at, draft in enumerate(members) for buffer, _ in draft.reads}
    reductions = {draft.buffer for draft in members if draft.stage.reduce_axes}
    extents: dict[str, _Extent] = {}
    behind: dict[str, set[str]] = {}
    at = reach = 0
    waist = None  # the last member that alone carries on all before it
    while at < len(members):
        draft = members[at]
        assert draft.stage.body
        sources = {buffer for buffer, _ in draft.reads}
        inside = sources & behind.keys()
        extent = _extent_of(draft.stage.body, draft, extents)
        buffers = sources.union(*(behind[each] for each in inside))
        counts = len(buffers), len((buffers | {draft.buffer}) & reductions)
        if inside and any(map(gt, (*extent, *counts), (*_LIMITS, _MAX_BUFFERS, _MAX_REDUCTIONS))):
            if waist is not None:
                inside, at = {members[waist].buffer}, waist + 1
                extents, behind, reach, waist = {}, {}, 0, None
            for buffer in inside & behind.keys():
                del extents[buffer], behind[buffer]
            yield from inside
            continue
        extents[draft.buffer] = _Extent() if draft.stage.reduce_axes else extent
        behind[draft.buffer] = buffers
        waist = at if reach <= at else waist
        at, reach = at + 1, max(reach, last_read.get(draft.buffer, 0))


def _extent_of(expression: Expression, reader: Draft, extents: Mapping[str, _Extent]) -> _Extent:
    if not isinstance(expression, Load | Operation):
        return _Extent()
    children = expression.indices if isinstance(expression, Load) else expression.operands
    parts = [_extent_of(child, reader, extents) for child in children]
    if isinstance(expression, Load):
        producer = extents.get(Window.of(expression).buffer, _Extent())
        terms = producer.index_terms * _growth(expression, reader)
        parts.append(producer._replace(index_terms=terms))
    own = _MATH_OPERATIONS if isinstance(expression, Operation) and expression.name in MATH else 1
    operations, depths, terms_of_parts = zip(*parts, strict=True)
    return _Extent(own + sum(operations), 1 + max(depths), max(terms_of_parts))


def _growth(load: Load, reader: Draft) -> int:
    """About how many times longer the indices of what it loads become, in its place."""
    indices = [index for index in load.indices if isinstance(index, Index)]
    stage, window = reader.stage, Window.of(load)
    if len(indices) < len(load.indices):
        return 1
    is_in_step = flatten(indices, window.shape) == position(stage.axes + stage.reduce_axes)
    return 1 if is_in_step else 2 + sum(map(nonlinear_count, indices))
