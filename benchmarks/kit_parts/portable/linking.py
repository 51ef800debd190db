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


def run_compiler(command: Sequence[str | Path], folder: Path, scratch: Path) -> None:
    environment = os.environ | {"TMPDIR": str(scratch)}
    result = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, errors="replace"
    )
    if result.returncode:
        said = result.stderr + result.stdout
        cause = re.search(r".*(error|fatal|undefined).*", said)
        raise TensetError(f"{Path(command[0]).name} failed ({cause[0] if cause else said.strip()})")


def link(job: Job, parts: Path, library: Path) -> None:
    """It still lacks its weights. `parts` is a folder of sources and object files."""
    driver = job.kit / "tenset/runtime/driver"
    command = [
        *c_compiler(), *job.contents["c_options"], f"-I{driver}", f"-I{job.kit / 'include'}",
        "-o", library, *sorted(parts.glob("*.[co]")), *sorted(driver.glob("*.c")),
        *job.contents["link_options"],
    ]  # fmt: skip
    run_compiler(command, driver, job.scratch)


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
