"""Ask gpu_trial.c about a GPU, or to check or time one kernel on it."""

import ctypes
import functools
import os
import platform
import re
import tempfile
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tenset.backend.compiled import CompiledKernel
from tenset.backend.cuda.nvcc import find_nvcc
from tenset.backend.cuda.plan import Address, GpuKernel, launch_words
from tenset.backend.linker import DRIVER, linked
from tenset.backend.storage import aligned
from tenset.backend.targets import architecture_of
from tenset.errors import TensetError
from tenset.measure.example import is_pooled
from tenset.program.gpus import capability_of
from tenset.program.target import Target

FUNCTION = "tenset_gpu_trial"
DRIVER_VARIABLE = "TENSET_LIBCUDA"
ANSWER = np.dtype(
    [
        ("problem", "S512"),
        *((name, "<i4") for name in ("capability", "multiprocessors", "cuda_version")),
        ("name", "S116"),
        ("runs", "<i8"),
        ("seconds", "<f8", 30),
    ]
)
_FIELDS = 9  # of a Trial, before its arrays


class Purpose(IntEnum):
    DESCRIBE = 0
    CHECK = 1
    TIME = 2
    END = 3


class GpuFacts(NamedTuple):
    name: str
    capability: int
    multiprocessors: int

    def settled(self, target: Target) -> Target:
        """With this GPU's -arch, -model and -multiprocessors, where it names none."""
        model = "-".join(re.findall(r"[a-z0-9]+", self.name.lower()))
        own = {"arch": f"sm_{self.capability}", "model": model}
        own["multiprocessors"] = str(self.multiprocessors)
        return Target("cuda").with_options(**own | dict(target.options))


class Request(NamedTuple):
    """The first arguments of gpu_trial.c's function, but for the answer."""

    words: np.ndarray
    image: np.ndarray
    symbol: np.ndarray


def _request(words: Sequence[int], image: bytes = b"\0", symbol: str = "") -> Request:
    texts = (np.frombuffer(each, np.uint8).copy() for each in (image, symbol.encode() + b"\0"))
    return Request(np.array([*words, *[0] * _FIELDS], np.int64), *texts)


def request_for(purpose: Purpose, target: Target | None = None, cuda_version: int = 0) -> Request:
    """With no kernel. The GPU must be able to run those of `target`."""
    return _request([purpose, cuda_version, capability_of(target.option("arch")) if target else 0])


def trial_of(compiled: CompiledKernel, seconds: float = 0, flushed_bytes: int = 0) -> Request:
    """It times the kernel for so long, or else runs it once for its output."""
    kernel, graph = compiled.kernel, compiled.graph
    assert isinstance(kernel, GpuKernel)
    sizes = [*map(compiled.prepared_bytes, range(len(graph.inputs))), graph.output.nbytes]
    pooled = [*(is_pooled(graph, stage) for stage in graph.inputs), False]
    ends = [0, 0]  # of the memory, and of the weights
    addresses: list[Address] = []
    for is_weight, nbytes in [*zip(pooled, sizes, strict=True), (False, kernel.scratch_bytes)]:
        addresses.append((is_weight, ends[is_weight]))
        ends[is_weight] += aligned(nbytes)
    words = [Purpose.TIME if seconds else Purpose.CHECK, kernel.cuda_version, kernel.capability]
    words += [len(kernel.launches), *ends, flushed_bytes, int(seconds * 1e6), len(sizes)]
    words += [
        x for address, nbytes in zip(addresses, sizes, strict=False) for x in (*address, nbytes)
    ]
    words += [x for launch in launch_words(kernel, addresses) for x in launch]
    return _request(words, kernel.object_code, kernel.symbol)


def seconds_in(answer: np.ndarray) -> list[float]:
    """Of each timed run. Raises TensetError if the answer has a problem."""
    if problem := answer["problem"].item():
        raise TensetError(problem.decode(errors="replace"))
    return answer["seconds"][: answer["runs"]].tolist()


def facts_in(answer: np.ndarray) -> GpuFacts:
    seconds_in(answer)
    name = answer["name"].item().decode(errors="replace")
    return GpuFacts(name, int(answer["capability"]), int(answer["multiprocessors"]))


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
    """In this process. `arrays` are the inputs, as the kernel reads them, and the output."""
    answer = np.zeros((), ANSWER)
    arguments = request.words, answer, request.image, request.symbol, *arrays
    function = _function(os.environ.get(DRIVER_VARIABLE))
    function(*(ctypes.c_void_p(each.ctypes.data) for each in arguments))
    return answer


def local_gpu(target: Target | None = None, cuda_version: int = 0) -> GpuFacts:
    """The first that is visible. Raises TensetError if there is none that can run those kernels."""
    return facts_in(ask_here(request_for(Purpose.DESCRIBE, target, cuda_version)))


def gpu_problem(target: Target) -> str:
    """Why this machine cannot run its kernels; empty if it can."""
    if (architecture := architecture_of(target)) != platform.machine():
        return f"the library is for {architecture}, and this CPU is {platform.machine()}"
    version = find_nvcc(target).version
    try:
        local_gpu(target, version)
    except TensetError as error:
        return str(error)
    return ""


def gpu_target() -> Target:
    return local_gpu().settled(Target("cuda"))
