"""Run a tenset command, and measure its time and memory."""

import contextlib
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

TENSET = [sys.executable, "-m", "tenset"]
_POLL_SECONDS = 0.25


class Run(NamedTuple):
    result: dict  # of --json
    seconds: float
    cpu_seconds: float
    memory_bytes: int  # the peak sum over all processes, which counts shared pages many times


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_tenset(folder: Path, *words: object, watch: Callable[[], object] = lambda: None) -> Run:
    """Its messages go to FOLDER/messages.txt. `watch` is called again and again while it runs."""
    cpu_seconds, start, memory_bytes = _children_cpu_seconds(), time.monotonic(), 0
    command = [*TENSET, *map(str, words), "--json"]
    with (folder / "messages.txt").open("a") as messages, tempfile.TemporaryFile() as output:
        process = psutil.Popen(command, cwd=folder, stdout=output, stderr=messages)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                memory_bytes = max(memory_bytes, sum(each.memory_info().rss for each in family))
            watch()
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(_POLL_SECONDS)
        output.seek(0)
        if not (text := output.read()):
            last = Path(messages.name).read_text().splitlines()[-1]
            raise SystemExit(f"tenset {words[0]} failed: {last}")
    seconds, cpu_seconds = time.monotonic() - start, _children_cpu_seconds() - cpu_seconds
    return Run(json.loads(text), seconds, cpu_seconds, memory_bytes)


def tuned_library(folder: Path, name: str, network: object, *flags: object) -> Path:
    """FOLDER/NAME.so, which is built unless it is there. So NAME must say all that the flags do."""
    if not (path := folder / f"{name}.so").exists():
        print(f"building {path.name}", file=sys.stderr, flush=True)
        files = "--output", path, "--log-file", f"{name}.log.json"
        run_tenset(folder, "tune", "--network", network, *flags, *files)
    return path


class Results:
    """Each is appended to FOLDER/results.jsonl as it comes, so a second run does only the rest."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / "results.jsonl"
        self._path.touch()
        self._saved = dict(map(json.loads, self._path.read_text().splitlines()))

    def get(self, name: str, measure: Callable[[], dict]) -> dict:
        if name not in self._saved:
            self._saved[name] = measure()
            with self._path.open("a") as file:
                print(json.dumps([name, self._saved[name]]), file=file)
            print(f"measured {name}", file=sys.stderr, flush=True)
        return self._saved[name]
