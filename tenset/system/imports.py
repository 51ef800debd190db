"""Import TVM and other large libraries quickly, in processes that are ours alone."""

import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType

# With these, TVM's import takes three times as long. Tuning for a CPU needs none.
_LEFT_OUT, _AUTOLOAD = ("tvm.relax", "tvm.runtime.disco"), "TVM_DEVICE_BACKEND_AUTOLOAD"
_is_ours = False


def claim_process() -> None:
    """For a command or a worker, where no caller's code needs TVM to know PyTorch."""
    global _is_ours
    _is_ours = True
    # After each product NumPy's threads would spin for 2**26 cycles, on the cores of our workers.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    # While this thread computes, those that hand jobs to workers would wait 5 ms at each step.
    sys.setswitchinterval(0.0003)
    gc.set_threshold(50_000)  # a search makes many small tuples, and no cycles


def import_quickly(*modules: str, only_compiler: bool = False) -> None:
    """`only_compiler` says that this process needs nothing of Relax, or of TVM's GPU backends."""
    if not _is_ours:
        for module in modules:
            importlib.import_module(module)
    elif missing := [module for module in modules if module not in sys.modules]:
        less = _only_compiler() if only_compiler and "tvm" not in sys.modules else nullcontext()
        with _without_collector(), _without_torch(), less:
            for module in missing:
                importlib.import_module(module)


@contextmanager
def _without_collector() -> Iterator[None]:
    """What an import makes lives on, so collections only walk it, then and ever after."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def _without_torch() -> Iterator[None]:
    """TVM imports PyTorch wherever that is installed, which takes longer than TVM itself."""
    is_hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["torch"]


@contextmanager
def _only_compiler() -> Iterator[None]:
    """TVM finds empty modules in place of the others, and loads no device's Python."""
    earlier = os.environ.get(_AUTOLOAD)
    os.environ[_AUTOLOAD] = "0"
    sys.modules.update({name: ModuleType(name) for name in _LEFT_OUT})
    try:
        yield
    finally:
        del os.environ[_AUTOLOAD]
        os.environ.update({} if earlier is None else {_AUTOLOAD: earlier})
        for name in _LEFT_OUT:
            del sys.modules[name]
            parent, _, own = name.rpartition(".")
            getattr(sys.modules.get(parent), "__dict__", {}).pop(own, None)
