"""Build programs on all cores, then check and time them one at a time. The two never overlap."""

import math
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from typing import Any, Self

from tenset.backend.compiled import CompiledKernel
from tenset.backend.cuda import device
from tenset.backend.kernel import compile_kernel
from tenset.measure.example import Inputs, tolerance_of
from tenset.measure.fleet import Fleet, as_finished
from tenset.measure.timers import LocalTimer, Timer
from tenset.program.graph import ComputeGraph
from tenset.program.machine import machine_of
from tenset.program.steps import Steps
from tenset.program.target import Target
from tenset.program.task import Program, Task
from tenset.records.record import MeasureErrorNo
from tenset.runtime.cores import default_threads
from tenset.system.worker import CallFailed, CallTimedOut, Worker

_MAX_BUILDERS = 8  # each holds a compiler, and batches are small
_ROUNDS, _ROUND_SECONDS = 4, 0.004
_LOST = (2.0, 1.3)  # this much slower than the best after one round, or more, it gets no other
_PATIENT_SECONDS = 60  # for a check alone, of a kernel that the network needs


@dataclass(frozen=True)
class Measurement:
    compiled: CompiledKernel | None = None
    latency_seconds: float = math.inf
    error: MeasureErrorNo = MeasureErrorNo.NO_ERROR
    message: str = ""
    seconds: float = 0  # that building and timing took


