"""The CPUs that a caller names for a library's threads."""

import ctypes
import numbers
import os
from collections.abc import Callable, Collection, Iterable
from itertools import groupby, islice
from pathlib import Path
from typing import Any, TypeVar

from .errors import TensetError

CPU_LIMIT = 1024  # of the C library's cpu_set_t

Function = TypeVar("Function", bound=Callable[..., Any])


def checked_cpus(cpus: Any) -> tuple[int, ...]:
    """In order, and each once."""
    is_list = isinstance(cpus, Iterable) and not isinstance(cpus, str | bytes)
    named = [*islice(cpus, 4 * CPU_LIMIT)] if is_list else []
    if not named or not all(
        isinstance(cpu, numbers.Integral) and not isinstance(cpu, bool) for cpu in named
    ):
        raise TensetError(f"{cpus!r} names no CPUs; pass numbers, such as range(4) or [0, 2]")
    allowed = {cpu for cpu in os.sched_getaffinity(0) if cpu < CPU_LIMIT}
    for cpu in sorted(set(named) - allowed):
        if cpu >= CPU_LIMIT and cpu in os.sched_getaffinity(0):
            cause = f"CPU {cpu} is beyond the first {CPU_LIMIT}"
        elif 0 <= cpu < os.sysconf("SC_NPROCESSORS_CONF"):
            cause = f"this process is not allowed to run on CPU {cpu}"
        else:
            cause = f"this machine has no CPU {cpu}"
        raise TensetError(f"{cause}; choose among {listed(allowed)}")
    return tuple(sorted(set(map(int, named))))


def listed(cpus: Collection[int]) -> str:
    """As Linux writes them: 0-3,8"""
    runs = groupby(enumerate(sorted(cpus)), lambda each: each[1] - each[0])
    ranges = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else f"{run[0]}" for run in ranges)


def newer_function(functions: ctypes.CDLL, name: str, path: Path, feature: str) -> Any:
    """One that takes a pointer, and that the libraries of earlier releases lack."""
    if (function := getattr(functions, name, None)) is None:
        raise TensetError(
            f"{path}: is from an earlier release, and cannot {feature}; export it again, "
            "with 'tenset tune --eval-only --output' if you have its log"
        )
    function.argtypes, function.restype = (ctypes.c_void_p,), None
    return function


class Placement:
    """Two loads of one file share their code, so the CPUs are named anew for each call."""

    def __init__(self, functions: ctypes.CDLL, path: Path, cpus: Collection[int] | None) -> None:
        self._mask = sum(1 << cpu for cpu in cpus or ()).to_bytes(CPU_LIMIT // 8, "little")
        self._set = cpus and newer_function(functions, "tenset_set_cpus", path, "run on named CPUs")

    def __call__(self, function: Function) -> Function:
        """The same function, whose runs of the library are on these CPUs."""
        if not (set_cpus := self._set):
            return function
        mask = self._mask

        def placed(*arguments: Any) -> Any:
            try:
                set_cpus(mask)
                return function(*arguments)
            finally:
                set_cpus(None)

        return placed  # type: ignore[return-value]
