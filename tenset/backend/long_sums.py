"""Keep a long float32 sum from drifting, whatever its schedule.

    total = 0 (float64);  sum = 0
    for k:
      if k % period == 0:  total += sum;  sum = 0
      sum += term
    sum = total + sum

So the inner loop stays as fast as it was, and no float32 sum has over a few hundred terms.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tenset.backend.storage import Buffer
from tenset.backend.work import Work
from tenset.program.dtype import FLOAT32, FLOAT64
from tenset.program.expression import Constant, Expression, Load, apply, cast
from tenset.program.graph import LONG_SUM
from tenset.program.index import Index, flatten
from tenset.program.nest import Loop
from tenset.program.size import bounds, is_at_most, is_below

_SHORT_SUM = 256
_STACK_BYTES = 16 << 10  # for one stage's totals; a register tile's need 4 KiB


class LongSum(NamedTuple):
    totals: Buffer  # one for each sum that is under way
    start: Work  # with the sums' own start
    loop: Loop  # whose iterations begin with a transfer, where it is due
    is_due: tuple[Index, int]  # a guard
    transfer: tuple[Work, Work]
    finish: Work  # after the first reduction loop


def long_sum_of(work: Work, stays_within: Callable[[int, int], bool]) -> LongSum | None:
    """`stays_within` says whether a count, which may be open, can be taken not to pass a limit."""
    stage, loops, start = work.statement.stage, work.loops, work.start
    terms = [
        math.prod(each.extent for each in loops[at:] if each.reduces) for at in range(len(loops))
    ]
    is_sum = (stage.reducer, stage.dtype) == ("sum", FLOAT32)
    if not (start and is_sum) or stays_within(terms[0], LONG_SUM):
        return None
    depth = max(at for at, count in enumerate(terms) if not is_at_most(count, _SHORT_SUM))
    period = max(_SHORT_SUM // bounds((*terms, 1)[depth + 1])[1], 1)
    step = flatten(map(Index.of, loops[depth].parts), (part.extent for part in loops[depth].parts))
    parts = [part for loop in start.loops for part in loop.parts]
    shape = tuple(part.extent for part in parts)
    is_large = is_below(_STACK_BYTES, FLOAT64.itemsize * math.prod(shape))
    totals = Buffer("heap" if is_large else "stack", FLOAT64, shape, ())
    total, running = (
        (f"{work.tensor} total", flatten(map(Index.of, parts), shape)),
        (work.tensor, work.offset),
    )
    both = apply(
        "add", Load(total[0], total[1:], FLOAT64), cast(Load(running[0], running[1:]), FLOAT64)
    )

    def store(tensor: str, offset: Index, value: Expression, first: int = 0) -> Work:
        spatial = tuple(loop for loop in start.loops if loop in loops[first:])
        inside = ((),) * len(spatial)
        return replace(
            start, tensor=tensor, loops=spatial, inside=inside, offset=offset, value=value
        )

    return LongSum(
        totals,
        store(*total, Constant(0, FLOAT64)),
        loops[depth],
        (step % period, 1),
        (store(*total, both, depth), store(*running, Constant(0), depth)),
        store(*running, cast(both, FLOAT32)),
    )
