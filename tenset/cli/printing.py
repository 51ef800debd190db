"""What several subcommands print: cells of tables, and what they had to leave out."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tenset.report.wording import counted

if TYPE_CHECKING:
    from tenset.learning.dataset.failures import Results
    from tenset.learning.dataset.store import TaskOnMachine
    from tenset.records.catalog import Catalog
    from tenset.records.scan import Skips

LATENCY_COLUMNS = f"{'median ms':>11}{'p90 ms':>11}{'p99 ms':>11}{'runs':>9}"


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def escaped(text: str) -> str:
    """A log's text must not steer the terminal."""
    return text if text.isprintable() else ascii(text)


def milliseconds(seconds: float) -> float | None:
    return seconds * 1e3 if seconds < math.inf else None


def cell(value: float | None) -> str:
    return f"{'-':>11}" if value is None else f"{value:11.4f}"


def print_latency(start: str, seconds: Sequence[float]) -> dict[str, Any]:
    """A row that ends in `LATENCY_COLUMNS`. Returns those for `--json`."""
    import numpy as np

    median, p90, p99 = (np.percentile(seconds, [50, 90, 99]) * 1e3).tolist()
    print(f"{start:<14}{median:>11.3f}{p90:>11.3f}{p99:>11.3f}{len(seconds):>9}")
    return {"median_ms": median, "p90_ms": p90, "p99_ms": p99, "runs": len(seconds)}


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
