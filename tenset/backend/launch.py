"""A parallel loop as TIR: which jobs a task does, and what the thread pool is told beforehand.

TVM would give each task ceil(jobs / count), so 20 jobs would leave 8 of 18 tasks empty. Here task i
does those from `i * jobs // count` on. Such shares differ by one job at most, and they nest: tasks
k*i to k*i + k - 1 of k*count make up task i of count. runtime/driver/team.c relies on that.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from tvm import tirx

from tenset.backend.executable import ANNOUNCE
from tenset.backend.values import Values, flat_buffer, integer, sequence

_ENDLESS = 1 << 40
_UNKNOWN_TURNS = 256  # rather too many, or a large kernel could be left with too few threads

Stores = Any  # a float, or a float64 of TIR if it depends on open sizes


def launch(jobs: Any, job_stores: Stores, share: Callable[[Any, Any], list[Any]]) -> list[Any]:
    """`share(first, end)` does a range of the jobs, which may be empty."""
    found, counter = flat_buffer("tasks", "int64", 2), tirx.Var("task", "int64")
    task, following = (tirx.BufferLoad(found, [integer(at)]) for at in range(2))
    # TIR has no name for the task or the count. But a strided loop counts task, task + count, ...
    two_turns = tirx.IfThenElse(
        task < 0,
        tirx.BufferStore(found, counter, [integer(0)]),
        sequence(
            [tirx.BufferStore(found, counter, [integer(1)]), tirx.Evaluate(tirx.break_loop())]
        ),
    )
    strided = tirx.For(counter, integer(0), integer(_ENDLESS), tirx.ForKind.PARALLEL, two_turns)
    first, end = tirx.Var("first", "int64"), tirx.Var("end", "int64")
    body = [
        tirx.AllocBuffer(found),
        *(tirx.BufferStore(found, integer(-1), [integer(at)]) for at in range(2)),
        tirx.AttrStmt(0, "pragma_parallel_stride_pattern", 1, strided),
        tirx.Bind(first, tirx.Div(task * jobs, following - task)),
        tirx.Bind(end, tirx.Div((task + 1) * jobs, following - task)),
        *share(first, end),
    ]
    stores = _real(jobs) * _real(job_stores)
    return [
        tirx.Evaluate(tirx.call_extern("int32", ANNOUNCE, jobs, stores)),
        tirx.AttrStmt(0, "pragma_parallel_launch_point", 1, sequence(body)),
    ]


def stores_in(statement: Any, values: Values) -> Stores:
    """About how many stores it makes, of vectors or scalars. Each term of a sum is one, and so is
    each shared value of a formula, which makes this a rough measure of work."""
    match statement:
        case tirx.BufferStore():
            return 1.0
        case tirx.SeqStmt():
            return _joined([stores_in(each, values) for each in statement.seq], sum, tirx.Add)
        case tirx.IfThenElse():
            sides = (
                each for each in (statement.then_case, statement.else_case) if each is not None
            )
            return _joined([stores_in(each, values) for each in sides], max, tirx.Max)
        case tirx.For() | tirx.While():
            factors = _turns(statement, values), stores_in(statement.body, values)
            if all(isinstance(each, float) for each in factors):
                return factors[0] * factors[1]
            return tirx.Mul(*map(_real, factors))
        case tirx.AttrStmt():
            return stores_in(statement.body, values)
    return 0.0


def _turns(loop: Any, values: Values) -> Stores:
    if isinstance(loop, tirx.For):
        if isinstance(loop.extent, tirx.IntImm):
            return float(loop.extent.value)
        if any(loop.extent.same_as(each.var) for each in values.parameters.bindings):
            return _real(loop.extent)
    return float(_UNKNOWN_TURNS)


def _joined(parts: list[Stores], of_numbers: Callable[..., float], of_two: Any) -> Stores:
    known = of_numbers([0.0, *(each for each in parts if isinstance(each, float))])
    others = [each for each in parts if not isinstance(each, float)]
    return reduce(of_two, others, _real(known)) if others else known


def _real(number: Any) -> Any:
    """Unlike an integer, it cannot overflow."""
    if isinstance(number, float):
        return tirx.const(number, "float64")
    return tirx.Cast("float64", number)


def loop_over(job: Any, first: Any, end: Any, body: Any) -> list[Any]:
    """The plainest share."""
    return [tirx.For(job, first, end - first, tirx.ForKind.SERIAL, body)]
