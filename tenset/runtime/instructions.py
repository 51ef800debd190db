"""The optional instruction sets that LLVM may use in a kernel, and where a CPU reports each.

Every set that LLVM 22 can select for plain arithmetic is in `INSTRUCTION_SETS`, which a library
checks, or in `SPARE_SETS`, which are switched off, or in both. A CPU name implies many more (AMX,
RDRAND, LSE), which only intrinsics and atomics reach. Virtual machines often hide those, so asking
for them would refuse machines that run our kernels well.
"""

from typing import NamedTuple

EAX, EBX, ECX, EDX = range(4)
_YMM, _ZMM, _APX = 0x6, 0xE6, 1 << 19  # bits of XCR0
_AMD = 0x80000001
_HWCAP, _HWCAP2 = 16, 26


class Flag(NamedTuple):
    """A bit of `cpuid` on x86. On Arm it is a bit of `getauxval(leaf)`."""

    leaf: int
    subleaf: int
    register: int
    bit: int
    saved_state: int = 0  # the registers that the operating system must have turned on


INSTRUCTION_SETS: dict[str, dict[str, Flag]] = {  # by architecture, then by LLVM's name
    "x86_64": {
        "sse3": Flag(1, 0, ECX, 0),
        "ssse3": Flag(1, 0, ECX, 9),
        "sse4.1": Flag(1, 0, ECX, 19),
        "sse4.2": Flag(1, 0, ECX, 20),
        "movbe": Flag(1, 0, ECX, 22),
        "popcnt": Flag(1, 0, ECX, 23),
        "bmi": Flag(7, 0, EBX, 3),
        "bmi2": Flag(7, 0, EBX, 8),
        "avx": Flag(1, 0, ECX, 28, _YMM),
        "fma": Flag(1, 0, ECX, 12, _YMM),
        "f16c": Flag(1, 0, ECX, 29, _YMM),
        "avx2": Flag(7, 0, EBX, 5, _YMM),
        "avx512f": Flag(7, 0, EBX, 16, _ZMM),
        "avx512dq": Flag(7, 0, EBX, 17, _ZMM),
        "avx512ifma": Flag(7, 0, EBX, 21, _ZMM),
        "avx512cd": Flag(7, 0, EBX, 28, _ZMM),
        "avx512bw": Flag(7, 0, EBX, 30, _ZMM),
        "avx512vl": Flag(7, 0, EBX, 31, _ZMM),
        "avx512vbmi": Flag(7, 0, ECX, 1, _ZMM),
        "avx512vbmi2": Flag(7, 0, ECX, 6, _ZMM),
        "avx512vnni": Flag(7, 0, ECX, 11, _ZMM),
        "avx512bitalg": Flag(7, 0, ECX, 12, _ZMM),
        "avx512vpopcntdq": Flag(7, 0, ECX, 14, _ZMM),
        "avx512fp16": Flag(7, 0, EDX, 23, _ZMM),
        "avx512bf16": Flag(7, 1, EAX, 5, _ZMM),
        "avx10.2": Flag(0x24, 0, EBX, 1, _ZMM),
        "gfni": Flag(7, 0, ECX, 8),
        "avxvnni": Flag(7, 1, EAX, 4, _YMM),
        "avxifma": Flag(7, 1, EAX, 23, _YMM),
        "avxvnniint8": Flag(7, 1, EDX, 4, _YMM),
        "avxneconvert": Flag(7, 1, EDX, 5, _YMM),
        "avxvnniint16": Flag(7, 1, EDX, 10, _YMM),
        **dict.fromkeys(
            ("egpr", "ndd", "nf", "ppx", "push2pop2", "ccmp", "cf", "zu"), Flag(7, 1, EDX, 21, _APX)
        ),
        "lzcnt": Flag(_AMD, 0, ECX, 5),
        "sse4a": Flag(_AMD, 0, ECX, 6),
        "xop": Flag(_AMD, 0, ECX, 11, _YMM),
        "fma4": Flag(_AMD, 0, ECX, 16, _YMM),
        "tbm": Flag(_AMD, 0, ECX, 21),
    },
    "aarch64": {
        "fullfp16": Flag(_HWCAP, 0, 0, 10),
        "sha3": Flag(_HWCAP, 0, 0, 17),
        "dotprod": Flag(_HWCAP, 0, 0, 20),
        "sve": Flag(_HWCAP, 0, 0, 22),
        "sve2": Flag(_HWCAP2, 0, 0, 1),
        "cssc": Flag(_HWCAP2, 0, 0, 34),
    },
}

# These make no float32 kernel faster, and would only keep a library off other CPUs.
SPARE_SETS: dict[str, tuple[str, ...]] = {
    "x86_64": (
        "sse4a", "fma4", "xop", "tbm", "movbe", "gfni", "adx", "prfchw", "pclmul", "vpclmulqdq",
        "avxvnni", "avxifma", "avxvnniint8", "avxvnniint16", "avxneconvert", "avx512cd",
        "avx512ifma", "avx512vbmi", "avx512vbmi2", "avx512vnni", "avx512bitalg", "avx512vpopcntdq",
        "avx512vp2intersect", "avx512fp16", "avx512bf16", "avx10.1", "avx10.2", "movrs",
    ),
    "aarch64": (
        "fullfp16", "fp16fml", "bf16", "fp8", "dotprod", "i8mm", "rdm", "complxnum", "jsconv",
        "fptoint", "fprcvt", "faminmax", "lut", "flagm", "altnzcv", "aes", "sha2", "sha3", "sm4",
        "crc", "mops", "hbc", "cmpbr", "cpa", "lscp", "f16mm", "f16f32dot", "f16f32mm", "f32mm",
        "f64mm", "sme", "sve2p1", "sve-aes", "sve-aes2", "sve-b16b16", "sve-b16mm", "sve-bfscale",
        "sve-bitperm", "sve-f16f32mm", "sve-sha3", "sve-sm4",
    ),
}  # fmt: skip
