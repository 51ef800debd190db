"""A chain of one, as the templates know it."""

from collections.abc import Mapping
from dataclasses import dataclass

from tenset.program.graph import ComputeGraph, Stage
from tenset.program.machine import Machine
from tenset.search.chain import Chain, chain_of_one
from tenset.search.sketch import Choose
from tenset.search.writer import Loop, Writer


@dataclass(frozen=True)
class Frame:
    chain: Chain
    graph: ComputeGraph
    reduction: Stage
    places: Mapping[str, tuple[str, ...]]
    vectorizes: bool

    def open(self, writer: Writer, places: Mapping[str, str]) -> tuple[str, str]:
        return self.chain.open(writer, places).popitem()

    def close(
        self,
        writer: Writer,
        places: Mapping[str, str],
        loops: tuple[Loop, Loop],
        machine: Machine,
        choose: Choose,
    ) -> None:
        self.chain.close(writer, places, {self.graph.output.name: loops}, machine, choose)


def frame_of(graph: ComputeGraph) -> Frame | None:
    chain = chain_of_one(graph)
    return Frame(chain, graph, graph.main_stage, chain.places, chain.vectorizes) if chain else None
