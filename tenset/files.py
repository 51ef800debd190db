"""Write a file whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tenset.errors import TensetError

_MARKS = {"model": b"tenset model", "dataset": b"tenset dataset", "page": b"<!DOCTYPE html>"}


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{os.getpid()}.{path.name}")


def check_writable(path: Path) -> None:
    """Fail now, so that long work does not end at a path that cannot take its result."""
    if path.is_dir():
        raise TensetError(f"{path}: is a folder; name a file")
    try:
        _draft_of(path).touch()
        _draft_of(path).unlink()
    except OSError as error:
        raise TensetError(
            f"{path}: cannot be written ({error.strerror}); name a file in a writable folder"
        ) from error


def check_replaceable(path: Path, kind: str) -> None:
    """A mistyped output must not cost a log or a source file. `kind` is a key of `_MARKS`."""
    check_writable(path)
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(64)
        if start and _MARKS[kind] not in start:
            raise TensetError(f"{path}: exists, and is not a {kind}; remove it, or name another")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write to, which takes `path`'s place only if the block ends without an error."""
    check_writable(path)
    draft = _draft_of(path)
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
