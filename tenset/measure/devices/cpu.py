"""This machine's CPU."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from tenset.backend.targets import host_target
from tenset.measure.device import Device, DeviceOptions, Note, silent
from tenset.measure.fleet import Fleet
from tenset.measure.jit import LoadedNetwork, run_in_process
from tenset.measure.network import ON_GPU, NetworkJob, NetworkRun, Runner
from tenset.measure.threads import configure_threads, must_simulate
from tenset.measure.timing import PROFILED_RUNS, NoiseWatch, seconds_to_spend, time_in_turns
from tenset.program.target import Target
from tenset.runtime.cores import default_threads, runnable_threads
from tenset.runtime.cpus import listed
from tenset.runtime.library import Library, load
from tenset.system.imports import import_quickly
from tenset.system.pool import new_worker

if TYPE_CHECKING:
    from tenset.measure.check import Comparison

_SIDE_BY_SIDE_BYTES = 512 << 20  # with more weights, ours and the peer's are not in memory at once


class Cpu(Device):
    timer = "tenset.measure.timer"  # the module of the worker that checks and times

    def __init__(self, options: DeviceOptions, note: Note = silent) -> None:
        super().__init__(options, note)
        self.threads, self._timer = options.threads or default_threads(), new_worker(self.timer)
        self.timers = Fleet("this machine", 1, note, self._timer)
        self.is_simulated = self.timer == Cpu.timer and must_simulate(self.threads)  # not on a GPU

    @cached_property
    def target(self) -> Target:
        """Running a library needs none, and so no TVM."""
        import_quickly("tvm")
        return self._options.target if isinstance(self._options.target, Target) else host_target()

    def start(self) -> None:
        super().start()
        self._timer.start()

    def rest(self) -> None:
        super().rest()
        self._timer.stop()

    def run(self, *arguments: Any, **named: Any) -> Any:
        self.builders.wait_until_ready()  # one that was replaced would import TVM while we time
        return super().run(*arguments, **named)

    def run_network(self, job: NetworkJob) -> NetworkRun:
        ours = self._loaded(job)
        comparison = self._judged(job, ours)
        seconds = seconds_to_spend(ours, *job.seconds)
        if not job.executable or job.executable.weights_bytes <= _SIDE_BY_SIDE_BYTES:
            peers, watch = _peers(job), NoiseWatch()
            samples = time_in_turns([ours, *peers], seconds)
        else:  # ours before and after, which shows the machine's drift
            watch, samples = NoiseWatch(), time_in_turns([ours], seconds / 2)
            del ours
            samples += [time_in_turns([peer], seconds)[0] for peer in _peers(job)]
            if job.check:
                job.check.close_peer()
            samples[0] += time_in_turns([ours := self._loaded(job)], seconds / 2)[0]
        noise, running = watch.complaint(samples), runnable_threads(self.threads)
        place = f"{self.threads} thread{'s' * (self.threads > 1)}"
        place += f", {running} at a time" * (running < self.threads)
        if job.cpus:
            place += f", on CPU{'s' * (len(job.cpus) > 1)} {listed(job.cpus)}"
        if isinstance(ours.func, Library) and ours.func._manifest.is_for_gpu:
            place = ON_GPU
        profiles = []
        if job.is_profiled and isinstance(library := ours.func, Library):
            profiles = [[s for _, s in library.profile(*job.inputs)] for _ in range(PROFILED_RUNS)]
        peer_samples = samples[1] if samples[1:] else ()
        return NetworkRun(comparison, place, samples[0], peer_samples, noise, profiles)

    def _judged(self, job: NetworkJob, ours: partial) -> "Comparison | None":
        network, is_open = ours.func, job.executable and job.executable.script
        if isinstance(network, Library):
            traced = (
                network if is_open else None if network._manifest.is_for_gpu else job.executable
            )
            runner = Runner(lambda inputs: _listed(network(*inputs)), "the library", traced)
        else:
            traced = network.library if isinstance(network, LoadedNetwork) else job.executable
            runner = Runner(network, "the compiled network", traced)
        job.before(runner)
        return job.judge(runner.run(job.inputs), runner.name, runner.compiled)

    def _loaded(self, job: NetworkJob) -> partial:
        if job.library:
            return partial(load(job.library, self.threads, cpus=job.cpus), *job.inputs)
        assert job.executable
        configure_threads(self.threads)
        return partial(run_in_process(job.executable), job.inputs)


def _listed(outputs: Any) -> list:
    return outputs if isinstance(outputs, list) else [outputs]


def _peers(job: NetworkJob) -> list[Callable[[], object]]:
    """ONNX Runtime, unless it cannot run the network."""
    peer = job.check.peer() if job.check else None
    return [partial(peer, job.check.feed)] if job.check and peer else []
