"""Where an archive goes: `dataset_cpu` or `dataset_gpu`, and the link `dataset`."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tenset.errors import TensetError
from tenset.records.folders import DATASET, MEASURE_RECORDS
from tenset.system.files import temporary, writing

FOLDERS = {"cpu": Path("dataset_cpu"), "gpu": Path("dataset_gpu")}


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Two runs would append to one partial download, and clear each other's draft."""
    path = Path(f".{folder}.lock")
    try:
        with writing(folder):
            lock = path.open("a")
    except OSError as error:
        raise TensetError(
            f"{folder}: cannot be written ({error.strerror}); run the command in a writable folder"
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise TensetError(f"{folder}: another run is fetching it; wait for that one") from error
        with temporary(path):
            yield


def is_unpacked(folder: Path) -> bool:
    if (folder / MEASURE_RECORDS.name).is_dir():
        return True
    if os.path.lexists(folder):
        raise TensetError(
            f"{folder}: is in the way, and has no {MEASURE_RECORDS.name}; "
            "move it, or run the command in another folder"
        )
    return False


def link_dataset(folder: Path) -> bool:
    """Whether `dataset` now leads to `folder`. Only a link to the other archive is replaced."""
    if os.path.realpath(DATASET) == os.path.realpath(folder):
        return True
    if DATASET.is_symlink() and DATASET.readlink() in FOLDERS.values():
        DATASET.unlink()
    if os.path.lexists(DATASET):
        return False
    with writing(DATASET):
        DATASET.symlink_to(folder)
    return True
