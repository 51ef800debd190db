"""Import TVM quickly, in processes that are ours alone."""

import importlib
import sys


def import_without_torch(*modules: str) -> None:
    """TVM imports PyTorch wherever that is installed, which takes longer than TVM itself."""
    is_hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        if is_hidden:
            del sys.modules["torch"]
