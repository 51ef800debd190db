"""What timer.py does in a worker, done by an agent. The answers are still checked here."""

import tempfile
from itertools import count
from pathlib import Path

import numpy as np

from tenset.backend.compiled import CompiledKernel
from tenset.backend.linker import linked
from tenset.backend.storage import aligned
from tenset.measure.example import Examples
from tenset.measure.remote.agent import POOL, Agent, Request
from tenset.measure.timer import MAX_RUNS, POOL_VALUE
from tenset.program.graph import ComputeGraph

_OUTPUT, _SCRATCH, _FIRST_INPUT = 1, 2, 3


class AgentTimer:
    def __init__(self, agent: Agent, architecture: str) -> None:
        self.agent, self._architecture, self._examples = agent, architecture, Examples()
        self.forget()

    def forget(self) -> None:
        """The agent is a new one."""
        self._pool_bytes = 0
        self._held: dict[int, np.ndarray] = {}  # the weights last sent, by position

    def begin_batch(self, graph: ComputeGraph, threads: int, scratch_bytes: int) -> None:
        self._example, self._threads = self._examples.of(graph), threads
        self._slots = count(_FIRST_INPUT + len(graph.inputs))
        self._calls: dict[str, list[int]] = {}  # a kernel's slot, and then its arguments
        self._held.clear()
        self.agent.fill(_SCRATCH, scratch_bytes)
        for position, stage in enumerate(graph.inputs):
            if not _is_pooled(stage.is_weight, stage.dtype):
                self.agent.store(_FIRST_INPUT + position, self._example.inputs[position])

    def check(self, graph: ComputeGraph, compiled: CompiledKernel, timeout: float) -> float:
        agent, example, kernel = self.agent, self._example, next(self._slots)
        with tempfile.TemporaryDirectory(prefix="tenset-") as folder:
            (code := Path(folder, "kernel.o")).write_bytes(compiled.kernel.object_code)
            library = linked(self._architecture, "a kernel", ["-shared", "-nostdlib", code])
        agent.open(kernel, compiled.kernel.symbol, library)
        checked, timed = [], []
        for position, stage in enumerate(graph.inputs):
            slot = argument = _FIRST_INPUT + position
            if stage.is_weight or compiled.graph.inputs[position].recipe:
                values = compiled.prepare(position, example.inputs[position], stage)
                if not _is_pooled(stage.is_weight, stage.dtype):
                    agent.store(slot := next(self._slots), values)
                    argument = slot
                else:
                    if not np.array_equal(self._held.get(position, ()), values.ravel()):
                        agent.store(slot, values)
                    self._held[position], argument = values.ravel(), -aligned(values.nbytes)
            checked.append(slot)
            timed.append(argument)
        # An element that the kernel skips, or reads before writing, must not pass on an old value.
        agent.fill(_OUTPUT, example.output.nbytes)
        agent.fill(_SCRATCH, compiled.kernel.scratch_bytes)
        words = [kernel, self._threads, 1, 0, 0, *checked, _OUTPUT, _SCRATCH]
        agent.ask(Request.TIME_KERNEL, words, seconds=timeout)
        example.output[...] = agent.fetch(_OUTPUT, example.output)
        compiled.restore(example.output)
        self._calls[compiled.kernel.symbol] = [kernel, *timed, _OUTPUT, _SCRATCH]
        return example.error()

    def time_runs(
        self, symbol: str, seconds: float, network_weight_bytes: int, timeout: float
    ) -> list[float]:
        kernel, *arguments = self._calls[symbol]
        needed = -sum(each for each in arguments if each < 0)
        cycle = max(network_weight_bytes, needed)
        if self._pool_bytes < cycle + needed:
            self.agent.fill(POOL, cycle + needed, POOL_VALUE)
            self._pool_bytes = cycle + needed
        words = [kernel, self._threads, MAX_RUNS + 1, int(seconds * 1e6), cycle, *arguments]
        samples = np.frombuffer(
            self.agent.ask(Request.TIME_KERNEL, words, seconds=timeout)
        ).tolist()
        return samples[1:] or samples  # the first run woke the threads and warmed the inputs


def _is_pooled(is_weight: bool, dtype: str) -> bool:
    return is_weight and dtype == "float32"
