"""Read a graph as a chain of links, each of which is one nest of loops.

    matmul, bias, relu                product
    QK^T, max, exp, sum, divide, V    product, rows, rows, rows, rows, product
    Winograd's convolution            transform, product, transform

A stage in no link is inlined, or else is a *feeder*: it follows from the inputs alone, as padding
does, and the search chooses its place.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from tenset.program.expression import Constant, Load, Operation, variables
from tenset.program.graph import ComputeGraph, Stage, count_flops, uses
from tenset.program.index import Index
from tenset.program.machine import Machine
from tenset.program.operators.contraction import contraction_of, epilogue_of, separable_products
from tenset.search.sketch import (
    Choose,
    always_inlined,
    is_contiguous,
    is_gathered,
    loads_after_inlining,
    spread,
)
from tenset.search.writer import Loop, Writer


class Link(NamedTuple):
    """A product is a reduction whose last axis vectorizes, and then its elementwise epilogue. A
    transform is stages that `pick` a formula for each point of a tile. Any other stage is rows."""

    kind: Literal["product", "transform", "rows"]
    stages: tuple[Stage, ...]  # producers first; all are computed inside the last one's loops

    @property
    def head(self) -> Stage:
        """The only one that later links read."""
        return self.stages[-1]


@dataclass(frozen=True)
class Chain:
    graph: ComputeGraph
    links: tuple[Link, ...]  # producers first; the last head is the output
    inlined: Mapping[str, Stage]
    places: Mapping[str, tuple[str, ...]]  # where each feeder may go

    @cached_property
    def products(self) -> list[Link]:
        return [link for link in self.links if link.kind == "product"]

    @property
    def vectorizes(self) -> bool:
        """Only a chain of one can fail to: its layout may be for a template to change."""
        return all(is_contiguous(self.graph, e.stages[0], self.inlined) for e in self.products)

    @cached_property
    def is_separable(self) -> bool:
        """Whether it is a depthwise convolution with pointwise ones, and nothing else."""
        return len(separable_products(self.graph)) == len(self.products) == len(self.links)

    def open(self, writer: Writer, places: Mapping[str, str]) -> dict[str, str]:
        """The first steps. Returns, by each product's head, the stage that accumulates its tile."""
        for name in [*self.inlined, *(name for name in places if places[name] == "inline")]:
            writer.inline(name)
        return {
            head.name: inside[0].name if inside else writer.cache_write(head.name, len(head.axes))
            for _, (*inside, head) in self.products
        }

    def close(
        self,
        writer: Writer,
        places: Mapping[str, str],
        loops: Mapping[str, tuple[Loop, Loop]],
        machine: Machine,
        choose: Choose,
    ) -> None:
        """The last steps. `loops` has each product's head's loop over blocks, and the one over
        lines of tiles in a block."""
        for name, place in places.items():
            if place == "root":
                spread(writer, self.graph.by_name[name], machine, choose)
            elif place != "inline":
                head = next(e.head.name for e in self.products if name in e.stages[0].producers)
                writer.compute_at(name, head, loops[head][place == "line"])
                writer.vectorize(name, writer.loops(name)[-1])


def chain_of_one(graph: ComputeGraph) -> Chain | None:
    """If all that follows the graph's only reduction goes element by element."""
    reductions = [stage for stage in graph.stages if stage.reduce_axes]
    if len(reductions) != 1 or not reductions[0].axes or epilogue_of(graph, reductions[0]) is None:
        return None
    if reductions[0].shape[-1] > 1 and not _loads_along_last_axis(reductions[0]):
        return None  # its lanes are better spent on its terms
    stages = (reductions[0],) if graph.output.reduce_axes else (reductions[0], graph.output)
    return _with_feeders(graph, [Link("product", stages)], always_inlined(graph))


def _loads_along_last_axis(stage: Stage) -> bool:
    return not stage.loads or any(stage.axes[-1] in variables(load) for load in stage.loads)


