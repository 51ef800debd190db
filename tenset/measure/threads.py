"""TVM's runtime library, and its pool of threads, which kernels loaded in this process run on."""

import ctypes
import functools
import importlib.util
import os
import threading
from pathlib import Path

from tenset.errors import TensetError
from tenset.runtime.cores import default_threads, runnable_threads

_SHARE_ALL_CORES = -3  # the mode in which the length of the list of CPUs sizes a new pool
_BINDING = "TVM_BIND_THREADS"
_environment_lock = threading.Lock()
_this_thread = threading.local()


@functools.cache
def tvm_runtime() -> ctypes.CDLL:
    """Loaded as `import tvm` loads it, which may follow, but without the compiler."""
    import tvm_ffi.libinfo

    package = importlib.util.find_spec("tvm")
    assert package and package.origin
    folders = [Path(package.origin).parent / "lib"]
    if own_build := os.environ.get("TVM_LIBRARY_PATH"):
        folders.insert(0, Path(own_build))
    return tvm_ffi.libinfo.load_lib_ctypes("tvm", "tvm_runtime", "RTLD_GLOBAL", folders)


def configure_threads(threads: int) -> None:
    """Run the calling thread's kernels on this many threads, itself included, and pin none.

    Only those that can run at once are started. TVM keeps a pool for each calling thread, and
    never grows it: later calls can ask for at most the larger of the first call's count and
    `default_threads()`. The pool does not survive a fork.
    """
    if threads < 1:
        raise TensetError(f"cannot run on {threads} threads; ask for at least 1")
    import tvm_ffi

    tvm_runtime()
    threads = runnable_threads(threads)
    cpus = ["0"] * max(threads, default_threads())
    # Only this variable stops TVM from pinning, and it is read during this call alone.
    with _environment_lock:
        os.putenv(_BINDING, "0")
        try:
            tvm_ffi.get_global_func("runtime.config_threadpool")(_SHARE_ALL_CORES, threads, cpus)
        finally:
            if _BINDING in os.environ:
                os.putenv(_BINDING, os.environ[_BINDING])
            else:
                os.unsetenv(_BINDING)
    _this_thread.is_configured = True
    granted = tvm_ffi.get_global_func("runtime.NumThreads")()
    if granted != threads:
        raise TensetError(
            f"TVM's pool already has {granted} threads and cannot grow to {threads}; "
            "ask for the larger count first"
        )


def ensure_threads_configured() -> None:
    """Left alone, TVM would take half of the CPUs and pin them."""
    if not getattr(_this_thread, "is_configured", False):
        configure_threads(default_threads())
