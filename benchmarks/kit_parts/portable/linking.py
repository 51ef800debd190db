"""Link a library as tenset's export does, from the same kernels, driver and options."""

import ctypes
import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from tenset.backend.weights_segment import Span, append_weights
from tenset.runtime.errors import TensetError

from .job import Job
from .machine import c_compiler


def run_compiler(command: Sequence[str | Path], folder: Path, scratch: Path) -> str:
    """Returns what it said."""
    environment = os.environ | {"TMPDIR": str(scratch)}
    result = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, errors="replace"
    )
    said = result.stderr + result.stdout
    if result.returncode:
        cause = re.search(r".*(error|fatal|undefined).*", said)
        raise TensetError(f"{Path(command[0]).name} failed ({cause[0] if cause else said.strip()})")
    return said


def link(job: Job, parts: Path, library: Path) -> None:
    """It still lacks its weights. `parts` is a folder of sources and object files."""
    driver = driver_in(job)
    sources = [*parts.glob("*.[co]"), *driver.glob("*.c")]
    if any(parts.glob("*.fatbin")):
        sources += driver.glob("cuda/*.c")
    command = [*compiler_for(job), f"-Wa,-I{parts}", "-o", library, *sorted(sources)]
    run_compiler([*command, *job.contents["link_options"]], driver, job.scratch)


def driver_in(job: Job) -> Path:
    return job.kit / "tenset/runtime/driver"


def compiler_for(job: Job) -> list[str]:
    folders = driver_in(job), job.kit / "include"
    return [*c_compiler(), *job.contents["c_options"], *(f"-I{each}" for each in folders)]


def add_weights(
    job: Job, library: Path, weights: Iterable[tuple[int, np.ndarray]], size_bytes: int
) -> None:
    with library.open("r+b") as file:
        append_weights(file, job.contents["weights_section"], weights, [Span(0, size_bytes)])


def cpu_problem(library: Path) -> str:
    """What it says that this CPU lacks. It stays loaded, so the file must not be written again."""
    check = ctypes.CDLL(str(library)).tenset_check_cpu
    check.restype = ctypes.c_char_p
    return (check() or b"").decode().partition(", which")[0]
