"""A Winograd variant: two unrolled transforms around a batch of register-tiled matmuls.

Either the three run one after another over the whole image, or each thread takes a band of tile
rows through all three while the band is in its cache. That reads the weights once for each band.
"""

from tenset.program.graph import ComputeGraph
from tenset.program.machine import Machine
from tenset.search.rules.register_tile import Tiling
from tenset.search.sketch import Choose, Sketch, block_sizes, is_gathered, spread
from tenset.search.writer import Loop, Writer

_BAND_BYTES = 1 << 20


def winograd_rule(graph: ComputeGraph, machine: Machine) -> Sketch | None:
    if "winograd_product" not in graph.by_name:
        return None
    patch, half_in, data, product, half_out, result = own = [
        graph.by_name[f"winograd_{name}"]
        for name in ("patch", "half_in", "data", "product", "half_out", "result")
    ]
    output, tile = graph.output, result.shape[1]
    others = [stage for stage in graph.stages if stage.body and stage not in (*own, output)]
    stored = [stage for stage in others if stage.axes and is_gathered(graph, stage)]
    _, height, width, filters = output.shape
    span, _, _, channels = data.shape
    down, across = -(-height // tile), -(-width // tile)
    bands = (
        0,
        *(
            size
            for size in block_sizes(down)
            if 4 * span * span * size * across * (channels + filters) <= _BAND_BYTES
        ),
    )
    tiling = Tiling(graph, product, machine)

    def unroll_whole(writer: Writer, names: list[str], host: str, loop: Loop) -> None:
        for name in names:
            writer.compute_at(name, host, loop)
            _, first, second, lanes = writer.loops(name)
            writer.unroll(name, first, second)
            writer.vectorize(name, lanes)

    def sketch(writer: Writer, choose: Choose) -> None:
        for stage in others:
            if stage in stored:
                spread(writer, stage, machine, choose)
            else:
                writer.inline(stage.name)
        accumulators = writer.cache_write(product.name, len(product.axes))
        band = choose("band", bands) if len(bands) > 1 and choose("banded", (False, True)) else 0

        n, h, w, f = writer.loops(output.name)
        h0, h1, h2 = writer.split(output.name, h, height, band or 1, tile)
        w0, w1 = writer.split(output.name, w, width, tile)
        f0, f1 = writer.tile(output.name, f, filters, machine.lanes)
        writer.reorder(output.name, [n, h0, h1, w0, f0, h2, w1, f1])
        jobs = writer.fuse(output.name, [n, h0] if band else [n, h0, h1, w0])
        writer.parallel(output.name, jobs)
        writer.unroll(output.name, h2, w1)
        writer.vectorize(output.name, f1)
        unroll_whole(writer, [result.name, half_out.name], output.name, f0)

        tiles = band * across or product.shape[2]
        tiling.write(
            writer, choose, product.name, accumulators, (span, span, tiles, filters), not band
        )

        a, b, t, c = writer.loops(data.name)
        c0, c1 = writer.tile(data.name, c, channels, machine.lanes)
        writer.reorder(data.name, [t, c0, a, b, c1])
        writer.unroll(data.name, a, b)
        writer.vectorize(data.name, c1)
        unroll_whole(writer, [half_in.name, patch.name], data.name, c0)
        if band:
            writer.compute_at(product.name, output.name, jobs)
            writer.compute_at(data.name, output.name, jobs)
        else:
            writer.parallel(data.name, t)

    return sketch
