"""Large temporary files. One that a killed run left is removed by the next run."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from os import getpid
from pathlib import Path

import psutil

from tenset.errors import TensetError


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Not in /tmp, which is often small, or in memory."""
    for path in parent.glob(".tenset-scratch-*"):
        owner = re.fullmatch(r"\.tenset-scratch-(\d{1,9})", path.name)
        if owner and (int(owner[1]) == getpid() or not psutil.pid_exists(int(owner[1]))):
            shutil.rmtree(path, ignore_errors=True)
    folder = parent / f".tenset-scratch-{getpid()}"
    folder.mkdir()
    try:
        yield folder
    except OSError as error:
        if error.filename is not None or error.errno is None:
            raise
        # A failed write names no file.
        raise TensetError(
            f"{parent.absolute()}: {error.strerror}; make room, or work in another folder"
        ) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
