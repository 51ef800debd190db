"""Modules that need a library which tenset installs only on request."""

import importlib
from types import ModuleType

from tenset.errors import TensetError


def import_with_extra(module: str, library: str, purpose: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != library:
            raise
        raise TensetError(
            f"{purpose} needs {library}, which is not installed; run: pip install 'tenset[{extra}]'"
        ) from error
