"""How fast each kind of CPU is, for the analytical estimate. benchmarks/processors.py compares
this table with LLVM's scheduling models and with the machine that it runs on."""

from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20


class Pipes(NamedTuple):
    """What one core starts in a cycle. A vector wider than `width_bytes` takes several turns."""

    width_bytes: int
    multiply_adds: float
    vector_operations: float  # of any kind, with those
    loads: float
    stores: float
    instructions: float
    latency_cycles: float  # of a multiply-add
    decoded_instructions: int  # that a loop may have and not be decoded again


class Caches(NamedTuple):
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int  # that one core can use


class Rates(NamedTuple):
    """Bytes that one core reads in a cycle, in order."""

    l2: float
    l3: float
    memory: float
    socket: float  # from memory, all cores together
    neighbour: float = 3  # from another core's cache, which may be on another die


class Processor(NamedTuple):
    name: str  # LLVM's
    gigahertz: float  # of a usual part, with all cores at work on vectors
    pipes: Pipes
    caches: Caches
    rates: Rates


_HASWELL = Pipes(32, 2, 3, 2, 1, 4, 5, 1536)
_SKYLAKE = Pipes(32, 2, 3, 2, 1, 4, 4, 1536)
_SKYLAKE_512 = Pipes(64, 2, 2, 2, 1, 4, 4, 1536)  # a third pipe rests while 512 bits are in use
_SUNNY_COVE = Pipes(64, 2, 2, 2, 1, 5, 4, 2304)
_GOLDEN_COVE = Pipes(64, 2, 2, 2, 1, 6, 4, 4096)
_ZEN_3 = Pipes(32, 2, 4, 2, 1, 6, 4, 4096)

# Each with LLVM's names of the others that it stands for.
_TABLE = {
    Processor(
        "sandybridge", 2.8, Pipes(32, 1, 3, 1, 0.5, 4, 3, 1536),
        Caches(32 * KIB, 256 * KIB, 20 * MIB), Rates(16, 9, 3.5, 14),
    ): "ivybridge core-avx-i corei7-avx bdver1 bdver2 bdver3 bdver4 btver2",
    Processor(
        "haswell", 2.6, _HASWELL, Caches(32 * KIB, 256 * KIB, 30 * MIB), Rates(24, 10, 4, 22)
    ): "core-avx2 broadwell x86-64-v3",
    Processor(
        "skylake", 3.6, _SKYLAKE, Caches(32 * KIB, 256 * KIB, 8 * MIB), Rates(29, 16, 5.5, 9)
    ): "",
    Processor(
        "skylake-avx512", 2.7, _SKYLAKE_512,
        Caches(32 * KIB, MIB, 24 * MIB), Rates(45, 8, 4.2, 38),
    ): "skx cascadelake cooperlake cannonlake knl knm x86-64-v4",
    Processor(
        "icelake-client", 3.2, _SUNNY_COVE._replace(multiply_adds=1),
        Caches(48 * KIB, 512 * KIB, 8 * MIB), Rates(45, 16, 6, 14),
    ): "tigerlake rocketlake",
    Processor(
        "icelake-server", 3.1, _SUNNY_COVE,
        Caches(48 * KIB, 1280 * KIB, 48 * MIB), Rates(45, 8, 4.2, 52),
    ): "",
    Processor(
        "sapphirerapids", 3.0, _GOLDEN_COVE,
        Caches(48 * KIB, 2 * MIB, 96 * MIB), Rates(45, 8, 3.5, 80),
    ): "emeraldrapids graniterapids graniterapids-d diamondrapids",
    Processor(
        "alderlake", 4.4, Pipes(32, 2, 3, 3, 2, 6, 4, 4096),
        Caches(48 * KIB, 1280 * KIB, 24 * MIB), Rates(45, 15, 6, 14),
    ): "raptorlake meteorlake arrowlake arrowlake-s lunarlake pantherlake",
    Processor(
        "gracemont", 2.8, Pipes(16, 2, 3, 2, 2, 5, 6, 4096),
        Caches(32 * KIB, MIB, 24 * MIB), Rates(24, 8, 4, 40),
    ): "sierraforest grandridge clearwaterforest",
    Processor(
        "znver1", 2.7, Pipes(16, 2, 4, 2, 1, 5, 5, 2048),
        Caches(32 * KIB, 512 * KIB, 8 * MIB), Rates(24, 18, 6, 48),
    ): "",
    Processor(
        "znver2", 3.1, Pipes(32, 2, 4, 2, 1, 5, 5, 4096),
        Caches(32 * KIB, 512 * KIB, 16 * MIB), Rates(30, 20, 6, 48),
    ): "",
    Processor(
        "znver3", 3.2, _ZEN_3, Caches(32 * KIB, 512 * KIB, 32 * MIB), Rates(30, 20, 7, 50)
    ): "",
    Processor(
        "znver4", 3.6, _ZEN_3._replace(decoded_instructions=6912),
        Caches(32 * KIB, MIB, 32 * MIB), Rates(30, 22, 8, 100),
    ): "",
    Processor(
        "znver5", 3.1, Pipes(64, 2, 4, 2, 1, 8, 4, 6144),
        Caches(48 * KIB, MIB, 32 * MIB), Rates(54, 26, 7, 120),
    ): "znver6",
    Processor(
        "cortex-a53", 1.4, Pipes(8, 2, 2, 1, 1, 2, 8, 8192),
        Caches(32 * KIB, 256 * KIB, MIB), Rates(6, 6, 1.5, 2),
    ): "cortex-a55",
    Processor(
        "cortex-a72", 1.8, Pipes(8, 2, 2, 2, 1, 3, 7, 12288),
        Caches(32 * KIB, 256 * KIB, MIB), Rates(8, 8, 2.2, 2.5),
    ): "cortex-a57 cortex-a73",
    Processor(
        "cortex-a76", 2.4, Pipes(16, 2, 2, 2, 1, 4, 4, 16384),
        Caches(64 * KIB, 512 * KIB, 2 * MIB), Rates(20, 12, 5, 5),
    ): "cortex-a77 cortex-a78",
    Processor(
        "neoverse-n1", 2.5, Pipes(16, 2, 2, 2, 1, 4, 4, 16384),
        Caches(64 * KIB, MIB, 32 * MIB), Rates(20, 10, 7, 64),
    ): "",
    Processor(
        "neoverse-n2", 3.0, Pipes(16, 2, 2, 3, 2, 5, 4, 16384),
        Caches(64 * KIB, MIB, 32 * MIB), Rates(28, 10, 6, 80),
    ): "",
    Processor(
        "neoverse-v1", 2.6, Pipes(16, 4, 4, 3, 2, 8, 4, 16384),
        Caches(64 * KIB, MIB, 32 * MIB), Rates(30, 12, 10, 100),
    ): "neoverse-v2",
}  # fmt: skip

PROCESSORS = {
    name: processor
    for processor, others in _TABLE.items()
    for name in (processor.name, *others.split())
}


def processor_for(lanes: int, is_arm: bool) -> Processor:
    """For a CPU that the table lacks: a common server with such vectors."""
    return PROCESSORS["neoverse-n1" if is_arm else "skylake-avx512" if lanes > 8 else "haswell"]
