"""Which packed weights to prefetch, so that the next block arrives while this one is in use."""

import math
from collections.abc import Callable, Mapping

from tenset.backend.storage import Buffer
from tenset.program.index import Index, flatten
from tenset.program.nest import Loop, Statement
from tenset.program.size import ceil_divide
from tenset.program.steps import PREFETCH, PREFETCH_WITHIN

LINE_BYTES = 64
_LINES_AHEAD = 64  # in a weight that is read only once
_LINES_AHEAD_IN_BLOCK = 96
_MAX_LINES = 8


def prefetches(
    statement: Statement, loop: Loop, buffers: Mapping[str, Buffer], typical: Callable[[int], int]
) -> list[tuple[str, Index]]:
    """(tensor, offset) of the lines to ask for in each iteration of `loop`.

    A block of weights is read once for each iteration of the nearest outer loop that does not move
    it. Each of those passes asks for an equal share of the next block, which keeps memory busy all
    the time, instead of only in the first pass.

    Nothing has asked for a thread's first block, and on many cores that may be its only one. So
    with `PREFETCH_WITHIN` each iteration also asks for what lies a little ahead in its own block.
    """
    loops = statement.outer_loops + statement.loops[: statement.loops.index(loop) + 1]
    around = [part for each in loops for part in each.parts if part.extent != 1]
    requests = []
    for tensor, buffer in buffers.items():
        if not buffer.packing or not around or around[-1] not in buffer.packing.axes:
            continue
        axes, line = buffer.packing.axes, LINE_BYTES // buffer.dtype.itemsize
        start = buffer.packing.offset.substitute({a: Index() for a in axes if a not in around})
        consumed = start.stride(around[-1]) or 0
        reusing = [number for number, part in enumerate(around) if part not in axes]
        if reusing and loop.pragmas[PREFETCH] == PREFETCH_WITHIN:
            lines = min(ceil_divide(typical(consumed), line), _MAX_LINES)
            requests += [(tensor, start + (_LINES_AHEAD_IN_BLOCK + n) * line) for n in range(lines)]
        if reusing:
            block = around[reusing[-1] + 1 :]
            first = reusing[-1]
            while first - 1 in reusing:
                first -= 1
            passes = around[first : reusing[-1] + 1]
            share = ceil_divide(consumed, math.prod(part.extent for part in passes))
            progress = flatten(map(Index.of, passes + block), (p.extent for p in passes + block))
            next_block = consumed * math.prod(part.extent for part in block)
            start = start.substitute(dict.fromkeys(block, Index())) + next_block + progress * share
        else:
            start, share = start + _LINES_AHEAD * line, consumed
        lines = min(ceil_divide(typical(share), line), _MAX_LINES)
        requests += [(tensor, start + number * line) for number in range(lines)]
    return requests
