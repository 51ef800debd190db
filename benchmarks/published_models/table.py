"""Print each figure beside its goal, as a Markdown table."""

import statistics
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.published_models import WORKLOADS
from benchmarks.published_models.measure import Measurement
from benchmarks.published_models.workload import Workload

_FIXED_LATENCY_GOAL, _FIXED_COMPILE_GOAL = 1.1, 2.0
_HEADINGS = ("model", "work", "ours", "against", "ratio", "goal", "result")

_Row = tuple[str, ...]


def print_table(measurements: Mapping[str, Measurement], failures: Mapping[str, str]) -> None:
    rows = [_HEADINGS]
    for name, measurement in measurements.items():
        for part in (_against_onnxruntime, _against_fixed, _library_sizes):
            rows += [(name, *row) for row in part(WORKLOADS[name], measurement)]
    rows += [(name, *[""] * 5, f"FAILED: {_brief(why)}") for name, why in failures.items()]
    print_markdown(rows)
    if any(size.is_noisy for each in measurements.values() for size in each.sizes):
        print("\n* The host was noisy while this was timed.")


def print_markdown(rows: Sequence[Sequence[str]]) -> None:
    """The first row has the headings."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        print("|", " | ".join(map(str.ljust, row, widths)), "|")


def verdict(ratio: float, goal: float | None) -> str:
    return f"{goal:.2f} {'met' if ratio <= goal else 'MISSED'}" if goal else ""


def _against_onnxruntime(workload: Workload, measurement: Measurement) -> Iterator[_Row]:
    for size in measurement.sizes:
        work = size.size + " *" * size.is_noisy
        result = f"{'same' if size.is_same else 'DIFFERS'}: {_brief(size.found)}"
        yield _row(work, size.tenset_ms, size.onnxruntime_ms, "ms", result=result)
    pairs = [(size.tenset_ms, size.onnxruntime_ms) for size in measurement.sizes]
    ours, theirs = zip(*pairs, strict=True)
    # The largest size rules the total, while each counts alike in the geometric mean.
    for name, mix in (("total", sum), ("geometric mean", statistics.geometric_mean)):
        yield _row(f"mix, {name}", mix(ours), mix(theirs), "ms", workload.mix_goal)
    if workload.worst_size_goal:
        worst = max(pairs, key=lambda pair: pair[0] / pair[1])
        yield _row("worst size", *worst, "ms", workload.worst_size_goal)


def _against_fixed(_: Workload, measurement: Measurement) -> Iterator[_Row]:
    sizes = [size for size in measurement.sizes if size.fixed_ms]
    for size in sizes:
        work = f"open over fixed, {size.size}"
        yield _row(work, size.tenset_ms, size.fixed_ms, "ms", _FIXED_LATENCY_GOAL)
    open_seconds = measurement.libraries[0].compile_seconds
    fixed_seconds = [size.fixed_compile_seconds for size in sizes if size.fixed_compile_seconds]
    if open_seconds and fixed_seconds:
        typical = statistics.median(fixed_seconds)
        yield _row(
            "compile, open over median fixed", open_seconds, typical, "s", _FIXED_COMPILE_GOAL
        )


def _library_sizes(workload: Workload, measurement: Measurement) -> Iterator[_Row]:
    for each in measurement.libraries:
        yield _row(
            f"{Path(each.path).name} over its file",
            each.library_bytes / 1e6,
            each.network_bytes / 1e6,
            "MB",
            workload.library_size_goal,
            f"compiled in {each.compile_seconds:.0f} s" if each.compile_seconds else "",
        )


def _row(
    work: str, ours: float, against: float, unit: str, goal: float | None = None, result: str = ""
) -> _Row:
    ratio = ours / against
    amounts = f"{ours:.1f} {unit}", f"{against:.1f} {unit}"
    return work, *amounts, f"{ratio:.2f}", verdict(ratio, goal), result


def _brief(text: str) -> str:
    return textwrap.shorten(text, 56, placeholder=" ...")
