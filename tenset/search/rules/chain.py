"""A chain of links, with a register tile for each product. One product is a chain of one.

Either the links run one after another, each in parallel over everything. Or each thread takes a
band of rows through all of them while it is in cache, which reads the weights once for each band:

parallel bands of the output:
  the rows of the first link that the band needs, then those of the second, and so on
  the band of the last link
"""

from tenset.program.graph import ComputeGraph, Stage
from tenset.program.machine import Machine
from tenset.search.bands import NO_BAND, Band, bands_of
from tenset.search.chain import Chain, Link, chain_of
from tenset.search.links.product import ProductLoops
from tenset.search.links.rows import RowLoops
from tenset.search.links.transform import TransformLoops
from tenset.search.sketch import Choose, Sketch, parallel_options
from tenset.search.writer import Writer

Loops = ProductLoops | TransformLoops | RowLoops


def chain_rule(graph: ComputeGraph, machine: Machine) -> Sketch | None:
    if not (chain := chain_of(graph)):
        return None
    output = graph.output.name
    links = {link.head.name: _loops_of(chain, link, machine) for link in reversed(chain.links)}
    bands = _bands(chain, links[output])
    # A transform cuts its own bands, and always takes threads.
    is_transformed = isinstance(links[output], TransformLoops)
    work = sum(link.stages[0].iterations for link in chain.products)
    threads = (True,) if is_transformed else parallel_options(work // 8)

    def sketch(writer: Writer, choose: Choose) -> None:
        places = {name: choose(f"{name}.place", each) for name, each in chain.places.items()}
        accumulators = chain.open(writer, places)
        is_parallel, band, blocks = choose("parallel", threads), NO_BAND, {}
        if bands and choose("banded", (False, True)):
            sizes = bands[choose("band_axis", tuple(bands))]
            band = sizes[choose("band", tuple(sizes))]
        if band.size and not is_transformed:
            _cut(writer, graph.output, band, is_parallel)
        for head, link in links.items():
            if isinstance(link, ProductLoops):
                blocks[head] = link.write(writer, choose, band, accumulators[head], is_parallel)
            elif isinstance(link, TransformLoops):
                link.write(writer, band)
            else:
                link.write(writer, choose, head not in band.shapes)
        for head in band.shapes:
            if head != output:
                writer.compute_at(head, output, writer.loops(output)[0])
        chain.close(writer, places, blocks, machine, choose)

    return sketch


def _loops_of(chain: Chain, link: Link, machine: Machine) -> Loops:
    if link.kind == "product":
        return ProductLoops(chain.graph, link, machine)
    if link.kind == "transform":
        return TransformLoops(chain, link, machine)
    return RowLoops(chain.graph, link.head, chain.inlined, machine)


def _bands(chain: Chain, last: Loops) -> dict[int, dict[int, Band]]:
    """By axis and size. A transform's bands are whole rows of its tiles."""
    output = chain.graph.output
    if len(chain.links) == 1 or (output.reduce_axes and isinstance(last, RowLoops)):
        return {}  # a last band shifts back over the one before, and would add to its sums twice
    units = {axis: 1 for axis, extent in enumerate(output.shape[:-1]) if extent > 1}
    if isinstance(last, TransformLoops):
        units = dict([min(last.points.items())])
    bands = {axis: bands_of(chain, axis, unit) for axis, unit in units.items()}
    return {axis: {0: NO_BAND} | sizes for axis, sizes in bands.items() if sizes}


def _cut(writer: Writer, output: Stage, band: Band, is_parallel: bool) -> None:
    """The loop over jobs, and inside it still a loop for each axis, as in the earlier links."""
    name, loops, jobs = output.name, writer.loops(output.name), []
    later = range(band.axis + 1, len(output.axes) - 1)
    single = [axis for axis in later if band.shapes[name][axis] < output.shape[axis]]
    for axis in (*range(band.axis), *single, band.axis):
        job, loops[axis] = writer.tile(
            name, loops[axis], output.shape[axis], band.shapes[name][axis]
        )
        jobs.append(job)
    writer.reorder(name, jobs + loops)
    job = writer.fuse(name, jobs)
    if is_parallel:
        writer.parallel(name, job)
