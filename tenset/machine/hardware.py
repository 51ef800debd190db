"""What a target says about its machine, from tables, so that no compiler is needed to ask."""

from dataclasses import dataclass
from typing import NamedTuple

from tenset.machine.target import Target

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Machine:
    lanes: int  # float32 values in a vector register
    registers: int  # vector registers
    cores: int
    l1_bytes: int  # of one core
    l2_bytes: int  # of one core
    l3_bytes: int  # shared


class _Family(NamedTuple):
    cpus: str  # LLVM's names
    lanes: int
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int


_FAMILIES = (
    _Family(
        "skylake-avx512 skx cascadelake cooperlake cannonlake knl knm x86-64-v4",
        16,
        32 * KIB,
        MIB,
        32 * MIB,
    ),
    _Family(
        "icelake-client icelake-server tigerlake rocketlake", 16, 48 * KIB, 1280 * KIB, 48 * MIB
    ),
    _Family(
        "sapphirerapids emeraldrapids graniterapids graniterapids-d diamondrapids",
        16,
        48 * KIB,
        2 * MIB,
        96 * MIB,
    ),
    _Family("znver4 znver5 znver6", 16, 32 * KIB, MIB, 32 * MIB),
    _Family("znver1 znver2 znver3", 8, 32 * KIB, 512 * KIB, 32 * MIB),
    _Family(
        "core-avx2 haswell broadwell skylake x86-64-v3 core-avx-i corei7-avx sandybridge "
        "ivybridge bdver1 bdver2 bdver3 bdver4 btver2",
        8,
        32 * KIB,
        256 * KIB,
        16 * MIB,
    ),
    _Family(
        "alderlake raptorlake meteorlake arrowlake arrowlake-s lunarlake pantherlake "
        "gracemont sierraforest grandridge clearwaterforest",
        8,
        48 * KIB,
        1280 * KIB,
        24 * MIB,
    ),
)
_FAMILY_OF_CPU = {cpu: family for family in _FAMILIES for cpu in family.cpus.split()}
_BASELINE = _Family("", 4, 32 * KIB, 256 * KIB, 16 * MIB)  # a bare x86 means SSE2

# TenSet's records carry the cores of the host that sampled them, not of the one that measured.
_TENSET_MACHINES = {  # cores, L1, L2, L3
    "platinum-8272": (16, 32 * KIB, MIB, 36 * MIB),
    "e5-2673": (8, 32 * KIB, 256 * KIB, 50 * MIB),
    "epyc-7452": (4, 32 * KIB, 512 * KIB, 16 * MIB),
    "graviton2": (16, 64 * KIB, MIB, 32 * MIB),
    "k80": (13, 48 * KIB, 128 * KIB, 1536 * KIB),
    "t4": (40, 64 * KIB, 128 * KIB, 4 * MIB),
}


def machine_of(target: Target, cores: int) -> Machine:
    """`cores` counts unless the target's -model is one of TenSet's machines."""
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
    return Machine(lanes, 32 if is_arm or lanes == 16 else 16, *sizes)
