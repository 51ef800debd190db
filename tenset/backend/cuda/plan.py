"""A GPU's kernel, and its launches as the words that runtime/driver/cuda/gpu.h describes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tenset.backend.executable import ALIGNMENT, Kernel

Address = tuple[bool, int]  # whether it is among the weights, and its offset there or in the rest


class GpuLaunch(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: tuple[tuple[int, int], ...]  # one of the kernel's own, and an offset from it


@dataclass(frozen=True)
class GpuKernel(Kernel):
    """Its object code is a fat binary, with a function `symbol_N` for each launch."""

    launches: tuple[GpuLaunch, ...]
    cuda_version: int  # of the nvcc that built it, as CUDA counts: 12040
    capability: int
    registers: int  # the most of any launch
    spilled_bytes: int  # and of all, with the arrays that found no registers
    on_cpu: bytes = field(default=b"", repr=False)  # the same source as a library for the stand-in


def aligned(nbytes: int) -> int:
    """As storage.py's, which a kit cannot import."""
    return nbytes + -nbytes % ALIGNMENT


def usage_in(report: str) -> tuple[int, int]:
    """A kernel's registers and spilled bytes, from what ptxas says."""
    registers = max(map(int, re.findall(r"Used (\d+) registers", report)), default=0)
    return registers, sum(map(int, re.findall(r"(\d+) bytes stack frame", report)))


def launch_words(
    kernel: GpuKernel, addresses: Sequence[Address], call: int = 0, number: int = 0
) -> Iterator[list[int]]:
    """For one call, with the addresses of its inputs, its output and its scratch."""
    for function, (grid, block, arguments) in enumerate(kernel.launches):
        places = ((int(addresses[at][0]), addresses[at][1] + more) for at, more in arguments)
        yield [call, number, function, *grid, *block, len(arguments), *sum(places, ())]
