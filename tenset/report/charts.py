"""Axes and marks in inline SVG. Their colours are in style.css."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from tenset.report.markup import tag

WIDTH, HEIGHT = 520, 320
LEFT, RIGHT, TOP, BOTTOM = 58, WIDTH - 20, 12, HEIGHT - 46


@dataclass(frozen=True)
class Axis:
    label: str
    ticks: Sequence[float]  # the first and the last are its ends
    is_logarithmic: bool = False

    def fraction(self, value: float) -> float:
        scale = math.log if self.is_logarithmic else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return (scale(value) - low) / (high - low)


def _round_numbers(low: float, high: float) -> list[float]:
    """1, 2 and 5 times the powers of ten, from below `low` to above `high`."""
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    return [digit * 10.0**power for power in powers for digit in (1, 2, 5)]


def linear_axis(label: str, low: float, high: float, least_step: float = 0) -> Axis:
    rough = max((high - low) / 8, least_step)
    step = next(each for each in _round_numbers(rough, rough) if each >= rough)
    steps = range(math.floor(low / step), math.ceil(high / step) + 1)
    return Axis(label, [step * each for each in steps])


def positive_axis(label: str, low: float, high: float) -> Axis:
    """From zero, unless that would flatten the low values."""
    if high < 8 * low:
        return linear_axis(label, 0, high)
    ticks = _round_numbers(low, high)
    first, last = max(t for t in ticks if t <= low), min(t for t in ticks if t >= high)
    return Axis(f"{label}, log scale", [t for t in ticks if first <= t <= last], True)


@dataclass(frozen=True)
class Plot:
    across: Axis
    up: Axis

    def x(self, value: float) -> float:
        return LEFT + (RIGHT - LEFT) * self.across.fraction(value)

    def y(self, value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * self.up.fraction(value)

    def line(self, points: Sequence[tuple[float, float]], style: str) -> Element:
        pixels = " ".join(f"{self.x(x):.1f},{self.y(y):.1f}" for x, y in points)
        return tag("polyline", points=pixels, class_=style)

    def dot(self, x: float, y: float, radius: float, style: str, hint: str) -> Element:
        title = tag("title", hint)
        return tag("circle", title, cx=self.x(x), cy=self.y(y), r=radius, class_=style)

    def draw(self, *marks: Element) -> Element:
        frame = []
        for tick in self.across.ticks:
            x = self.x(tick)
            frame.append(tag("line", x1=x, x2=x, y1=TOP, y2=BOTTOM))
            frame.append(tag("text", f"{tick:,g}", x=x, y=BOTTOM + 18))
        for tick in self.up.ticks:
            y = self.y(tick)
            frame.append(tag("line", x1=LEFT, x2=RIGHT, y1=y, y2=y))
            frame.append(tag("text", f"{tick:,g}", x=LEFT - 8, y=y + 4, text_anchor="end"))
        frame.append(tag("text", self.across.label, x=(LEFT + RIGHT) / 2, y=HEIGHT - 6))
        middle = (TOP + BOTTOM) / 2
        frame.append(tag("text", self.up.label, x=-middle, y=12, transform="rotate(-90)"))
        return tag(
            "svg", tag("g", *frame, text_anchor="middle"), *marks,
            viewBox=f"0 0 {WIDTH} {HEIGHT}", class_="plot", role="img",
            aria_label=f"{self.up.label} against {self.across.label}",
        )  # fmt: skip


def score_plot(label: str, low: float, high: float) -> tuple[Plot, Element]:
    """For scores against measured speeds, with the diagonal on which a perfect model lies."""
    across = linear_axis(label, min(0, low), max(1, high))
    plot = Plot(across, linear_axis("speed over the task's best", 0, 1))
    return plot, plot.line([(0, 0), (1, 1)], "ideal")


def bar(fraction: float, style: str, mark: float = 0) -> Element:
    """A bar for a table's cell, with a line across it at `mark` if that is given."""
    parts = [tag("rect", y=4, height=10, rx=2, width=f"{fraction:.1%}", class_=style)]
    if mark:
        parts.append(tag("line", x1=f"{mark:.1%}", x2=f"{mark:.1%}", y1=-5, y2=23, class_="peak"))
    return tag("svg", *parts, class_="bar", aria_hidden="true")
