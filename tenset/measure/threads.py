"""The thread pool of kernels that are loaded in this process: that of exported libraries, so that a
trial times what is shipped. It takes a C compiler, as they do. Without one, TVM's stands in."""

import ctypes
import functools
import importlib.util
import os
import platform
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from tenset.backend.linker import DRIVER, linked
from tenset.errors import TensetError
from tenset.runtime.cores import MOST_THREADS, default_threads, runnable_threads

POOL_SOURCES = (
    Path(__file__).with_name("launcher.c"),
    *(DRIVER / name for name in ("launch.c", "team.c", "machine.c")),
)
# A kernel reaches each of TVM's names through a pointer, "__" + the name, if it uses it at all.
CONTEXT_FUNCTIONS = {
    "TVMBackendParallelLaunch": "launch",
    "TVMBackendAllocWorkspace": "tenset_allocate",
    "TVMBackendFreeWorkspace": "tenset_free",
}
_SHARE_ALL_CORES = -3  # the mode in which the length of the list of CPUs sizes TVM's pool
_BINDING = "TVM_BIND_THREADS"
_lock = threading.Lock()
_this_thread = threading.local()


@functools.cache
def _our_pool() -> ctypes.CDLL | None:
    try:
        code = linked(platform.machine(), "threads", ["-shared", "-Wl,-Bsymbolic", *POOL_SOURCES])
        # It stays open, so that no other library takes its path.
        os.write(descriptor := os.memfd_create("threads"), code)
        return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    except (TensetError, OSError):  # there is no compiler, or CC names one for another machine
        return None


def context_function(name: str) -> int | None:
    """The address for one of `CONTEXT_FUNCTIONS`."""
    ours = pool_function(CONTEXT_FUNCTIONS[name])
    return ours or ctypes.cast(_tvm_runtime()[name], ctypes.c_void_p).value


def pool_function(name: str) -> int | None:
    """The address, if our pool is in use."""
    with _lock:
        pool = _our_pool()
    return ctypes.cast(pool[name], ctypes.c_void_p).value if pool else None


def configure_threads(threads: int) -> None:
    """Run the calling thread's kernels on this many threads, itself included, and pin none.

    Only those that can run at once are started.
    """
    if threads < 1:
        raise TensetError(f"cannot run on {threads} threads; ask for at least 1")
    if getattr(_this_thread, "threads", 0) != threads:
        with _lock:
            pool = _our_pool()
            (pool.use_threads if pool else _configure_tvm)(runnable_threads(threads))
        _this_thread.threads = threads


def must_simulate(threads: int) -> bool:
    """Whether a trial on so many threads is timed share by share. TVM's pool cannot do that."""
    return threads > runnable_threads(threads) and bool(pool_function("simulate_threads"))


@contextmanager
def simulating(simulation: int, threads: int) -> Iterator[None]:
    """This thread does the shares of all the threads, and notes them at that address."""
    pool = _our_pool()
    assert pool
    try:
        pool.simulate_threads(ctypes.c_void_p(simulation), min(threads, MOST_THREADS))
        yield
    finally:
        pool.simulate_threads(None, 0)


def ensure_threads_configured() -> int:
    """Returns how many the calling thread has."""
    if not hasattr(_this_thread, "threads"):
        configure_threads(default_threads())
    return _this_thread.threads


@contextmanager
def confined(cpus: Collection[int] | None) -> Iterator[None]:
    """Keeps this thread to these CPUs, and so those that it starts, such as ONNX Runtime's."""
    if not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@functools.cache
def _tvm_runtime() -> ctypes.CDLL:
    """Loaded as `import tvm` loads it, which may follow, but without the compiler."""
    import tvm_ffi.libinfo

    package = importlib.util.find_spec("tvm")
    assert package and package.origin
    folders = [Path(package.origin).parent / "lib"]
    if own_build := os.environ.get("TVM_LIBRARY_PATH"):
        folders.insert(0, Path(own_build))
    return tvm_ffi.libinfo.load_lib_ctypes("tvm", "tvm_runtime", "RTLD_GLOBAL", folders)


def _configure_tvm(threads: int) -> None:
    """Left alone, it takes half of the CPUs and pins them. It never grows, so it gets them all."""
    import tvm_ffi

    _tvm_runtime()
    cpus = ["0"] * runnable_threads(os.cpu_count() or threads)
    os.putenv(_BINDING, "0")  # only this stops the pinning, and it is read during this call alone
    try:
        tvm_ffi.get_global_func("runtime.config_threadpool")(_SHARE_ALL_CORES, threads, cpus)
    finally:
        if _BINDING in os.environ:
            os.putenv(_BINDING, os.environ[_BINDING])
        else:
            os.unsetenv(_BINDING)
