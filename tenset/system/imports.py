"""Import TVM quickly, in processes that are ours alone."""

import importlib
import sys

_is_ours = False


def claim_process() -> None:
    """For a command or a worker, where no caller's code needs TVM to know PyTorch."""
    global _is_ours
    _is_ours = True


def import_quickly(*modules: str) -> None:
    """TVM imports PyTorch wherever that is installed, which takes longer than TVM itself."""
    is_hidden = _is_ours and sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        if is_hidden:
            del sys.modules["torch"]
