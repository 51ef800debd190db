"""One kernel's estimate in seconds, with what bounds it, for people."""

from typing import NamedTuple

from tenset.learning.features.encode import encode
from tenset.learning.features.estimate.reading import column
from tenset.learning.features.estimate.sheet import CALL_CYCLES, cpu_of
from tenset.learning.features.featurize import featurize_encoded
from tenset.program.graph import ComputeGraph
from tenset.program.machine import Machine
from tenset.program.steps import Steps

# Each part, what it is called, and what it counts for. The last three add to the time, where the
# others overlap.
_BOUNDS = {
    "multiplying": ("multiply-adds", 1.01),  # and not the vector pipes, if they are the same
    "computing": ("vector instructions", 1),
    "loading": ("loads", 1),
    "storing": ("stores", 1),
    "issuing": ("instruction issue", 1),
    "waiting": ("latency", 1),
    "l2": ("L2", 1),
    "l3": ("L3", 1),
    "memory": ("memory", 1),
    "spilling": ("spills", 2),
    "foreign": ("other cores' caches", 1.5),
    "idling": ("idle cores", 2.5),
    "launching": ("launches", 1.5),
}
_CALL = "call overhead"


class KernelEstimate(NamedTuple):
    seconds: float
    bound: str
    peak_seconds: float


def peak_seconds(graph: ComputeGraph, machine: Machine, network_weight_bytes: int) -> float:
    """The task's roofline: its arithmetic at the peak, or else its arguments at the speed of L2
    and its weights at that of memory, whichever takes longest."""
    cpu = cpu_of(machine, graph, network_weight_bytes)
    return (cpu.ideal_cycles - CALL_CYCLES) / cpu.gigahertz / 1e9


def estimate_of(
    graph: ComputeGraph, steps: Steps, machine: Machine, network_weight_bytes: int
) -> KernelEstimate | None:
    """None for a GPU's program, and for steps that do not fit."""
    row, (error,) = featurize_encoded(graph, machine, [encode(steps)], True, network_weight_bytes)
    if error or not (ratio := column(row, "physics.estimate").item()):
        return None
    cpu = cpu_of(machine, graph, network_weight_bytes)
    cycles = ratio * cpu.ideal_cycles
    shares = {
        word: weight * column(row, f"physics.{part}").item()
        for part, (word, weight) in _BOUNDS.items()
    }
    shares[_CALL] = CALL_CYCLES / cycles
    return KernelEstimate(
        cycles / cpu.gigahertz / 1e9,
        max(shares, key=shares.__getitem__),
        peak_seconds(graph, machine, network_weight_bytes),
    )