class Measurer:
    def __init__(
        self,
        target: Target,
        threads: int,
        build_timeout: float,
        run_timeout: float,
        servers: Fleet[Any] | None = None,
    ) -> None:
        """With `servers`, whose machines are Timers, nothing is timed here. They stay open."""
        self.target, self.threads = target, threads
        self._build_timeout, self._run_timeout = build_timeout, run_timeout
        self._compile = device.compile_kernel if target.is_gpu else compile_kernel
        self.builders = min(default_threads(), _MAX_BUILDERS)
        self._builders = [Worker(self._compile.__module__) for _ in range(self.builders)]
        self._building = threading.Lock()
        self._local = [] if servers else [LocalTimer(target.is_gpu)]
        self.timers: Fleet[Timer] = servers or Fleet("this machine", 1, print, *self._local)
        # What a task reads in its network, for those that random inputs do not suit.
        self.activations: Callable[[ComputeGraph], Inputs] = lambda graph: None
        self._given: dict[str, Inputs] = {}  # by digest

    def use_activations(self, graph: ComputeGraph) -> Inputs:
        """From now on, in place of random inputs."""
        self._given[graph.digest] = self.activations(graph)
        return self._given[graph.digest]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for worker in self._builders:
            worker.close()
        for timer in self._local:
            timer.close()

    def build(
        self,
        programs: Sequence[tuple[ComputeGraph, Steps]],
        target: Target | None = None,
        timeout: float = 0,
    ) -> list[Measurement]:
        with self._building:
            return self._build(programs, target or self.target, timeout or self._build_timeout)

    def _build(
        self, programs: Sequence[tuple[ComputeGraph, Steps]], target: Target, timeout: float
    ) -> list[Measurement]:
        results = [Measurement()] * len(programs)
        waiting, idle = list(enumerate(programs))[::-1], list(self._builders)
        running: dict[Worker, tuple[int, float]] = {}
        while waiting or running:
            while waiting and idle:
                worker, (number, program) = idle.pop(), waiting.pop()
                worker.submit(timeout, self._compile, *program, target)
                running[worker] = number, time.monotonic()
            ready = wait(
                [worker.connection for worker in running],
                min(worker.deadline for worker in running) - time.monotonic(),
            )
            for worker in list(running):
                if worker.connection in ready or worker.deadline <= time.monotonic():
                    number, start = running.pop(worker)
                    try:
                        result = Measurement(worker.result())
                    except CallFailed as failure:
                        result = _failed(
                            failure,
                            MeasureErrorNo.BUILD_TIMEOUT_ERROR,
                            MeasureErrorNo.COMPILE_HOST_ERROR,
                        )
                    results[number] = replace(result, seconds=time.monotonic() - start)
                    idle.append(worker)
        return results

    def measure(
        self,
        task: Task,
        programs: Sequence[Program],
        network_weight_bytes: int,
        gauge: Measurement | None = None,
    ) -> list[Measurement]:
        """`gauge` is an earlier result for the task. It is timed again along with the programs, and
        their latencies are scaled by its drift, so that all of a task's trials compare. Several
        machines each take a share."""
        built = self.build([(task.variants[each.variant], each.steps) for each in programs])
        ways = max(min(self.timers.size, len(built)), 1)

        def share(first: int) -> list[Measurement]:
            if gauge is None:
                return self.run(task.graph, built[first::ways], network_weight_bytes)
            kernels = [Measurement(gauge.compiled), *built[first::ways]]
            again, *results = self.run(task.graph, kernels, network_weight_bytes)
            scale = 1 if again.error else gauge.latency_seconds / again.latency_seconds
            return [replace(each, latency_seconds=each.latency_seconds * scale) for each in results]

        results = list(built)
        for first, timed in as_finished(share, range(ways), ways):
            results[first::ways] = timed
        return results

    def run(
        self,
        graph: ComputeGraph,
        built: Sequence[Measurement],
        network_weight_bytes: int,
        rounds: int = _ROUNDS,
    ) -> list[Measurement]:
        """Check the kernels against `graph`, and time them in turns, because hosts drift."""
        for worker in self._builders if self._local else ():
            worker.wait_until_ready()  # one that was replaced would import TVM while we time
        return self.timers.use(
            lambda timer: self._run(timer, graph, built, network_weight_bytes, rounds)
        )

    def _begin(self, timer: Timer, graph: ComputeGraph, scratch_bytes: int) -> None:
        """An answer with NaNs or infinities leaves part of a kernel unchecked."""
        inputs = self._given.get(graph.digest)
        is_finite = timer.begin_batch(graph, self.threads, scratch_bytes, inputs)
        if not is_finite and inputs is None and (inputs := self.use_activations(graph)):
            timer.begin_batch(graph, self.threads, scratch_bytes, inputs)

    def _run(
        self,
        timer: Timer,
        graph: ComputeGraph,
        built: Sequence[Measurement],
        network_weight_bytes: int,
        rounds: int,
    ) -> list[Measurement]:
        results = list(built)
        kernels = {number: each.compiled for number, each in enumerate(built) if each.compiled}
        scratch_bytes = max((each.kernel.scratch_bytes for each in kernels.values()), default=0)
        cycle_bytes = min(network_weight_bytes, 4 * machine_of(self.target, self.threads).l3_bytes)
        samples: dict[int, list[float]] = {number: [] for number in kernels}
        loaded: set[int] = set()
        best_seconds = math.inf
        timeout = self._run_timeout if rounds else max(self._run_timeout, _PATIENT_SECONDS)
        # The first follows the builds, and may run at half speed until its threads have a core
        # each. So it gets every round, and ends the last: no other then meets a faster moment.
        first = min(kernels, default=0)
        for turn in range(max(rounds, 1)):
            is_last = 0 < turn == rounds - 1
            for number, compiled in sorted(
                kernels.items(), key=lambda each: is_last and each[0] == first
            ):
                start, result = time.monotonic(), results[number]
                has_lost = turn and min(samples[number]) > _LOST[turn > 1] * best_seconds
                if has_lost and number != first:
                    continue
                try:
                    if not loaded:
                        self._begin(timer, graph, scratch_bytes)
                    if number not in loaded:
                        loaded.add(number)
                        error = timer.check(timeout, graph, compiled)
                        if error > tolerance_of(graph):
                            result = Measurement(
                                error=MeasureErrorNo.WRONG_ANSWER_ERROR,
                                message=f"its output is off by {error:.1e}",
                            )
                    if rounds and not result.error:
                        samples[number] += timer.time_runs(
                            self._run_timeout, compiled.kernel.symbol, _ROUND_SECONDS, cycle_bytes
                        )
                        result = replace(result, latency_seconds=_typical(samples[number]))
                        best_seconds = min(best_seconds, result.latency_seconds)
                except CallFailed as failure:
                    result = _failed(
                        failure,
                        MeasureErrorNo.RUN_TIMEOUT_ERROR,
                        MeasureErrorNo.RUNTIME_DEVICE_ERROR,
                    )
                    loaded.clear()  # the process may be a new one
                seconds = results[number].seconds + time.monotonic() - start
                results[number] = replace(result, seconds=seconds)
                if result.error:
                    del kernels[number]
        return results


def _typical(samples: list[float]) -> float:
    """The mean of the faster half: other programs on the host only ever add time."""
    return statistics.fmean(sorted(samples)[: (len(samples) + 1) // 2])


def _failed(failure: CallFailed, late: MeasureErrorNo, other: MeasureErrorNo) -> Measurement:
    return Measurement(
        error=late if isinstance(failure, CallTimedOut) else other, message=str(failure)
    )
