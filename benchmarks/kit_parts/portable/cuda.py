"""Build tenset's CUDA kernels for the first GPU, check and time them, and then PyTorch's."""

import ctypes
import math
import re
import shutil
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from tenset.runtime.errors import TensetError

from .accuracy import relative_error
from .cuda_operators import OPERATORS
from .job import Job
from .linking import run_compiler
from .machine import answer, usable_cpus
from .report import one_line, say
from .weights import digest_of, seeded_values

_USUAL_FOLDERS = "/usr/local/cuda/bin:/usr/local/nvidia/bin"
_MOST_RUNS = 5000
_SHARE = 0.3  # of --seconds, for each kernel


def find_tool(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=_USUAL_FOLDERS)


def measure_cuda(job: Job) -> None:
    smi, nvcc = map(find_tool, ("nvidia-smi", "nvcc"))
    query = ["--query-gpu=name,compute_cap", "--format=csv,noheader"]
    gpu = smi and re.match(r"(.*), *(\d+)\.(\d+)", answer([smi, *query]))
    if not gpu:
        return job.report.skip("the CUDA kernels: nvidia-smi finds no GPU here")
    if not nvcc:
        return job.report.skip("the CUDA kernels: there is no nvcc; put it on PATH")
    architecture, cases = f"sm_{gpu[2]}{gpu[3]}", job.contents["cuda"]
    with job.report.editing() as contents:
        contents["cuda"] = cases
        contents["machine"]["gpu"] = {
            "name": gpu[1],
            "architecture": architecture,
            "nvcc": answer([nvcc, "--version"]).splitlines()[-2:],
            "nvidia_smi": answer([smi]).splitlines(),
        }
    places = [(at, n) for at, case in enumerate(cases) for n in range(len(case["kernels"]))]
    say(f"Building {len(places)} kernels for {gpu[1]}")
    with ThreadPoolExecutor(usable_cpus()) as pool:
        sources = [cases[at]["kernels"][number]["source"] for at, number in places]
        build = partial(_built, job, str(Path(nvcc).absolute()), architecture)
        builds = [pool.submit(build, source) for source in sources]
    for (at, number), source, built in zip(places, sources, builds, strict=True):
        if error := built.exception():
            job.report.fail(f"{source}: {one_line(error)}")
        else:  # after a fault, CUDA serves a process no more
            job.apart(source, _measure_kernel, at, number, built.result())
    if "torch" in job.peers:
        job.apart("torch on the GPU", _measure_torch)


def _built(job: Job, nvcc: str, architecture: str, source: str) -> Path:
    (folder := job.scratch / source).mkdir()
    shutil.copyfile(job.kit / "cuda" / source, folder / "kernel.cu")
    options = [f"-arch={architecture}", "-O2", "-std=c++17", "-shared", "-Xcompiler=-fPIC"]
    run_compiler([nvcc, *options, "kernel.cu", "-o", "kernel.so"], folder, folder)
    return folder / "kernel.so"


def _example(job: Job, case: dict) -> tuple[list[np.ndarray], np.ndarray]:
    """The inputs, and their result in float64."""
    inputs = []
    for number, shape in enumerate(case["shapes"][:-1]):
        seeded = {"shape": shape, "start": 0, "low": -2, "high": 2}
        inputs.append(seeded_values([seeded], job.contents["seed"] + number).reshape(shape))
    return inputs, OPERATORS[case["operator"]].reference(*(x.astype(np.float64) for x in inputs))


def _latency_ms(job: Job, time_runs: Callable[[int], Sequence[float]]) -> float:
    """The median of the later half of the runs, since the GPU's clock rises during the first."""
    guess_ms = max(min(time_runs(2)), 1e-3)
    runs = min(math.ceil(job.seconds * _SHARE * 1e3 / guess_ms), _MOST_RUNS)
    return statistics.median(time_runs(runs)[runs // 2 :])


def _measure_kernel(job: Job, at: int, number: int, library: Path) -> None:
    case = job.contents["cuda"][at]
    inputs, expected = _example(job, case)
    output = np.full(expected.shape, np.nan, np.float32)
    addresses = (ctypes.c_void_p * (len(inputs) + 1))(*(x.ctypes.data for x in [*inputs, output]))
    run = ctypes.CDLL(str(library)).run
    run.argtypes, run.restype = (ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p), ctypes.c_char_p

    def time_runs(runs: int) -> list[float]:
        milliseconds = np.zeros(runs, np.float32)
        if problem := run(addresses, runs, milliseconds.ctypes.data):
            raise TensetError(f"it failed on the GPU ({problem.decode()})")
        return milliseconds.tolist()

    time_runs(1)
    error, bits = relative_error([output], [expected]), digest_of(output)
    latency_ms = _latency_ms(job, time_runs)
    is_same, source = digest_of(output) == bits, case["kernels"][number]["source"]
    with job.report.editing() as contents:
        row = {"error": error, "same_bits_each_run": is_same, "latency_ms": latency_ms}
        contents["cuda"][at]["kernels"][number] |= row
    say(f"{source}: {latency_ms:.4f} ms, error {error:.0e}")
    if error > (tolerance := job.contents["tolerances"]["kernel"]):
        job.report.fail(f"{source}: the error is {error:.1e}, and the limit {tolerance:.0e}")
    if not is_same:
        job.report.fail(f"{source}: the bits differ from run to run")


def _measure_torch(job: Job) -> None:
    """In true float32, and between two events, as ours are."""
    try:
        import torch

        if not torch.cuda.is_available():
            return job.report.skip("torch on the GPU: this PyTorch finds none")
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def time_run(run: Callable[[], object]) -> float:
            start.record()
            run()
            end.record()
            end.synchronize()
            return start.elapsed_time(end)

        for at, case in enumerate(job.contents["cuda"]):
            inputs, expected = _example(job, case)
            tensors = [torch.from_numpy(x).cuda() for x in inputs]
            run = partial(OPERATORS[case["operator"]].in_torch, torch, *tensors)
            error = relative_error([run().cpu().numpy()], [expected])
            ms = _latency_ms(job, lambda runs, run=run: [time_run(run) for _ in range(runs)])
            with job.report.editing() as contents:
                row = contents["cuda"][at]
                row["torch"] = {"version": str(torch.__version__), "error": error, "latency_ms": ms}
                timed = [each for each in row["kernels"] if "latency_ms" in each]
                for kernel in timed:
                    kernel["ratio"] = kernel["latency_ms"] / ms
            ratios = ", ".join(f"{each['ratio']:.2f}" for each in timed)
            say(f"{case['operator']} of {case['shapes'][0]}: torch {ms:.4f} ms; ours {ratios}")
    except Exception as error:
        job.report.skip(f"torch on the GPU: {one_line(error)}")
