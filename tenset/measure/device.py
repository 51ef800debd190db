"""The one interface to a device. It builds programs on all cores, then checks and times them one at
a time; the two never overlap. devices/ has its kinds, each with only what differs."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from tenset.backend.compiled import CompiledKernel
from tenset.errors import TensetError
from tenset.measure.example import Inputs, tolerance_of
from tenset.measure.fleet import Fleet, as_finished
from tenset.measure.network import NetworkJob, NetworkRun
from tenset.program.graph import ComputeGraph
from tenset.program.machine import machine_of
from tenset.program.steps import Steps
from tenset.program.target import Target
from tenset.records.record import MeasureErrorNo
from tenset.runtime.cores import default_threads
from tenset.system.memory import available_bytes
from tenset.system.pool import Pool
from tenset.system.worker import CallFailed, CallTimedOut

SETUP_SECONDS = 600
PATIENT_BUILD_SECONDS = 120  # a kernel that the network cannot do without gets more time
_PATIENT_SECONDS = 60  # and so does its check
_BUILDER_BYTES = 400 << 20  # a compiler and a cost model; all of them may take half of the memory
_EARLY_BUILDERS = 16  # the others start when there is work for them
_ROUNDS, _ROUND_SECONDS = 4, 0.004
_LOST = (2.0, 1.3)  # this much slower than the best after one round, or more, it gets no other

Programs = Sequence[tuple[ComputeGraph, Steps]]
Note = Callable[[str], None]  # takes a line for the user


def silent(text: str) -> None: ...


@dataclass(frozen=True)
class DeviceOptions:
    target: Target | str | None = None  # as a user wrote it; by default the device's own
    threads: int | None = None
    build_timeout: float = 10
    run_timeout: float = 25
    rpc_tracker: str | None = None
    rpc_key: str | None = None
    ray: str | None = None
    is_quantized: bool = False  # so that its target is to have dot products
    takes_gpu: bool = False  # as a target that is text

    @property
    def target_text(self) -> str | None:
        return None if self.target is None else str(self.target)


@dataclass(frozen=True)
class Measurement:
    compiled: CompiledKernel | None = None
    latency_seconds: float = math.inf
    error: MeasureErrorNo = MeasureErrorNo.NO_ERROR
    message: str = ""
    seconds: float = 0  # that building and timing took


class Timer(Protocol):
    """One machine's side of timing."""

    def call(self, seconds: float, function: str, *arguments: Any) -> Any:
        """One of timer.py's. It may raise CallFailed, and the batch must then begin again."""

    def close(self) -> None: ...


