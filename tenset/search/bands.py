"""Bands: the rows of the output that one thread takes through a chain while they are in cache."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from tenset.program.expression import Expression, rewrite
from tenset.program.index import Index, Variable
from tenset.program.region import window
from tenset.search.chain import Chain
from tenset.search.sketch import block_sizes, loads_after_inlining

_BAND_BYTES = 1 << 20  # half of the stack, on which a band's stages live
_MAX_REPEATS = 1.5  # of a link's work, where bands overlap

_Reads = Mapping[str, set[tuple[str, int, Expression]]]  # by reader: (stage, its axis, index)


class Cut(NamedTuple):
    """Which bands. A wide image may be cut into strips as well, along the axis after `axis`."""

    axis: int
    strip: int = 0  # the width of one; 0 for none


class Band(NamedTuple):
    """A job has one element of each of the output's axes before `axis`, `size` units of that
    axis, and all of the later ones. But if no link needs it, as with heads, a later axis other than
    the last gives only one element too, and an image's may give a strip."""

    axis: int
    size: int
    shapes: Mapping[str, tuple[int, ...]]  # what a job computes of each head that is in the band


Bands = Mapping[Cut, Mapping[int, Band]]  # and then by size
NO_BAND = Band(0, 0, {})  # link after link, each over everything


def bands_of(chain: Chain, axis: int, unit: int, strip: int = 0) -> dict[int, Band]:
    """By size: those that fit, and that take an earlier product with them."""
    graph, bands = chain.graph, {}
    stages = {stage.name: stage for link in chain.links for stage in link.stages}
    reads = {
        name: {
            (load.tensor, number, index)
            for load in loads_after_inlining(stage, chain.inlined)
            for number, index in enumerate(load.indices)
            if load.tensor in stages
        }
        for name, stage in stages.items()
    }
    units = -(-graph.output.shape[axis] // unit)
    for size in block_sizes(units):
        shapes = _shapes(chain, reads, axis, unit, size, strip)
        if (
            unit == 1
            and math.prod(graph.output.shape[axis + 1 : -1]) > 1
            and not chain.is_separable
        ):
            narrow = _shapes(chain, reads, axis, unit, size, strip=1)
            shapes = narrow if narrow.keys() == shapes.keys() else shapes
        inside = [link for link in chain.links[:-1] if link.head.name in shapes]
        nbytes = sum(math.prod(shapes[e.head.name]) * e.head.dtype.itemsize for e in inside)
        if nbytes <= _BAND_BYTES and any(link.kind == "product" for link in inside):
            bands[size] = Band(axis, size, shapes)
    return bands


def _shapes(
    chain: Chain, reads: _Reads, axis: int, unit: int, size: int, strip: int
) -> dict[str, tuple[int, ...]]:
    """Follows one job's rows back from the output, as the loop nest will.

    A band of 8 of an image's 32 rows needs 10 of what a 3x3 convolution reads: 4 jobs compute 40
    rows, 1.25 times the work. A band of 2 would double it, so that link stays out, and runs first.
    """
    output = chain.graph.output
    units = -(-output.shape[axis] // unit)
    later = output.shape[axis + 1 : -1] if strip else ()
    extents = (*output.shape[:axis], -(-units // size), *(-(-each // strip) for each in later))
    jobs = [Variable(f"job {number}", extent) for number, extent in enumerate(extents)]
    first = (Index.of(jobs[axis]) * size).at_most(units - size) * unit
    region = [(Index.of(job), 1) for job in jobs]
    region[axis] = first, size * unit
    for number, extent in enumerate(later, axis + 1):
        region[number] = (Index.of(jobs[number]) * strip).at_most(extent - strip), strip
    region += [(Index(), extent) for extent in output.shape[len(jobs) :]]
    shapes = {output.name: tuple(extent for _, extent in region)}
    wanted: dict[tuple[str, int], list[Expression]] = {}  # by stage and axis, where a job reads
    outside: set[str] = set()  # what is read by a link that stays out
    for link in reversed(chain.links):
        for stage in reversed(link.stages):
            if stage is not output and stage.name not in outside:
                region = [
                    window(wanted[stage.name, number], extent, set(jobs))
                    for number, extent in enumerate(stage.shape)
                ]
                shape = tuple(extent for _, extent in region)
                is_shared_out = shape and math.prod(extents + shape) <= _MAX_REPEATS * stage.size
                if stage is link.head and is_shared_out:
                    shapes[stage.name] = shape
            if link.head.name not in shapes:
                outside.update(tensor for tensor, _, _ in reads[stage.name])
                continue
            values = {
                each: start + Index.of(Variable(f"{each.name} in a job", extent))
                for each, (start, extent) in zip(stage.axes, region, strict=True)
            }
            for tensor, number, index in reads[stage.name]:
                wanted.setdefault((tensor, number), []).append(rewrite(index, values))
    return shapes
