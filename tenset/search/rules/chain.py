"""A chain of links, with a register tile for each product. One product is a chain of one.

Either the links run one after another, each in parallel over everything. Or each thread takes a
band of rows through all of them while it is in cache, which reads the weights once for each band:

parallel bands of the output:
  the rows of the first link that the band needs, then those of the second, and so on
  the band of the last link

A depthwise convolution with pointwise neighbours may also cut a wide image into strips.
"""

from collections.abc import Mapping

from tenset.program.graph import ComputeGraph, Stage
from tenset.program.machine import Machine
from tenset.search.bands import NO_BAND, Band, Bands, Cut, bands_of
from tenset.search.chain import Chain, Link, chain_of
from tenset.search.convolutions import presumed_choices
from tenset.search.links.convolution import convolution_loops
from tenset.search.links.product import ProductLoops
from tenset.search.links.rows import RowLoops
from tenset.search.links.transform import TransformLoops
from tenset.search.presumed import Presuming
from tenset.search.sketch import Choose, Sketch, block_sizes, parallel_options
from tenset.search.writer import Writer

Loops = ProductLoops | TransformLoops | RowLoops

_STRIP_PIXELS = range(14, 65)


def chain_rule(graph: ComputeGraph, machine: Machine) -> Sketch | None:
    if not (chain := chain_of(graph)):
        return None
    if chain.is_separable:
        return presuming(chain, machine)
    links = {link.head.name: _loops_of(chain, link, machine) for link in reversed(chain.links)}
    return _sketch(chain, links, _bands(chain, links[graph.output.name]), machine)


def presuming(chain: Chain, machine: Machine) -> Presuming:
    """For pointwise, depthwise and grouped convolutions."""
    links = {x.head.name: convolution_loops(chain.graph, x, machine) for x in reversed(chain.links)}
    bands = _bands(chain, links[chain.graph.output.name])
    choices = presumed_choices(chain, links, bands, machine)
    return Presuming(_sketch(chain, links, bands, machine), choices)


def _sketch(chain: Chain, links: Mapping[str, Loops], bands: Bands, machine: Machine) -> Sketch:
    """`links` are by head, from the output back."""
    graph, output = chain.graph, chain.graph.output.name
    axes = tuple(dict.fromkeys(cut.axis for cut in bands))
    # A transform cuts its own bands, and always takes threads.
    is_transformed = isinstance(links[output], TransformLoops)
    work = sum(link.stages[0].iterations for link in chain.products)
    threads = (True,) if is_transformed else parallel_options(work // 8)

    def sketch(writer: Writer, choose: Choose) -> None:
        places = {name: choose(f"{name}.place", each) for name, each in chain.places.items()}
        accumulators = chain.open(writer, places)
        is_parallel, band, blocks = choose("parallel", threads), NO_BAND, {}
        if choose("banded", (False, True) if bands else (False,)):
            axis = choose("band_axis", axes)
            strips = tuple(cut.strip for cut in bands if cut.axis == axis)
            sizes = bands[Cut(axis, choose("strip", strips))]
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


def _bands(chain: Chain, last: Loops) -> Bands:
    """A transform's bands are whole rows of its tiles."""
    output = chain.graph.output
    if len(chain.links) == 1 or (output.reduce_axes and isinstance(last, RowLoops)):
        return {}  # a last band shifts back over the one before, and would add to its sums twice
    units = {axis: 1 for axis, extent in enumerate(output.shape[:-1]) if extent > 1}
    if isinstance(last, TransformLoops):
        units = dict([min(last.points.items())])
    cuts = [Cut(axis) for axis in units]
    if chain.is_separable and (down := len(output.shape) - 3) in units:
        cuts += [Cut(down, strip) for strip in _strips(output.shape[-2])]
    bands = {cut: bands_of(chain, cut.axis, units[cut.axis], cut.strip) for cut in cuts}
    return {cut: {0: NO_BAND} | sizes for cut, sizes in bands.items() if sizes}


def _strips(width: int) -> list[int]:
    """The widest few that leave room for many rows in a cache."""
    return [each for each in block_sizes(width)[:-1] if each in _STRIP_PIXELS][-3:]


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
