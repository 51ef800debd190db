"""A GPU that is not at hand. nvcc builds its kernels, and they are checked on the CPU, where the
library itself runs on a stand-in for the driver. Nothing is timed."""

import math
import platform
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tenset.backend.cuda.on_cpu import find_cpp_compiler, write_driver
from tenset.backend.cuda.plan import GpuKernel
from tenset.backend.export import export
from tenset.backend.targets import architecture_of
from tenset.errors import TensetError
from tenset.measure.device import SETUP_SECONDS, DeviceOptions, Measurement, Note, silent
from tenset.measure.devices.gpu import Gpu
from tenset.measure.gpu_trial import gpu_problem
from tenset.measure.network import Arrays, NetworkJob, NetworkRun, Runner
from tenset.program.gpus import capability_of
from tenset.program.graph import ComputeGraph
from tenset.program.target import Target
from tenset.system.files import temporary_folder
from tenset.system.worker import CallFailed, Worker

_NAME = "the library's CUDA source on the CPU"
_LEAST_FLOPS = 2e7  # in a second of the stand-in, for a kernel's time limit


class AbsentGpu(Gpu):
    compiler = "tenset.backend.cuda.on_cpu"

    def __init__(self, options: DeviceOptions, note: Note = silent) -> None:
        self._files = ExitStack()
        super().__init__(options, note)
        find_cpp_compiler()

    @cached_property
    def target(self) -> Target:
        target = self._options.target
        assert isinstance(target, Target)
        if not target.option("arch"):
            raise TensetError(
                f"--target {target}: {self._cause}, so there is none to ask; "
                'name its architecture, as in "cuda -arch=sm_90"'
            )
        return target

    @property
    def _cause(self) -> str:
        assert isinstance(self._options.target, Target)
        return gpu_problem(self._options.target).partition("; ")[0]

    def require_timing(self, advice: str) -> None:
        raise TensetError(
            f"{self._cause}, so nothing can be timed for that --target; "
            f"name a machine that can with --rpc-tracker, or {advice}"
        )

    @cached_property
    def _driver(self) -> Path:
        folder = self._files.enter_context(temporary_folder("a check without a GPU"))
        return write_driver(folder, capability_of(self.target.option("arch")))

    def _worker(self) -> Worker:
        self._timer.call(SETUP_SECONDS, "use_driver", self._driver)
        return self._timer

    def run(
        self, graph: ComputeGraph, built: Sequence[Measurement], *rest: Any, **named: Any
    ) -> Any:
        for kernel in (each.compiled.kernel for each in built if each.compiled):
            assert isinstance(kernel, GpuKernel)
            if not (path := self._driver.with_name(f"{kernel.symbol}.so")).exists():
                path.write_bytes(kernel.on_cpu)
        self._run_timeout = max(self._options.run_timeout, graph.flops / _LEAST_FLOPS)
        return super().run(graph, built, *rest, **named)

    def run_network(self, job: NetworkJob) -> NetworkRun:
        assert job.library and job.executable
        library = job.library
        if architecture_of(self.target) != platform.machine():
            here = replace(job.executable, target=Target("cuda"))
            export(here, library := self._driver.with_name("network.so"))

        def run(inputs: Arrays) -> Arrays:
            try:
                return self.call(math.inf, "run_library", library.absolute(), inputs)
            except CallFailed as failure:
                raise failure.error or TensetError(f"{_NAME} fails ({failure})") from None

        job.before(Runner(run, _NAME))
        return NetworkRun(job.judge(run(job.inputs), _NAME, None), _NAME, untimed=self._cause)

    def close(self) -> None:
        super().close()
        self._files.close()