class Device:
    compiler = "tenset.backend.kernel"  # the module with `compile_kernel`
    builds_here = True  # in `builders`
    needs_library = False  # to run a whole network
    threads: int
    is_simulated = False  # whether fewer can run at once, so that trials time each share alone
    timers: Fleet[Any]  # of machines that are alike; each is a Timer, unless `run` is replaced

    def __init__(self, options: DeviceOptions, note: Note = silent) -> None:
        self._options, self._note = options, note
        self._build_timeout, self._run_timeout = options.build_timeout, options.run_timeout
        self.builders = Pool(self.compiler, _builder_count())
        self._built_ahead: dict[tuple[str, str], Measurement] = {}
        # What a task reads in its network, for those that random inputs do not suit.
        self.activations: Callable[[ComputeGraph], Inputs] = lambda graph: None
        self._given: dict[str, Inputs] = {}  # by digest

    @property
    def target(self) -> Target:
        """That programs are chosen for, and libraries built for."""
        raise NotImplementedError

    @property
    def kernel_target(self) -> Target:
        """That kernels are built for to be checked. It differs where `target` cannot run."""
        return self.target

    def require_timing(self, advice: str) -> None:
        """Raises TensetError if it can only check."""

    def start(self) -> None:
        """Its workers take a while to, so this lets them do it beside other work."""
        self.builders.start(_EARLY_BUILDERS)

    def rest(self) -> None:
        """Gives back its workers' memory. They start again when they are needed."""
        self.builders.stop()

    def close(self) -> None:
        self.rest()
        self.timers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run_network(self, job: NetworkJob) -> NetworkRun:
        """Has the job's outputs judged, and then times it if it can."""
        raise TensetError(f"{self.target}: runs single kernels, not whole networks")

    def use_activations(self, graph: ComputeGraph) -> Inputs:
        """From now on, in place of random inputs."""
        self._given[graph.digest] = self.activations(graph)
        return self._given[graph.digest]

    def build(
        self, programs: Programs, target: Target | None = None, timeout: float = 0
    ) -> list[Measurement]:
        target, timeout = target or self.kernel_target, timeout or self._build_timeout
        self.start()
        futures = [
            self.builders.submit("compile_kernel", *program, target, seconds=timeout)
            for program in programs
        ]
        errors = MeasureErrorNo.BUILD_TIMEOUT_ERROR, MeasureErrorNo.COMPILE_HOST_ERROR
        return [
            replace(_failed(failure, *errors) if failure else Measurement(kernel), seconds=seconds)
            for kernel, failure, seconds in (future.result() for future in futures)
        ]

    def build_ahead(self, programs: Programs) -> None:
        """For later calls of `measure`, whose batches alone would leave cores idle."""
        self._built_ahead.update(zip(map(_key, programs), self.build(programs), strict=True))

    def measure(
        self,
        graph: ComputeGraph,
        programs: Programs,
        network_weight_bytes: int,
        baseline: Measurement | None = None,
    ) -> list[Measurement]:
        """`baseline` is an earlier result for the task. It is timed again along with the programs,
        and their latencies are scaled by its drift, so that all of a task's trials compare. Several
        machines each take a share."""
        ahead = [self._built_ahead.pop(_key(program), None) for program in programs]
        new = iter(self.build([x for x, known in zip(programs, ahead, strict=True) if not known]))
        built = [known or next(new) for known in ahead]
        ways = max(min(self.timers.size, len(built)), 1)

        def share(first: int) -> list[Measurement]:
            if baseline is None:
                return self.run(graph, built[first::ways], network_weight_bytes)
            kernels = [Measurement(baseline.compiled), *built[first::ways]]
            again, *results = self.run(graph, kernels, network_weight_bytes)
            scale = 1 if again.error else baseline.latency_seconds / again.latency_seconds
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
        """Check the kernels against `graph`, and time them in turns, because machines drift."""
        return self.timers.use(
            lambda timer: self._run(timer, graph, built, network_weight_bytes, rounds)
        )

    def _begin(self, timer: Timer, graph: ComputeGraph, scratch_bytes: int) -> None:
        """An answer with NaNs or infinities leaves part of a kernel unchecked."""
        inputs = self._given.get(graph.digest)
        is_finite = timer.call(
            SETUP_SECONDS, "begin_batch", graph, self.threads, scratch_bytes, inputs
        )
        if not is_finite and inputs is None and (inputs := self.use_activations(graph)):
            timer.call(SETUP_SECONDS, "begin_batch", graph, self.threads, scratch_bytes, inputs)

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
        cycle_bytes = min(
            network_weight_bytes, 4 * machine_of(self.kernel_target, self.threads).l3_bytes
        )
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
                        error = timer.call(timeout, "check", graph, compiled)
                        if error > tolerance_of(graph):
                            result = Measurement(
                                error=MeasureErrorNo.WRONG_ANSWER_ERROR,
                                message=f"its output is off by {error:.1e}",
                            )
                    if rounds and not result.error:
                        samples[number] += timer.call(
                            self._run_timeout,
                            "time_runs",
                            compiled.kernel.symbol,
                            _ROUND_SECONDS,
                            cycle_bytes,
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


def _builder_count() -> int:
    return max(min(default_threads(), available_bytes() // (2 * _BUILDER_BYTES)), 1)


def _key(program: tuple[ComputeGraph, Steps]) -> tuple[str, str]:
    return program[0].digest, repr(program[1])


def _typical(samples: list[float]) -> float:
    """The mean of the faster half: other programs on the machine only ever add time."""
    return statistics.fmean(sorted(samples)[: (len(samples) + 1) // 2])


def _failed(failure: CallFailed, late: MeasureErrorNo, other: MeasureErrorNo) -> Measurement:
    return Measurement(
        error=late if isinstance(failure, CallTimedOut) else other, message=str(failure)
    )
