"""Print each figure beside its goal, as Markdown tables."""

import statistics
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from benchmarks.published_models.table import print_markdown, verdict
from benchmarks.quantized_models import WORKLOADS
from benchmarks.quantized_models.measure import Measurement, Timing
from benchmarks.quantized_models.workload import (
    FLOAT_MODEL,
    ONNX_RUNTIME,
    OPENVINO,
    OURS,
    OURS_7_BIT,
)
from tenset.backend.targets import host_target

_EXACT_WEIGHTS_GOAL, _LIBRARY_SIZE_GOAL = 1.15, 1.2
_ENGINES = (OURS, ONNX_RUNTIME, OPENVINO)

_Row = tuple[str, ...]


def print_tables(measurements: Sequence[Measurement], threads: int) -> None:
    print(
        f"On {host_target().option('model')}, with {threads} thread{'s' * (threads > 1)}, against "
        f"ONNX Runtime {version('onnxruntime')} and OpenVINO {version('openvino')}."
    )
    for title, headings, rows_of in _TABLES:
        rows = [(each.name, each.cpu.name, *row) for each in measurements for row in rows_of(each)]
        if rows:
            print(f"\n### {title}\n")
            print_markdown([("file", "target", *headings), *rows])
    held = {each.cpu.name: each.cpu.level for each in measurements if each.cpu.is_below_host}
    for name, level in held.items():
        print(
            f"\nFor {name}, OpenVINO is held to {level}. ONNX Runtime has no such switch and uses "
            "all of this host's instructions, so its time is in brackets, and is in no ratio."
        )
    if any(timing.is_noisy for each in measurements for timing in each.timings):
        print("\n\\* The host was noisy while this was timed.")


def _latencies(measurement: Measurement) -> Iterator[_Row]:
    workload, timings = WORKLOADS[measurement.name], measurement.timings
    for timing in timings:
        yield _latency_row(measurement, timing, None if workload.task.is_mix else workload.goal)
    if workload.task.is_mix:
        # The largest size rules the total, while each counts alike in the geometric mean.
        for name, mix in (("total", sum), ("geometric mean", statistics.geometric_mean)):
            mixed = {side: mix(each.latency_ms[side] for each in timings) for side in _ENGINES}
            is_noisy = any(each.is_noisy for each in timings)
            yield _latency_row(measurement, Timing(f"mix, {name}", mixed, is_noisy), workload.goal)


def _latency_row(measurement: Measurement, timing: Timing, goal: float | None) -> _Row:
    latency_ms = timing.latency_ms
    unfair = {ONNX_RUNTIME} if measurement.cpu.is_below_host else set()
    cells = [
        ("({:.2f} ms)" if side in unfair else "{:.2f} ms").format(latency_ms[side])
        for side in _ENGINES
    ]
    rivals = [side for side in WORKLOADS[measurement.name].rivals if side not in unfair]
    if not rivals:
        return _work(timing), *cells, "", "", ""
    rival = min(rivals, key=latency_ms.get)
    ratio = latency_ms[OURS] / latency_ms[rival]
    return _work(timing), *cells, f"{ratio:.2f}", rival, verdict(ratio, goal)


def _bandwidths(measurement: Measurement) -> Iterator[_Row]:
    for timing in measurement.timings:
        if timing.read_bytes:
            bandwidth = timing.bandwidth_bytes_per_second
            least_ms = timing.read_bytes / bandwidth * 1e3
            shares = (f"{least_ms / timing.latency_ms[side]:.0%}" for side in _ENGINES)
            amounts = f"{timing.read_bytes / 1e6:.0f} MB", f"{bandwidth / 1e9:.0f} GB/s"
            yield _work(timing), *amounts, *shares


def _exact_weights(measurement: Measurement) -> Iterator[_Row]:
    for timing in measurement.timings:
        if OURS_7_BIT in timing.latency_ms:
            exact, reduced = timing.latency_ms[OURS], timing.latency_ms[OURS_7_BIT]
            yield _work(timing), *_compared(exact, reduced, "ms", _EXACT_WEIGHTS_GOAL)


def _library_sizes(measurement: Measurement) -> Iterator[_Row]:
    for each in measurement.libraries:
        megabytes = each.library_bytes / 1e6, each.network_bytes / 1e6
        seconds = f"{each.compile_seconds:.0f} s" if each.compile_seconds else ""
        yield Path(each.path).name, seconds, *_compared(*megabytes, "MB", _LIBRARY_SIZE_GOAL)


def _qualities(measurement: Measurement) -> Iterator[_Row]:
    for each in measurement.qualities:
        means = (f"{each.means[side]:.4f}" for side in (*_ENGINES, FLOAT_MODEL))
        yield each.measure, str(each.examples), *means, "met" if each.is_as_good else "MISSED"


def _compared(ours: float, against: float, unit: str, goal: float) -> _Row:
    ratio = ours / against
    return f"{ours:.2f} {unit}", f"{against:.2f} {unit}", f"{ratio:.2f}", verdict(ratio, goal)


def _work(timing: Timing) -> str:
    return timing.size + " *" * timing.is_noisy


_TABLES = (
    ("Latency", ("work", *_ENGINES, "ratio", "to", "goal"), _latencies),
    ("Share of the memory bandwidth", ("work", "reads", "bandwidth", *_ENGINES), _bandwidths),
    ("Exact weights without VNNI", ("work", "8 bits", "7 bits", "ratio", "goal"), _exact_weights),
    ("Size", ("library", "compiled in", "its size", "the file's", "ratio", "goal"), _library_sizes),
    (
        "Quality",
        ("mean of", "examples", *_ENGINES, FLOAT_MODEL, f"as good as {ONNX_RUNTIME}"),
        _qualities,
    ),
)
