"""A product with few outputs and long sums: a thin matmul, or a global pool of few channels.

parallel tiles, and stretches of the sum:
  a register tile of partial sums
for vectors of the output: add up their partial sums, and apply the epilogue
"""

from tenset.program.graph import ComputeGraph
from tenset.program.machine import Machine
from tenset.program.operators.contraction import contraction_of
from tenset.search.chain import chain_of_one
from tenset.search.links.product import LEAST_TERMS, ProductLoops
from tenset.search.sketch import Choose, Sketch, lanes_for
from tenset.search.stretches import LEAST_ITERATIONS
from tenset.search.writer import Writer

_TILE_VECTORS = 8  # the fewest sums that hide the latency of adding


def thin_rule(graph: ComputeGraph, machine: Machine) -> Sketch | None:
    main = graph.main_stage
    if not main.axes or main.iterations < max(2 * LEAST_TERMS * main.size, LEAST_ITERATIONS):
        return None
    lanes, width = lanes_for(main, machine), main.shape[-1]
    if main.size // width * -(-width // lanes) >= _TILE_VECTORS * (machine.cores - 1):
        return None
    chain, product = chain_of_one(graph), contraction_of(main)
    # Packed weights come in blocks, whose scales a cut would part from them.
    if not (chain and chain.vectorizes) or (product and product.is_quantized):
        return None
    (link,) = chain.links
    loops, head = ProductLoops(graph, link, machine), link.head
    options = {
        name: tuple(place for place in each if place in ("root", "inline"))
        for name, each in chain.places.items()
    }

    def sketch(writer: Writer, choose: Choose) -> None:
        places = {name: choose(f"{name}.place", each) for name, each in options.items()}
        totals = chain.open(writer, places)[head.name]
        loops.write_stretches(writer, choose, totals)
        vectors, column = writer.tile(head.name, writer.loops(head.name)[-1], width, lanes)
        writer.vectorize(head.name, column)
        writer.compute_at(totals, head.name, vectors)
        *spatial, stretch = writer.loops(totals)
        writer.reorder(totals, [stretch, *spatial])
        writer.vectorize(totals, spatial[-1])
        chain.close(writer, places, {}, machine, choose)

    return sketch
