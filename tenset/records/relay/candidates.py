"""The graphs that Relay may have emitted for some shapes and an outline, likeliest first.

An outline has a letter for each stage, in the order in which steps number them (see `epilogue.py`).
A key lists its inputs' shapes in that same order, and then the output's.
"""

from collections.abc import Iterator, Sequence

from tenset.program.graph import ComputeGraph, Stage
from tenset.records.relay.blocked import blocked_convolutions, packed_convolutions
from tenset.records.relay.convolution import convolutions
from tenset.records.relay.epilogue import ELEMENTWISE, INLINED, INPUT, REDUCTION, fused, is_operand
from tenset.records.relay.matmul import matmuls
from tenset.records.relay.reduction import means, pools, softmaxes
from tenset.records.relay.window import Shape
from tenset.records.relay.winograd import winograd_convolutions

MAX_RANK = 6
_MAX_LEADING_OPERANDS = 3
# Each takes the inputs from its own on, the output, and the extents that the steps recorded.
_OPERATORS = (
    convolutions,
    blocked_convolutions,
    packed_convolutions,
    winograd_convolutions,
    matmuls,
    softmaxes,
    pools,
    means,
)


def candidates(shapes: Sequence[Shape], outline: str, extents: Shape) -> Iterator[ComputeGraph]:
    *inputs, output = shapes
    starts = [position for position, kind in enumerate(outline) if kind == INPUT]
    if len(starts) != len(inputs):
        return
    for leading, start in enumerate(starts[: _MAX_LEADING_OPERANDS + 1]):
        if REDUCTION in outline[:start] or not all(is_operand(s, output) for s in inputs[:leading]):
            return
        for operator in _OPERATORS:
            for core in operator(inputs[leading:], output, extents):
                if graph := around(core, start, outline, inputs):
                    yield graph


def around(
    core: Sequence[Stage], start: int, outline: str, inputs: Sequence[Shape]
) -> ComputeGraph | None:
    """The whole graph, if the outline has the core's stages from `start` on."""
    kinds = "".join(REDUCTION if s.reduce_axes else ELEMENTWISE if s.body else INPUT for s in core)
    end = start + len(core)
    if REDUCTION not in outline:  # the steps do not tell
        kinds = kinds.replace(REDUCTION, ELEMENTWISE)
    if outline[start:end].replace(INLINED, ELEMENTWISE) != kinds:
        return None
    operands = [*inputs[: outline[:start].count(INPUT)], *inputs[outline[:end].count(INPUT) :]]
    return fused(core, outline[:start], outline[end:], operands)


def shapes_in(numbers: Shape, inputs: int) -> Iterator[list[Shape]]:
    """The ways to cut a flat key into operands, data, perhaps a weight, operands and the output."""
    for dropped in range(3):  # the axes that a reduction takes away
        for rank in range(min(MAX_RANK, len(numbers) // 2), 0, -1):
            rest, output = numbers[:-rank], numbers[-rank:]
            for leading in range(min(inputs, _MAX_LEADING_OPERANDS + 1)):
                operand = list(dict.fromkeys([rank, 1, *range(rank - 1, -1, -1)]))
                second = list(dict.fromkeys([rank, rank + 1, *operand]))
                ranks = [*[operand] * leading, [rank + dropped], second, *[operand] * inputs]
                for shapes in _cut(rest, ranks[:inputs], output, leading):
                    yield [*shapes, output]


def _cut(
    numbers: Shape, ranks: Sequence[Sequence[int]], output: Shape, data: int
) -> Iterator[list[Shape]]:
    """`data` counts the shapes before the data's. It and the next need not be operands."""
    if len(numbers) > sum(map(max, ranks)):
        return
    if not ranks:
        yield []
        return
    for rank in ranks[0]:
        shape = numbers[:rank]
        if len(shape) == rank and (data in (0, -1) or is_operand(shape, output)):
            for others in _cut(numbers[rank:], ranks[1:], output, data - 1):
                yield [shape, *others]
