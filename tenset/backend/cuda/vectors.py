"""Which loads and stores of a vectorized loop can each be one instruction."""

from collections.abc import Iterator
from typing import NamedTuple

from tenset.backend.cuda.launch import VECTOR
from tenset.backend.work import Guard, Work
from tenset.program.dtype import FLOAT32
from tenset.program.expression import (
    TRUE,
    Constant,
    Expression,
    Load,
    Operation,
    all_of,
    apply,
    loads,
    variables,
)
from tenset.program.index import Index, Nonlinear, Variable
from tenset.program.steps import Annotation


class VectorLoad(NamedTuple):
    """It stands for `part` of a value."""

    part: Expression
    load: Load
    condition: Expression  # the same for all lanes; the load is made only where it holds
    otherwise: Constant


def lane_of(work: Work) -> Variable | None:
    """That of its innermost loop, if an instruction has so many, and no guard parts them."""
    loops = [at for at, loop in enumerate(work.loops) if loop.extent > 1]
    if not loops or any(work.inside[loops[-1] :]):
        return None
    loop = work.loops[loops[-1]]
    lane = max(loop.parts, key=lambda part: part.extent)
    fits = loop.annotation == Annotation.VECTORIZE and lane.extent == loop.extent in (2, VECTOR)
    return lane if fits and all(_holds_alike(guard, lane) for guard in work.guards) else None


def first_lane(index: Index, lane: Variable) -> Index:
    return index.substitute({lane: Index()})


def is_multiple(index: Index, count: int) -> bool:
    def is_atom(atom: Variable | Nonlinear) -> bool:
        if isinstance(atom, Variable) or atom.kind == "//":
            return False
        return atom.constant % count == 0 and is_multiple(atom.operand, count)

    terms = index.terms
    return index.constant % count == 0 and all(f % count == 0 or is_atom(x) for x, f in terms)


def is_vector(offset: Expression, lane: Variable) -> bool:
    """Whether the lanes are neighbours in memory, and aligned as a whole."""
    return (
        isinstance(offset, Index)
        and offset.stride(lane) == 1
        and is_multiple(first_lane(offset, lane), lane.extent)
    )


def _holds_alike(guard: Guard, lane: Variable) -> bool:
    """`4*i + lane < 128` does, and `4*i + lane < 130` does not."""
    rest = guard[0] - guard[1]
    return rest.stride(lane) == 0 or is_vector(rest, lane) or is_vector(-1 - rest, lane)


def _for_all_lanes(condition: Expression, lane: Variable) -> Expression | None:
    match condition:
        case _ if lane not in variables(condition) and not loads(condition):
            return condition
        case Operation("and", (first, second)):
            both = [x for each in (first, second) if (x := _for_all_lanes(each, lane))]
            return all_of(*both) if both[1:] else None
        case Operation("lt" | "le" as name, (Index() as a, Index() as b)):
            if _holds_alike((a - b, int(name == "le")), lane):
                return apply(name, first_lane(a, lane), first_lane(b, lane))
    return None


def vector_loads(
    value: Expression, lane: Variable, when: Expression = TRUE
) -> Iterator[VectorLoad]:
    def is_one(load: Load) -> bool:
        return load.dtype == FLOAT32 and is_vector(load.indices[0], lane)

    match value:
        case Load() if is_one(value):
            yield VectorLoad(value, value, when, Constant(0))
        case Operation("if", (test, then, otherwise)):
            if not (condition := _for_all_lanes(test, lane)):
                return
            # As one, or choosing would wait for the load.
            if isinstance(then, Load) and isinstance(otherwise, Constant) and is_one(then):
                yield VectorLoad(value, then, all_of(when, condition), otherwise)
            else:
                yield from vector_loads(then, lane, all_of(when, condition))
                yield from vector_loads(otherwise, lane, all_of(when, apply("not", condition)))
        case Operation(name, operands) if name not in ("pick", "and", "or"):
            for operand in operands:
                yield from vector_loads(operand, lane, when)


def with_lanes(
    value: Expression, lane: Variable, lanes: dict[VectorLoad, Load], when: Expression = TRUE
) -> Expression:
    """With what `lanes` has in place of each of those loads' parts."""
    for each, load in lanes.items():
        if each.part == value and each == next(vector_loads(value, lane, when), None):
            return load
    match value:
        case Operation("if", (test, then, otherwise), dtype):
            if condition := _for_all_lanes(test, lane):
                then = with_lanes(then, lane, lanes, all_of(when, condition))
                otherwise = with_lanes(
                    otherwise, lane, lanes, all_of(when, apply("not", condition))
                )
                return Operation("if", (condition, then, otherwise), dtype)
        case Operation(name, operands, dtype):
            return Operation(name, tuple(with_lanes(x, lane, lanes, when) for x in operands), dtype)
    return value
