"""What the emitter has to write: each statement as a flat store, and how its loops are run."""

from dataclasses import dataclass, replace

from tenset.backend.round_trips import without_round_trips
from tenset.backend.storage import Buffer, flat_value, store_offset
from tenset.errors import ProgramError
from tenset.program.expression import Expression, Load, Operation, dots_added, unchecked, walk
from tenset.program.graph import REDUCERS, Stage, uses
from tenset.program.index import Index, Variable
from tenset.program.nest import Loop, LoopNest, Statement
from tenset.program.operators.contraction import contraction_of
from tenset.program.replay import identity_of
from tenset.program.size import is_open
from tenset.program.steps import Annotation

Guard = tuple[Index, int]  # holds where the index is below the limit


@dataclass(frozen=True)
class Work:
    """One store and the loops around it: a statement, or the start of its reduction."""

    tensor: str
    statement: Statement
    loops: tuple[Loop, ...]
    inside: tuple[tuple["Work", ...], ...]  # for each loop, the stages computed in it
    offset: Index
    value: Expression
    guards: tuple[Guard, ...]
    unroll_limit: int
    start: "Work | None" = None  # runs just outside the first reduction loop

    @property
    def is_chained(self) -> bool:
        """Whether one store has several dot products, each of which waits for the one before."""
        return any(dots_added(node)[1][1:] for node in walk(self.value))

    @property
    def unpacks(self) -> bool:
        """Whether its terms make floats of packed weights, which a tile's rows should share."""
        product = contraction_of(self.statement.stage)
        return bool(product and product.unpacks)

    def jobs(self, depth: int) -> list[Variable]:
        """The parts of the loops that threads share, if those start at `depth`."""
        parts = []
        for at, loop in enumerate(self.loops[depth:], depth):
            if not loop.is_shared or (loop.extent != 1 and self.unrolled_size(at)):
                break
            parts += [part for part in loop.parts if part.extent != 1]
        return parts

    def is_vector(self, depth: int) -> bool:
        loop, *inner = self.loops[depth:]
        return (
            loop.annotation == Annotation.VECTORIZE
            and not loop.reduces
            and not self.start
            and all(each.extent == 1 for each in inner)
            and not any(self.inside[depth:])
        )

    def unrolled_size(self, depth: int) -> int:
        """The stores that the loop at `depth` unrolls to; 0 if it stays a loop."""
        if depth == len(self.loops) or self.is_vector(depth):
            return 1
        loop = self.loops[depth]
        if is_open(loop.extent):
            return 0
        if loop.annotation == Annotation.UNROLL:
            return loop.extent * max(self.unrolled_size(depth + 1), 1)
        if loop.extent > 1 and (
            loop.annotation == Annotation.PARALLEL or loop.extent > self.unroll_limit
        ):
            return 0
        sizes = [each.unrolled_size(0) for each in self.inside[depth]]
        sizes.append(self.unrolled_size(depth + 1))
        size = loop.extent * sum(sizes) if all(sizes) else 0
        return size if loop.extent == 1 or size <= self.unroll_limit else 0


def work_inside(
    nest: LoopNest,
    parent: tuple[str, int] | None,
    buffers: dict[str, Buffer],
    unroll_limit: int = 0,
) -> tuple[Work, ...]:
    return tuple(
        _work_of(nest, statement, buffers, max(unroll_limit, statement.auto_unroll))
        for statement in nest.inside(parent)
    )


def _work_of(nest: LoopNest, statement: Statement, buffers: dict[str, Buffer], limit: int) -> Work:
    stage, loops = statement.stage, statement.loops
    assert statement.value
    offset, value = store_offset(statement, buffers), flat_value(statement.value, buffers)
    value = _with_products(without_round_trips(value), stage)
    inside = tuple(work_inside(nest, (stage.name, at), buffers, limit) for at in range(len(loops)))
    work = Work(stage.name, statement, loops, inside, offset, value, statement.guards, limit)
    if not stage.reduce_axes:
        return work
    if any(part in offset.variables for loop in loops if loop.reduces for part in loop.parts):
        raise ProgramError(f"{statement.name} fuses a reduction's loop with another kind")
    first = next(position for position, loop in enumerate(loops) if loop.reduces)
    spatial = tuple(loop for loop in loops[first:] if not loop.reduces)
    start = replace(work, loops=spatial, inside=((),) * len(spatial), value=identity_of(stage))
    value, guards = _skipping(value, start.value, loops)
    total, work = (
        Load(stage.name, (offset,), stage.dtype),
        replace(work, guards=work.guards + guards),
    )
    # The first operand of `min` or `max` is tested for a NaN, which must not wait for the total.
    operands = (value, total) if stage.reducer in ("min", "max") else (total, value)
    return replace(work, value=unchecked(REDUCERS[stage.reducer], *operands), start=start)


def _skipping(
    term: Expression, identity: Expression, loops: tuple[Loop, ...]
) -> tuple[Expression, tuple[Guard, ...]]:
    """`if(i < n, term, identity)` as a guard around the loops inside i's, where i is reduced."""
    summed = {part for loop in loops if loop.reduces for part in loop.parts}
    lanes = {
        part for loop in loops if loop.annotation == Annotation.VECTORIZE for part in loop.parts
    }
    if not (isinstance(term, Operation) and term.name == "if" and term.operands[2] == identity):
        return term, ()
    guards, tests = [], [term.operands[0]]
    while tests:
        match tests.pop():
            case Operation("and", both):
                tests += both
            case Operation("lt", (Index() as index, Index(limit, ()))) if (
                index.variables & summed and (is_open(limit) or not index.variables & lanes)
            ):
                guards.append((index, limit))
            case _:
                return term, ()
    return term.operands[1], tuple(guards)


def _with_products(value: Expression, stage: Stage) -> Expression:
    """Renames to "product" each `mul` that may be fused with the sum that reads it.

    Those are a contraction's own, whose order of adding is open anyway, and Winograd's, the only
    stages that `pick`. Elsewhere `a * b - a * b` must be 0.
    """
    assert stage.body
    if uses(stage.body, "pick"):
        return _all_products(value)
    if stage.reducer == "sum" and isinstance(value, Operation):
        if value.name == "if":  # a missing tap, or the tail of an rfactor
            condition, inside, outside = value.operands
            return replace(value, operands=(condition, _with_products(inside, stage), outside))
        if value.name == "mul" and uses(stage.body, "mul"):
            return replace(value, name="product")
    return value


def _all_products(value: Expression) -> Expression:
    if not isinstance(value, Operation):
        return value
    name = "product" if value.name == "mul" else value.name
    return Operation(name, tuple(map(_all_products, value.operands)), value.dtype)
