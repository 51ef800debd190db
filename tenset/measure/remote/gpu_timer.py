"""The twin of ../gpu_timer.py: an agent loads gpu_trial.c, and calls it as it would a kernel."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tenset.backend.compiled import CompiledKernel
from tenset.errors import TensetError
from tenset.measure import gpu_requests
from tenset.measure.gpu_requests import ANSWER, FUNCTION, Purpose, request_for, seconds_in
from tenset.measure.gpu_trial import trial_of
from tenset.measure.remote.agent import Agent, Request
from tenset.measure.remote.agent_timer import OUTPUT, SCRATCH, AgentTimer
from tenset.program.graph import ComputeGraph
from tenset.system.worker import CallFailed

_LIBRARY, _WORDS, _ANSWER, _IMAGE, _SYMBOL = range(251, 256)  # after the weights' slots


class GpuAgentTimer(AgentTimer):
    def __init__(self, agent: Agent, architecture: str, library: bytes) -> None:
        super().__init__(agent, architecture)
        self._library = library

    def forget(self) -> None:
        super().forget()
        self._is_open = False
        self._checked: dict[str, tuple[CompiledKernel, list[int]]] = {}

    def ask(self, request: gpu_requests.Request, slots: Sequence[int] = ()) -> np.ndarray:
        agent = self.agent
        if not self._is_open:
            agent.open(_LIBRARY, FUNCTION, self._library)
            self._is_open = True
        for slot, array in zip((_WORDS, _IMAGE, _SYMBOL), request, strict=True):
            agent.store(slot, array)
        agent.fill(_ANSWER, ANSWER.itemsize, 0)
        words = [_LIBRARY, 1, 1, 0, 0, _WORDS, _ANSWER, _IMAGE, _SYMBOL, *slots]
        agent.ask(Request.TIME_KERNEL, words, seconds=self.timeout)
        return agent.fetch(_ANSWER, np.zeros((), ANSWER))

    def _seconds(self, request: gpu_requests.Request, slots: Sequence[int]) -> list[float]:
        try:
            return seconds_in(self.ask(request, slots))
        except TensetError as error:
            with suppress(CallFailed):  # after a fault, CUDA serves that process no more
                self.ask(request_for(Purpose.END))
            raise CallFailed(str(error)) from None

    def check(self, graph: ComputeGraph, compiled: CompiledKernel) -> float:
        inputs = [self._input(at, stage, compiled) for at, stage in enumerate(graph.inputs)]
        self.agent.fill(OUTPUT, self._example.output.nbytes)
        self._seconds(trial_of(compiled), [*(slot for slot, _ in inputs), OUTPUT])
        timed = [SCRATCH if pooled else slot for slot, pooled in inputs]  # which are not read
        self._checked[compiled.kernel.symbol] = compiled, [*timed, OUTPUT]
        return self._error(compiled)

    def time_runs(self, symbol: str, seconds: float, network_weight_bytes: int) -> list[float]:
        compiled, slots = self._checked[symbol]
        return self._seconds(trial_of(compiled, seconds, network_weight_bytes), slots)
