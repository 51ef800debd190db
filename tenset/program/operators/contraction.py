"""The sum of products at the heart of a matmul or a convolution."""

from typing import NamedTuple

from tenset.program.dots import DOTS, GROUP, Dot
from tenset.program.expression import (
    Constant,
    Expression,
    Load,
    Operation,
    loads,
    unwidened,
    variables,
    walk,
)
from tenset.program.graph import ComputeGraph, Stage
from tenset.program.index import Index, Nonlinear, Variable


class Contraction(NamedTuple):
    stage: Stage  # its type is the sum's. Either operand may be narrower, and is then widened
    first: Load
    second: Load  # a weight, if either is. If it is packed, there are scales beside it

    @property
    def dots(self) -> list[Dot]:
        """Those of one iteration."""
        return [DOTS[each.name] for each in _dots_in(self.stage)]

    @property
    def is_integer(self) -> bool:
        return self.stage.dtype.is_integer or bool(self.dots)

    @property
    def is_quantized(self) -> bool:
        return bool(self.dots) or (
            self.second.dtype.is_integer and self.second.dtype != self.stage.dtype
        )

    @property
    def unpacks(self) -> bool:
        """Whether it multiplies floats by weights that are stored as integers."""
        return self.is_quantized and not self.is_integer

    @property
    def registers(self) -> tuple[int, int]:
        """Beside those of the sums: the spare ones, and those for each vector of `second`."""
        dots = self.dots
        spare = max((dot.spare_registers for dot in dots), default=0)
        return spare, sum(dot.second_registers for dot in dots) or 1

    @property
    def products(self) -> int:
        """The multiply-adds of one iteration. A weight that is taken in halves counts once."""
        words = {word for dot in _dots_in(self.stage) for word in loads(dot)}
        return GROUP * sum(word.tensor == self.first.tensor for word in words) or 1

    @property
    def row_axes(self) -> list[Variable]:
        """The axes along which the second operand stays the same."""
        return [axis for axis in self.stage.axes[:-1] if axis not in variables(self.second)]

    @property
    def is_depthwise(self) -> bool:
        last = self.stage.axes[-1]
        return any(isinstance(index, Index) and index.stride(last) for index in self.first.indices)

    @property
    def is_pointwise(self) -> bool:
        """Whether each pixel's filters read all of its channels, and no other pixel's."""
        *pixel, _ = map(Index.of, self.stage.axes)
        return self.first.indices == (*pixel, Index.of(self.stage.reduce_axes[-1]))

    @property
    def group(self) -> int:
        """The filters that read the same channels: 12 for `f // 12 * 8 + c`. 0 without groups."""
        channels = (index for index in self.first.indices[-1:] if isinstance(index, Index))
        for atom, _ in (term for channel in channels for term in channel.terms):
            if isinstance(atom, Nonlinear) and atom[:2] == ("//", Index.of(self.stage.axes[-1])):
                return atom.constant
        return 0

    def taps_along(self, axis: Variable) -> Variable | None:
        """The window's axis that slides along one of the output's."""
        for index in self.first.indices[:-1]:
            if isinstance(index, Index) and index.stride(axis):
                return next((x for x in self.stage.reduce_axes if index.stride(x)), None)
        return None


def term_of(stage: Stage) -> Expression | None:
    """A reduction's body, less any test of its indices that skips some terms."""
    match stage.body:
        case Operation("if", (test, Operation("mul") as term, Constant(0))) if not loads(test):
            return term
    return stage.body


def contraction_of(stage: Stage) -> Contraction | None:
    match stage.reducer, stage.axes and _operands(stage):
        case "sum", (Load() as first, Load() as second) if all(
            isinstance(index, Index) for index in first.indices + second.indices
        ):
            return Contraction(stage, first, second)
    return None


def separable_products(graph: ComputeGraph) -> list[Contraction]:
    """All its reductions, if they are depthwise and pointwise convolutions of floats; else none."""
    reductions = [stage for stage in graph.stages if stage.reduce_axes]
    products = [x for x in map(contraction_of, reductions) if x and x.stage.dtype.is_float]
    kinds = {(x.is_depthwise, x.is_pointwise, x.is_quantized) for x in products}
    is_mixed = kinds == {(True, False, False), (False, True, False)}
    return products if is_mixed and len(products) == len(reductions) else []


def _dots_in(stage: Stage) -> list[Operation]:
    nodes = walk(stage.body) if stage.body else ()
    return [node for node in nodes if isinstance(node, Operation) and node.name in DOTS]


def _operands(stage: Stage) -> tuple[Expression, ...]:
    match term_of(stage):
        case Operation(name, operands) if name in DOTS:
            return operands
        case Operation("mul") if dots := _dots_in(stage):  # of blocks, whose weights come first
            return tuple(loads(dots[0]))[::-1]
        case Operation("mul", (first, Operation("mul", (unpacked, _)))) if stage.dtype.is_float:
            return first, *[load for load in loads(unpacked) if load.dtype.is_integer][:1]
        case Operation("mul", factors):
            return tuple(map(unwidened, factors))
    return ()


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
