"""The algorithms of program/routines.py as kernels. Each gives the threads and their lines."""

from tenset.backend.cuda.lines import Lines, block, loop
from tenset.backend.cuda.text import TYPES
from tenset.program.graph import Stage
from tenset.program.routines import RANKINGS


def routine(stage: Stage, source: Stage, x: str, y: str) -> tuple[int, Lines]:
    """`x` and `y` are the names of the two, and `job` that of a thread's number."""
    (outer, length, inner), kept = source.shape, stage.shape[1]
    jobs = length if stage.routine in RANKINGS else 1  # of one line
    line = f"job / {jobs * inner}"
    lines = [
        f"const {TYPES[source.dtype]} *from = {x} + {line} * {length * inner} + job % {inner};",
        f"{TYPES[stage.dtype]} *to = {y} + {line} * {kept * inner} + job % {inner};",
    ]
    own = _ranked(stage, source) if stage.routine in RANKINGS else _running(stage, inner)
    return outer * jobs * inner, lines + own


def _running(stage: Stage, inner: int) -> Lines:
    """One thread for each line, since the totals round in order."""
    sign = "+" if stage.routine == "running_sum" else "*"
    step = f"to[k * {inner}] = total = total {sign} from[k * {inner}];"
    first = f"{TYPES[stage.dtype]} total = to[0] = from[0];"
    return [first, *loop("k", stage.shape[1], [step], unrolls=False, first=1)]


def _ranked(stage: Stage, source: Stage) -> Lines:
    """Each element counts those that come before it, and gives up once it cannot be kept. It starts
    at its neighbours, so that a sorted line is quick too."""
    (_, length, inner), kept = source.shape, stage.shape[1]
    high, low = ("other", "mine") if stage.routine == "largest" else ("mine", "other")

    def is_above(a: str, b: str) -> str:  # a NaN is above all numbers, and level with another
        return f"(!({a} <= {b}) && {b} == {b})"

    compare = [
        f"const auto other = from[k * {inner}];",
        f"rank += {is_above(high, low)} || (k < place && !{is_above(low, high)});",
    ]
    sides = [
        *block("if (int k = place - gap; k >= 0)", compare),
        *block(f"if (int k = place + gap; k < {length})", compare),
    ]
    return [
        f"const int place = job / {inner} % {length};",
        f"const auto mine = from[place * {inner}];",
        "int rank = 0;",
        *block(f"for (int gap = 1; gap < {length} && rank < {kept}; gap++)", sides),
        f"if (rank < {kept}) to[rank * {inner}] = place;",
    ]
