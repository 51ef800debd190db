"""Check what a caller passes, and report it as the command line would."""

import math
import numbers
import operator
import os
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


def duration(what: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
        raise TensetError(f"{what} must be a positive number of seconds, not {value!r}")
    return float(value)


def thread_count(threads: Any) -> int:
    return whole_number("threads", threads, most=_MAX_THREADS)


def path_of(name: FileName) -> Path:
    """`Path.expanduser` would raise for a name such as "~draft.json"."""
    return Path(os.path.expanduser(path_named(name)))  # noqa: PTH111


@contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        raise TensetError(cause) from error
