"""The last step of a reduction along a row: from the partial results in the lanes to one.

One after another, 64 of them would take longer than a short row itself. So they are combined as
whole vectors, and the last vector by halves.
"""

from typing import Any

from tvm import tirx

from tenset.backend.flow import Fixed, Flow, rejoined
from tenset.backend.work import Work
from tenset.program.dtype import INT32
from tenset.program.expression import Load, Operation, rewrite
from tenset.program.index import Index, Variable, flatten
from tenset.program.size import is_open

_MOST_PARTIALS = 128


def across_lanes(flow: Flow, work: Work, depth: int, fixed: Fixed, lanes: int) -> list[Any] | None:
    """A whole reduction from its loop at `depth`, if it is of that kind."""
    parts = [part for loop in work.loops[depth:] for part in loop.parts if part.extent != 1]
    if len(parts) != 1 or is_open(count := parts[0].extent) or count > _MOST_PARTIALS or count % 4:
        return None
    assert isinstance(work.value, Operation)
    terms = [
        x for x in work.value.operands if not (isinstance(x, Load) and x.tensor == work.tensor)
    ]
    match terms:
        case [Load(tensor, (Index() as offset,), dtype) as term] if (
            flow.values.buffers[tensor].home != "argument"
            and offset.stride(parts[0]) == 1
            and parts[0] not in work.offset.variables
            and (dtype.is_float or dtype == INT32)
            and not (work.guards or any(work.inside[depth:]))
        ):
            lane = Variable("lane", width := min(lanes, count & -count))
        case _:
            return None
    values, operation = flow.values, work.value
    vectors = [
        values.value(rewrite(term, {**fixed, parts[0]: Index.of(lane) + first}, rejoined), lane)
        for first in range(0, count, width)
    ]
    while len(vectors) > 1:
        vectors = [*vectors[2:], values.emitted(operation, vectors[:2])]
    (total,) = vectors
    while width > 1:
        total, width = values.keep(total), width // 2
        halves = [tirx.Shuffle([total], [*range(first, first + width)]) for first in (0, width)]
        total = values.emitted(operation, halves)
    place = values.index(flatten([work.offset.substitute(fixed)], [1]))
    return [
        *values.take_declarations(),
        tirx.BufferStore(values.tensors[work.tensor], total, [place]),
    ]
