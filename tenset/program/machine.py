"""What a target says about its machine, from tables, so that no compiler is needed to ask."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from tenset.program.dtype import DType
from tenset.program.gpus import GPUS, THREAD_REGISTERS, WARP, Gpu, gpu_for
from tenset.program.processors import KIB, MIB, PROCESSORS, Processor, processor_for
from tenset.program.target import Target


class Backend(IntEnum):
    """What compiles a program and shares it out, which a record's time depends on."""

    TENSET = 0
    EVEN_SHARES = 1  # tenset's first: TVM's pool gave each thread one part of the outer loop
    TVM = 2


@dataclass(frozen=True)
class Machine:
    """A GPU's lanes are a warp's threads, its cores are multiprocessors, its L1 is shared memory,
    its L2 is one multiprocessor's share of the device's cache, and its L3 is all of that cache.

    A CPU's caches here are those of its broad family, to which released features are relative.
    `processor` has its own."""

    lanes: int  # float32 values in a vector register
    registers: int  # vector registers
    cores: int
    l1_bytes: int  # of one core
    l2_bytes: int  # of one core
    l3_bytes: int  # shared
    cpu: str = ""  # LLVM's name of what runs the code, if it is known: "znver3", or "sm_90"
    backend: int = Backend.TENSET.value  # plain, as datasets store it

    @property
    def processor(self) -> Processor:
        return PROCESSORS.get(self.cpu) or processor_for(
            self.lanes, self.registers > 16 > self.lanes
        )

    @property
    def gpu(self) -> Gpu | None:
        return GPUS.get(self.cpu)

    def lanes_of(self, dtype: DType) -> int:
        """Values in a vector register while they are computed with: halves are widened first."""
        return self.lanes * 32 // dtype.arithmetic.bits


class _Family(NamedTuple):
    lanes: int
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int


_FAMILIES = {  # LLVM's names of each one's CPUs
    _Family(16, 32 * KIB, MIB, 32 * MIB): "skylake-avx512 skx cascadelake cooperlake cannonlake "
    "knl knm x86-64-v4 znver4 znver5 znver6",
    _Family(16, 48 * KIB, 1280 * KIB, 48 * MIB): "icelake-client icelake-server tigerlake "
    "rocketlake",
    _Family(16, 48 * KIB, 2 * MIB, 96 * MIB): "sapphirerapids emeraldrapids graniterapids "
    "graniterapids-d diamondrapids",
    _Family(8, 32 * KIB, 512 * KIB, 32 * MIB): "znver1 znver2 znver3",
    _Family(8, 32 * KIB, 256 * KIB, 16 * MIB): "core-avx2 haswell broadwell skylake x86-64-v3 "
    "core-avx-i corei7-avx sandybridge ivybridge bdver1 bdver2 bdver3 bdver4 btver2",
    _Family(8, 48 * KIB, 1280 * KIB, 24 * MIB): "alderlake raptorlake meteorlake arrowlake "
    "arrowlake-s lunarlake pantherlake gracemont sierraforest grandridge clearwaterforest",
    _Family(4, 32 * KIB, 256 * KIB, MIB): "cortex-a53 cortex-a55 cortex-a57 cortex-a72 cortex-a73",
    _Family(4, 64 * KIB, 512 * KIB, 2 * MIB): "cortex-a76 cortex-a77 cortex-a78",
    _Family(4, 64 * KIB, MIB, 32 * MIB): "neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2",
}
_FAMILY_OF_CPU = {cpu: family for family, cpus in _FAMILIES.items() for cpu in cpus.split()}
_BASELINE = _Family(4, 32 * KIB, 256 * KIB, 16 * MIB)  # a bare x86 means SSE2

# TenSet's records carry the cores of the machine that sampled them, not of the one that measured.
_TENSET_MACHINES = {  # cores, L1, L2, L3
    "platinum-8272": (16, 32 * KIB, MIB, 36 * MIB),
    "e5-2673": (8, 32 * KIB, 256 * KIB, 50 * MIB),
    "epyc-7452": (4, 32 * KIB, 512 * KIB, 16 * MIB),
    "graviton2": (16, 64 * KIB, MIB, 32 * MIB),
}
_TENSET_CPUS = {
    "platinum-8272": "cascadelake",
    "e5-2673": "broadwell",
    "epyc-7452": "znver2",
    "graviton2": "neoverse-n1",
}

_OTHER_GPUS = {  # lanes, multiprocessors, shared memory of each, the device's cache
    "metal": (32, 8, 32 * KIB, 768 * KIB),  # M1
    "rocm": (64, 60, 64 * KIB, 4 * MIB),  # MI50
}
_TENSET_GPUS = {"k80": "sm_37", "t4": "sm_75"}


def _gpu_of(target: Target) -> Machine:
    gpu = gpu_for(_TENSET_GPUS.get(target.option("model"), target.option("arch")))
    count = target.option("multiprocessors")
    cores = max(int(count), 1) if count.isdecimal() and len(count) < 6 else gpu.multiprocessors
    usual = WARP, cores, gpu.shared_bytes, gpu.cache_bytes
    lanes, cores, shared, cache = _OTHER_GPUS.get(target.kind, usual)
    name = f"sm_{gpu.capability}"
    return Machine(lanes, THREAD_REGISTERS, cores, shared, cache // cores, cache, name)


def machine_of(target: Target, cores: int) -> Machine:
    """`cores` counts unless the target is a GPU, or its -model is one of TenSet's machines."""
    if target.is_gpu:
        return _gpu_of(target)
    family = _FAMILY_OF_CPU.get(target.option("mcpu"), _BASELINE)
    lanes = family.lanes
    for attribute in target.option("mattr").split(","):
        if attribute.startswith("+avx"):
            lanes = max(lanes, 16 if attribute.startswith("+avx512") else 8)
        elif attribute in ("-avx512f", "-avx"):
            lanes = min(lanes, 8 if attribute == "-avx512f" else 4)
    is_arm = target.option("mtriple").startswith(("aarch64", "arm64"))
    sizes = (max(cores, 1), family.l1_bytes, family.l2_bytes, family.l3_bytes)
    sizes = _TENSET_MACHINES.get(target.option("model"), sizes)
    cpu = _TENSET_CPUS.get(target.option("model"), target.option("mcpu"))
    return Machine(lanes, 32 if is_arm or lanes == 16 else 16, *sizes, cpu)


def measuring_machine(target: Target, cores: int, backend: Backend) -> Machine:
    """That of a record. Code for one CPU may have run on another, which -model then ends with."""
    machine, generation = machine_of(target, cores), target.option("model").rpartition("-")[2]
    cpu = generation if generation in PROCESSORS else machine.cpu
    return replace(machine, cpu=cpu, backend=int(backend))
