"""Compile a library, unless it is already there, and remember how long that took."""

import json
import multiprocessing
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import tenset

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Library:
    path: str
    library_bytes: int
    network_bytes: int
    compile_seconds: float | None  # unknown for a library that was put in the folder


def compiled(
    network: Path, path: Path, must_recompile: bool, options: Mapping[str, object]
) -> Library:
    note = path.with_suffix(".compile.json")
    if must_recompile or not path.exists():
        print(f"Compiling {path}", file=sys.stderr)
        options = {**options, "log_file": path.with_suffix(".log.json")}
        note.write_text(json.dumps({"seconds": apart(_compile_seconds, network, path, options)}))
    seconds = json.loads(note.read_text())["seconds"] if note.exists() else None
    return Library(str(path), path.stat().st_size, network.stat().st_size, seconds)


def apart(function: Callable[..., _Result], *arguments: object) -> _Result:
    """In a new process, so that its threads, its caches or its crash do not reach the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _compile_seconds(network: Path, output: Path, options: Mapping[str, object]) -> float:
    start = time.perf_counter()
    tenset.compile(network, output, **options)
    return time.perf_counter() - start
