"""Download, compile, check and time one model, skipping what its folder already holds."""

import json
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.published_models import WORKLOADS
from benchmarks.published_models.downloads import fetched
from benchmarks.published_models.engines import OnnxRuntimeEngine, TensetEngine
from benchmarks.published_models.libraries import Library, compiled
from benchmarks.published_models.workload import Case, Engines
from tenset.measure.timing import NoiseWatch, time_in_turns

_SECONDS_PER_SIDE = 0.5
_SLOW_SECONDS, _RUNS_IF_SLOW = 1.0, 2


@dataclass(frozen=True)
class Settings:
    folder: Path
    threads: int
    n_trials: int | None
    must_recompile: bool
    must_retime: bool
    skips_fixed: bool


@dataclass(frozen=True)
class Size:
    size: str
    is_same: bool
    found: str
    is_noisy: bool
    tenset_ms: float
    onnxruntime_ms: float
    fixed_ms: float | None = None
    fixed_compile_seconds: float | None = None


@dataclass(frozen=True)
class Measurement:
    threads: int
    libraries: list[Library]
    sizes: list[Size]


def measure(name: str, settings: Settings) -> Measurement:
    workload, folder, threads = WORKLOADS[name], settings.folder, settings.threads
    files = {each: fetched(folder, each, write) for each, write in workload.networks.items()}
    libraries = {each: _library(path, each, settings) for each, path in files.items()}
    peers = {each: OnnxRuntimeEngine(path, threads) for each, path in files.items()}
    cases = list(workload.cases(folder, peers))
    fixed = {} if settings.skips_fixed else dict(_fixed_libraries(cases, files, settings))

    saved = folder / f"{name}.{threads}-threads{'.fixed' if fixed else ''}.result.json"
    newest = max(Path(each.path).stat().st_mtime for each in (*libraries.values(), *fixed.values()))
    if settings.must_retime or not saved.exists() or saved.stat().st_mtime < newest:
        print(f"Checking and timing {name}", file=sys.stderr)
        ours = {each: TensetEngine(Path(made.path), threads) for each, made in libraries.items()}
        sizes = [_duel(case, ours, peers, fixed.get(case.size), threads) for case in cases]
        saved.write_text(json.dumps([asdict(size) for size in sizes], indent=1))
    sizes = [Size(**fields) for fields in json.loads(saved.read_text())]
    return Measurement(threads, list(libraries.values()), sizes)


def _fixed_libraries(
    cases: Sequence[Case], files: Mapping[str, Path], settings: Settings
) -> Iterator[tuple[str, Library]]:
    for case in cases:
        if case.fixed_feed:
            (network,) = files.values()
            shapes = {name: array.shape for name, array in case.fixed_feed.items()}
            stem = f"{network.stem}-{'x'.join(map(str, next(iter(shapes.values()))))}"
            yield case.size, _library(network, stem, settings, input_shape=shapes)


def _library(network: Path, stem: str, settings: Settings, **options: object) -> Library:
    options |= {"threads": settings.threads, "n_trials": settings.n_trials}
    return compiled(network, settings.folder / f"{stem}.so", settings.must_recompile, options)


def _duel(case: Case, ours: Engines, peers: Engines, fixed: Library | None, threads: int) -> Size:
    agreement = case.check(ours, peers)
    start = time.perf_counter()
    case.run(peers)
    is_slow = time.perf_counter() - start > _SLOW_SECONDS
    sides = [ours, peers]
    if fixed:
        sides.append(dict.fromkeys(ours, TensetEngine(Path(fixed.path), threads)))
    watch = NoiseWatch()
    functions = [partial(case.run, side) for side in sides]
    samples = time_in_turns(functions, _SECONDS_PER_SIDE, _RUNS_IF_SLOW if is_slow else None)
    medians_ms = [statistics.median(seconds) * 1e3 for seconds in samples]
    is_noisy = bool(watch.complaint(samples[:2]))
    size = Size(case.size, agreement.is_same, agreement.found, is_noisy, *medians_ms)
    return replace(size, fixed_compile_seconds=fixed.compile_seconds) if fixed else size
