"""What gpu_trial.c takes and gives. benchmarks/kit.py copies this file, so it needs only NumPy."""

import ctypes
import re
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tenset.backend.cuda.plan import Address, GpuKernel, aligned, launch_words
from tenset.errors import TensetError
from tenset.program.target import Target

FUNCTION = "tenset_gpu_trial"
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


def request_for(purpose: Purpose, capability: int = 0, cuda_version: int = 0) -> Request:
    """With no kernel. The GPU must be able to run those that are built so."""
    return _request([purpose, cuda_version, capability])


def trial_request(
    kernel: GpuKernel,
    sizes: Sequence[int],
    pooled: Sequence[bool],
    seconds: float = 0,
    flushed_bytes: int = 0,
) -> Request:
    """It times the kernel for so long, or else runs it once for its output. `sizes` are the bytes
    of the inputs and the output, and `pooled` says which inputs are weights."""
    ends = [0, 0]  # of the memory, and of the weights
    addresses: list[Address] = []
    for is_weight, nbytes in [
        *zip([*pooled, False], sizes, strict=True),
        (False, kernel.scratch_bytes),
    ]:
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


def answer_to(
    function: Callable[..., int], request: Request, arrays: Sequence[np.ndarray] = ()
) -> np.ndarray:
    """`arrays` are the inputs, as the kernel reads them, and the output."""
    answer = np.zeros((), ANSWER)
    arguments = request.words, answer, request.image, request.symbol, *arrays
    function(*(ctypes.c_void_p(each.ctypes.data) for each in arguments))
    return answer
