"""The timing worker's side for a GPU: the functions of timer.py. gpu_trial.c says how it times.

remote/gpu_timer.py is its twin for an RPC server.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tenset.backend.compiled import CompiledKernel
from tenset.measure.example import Examples, Inputs, is_pooled
from tenset.measure.gpu_requests import seconds_in
from tenset.measure.gpu_trial import DRIVER_VARIABLE, ask_here, trial_of
from tenset.program.graph import ComputeGraph
from tenset.runtime.library import load

_examples = Examples()
_loaded: dict[str, tuple[CompiledKernel, list[np.ndarray]]] = {}


def use_driver(path: Path) -> None:
    """In place of NVIDIA's."""
    os.environ[DRIVER_VARIABLE] = str(path)


def begin_batch(
    graph: ComputeGraph, threads: int, scratch_bytes: int, inputs: Inputs = None
) -> bool:
    _loaded.clear()
    return _examples.of(graph, inputs).is_finite


def check(graph: ComputeGraph, compiled: CompiledKernel) -> float:
    example = _examples.of(graph)
    inputs = [*map(compiled.prepare, range(len(graph.inputs)), example.inputs, graph.inputs)]
    seconds_in(ask_here(trial_of(compiled), [*inputs, example.output]))
    pairs = zip(inputs, graph.inputs, strict=True)  # a timed run does not read the weights
    timed = [np.empty(0) if is_pooled(graph, stage) else array for array, stage in pairs]
    _loaded[compiled.kernel.symbol] = compiled, [*timed, example.output]
    return example.error()


def time_runs(symbol: str, seconds: float, network_weight_bytes: int) -> list[float]:
    compiled, arrays = _loaded[symbol]
    return seconds_in(ask_here(trial_of(compiled, seconds, network_weight_bytes), arrays))


def run_library(path: Path, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    outputs = load(path)(*inputs)
    return outputs if isinstance(outputs, list) else [outputs]
