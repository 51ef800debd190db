"""One thread's run of jobs, as the program's own loops with their bounds clipped.

Jobs 5 to 10 of `for i in 4: for j in 3` are i = 1 from j = 2, all of i = 2, and i = 3 up to j = 1.
So no job divides to find its place, and what an inner loop leaves unchanged is computed outside it.
"""

import math
from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tenset.backend.values import Values, integer
from tenset.program.index import Index, Variable, flatten
from tenset.program.size import greatest


class Share:
    def __init__(self, values: Values, parts: Sequence[Variable]) -> None:
        self._values, self.parts = values, list(parts)
        # For each part: where the run starts and ends, counted in all iterations of its loop.
        self._ends = [(tirx.Var("first", "int64"), tirx.Var("last", "int64")) for _ in parts]

    def bindings(self, begin: Any, end: Any) -> list[Any]:
        """What comes before its loops, for the jobs from `begin` to before `end`."""
        statements = []
        for depth, (first, last) in enumerate(self._ends):
            inner = math.prod(part.extent for part in self.parts[depth + 1 :])
            jobs = self._values.size(greatest(inner, 1))
            statements.append(tirx.Bind(first, tirx.Div(begin, jobs)))
            statements.append(tirx.Bind(last, tirx.Div(end + jobs - integer(1), jobs)))
        return statements

    def bounds(self, part: Variable) -> tuple[Any, Any]:
        """The start and the end of its loop, which depend on the loops around it."""
        depth = self.parts.index(part)
        outer = self.parts[:depth]
        passed = flatten(map(Index.of, outer), (each.extent for each in outer)) * part.extent
        (first, last), before = self._ends[depth], self._values.index(passed)
        return (
            tirx.Max(first - before, integer(0)),
            tirx.Min(last - before, self._values.size(part.extent)),
        )
