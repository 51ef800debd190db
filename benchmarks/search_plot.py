"""Latency against search time, as an SVG file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Point(NamedTuple):
    tuner: str
    trials: int
    search_seconds: float
    ratio: float  # of the compiled network's measured latency to ONNX Runtime's


def draw(points: Sequence[Point], title: str, path: Path) -> None:
    """A line joins one tuner's searches. Tuners' own estimates do not compare, so none is shown."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for tuner in dict.fromkeys(point.tuner for point in points):
        own = [point for point in points if point.tuner == tuner]
        _, trials, seconds, ratios = zip(*own, strict=True)
        axes.plot(seconds, ratios, "o-", label=tuner)
        for count, *place in zip(trials, seconds, ratios, strict=True):
            axes.annotate(f"{count:,}", place, (5, 4), textcoords="offset points", fontsize=8)
    axes.axhline(1, color="gray", linestyle="--", linewidth=1, label="ONNX Runtime")
    axes.set(xscale="log", yscale="log", title=f"{title}; the numbers are trials")
    axes.set(xlabel="search time (s)", ylabel="latency over ONNX Runtime's")
    axes.margins(0.08)
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        ticks = (step * 10**power for power in range(-1, 5) for step in (1, 1.5, 2, 3, 5, 7.5))
        axis.set_ticks([tick for tick in ticks if low <= tick <= high])
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8, loc="upper left")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tenset"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
