"""Latency against search time, as an SVG file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Series(NamedTuple):
    name: str
    trials: int
    points: list[tuple[float, float]]  # seconds of search, and the tuner's own estimate of latency
    ratio: float  # of the compiled network's measured latency to ONNX Runtime's


def draw(series: Sequence[Series], title: str, path: Path) -> None:
    """Tuners time kernels in different ways, so each line is scaled to end at what was measured."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for each in series:
        seconds, estimates = zip(*each.points, strict=True)
        ratios = [estimate / estimates[-1] * each.ratio for estimate in estimates]
        label = f"{each.name}, {each.trials:,} trials: {each.ratio:.2f}"
        axes.step(seconds, ratios, "o-", where="post", markevery=[-1], label=label)
    axes.axhline(1, color="gray", linestyle="--", linewidth=1, label="ONNX Runtime: 1")
    axes.set(xscale="log", yscale="log", title=title)
    axes.set(xlabel="search time (s)", ylabel="latency over ONNX Runtime's")
    low, high = axes.get_ylim()
    axes.set_yticks([tick for tick in (0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20) if low <= tick <= high])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tenset"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
