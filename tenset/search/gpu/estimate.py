"""How long a GPU takes over a program, from its occupancy and its traffic.

The rates are NVIDIA's published ones, and the latencies are round figures. The counts of registers
follow what nvcc gives. Nothing here was fitted to a time on a GPU.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tenset.backend.cuda.launch import Launch
from tenset.backend.cuda.source import lowered
from tenset.backend.cuda.weights import packed_for
from tenset.backend.storage import Buffer
from tenset.backend.work import Work
from tenset.errors import InstantiationError, ProgramError
from tenset.program.gpus import SCHEDULERS, WARP, Gpu
from tenset.program.graph import ComputeGraph
from tenset.program.machine import Machine
from tenset.program.steps import Scope, Steps
from tenset.program.task import Program, Task
from tenset.search.gpu.demands import demands_of

_LAUNCH_SECONDS = 1.5e-6  # between two kernels of a graph
_ALONE_CYCLES = 1.7  # for each instruction of a warp that no other covers for
_L2_CYCLES, _MEMORY_CYCLES, _BARRIER_CYCLES, _BLOCK_CYCLES = 350, 750, 40, 100
_L2_BYTES = 40, 22  # in a cycle, to one multiprocessor: if it is alone, and if all ask
_CODE_CYCLES = 1.0  # to fetch an instruction the first time
_MEMORY_SHARE = 0.8  # of its peak rate
_OVERLAP = 2.5  # the norm by which bounds add up: 1 would be not at all, and infinity wholly
_SPILL_FACTOR = 4
_LEAST_OPERANDS = 28  # registers; with fewer for a tile's operands, nvcc spills


class Estimate(NamedTuple):
    seconds: float
    bound: str  # of its slowest kernel


def estimate_of(
    graph: ComputeGraph, steps: Steps, machine: Machine, network_weight_bytes: int
) -> Estimate | None:
    """None if the steps do not fit, or break a limit of the device."""
    try:
        launches, roots, buffers = lowered(packed_for(graph, steps).graph, steps)
    except (InstantiationError, ProgramError):
        return None
    are_cold = _are_cold(machine, network_weight_bytes)
    weights = {stage.name for stage in graph.inputs if stage.is_weight and are_cold}
    kernels = [
        _kernel(launch, root, buffers, weights, machine)
        for launch, root in zip(launches, roots, strict=True)
    ]
    return Estimate(sum(each.seconds for each in kernels), max(kernels).bound)


def speeds_of(
    task: Task, machine: Machine, programs: Sequence[Program], network_weight_bytes: int
) -> np.ndarray:
    """Over the task's ideal. NaN for a program that cannot run."""
    graph = next(iter(task.variants.values()))  # a template's task may lack its own
    ideal = peak_seconds(graph, machine, network_weight_bytes) + _LAUNCH_SECONDS
    found = (estimate_of(*task.paired(x), machine, network_weight_bytes) for x in programs)
    return np.array([ideal / each.seconds if each else math.nan for each in found], np.float32)


def peak_seconds(graph: ComputeGraph, machine: Machine, network_weight_bytes: int) -> float:
    """The task's roofline: its arithmetic at the peak, its arguments at the speed of L2, or its
    weights at that of memory."""
    gpu = _gpu_of(machine)
    moved = sum(graph.by_name[name].nbytes for name in graph.arguments)
    weights = sum(
        x.nbytes for x in graph.inputs if x.is_weight and x.name in graph.main_stage.producers
    )
    cycles = max(graph.flops / 2 / gpu.float_lanes, min(moved, graph.flops or moved) / _L2_BYTES[1])
    cold = weights * _are_cold(machine, network_weight_bytes)
    return max(cycles / machine.cores / gpu.gigahertz, cold / gpu.gigabytes_per_second) / 1e9


def _gpu_of(machine: Machine) -> Gpu:
    assert machine.gpu
    return machine.gpu


def _are_cold(machine: Machine, nbytes: int) -> bool:
    return nbytes > machine.l3_bytes / 2


def _joined(*bounds: float) -> float:
    return sum(each**_OVERLAP for each in bounds) ** (1 / _OVERLAP)


def _kernel(
    launch: Launch, root: Work, buffers: dict[str, Buffer], cold: set[str], machine: Machine
) -> Estimate:
    gpu, demands = _gpu_of(machine), demands_of(launch, root, buffers)
    shared_bytes = launch.used_bytes(buffers)[Scope.SHARED]
    most = gpu.most_registers(launch.threads)
    registers = min(math.ceil(demands.registers + demands.operand_registers), most)
    fitting = gpu.blocks_at_once(launch.threads, registers, shared_bytes)
    blocks = -(-launch.blocks // machine.cores)  # of the busiest multiprocessor
    waves = -(-blocks // fitting)

    sizes = {name: buffers[name].nbytes for name in demands.tensors}
    stored = sum(n for x, n in sizes.items() if x in cold or _are_cold(machine, n))
    from_memory = min(stored, demands.l2_bytes * launch.blocks)
    latency = _MEMORY_CYCLES if from_memory * 8 > demands.l2_bytes else _L2_CYCLES
    own = demands.path * _ALONE_CYCLES
    alone = _joined(own, demands.covered_waits * latency) + demands.waits * latency
    alone += demands.barriers * _BARRIER_CYCLES + _BLOCK_CYCLES

    arithmetic = WARP * (demands.multiplies / gpu.float_lanes + demands.doubles / gpu.double_lanes)
    l2_turns = max(blocks / _L2_BYTES[0], launch.blocks / machine.cores / _L2_BYTES[1])
    bounds = {
        "arithmetic": blocks * max(arithmetic, demands.instructions / SCHEDULERS),
        "shared memory and L1": blocks * demands.wavefronts,
        "L2": demands.l2_bytes * l2_turns,
        "memory": from_memory / (gpu.gigabytes_per_second * _MEMORY_SHARE) * gpu.gigahertz,
        "latency": max(waves * alone, launch.blocks),  # a GPU starts about one block a cycle
    }
    cycles = _joined(*bounds.values()) + demands.code * _CODE_CYCLES
    spills = demands.registers + min(demands.operand_registers, _LEAST_OPERANDS) > most
    bounds["spills"] = cycles * (_SPILL_FACTOR - 1) * spills
    bounds["launches"] = _LAUNCH_SECONDS * gpu.gigahertz * 1e9
    cycles += bounds["spills"] + bounds["launches"]
    return Estimate(cycles / gpu.gigahertz / 1e9, max(bounds, key=bounds.__getitem__))
