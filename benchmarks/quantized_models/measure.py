"""Quantize, compile, score and time one file for one CPU, skipping what the folder holds."""

import json
import os
import statistics
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.published_models.downloads import fetched
from benchmarks.published_models.engines import Engine, OnnxRuntimeEngine, TensetEngine
from benchmarks.published_models.libraries import Library, compiled
from benchmarks.quantized_models import WORKLOADS
from benchmarks.quantized_models.cpus import Cpu
from benchmarks.quantized_models.openvino_engine import OpenVinoEngine
from benchmarks.quantized_models.workload import (
    FLOAT_MODEL,
    ONNX_RUNTIME,
    OPENVINO,
    OURS,
    OURS_7_BIT,
    Case,
    Task,
)
from tenset.measure.timing import NoiseWatch, time_in_turns

_STREAMED_BYTES = 2**30  # far more than a CPU's caches hold
_STANDARD_ERRORS, _NEGLIGIBLE_LOSS = 3, 1e-4  # in a mean score


@dataclass(frozen=True)
class Settings:
    folder: Path
    threads: int
    n_trials: int | None
    seconds: float  # for each engine at each size
    must_recompile: bool
    must_retime: bool


@dataclass(frozen=True)
class Timing:
    size: str
    latency_ms: Mapping[str, float]  # by engine
    is_noisy: bool = False
    read_bytes: int | None = None
    bandwidth_bytes_per_second: float | None = None


@dataclass(frozen=True)
class Quality:
    measure: str
    examples: int
    means: Mapping[str, float]  # by engine
    is_as_good: bool  # as ONNX Runtime's


@dataclass(frozen=True)
class Measurement:
    name: str
    cpu: Cpu
    libraries: list[Library]
    timings: list[Timing]
    qualities: list[Quality]


def measure(name: str, cpu: Cpu, settings: Settings) -> Measurement:
    """It needs a new process, since OpenVINO settles on its instructions once."""
    workload, folder, threads = WORKLOADS[name], settings.folder, settings.threads
    task = workload.task
    original = fetched(folder, f"{task.name}.float", task.write)
    files = {OURS: fetched(folder, name, partial(workload.quantize, original))}
    if workload.quantize_to_7_bits and cpu.lacks_vnni:
        write = partial(workload.quantize_to_7_bits, original)
        files[OURS_7_BIT] = fetched(folder, f"{name}.7bit", write)
    libraries = {side: _library(path, cpu, settings) for side, path in files.items()}

    saved = folder / f"{name}.{cpu.name}.{threads}-threads.result.json"
    newest = max(Path(each.path).stat().st_mtime for each in libraries.values())
    if settings.must_retime or not saved.exists() or saved.stat().st_mtime < newest:
        print(f"Scoring and timing {name} for {cpu.name}", file=sys.stderr)
        if cpu.is_below_host and cpu.level:
            os.environ["ONEDNN_MAX_CPU_ISA"] = cpu.level
        engines = {side: TensetEngine(Path(each.path), threads) for side, each in libraries.items()}
        engines[ONNX_RUNTIME] = OnnxRuntimeEngine(files[OURS], threads)
        engines[OPENVINO] = OpenVinoEngine(files[OURS], threads, workload.openvino_settings)
        qualities = _qualities(task, engines, task.results(OnnxRuntimeEngine(original, threads)))
        timings = [_timing(case, engines, settings) for case in task.cases(files[OURS])]
        draft = saved.with_suffix(".partial")
        draft.write_text(json.dumps({"timings": timings, "qualities": qualities}, default=asdict))
        draft.replace(saved)
    found = json.loads(saved.read_text())
    timings = [Timing(**fields) for fields in found["timings"]]
    qualities = [Quality(**fields) for fields in found["qualities"]]
    return Measurement(name, cpu, list(libraries.values()), timings, qualities)


def _library(network: Path, cpu: Cpu, settings: Settings) -> Library:
    options = {"target": cpu.target, "threads": settings.threads, "n_trials": settings.n_trials}
    path = network.with_suffix(f".{cpu.name}.so")
    return compiled(network, path, settings.must_recompile, options)


def _qualities(
    task: Task, engines: Mapping[str, Engine], float_results: np.ndarray
) -> list[Quality]:
    scores = {
        side: task.score(task.results(engines[side]), float_results)
        for side in (OURS, ONNX_RUNTIME, OPENVINO)
    }
    scores[FLOAT_MODEL] = task.score(float_results, float_results)
    return [
        Quality(
            name,
            len(ours),
            {side: float(each[name].mean()) for side, each in scores.items()},
            _is_as_good(ours, scores[ONNX_RUNTIME][name]),
        )
        for name, ours in scores[OURS].items()
    ]


def _is_as_good(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """A flipped rounding changes single examples either way, so only a steady loss counts."""
    losses = theirs.astype(np.float64) - ours
    standard_error = losses.std() / np.sqrt(len(losses))
    return bool(losses.mean() <= _STANDARD_ERRORS * standard_error + _NEGLIGIBLE_LOSS)


def _timing(case: Case, engines: Mapping[str, Engine], settings: Settings) -> Timing:
    functions = [case.prepare(engine) for engine in engines.values()]
    with ThreadPoolExecutor(settings.threads) as pool:
        if case.read_bytes:
            functions.append(_memory_reader(pool, settings.threads))
        watch = NoiseWatch()
        samples = time_in_turns(functions, settings.seconds)
    by_side = dict(zip(engines, samples, strict=False))
    latency_ms = {side: statistics.median(seconds) * 1e3 for side, seconds in by_side.items()}
    closest = min(
        by_side.keys() - {OURS}, key=lambda side: abs(latency_ms[side] - latency_ms[OURS])
    )
    is_noisy = bool(watch.complaint([by_side[OURS], by_side[closest]]))
    bandwidth = _STREAMED_BYTES / min(samples[-1]) if case.read_bytes else None
    return Timing(case.size, latency_ms, is_noisy, case.read_bytes, bandwidth)


def _memory_reader(pool: ThreadPoolExecutor, threads: int) -> Callable[[], object]:
    """NumPy's maximum is vectorized and lets other threads run, so only memory holds it back."""
    parts = np.array_split(np.ones(_STREAMED_BYTES // 4, np.int32), threads)
    return lambda: list(pool.map(np.max, parts))
