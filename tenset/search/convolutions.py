"""The presumed program of a depthwise convolution with pointwise neighbours, or of a grouped one.

A chain has too many choices for a short search, so each band gets a rough count. Bands keep the
tensors between the links in a near cache. But they repeat the rows that a window shares with the
next band's, read all the weights again, and may be too few for the cores.
"""

import math
from collections.abc import Hashable, Mapping

from tenset.program.graph import count_flops
from tenset.program.machine import Machine
from tenset.program.operators.contraction import contraction_of
from tenset.search.bands import NO_BAND, Band, Bands
from tenset.search.chain import Chain
from tenset.search.links.convolution import ConvolutionLoops
from tenset.search.sketch import is_contiguous

_CYCLES_PER_BYTE = 0.02, 0.06, 0.2  # to write it and read it back: in L2, in L3 and in memory
_SHARED_CYCLES_PER_BYTE = 0.1  # at least, between launches: another core may have written it
_LATE_SHARE = 0.1  # of a band, by which some core is late: small ones even that out
_LAUNCH_CYCLES = 2000
_JOB_CYCLES = 40  # for each link of a band


def presumed_choices(
    chain: Chain, links: Mapping[str, ConvolutionLoops], bands: Bands, machine: Machine
) -> dict[str, Hashable]:
    options = [(None, NO_BAND), *((cut, x) for cut in bands for x in bands[cut].values())]
    cut, band = min(options, key=lambda option: _cycles(chain, links, option[1], machine))
    choices: dict[str, Hashable] = {"parallel": True, "banded": cut is not None}
    if cut is not None:
        choices |= {"band_axis": cut.axis, "strip": cut.strip, "band": band.size}
    choices |= {f"{name}.place": _place(chain, name) for name in chain.places}
    choices |= {f"{name}.parallel": True for name in chain.places}
    for head, loops in links.items():
        choices |= loops.presumed(band.shapes.get(head, chain.graph.by_name[head].shape))
    return choices


def _place(chain: Chain, name: str) -> str:
    """Padding costs nothing where it is read. A window would repeat any other feeder's work."""
    graph, places = chain.graph, chain.places[name]
    feeder, reader = graph.by_name[name], contraction_of(graph.consumers(name)[0])
    is_free = feeder.body and not count_flops(feeder.body)
    if "inline" in places and is_free and is_contiguous(graph, feeder, chain.inlined):
        return "inline"
    return "block" if "block" in places and reader and reader.is_pointwise else "root"


def _cycles(
    chain: Chain, links: Mapping[str, ConvolutionLoops], band: Band, machine: Machine
) -> float:
    """Of the core that has the most to do."""
    graph, cores = chain.graph, machine.cores
    part = band.shapes.get(graph.output.name, graph.output.shape)
    jobs = math.prod(-(-whole // own) for whole, own in zip(graph.output.shape, part, strict=True))
    between = [graph.by_name[head] for head in band.shapes if head != graph.output.name]
    band_bytes = sum(math.prod(band.shapes[x.name]) * x.dtype.itemsize for x in between)
    weight_bytes = sum(links[head].weight_bytes for head in band.shapes)
    job = band_bytes * _cycles_per_byte(band_bytes, machine)
    job += weight_bytes * _cycles_per_byte(weight_bytes + band_bytes, machine) / 2
    total = _LAUNCH_CYCLES if band.size else 0.0
    for head, loops in links.items():
        stage = graph.by_name[head]
        if head in band.shapes:
            job += loops.cycles(band.shapes[head]) + _JOB_CYCLES
            continue
        total += loops.cycles(stage.shape) / cores + _LAUNCH_CYCLES
        if stage is not graph.output:
            rate = _cycles_per_byte(stage.nbytes // cores, machine)
            total += stage.nbytes / cores * max(rate, _SHARED_CYCLES_PER_BYTE * (cores > 1))
    return total + job * (-(-jobs // cores) + _LATE_SHARE * (cores > 1))


def _cycles_per_byte(nbytes: int, machine: Machine) -> float:
    """For so many that one core keeps. Half of a cache is for the inputs and the output."""
    caches = machine.l1_bytes, machine.l2_bytes, machine.l3_bytes // machine.cores
    return (0, *_CYCLES_PER_BYTE)[sum(2 * nbytes > each for each in caches)]
