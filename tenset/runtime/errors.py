"""The base of all errors. tenset/errors.py has the rest of the family."""

from pathlib import Path

_DAMAGED_WEIGHTS = b"has damaged weights"  # as driver/weights.c says it


class TensetError(Exception):
    """Something that the user can put right."""


class DamagedError(TensetError):
    """A library whose weights fail their checksum."""


def driver_error(path: Path, problem: bytes) -> TensetError:
    """For what a library's driver returned."""
    text = problem.decode(errors="replace")
    if problem.startswith(_DAMAGED_WEIGHTS):
        return DamagedError(f"{path}: {text}")
    return TensetError(text)
