"""What several subcommands print: cells of tables, and what they had to leave out."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tenset.report.wording import counted

if TYPE_CHECKING:
    from tenset.learning.dataset.failures import Results
    from tenset.learning.dataset.store import TaskOnMachine
    from tenset.records.catalog import Catalog
    from tenset.records.scan import Skips


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def escaped(text: str) -> str:
    """A log's text must not steer the terminal."""
    return text if text.isprintable() else ascii(text)


def milliseconds(seconds: float) -> float | None:
    return seconds * 1e3 if seconds < math.inf else None


def cell(value: float | None) -> str:
    return f"{'-':>11}" if value is None else f"{value:11.4f}"


def print_passed_over(catalog: Catalog) -> None:
    for problem in catalog.problems:
        print(f"Passed over {problem}")


def print_skipped(skipped: Skips) -> dict[str, dict[str, int]]:
    """Returns the same for `--json`."""
    for cause, (lines, log, line) in skipped.items():
        print(f"Skipped {counted(lines, 'line')}: {cause} (first at {log}:{line}).")
    return {"skipped": {cause: skip.lines for cause, skip in skipped.items()}}


def print_failed_tasks(failed: Mapping[TaskOnMachine, Results]) -> None:
    from tenset.learning.dataset.failures import all_failed

    if failed:
        text = all_failed(failed.values(), f"of {counted(len(failed), 'task')}")
        print(f"{text.capitalize()}; they teach only what fails.")
