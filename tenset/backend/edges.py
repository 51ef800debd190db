"""Along an open axis any tile may be the last, and hang over the edge. So a tile is written twice:

    if 6*i + 5 < rows:  all six rows, with no test
    else:               each row under a test of its own, and each vector under a mask

No size is too small for such a kernel, and it computes no row twice.
"""

from collections.abc import Iterable, Iterator, Set

from tenset.backend.work import Guard, Work
from tenset.program.nest import Loop
from tenset.program.region import interval
from tenset.program.size import is_open


def is_open_guard(guard: Guard) -> bool:
    return is_open(guard[1]) or bool(guard[0].sizes)


def edges_of(work: Work, depth: int, settled: Set[Guard]) -> dict[Guard, Guard]:
    """If a tile starts at this depth, its guards that one test can stand for, with that test."""
    rest = range(depth, len(work.loops))
    if any(is_open(work.loops[at].extent) for at in rest) or not all(
        work.loops[at].reduces or work.unrolled_size(at) for at in rest
    ):
        return {}
    around = (
        *work.statement.outer_loops,
        *(x for x in work.statement.loops if x not in work.loops[depth:]),
    )
    bound = {part for loop in around for part in loop.parts}
    if work.loops != work.statement.loops:  # a reduction's start, which is outside its loops
        bound -= {part for loop in work.statement.loops if loop.reduces for part in loop.parts}
    edges = {}
    for guard in _guards_in(work, max(depth - 1, 0)):
        inner = guard[0].variables - bound
        is_bounded = not is_open(*(each.extent for each in inner))
        if is_open_guard(guard) and guard not in settled and inner and is_bounded:
            first, reach = interval(guard[0], bound)
            edges[guard] = first + reach, guard[1]
    return edges


def row_ends(guards: Iterable[Guard], rows: Loop, columns: Loop) -> list[Guard]:
    """Those that hold for a row only if they do for all rows before it."""
    return [
        guard
        for guard in guards
        if len(rows.parts) == 1
        and guard[0].stride(rows.parts[0]) == 1
        and guard[0].variables.isdisjoint(columns.parts)
    ]


def _guards_in(work: Work, depth: int) -> Iterator[Guard]:
    yield from work.guards
    for inside in work.inside[depth:]:
        for each in inside:
            yield from _guards_in(each, 0)
