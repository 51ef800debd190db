"""Build a program's kernels with nvcc, as one fat binary."""

import functools
import hashlib
import re
import shutil
import subprocess
from itertools import accumulate
from typing import NamedTuple

from tenset.backend.compiled import CompiledKernel
from tenset.backend.cuda.plan import GpuKernel, GpuLaunch, aligned, usage_in
from tenset.backend.cuda.source import kernels_of
from tenset.backend.cuda.weights import packed_for
from tenset.backend.linker import compiler_output
from tenset.backend.storage import Packing
from tenset.errors import TensetError
from tenset.program.gpus import capability_of
from tenset.program.graph import ComputeGraph
from tenset.program.steps import Steps
from tenset.program.target import Target
from tenset.system.files import temporary_folder

# Only the products that the source names are fused, as on a CPU.
OPTIONS = ("-fatbin", "-std=c++17", "-fmad=false", "-Xptxas=-v")


class Nvcc(NamedTuple):
    path: str
    version: int  # as CUDA counts: 12040
    capabilities: tuple[int, ...]  # that it compiles for


class Unbuilt(NamedTuple):
    """All of a kernel that does not depend on nvcc."""

    source: str
    symbol: str
    launches: tuple[GpuLaunch, ...]
    scratch_bytes: int
    packings: tuple[Packing | None, ...]


def find_nvcc(target: Target | None = None) -> Nvcc:
    """One that compiles for `target`."""
    if not (path := shutil.which("nvcc")):
        raise TensetError(
            "a GPU's kernels are built with nvcc, and there is none on PATH; "
            "install the CUDA toolkit, and add its bin folder"
        )
    nvcc, wanted = _nvcc_at(path), target and capability_of(target.option("arch"))
    if wanted and wanted not in nvcc.capabilities:
        raise TensetError(
            f"{path}: CUDA {nvcc.version // 1000}.{nvcc.version % 1000 // 10} does not compile for "
            f"sm_{wanted}; use another toolkit, or an -arch of "
            + ", ".join(f"sm_{each}" for each in nvcc.capabilities)
        )
    return nvcc


@functools.cache
def _nvcc_at(path: str) -> Nvcc:
    def answer(flag: str) -> str:
        return subprocess.run([path, flag], capture_output=True, errors="replace").stdout

    try:
        version = re.search(r"release (\d+)\.(\d+)", answer("--version"))
        capabilities = re.findall(r"sm_(\d+)", answer("--list-gpu-code"))
    except OSError:
        version = None
    if not version or not capabilities:
        raise TensetError(f"{path}: does not answer as nvcc does; install CUDA 11.4 or a later one")
    number = int(version[1]) * 1000 + int(version[2]) * 10
    return Nvcc(path, number, tuple(sorted(map(int, capabilities))))


def unbuilt(graph: ComputeGraph, steps: Steps) -> Unbuilt:
    packed, packings = packed_for(graph, steps)
    kernels, count = kernels_of(packed, steps), len(graph.arguments)
    shapes = [(each.grid, each.block, each.tensors) for each in kernels.functions]
    text = f"{kernels.source('')}{shapes}{kernels.tensor_bytes}"
    symbol = f"tenset_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    offsets = [0, *accumulate(map(aligned, kernels.tensor_bytes[count:]))]
    places = [*((at, 0) for at in range(count)), *((count, offset) for offset in offsets)]
    launches = (GpuLaunch(x, y, tuple(places[at] for at in used)) for x, y, used in shapes)
    return Unbuilt(kernels.source(f"{symbol}_"), symbol, tuple(launches), offsets[-1], packings)


def built(kernel: Unbuilt, target: Target) -> GpuKernel:
    nvcc, architecture = find_nvcc(target), target.option("arch")
    with temporary_folder("a kernel") as folder:
        (folder / "kernel.cu").write_text(kernel.source)
        command = [nvcc.path, f"-arch={architecture}", *OPTIONS, "kernel.cu", "-o", "kernel.fatbin"]
        problem, report = compiler_output(command, folder)
        if problem:
            raise TensetError(f"nvcc cannot build it ({problem})")
        image = (folder / "kernel.fatbin").read_bytes()
    return GpuKernel(
        kernel.symbol,
        image,
        kernel.scratch_bytes,
        kernel.launches,
        nvcc.version,
        capability_of(architecture),
        *usage_in(report),
    )


def compile_kernel(graph: ComputeGraph, steps: Steps, target: Target) -> CompiledKernel:
    kernel = unbuilt(graph, steps)
    return CompiledKernel(built(kernel, target), graph, kernel.packings)
