"""What the estimate works on: the processor as plain numbers, and a row for each statement."""

import math
from typing import NamedTuple

import numpy as np

from tenset.learning.features.loops import MAX_DEPTH
from tenset.learning.features.tables import Tables, record_of, task_flops
from tenset.program.graph import ComputeGraph
from tenset.program.index import Index
from tenset.program.machine import Backend, Machine
from tenset.program.operators.winograd import untransformed_bytes

CALL_CYCLES = 1500  # of any kernel: its arguments, and its first lines of code


class Cpu(NamedTuple):
    """See program/processors.py."""

    lanes: float
    registers: float
    pointers: float  # registers that a loop can spare for addresses
    fuses: bool  # has multiply-adds
    cores: float
    is_stock_tvm: bool
    has_even_shares: bool
    gigahertz: float
    width_bytes: float
    multiply_adds: float
    vector_operations: float
    loads: float
    stores: float
    instructions: float
    latency_cycles: float
    decoded_instructions: float
    l1_bytes: float
    l2_bytes: float
    l3_bytes: float
    l2_rate: float
    l3_rate: float
    memory_rate: float
    socket_rate: float
    neighbour_rate: float
    vector_bytes: float
    network_weight_bytes: float
    input_bytes: float
    output_bytes: float
    weight_bytes: float
    flops: float
    peak_cycles: float  # of those
    ideal_cycles: float  # of the task, and the same for all its variants


def _argument_bytes(graph: ComputeGraph) -> tuple[int, int]:
    """Of its inputs, and of its weights. A gather reads no more of a table than it gives."""
    loads = (load for stage in graph.stages for load in stage.loads)
    tables = {x.tensor for x in loads if not all(isinstance(index, Index) for index in x.indices)}
    sums = [0, 0]
    for stage in graph.inputs:
        nbytes = untransformed_bytes(stage)
        sums[stage.is_weight] += (
            min(nbytes, graph.output.nbytes) if stage.name in tables else nbytes
        )
    return sums[0], sums[1]


def cpu_of(machine: Machine, graph: ComputeGraph, network_weight_bytes: int = 0) -> Cpu:
    """Unless the network's weights are given, they are more than a cache holds."""
    _, gigahertz, pipes, caches, rates = machine.processor
    lanes, vector_bytes = machine.lanes_of(graph.precision), 4 * machine.lanes
    is_arm = machine.registers > 16 > machine.lanes
    fuses = is_arm or machine.lanes > 4
    products = pipes.multiply_adds * min(pipes.width_bytes / vector_bytes, 1) * lanes
    inputs, weights = _argument_bytes(graph)
    flops, all_weights = max(task_flops(graph), graph.output.size), network_weight_bytes or 1e30
    is_cached = all_weights < caches.l3_bytes
    ideal = max(
        peak_cycles := flops / (products * (1 + fuses)),
        (inputs + 2 * graph.output.nbytes) / rates.l2,
        weights / (rates.l3 if is_cached else min(rates.memory, rates.socket / machine.cores)),
    )
    return Cpu._make(
        (
            *map(float, (lanes, machine.registers, 26 if is_arm else 11)),
            fuses,
            float(machine.cores),
            machine.backend == Backend.TVM,
            machine.backend != Backend.TENSET,
            *map(float, (gigahertz, *pipes, *caches, *rates, vector_bytes)),
            *map(float, (all_weights, inputs, graph.output.nbytes, weights, flops)),
            peak_cycles / machine.cores,
            ideal / machine.cores + CALL_CYCLES,
        )
    )


STATEMENT = record_of(
    # Levels: the innermost loop that stays one, those that make the lanes, and those of the jobs.
    "rolled first_lane end_lane first_job end_job root is_in_registers is_parallel "
    "cut",  # the dimension of its output that the cores divide; -1 if they divide none
    "vector pieces "  # the lanes' extent, and the registers that hold them
    "filled share "  # of its iterations: those that no tail's test skips; the busiest core's
    "spilled code "  # the share of its values without a register; its instructions
    "multiplying computing loading storing issuing waiting cycles "  # of all its iterations
    "core_bytes "  # of its tensor, that the busiest core touches
    # Of a statement at the root and all inside it, on the busiest core:
    "launches threads foreign nest_cycles near far cold stalls cold_bytes",
)


class Sheet(NamedTuple):
    """The first index is the stage, and the second a level: a loop, from the outermost."""

    statements: np.ndarray
    turns: np.ndarray  # of that loop; one for each register, if it is vectorized
    taken: np.ndarray  # the iterations of that loop that the busiest core does
    elements: np.ndarray  # [..., access]: touched from that level inwards
    bytes: np.ndarray  # [..., access]: the same, in whole lines
    run_bytes: np.ndarray  # [..., access]: contiguous
    footprint_bytes: np.ndarray  # of one iteration of that loop, with all the statements inside it
    cycles_inside: np.ndarray  # of all of them, on the busiest core


def new_sheet(tables: Tables) -> Sheet:
    shape = len(tables.stages), MAX_DEPTH + 2, int(tables.stages["accesses"].max())
    by_level, by_access = np.zeros((4, *shape[:2])), np.zeros((3, *shape))
    return Sheet(np.zeros(shape[0], STATEMENT), *by_level[:2], *by_access, *by_level[2:])


def overlapped(first: float, second: float) -> float:
    """The time of two kinds of work side by side. A core overlaps them well, but where they are
    equal each is now and then held up by the other, which adds a fifth."""
    first, second = first * first, second * second
    return math.sqrt(math.sqrt(first * first + second * second))
