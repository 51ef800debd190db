"""What a run tells its caller while it works."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

RESULT, NOTE, DETAIL = range(3)  # the levels of --verbose


class TaskRow(NamedTuple):
    name: str
    calls: int
    flops: int
    latency_seconds: float  # infinite until a trial succeeds
    trials: int


def estimated_seconds(rows: Sequence[TaskRow]) -> float:
    return sum(row.calls * row.latency_seconds for row in rows)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f}" if math.isfinite(seconds) else "-"


@dataclass(frozen=True)
class Event:
    text: str  # one line
    level: int = NOTE
    trials: int | None = None  # this and the next are set after each batch
    seconds_left: float | None = None
    # For the command's table, after each batch and at the end; and the row of the last batch.
    _rows: Sequence[TaskRow] = field(default=(), repr=False)
    _current: int = field(default=0, repr=False)
    _is_simulated: bool = field(default=False, repr=False)  # the rows' latencies

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Progress:
    send: Callable[[Event], object] = lambda event: None

    def say(self, text: str) -> None:
        self.send(Event(text, RESULT))

    def note(self, text: str) -> None:
        self.send(Event(text))

    def detail(self, text: str) -> None:
        self.send(Event(text, DETAIL))

    def status(
        self, rows: Sequence[TaskRow], current: int, trials: int, left: float, is_simulated: bool
    ) -> None:
        minutes, seconds = divmod(round(left), 60)
        summary, row = f"trial {trials}, {minutes}:{seconds:02} left", rows[current]
        if math.isfinite(estimate := estimated_seconds(rows)):
            summary += f", estimated {milliseconds(estimate)} ms"
        text = f"[{summary}] {row.name}: {milliseconds(row.latency_seconds)} ms"
        text += " (simulated)" * is_simulated
        self.send(Event(text, NOTE, trials, left, rows, current, is_simulated))
