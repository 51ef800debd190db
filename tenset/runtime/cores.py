"""How many threads this process can keep busy. driver/cores.c is its twin."""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

MOST_THREADS = 1024  # of a library's pool
_ROOT = Path("/")

Read = Callable[[Path], str]


def _read(path: Path) -> str:
    """Empty where the kernel has no such file."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def default_threads() -> int:
    """The least of physical cores, affinity and cgroup quota."""
    return usable_cores(os.sched_getaffinity(0))


def runnable_threads(threads: int) -> int:
    """How many of them affinity and cgroup quota let run at once. More would only spin."""
    return min(threads, usable_cpus(os.sched_getaffinity(0)))


def usable_cores(cpus: set[int], root: Path = _ROOT, read: Read = _read) -> int:
    """The physical cores among `cpus`, or the whole CPUs of the cgroup's quota if that is less."""
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {read(root / topology.format(cpu)) or cpu for cpu in cpus}
    return max(1, min([len(cores), *map(math.floor, _quotas(root, read))]))


def usable_cpus(cpus: set[int], root: Path = _ROOT, read: Read = _read) -> int:
    """The most threads that can run at once: hyperthreads count, and so does part of a CPU."""
    return max(1, min([len(cpus), *map(math.ceil, _quotas(root, read))]))


def _quotas(root: Path, read: Read) -> Iterator[float]:
    for folder in set(_cgroup_folders(root, read)):
        limit = read(folder / "cpu.max") or (  # version 2, else version 1
            read(folder / "cpu.cfs_quota_us") + read(folder / "cpu.cfs_period_us")
        )
        match limit.split():
            case [quota, period] if quota.isdigit():  # no limit is "max" or -1
                yield int(quota) / int(period)


def _cgroup_folders(root: Path, read: Read) -> Iterator[Path]:
    """This process's group and those above it, since each of them limits it."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        for top, mount in _mounts(controllers, read(root / "proc/self/mountinfo")):
            if Path(group).is_relative_to(top):
                # A container may see its own group at the mount point, under whatever name it has.
                below = Path(group).relative_to(top)
                yield from (root / mount.lstrip("/") / each for each in (below, *below.parents))


def _mounts(controllers: str, mountinfo: str) -> Iterator[tuple[str, str]]:
    """The top group and the mount point: the usual ones, and those that the kernel lists."""
    for name in ("cpu", "cpu,cpuacct", controllers) if controllers else ("",):
        yield "/", f"/sys/fs/cgroup/{name}"
    for line in mountinfo.splitlines():
        match line.split(), controllers:
            case [_, _, _, top, mount, *_, "cgroup2", _, _], "":
                yield top, mount
            case [_, _, _, top, mount, *_, "cgroup", _, options], _:
                if controllers and "cpu" in options.split(","):
                    yield top, mount
