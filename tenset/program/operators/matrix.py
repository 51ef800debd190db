"""A product as matrices, which is how a GPU's blocks tile it.

    left[row, k] = pad[0, row // 56 + k // 192, row % 56 + k // 64 % 3, k % 64]
    right[k, column] = weight[column, k % 64, k // 192, k // 64 % 3]
    conv[row, column] = sum over k of left[row, k] * right[k, column]

Nothing stores `left` or `right` whole: a block computes its tile of each into shared memory.
"""

import math
from collections.abc import Iterator
from itertools import groupby

from tenset.program.dtype import FLOAT32
from tenset.program.expression import Expression, Load, Operation, apply, loads, rewrite, variables
from tenset.program.graph import ComputeGraph, Stage, inline, label, unique_name
from tenset.program.index import Index, Variable, flatten, unflatten
from tenset.program.operators.contraction import Contraction, epilogue_of

MATRIX = "matrix"
_SIDES = "left", "right"
_FAR = 1 << 40

Readers = tuple[bool, ...]  # whether each operand changes along an axis


def matrix_variant(graph: ComputeGraph, contraction: Contraction) -> dict[str, ComputeGraph]:
    """None unless each operand has an axis that the other lacks, one of them the output's last."""
    stage, *operands = contraction
    is_plain = stage.dtype == FLOAT32 and stage.body == Operation("mul", tuple(operands))
    if not is_plain or stage.iterations == stage.size:
        return {}
    runs, values = _runs(contraction)
    column = next(reversed(runs), None)
    rows = [axis for axis in runs if column and runs[axis] == runs[column][::-1]]
    if not column or sum(runs[column]) != 1 or not rows:
        return {}
    depth = Variable("k", stage.iterations // stage.size)
    terms = unflatten(Index.of(depth), (axis.extent for axis in stage.reduce_axes))
    summed = values | dict(zip(stage.reduce_axes, terms, strict=True))
    row, sides = max(rows, key=lambda axis: axis.extent), []
    for name, own in zip(_SIDES, (row, column), strict=True):
        load = rewrite(operands[runs[own].index(True)], summed)
        batch = [axis for axis in runs if axis != own and axis in variables(load)]
        last = _last_axes(graph, load, *((own, depth) if own == row else (depth, own)))
        sides.append(Stage(unique_name(name, graph.by_name), (*batch, *last), FLOAT32, load))
    term = apply("mul", *(side(*map(Index.of, side.axes)) for side in sides))
    name = unique_name("product", graph.by_name) if stage is graph.output else stage.name
    product = Stage(name, tuple(runs), FLOAT32, term, (depth,), "sum")
    output = _output(graph, stage, product, [values[axis] for axis in stage.axes])
    stages = [*graph.stages, *sides, product, output]
    return {MATRIX: ComputeGraph.of(stages, graph.arguments, graph.flops)}


def is_matrix(graph: ComputeGraph) -> bool:
    return bool(graph.task_flops) and (*map(label, graph.main_stage.producers),) == _SIDES


def _runs(contraction: Contraction) -> tuple[dict[Variable, Readers], dict[Variable, Index]]:
    """Neighbouring axes along which the same operands change become one, and filters in groups
    become two. It returns the new axes, and the old ones in terms of them."""
    stage, *operands = contraction
    digits, values = list(stage.axes), {axis: Index.of(axis) for axis in stage.axes}
    if (group := contraction.group) and stage.shape[-1] % group == 0:
        digits[-1:] = Variable("#group", stage.shape[-1] // group), Variable("#filter", group)
        values[stage.axes[-1]] = Index.of(digits[-2]) * group + Index.of(digits[-1])
    used = [variables(rewrite(operand, values)) for operand in operands]
    runs: dict[Variable, Readers] = {}
    merged: dict[Variable, Index] = {}
    moving = (digit for digit in digits if digit.extent > 1)
    for readers, run in groupby(moving, lambda digit: tuple(digit in each for each in used)):
        extents = {digit: digit.extent for digit in run}
        runs[axis := Variable(f"i{len(runs)}", math.prod(extents.values()))] = readers
        merged.update(zip(extents, unflatten(Index.of(axis), extents.values()), strict=True))
    return runs, {axis: value.substitute(merged) for axis, value in values.items()}


def _last_axes(graph: ComputeGraph, load: Expression, *usual: Variable) -> list[Variable]:
    """The one along which the operand lies in memory comes last. A weight is stored to fit."""
    computed = {stage.name: stage for stage in graph.stages if stage.body}

    def distances(axis: Variable) -> Iterator[int]:
        for source in loads(inline(load, computed)):
            tensor = graph.by_name[source.tensor]
            indices = [index if isinstance(index, Index) else Index() for index in source.indices]
            offset = flatten(indices, tensor.shape)
            first = dict.fromkeys(offset.variables, 0)
            if not tensor.is_weight and axis in first:
                yield abs(offset.evaluate(first | {axis: 1}) - offset.evaluate(first)) or _FAR

    return sorted(usual, key=lambda axis: -min(distances(axis), default=_FAR))


def _output(graph: ComputeGraph, old: Stage, product: Stage, at: list[Index]) -> Stage:
    """With all of the epilogue."""
    output, total = graph.output, product(*map(Index.of, product.axes))
    following = {stage.name: stage for stage in epilogue_of(graph, old) or ()}

    def on_load(load: Load) -> Expression:
        return total if load.tensor == old.name else load

    body = rewrite(inline(output(*at), following), {}, on_load)
    return Stage(output.name, product.axes, output.dtype, body)
