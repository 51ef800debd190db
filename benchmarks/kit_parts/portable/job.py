"""What a run was asked for, and how it keeps its parts apart."""

import multiprocessing
import signal
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .report import Report, one_line


@dataclass(frozen=True)
class Job:
    kit: Path
    contents: dict  # of kit.json
    report: Report
    scratch: Path
    thread_counts: Sequence[int]  # rising, from 1
    peers: Sequence[str]
    target: str | None
    seconds: float  # for each engine at each count
    timeout_seconds: float  # for each part

    def apart(self, name: str, part: Callable[..., None], *arguments: object) -> None:
        """Calls `part(job, *arguments)` in a new process, so that its threads, its crash or its
        hang do not reach the next."""
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=_guarded, args=(self, name, part, *arguments))
        process.start()
        try:
            process.join(self.timeout_seconds)
            status = process.exitcode
        finally:
            process.kill()
            process.join()
        if status is None:
            self.report.fail(f"{name}: took over {self.timeout_seconds:g} s; raise --timeout")
        elif status:
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            self.report.fail(f"{name}: its process ended ({cause})")


def _guarded(job: Job, name: str, part: Callable[..., None], *arguments: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    try:
        part(job, *arguments)
    except Exception as error:
        job.report.fail(f"{name}: {one_line(error)}")
        with job.report.editing() as contents:  # for whoever cannot go back to this machine
            contents["tracebacks"][name] = traceback.format_exc()
