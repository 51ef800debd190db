"""Ask gpu_trial.c about this machine's GPU, or to check or time one kernel on it."""

import ctypes
import functools
import os
import platform
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tenset.backend.compiled import CompiledKernel
from tenset.backend.cuda.nvcc import find_nvcc
from tenset.backend.cuda.plan import GpuKernel
from tenset.backend.linker import DRIVER, linked
from tenset.backend.targets import architecture_of
from tenset.measure.example import is_pooled
from tenset.measure.gpu_requests import (
    FUNCTION,
    GpuFacts,
    Purpose,
    Request,
    answer_to,
    facts_in,
    request_for,
    trial_request,
)
from tenset.program.gpus import capability_of
from tenset.program.target import Target

DRIVER_VARIABLE = "TENSET_LIBCUDA"


def argument_bytes(compiled: CompiledKernel) -> list[int]:
    inputs = range(len(compiled.graph.inputs))
    return [*map(compiled.prepared_bytes, inputs), compiled.graph.output.nbytes]


def trial_of(compiled: CompiledKernel, seconds: float = 0, flushed_bytes: int = 0) -> Request:
    assert isinstance(compiled.kernel, GpuKernel)
    pooled = [is_pooled(compiled.graph, stage) for stage in compiled.graph.inputs]
    return trial_request(compiled.kernel, argument_bytes(compiled), pooled, seconds, flushed_bytes)


def description_for(target: Target) -> Request:
    """Of a GPU, which must be able to run what our nvcc builds for `target`."""
    capability = capability_of(target.option("arch"))
    return request_for(Purpose.DESCRIBE, capability, find_nvcc(target).version)


@functools.cache
def trial_library(architecture: str) -> bytes:
    sources = Path(__file__).with_suffix(".c"), DRIVER / "cuda/api.c", DRIVER / "cuda/graph.c"
    return linked(architecture, "using a GPU", ["-shared", "-Wl,-Bsymbolic", *sources, "-ldl"])


@functools.cache
def _function(driver: str | None) -> Any:
    """A copy for each driver, since it opens only one."""
    with tempfile.NamedTemporaryFile(prefix="tenset-gpu-", suffix=".so") as file:
        file.write(trial_library(platform.machine()))
        file.flush()
        return getattr(ctypes.CDLL(file.name), FUNCTION)


def ask_here(request: Request, arrays: Sequence[np.ndarray] = ()) -> np.ndarray:
    return answer_to(_function(os.environ.get(DRIVER_VARIABLE)), request, arrays)


def local_gpu() -> GpuFacts:
    """The first that is visible. Raises TensetError if there is none."""
    return facts_in(ask_here(request_for(Purpose.DESCRIBE)))


def gpu_problem(target: Target) -> str:
    """Why this machine cannot run its kernels; empty if it can."""
    if (architecture := architecture_of(target)) != platform.machine():
        return f"the library is for {architecture}, and this CPU is {platform.machine()}"
    answer = ask_here(description_for(target))
    return answer["problem"].item().decode(errors="replace")


def gpu_target() -> Target:
    return local_gpu().settled(Target("cuda"))
