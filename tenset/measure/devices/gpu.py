"""This machine's first visible NVIDIA GPU."""

from functools import cached_property
from typing import Any

from tenset.backend.cuda.nvcc import find_nvcc
from tenset.measure.device import DeviceOptions, Note, silent
from tenset.measure.devices.cpu import Cpu
from tenset.measure.fleet import Fleet
from tenset.measure.gpu_trial import local_gpu
from tenset.program.target import Target
from tenset.system.worker import CallFailed, Worker


class Gpu(Cpu):
    compiler = "tenset.backend.cuda.nvcc"
    timer = "tenset.measure.gpu_timer"
    needs_library = True

    def __init__(self, options: DeviceOptions, note: Note = silent) -> None:
        super().__init__(options, note)
        self.timers = Fleet("this machine", 1, note, self)
        find_nvcc(self.target)

    @cached_property
    def target(self) -> Target:
        assert isinstance(self._options.target, Target)
        return local_gpu().settled(self._options.target)

    def call(self, seconds: float, function: str, *arguments: Any) -> Any:
        """As its own Timer."""
        try:
            return self._worker().call(seconds, function, *arguments)
        except CallFailed:
            self._timer.stop()  # after a fault, CUDA serves that process no more
            raise

    def _worker(self) -> Worker:
        return self._timer

    def close(self) -> None:
        self.rest()
        self._timer.close()
