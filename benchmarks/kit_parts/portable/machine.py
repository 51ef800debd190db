"""What this machine is, and which tools it has."""

import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tenset.runtime.cores import default_threads, runnable_threads

_PATIENCE_SECONDS = 60


def answer(command: Sequence[str]) -> str:
    """What it prints; nothing if it is missing or fails."""
    try:
        return subprocess.run(
            command, capture_output=True, errors="replace", check=True, timeout=_PATIENCE_SECONDS
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def usable_cpus() -> int:
    return runnable_threads(len(os.sched_getaffinity(0)))


def usual_thread_counts() -> list[int]:
    """Powers of two, all the cores, and all their hyperthreads too."""
    cores = default_threads()
    return sorted({*(1 << power for power in range(cores.bit_length())), cores, usable_cpus()})


def c_compiler() -> list[str]:
    """The command; empty if there is none."""
    chosen = shlex.split(os.environ.get("CC", ""))
    for name, *options in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if program := shutil.which(name):
            return [str(Path(program).absolute()), *options]
    return []


def describe() -> dict:
    cpu, memory = _fields("/proc/cpuinfo"), _fields("/proc/meminfo")
    compiler = c_compiler()
    return {
        "cpu": cpu.get("model name", platform.machine()),
        "architecture": platform.machine(),
        "cores": default_threads(),
        "cpus": usable_cpus(),
        "memory": memory.get("MemTotal"),
        "huge_pages": _text("/sys/kernel/mm/transparent_hugepage/enabled").strip(),
        "load": _text("/proc/loadavg").strip(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "numpy": np.__version__,
        "c_compiler": answer([*compiler, "--version"]).partition("\n")[0] if compiler else None,
        "lscpu": [" ".join(line.split()) for line in answer(["lscpu"]).splitlines()],
    }


def _text(name: str) -> str:
    try:
        return Path(name).read_text(errors="replace")
    except OSError:
        return ""


def _fields(name: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in _text(name).splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}
