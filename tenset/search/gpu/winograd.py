"""Winograd's convolution in three kernels: transform the image, multiply, and transform back.

In a transform each thread takes one channel of one tile, whose points stay in its registers.
"""

from tenset.program.graph import ComputeGraph, Stage, uses
from tenset.program.machine import Machine
from tenset.search.gpu.sketch import Feeders, GpuSketch, Values, bind_elements, lanes_for
from tenset.search.gpu.tiles import Tiles
from tenset.search.writer import Loop, Writer


def winograd_rule(graph: ComputeGraph, machine: Machine) -> GpuSketch | None:
    if not any(stage.recipe.startswith("winograd") for stage in graph.inputs):
        return None
    product, output = graph.main_stage, graph.output
    data = graph.by_name[product.producers[0]]
    half_in = graph.by_name[data.producers[0]]
    (half_out,) = graph.consumers(product.name)
    (result,) = graph.consumers(half_out.name)
    assert all(x.body and uses(x.body, "pick") for x in (data, half_in, half_out, result))
    patch = graph.by_name[half_in.producers[0]]
    feeders = Feeders(graph, [x.name for x in (patch, half_in, data, half_out, result)])
    if data.shape[2] == 1:  # one tile makes no matrix
        return None
    lanes = [lanes_for(graph.by_name[name].shape[-1]) for name in product.producers]
    tiles, tile = Tiles(product, lanes), result.shape[1]

    def write(writer: Writer, values: Values) -> None:
        threads = values["transform_threads"]
        a, b, *own = writer.loops(data.name)
        writer.reorder(data.name, [*own, a, b])
        thread = bind_elements(writer, data.name, own, data.shape[2] * data.shape[3], threads)
        writer.unroll(data.name, a, b)
        _in_registers(writer, (patch, half_in), data, thread)

        tiles.write(writer, values, product.name, writer.cache_write(product.name, 4))

        n, h, w, f = writer.loops(output.name)
        down, row = writer.split(output.name, h, output.shape[1], tile)
        across, column = writer.split(output.name, w, output.shape[2], tile)
        writer.reorder(output.name, [n, down, across, f, row, column])
        count = result.shape[0] * result.shape[3]
        thread = bind_elements(writer, output.name, [n, down, across, f], count, threads)
        writer.unroll(output.name, row, column)
        _in_registers(writer, (half_out, result), output, thread)
        feeders.write(writer, values)

    return GpuSketch({**tiles.knobs, "transform_threads": (64, 128, 256), **feeders.knobs}, write)


def _in_registers(writer: Writer, stages: tuple[Stage, ...], head: Stage, thread: Loop) -> None:
    for stage in stages:
        writer.compute_at(stage.name, head.name, thread)
        writer.unroll(stage.name, *writer.loops(stage.name)[1:3])
