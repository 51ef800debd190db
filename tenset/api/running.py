"""Compile a program for this CPU or GPU and call it on arrays, or compile it to assembly."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from tenset.api.task import Task
from tenset.backend.cuda import nvcc
from tenset.backend.cuda.source import check_limits
from tenset.backend.emit import Emitter
from tenset.backend.kernel import compile_kernel, generate_code, graph_for
from tenset.backend.targets import host_target, resolve_target
from tenset.errors import ProgramError, TensetError
from tenset.measure.gpu_requests import Request, seconds_in
from tenset.measure.gpu_trial import ask_here, gpu_target, trial_of
from tenset.measure.jit import load_kernel
from tenset.measure.threads import configure_threads
from tenset.program.graph import ComputeGraph
from tenset.program.nest import loop_nest
from tenset.program.steps import Steps, binds_threads
from tenset.runtime.ports import bind, conform
from tenset.system.memory import allocate


def _require_one_output(graph: ComputeGraph) -> None:
    if len(graph.arguments) > len(graph.inputs) + 1:
        raise ProgramError("its task has several outputs, and kernels have one")


class Function:
    """Takes the inputs that were not fixed, by position or name. One run at a time."""

    def __init__(
        self, task: Task, graph: ComputeGraph, steps: Steps, fixed: Mapping[str, Any], threads: int
    ) -> None:
        _require_one_output(graph)
        self._own_graph, self._threads, self._lock = task._graph, threads, threading.Lock()
        for name in set(fixed) - set(task.inputs):
            raise TensetError(f"there is no input {name!r}; the task has {', '.join(task.inputs)}")
        if binds_threads(steps):
            check_limits(loop_nest(graph, steps))
            self._compiled = nvcc.compile_kernel(graph, steps, gpu_target())
            self._on_gpu: Request | None = trial_of(self._compiled)
        else:
            configure_threads(threads)
            self._compiled, self._on_gpu = compile_kernel(graph, steps, host_target()), None
            self._kernel = load_kernel(self._compiled.kernel)
        self._scratch = allocate(self._compiled.kernel.scratch_bytes)
        self._free = {at: port for at, port in enumerate(task._ports) if port.name not in fixed}
        self._fixed = {}
        for at, port in enumerate(task._ports):
            if port.name in fixed:
                array = self._prepared(at, conform(port, fixed[port.name]))
                self._fixed[at] = allocate(array.nbytes)  # an aligned copy
                self._fixed[at][:] = array.ravel().view(np.uint8)

    def _prepared(self, position: int, array: np.ndarray) -> np.ndarray:
        return self._compiled.prepare(position, array, self._own_graph.inputs[position])

    def __call__(self, /, *inputs: Any, **named: Any) -> np.ndarray:
        values = bind(list(self._free.values()), inputs, named)
        arrays = self._fixed | {
            at: self._prepared(at, conform(port, value))
            for (at, port), value in zip(self._free.items(), values, strict=True)
        }
        output = np.empty(self._own_graph.output.shape, self._own_graph.output.dtype.storage)
        ordered = [*(arrays[at] for at in sorted(arrays)), output, self._scratch]
        if self._on_gpu:
            seconds_in(ask_here(self._on_gpu, ordered[:-1]))
            return output
        configure_threads(self._threads)
        with self._lock:
            if self._kernel(*(array.ctypes.data for array in ordered)):
                raise TensetError("the kernel failed; check free memory")
        self._compiled.restore(output)
        return output


def assembly_of(graph: ComputeGraph, steps: Steps, target_text: str | None) -> str:
    target = resolve_target(target_text)
    function = Emitter(loop_nest(graph_for(graph, target), steps), target).function("kernel")
    return str(generate_code(function, "kernel", target).inspect_source("asm"))
