"""Where there is no GPU: each kernel's source is built for the CPU too, and stand_in/ is a driver
that runs those builds. It shows whether the numbers are right, and nothing of speed."""

import platform
import shutil
from dataclasses import replace
from pathlib import Path

from tenset.backend.compiled import CompiledKernel
from tenset.backend.cuda.nvcc import built, unbuilt
from tenset.backend.linker import linked, run_compiler
from tenset.errors import TensetError
from tenset.program.graph import ComputeGraph
from tenset.program.steps import Steps
from tenset.program.target import Target
from tenset.system.files import temporary_folder

STAND_IN = Path(__file__).parent / "stand_in"
# A GPU faults on an index past an array in shared memory, and on a vector that is not aligned.
OPTIONS = (
    "-std=c++17", "-O2", "-march=native", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing",
    "-fsanitize=bounds,alignment", "-fsanitize-undefined-trap-on-error", "-fno-exceptions",
    "-nostdinc++", "-w", "-shared", "-fPIC", "-nodefaultlibs", f"-I{STAND_IN}",
)  # fmt: skip


def find_cpp_compiler() -> str:
    if not (path := next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None)):
        raise TensetError("nvcc, and a check without a GPU, need a C++ compiler; install g++")
    return path


def library_of(source: str) -> bytes:
    with temporary_folder("a kernel") as folder:
        (folder / "kernel.cpp").write_text(source)
        command = [find_cpp_compiler(), *OPTIONS, "kernel.cpp", "-o", "kernel.so", "-lm", "-lc"]
        if problem := run_compiler(command, folder):
            raise TensetError(f"{command[0]} cannot build it for the CPU ({problem})")
        return (folder / "kernel.so").read_bytes()


def compile_kernel(graph: ComputeGraph, steps: Steps, target: Target) -> CompiledKernel:
    kernel = unbuilt(graph, steps)
    both = replace(built(kernel, target), on_cpu=library_of(kernel.source))
    return CompiledKernel(both, graph, kernel.packings)


def write_driver(folder: Path, capability: int, source: Path = STAND_IN / "libcuda.c") -> Path:
    """It finds each kernel's library in the same folder, under its symbol."""
    options = ["-O2", "-shared", "-Wl,-Bsymbolic", f"-DCAPABILITY={capability}", f"-I{STAND_IN}"]
    files = [str(source), str(STAND_IN / "threads.c"), "-ldl"]
    path = folder / "libcuda.so"
    path.write_bytes(linked(platform.machine(), "a check without a GPU", [*options, *files]))
    return path
