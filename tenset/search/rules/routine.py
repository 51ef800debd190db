"""A sort or a running total, whose loops are its own. It only chooses whether to use threads."""

from tenset.program.graph import ComputeGraph
from tenset.program.machine import Machine
from tenset.search.sketch import Choose, Sketch, parallel_options
from tenset.search.writer import Writer


def routine_rule(graph: ComputeGraph, machine: Machine) -> Sketch | None:
    output = graph.output

    def sketch(writer: Writer, choose: Choose) -> None:
        if output.shape[0] > 1 and choose("parallel", parallel_options(graph.inputs[0].size)):
            writer.parallel(output.name, writer.loops(output.name)[0])

    return sketch if output.routine else None
