"""Stages that `pick` a formula for each point of a small tile, as Winograd's transforms do.

Unrolling all the points folds each `pick` away, and keeps the tile in registers. The stages inside
the head have the axes (tile, points..., channel).

parallel tiles:
  for vectors of channels:
    unroll points: vectorize channels: each stage in turn
"""

from tenset.program.expression import Operation
from tenset.program.index import Index
from tenset.program.machine import Machine
from tenset.search.bands import Band
from tenset.search.chain import Chain, Link
from tenset.search.sketch import loads_after_inlining
from tenset.search.writer import Writer


class TransformLoops:
    def __init__(self, chain: Chain, link: Link, machine: Machine) -> None:
        self._link, self._lanes = link, machine.lanes_of(link.stages[0].dtype)
        self._is_last = link.head is chain.graph.output
        self.points = _points(chain, link)

    def write(self, writer: Writer, band: Band) -> None:
        name, shape = self._link.head.name, self._link.head.shape
        *leading, channel = writer.loops(name)
        tiles, points = [], []
        for axis, loop in enumerate(leading):
            if axis not in self.points:
                tiles.append(loop)
            elif not self._is_last and self.points[axis] == shape[axis]:
                points.append(loop)
            else:  # an image's rows or columns; the first of these is the one that bands cut
                lengths = [self.points[axis]] if points else [band.size or 1, self.points[axis]]
                *pieces, point = writer.split(name, loop, shape[axis], *lengths)
                tiles += pieces
                points.append(point)
        vectors, channel = writer.tile(name, channel, shape[-1], self._lanes)
        writer.reorder(name, [*tiles, vectors, *points, channel])
        if self._is_last:
            jobs = tiles[: band.axis + 1] if band.size else tiles
            writer.parallel(name, writer.fuse(name, jobs))
        writer.unroll(name, *points)
        writer.vectorize(name, channel)
        for stage in self._link.stages[-2::-1]:
            writer.compute_at(stage.name, name, vectors)
            _, *points, channel = writer.loops(stage.name)
            writer.unroll(stage.name, *points)
            writer.vectorize(stage.name, channel)
        if not self._is_last and name not in band.shapes:
            writer.parallel(name, writer.fuse(name, tiles))


def _points(chain: Chain, link: Link) -> dict[int, int]:
    """A tile's points along each axis of the head that chooses a formula.

    If `y[n, h, w, f]` reads `r[..., h % 4, w % 4, f]`, and `r[t, a, b, f]` picks one of four by b,
    then axis 2 has four.
    """
    head, points = link.head, {}
    reached = {head.name: tuple(map(Index.of, head.axes))}
    for stage in reversed(link.stages):
        values = dict(zip(stage.axes, reached[stage.name], strict=True))
        match stage.body:
            case Operation("pick", (Index() as point, *formulas)):
                for axis in point.substitute(values).variables:
                    points[head.axes.index(axis)] = len(formulas)
        for load in loads_after_inlining(stage, chain.inlined):
            if load.tensor not in reached:
                indices = (each for each in load.indices if isinstance(each, Index))
                reached[load.tensor] = tuple(each.substitute(values) for each in indices)
    return points
