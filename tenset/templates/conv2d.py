"""conv2d and depthwise conv2d in NCHWc, with the names and the first knobs of AutoTVM's for x86.

parallel blocks of filters and of rows:
  for tiles in the block:
    for c_outer, kh, kw, c_inner:
      unroll tile_oh, tile_ow: vectorize tile_oc: accumulators += ...
"""

import re
from collections.abc import Mapping
from typing import Any

from tenset.program.graph import ComputeGraph, Stage
from tenset.program.index import Index
from tenset.program.machine import Machine
from tenset.program.operators.contraction import contraction_of
from tenset.program.steps import PREFETCH
from tenset.program.task import Program, Task
from tenset.search.chain import Chain, chain_of_one
from tenset.search.links.product import MAX_UNROLLED
from tenset.search.writer import Writer
from tenset.templates import tiled
from tenset.templates.knobs import Knob, Listed
from tenset.templates.layouts import blocked, can_block
from tenset.templates.space import ConfigSpace, Instance, Template
from tenset.templates.tiled import EITHER, MAX_COLUMNS, MAX_ROWS, largest_factor, split_knob

_NARROW = 4  # filters in a block; with no wider one, the sketches' ragged tiles do better


def conv2d_template(task: Task, machine: Machine) -> Template | None:
    graph, chain = task.graph, chain_of_one(task.graph)
    contraction = chain and contraction_of(graph.main_stage)
    if not chain or not contraction or not graph.by_name[contraction.second.tensor].is_weight:
        return None
    conv, data = graph.main_stage, graph.by_name[contraction.first.tensor]
    is_depthwise = len(conv.reduce_axes) == 2
    if len(conv.axes) != 4 or len(data.axes) != 4 or len(conv.reduce_axes) not in (2, 3):
        return None
    channel = conv.axes[-1] if is_depthwise else conv.reduce_axes[-1]
    _, height, width, filters = conv.shape
    if (
        contraction.first.indices[-1] != Index.of(channel)
        or data.shape[-1] != channel.extent
        or largest_factor(filters, MAX_COLUMNS) < _NARROW
    ):
        return None
    knobs: dict[str, Knob] = {
        "tile_ic": split_knob(channel.extent, 2, "factors", channel.extent),
        "tile_oc": split_knob(filters, 2, "factors", MAX_COLUMNS),
        "tile_ow": split_knob(width, 2, "verbose", MAX_ROWS),
        "unroll_kw": Listed((True, False)[conv.reduce_axes[1].extent == 1 :]),
        "tile_oh": Listed((1, 2)[:height]),
        "unroll_ic": Listed((1, 2, 4)),
        "block_oc": Listed((1, 2, 4, 16)),
        "block_oh": Listed((1, 2, 4, 8, 32)),
        "filters_first": Listed((True, False)),
        "by_filters": Listed((True, False)),
        "prefetch": EITHER,
        **tiled.place_knobs(chain),
    }
    if is_depthwise:
        del knobs["tile_ic"], knobs["unroll_ic"], knobs["prefetch"]
    name = "depthwise_" * is_depthwise + "conv2d_NCHWc.x86"
    arguments, write = _arguments(graph, conv, data), _Schedule(graph, machine)
    return Template(name, arguments, {"task": graph.digest}, ConfigSpace(knobs), write)


def _arguments(graph: ComputeGraph, conv: Stage, data: Stage) -> list[Any]:
    """Those of TOPI's conv2d: data and weights in NCHW, strides, padding and dilation."""
    source, before = data, [0, 0]
    if len(data.loads) == 1 and len(data.loads[0].indices) == 4:
        source = graph.by_name[data.loads[0].tensor]
        before = [-at.constant if isinstance(at, Index) else 0 for at in data.loads[0].indices[1:3]]
    after = [data.shape[1 + at] - source.shape[1 + at] - before[at] for at in (0, 1)]
    read = next(load for load in conv.loads if load.tensor == data.name).indices[1:3]
    strides, dilation = (
        [
            (isinstance(at, Index) and at.stride(axis)) or 1
            for at, axis in zip(read, axes, strict=False)
        ]
        for axes in (conv.axes[1:], conv.reduce_axes)
    )
    kh, kw, depth = (*(axis.extent for axis in conv.reduce_axes), 1)[:3]
    return [
        tiled.tensor_argument(data, (source.shape[0], data.shape[3], *source.shape[1:3])),
        tiled.tensor_argument(data, (conv.shape[-1], depth, kh, kw)),
        strides,
        before + after,
        dilation,
        "NCHW",
        "NCHW",
        conv.dtype,
    ]


