"""A task with steps: print it as loops, compile it, and call it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tenset.api.arguments import thread_count
from tenset.api.schedule import Schedule
from tenset.api.task import Task
from tenset.errors import ProgramError
from tenset.program.nest import loop_nest
from tenset.program.steps import Steps, binds_threads


class Program(Schedule):
    """`Program(task)` has plain loops, which the verbs then change. It prints as its loop nest."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._threads: int | None = None
        self._last_compiled: tuple[Steps, Callable[..., np.ndarray]] | None = None

    def compile(
        self, weights: Mapping[str, Any] | None = None, *, threads: int | None = None
    ) -> Callable[..., np.ndarray]:
        """A function of the inputs that `weights` does not give. It packs a copy of those now."""
        from tenset.api.running import Function
        from tenset.runtime.cores import default_threads

        if not isinstance(weights, Mapping | None):
            raise ProgramError('weights are arrays by the names of inputs, such as {"B": array}')
        threads = (self._threads or default_threads()) if threads is None else threads
        threads = thread_count(threads)
        return Function(self._task, self._graph, self._steps, weights or {}, threads)

    def __call__(self, /, *inputs: Any, **named: Any) -> np.ndarray:
        """Takes all inputs, and so packs the weights at each call. It compiles at the first."""
        if self._last_compiled is None or self._last_compiled[0] != self._steps:
            self._last_compiled = self._steps, self.compile()
        return self._last_compiled[1](*inputs, **named)

    def assembly(self, target: str | None = None) -> str:
        """For a target such as "llvm -mcpu=skylake-avx512"; by default for this CPU."""
        if binds_threads(self._steps):
            raise ProgramError("the program binds GPU threads, so it has cuda_source() instead")
        from tenset.api.running import assembly_of

        return assembly_of(self._graph, self._steps, target)

    def cuda_source(self) -> str:
        """A file for nvcc. Raises InstantiationError for a kernel past a device's limits."""
        from tenset.backend.cuda.source import cuda_source

        return cuda_source(self._graph, self._steps)

    def __str__(self) -> str:
        return str(loop_nest(self._graph, self._steps))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self._steps)} steps for {self._task.name}>"

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles leave the machine code behind."""
        return super().__getstate__() | {"_last_compiled": None}
