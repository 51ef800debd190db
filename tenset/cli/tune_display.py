"""How `tune` shows its progress: a table that updates in place, or plain lines in a pipe."""

import math
from collections.abc import Sequence
from typing import Self

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tenset.tuning.progress import Status, TaskRow


def estimated_seconds(rows: Sequence[TaskRow]) -> float:
    return sum(row.calls * row.latency_seconds for row in rows)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f}" if math.isfinite(seconds) else "-"


def _table(rows: Sequence[TaskRow], shown: range) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in ("ID", "Task", "Calls", "Latency (ms)", "GFLOPS", "Trials"):
        table.add_column(title, justify="left" if title == "Task" else "right", overflow="fold")
    for position in shown:
        row = rows[position]
        gflops = row.flops / row.latency_seconds / 1e9
        table.add_row(
            str(position),
            Text(row.name),
            str(row.calls),
            _milliseconds(row.latency_seconds),
            f"{gflops:.1f}" if gflops else "-",
            str(row.trials),
        )
    return table


class Display:
    def __init__(self, verbosity: int) -> None:
        self._verbosity = verbosity
        self._console = Console(markup=False, highlight=False, emoji=False)
        if not self._console.is_terminal:
            self._console.width = 200
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def note(self, text: str) -> None:
        if self._verbosity > 0:
            self.say(text)

    def detail(self, text: str) -> None:
        if self._verbosity > 1:
            self.say(text)

    def status(self, status: Status) -> None:
        minutes, seconds = divmod(round(status.seconds_left), 60)
        summary = f"trial {status.trials}, {minutes}:{seconds:02} left"
        if math.isfinite(estimate := estimated_seconds(status.rows)):
            summary += f", estimated {_milliseconds(estimate)} ms"
        if not self._console.is_interactive:
            row = status.rows[status.current]
            self.note(f"[{summary}] {row.name}: {_milliseconds(row.latency_seconds)} ms")
        elif self._verbosity > 0:
            room = min(max(self._console.height - 5, 1), len(status.rows))
            first = min(max(status.current - room // 2, 0), len(status.rows) - room)
            self._live.update(Group(_table(status.rows, range(first, first + room)), Text(summary)))
            self._live.start()
            self._live.refresh()

    def final_table(self, rows: Sequence[TaskRow]) -> None:
        self._live.stop()
        if self._verbosity > 0:
            self._console.print(_table(rows, range(len(rows))))