def _blocked(graph: ComputeGraph, input_block: int, output_block: int) -> ComputeGraph:
    """What the convolution reads gets the first block, and the rest of its shape the second."""
    conv = graph.main_stage
    blocks = {stage.name: output_block for stage in graph.stages if stage.shape == conv.shape}
    feeding = set(conv.producers)
    for stage in reversed(graph.stages):
        if stage.name in feeding:
            feeding.update(stage.producers)
            blocks[stage.name] = input_block
    blocks = {
        name: block
        for name, block in blocks.items()
        if can_block(graph, graph.by_name[name], block)
    }
    return blocked(graph, blocks, input_block * (len(conv.reduce_axes) == 3))


def blocked_variant(graph: ComputeGraph, name: str) -> ComputeGraph | None:
    """The variant that this template gives that name, if it is one of its names."""
    match = re.fullmatch(r"blocks ([1-9]\d*) ([1-9]\d*)", name)
    return _blocked(graph, int(match[1]), int(match[2])) if match else None


class _Schedule:
    def __init__(self, graph: ComputeGraph, machine: Machine) -> None:
        self._graph, self._machine = graph, machine
        self._chains: dict[tuple[int, int], Chain] = {}

    def _chain(self, input_block: int, output_block: int) -> Chain:
        if (input_block, output_block) not in self._chains:
            chain = chain_of_one(_blocked(self._graph, input_block, output_block))
            assert chain
            self._chains[input_block, output_block] = chain
        return self._chains[input_block, output_block]

    def __call__(self, values: Mapping[str, Any]) -> Instance:
        columns, width_tile = values["tile_oc"][-1], values["tile_ow"][-1]
        depth = values.get("tile_ic", values["tile_oc"])[-1]
        chain = self._chain(depth, columns)
        writer, places = Writer(chain.graph), tiled.places_in(chain, values)
        [(head, inner)] = chain.open(writer, places).items()
        batch, filters, height, width, column = writer.loops(head)
        _, filter_count, rows, pixels, _ = chain.graph.main_stage.shape
        height_tile = values["tile_oh"] if 2 * width_tile <= MAX_ROWS else 1
        filter_block = largest_factor(filter_count, values["block_oc"])
        row_block = largest_factor(-(-rows // height_tile), values["block_oh"])
        filters_outer, filters = writer.split(head, filters, filter_count, filter_block)
        height_outer, height, row = writer.tile(head, height, rows, row_block, height_tile)
        width, pixel = writer.tile(head, width, pixels, width_tile)
        blocks = [filters_outer, height_outer][:: 1 if values["filters_first"] else -1]
        tiles = [filters, height, width] if values["by_filters"] else [height, width, filters]
        vectors = height_tile * width_tile * -(-columns // self._machine.lanes)
        self._write_reduction(
            writer, inner, chain.graph.main_stage, values, MAX_UNROLLED // vectors
        )
        levels = [batch, *blocks], tiles, [row, pixel, column]
        tiled.finish(chain, writer, places, self._machine, inner, levels)
        return Instance(Program(f"blocks {depth} {columns}", tuple(writer.steps)), chain.graph)

    def _write_reduction(
        self, writer: Writer, stage: str, conv: Stage, values: Mapping[str, Any], room: int
    ) -> None:
        """`room` is for copies of the tile's statements."""
        loops = writer.loops(stage)
        spatial, rolled, unrolled = loops[:5], loops[5:], []
        is_depthwise = len(rolled) == 2
        kw = 1 if is_depthwise else 2
        if values["unroll_kw"] and conv.reduce_axes[kw].extent <= room:
            unrolled.append(rolled.pop(kw))
            room //= conv.reduce_axes[kw].extent
        if not is_depthwise:
            depth = conv.reduce_axes[-1].extent
            factor = largest_factor(depth, min(values["unroll_ic"], room))
            rolled[-1], step = writer.split(stage, rolled[-1], depth, factor)
            unrolled.insert(0, step)
        writer.reorder(stage, [*rolled, *unrolled, *spatial])
        writer.unroll(stage, *unrolled, *spatial[2:4])
        writer.vectorize(stage, spatial[-1])
        if values.get("prefetch"):
            writer.pragma(stage, rolled[-1], PREFETCH)
