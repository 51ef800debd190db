"""The sum of products at the heart of a matmul or a convolution."""

from typing import NamedTuple

from tenset.program.expression import (
    Constant,
    Expression,
    Load,
    Operation,
    loads,
    unwidened,
    variables,
)
from tenset.program.graph import ComputeGraph, Stage
from tenset.program.index import Index, Variable


class Contraction(NamedTuple):
    stage: Stage  # its type is the sum's. Either operand may be narrower, and is then widened
    first: Load
    second: Load  # a weight, if either is

    @property
    def row_axes(self) -> list[Variable]:
        """The axes along which the second operand stays the same."""
        return [axis for axis in self.stage.axes[:-1] if axis not in variables(self.second)]

    @property
    def is_depthwise(self) -> bool:
        last = self.stage.axes[-1]
        return any(isinstance(index, Index) and index.stride(last) for index in self.first.indices)


def term_of(stage: Stage) -> Expression | None:
    """A reduction's body, less any test of its indices that skips some terms."""
    match stage.body:
        case Operation("if", (test, Operation("mul") as term, Constant(0))) if not loads(test):
            return term
    return stage.body


def contraction_of(stage: Stage) -> Contraction | None:
    match stage.reducer, term_of(stage):
        case "sum", Operation("mul", factors) if stage.axes:
            first, second = map(unwidened, factors)
            if (
                isinstance(first, Load)
                and isinstance(second, Load)
                and all(isinstance(index, Index) for index in first.indices + second.indices)
            ):
                return Contraction(stage, first, second)
    return None


def epilogue_of(graph: ComputeGraph, stage: Stage) -> list[Stage] | None:
    """The stages that follow from `stage`, if all of them go element by element."""
    following = [stage]
    for later in graph.stages:
        reads = [load for load in later.loads if load.tensor in {s.name for s in following}]
        if reads:
            own = tuple(map(Index.of, later.axes))
            if (
                later.reduce_axes
                or later.shape != stage.shape
                or any(load.indices != own for load in reads)
            ):
                return None
            following.append(later)
    return following[1:]
