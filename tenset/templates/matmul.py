"""Dense and batch matmul, with the names and the first knobs of AutoTVM's for x86.

parallel batches, and blocks of rows and of columns:
  for tiles in the block:
    for k: unroll tile_k, tile_y: vectorize tile_x: accumulators += ...
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tenset.program.machine import Machine
from tenset.program.operators.contraction import contraction_of
from tenset.program.steps import PREFETCH
from tenset.program.task import DIRECT, Program, Task
from tenset.search.chain import Chain, chain_of_one
from tenset.search.links.product import MAX_UNROLLED
from tenset.search.writer import Writer
from tenset.templates import tiled
from tenset.templates.knobs import Knob, Listed
from tenset.templates.space import ConfigSpace, Instance, Template
from tenset.templates.tiled import EITHER, MAX_COLUMNS, MAX_ROWS, split_knob


def matmul_template(task: Task, machine: Machine) -> Template | None:
    variant = "copied" if "copied" in task.variants else DIRECT
    chain = chain_of_one(task.variants[variant])
    contraction = chain and contraction_of(chain.graph.main_stage)
    if not chain or not contraction or contraction.is_depthwise or not chain.vectorizes:
        return None
    product = chain.graph.main_stage
    if len(product.reduce_axes) != 1 or not contraction.row_axes:
        return None
    row_axis = max(contraction.row_axes, key=lambda axis: axis.extent)
    rows, columns, depth = row_axis.extent, product.shape[-1], product.reduce_axes[0].extent
    batch = product.size // rows // columns
    parts = 3 if batch == 1 else 2  # a batch's matrices are blocks already
    knobs: dict[str, Knob] = {
        "tile_y": split_knob(rows, parts, "verbose", MAX_ROWS),
        "tile_x": split_knob(columns, parts, "verbose", MAX_COLUMNS),
        "tile_k": split_knob(depth, 2, "factors", depth),
        "columns_first": Listed((True, False)),
        "by_columns": EITHER,
        **tiled.place_knobs(chain),
    }
    if chain.graph.by_name[contraction.second.tensor].is_weight:
        knobs["prefetch"] = EITHER
    shapes = [(batch, rows, depth), (batch, columns, depth)]
    arguments: list[Any]
    if batch == 1:
        name = "dense_pack.x86"
        arguments = [
            *(tiled.tensor_argument(product, each[1:]) for each in shapes),
            None,
            "float32",
        ]
    else:
        name = "batch_matmul.x86"
        del knobs["columns_first"]
        arguments = [*(tiled.tensor_argument(product, s) for s in shapes), [batch, rows, columns]]
    write = _Schedule(variant, chain, product.axes.index(row_axis), machine)
    return Template(name, arguments, {"task": task.graph.digest}, ConfigSpace(knobs), write)


@dataclass(frozen=True)
class _Schedule:
    variant: str
    chain: Chain
    row_axis: int
    machine: Machine

    def __call__(self, values: Mapping[str, Any]) -> Instance:
        chain, shape = self.chain, self.chain.graph.main_stage.shape
        writer, places = Writer(chain.graph), tiled.places_in(chain, values)
        [(head, inner)] = chain.open(writer, places).items()
        *batch, column = writer.loops(head)
        row = batch.pop(self.row_axis)
        *y, row = writer.tile(head, row, shape[self.row_axis], *values["tile_y"][1:])
        *x, column = writer.tile(head, column, shape[-1], *values["tile_x"][1:])
        blocks = [y[:-1], x[:-1]][:: -1 if values.get("columns_first") else 1]
        tiles = [y[-1], x[-1]][:: -1 if values["by_columns"] else 1]

        *spatial, k = writer.loops(inner)
        vectors = values["tile_y"][-1] * math.ceil(values["tile_x"][-1] / self.machine.lanes)
        step = values["tile_k"][-1]
        k_outer, k_inner = writer.split(
            inner, k, chain.graph.main_stage.reduce_axes[0].extent, step
        )
        writer.reorder(inner, [k_outer, k_inner, *spatial])
        unrolls = step * vectors <= MAX_UNROLLED
        writer.unroll(inner, *[k_inner] * unrolls, spatial[self.row_axis])
        writer.vectorize(inner, spatial[-1])
        if values.get("prefetch"):
            writer.pragma(inner, k_outer if unrolls else k_inner, PREFETCH)
        levels = [*batch, *blocks[0], *blocks[1]], tiles, [row, column]
        tiled.finish(chain, writer, places, self.machine, inner, levels)
        return Instance(Program(self.variant, tuple(writer.steps)), chain.graph)
