"""The timing worker's side: check a kernel, and time it as it would run in a network.

There its inputs were just written, so they are warm. Its weights were last read a whole run ago. So
each run here takes its weights from the next stretch of a pool as large as the network's weights.

On more threads than can run at once, each one's share is timed alone; shares.py adds them up.

remote/agent_timer.py is its twin for machines without Python; tests/measure/test_rpc.py holds them
to the same verdicts. scripts/time_batches.py times checked kernels likewise, without tenset.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tenset.backend.compiled import CompiledKernel
from tenset.backend.storage import aligned
from tenset.measure.example import Examples, Inputs, is_pooled, placed
from tenset.measure.jit import load_kernel
from tenset.measure.shares import Simulation, trial_seconds
from tenset.measure.threads import configure_threads, must_simulate, simulating
from tenset.program.graph import ComputeGraph
from tenset.system.memory import allocate

MAX_RUNS = 30
SIMULATED_RUNS = 4  # at least. In a single one, any interrupt would make its share the longest
POOL_BYTE = 0x3C  # repeated, it is an ordinary number in every floating type: 0.01 in float32
UNWRITTEN_BYTE = 0xFF  # a NaN in each of them


class _Loaded(NamedTuple):
    function: Callable[..., int]
    addresses: list[int]
    weight_bytes: dict[int, int]  # by position
    inputs: list[np.ndarray]  # those that do not come from the pool must stay alive


_examples = Examples()
_loaded: dict[str, _Loaded] = {}
_memory = {"pool": np.zeros(0, np.uint8), "scratch": np.zeros(0, np.uint8)}
_cursor = 0
_simulation, _simulated_threads = Simulation(), 0


def begin_batch(
    graph: ComputeGraph, threads: int, scratch_bytes: int, inputs: Inputs = None
) -> bool:
    global _simulated_threads
    configure_threads(threads)
    _simulated_threads = threads if must_simulate(threads) else 0
    _loaded.clear()
    if not len(_memory["pool"]):  # nothing has been timed, so no task is likely to come again
        _examples.drop_others(graph)
    if len(_memory["scratch"]) <= scratch_bytes:
        _memory["scratch"] = allocate(scratch_bytes + 1)
    return _examples.of(graph, inputs).is_finite


def check(graph: ComputeGraph, compiled: CompiledKernel) -> float:
    """Load the kernel, and return its error against the unscheduled `graph`."""
    example, function = _examples.of(graph), load_kernel(compiled.kernel)
    inputs = list(example.inputs)
    for position, stage in enumerate(graph.inputs):
        if stage.is_weight:
            inputs[position] = compiled.prepare(position, inputs[position], stage)
        elif compiled.graph.inputs[position].recipe:
            inputs[position] = placed(compiled.prepare(position, inputs[position], stage))
    addresses = [array.ctypes.data for array in (*inputs, example.output, _memory["scratch"])]
    # An element that the kernel skips, or reads before writing, must not pass on an old value.
    example.output.view(np.uint8).fill(UNWRITTEN_BYTE)
    _memory["scratch"][: compiled.kernel.scratch_bytes].fill(UNWRITTEN_BYTE)
    if function(*addresses):
        raise RuntimeError("the kernel reported a failure")
    compiled.restore(example.output)
    pooled = {
        position: aligned(inputs[position].nbytes)
        for position, stage in enumerate(graph.inputs)
        if is_pooled(graph, stage)
    }
    kept = [array for position, array in enumerate(inputs) if position not in pooled]
    _loaded[compiled.kernel.symbol] = _Loaded(function, addresses, pooled, kept)
    return example.error()


def time_runs(symbol: str, seconds: float, network_weight_bytes: int) -> list[float]:
    """The seconds of each run of a checked kernel, for about `seconds`. Simulated runs give one
    figure between them."""
    global _cursor
    function, addresses, weight_bytes, _ = _loaded[symbol]
    needed = sum(weight_bytes.values())
    cycle = network_weight_bytes * (network_weight_bytes > needed)  # else each run takes it all
    if len(_memory["pool"]) <= cycle + needed:
        _memory["pool"] = np.zeros(0, np.uint8)  # or both would be held for a moment
        _memory["pool"] = allocate(cycle + needed + 1)
        _memory["pool"].fill(POOL_BYTE)
    samples: list[float] = []
    shares: list[np.ndarray] = []
    spent = 0.0
    least = SIMULATED_RUNS if _simulated_threads else 2
    while len(samples) < least or (spent < seconds and len(samples) <= MAX_RUNS):
        _cursor *= _cursor < cycle
        for position, nbytes in weight_bytes.items():
            addresses[position] = _memory["pool"].ctypes.data + _cursor
            _cursor += nbytes
        if _simulated_threads:
            whole, own = _simulation.shares_of(partial(_time_shares, function, addresses))
            shares.append(own)
        else:
            whole = _time(function, addresses)
        samples.append(whole)
        spent += whole
        if spent > 10 * seconds and len(samples) == 1:
            break  # so slow that a warm-up changes nothing
    return counted(samples, shares)


def counted(samples: list[float], shares: Sequence[np.ndarray] = ()) -> list[float]:
    """The first of several runs woke the threads and warmed the inputs."""
    first = len(samples) > 1
    return [trial_seconds(samples[first:], shares[first:])] if shares else samples[first:]


def _time(function: Callable[..., int], addresses: list[int]) -> float:
    start = time.perf_counter()
    function(*addresses)
    return time.perf_counter() - start


def _time_shares(function: Callable[..., int], addresses: list[int], simulation: int) -> float:
    with simulating(simulation, _simulated_threads):
        return _time(function, addresses)
