"""Graphs whose tensors lie in blocks of channels, and the copies between such layouts."""

import math
from collections.abc import Mapping
from dataclasses import replace

from tenset.program.expression import Expression, Load, rewrite
from tenset.program.graph import ComputeGraph, Stage, compute, placeholder, unique_name
from tenset.program.index import Index, Variable, flatten, unflatten
from tenset.program.operators.blocked import BLOCKS_RECIPE, Layout


def can_block(graph: ComputeGraph, stage: Stage, block: int) -> bool:
    reads = [load for each in graph.stages for load in each.loads if load.tensor == stage.name]
    return (
        not (stage.is_weight or graph.output.routine)
        and bool(stage.axes)
        and stage.shape[-1] % block == 0
        and all(isinstance(index, Index) for load in reads for index in load.indices)
    )


def blocked(graph: ComputeGraph, blocks: Mapping[str, int], depth_block: int = 0) -> ComputeGraph:
    """The stages in `blocks` in those blocks. `depth_block` splits the main stage's last reduction
    axis too, into a first and a last one, so that reading blocked channels takes no division."""

    def reindex(load: Load) -> Expression:
        if not (block := blocks.get(load.tensor)):
            return load
        *rest, channel = load.indices
        assert isinstance(channel, Index)
        rest.insert(_block_axis(graph.by_name[load.tensor]), channel // block)
        return replace(load, indices=(*rest, channel % block))

    stages = []
    for old in graph.stages:
        new, values = old, dict[Variable, Index]()
        if block := blocks.get(old.name):
            new = replace(new, axes=_split(old, old.axes, _block_axis(old), block, values))
            batch, channels = math.prod(old.shape[: _block_axis(old)]), old.shape[-1]
            if old.name in graph.arguments and block < channels and old.size > batch * channels:
                new = replace(new, recipe=f"{BLOCKS_RECIPE} {batch} {channels}")
        if depth_block and old is graph.main_stage:
            new = replace(new, reduce_axes=_split(old, old.reduce_axes, 0, depth_block, values))
        stages.append(replace(new, body=old.body and rewrite(old.body, values, reindex)))
    return ComputeGraph(tuple(stages), graph.arguments, graph.flops)


def _block_axis(stage: Stage) -> int:
    """A tensor of fewer than four axes is taken to have no batch."""
    return int(len(stage.axes) >= 4)


def _split(
    stage: Stage, axes: tuple[Variable, ...], at: int, block: int, values: dict[Variable, Index]
) -> tuple[Variable, ...]:
    """Adds to `values` what the last of `axes` becomes."""
    *rest, whole = axes
    taken = [axis.name for axis in stage.axes + stage.reduce_axes]
    outer = Variable(unique_name(f"{whole.name}_outer", taken), whole.extent // block)
    inner = Variable(unique_name(f"{whole.name}_inner", taken), block)
    values[whole] = Index.of(outer) * block + Index.of(inner)
    return (*rest[:at], outer, *rest[at:], inner)


def transform(size: int, dtype: str, source: Layout | None, target: Layout | None) -> ComputeGraph:
    """A copy of a buffer from one layout to another. Its last axis is contiguous in both."""
    known = source or target
    assert known
    plain = known._replace(block=known.channels)
    source, target = source or plain, target or plain
    batch, pixels, blocks, block = source.plain_shape(size)
    data = placeholder("data", (batch, blocks, pixels, block), dtype)
    run = math.gcd(source.block, target.block)
    batch, pixels, blocks, block = target.plain_shape(size)

    def element(n: Index, outer: Index, pixel: Index, part: Index, inner: Index) -> Expression:
        offset = flatten((n, pixel, outer, part * run + inner), target.plain_shape(size))
        n, pixel, outer, inner = unflatten(offset, source.plain_shape(size))
        return data(n, outer, pixel, inner)

    shape = (batch, blocks, pixels, block // run, run)
    copy = compute("copy", shape, element, "n outer pixel part inner")
    return ComputeGraph((data, copy), ("data", "copy"))
