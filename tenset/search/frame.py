"""The stages around a graph's only reduction, for whoever tiles that reduction."""

from collections.abc import Mapping
from dataclasses import dataclass

from tenset.program.graph import ComputeGraph, Stage, count_flops
from tenset.program.machine import Machine
from tenset.program.operators.contraction import epilogue_of
from tenset.search.sketch import (
    Choose,
    always_inlined,
    is_contiguous,
    is_gathered,
    loads_after_inlining,
    spread,
)
from tenset.search.writer import Loop, Writer


@dataclass(frozen=True)
class Frame:
    graph: ComputeGraph
    reduction: Stage
    inlined: Mapping[str, Stage]
    places: Mapping[str, tuple[str, ...]]  # where each stage that feeds the reduction may go

    @property
    def vectorizes(self) -> bool:
        """Whether the reduction's last axis does."""
        reads = loads_after_inlining(self.reduction, dict(self.inlined))
        return is_contiguous(self.graph, reads, self.reduction.axes[-1])

    def open(self, writer: Writer, places: Mapping[str, str]) -> tuple[str, str]:
        """Returns the stage to tile, and the reduction that goes inside its tiles."""
        for name in [*self.inlined, *(name for name in places if places[name] == "inline")]:
            writer.inline(name)
        host = self.graph.output.name
        if host != self.reduction.name:
            return host, self.reduction.name
        return host, writer.cache_write(host, len(self.reduction.axes))

    def close(
        self,
        writer: Writer,
        places: Mapping[str, str],
        loops: tuple[Loop, Loop],
        machine: Machine,
        choose: Choose,
    ) -> None:
        """`loops` are the host's loop over blocks, and the one over lines of tiles in a block."""
        for name, place in places.items():
            if place == "root":
                spread(writer, self.graph.by_name[name], machine, choose)
            elif place != "inline":
                writer.compute_at(name, self.graph.output.name, loops[place == "line"])
                writer.vectorize(name, writer.loops(name)[-1])


def frame_of(graph: ComputeGraph) -> Frame | None:
    reductions = [stage for stage in graph.stages if stage.reduce_axes]
    if len(reductions) != 1 or not reductions[0].axes:
        return None
    reduction = reductions[0]
    if (epilogue := epilogue_of(graph, reduction)) is None:
        return None
    inlined = always_inlined(graph) | {stage.name: stage for stage in epilogue[:-1]}
    places = {
        stage.name: _places(graph, stage, reduction)
        for stage in graph.stages
        if stage.body and stage.name not in inlined and stage not in (reduction, graph.output)
    }
    return Frame(graph, reduction, inlined, places)


def _places(graph: ComputeGraph, feeder: Stage, reduction: Stage) -> tuple[str, ...]:
    """Where a stage that the reduction reads many times can be computed."""
    assert feeder.body
    if is_gathered(graph, feeder):
        return ("root",)
    is_free = not count_flops(feeder.body)
    if graph.consumers(feeder.name) != [reduction]:
        return ("root", "inline")
    return ("root", "block", "line", *["inline"] * 2 * is_free)
