"""Join the partial results of the threads that share a reduction.

Within a warp they are shuffled, and between warps they meet in shared memory. Either way the order
is fixed, so each run gives the same bits.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from tenset.backend.cuda.launch import BLOCK, Launch, reduction_threads
from tenset.backend.cuda.lines import BARRIER, Lines, block, loop
from tenset.program.gpus import WARP
from tenset.program.nest import Statement
from tenset.program.steps import BINDINGS

_MOST_UNROLLED, _LEAST_SPREAD = 16, 4


class Join(NamedTuple):
    axis: int
    results: int  # of each thread
    shuffled: int  # threads that join within a warp
    parts: int  # that then meet in shared memory
    is_for_all: bool  # whether others than the first thread go on with the result

    @property
    def is_spread(self) -> bool:
        """Whether the threads each add up another result's parts, for one more barrier."""
        return self.parts >= _LEAST_SPREAD and self.results >= _LEAST_SPREAD


def join_of(launch: Launch, statement: Statement) -> Join:
    (axis,), results = reduction_threads(statement), launch.partials(statement)
    size = launch.sizes[axis]
    has_whole_warps = axis == BLOCK[0] and launch.threads % WARP == 0
    shuffled = min(size, WARP) if has_whole_warps and 0 in (WARP % size, size % WARP) else 1
    names = list(launch.statements)  # each comes before those inside it
    others = (launch.statements[name] for name in names if not _is_in(launch, name, statement))
    is_for_all = any(each.annotation == axis for other in others for each in other.loops)
    return Join(axis, math.prod(x.extent for x in results), shuffled, size // shuffled, is_for_all)


def _is_in(launch: Launch, name: str, outer: Statement) -> bool:
    parent = launch.statements[name].parent
    return name == outer.stage.name or bool(parent and _is_in(launch, parent[0], outer))


def join_lines(
    launch: Launch, statement: Statement, parts: str, joined: Callable[[str, str], str]
) -> Lines:
    """`joined` gives the statement that joins its second argument into its first."""
    join, sizes, lines = join_of(launch, statement), launch.sizes, []
    if join.shuffled > 1:
        shuffle = "const auto other = __shfl_xor_sync(0xFFFFFFFF, partial[e], half);"
        head = f"for (int half = {join.shuffled // 2}; half; half /= 2)"
        steps = ["#pragma unroll", *block(head, [shuffle, joined("partial[e]", "other")])]
        lines += loop("e", join.results, steps)
    if join.parts == 1:
        return lines
    position, (x, y, z) = f"(int){BINDINGS[join.axis]}", (BINDINGS[each] for each in BLOCK)
    stride = math.prod(sizes[each] for each in BLOCK if each < join.axis)
    at_once, threads = launch.joined_at_once(statement), launch.threads
    lines += [
        f"const int thread = {x} + {sizes[BLOCK[0]]} * ({y} + {sizes[BLOCK[1]]} * {z});",
        f"const int first = thread - {position} * {stride};",
    ]
    first = f"{parts}[e % {at_once} * {threads} + first]"
    other = f"{parts}[e % {at_once} * {threads} + first + part * {stride * join.shuffled}]"
    is_short = join.parts <= _MOST_UNROLLED
    total = [
        f"auto total = {first};",
        *loop("part", join.parts, [joined("total", other)], is_short, first=1),
    ]
    spread = block(
        f"for (int e = {position}; e < {at_once}; e += {sizes[join.axis]})",
        [*total, f"{first} = total;"],
    )
    take = [f"partial[e] = {first};"] if join.is_spread else [*total, "partial[e] = total;"]
    for start in range(0, join.results, at_once):
        end, put = start + at_once, f"{parts}[e % {at_once} * {threads} + thread] = partial[e];"
        lines += [*loop("e", end, [put], first=start), BARRIER]
        lines += [*spread, BARRIER] * join.is_spread
        takers = f"if ({position} == 0)" * (not join.is_for_all)
        lines += [*block(takers, loop("e", end, take, first=start)), BARRIER]
    return lines
