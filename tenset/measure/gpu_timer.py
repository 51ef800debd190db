"""The timing worker's side for a GPU: the functions of timer.py, with warm weights."""

import os

from tenset.backend.compiled import CompiledKernel
from tenset.backend.cuda.device import LoadedKernel
from tenset.errors import TensetError
from tenset.measure.example import Example, Examples, Inputs
from tenset.measure.timer import MAX_RUNS
from tenset.program.graph import ComputeGraph

_examples = Examples()
_loaded: dict[str, tuple[LoadedKernel, Example, float]] = {}


def begin_batch(
    graph: ComputeGraph, threads: int, scratch_bytes: int, inputs: Inputs = None
) -> bool:
    _loaded.clear()
    return _examples.of(graph, inputs).is_finite


def check(graph: ComputeGraph, compiled: CompiledKernel) -> float:
    example, kernel = _examples.of(graph), LoadedKernel(compiled.kernel)
    try:
        (seconds,) = kernel(example.inputs, example.output)
    except TensetError:
        os.abort()  # after a fault, CUDA serves this process no more
    _loaded[compiled.kernel.symbol] = kernel, example, seconds
    return example.error()


def time_runs(symbol: str, seconds: float, network_weight_bytes: int) -> list[float]:
    kernel, example, last = _loaded[symbol]
    runs = min(int(seconds / max(last, 1e-6)) + 2, MAX_RUNS)
    samples = kernel(example.inputs, example.output, runs)[1:]
    _loaded[symbol] = kernel, example, min(samples)
    return samples
