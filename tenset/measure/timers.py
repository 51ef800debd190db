"""The parent's side of a timing worker on this machine."""

import importlib
from typing import Protocol

from tenset.backend.compiled import CompiledKernel
from tenset.measure.example import Inputs
from tenset.program.graph import ComputeGraph
from tenset.system.worker import Worker

SETUP_SECONDS = 600


class Timer(Protocol):
    """Each may raise CallFailed, and the batch must then begin again."""

    def begin_batch(
        self, graph: ComputeGraph, threads: int, scratch_bytes: int, inputs: Inputs
    ) -> bool:
        """Returns whether the answer that kernels are held to is finite throughout."""
        ...

    def check(self, timeout: float, graph: ComputeGraph, compiled: CompiledKernel) -> float: ...

    def time_runs(
        self, timeout: float, symbol: str, seconds: float, weight_bytes: int
    ) -> list[float]: ...

    def close(self) -> None: ...


class LocalTimer:
    def __init__(self, is_gpu: bool) -> None:
        name = "tenset.measure.gpu_timer" if is_gpu else "tenset.measure.timer"
        self._worker, self._module = Worker(name), importlib.import_module(name)

    def begin_batch(
        self, graph: ComputeGraph, threads: int, scratch_bytes: int, inputs: Inputs
    ) -> bool:
        arguments = graph, threads, scratch_bytes, inputs
        return self._worker.call(SETUP_SECONDS, self._module.begin_batch, *arguments)

    def check(self, timeout: float, graph: ComputeGraph, compiled: CompiledKernel) -> float:
        return self._worker.call(timeout, self._module.check, graph, compiled)

    def time_runs(
        self, timeout: float, symbol: str, seconds: float, weight_bytes: int
    ) -> list[float]:
        return self._worker.call(timeout, self._module.time_runs, symbol, seconds, weight_bytes)

    def close(self) -> None:
        self._worker.close()
