"""Memory for weights and activations. Streaming cold weights from small pages is TLB-bound."""

import contextlib
import ctypes
import mmap
import os
import sys
from pathlib import Path

import numpy as np

from tenset.errors import TensetError

HUGE_PAGE_BYTES = 2 << 20


def allocate(nbytes: int) -> np.ndarray:
    """Zeroed bytes that start on a page, and on huge pages where the kernel gives them."""
    is_large = nbytes >= HUGE_PAGE_BYTES // 8
    page = HUGE_PAGE_BYTES if is_large else mmap.PAGESIZE
    try:  # a page more to align the start, and the last page whole
        region = mmap.mmap(-1, (-(-nbytes // page) + 1) * page, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise TensetError(
            f"cannot allocate {nbytes / 1e9:.1f} GB of memory; use smaller inputs"
        ) from error
    if is_large:
        with contextlib.suppress(OSError):  # a kernel without transparent huge pages
            region.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(region, np.uint8)
    start = -whole.ctypes.data % page
    return whole[start : start + nbytes]


def forget_file_pages(*arrays: np.ndarray) -> None:
    """Of the files that any of them map for reading. The pages come back when they are touched."""
    for owner in arrays:
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        view = owner.base
        if isinstance(view, memoryview) and view.readonly and isinstance(view.obj, mmap.mmap):
            view.obj.madvise(mmap.MADV_DONTNEED)


def available_bytes(root: Path = Path("/")) -> int:
    """What the machine can give without swapping, or the limit of a container if that is less."""
    limits = [sys.maxsize]
    with contextlib.suppress(OSError, IndexError, ValueError):
        text = (root / "proc/meminfo").read_text()
        limits.append(int(text.split("MemAvailable:")[1].split()[0]) << 10)
    groups = [""]
    with contextlib.suppress(OSError):
        lines = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
        groups += [line.split(":", 2)[-1].lstrip("/") for line in lines]
    for folder in {each for group in map(Path, groups) for each in (group, *group.parents)}:
        for file in (folder / "memory.max", "memory" / folder / "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # no limit is "max"
                limits.append(int((root / "sys/fs/cgroup" / file).read_text()))
    return min(limits)


def trim_heap() -> None:
    """glibc keeps what was freed in the middle of its heap, which may be a model's worth."""
    ctypes.CDLL(None).malloc_trim(0)
