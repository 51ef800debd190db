"""Check what a caller passes, and report it as the command line would."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from tenset.errors import TensetError
from tenset.runtime.paths import path_named

FileName = str | PathLike[str]
_MAX_THREADS = 4096


def whole_number(what: str, value: Any, least: int = 1, most: int = 2**31 - 1) -> int:
    """NumPy's integers count, and come back as Python's."""
    if not hasattr(value, "__index__") or not least <= operator.index(value) <= most:
        limits = f"from {least} to {most}" if most < 2**31 - 1 else f"of at least {least}"
        raise TensetError(f"{what} must be a whole number {limits}, not {value!r}")
    return operator.index(value)


def thread_count(threads: Any) -> int:
    return whole_number("threads", threads, most=_MAX_THREADS)


def path_of(name: FileName) -> Path:
    return path_named(name).expanduser()


@contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        raise TensetError(cause) from error
