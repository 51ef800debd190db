"""Other graphs for the same task. All keep the memory layout of its inputs and its output."""

import math
from dataclasses import replace

from tenset.program.expression import Expression, Load, rewrite, variables
from tenset.program.graph import ComputeGraph, Stage, unique_name
from tenset.program.index import Index, Variable, flatten, unflatten
from tenset.program.operators.contraction import Contraction, contraction_of, epilogue_of
from tenset.program.operators.matrix import matrix_variant
from tenset.program.operators.recognise import describe
from tenset.program.operators.winograd import winograd_variants
from tenset.program.size import is_open
from tenset.program.task import DIRECT, Task


def task_of(graph: ComputeGraph, calls: int = 1, is_for_gpu: bool = False) -> Task:
    return Task(describe(graph), variants_of(graph, is_for_gpu), calls)


def variants_of(graph: ComputeGraph, is_for_gpu: bool = False) -> dict[str, ComputeGraph]:
    """For a CPU its sizes may be open."""
    variants = {DIRECT: graph}
    contraction = contraction_of(graph.main_stage)
    is_alone = sum(bool(stage.reduce_axes) for stage in graph.stages) == 1
    if contraction and is_alone and epilogue_of(graph, contraction.stage) is not None:
        rules = (matrix_variant,) if is_for_gpu else (_merged_rows, _copied_operand)
        for rule in (*rules, winograd_variants):
            variants |= rule(graph, contraction)
    elif not (is_alone or is_for_gpu):
        variants |= _transposed_operands(graph)
    return variants


def _merged_rows(graph: ComputeGraph, contraction: Contraction) -> dict[str, ComputeGraph]:
    """A convolution's pixels as one axis, so that a register tile need not divide the width."""
    axes = contraction.stage.axes
    first = len(axes) - 1
    while first and axes[first - 1] in contraction.row_axes:
        first -= 1
    data = contraction.first
    is_pointwise = data.indices[:-1] == tuple(map(Index.of, axes[:-1])) and (
        graph.by_name[data.tensor].shape[:-1] == contraction.stage.shape[:-1]
    )
    if is_open(axes[first].extent) and not (first or is_pointwise):
        first = 1  # a tile might span two images, so any block would need all of the padded one
    if contraction.is_depthwise or sum(axis.extent != 1 for axis in axes[first:-1]) < 2:
        return {}
    stages = dict(graph.by_name)
    forced = {stage.name for stage in epilogue_of(graph, contraction.stage) or ()}
    for stage in reversed(graph.stages):
        if (
            stage.name in forced
            or stage.name == contraction.stage.name
            or (
                len(stage.axes) == len(axes)
                and not stage.is_weight
                and all(
                    _is_linear(load, stage, first)
                    for reader in stages.values()
                    for load in reader.loads
                    if load.tensor == stage.name
                )
            )
        ):
            _merge(stages, stage.name, first)
    return {"rows": ComputeGraph.of(stages.values(), graph.arguments, graph.flops)}


def _row(load: Load, tensor: Stage, first: int) -> Index:
    indices = [index for index in load.indices[first:-1] if isinstance(index, Index)]
    return flatten(indices, tensor.shape[first:-1])


def _is_linear(load: Load, tensor: Stage, first: int) -> bool:
    return all(isinstance(index, Index) for index in load.indices) and all(
        isinstance(atom, Variable) for atom, _ in _row(load, tensor, first).terms
    )


def _merge(stages: dict[str, Stage], name: str, first: int) -> None:
    """Make one axis of a tensor's axes from `first` to the last but one, for its readers too."""
    old = stages[name]
    merged = old.axes[first:-1]
    taken = (axis.name for axis in old.axes + old.reduce_axes)
    row = Variable(unique_name("row", taken), math.prod(axis.extent for axis in merged))
    values = dict(zip(merged, unflatten(Index.of(row), old.shape[first:-1]), strict=True))
    stages[name] = replace(
        old,
        axes=(*old.axes[:first], row, old.axes[-1]),
        body=old.body and rewrite(old.body, values),
    )

    def reindex(load: Load) -> Expression:
        if load.tensor != name:
            return load
        return replace(
            load, indices=(*load.indices[:first], _row(load, old, first), load.indices[-1])
        )

    for reader in list(stages.values()):
        if reader.body and name in reader.producers:
            stages[reader.name] = replace(reader, body=rewrite(reader.body, {}, reindex))


def _copied_operand(graph: ComputeGraph, contraction: Contraction) -> dict[str, ComputeGraph]:
    """A second operand that changes between runs, copied first so that its rows are vectors."""
    stage, _, second = contraction
    if graph.by_name[second.tensor].is_weight or stage.axes[-1] not in variables(second):
        return {}
    axes = tuple(
        axis
        for axis in (*stage.axes[:-1], *stage.reduce_axes, stage.axes[-1])
        if axis in variables(second)
    )
    copy = Stage(unique_name("operand", graph.by_name), axes, second.dtype, second)
    assert stage.body
    copied = copy(*map(Index.of, axes))
    product = replace(stage, body=rewrite(stage.body, {}, lambda x: copied if x == second else x))
    return {"copied": ComputeGraph.of([*graph.stages, copy, product], graph.arguments, graph.flops)}


def _transposed_operands(graph: ComputeGraph) -> dict[str, ComputeGraph]:
    """Of several products, those that cannot be tiled as they are get such a copy: K in QK^T."""
    variants: dict[str, ComputeGraph] = {}
    for contraction in filter(None, map(contraction_of, graph.stages)):
        stage, first, second = contraction
        is_strided = any(stage.axes[-1] in variables(index) for index in second.indices[:-1])
        if is_strided and stage.axes[-1] not in variables(first):
            variants |= _copied_operand(variants.get("copied", graph), contraction)
    return variants
