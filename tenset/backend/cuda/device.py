"""Build a program with nvcc for this machine's first GPU, and run it there."""

import csv
import ctypes
import hashlib
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tenset.backend.compiled import CompiledKernel
from tenset.backend.cuda.source import cuda_source
from tenset.backend.executable import Kernel
from tenset.errors import TensetError
from tenset.program.graph import ComputeGraph
from tenset.program.steps import Steps
from tenset.program.target import Target


def gpu_target() -> Target:
    """Such as "cuda -arch=sm_75 -model=tesla-t4"."""
    query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, check=True).stdout
        name, capability = next(csv.reader(answer.splitlines()))
    except (OSError, subprocess.CalledProcessError, StopIteration, ValueError):
        raise TensetError(
            "the program binds GPU threads, and nvidia-smi finds no GPU here; "
            "run it on a machine with one, or read its cuda_source()"
        ) from None
    if not shutil.which("nvcc"):
        raise TensetError("a program that binds GPU threads needs nvcc; put it on PATH")
    model = "-".join(re.findall(r"[a-z0-9]+", name.lower()))
    return Target("cuda").with_options(
        arch=f"sm_{capability.strip().replace('.', '')}", model=model
    )


def compile_kernel(graph: ComputeGraph, steps: Steps, target: Target) -> CompiledKernel:
    """Its object code is a whole shared library."""
    source = cuda_source(graph, steps)
    command = ["nvcc", f"-arch={target.option('arch')}", "-O2", "-shared", "-Xcompiler=-fPIC"]
    with tempfile.TemporaryDirectory(prefix="tenset-") as folder:
        Path(folder, "kernel.cu").write_text(source)
        command += ["kernel.cu", "-o", "kernel.so"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if result.returncode:
            cause = re.search(r".*(error|fatal).*|$", result.stderr)
            raise TensetError(f"nvcc cannot build it ({cause and cause[0].strip()})")
        library = Path(folder, "kernel.so").read_bytes()
    kernel = Kernel(hashlib.sha256(source.encode()).hexdigest()[:16], library, 0)
    return CompiledKernel(kernel, graph, (None,) * len(graph.inputs))


class LoadedKernel:
    def __init__(self, kernel: Kernel) -> None:
        # For a name that it knows, dlopen returns the old library.
        with tempfile.NamedTemporaryFile(prefix=f"tenset-{kernel.symbol}-", suffix=".so") as file:
            file.write(kernel.object_code)
            file.flush()
            self._run = ctypes.CDLL(file.name).run
        self._run.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p
        self._run.restype = ctypes.c_char_p

    def __call__(
        self, inputs: Sequence[np.ndarray], output: np.ndarray, runs: int = 1
    ) -> list[float]:
        """The seconds of each run, without the copies to and from the device."""
        arrays, milliseconds = (
            [*map(np.ascontiguousarray, inputs), output],
            np.zeros(runs, np.float32),
        )
        addresses = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
        if problem := self._run(addresses, runs, milliseconds.ctypes.data):
            raise TensetError(f"the kernel failed on the GPU ({problem.decode()})")
        return (milliseconds.astype(float) / 1e3).tolist()
