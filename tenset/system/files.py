"""Write a file whole or not at all, leave no temporary one, and name the user's in errors."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tenset.errors import NoRoomError, TensetError

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_MARKS = {"model": b"tenset model", "dataset": b"tenset dataset", "page": b"<!DOCTYPE html>"}

temporary_paths: set[Path] = set()  # for a process that must end without unwinding


def printable(text: str) -> str:
    """With \\xff for each byte of a name that is not UTF-8, which no encoder would take."""
    return re.sub("[\udc80-\udcff]", lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", text)


@contextmanager
def writing(name: Path | str, fix: str = "free space or use another disk") -> Iterator[None]:
    """A write that finds no room names no file, or only a draft."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        fix = "raise 'ulimit -f' or use another disk" if error.errno == errno.EFBIG else fix
        cause = os.strerror(error.errno)
        raise NoRoomError(f"{name}: cannot be written ({cause}); {fix}") from error


def state_of(path: Path) -> tuple[int, ...] | None:
    """Changes with any write, as no program can set a file's ctime. None for no regular file."""
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cache_folder() -> Path:
    """It may not exist yet. Raises RuntimeError for a user who has no home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tenset")


def remove(path: Path) -> None:
    """A file or a folder, if it is there."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def temporary(path: Path) -> Iterator[Path]:
    """What the block makes there is removed, even if a signal ends the command."""
    temporary_paths.add(absolute := path.absolute())
    try:
        yield path
    finally:
        remove(absolute)
        temporary_paths.discard(absolute)


def new_temporary_path() -> Path:
    """In TMPDIR."""
    try:
        return Path(tempfile.gettempdir(), f"tenset-{os.urandom(8).hex()}")
    except FileNotFoundError:
        raise NoRoomError(
            f"{os.environ.get('TMPDIR') or '/tmp'}: cannot be written (no space is left, or it is "
            "read-only); set TMPDIR to a folder with room"
        ) from None


@contextmanager
def temporary_folder(purpose: Path | str = "", path: Path | None = None) -> Iterator[Path]:
    """`purpose` starts a message."""
    path = path or new_temporary_path()
    name = f"{purpose}: " * bool(purpose) + f"the temporary folder {path.parent}"
    with writing(name, "free space there, or set TMPDIR to another folder"), temporary(path):
        path.mkdir(0o700)
        yield path


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{os.getpid()}.{path.name}")


def check_writable(path: Path) -> None:
    """Fail now, so that long work does not end at a path that cannot take its result."""
    if path.is_dir():
        raise TensetError(f"{path}: is a folder; name a file")
    try:
        with writing(path), temporary(_draft_of(path)) as draft:
            draft.touch()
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
def renamed_in_errors(temporary_name: str, users_name: str) -> Iterator[None]:
    try:
        yield
    except TensetError as error:
        error.args = (str(error).replace(temporary_name, users_name),)
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write to, which takes `path`'s place only if the block ends without an error."""
    check_writable(path)
    with writing(path), temporary(_draft_of(path)) as draft:
        with renamed_in_errors(draft.name, path.name):
            yield draft
        draft.replace(path)
