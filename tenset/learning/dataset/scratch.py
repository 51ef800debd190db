"""Large temporary files. One that a killed run left is removed by the next run."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from os import getpid
from pathlib import Path

import psutil

from tenset.system.files import temporary, writing


@contextmanager
def scratch_folder(parent: Path, purpose: Path) -> Iterator[Path]:
    """Not in /tmp, which is often small, or in memory. Errors name `purpose`."""
    for path in parent.glob(".tenset-scratch-*"):
        owner = re.fullmatch(r"\.tenset-scratch-(\d{1,9})", path.name)
        if owner and (int(owner[1]) == getpid() or not psutil.pid_exists(int(owner[1]))):
            shutil.rmtree(path, ignore_errors=True)
    with writing(purpose), temporary(parent / f".tenset-scratch-{getpid()}") as folder:
        folder.mkdir()
        yield folder
