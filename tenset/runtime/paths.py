"""A file's name, as a caller passed it."""

import os
from pathlib import Path

from .errors import TensetError


def path_named(name: str | bytes | os.PathLike) -> Path:
    """What a caller of the Python API passed."""
    try:
        if b"\0" not in os.fsencode(name):
            return Path(os.fsdecode(name))
    except TypeError:
        raise TensetError(
            f"a value of type {type(name).__name__} is not a file's name; pass a string or a Path"
        ) from None
    except UnicodeEncodeError:
        pass
    raise TensetError(f"{name!r}: has a character that no file's name can have; check the name")