def chain_of(graph: ComputeGraph) -> Chain | None:
    """None for softmax, norms and the like, in which no product uses an operand twice."""
    if chain := chain_of_one(graph):
        return chain if chain.vectorizes else None
    if not any(map(_reuses_operand, graph.stages)):
        return None
    picking = [stage for stage in graph.stages if stage.body and uses(stage.body, "pick")]
    unrolled = {name for stage in picking for name in (stage.name, *stage.producers)}
    inlined = always_inlined(graph)
    if picking:  # a transform loads each value once and keeps it, so no feeder is worth storing
        inlined = {
            stage.name: stage
            for stage in graph.stages
            if stage.body
            and not (stage.reduce_axes or stage.name in unrolled or stage is graph.output)
            and not is_gathered(graph, stage)
        }
    inlined |= _inner_paddings(graph)
    links = _links(graph, inlined, unrolled)
    has_product = any(link.kind == "product" for link in links)
    return _with_feeders(graph, links, inlined) if has_product else None


def _inner_paddings(graph: ComputeGraph) -> dict[str, Stage]:
    """Those between a product and a depthwise one, which does too little to be worth a copy."""
    paddings = {}
    for product in filter(None, map(contraction_of, graph.stages)):
        stage = graph.by_name[product.first.tensor]
        match stage.body:
            case Operation("if", (_, Load(source), Constant())) if product.is_depthwise:
                if graph.by_name[source].body and stage.name not in graph.arguments:
                    paddings[stage.name] = stage
    return paddings


def _reuses_operand(stage: Stage) -> bool:
    product = contraction_of(stage)
    return product is not None and variables(product.first) != variables(product.second)


def _links(graph: ComputeGraph, inlined: Mapping[str, Stage], unrolled: set[str]) -> list[Link]:
    """From the output back, each stage joins the link of its only reader or starts a new one."""
    linked: set[str] = set()  # all but the feeders
    for stage in graph.stages:
        is_start = stage.reduce_axes or (stage.body and stage.name in unrolled)
        if is_start or not linked.isdisjoint(stage.producers):
            linked.add(stage.name)
    stored = [each for each in graph.stages if each.name in linked and each.name not in inlined]
    reads = {stage.name: loads_after_inlining(stage, inlined) for stage in stored}
    links: list[Link] = []
    for stage in reversed(stored):
        link = Link("rows", (stage,))
        if stage.reduce_axes and is_contiguous(graph, stage, inlined):
            link = Link("product", (stage,))
        elif not stage.reduce_axes and stage.name in unrolled:
            link = Link("transform", (stage,))
        readers = [each for each in stored if any(x.tensor == stage.name for x in reads[each.name])]
        later = next((each for each in links if [each.stages[0]] == readers), None)
        if later and _joins(link, later, reads[readers[0].name]):
            links[links.index(later)] = Link(link.kind, (stage, *later.stages))
        else:
            links.insert(0, link)
    return links


def _joins(link: Link, later: Link, reads: list[Load]) -> bool:
    """Whether a new link goes inside the loops of `later`, whose first stage has these `reads`."""
    stage, reader = link.head, later.stages[0]
    if reader.reduce_axes or link.kind == "rows":
        return False
    own = tuple(map(Index.of, reader.axes))
    is_in_step = all(load.indices == own for load in reads if load.tensor == stage.name)
    return link.kind == "transform" or (
        later.kind == "rows" and reader.shape == stage.shape and is_in_step
    )


def _with_feeders(graph: ComputeGraph, links: list[Link], inlined: Mapping[str, Stage]) -> Chain:
    taken = {stage.name for link in links for stage in link.stages} | set(inlined)
    reductions = [link.stages[0] for link in links if link.kind == "product"]
    places = {
        stage.name: _places(graph, stage, reductions)
        for stage in graph.stages
        if stage.body and stage.name not in taken
    }
    return Chain(graph, tuple(links), inlined, places)


def _places(graph: ComputeGraph, feeder: Stage, reductions: list[Stage]) -> tuple[str, ...]:
    """Inside a product's loops only if nothing else reads it."""
    assert feeder.body
    if is_gathered(graph, feeder):
        return ("root",)
    reader, *others = graph.consumers(feeder.name)
    if others or reader not in reductions or not feeder.axes:
        return ("root", "inline")
    is_free = not count_flops(feeder.body)
    return ("root", "block", "line", *["inline"] * 2 * is_free)
