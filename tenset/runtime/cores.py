"""How many threads this process can keep busy."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

_ROOT = Path("/")

Read = Callable[[Path], str]


def _read(path: Path) -> str:
    """Empty where the kernel has no such file."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def usable_cores(cpus: set[int], root: Path = _ROOT, read: Read = _read) -> int:
    """The physical cores among `cpus`, or the whole CPUs of the cgroup's quota if that is less."""
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {read(root / topology.format(cpu)) or cpu for cpu in cpus}
    return max(1, min([len(cores), *_quotas(root, read)]))


def _quotas(root: Path, read: Read) -> Iterator[int]:
    for folder in _cgroup_folders(root, read):
        limit = read(folder / "cpu.max") or (  # version 2, else version 1
            read(folder / "cpu.cfs_quota_us") + read(folder / "cpu.cfs_period_us")
        )
        match limit.split():
            case [quota, period] if quota.isdigit():  # no limit is "max" or -1
                yield int(quota) // int(period)


def _cgroup_folders(root: Path, read: Read) -> Iterator[Path]:
    """This process's group and those above it, since each of them limits it."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container may see its own group at the mount point, under whatever name it has.
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        relative = Path(group.lstrip("/"))
        yield from (mount / folder for folder in (relative, *relative.parents))
