"""NVIDIA's architectures. A target names no more than one of these, so each has a common card too.

tests/program/test_gpus.py holds the limits to the toolkit's cuda_occupancy.h and to ptxas.
"""

import re
from typing import NamedTuple

from tenset.program.processors import KIB, MIB

WARP = 32
REGISTERS, THREAD_REGISTERS = 65536, 255  # of a multiprocessor, and the most of one thread
SCHEDULERS = 4  # of warps, in a multiprocessor
_REGISTER_STEP, _SHARED_STEP = 8, 128
_RESERVING, _RESERVED_BYTES = 80, KIB  # from there on, CUDA keeps some of each block's memory


class Gpu(NamedTuple):
    capability: int
    shared_bytes: int  # this and the next four are of one multiprocessor
    resident_threads: int
    resident_blocks: int
    float_lanes: int  # multiply-adds in a cycle
    double_lanes: int
    card: str  # the rest is of this one
    multiprocessors: int
    cache_bytes: int
    gigahertz: float
    gigabytes_per_second: float

    def most_registers(self, threads: int) -> int:
        """For each thread of one block."""
        warps = -(-threads // WARP // SCHEDULERS)
        fitting = REGISTERS // SCHEDULERS // WARP // warps
        return min(fitting - fitting % _REGISTER_STEP, THREAD_REGISTERS)

    def blocks_at_once(self, threads: int, registers: int, shared_bytes: int) -> int:
        """On one multiprocessor. `registers` are each thread's."""
        warps = -(-threads // WARP)
        warp_registers = -(-registers // _REGISTER_STEP) * _REGISTER_STEP * WARP
        shared_bytes += _RESERVED_BYTES * (self.capability >= _RESERVING)
        return min(
            self.resident_blocks,
            self.resident_threads // WARP // warps,
            REGISTERS // SCHEDULERS // warp_registers * SCHEDULERS // warps,
            self.shared_bytes // max(-(-shared_bytes // _SHARED_STEP) * _SHARED_STEP, 1),
        )


GPUS = {
    f"sm_{gpu.capability}": gpu
    for gpu in (
        Gpu(37, 112 * KIB, 2048, 16, 192, 64, "K80", 13, 1536 * KIB, 0.88, 240),
        Gpu(60, 64 * KIB, 2048, 32, 64, 32, "P100", 56, 4 * MIB, 1.48, 732),
        Gpu(61, 96 * KIB, 2048, 32, 128, 4, "GTX 1080 Ti", 28, 2816 * KIB, 1.58, 484),
        Gpu(70, 96 * KIB, 2048, 32, 64, 32, "V100", 80, 6 * MIB, 1.53, 900),
        Gpu(75, 64 * KIB, 1024, 16, 64, 2, "T4", 40, 4 * MIB, 1.59, 320),
        Gpu(80, 164 * KIB, 2048, 32, 64, 32, "A100", 108, 40 * MIB, 1.41, 1555),
        Gpu(86, 100 * KIB, 1536, 16, 128, 2, "RTX 3090", 82, 6 * MIB, 1.70, 936),
        Gpu(87, 164 * KIB, 1536, 16, 128, 2, "Jetson AGX Orin", 16, 4 * MIB, 1.30, 205),
        Gpu(89, 100 * KIB, 1536, 24, 128, 2, "RTX 4090", 128, 72 * MIB, 2.52, 1008),
        Gpu(90, 228 * KIB, 2048, 32, 128, 64, "H100", 132, 50 * MIB, 1.98, 3350),
        Gpu(100, 228 * KIB, 2048, 32, 128, 64, "B200", 148, 126 * MIB, 1.96, 8000),
        Gpu(103, 228 * KIB, 2048, 32, 128, 2, "B300", 148, 126 * MIB, 2.03, 8000),
        Gpu(110, 228 * KIB, 1536, 24, 128, 2, "Jetson AGX Thor", 20, 32 * MIB, 1.57, 273),
        Gpu(120, 100 * KIB, 1536, 24, 128, 2, "RTX 5090", 170, 96 * MIB, 2.41, 1792),
        Gpu(121, 100 * KIB, 1536, 24, 128, 2, "GB10", 48, 24 * MIB, 2.42, 273),
    )
}


def capability_of(architecture: str) -> int:
    """90 for "sm_90" and "sm_90a"; 0 for what is no such name."""
    found = re.fullmatch(r"sm_([1-9]\d{1,2})[af]?", architecture)
    return int(found[1]) if found else 0


def gpu_for(architecture: str) -> Gpu:
    """One that the table lacks is taken for the one before it. Old ones, and none, are a T4."""
    capability = capability_of(architecture)
    earlier = [gpu for gpu in GPUS.values() if GPUS["sm_75"].capability <= gpu.capability]
    earlier = [gpu for gpu in earlier if gpu.capability <= capability] or earlier[:1]
    return GPUS.get(f"sm_{capability}", earlier[-1])
