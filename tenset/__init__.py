"""Make a neural network fast on a CPU in minutes. docs/python.md describes these names."""

import importlib
from typing import TYPE_CHECKING, Any

from tenset.errors import TensetError

if TYPE_CHECKING:
    from tenset.api.cost_model import CostModel
    from tenset.api.dataset import Dataset, load_dataset
    from tenset.api.logs import Record, load_records, load_tasks, save_records
    from tenset.api.program import Program
    from tenset.api.task import Task, register
    from tenset.api.tuning import TunedProgram, tune
    from tenset.runtime.library import load

__all__ = [
    "CostModel",
    "Dataset",
    "Program",
    "Record",
    "Task",
    "TensetError",
    "TunedProgram",
    "load",
    "load_dataset",
    "load_records",
    "load_tasks",
    "register",
    "save_records",
    "tune",
]

_NAMES_BY_MODULE = {
    "api.cost_model": ("CostModel",),
    "api.dataset": ("Dataset", "load_dataset"),
    "api.logs": ("Record", "load_records", "load_tasks", "save_records"),
    "api.program": ("Program",),
    "api.task": ("Task", "register"),
    "api.tuning": ("TunedProgram", "tune"),
    "runtime.library": ("load",),
}


def __getattr__(name: str) -> Any:
    """These need NumPy or TVM, which `import tenset` and `tenset --help` must not wait for."""
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"tenset.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
