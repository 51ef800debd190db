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
from tenset.program.size import greatest, is_at_most

_SHORT_LOOP = 16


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

    def loop(self, part: Variable, counter: Any, body: Any) -> Any:
        """Its bounds depend on the counters of the loops around it."""
        depth, extent = self.parts.index(part), self._values.size(part.extent)
        outer = self.parts[:depth]
        passed = flatten(map(Index.of, outer), (each.extent for each in outer)) * part.extent
        start, end = (each - self._values.index(passed) for each in self._ends[depth])
        if part == self.parts[-1] and is_at_most(part.extent, _SHORT_LOOP):
            # From a start that varies, LLVM may step each of a tile's pointers on its own.
            test = tirx.IfThenElse(tirx.all(start <= counter, counter < end), body, None)
            return tirx.For(counter, integer(0), extent, tirx.ForKind.SERIAL, test)
        start = tirx.Max(start, integer(0))
        return tirx.For(counter, start, tirx.Min(end, extent) - start, tirx.ForKind.SERIAL, body)
