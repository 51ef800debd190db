"""How `tune` shows its progress: a table that updates in place, or plain lines in a pipe."""

from typing import Self

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tenset.tuning.progress import Event, milliseconds


def _table(event: Event, shown: range) -> Table:
    latency = "Simulated (ms)" if event._is_simulated else "Latency (ms)"
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in ("ID", "Task", "Calls", latency, "GFLOPS", "Trials"):
        table.add_column(title, justify="left" if title == "Task" else "right", overflow="fold")
    for position in shown:
        row = event._rows[position]
        gflops = row.flops / row.latency_seconds / 1e9
        table.add_row(
            str(position),
            Text(row.name),
            str(row.calls),
            milliseconds(row.latency_seconds),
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

    def show(self, event: Event) -> None:
        rows, is_status = event._rows, event.trials is not None
        if rows and not is_status:
            self._live.stop()
            if self._verbosity > 0:
                self._console.print(_table(event, range(len(rows))))
        if event.level > self._verbosity:
            return
        if is_status and self._console.is_interactive:
            room = min(max(self._console.height - 5, 1), len(rows))
            first = min(max(event._current - room // 2, 0), len(rows) - room)
            line = Text(event.text, no_wrap=True, overflow="ellipsis")
            self._live.update(Group(_table(event, range(first, first + room)), line))
            self._live.start()
            self._live.refresh()
        else:
            self._console.print(event.text, soft_wrap=True)
