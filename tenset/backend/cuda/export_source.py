"""A GPU's part of a library's source: the `GpuNetwork` of runtime/driver/cuda/gpu.h.

benchmarks/kit.py copies this file and those that it imports, so they need only NumPy.
"""

import math
from itertools import accumulate

from tenset.backend.c_text import array_of, braces, string_of
from tenset.backend.cuda.plan import Address, GpuKernel, aligned, launch_words
from tenset.backend.executable import Executable, Place

_CHECK_BYTES = 4


def gpu_kernels(executable: Executable) -> list[GpuKernel]:
    return [kernel for kernel in executable.kernels if isinstance(kernel, GpuKernel)]


def gpu_parts(executable: Executable) -> dict[str, bytes]:
    """The source, and the fat binaries that it includes."""
    images = {f"{x.symbol}.fatbin": x.object_code for x in gpu_kernels(executable)}
    return images | {"kernels.c": _source(executable).encode()}


def _offsets(executable: Executable) -> list[int]:
    """After the arena come the ports, the checks' results, and the end."""
    ports = executable.inputs + executable.outputs
    sizes = [math.prod(port.shape) * port.storage.itemsize for port in ports]
    checks = _CHECK_BYTES * sum(bool(call.error) for call in executable.calls)
    return [*accumulate(map(aligned, [executable.arena_bytes, *sizes, checks]))]


def session_bytes(executable: Executable) -> int:
    return _offsets(executable)[-1]


def _source(executable: Executable) -> str:
    kernels, (*ports, checks, _) = gpu_kernels(executable), _offsets(executable)
    symbols = [*dict.fromkeys(kernel.symbol for kernel in kernels)]

    def address_of(place: Place) -> Address:
        if place.area in ("weights", "arena"):
            return place.area == "weights", place.at
        return False, ports[place.at + len(executable.inputs) * (place.area == "output")]

    launches: list[list[int]] = []
    errors: list[str] = []
    for number, call in enumerate(executable.calls):
        addresses = [*map(address_of, call.places)]
        if call.error:  # it is read after the run, so not in the arena
            addresses[-2] = False, checks + _CHECK_BYTES * len(errors)
            errors.append(string_of(call.error))
        assert isinstance(call.kernel, GpuKernel)
        launches += launch_words(call.kernel, addresses, number, symbols.index(call.kernel.symbol))
    # Side by side in this section, as nvcc's own objects have them, is where cuobjdump looks.
    images = "".join(
        f'extern const char {x}[] __attribute__((visibility("hidden")));\n'
        f'__asm__(".pushsection .nv_fatbin, \\"a\\"\\n.balign 8\\n'
        f'{x}: .incbin \\"{x}.fatbin\\"\\n.popsection");\n'
        for x in symbols
    )
    words = "".join(f"\n  {', '.join(map(str, each))}," for each in launches)
    code = [
        len(symbols),
        len(launches),
        array_of("void *const", symbols),
        array_of("char *const", map(string_of, symbols)),
        "launches",
    ]
    return f"""\
#include "cuda/gpu.h"

{images}
static const int64_t launches[] = {{{words}
  0}};

const GpuNetwork tenset_gpu_network = {{
  .code = {braces(code)},
  .cuda_version = {max((kernel.cuda_version for kernel in kernels), default=0)},
  .capability = {max((kernel.capability for kernel in kernels), default=0)},
  .check_count = {len(errors)},
  .port_offsets = {array_of("int64_t", ports)},
  .checks_offset = {checks},
  .check_errors = {array_of("char *const", errors)},
}};"""
